"""Opening a client: for the length of a block, or in a nursery of the caller's."""

import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any, TypedDict, Unpack

import msgspec
import trio

from .. import types
from .._nursery import require_trio
from .._protocol import meta
from .._protocol.limits import Limits
from .._protocol.version import LIBRARY_VERSION, PROTOCOL_VERSION
from .._transports import table
from .answering import Answerer, OnElicit, OnRoots, OnSample
from .client import Client
from .link import LinkOptions
from .rounds import Callback, Requester


class ConnectOptions(TypedDict, total=False):
    tls: Any
    """A `ClientTls` or an `ssl.SSLContext`. By default, the system's roots are trusted."""
    auth: Any
    """A bearer token, or a flow from `mcp_trio.auth`. In memory, the `Principal` to act as."""
    headers: Mapping[str, str] | None
    proxy: Any
    """A URL, a `Proxy`, or an environment such as `os.environ`. By default, there is none."""
    limits: Limits | None
    on_elicit: OnElicit | None
    on_sample: OnSample | None
    on_roots: OnRoots | None
    on_log: Callback[types.LogMessage] | None
    log_level: types.LoggingLevel
    """The least severe that `on_log` gets. By default "debug"."""
    info: types.Implementation
    """What the client calls itself."""
    capabilities: types.ClientCapabilities
    """Declared besides, or in place of, those that follow from the callbacks."""
    tasks: bool
    """Whether the server may make tasks of calls. By default it may."""
    telemetry: Any
    """A `mcp_trio.otel.Telemetry`, to trace and time each request."""


@asynccontextmanager
async def connect(target: table.Target, **options: Unpack[ConnectOptions]) -> AsyncIterator[Client]:
    """A client of a URL, a `Command`, a `Server` in this process, or a byte stream.

    Leaving the block cancels the calls that are still open, and ends a child process's whole tree.
    An exception from the block comes out unchanged.
    """
    async with open_requester(target, options) as requester:
        yield Client(requester)


@asynccontextmanager
async def open_requester(target: table.Target, options: ConnectOptions) -> AsyncIterator[Requester]:
    require_trio()
    _check_target(target)
    if unknown := options.keys() - ConnectOptions.__optional_keys__:
        raise TypeError(f"connect has no option {min(unknown)!r}")
    limits = options.get("limits") or Limits()
    headers = {name.lower(): value for name, value in (options.get("headers") or {}).items()}
    answerer = Answerer(options.get("on_elicit"), options.get("on_sample"), options.get("on_roots"))
    tls, auth, proxy = options.get("tls"), options.get("auth"), options.get("proxy")
    link_options = LinkOptions(limits, tls, auth, headers, proxy, answerer.answer)
    async with table.open_link(target, link_options) as link:
        telemetry = options.get("telemetry")
        traced = telemetry.wrap_link(link, target) if telemetry else None
        identity, on_log = _identity(options, answerer), options.get("on_log")
        requester = Requester(link, link_options, identity, answerer, on_log, traced)
        try:
            yield requester
        finally:
            requester.close()
            await requester.checker.aclose()


async def start_client(
    nursery: trio.Nursery, target: table.Target, **options: Unpack[ConnectOptions]
) -> Client:
    """A client that lives in `nursery` until `aclose`, which any task may call, in any order.

    Cancelling the nursery closes it too. Cancelling this call leaves nothing open.
    """
    client: Client = await nursery.start(_hold_open, target, options, name="mcp_trio client")
    return client


async def _hold_open(
    target: table.Target, options: ConnectOptions, task_status: trio.TaskStatus[Client]
) -> None:
    closing, closed = trio.Event(), trio.Event()
    try:
        async with open_requester(target, options) as requester:

            async def release() -> None:
                closing.set()
                if requester.closing_waits_for_others:
                    closed.set()
                await closed.wait()

            task_status.started(Client(requester, release))
            await closing.wait()
    finally:
        closed.set()


def _check_target(target: object) -> None:
    advice = 'To start a server, connect to Command(["python", "app.py"])'
    if isinstance(target, list | tuple | os.PathLike):
        raise TypeError(f"A {type(target).__name__} is not a target. {advice}")
    if isinstance(target, str) and ".py" in target and ":" not in target:
        raise ValueError(f"{target!r} is not a URL. {advice}")


def _identity(options: ConnectOptions, answerer: Answerer) -> types.JsonObject:
    """The `_meta` that every request carries."""
    capabilities = msgspec.to_builtins(answerer.capabilities())
    capabilities |= msgspec.to_builtins(options.get("capabilities", {}))
    if options.get("tasks", True):
        capabilities.setdefault("extensions", {})[meta.TASKS_EXTENSION] = {}
    info = options.get("info") or types.Implementation("mcp_trio", LIBRARY_VERSION)
    identity = {
        meta.VERSION: PROTOCOL_VERSION,
        meta.CLIENT_INFO: msgspec.to_builtins(info),
        meta.CLIENT_CAPABILITIES: capabilities,
    }
    if options.get("on_log"):
        identity[meta.LOG_LEVEL] = options.get("log_level", "debug")
    return identity
