"""Arguments reach a handler as the types that it declared, or the model is told why not."""

import datetime as dt
import enum
import json
import threading
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import InitVar, dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, NewType, TypedDict

import msgspec
import pydantic
import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st
from typing_extensions import TypeAliasType

from mcp_trio import RpcError, Server, connect
from mcp_trio.testing import Harness, request
from tests.schemas.models import (
    Box,
    Cat,
    Colour,
    Dog,
    Level,
    Move,
    Point,
    PointDict,
    PointModel,
    PointStruct,
    PointTuple,
    Stop,
    Tree,
    TreeModel,
)
from tests.schemas.serving import called, received, refusal, serving, taking
from tests.serving import eventually

Ratio = enum.Enum("Ratio", {"HALF": 0.5, "ALL": 1.0})
Odd = TypedDict("Odd", {"content-type": str, "__id": int})


@pytest.mark.parametrize(
    ("annotation", "sent", "expected"),
    [
        (int, 9007199254740993, 9007199254740993),
        (float, 2, 2.0),
        (bytes, "aGk=", b"hi"),
        (Colour, "red", Colour.RED),
        (Literal[Colour.RED], "red", Colour.RED),
        (Literal["a", 1], 1, 1),
        (dt.date, "2026-07-28", dt.date(2026, 7, 28)),
        (dt.datetime, "2026-07-28T01:00:00Z", dt.datetime(2026, 7, 28, 1, tzinfo=dt.UTC)),
        (dt.timedelta, "PT90S", dt.timedelta(seconds=90)),
        (uuid.UUID, str(uuid.UUID(int=1)), uuid.UUID(int=1)),
        (Decimal, "0.10", Decimal("0.10")),
        (Ratio, 0.5, Ratio.HALF),
        (Annotated[list[PointStruct], pydantic.Field(min_length=1)], [{"x": 1}], [PointStruct(1)]),
        (Path, "a/b", Path("a/b")),
        (NewType("Id", int), 1, 1),
        (TypeAliasType("Points", list[Point]), [{"x": 1}], [Point(1)]),
        (Any, {"a": [1]}, {"a": [1]}),
        (set[int], [1, 2], {1, 2}),
        (Sequence[Point], [{"x": 1}], [Point(1)]),
        (tuple[Point, ...], [{"x": 1}], (Point(1),)),
        (tuple[int, Point], [1, {"x": 1}], (1, Point(1))),
        (Mapping[int, Point], {"1": {"x": 1}}, {1: Point(1)}),
        (PointDict, {"x": 1}, {"x": 1}),
        (Odd, {"content-type": "a", "__id": 1}, {"content-type": "a", "__id": 1}),
        (PointStruct, {"x": 1}, PointStruct(1)),
        (PointModel, {"x": 1}, PointModel(x=1)),
        (PointTuple, [1], PointTuple(1)),
        (Box[Point], {"item": {"x": 1}}, Box(Point(1))),
        (Box[PointModel], {"item": {"x": 1}}, Box(PointModel(x=1))),
        (Tree, {"value": 1, "children": [{"value": 2}]}, Tree(1, [Tree(2)])),
        (TreeModel | None, {"value": 1}, TreeModel(value=1)),
        (Cat | Dog, {"kind": "dog", "tricks": []}, Dog("dog", [])),
        (
            list[Move | Stop],
            [{"type": "move", "stepCount": 1}, {"type": "stop"}],
            [Move(1), Stop()],
        ),
        (list[int] | list[str], ["a"], ["a"]),
        (dt.date | str, "soon", "soon"),
        (Point | str | None, {"x": 1}, Point(1)),
        (PointModel | str, "a", "a"),
        (PointModel | TreeModel, {"value": 1}, TreeModel(value=1)),
    ],
)
async def test_a_value_arrives_as_its_declared_type(annotation, sent, expected):
    value = await received(annotation, sent)
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("annotation", "sent", "expected"),
    [
        (int, "5", 5),
        (int, 1.0, 1),
        (int, "9007199254740993.0", 9007199254740993),
        (float, "1.5", 1.5),
        (bool, "true", True),
        (bool, "False", False),
        (Level, "2", Level.HIGH),
        (int | None, "null", None),
        (dt.date | None, "null", None),
        (Colour | None, "null", None),
        (list[int], "[1,2]", [1, 2]),
        (list[int], ["1", 2.0], [1, 2]),
        (dict[str, int], '{"a": "1"}', {"a": 1}),
        (Point, '{"x": "1"}', Point(1)),
        (PointModel, '{"x": "1", "y": 2.0}', PointModel(x=1, y=2)),
        (Tree, {"value": 1, "children": '[{"value": "2"}]'}, Tree(1, [Tree(2)])),
        (Cat | Dog, {"kind": "dog", "tricks": '["sit"]'}, Dog("dog", ["sit"])),
    ],
)
async def test_text_is_read_when_nothing_is_lost(annotation, sent, expected):
    value = await received(annotation, sent)
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize("annotation", [str, str | None, int | str, list[int] | str, Any])
@pytest.mark.parametrize("text", ["123", "[1]", "null"])
async def test_text_stays_text_wherever_a_string_is_allowed(annotation, text):
    async def tool(x: annotation, n: int) -> str:
        return repr(x)

    result = await called(tool, {"x": text, "n": "1"})  # `n` forces the repair
    assert result.content[0].text == repr(text)


