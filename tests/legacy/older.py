"""Messages of the handshake era, and a server to send them to."""

from mcp_trio import Context, Elicit, InputRequired, Server, types


def message(method, id=1, **params):
    return {"jsonrpc": "2.0", "method": method, "params": params} | (
        {} if id is None else {"id": id}
    )


def initialize(version="2025-11-25"):
    who = {"name": "host", "version": "1"}
    return message(
        "initialize", protocolVersion=version, capabilities={"elicitation": {}}, clientInfo=who
    )


def call(name, id=1):
    return message("tools/call", id, name=name)


def accept(question, value):
    return {
        "jsonrpc": "2.0",
        "id": question["id"],
        "result": {"action": "accept", "content": {"value": value}},
    }


def make_server(**options):
    server = Server("test", "1.0", instructions="Be brief.", **options)
    server.events = []
    server.add_resource("n://{name}", lambda name: name, name="note")

    @server.tool(task="optional")
    async def job(ctx: Context) -> str:
        return ctx.client.info.name if ctx.client.info else "unknown"

    @server.tool
    async def ask_twice(ctx: Context) -> int:
        server.events.append("began")
        try:
            return await ctx.elicit("First?", int) + await ctx.elicit("Second?", int)
        finally:
            server.events.append("ended")

    @server.tool
    async def ask_twice_statelessly(ctx: Context) -> int | InputRequired:
        numbers = (ctx.request_state or []) + [r.content["value"] for r in ctx.responses.values()]
        return (
            sum(numbers)
            if len(numbers) == 2
            else InputRequired({"n": Elicit("Next?", int)}, numbers)
        )

    @server.tool
    async def chatter(ctx: Context) -> None:
        await ctx.progress(1)
        await ctx.log("debug", "detail")
        await ctx.log("info", "news")

    @server.tool
    async def media():
        return [types.AudioContent(b"1", "audio/wav"), types.ResourceLink("n://a", "a")]

    return server
