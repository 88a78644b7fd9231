import pytest

from tests.integration import services


@pytest.fixture(scope="package")
def broker():
    with services.kafka() as running:
        yield running


@pytest.fixture
def topic(broker, request):
    """The Collectors' settings for a topic and a group of this test's own."""
    name = request.node.name
    return {"KAFKA_BROKERS": broker.address, "KAFKA_TOPIC": name, "KAFKA_GROUP": name}
