"""A client checks results against a server's output schema, whatever that schema costs."""

import pytest

from mcp_trio._protocol.json_schema import PeerSchema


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
        {"anyOf": [{"minimum": n + 5} for n in range(4000)]},
        {"anyOf": [False] * 4000},
        {"enum": [[n] for n in range(4000)]},
        {"$ref": "#far"},
        {"type": "string", "pattern": "(?=.*x)a"},
    ],
    ids=range(5),
)
def test_a_value_that_could_take_too_long_passes_unchecked_with_a_warning(items, caplog):
    far = {"$anchor": "far", "anyOf": [False] * 4000}
    schema = PeerSchema({"items": items, "$defs": {"far": far} if "$ref" in items else {}})
    assert (schema.is_valid([1] * 10), caplog.text) == (False, "")
    assert schema.is_valid([1] * 100_000)
    assert "too costly" in caplog.text


def test_a_large_value_is_checked_by_an_ordinary_schema():
    column = {"anyOf": [{"enum": [f"choice {n}" for n in range(200)]}, {"type": "null"}]}
    schema = PeerSchema({"items": {"properties": {str(n): column for n in range(50)}}})
    assert not schema.is_valid([{"0": "choice 1" + " " * 4_000_000}])


def test_a_schema_of_too_many_patterns_is_refused():
    with pytest.raises(ValueError, match="256 patterns"):
        PeerSchema({"patternProperties": {str(n): {} for n in range(300)}})
