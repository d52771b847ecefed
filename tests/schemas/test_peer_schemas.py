"""A client checks results against a server's output schema, whatever that schema costs."""

import pytest

from mcp_trio._protocol.json_schema import PeerSchema, QuickSchema


def nested(levels, wrap):
    schema = {}
    for _ in range(levels):
        schema = wrap(schema)
    return schema


@pytest.mark.parametrize(
    ("schema", "said"),
    [
        ({"type": "text"}, "invalid at '#/type'"),
        ({"$ref": "other.json"}, "other.json"),
        (nested(40, lambda inner: {"items": inner}), "32 levels"),
        ({"anyOf": [{"const": n} for n in range(5000)]}, "4096 subschemas"),
        ({"pattern": "a" * 5000}, "characters in a pattern"),
        (nested(20, lambda inner: {"anyOf": [inner], "unevaluatedItems": False}), "unevaluated"),
    ],
)
def test_a_schema_that_is_invalid_or_costly_is_refused(schema, said):
    with pytest.raises(ValueError, match=said):
        PeerSchema(schema)


def test_references_that_double_at_each_step_are_still_checked():
    steps = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(60)}
    schema = PeerSchema({"$ref": "#/$defs/0", "$defs": steps | {"60": {"type": "integer"}}})
    assert (schema.is_valid(1), schema.is_valid("a")) == (True, False)


def test_a_pattern_may_look_ahead_but_not_backtrack_for_ever():
    schema = PeerSchema({"pattern": r"^(?!b)(a+)+\1$"})
    assert (schema.is_valid("aa"), schema.is_valid("a" * 60 + "!")) == (True, False)


@pytest.mark.parametrize(
    "items",
    [
        {"anyOf": [{"minimum": n + 5} for n in range(2000)]},
        {"anyOf": [False] * 4000},
        {"enum": [[n] for n in range(4000)]},
        {"allOf": [{"$ref": "#/$defs/far"}] * 40},
        {"type": "string", "multipleOf": 1e-300},
        {"type": "string", "pattern": "(?=.*x)a"},
        {"type": "string", "pattern": "a[ab]{300}c"},
    ],
    ids=range(7),
)
def test_a_value_that_could_take_long_has_no_quick_verdict(items):
    far = {"anyOf": [False] * 40}
    schema = QuickSchema({"items": items, "$defs": {"far": far}})
    assert (schema.is_valid([1], 3), schema.is_valid([1] * 100_000, 200_000)) == (False, None)


@pytest.mark.parametrize(
    "schema",
    [
        {"pattern": "(?i)[ -\U0010ffff]"},
        {"pattern": r"\p{L}"},
        {"pattern": "[ab]{9000}"},
        {"anyOf": [{"pattern": str(n) * 100} for n in range(50)]},
        {"anyOf": [False] * 100_000},
        {"allOf": [{"items": {"$ref": "#"}}] * 2},
        {"$ref": "#far", "$defs": {"far": {"$anchor": "far"}}},
    ],
    ids=range(7),
)
def test_a_schema_that_could_be_slow_for_any_value_has_no_quick_verdict(schema):
    assert QuickSchema(schema).is_valid(1, 1) is None


def test_a_large_value_is_checked_quickly_by_an_ordinary_schema():
    column = {"anyOf": [{"enum": [f"choice {n}" for n in range(50)]}, {"type": "null"}]}
    schema = QuickSchema({"items": {"properties": {str(n): column for n in range(50)}}})
    assert schema.is_valid([{"0": "choice 1" + " " * 4_000_000}], 4_000_020) is False


def test_a_schema_of_too_many_patterns_is_refused():
    with pytest.raises(ValueError, match="256 patterns"):
        PeerSchema({"patternProperties": {str(n): {} for n in range(300)}})