@pytest.mark.parametrize(
    ("annotation", "sent", "said"),
    [
        (int, True, "`x`: expected integer, got true"),
        (int, 1.5, "`x`: expected integer, got 1.5"),
        (int, "1e999999999", "expected integer"),
        (float, "NaN", "`x`: expected number, got 'NaN'"),
        (bool, 1, "`x`: expected boolean, got 1"),
        (str, 5, "`x`: expected string, got 5"),
        (Colour, "blue", "`x`: expected one of 'red', 'green', got 'blue'"),
        (list[int], json.dumps("[1]"), "`x`: expected array"),
        (list[Point], [{"x": 1}, {}], "`x[1].x`: required"),
        (list[dt.date], ["2026-07-28", "soon"], "`x[1]`: Invalid RFC3339"),
        (PointModel, {"x": True}, "`x.x`: expected integer, got true"),
        (Point, {"x": 1, "z": 1}, "`x`: unknown field 'z': the valid names are 'x', 'y'"),
        (PointDict, {"x": 1, "z": 1}, "unknown field 'z'"),
        (Cat | Dog, {"kind": "dog", "tricks": [1]}, "`x.tricks[0]`: expected string"),
        (Annotated[int, msgspec.Meta(ge=1)], "0", "`x`: Expected `int` >= 1"),
        (Annotated[int | None, msgspec.Meta(ge=1)], 0, ">= 1"),
        (Annotated[list[Point], msgspec.Meta(min_length=1)], [], "length >= 1"),
        (Annotated[int, pydantic.Field(gt=0)], 0, "`x`: Expected `int` >= 1"),
        (Annotated[Decimal, pydantic.Field(gt=0)], "0", "`x`: Input should be greater than 0"),
        (Decimal, "NaN", "`x`: expected a finite number"),
        (Box[Annotated[str, pydantic.Field(pattern="^b")]], {"item": "ab"}, "`x.item`: String"),
        (pydantic.HttpUrl, "nowhere", "`x`: Input should be a valid URL"),
    ],
)
async def test_a_refusal_names_the_argument_and_what_was_expected(annotation, sent, said):
    assert said in await refusal(taking(annotation), {"x": sent})


async def test_a_misspelt_argument_is_refused_with_the_valid_names():
    def search(query: str, limit: int = 10): ...

    text = await refusal(search, {"limt": 1})
    assert "unknown argument 'limt': the valid names are 'query', 'limit'" in text
    assert "`query`: required" in text


@pytest.mark.parametrize("sent", [None, "null"])
async def test_null_for_an_argument_that_cannot_be_none_means_its_default(sent):
    assert await received(int, sent, default=10) == 10
    assert await received(int | None, sent, default=10) is None
    assert await received(int, sent, default=None) is None


async def test_a_refusal_is_short_whatever_was_sent():
    arguments = {"x": ["a" * 1000] * 1000, "b" * 100_000: 1}
    assert len(await refusal(taking(list[int]), arguments)) < 2000


async def test_strict_mode_reads_no_text_but_takes_whole_floats():
    assert "expected integer" in await refusal(taking(int), {"x": "5"}, strict=True)
    assert "expected integer" in await refusal(taking(PointModel), {"x": {"x": "5"}}, strict=True)
    assert not (await called(taking(int), {"x": 5.0}, strict=True)).is_error


async def test_a_class_can_refuse_its_fields():
    @dataclass
    class Span:
        start: int
        length: InitVar[int]
        end: int = field(init=False)

        def __post_init__(self, length):
            if length < 0:
                raise ValueError("length is negative")
            self.end = self.start + length

    assert (await received(Span, {"start": 1, "length": 2})).end == 3
    text = await refusal(taking(list[Span]), {"x": [{"start": 1, "length": -1}]})
    assert "`x[0]`: length is negative" in text


built = []


@dataclass
class Shelf:
    boxes: "list[Box]"


@dataclass
class Label:
    text: str

    def __post_init__(self):
        built.append(self.text)
        if self.text == "bad":
            raise ValueError("the label is bad")
        if self.text == "stop":
            next(iter(()))


@dataclass
class Box:
    label: Label
    shelves: list[Shelf]


def box(text, *boxes):
    return {"label": {"text": text}, "shelves": [{"boxes": list(boxes)}]}


async def test_lists_of_nested_records_keep_their_order_and_name_a_fault():
    inner = [Box(Label("c"), [Shelf([])])]
    expected = [Box(Label("a"), [Shelf([])]), Box(Label("b"), [Shelf(inner)])]
    assert await received(list[Box], [box("a"), box("b", box("c"))]) == expected
    text = await refusal(taking(list[Box]), {"x": [box("a"), box("b", box("c"), box("bad"))]})
    assert "`x[1].shelves[0].boxes[1].label`: the label is bad" in text


