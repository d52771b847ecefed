"""Return values become results, and a success always fits the published output schema."""

import datetime as dt
import json
import math
from decimal import Decimal
from pathlib import Path
from typing import Any, NewType

import jsonschema_rs
import pydantic
import pytest

from mcp_trio import InputRequired, RpcError
from mcp_trio.types import CallToolResult, ImageContent, TextContent
from tests.schemas.models import (
    Box,
    Cat,
    Colour,
    Dog,
    Move,
    Point,
    PointDict,
    PointModel,
    PointTuple,
    Tree,
    TreeModel,
)
from tests.schemas.serving import called, listed, refusal, returning

IMAGE = ImageContent(b"png", "image/png")
LEAF = {"value": 2, "children": []}


class Reading(pydantic.BaseModel):
    taken_on: dt.date = pydantic.Field(dt.date(2026, 7, 28), serialization_alias="takenOn")
    extra: Any = None


@pytest.mark.parametrize(
    ("annotation", "value", "data"),
    [
        (int, 9007199254740993, 9007199254740993),
        (float, 1, 1),
        (list[int], [], []),
        (list[str], ["a"], ["a"]),
        (set[int], {1}, [1]),
        (Colour, Colour.RED, "red"),
        (Decimal, Decimal("0.10"), "0.10"),
        (dt.datetime, dt.datetime(2026, 7, 28), "2026-07-28T00:00:00"),
        (list[Path], [Path("a")], ["a"]),
        (dict[str, int], {}, {}),
        (Point, Point(1), {"x": 1, "y": 0}),
        (Point | InputRequired, Point(1), {"x": 1, "y": 0}),
        (Point | None, Point(1), {"x": 1, "y": 0}),
        (Point | None, None, None),
        (PointDict, {"x": 1}, {"x": 1}),
        (PointTuple, PointTuple(1), [1, 0]),
        (Move, Move(1), {"type": "move", "stepCount": 1}),
        (Cat | Dog, Cat("cat", 9), {"kind": "cat", "lives": 9}),
        (Tree, Tree(1, [Tree(2)]), {"value": 1, "children": [LEAF]}),
        (TreeModel, TreeModel(value=2), LEAF),
        (Box[PointModel], Box(PointModel(x=1)), {"item": {"x": 1, "y": 0}}),
        (list[Reading], [Reading()], [{"takenOn": "2026-07-28", "extra": None}]),
    ],
)
async def test_data_is_structured_content_and_one_json_block(annotation, value, data):
    schema = (await listed(returning(annotation, value))).output_schema
    result = await called(returning(annotation, value))
    assert result.structured_content == (data if isinstance(data, dict) else {"result": data})
    assert [json.loads(block.text) for block in result.content] == [data]
    assert schema["type"] == "object"
    assert "$ref" not in schema
    assert jsonschema_rs.is_valid(schema, result.structured_content, validate_formats=True)


@pytest.mark.parametrize(
    ("annotation", "value", "content"),
    [
        (str, "[1]", [TextContent("[1]")]),
        (str, "a\udcff", [TextContent("a\ufffd")]),
        (NewType("Name", str), "a", [TextContent("a")]),
        (str | None, None, []),
        (None, None, []),
        (ImageContent, IMAGE, [IMAGE]),
        (list[str | ImageContent], ["a", IMAGE], [TextContent("a"), IMAGE]),
        (CallToolResult, CallToolResult([IMAGE]), [IMAGE]),
    ],
)
async def test_text_and_content_blocks_have_no_schema(annotation, value, content):
    assert (await listed(returning(annotation, value))).output_schema is None
    result = await called(returning(annotation, value))
    assert (result.content, result.structured_content) == (content, None)


async def test_a_lone_surrogate_in_data_is_replaced():
    result = await called(returning(Any, {"names": ["a\udcff"], "at": PointModel(x=1)}))
    assert result.structured_content["names"] == ["a\ufffd"]


@pytest.mark.parametrize(
    ("value", "where"),
    [
        (math.nan, "`result`"),
        ({"rows": [1.0, None, -math.inf]}, "`result.rows[2]`"),
        ([10**30, Box(math.inf)], "`result[1].item`"),
        (["\udcff", math.nan], "`result[1]`"),
        (Reading(extra={"mean": math.nan}), "`result.extra.mean`"),
        (CallToolResult([], {"a": math.nan}), "`result.a`"),
    ],
)
async def test_nan_and_infinity_are_a_tool_error_that_says_where(value, where):
    assert where in await refusal(returning(Any, value), {})


COUNT = {"type": "object", "properties": {"n": {"minimum": 1}}, "required": ["n"]}


@pytest.mark.parametrize(
    ("annotation", "value", "options"),
    [
        (int, "secret", {}),
        (int, True, {}),
        (int, None, {}),
        (Point, Point("secret"), {}),
        (Point, IMAGE, {}),
        (Point, CallToolResult([], {"secret": 1}), {}),
        (PointModel, PointModel.model_construct(x="secret"), {}),
        (Cat | Dog, Cat("dog", 1), {}),
        (Any, {"n": 0, "secret": 1}, {"output_schema": COUNT}),
        (Any, "secret", {"output_schema": COUNT}),
    ],
)
async def test_a_result_that_breaks_its_schema_is_an_internal_error(annotation, value, options):
    with pytest.raises(RpcError, match="output schema") as raised:
        await called(returning(annotation, value), **options)
    assert raised.value.code == -32603
    assert "secret" not in raised.value.message


async def test_an_error_result_need_not_fit_the_schema():
    failure = CallToolResult([TextContent("no")], is_error=True)
    assert await refusal(returning(Point, failure), {}) == "no"


async def test_a_hand_written_schema_for_an_array_gets_the_array_itself():
    result = await called(returning(Any, [1]), output_schema={"type": "array"})
    assert result.structured_content == [1]


async def test_the_log_names_the_tool_and_what_broke_its_schema(caplog):
    with pytest.raises(RpcError):
        await called(returning(list[dict], [(1, 2)]))
    assert "of tool breaks its output schema at $.result[0], a JSON array" in caplog.text
