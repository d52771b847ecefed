"""The official Python SDK's client. It uses the URL or command given, and prints what it saw."""

import asyncio
import json
import sys

from mcp import Client, StdioServerParameters
from mcp.types import ElicitResult


async def main(target, *arguments):
    progress = []

    async def answer(context, question):
        return ElicitResult(action="accept", content={"value": question.message})

    async def on_progress(done, total, message):
        progress.append(done)

    server = StdioServerParameters(command=target, args=list(arguments)) if arguments else target
    async with Client(server, elicitation_callback=answer) as client:
        added = await client.call_tool("add", {"a": 2, "b": 3})
        interview = await client.call_tool("interview", progress_callback=on_progress)
        seen = {
            "version": client.protocol_version,
            "tools": [tool.name for tool in (await client.list_tools()).tools],
            "sum": added.structured_content,
            "interview": interview.content[0].text,
            "note": (await client.read_resource("notes://a")).contents[0].text,
            "prompt": (await client.get_prompt("review", {"code": "x"})).messages[0].content.text,
            "progress": progress,
        }
    print(json.dumps(seen))


asyncio.run(main(*sys.argv[1:]))
