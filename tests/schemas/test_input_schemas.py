"""What a tool publishes about its arguments, and what is refused at registration."""

import functools
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, make_dataclass
from typing import Annotated, Literal

import jsonschema_rs
import msgspec
import pydantic
import pytest

from mcp_trio import Context, Header
from tests.schemas import postponed
from tests.schemas.models import Colour, Point, PointModel, Tree, TreeModel
from tests.schemas.serving import called, listed, published, refusal, serving, taking

REGION = Annotated[str, Header("Region")]


@dataclass
class Place:
    region: REGION


class PlaceModel(pydantic.BaseModel):
    region: REGION


async def test_a_plain_function_has_a_plain_schema():
    def search(query: Annotated[str, "Words."], ctx: Context, limit: int | None = None, page=1): ...

    assert (await listed(search)).input_schema == {
        "type": "object",
        "properties": {
            "query": {"type": "string", "description": "Words."},
            "limit": {"type": "integer"},
            "page": {"default": 1},
        },
        "required": ["query"],
        "additionalProperties": False,
    }


async def test_choices_keep_their_order_and_have_a_type():
    assert await published(Literal["z", "a"]) == {"type": "string", "enum": ["z", "a"]}
    schema = await published(Colour, default=Colour.GREEN)
    assert schema == {"type": "string", "enum": ["red", "green"], "default": "green"}


@pytest.mark.parametrize(
    "metadata", [msgspec.Meta(ge=1, description="d"), pydantic.Field(ge=1, description="d")]
)
async def test_constraints_are_published(metadata):
    schema = await published(Annotated[int | None, metadata], default=None)
    assert schema == {"type": "integer", "minimum": 1, "description": "d"}


@pytest.mark.parametrize("kind", [Point, PointModel])
async def test_nested_types_are_inlined_unless_asked_otherwise(kind):
    assert (await published(list[kind]))["items"]["required"] == ["x"]
    schema = (await listed(taking(list[kind]), inline_refs=False)).input_schema
    assert schema["properties"]["x"]["items"] == {"$ref": f"#/$defs/{kind.__name__}"}
    assert schema["$defs"][kind.__name__]["required"] == ["x"]


@pytest.mark.parametrize("kind", [Tree, TreeModel])
async def test_recursion_keeps_a_reference(kind):
    schema = (await listed(taking(kind))).input_schema
    assert jsonschema_rs.is_valid(schema, {"x": {"value": 1, "children": [{"value": 2}]}})
    assert not jsonschema_rs.is_valid(schema, {"x": {"value": 1, "children": [{"value": "a"}]}})


async def test_types_that_share_a_name_stay_apart():
    first = make_dataclass("Item", [("a", int)])
    second, third = (pydantic.create_model("Item", **{name: (int, ...)}) for name in "bc")
    schema = await published(tuple[first, list[second], list[third]])
    required = [item.get("items", item)["required"] for item in schema["prefixItems"]]
    assert required == [["a"], ["b"], ["c"]]


@pytest.mark.parametrize("kind", [Place, PlaceModel])
@pytest.mark.parametrize("inline_refs", [True, False])
async def test_a_header_is_published_on_a_nested_field(kind, inline_refs):
    tool = await listed(taking(kind | None, default=None), inline_refs=inline_refs)
    region = tool.input_schema["properties"]["x"]["properties"]["region"]
    assert region == {"type": "string", "x-mcp-header": "Region"}


async def test_a_header_may_be_null():
    assert await published(REGION | None) == {"type": ["string", "null"], "x-mcp-header": "Region"}


@pytest.mark.parametrize(
    "annotation", [list[REGION], list[PlaceModel], REGION | int, Annotated[float, Header("A")]]
)
def test_a_header_in_an_invalid_place_fails_at_registration(annotation):
    with pytest.raises(ValueError, match="x-mcp-header"):
        serving(taking(annotation))


@pytest.mark.parametrize(
    "annotation",
    [complex, list[Callable], dict[Point, int], Annotated[str, msgspec.Meta(ge=1)], "Missing"],
)
def test_a_type_with_no_json_form_fails_at_registration(annotation):
    with pytest.raises(TypeError, match="parameter 'x'"):
        serving(taking(annotation))


