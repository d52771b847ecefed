"""The server that the official conformance suite tests: `python server.py --port N [--legacy]`."""

import argparse
import io
import json
import wave
from dataclasses import dataclass
from typing import Annotated

import trio

from mcp_trio import (
    Context,
    Declined,
    Elicit,
    Header,
    Http,
    InputRequired,
    Roots,
    RpcError,
    Sample,
    Server,
    ToolError,
)
from mcp_trio.types import (
    AudioContent,
    EmbeddedResource,
    ImageContent,
    ResourceContents,
    TextContent,
)

server = Server("mcp_trio conformance fixture", version="1.0")

PIXEL = bytes.fromhex(
    "89504e470d0a1a0a0000000d4948445200000001000000010802000000907753de"
    "0000000c49444154789c63f8cfc0000003010100c9fe92ef0000000049454e44ae426082"
)
IMAGE = ImageContent(PIXEL, "image/png")


def embedded(uri, text, mime_type="text/plain"):
    return EmbeddedResource(ResourceContents(uri, text, mime_type=mime_type))


def form(**properties):
    return {"type": "object", "properties": properties}


# Content


@server.tool
async def test_simple_text() -> str:
    """Gives text."""
    return "This is a simple text response for testing."


@server.tool
async def test_image_content():
    """Gives an image."""
    return IMAGE


@server.tool
async def test_audio_content():
    """Gives a moment of silence."""
    sound = io.BytesIO()
    with wave.open(sound, "wb") as writer:
        writer.setparams((1, 1, 8000, 0, "NONE", ""))
        writer.writeframes(b"\x80" * 8)
    return AudioContent(sound.getvalue(), "audio/wav")


@server.tool
async def test_embedded_resource():
    """Gives a resource."""
    return embedded("test://embedded-resource", "This is an embedded resource content.")


@server.tool
async def test_multiple_content_types():
    """Gives three kinds of block."""
    data = embedded("test://mixed-content-resource", '{"test":"data"}', "application/json")
    return [TextContent("Multiple content types test:"), IMAGE, data]


@server.tool
async def test_error_handling() -> str:
    """Fails."""
    raise ToolError("This tool intentionally returns an error for testing")


@server.tool
async def test_tool_with_progress(ctx: Context) -> str:
    """Reports progress three times."""
    for done in (0, 50, 100):
        await ctx.progress(done, total=100)
        await trio.sleep(0.05)
    return "done"


@server.tool(name="test_logging_tool")
@server.tool
async def test_tool_with_logging(ctx: Context) -> str:
    """Logs three times."""
    for line in ("Tool execution started", "Tool processing data", "Tool execution completed"):
        await ctx.log("info", line)
        await trio.sleep(0.05)
    return "done"


@server.tool(requires=["sampling"])
async def test_missing_capability() -> str:
    """Runs only for clients that can sample."""
    return "done"


@server.tool
async def routed(region: Annotated[str, Header("Region")]) -> str:
    """Has an argument that travels in a header."""
    return region


@server.tool(
    input_schema={
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "type": "object",
        "$defs": {
            "address": form(street={"type": "string"}, city={"type": "string"})
            | {"$anchor": "addressDef"}
        },
        "properties": {
            "name": {"type": "string"},
            "address": {"$ref": "#/$defs/address"},
            "contactMethod": {"type": "string", "enum": ["phone", "email"]},
            "phone": {"type": "string"},
            "email": {"type": "string"},
        },
        "allOf": [{"anyOf": [{"required": ["phone"]}, {"required": ["email"]}]}],
        "if": {"properties": {"contactMethod": {"const": "phone"}}, "required": ["contactMethod"]},
        "then": {"required": ["phone"]},
        "else": {"required": ["email"]},
        "additionalProperties": False,
    }
)
async def json_schema_2020_12_tool(**contact) -> str:
    """Has a hand-written schema."""
    return json.dumps(contact)


# Changes


async def passing_through() -> str:
    """Is added and removed again."""
    return ""


