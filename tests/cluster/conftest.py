import gc

import pytest

from tests.cluster.programs import Redis


def pytest_configure(config):
    # coredis leaves its in-memory queues to the collector when a connection cannot be made.
    config.addinivalue_line("filterwarnings", "ignore:Unclosed <MemoryObject:ResourceWarning")


@pytest.fixture(autouse=True, scope="module")
def _collect_while_that_filter_applies():
    yield
    gc.collect()


@pytest.fixture
def redis(tmp_path):
    with Redis(tmp_path) as running:
        yield running
