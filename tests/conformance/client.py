"""The client that the official conformance suite runs: `-m tests.conformance.client URL`."""

import json
import os
import sys

import trio

from mcp_trio import McpError, connect
from tests.conformance.client_auth import flow_for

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


def be_refused(reason):
    """The suite lets a client fail in any way where it must stop. We want the right one."""

    async def script(client):
        try:
            await client.list_tools()
        except McpError as error:
            if reason in str(error):
                return
            raise
        sys.exit(f"The call did not fail with {reason!r}")

    return script


SCRIPTS = {
    "tools_call": add_numbers,
    "request-metadata": list_tools,
    "http-standard-headers": use_everything,
    "http-custom-headers": make_the_given_calls,
    "json-schema-ref-no-deref": list_tools,
    "json-schema-2020-12-preservation": echo_schema,
    "auth/scope-retry-limit": be_refused("insufficient_scope"),
    "auth/resource-mismatch": be_refused("meant for"),
    "auth/metadata-issuer-mismatch": be_refused("another issuer"),
    "auth/iss-supported-missing": be_refused("does not come from"),
    "auth/iss-wrong-issuer": be_refused("does not come from"),
    "auth/iss-unexpected": be_refused("does not come from"),
    "auth/iss-normalized": be_refused("does not come from"),
}


async def main(url):
    async with connect(
        url,
        auth=await flow_for(SCENARIO, url, CONTEXT) if SCENARIO.startswith("auth/") else None,
        on_elicit=lambda question: {"confirmed": True},
        on_sample=lambda request: "Hello",
        on_roots=list,
    ) as client:
        await SCRIPTS.get(SCENARIO, call_every_tool)(client)


if __name__ == "__main__":
    trio.run(main, sys.argv[-1])
