"""A type becomes an elicitation form, and the answer comes back as that type."""

import datetime as dt
from dataclasses import dataclass, field
from typing import Annotated, Literal

import msgspec
import pytest

from mcp_trio import Context, Elicit, Server, connect
from mcp_trio.types import ElicitResult
from tests.schemas.models import Box, Colour, Level, Point, PointDict, PointModel, PointStruct


async def asked(kind, content):
    """The schema that the client saw, and the answer or error that the handler got."""
    server, seen = Server("test"), {}

    @server.tool
    async def ask(ctx: Context) -> None:
        try:
            seen["outcome"] = await ctx.elicit("?", kind)
        except TypeError as error:
            seen["outcome"] = error

    async def answer(question):
        seen["schema"] = question.requested_schema
        return ElicitResult("accept", content)

    async with connect(server, on_elicit=answer) as client:
        await client.call_tool("ask")
    return seen.get("schema"), seen["outcome"]


@dataclass
class Booking:
    day: dt.date
    guests: Annotated[int, msgspec.Meta(gt=0, le=8, title="Guests")] = 2
    note: str | None = None
    colours: set[Colour] = field(default_factory=set)


async def test_a_form_has_only_the_keywords_that_clients_must_know():
    schema, booking = await asked(Booking, {"day": "2026-07-28", "colours": ["red"]})
    assert booking == Booking(dt.date(2026, 7, 28), colours={Colour.RED})
    guests = {"type": "integer", "title": "Guests", "default": 2, "minimum": 1, "maximum": 8}
    assert schema == {
        "type": "object",
        "properties": {
            "day": {"type": "string", "format": "date"},
            "guests": guests,
            "note": {"type": "string"},
            "colours": {"type": "array", "items": {"type": "string", "enum": ["red", "green"]}},
        },
        "required": ["day"],
    }


@pytest.mark.parametrize("kind", [Point, PointDict, PointModel, PointStruct])
async def test_each_family_of_types_can_be_a_form(kind):
    assert (await asked(kind, {"x": "1"}))[1] == kind(x=1)


@pytest.mark.parametrize(
    ("kind", "sent", "expected"),
    [(bool, False, False), (str, "", ""), (Literal["a"], "a", "a"), (Colour, "red", Colour.RED)],
)
async def test_a_bare_type_is_one_field(kind, sent, expected):
    schema, answer = await asked(kind, {"value": sent})
    assert (schema["required"], answer) == (["value"], expected)


async def test_a_raw_schema_is_sent_as_it_is():
    schema = {"type": "object", "properties": {"age": {"type": "integer", "minimum": 0}}}
    assert await asked(schema, {"age": 3}) == (schema, {"age": 3})


@pytest.mark.parametrize("kind", [Box[Point], list[int], Level, int | str, {"type": "string"}])
async def test_what_a_form_cannot_show_is_refused_before_anyone_is_asked(kind):
    schema, outcome = await asked(kind, {})
    assert schema is None
    assert isinstance(outcome, TypeError)


def test_an_endless_list_is_not_read():
    with pytest.raises(ValueError, match="65536"):
        Elicit("Which?", list[Literal["a"]]).read(
            {"action": "accept", "content": {"value": "a," * 40_000}}
        )
