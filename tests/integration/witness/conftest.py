from tests.witness.conftest import world  # noqa: F401
