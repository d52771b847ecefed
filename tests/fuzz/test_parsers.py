"""The fuzz targets on seeded random bytes. `python -m tests.fuzz` searches much further."""

import random

import pytest

from tests.fuzz.targets import TARGETS

EXAMPLES = 1000


@pytest.mark.parametrize("name", TARGETS)
def test_a_parser_keeps_its_properties(name):
    generator = random.Random(name)
    deep = sum(TARGETS[name](generator.randbytes(512)) for _ in range(EXAMPLES))
    assert deep > EXAMPLES / 10
