import pytest

from tests.witness.helpers import World


@pytest.fixture
def world(home, tmp_path):
    made = World(home, tmp_path)
    yield made
    for witness in made.witnesses:
        witness.close()
