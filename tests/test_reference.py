"""The API reference is that of today's code."""

import importlib

import pytest

from docs.make_reference import MODULES, PAGE, render


def test_the_page_is_up_to_date():
    if PAGE.read_text(encoding="utf-8") != render():
        pytest.fail("docs/reference.md is out of date. Run: python docs/make_reference.py")


@pytest.mark.parametrize("module", MODULES)
def test_every_public_name_has_an_entry(module):
    page = render()
    names = set(importlib.import_module(module).__all__) - {"types"}
    assert [name for name in names if f"\n### {name}\n" not in page] == []
