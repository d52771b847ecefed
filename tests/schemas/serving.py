"""One function as a server's only tool, seen from a client."""

from mcp_trio import Server, connect


def serving(function, **options):
    server = Server("test")
    server.add_tool(function, name="tool", **options)
    return server


def taking(annotation, **default):
    """A tool whose one parameter, `x`, has this type and perhaps a `default=`."""

    async def tool(x):
        tool.received = x

    tool.__annotations__ = {"x": annotation}
    tool.__defaults__ = tuple(default.values())
    return tool


def returning(annotation, value):
    async def tool():
        return value

    tool.__annotations__ = {"return": annotation}
    return tool


async def listed(function, **options):
    async with connect(serving(function, **options)) as client:
        [tool] = await client.list_tools()
        return tool


async def called(function, arguments=None, **options):
    async with connect(serving(function, **options)) as client:
        return await client.call_tool("tool", arguments)


async def published(annotation, **default):
    return (await listed(taking(annotation, **default))).input_schema["properties"]["x"]


async def received(annotation, sent, **default):
    tool = taking(annotation, **default)
    result = await called(tool, {"x": sent})
    assert not result.is_error, result.content[0].text
    return tool.received


async def refusal(function, arguments, **options):
    result = await called(function, arguments, **options)
    assert result.is_error
    return result.content[0].text