@server.tool
async def test_trigger_tool_change() -> str:
    """Changes the list of tools."""
    server.add_tool(passing_through)
    server.remove_tool("passing_through")
    return "done"


@server.tool
async def test_trigger_prompt_change() -> str:
    """Changes the list of prompts."""
    server.add_prompt(passing_through)
    server.remove_prompt("passing_through")
    return "done"


# Resources and prompts


@server.resource("test://watched-resource")
@server.resource("test://static-text")
async def static_text() -> str:
    """Some text."""
    return "This is the content of the static text resource."


@server.resource("test://static-binary", mime_type="image/png")
async def static_binary() -> bytes:
    """An image."""
    return PIXEL


@server.resource("test://template/{id}/data")
async def template(id: str) -> dict:
    """Data about an id."""
    return {"id": id, "templateTest": True, "data": f"Data for ID: {id}"}


@server.prompt
async def test_simple_prompt() -> str:
    """Takes nothing."""
    return "This is a simple prompt for testing."


@server.prompt
async def test_prompt_with_arguments(arg1: str, arg2: str) -> str:
    """Takes two arguments."""
    return f"Prompt with arguments: arg1='{arg1}', arg2='{arg2}'"


@server.prompt
async def test_prompt_with_embedded_resource(resourceUri: str):
    """Holds a resource."""
    return [embedded(resourceUri, "Embedded resource content for testing."), "Process it."]


@server.prompt
async def test_prompt_with_image():
    """Holds an image."""
    return [IMAGE, "Describe it."]


@server.completion
async def suggest(value: str) -> list[str]:
    return [word for word in ("paris", "park", "party") if word.startswith(value)]


# Asking with InputRequired


@dataclass
class Name:
    name: str


@dataclass
class Agreement:
    ok: bool


@dataclass
class Colour:
    color: str


NAME = Elicit("What is your name?", Name)


def unanswered(ctx, state=None, **questions):
    missing = {key: question for key, question in questions.items() if key not in ctx.responses}
    return InputRequired(missing, state) if missing else None


@server.tool
async def test_input_required_result_elicitation(ctx: Context):
    """Asks the user."""
    return (
        unanswered(ctx, user_name=NAME) or f"Hello, {NAME.read(ctx.responses['user_name']).name}!"
    )


@server.tool
async def test_input_required_result_sampling(ctx: Context):
    """Asks the model."""
    question = Sample("What is the capital of France?", max_tokens=100)
    asking = unanswered(ctx, capital_question=question)
    return asking or ctx.responses["capital_question"].content


@server.tool
async def test_input_required_result_list_roots(ctx: Context):
    """Asks for roots."""
    asking = unanswered(ctx, client_roots=Roots())
    return asking or " ".join(root.uri for root in ctx.responses["client_roots"].roots)


@server.tool(name="test_input_required_result_tampered_state")
@server.tool
async def test_input_required_result_request_state(ctx: Context):
    """Sends its state round."""
    return unanswered(ctx, "state-ok", confirm=Elicit("Confirm", Agreement)) or ctx.request_state


@server.tool
async def test_input_required_result_multiple_inputs(ctx: Context):
    """Asks three things at once."""
    questions = {"user_name": NAME, "greeting": Sample("Greet me"), "client_roots": Roots()}
    return unanswered(ctx, "asked", **questions) or f"Got {len(ctx.responses)} answers"


@server.tool
async def test_input_required_result_multi_round(ctx: Context):
    """Asks one thing after another."""
    known = ctx.request_state or {}
    for key, question in ("step1", NAME), ("step2", Elicit("Which colour?", Colour)):
        if key in ctx.responses:
            known[key] = ctx.responses[key].content
        if key not in known:
            return InputRequired({key: question}, known)
    return json.dumps(known)


@server.tool
async def test_input_required_result_capabilities(ctx: Context):
    """Asks only what the client can answer."""
    can, questions = ctx.client.capabilities, {}
    if can.elicitation is not None:
        questions["user_name"] = NAME
    if can.sampling is not None:
        questions["greeting"] = Sample("Greet me")
    return unanswered(ctx, **questions) or "done"


