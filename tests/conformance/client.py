"""The client that the official conformance suite runs: `client.py SERVER_URL`."""

import json
import os
import sys

import trio

from mcp_trio import connect

SCENARIO = os.environ["MCP_CONFORMANCE_SCENARIO"]
CONTEXT = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}"))


async def list_tools(client):
    await client.list_tools()


async def add_numbers(client):
    await client.list_tools()
    await client.call_tool("add_numbers", {"a": 2, "b": 3})


async def call_every_tool(client):
    for tool in await client.list_tools():
        await client.call_tool(tool.name, dict.fromkeys(tool.input_schema.get("required", ()), "x"))


async def use_everything(client):
    await call_every_tool(client)
    for resource in await client.list_resources():
        await client.read_resource(resource.uri)
    for prompt in await client.list_prompts():
        await client.get_prompt(prompt.name)


async def make_the_given_calls(client):
    await client.list_tools()
    for call in CONTEXT["toolCalls"]:
        await client.call_tool(call["name"], call["arguments"])


async def echo_schema(client):
    schemas = {tool.name: tool.input_schema for tool in await client.list_tools()}
    await client.call_tool("json_schema_echo", {"schema": schemas["json_schema_2020_12_tool"]})


SCRIPTS = {
    "tools_call": add_numbers,
    "request-metadata": list_tools,
    "sep-2322-client-request-state": call_every_tool,
    "http-standard-headers": use_everything,
    "http-custom-headers": make_the_given_calls,
    "http-invalid-tool-headers": call_every_tool,
    "json-schema-ref-no-deref": list_tools,
    "json-schema-2020-12-preservation": echo_schema,
}


async def main(url):
    async with connect(
        url,
        on_elicit=lambda question: {"confirmed": True},
        on_sample=lambda request: "Hello",
        on_roots=list,
    ) as client:
        await SCRIPTS[SCENARIO](client)


if __name__ == "__main__":
    trio.run(main, sys.argv[-1])
