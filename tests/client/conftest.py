import pytest

from tests.client.scripted import Names, ScriptedServer, answer, open_descriptors


@pytest.fixture(autouse=True)
def leaves_no_descriptor():
    before = open_descriptors()
    yield
    assert open_descriptors() <= before


@pytest.fixture
async def names():
    """With this, a test can reach or ask about no other machine."""
    return Names({"api.example.test": ["127.0.0.1"], "localhost": ["127.0.0.1"]})


@pytest.fixture
def scripted(nursery, names):
    """`await scripted(script)` gives a server that runs until the test ends."""
    return lambda script=answer: ScriptedServer(script).start(nursery)