@pytest.mark.parametrize("function", [lambda x, /: 0, lambda *x: 0])
def test_a_parameter_must_have_a_name_to_be_given_by(function):
    with pytest.raises(TypeError, match="parameter 'x'"):
        serving(function)


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


@pytest.mark.parametrize(
    "function",
    [
        functools.partial(postponed.paint, secret="s"),
        functools.partial(logged(postponed.paint), secret="s"),
        postponed.Painter(),
    ],
)
async def test_postponed_annotations_resolve_through_wrappers(function):
    tool = await listed(function)
    assert tool.description == "Paint."
    assert list(tool.input_schema["properties"]) == ["job"]
    assert tool.input_schema["properties"]["job"]["description"] == "What to do."
    assert (await called(function, {"job": {"colour": "red"}})).content[0].text == "RED"


GOOGLE = """Find things.

    Slowly.

    Args:
        x (dict(str, int)): What to find,
            on two lines: really.

    Returns:
        Things.

    Example:
        find(1)
    """
NUMPY = """Find things.

    Slowly.

    Parameters
    ----------
    x : int
        What to find,
        on two lines: really.

    Returns
    -------
    list
        Things.
    """
SPHINX = """Find things.

    Slowly.

    :param int x: What to find,
        on two lines: really.
    :type x: int
    :returns: Things.
    """


@pytest.mark.parametrize(
    ("docstring", "rest"), [(GOOGLE, "\n\nExample:\n    find(1)"), (NUMPY, ""), (SPHINX, "")]
)
async def test_a_docstring_describes_the_tool_and_its_parameters(docstring, rest):
    function = taking(int)
    function.__doc__ = docstring
    tool = await listed(function)
    assert tool.description == "Find things.\n\nSlowly." + rest
    described = tool.input_schema["properties"]["x"]["description"]
    assert described == "What to find, on two lines: really."


async def test_explicit_metadata_wins_over_the_docstring():
    function = taking(Annotated[int, msgspec.Meta(description="Mine.")])
    function.__doc__ = GOOGLE
    assert (await listed(function)).input_schema["properties"]["x"]["description"] == "Mine."


HAND_WRITTEN = {
    "type": "object",
    "$defs": {"count": {"type": "integer", "minimum": 1}},
    "properties": {"count": {"$ref": "#/$defs/count"}, "name": {"type": "string"}},
    "dependentRequired": {"name": ["count"]},
}


async def test_a_hand_written_schema_is_published_and_enforced():
    async def tool(**arguments):
        return arguments

    options = {"input_schema": HAND_WRITTEN}
    assert (await listed(tool, **options)).input_schema == HAND_WRITTEN
    assert (await called(tool, {"count": "2"}, **options)).structured_content == {"count": 2}
    assert "`count`: the value is less than" in await refusal(tool, {"count": 0}, **options)
    assert '"count" is a required' in await refusal(tool, {"name": "a"}, **options)


async def test_kwargs_cannot_replace_the_context():
    async def tool(ctx: Context, **arguments): ...

    assert "`ctx`" in await refusal(tool, {"ctx": 1}, input_schema=HAND_WRITTEN)


@pytest.mark.parametrize("schema", [{"type": "array"}, {"type": "object", "required": "a"}])
def test_an_invalid_hand_written_schema_fails_at_registration(schema):
    with pytest.raises(ValueError, match="input_schema"):
        serving(lambda: None, input_schema=schema)


def test_a_reference_to_a_file_is_not_followed(tmp_path):
    (tmp_path / "other.json").write_text("{}")
    schema = {"type": "object", "$ref": (tmp_path / "other.json").as_uri()}
    with pytest.raises(ValueError, match="input_schema"):
        serving(lambda: None, input_schema=schema)


def test_annotations_alone_load_neither_pydantic_nor_a_validator():
    program = """
import dataclasses, sys
from mcp_trio import Server
@dataclasses.dataclass
class Row:
    n: int
def echo(rows: list[Row]) -> list[Row]: ...
Server("test").add_tool(echo)
sys.exit(any(name in sys.modules for name in ("pydantic", "jsonschema_rs")))
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


def test_a_context_with_no_annotation_is_not_taken_for_an_argument():
    with pytest.raises(TypeError, match="annotate it as Context"):
        serving(lambda ctx: None)