async def test_a_deep_fault_in_records_does_not_multiply_the_work():
    deep = box("bad")
    for _ in range(12):
        deep = box("a", deep)
    built.clear()
    assert "the label is bad" in await refusal(taking(list[Box]), {"x": [deep]})
    assert built.count("bad") <= 3


async def test_a_record_that_raises_stop_iteration_does_not_shorten_its_list(caplog):
    with pytest.raises(RpcError, match="failed unexpectedly"):
        await called(taking(list[Label]), {"x": [{"text": "a"}, {"text": "stop"}]})
    assert "StopIteration" in caplog.text


async def test_pydantic_fields_give_defaults_and_aliases():
    async def tool(
        size: int = pydantic.Field(5, gt=0),
        tags: list[str] = pydantic.Field(default_factory=list),  # noqa: B008
        source: Annotated[str, pydantic.Field(alias="from")] = "",
    ):
        return [size, tags, source]

    assert (await called(tool, {"from": "a"})).structured_content == {"result": [5, [], "a"]}


async def test_a_pydantic_validator_sees_input_that_the_schema_does_not_describe():
    class Event(pydantic.BaseModel):
        day: dt.date

        @pydantic.model_validator(mode="before")
        @classmethod
        def from_text(cls, value):
            return {"day": value} if isinstance(value, str) else value

    assert await received(Event, "2026-07-28") == Event(day=dt.date(2026, 7, 28))


async def test_other_arguments_go_to_kwargs_as_its_type():
    async def tool(a: int, **rest: Colour):
        return {name: colour.name for name, colour in rest.items()}

    assert (await called(tool, {"a": 1, "b": "red"})).structured_content == {"b": "RED"}
    assert "`b`: expected one of" in await refusal(tool, {"a": 1, "b": "blue"})


async def test_deep_recursive_values_work():
    sent = {"value": "0"}
    for _ in range(95):
        sent = {"value": 1, "children": [sent]}
    assert (await received(Tree, sent)).value == 1


async def test_prompt_arguments_are_read_from_text():
    server = Server("test")

    @server.prompt
    async def plan(days: int, places: list[str], budget: float | None = None) -> str:
        return repr((days, places, budget))

    async with connect(server) as client:
        result = await client.get_prompt("plan", {"days": "3", "places": "a, b", "budget": ""})
    assert result.messages[0].content.text == "(3, ['a', 'b'], None)"


JSON = st.recursive(
    st.sampled_from([None, True, 0, 1.0, 1.5, "", "1", "null", "[1]", "{}", "cat", "red", 10**30]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["x", "kind", "value", "children", "type"]), inner)
    ),
    max_leaves=6,
)
TYPES = [int, Colour, Tree, Cat | Dog, Move | Stop, PointModel, PointTuple, dict[int, list[Point]]]


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.sampled_from(TYPES), JSON)
def test_any_json_is_taken_or_refused_by_name(annotation, sent):
    result = trio.run(called, taking(annotation), {"x": sent})
    assert not result.is_error or "`x" in result.content[0].text


@pytest.mark.parametrize(
    ("changes", "outcome"),
    [
        ({30: "30"}, 780),
        ({3: "3", 30: "30"}, 780),
        ({30: "many"}, "`numbers[30]`: expected integer"),
        ({3: "3", 30: "many"}, "`numbers[30]`: expected integer"),
    ],
)
async def test_every_item_of_a_long_array_is_mended_or_named(changes, outcome):
    server = Server("test")

    @server.tool
    async def total(numbers: list[int]) -> int:
        return sum(numbers)

    async with connect(server) as client:
        numbers = [changes.get(number, number) for number in range(40)]
        result = await client.call_tool("total", {"numbers": numbers})
    assert str(outcome) in result.content[0].text
    assert result.is_error == isinstance(outcome, str)


async def test_other_calls_go_on_while_large_arguments_are_read():
    reading, answered = threading.Event(), threading.Event()

    @dataclass
    class Slow:
        padding: str

        def __post_init__(self):
            reading.set()
            self.overtaken = answered.wait(5)

    tool = taking(Slow)
    async with connect(serving(tool)) as client, trio.open_nursery() as nursery:
        nursery.start_soon(client.call_tool, "tool", {"x": {"padding": " " * 300_000}})
        await eventually(reading.is_set)
        await client.list_tools()
        answered.set()
    assert tool.received.overtaken


@pytest.mark.parametrize(
    "value", ["1e99999999999999999999", "[" * 5000 + "]" * 5000, '"\\ud800"'], ids=range(3)
)
async def test_json_that_python_cannot_hold_is_blamed_on_the_caller(value, caplog):
    frame = json.dumps(request("tools/call", {"name": "tool", "arguments": {"x": "HERE"}}))
    async with Harness(serving(taking(list[float]))) as harness:
        [response] = await harness.exchange(frame.replace('"HERE"', value))
    assert (
        response["result"]["isError"]
        if "result" in response
        else response["error"]["code"] == -32700
    )
    assert caplog.text == ""


async def test_every_item_of_a_long_array_is_converted():
    assert await received(list[int], [1] * 20 + ["2", 3, "4"]) == [1] * 20 + [2, 3, 4]