@server.prompt
async def test_input_required_result_prompt(ctx: Context):
    """Asks before it is filled in."""
    question = Elicit("What is it about?", form(context={"type": "string"}))
    return unanswered(ctx, user_context=question) or str(ctx.responses["user_context"].content)


# Asking from inside the handler


async def report(ctx, message, schema):
    try:
        content = await ctx.elicit(message, schema)
    except Declined as refusal:
        return f"Elicitation completed: action={refusal.action}"
    return f"Elicitation completed: action=accept, content={json.dumps(content)}"


@server.tool
async def test_sampling(prompt: str, ctx: Context) -> str:
    """Asks the model."""
    return f"LLM response: {(await ctx.sample(prompt, max_tokens=100)).content.text}"


@server.tool(name="test_streaming_elicitation")
@server.tool
async def test_elicitation(ctx: Context, message: str = "Who are you?") -> str:
    """Asks the user."""
    schema = form(username={"type": "string"}, email={"type": "string"})
    return await report(ctx, message, schema | {"required": ["username", "email"]})


@server.tool
async def test_elicitation_sep1034_defaults(ctx: Context) -> str:
    """Asks with a default in every field."""
    schema = form(
        name={"type": "string", "default": "John Doe"},
        age={"type": "integer", "default": 30},
        score={"type": "number", "default": 95.5},
        status={"type": "string", "enum": ["active", "inactive", "pending"], "default": "active"},
        verified={"type": "boolean", "default": True},
    )
    return await report(ctx, "Check these", schema)


@server.tool
async def test_elicitation_sep1330_enums(ctx: Context) -> str:
    """Asks with every kind of choice."""
    plain = {"type": "string", "enum": ["option1", "option2", "option3"]}
    titled = [{"const": f"value{n}", "title": f"Choice {n}"} for n in (1, 2, 3)]
    schema = form(
        untitledSingle=plain,
        titledSingle={"type": "string", "oneOf": titled},
        legacyEnum={"type": "string", "enum": ["opt1", "opt2"], "enumNames": ["One", "Two"]},
        untitledMulti={"type": "array", "items": plain},
        titledMulti={"type": "array", "items": {"anyOf": titled}},
    )
    return await report(ctx, "Choose", schema)


# Tasks


@server.tool
async def greet(name: str) -> str:
    """Is never a task."""
    return f"Hello, {name}!"


@server.tool(task="optional")
async def slow_compute(seconds: float, label: str = "") -> str:
    """Takes a while."""
    await trio.sleep(seconds)
    return f"Computed {label}"


@server.tool(task="required")
async def failing_job() -> str:
    """Fails as a tool."""
    raise ToolError("The job failed")


@server.tool(task="optional")
async def protocol_error_job() -> str:
    """Fails as a request."""
    raise RpcError(-32603, "The job broke")


@server.tool(task="optional")
async def confirm_delete(filename: str, ctx: Context) -> str:
    """Asks once, as a task."""
    return await report(ctx, f"Delete {filename}?", form(confirm={"type": "boolean"}))


@server.tool(task="optional")
async def multi_input(ctx: Context) -> str:
    """Asks twice at once, as a task."""
    name, confirm = form(name={"type": "string"}), form(confirm={"type": "boolean"})
    return json.dumps(await ctx.ask(Elicit("Name?", name), Elicit("Sure?", confirm)))


@server.tool(requires=["io.modelcontextprotocol/tasks"])
async def test_tool_with_task(ctx: Context) -> str:
    """Asks first, and becomes a task afterwards."""
    user = await ctx.elicit("What is your name?", Name)
    await ctx.start_task()
    return f"Hello, {user.name}!"


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int, default=3000)
    parser.add_argument("--legacy", action="store_true")
    options = parser.parse_args()
    server.run(Http(f"http://127.0.0.1:{options.port}/mcp", legacy=options.legacy))
