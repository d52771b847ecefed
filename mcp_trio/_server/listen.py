"""`subscriptions/listen`: which of the events that a client asks for it gets, and for how long."""

import time
from collections.abc import Awaitable, Callable
from functools import partial

import trio
from msgspec import Struct

from .._protocol import meta, methods
from .._protocol.capabilities import TASKS, require_capabilities
from .._protocol.codec import encode
from .._protocol.errors import over_limit
from .._protocol.jsonrpc import encode_notification
from .._protocol.limits import Limits
from .._protocol.uri_template import normalize_uri
from ..types import Result, SubscriptionFilter
from .call import Call, Round
from .subscriptions import Subscription
from .tasks import task_topic


class _Params(Struct):
    notifications: SubscriptionFilter


def resource_topic(uri: str) -> str:
    return f"resource {normalize_uri(uri)}"


async def listen(call: Call) -> Result:
    core, round = call.core, call.round
    id, engine = round.request.id, round.engine
    wanted = round.request.params_as(_Params).notifications
    _check_filter(wanted, core.limits)
    granted = SubscriptionFilter() if core.stateless else await _grant(call, wanted)
    check_stream_count(core.subscriptions.count, core.limits)
    core.backend.check_listening()
    stamp = {meta.SUBSCRIPTION_ID: id}
    round.notify(
        encode_notification(methods.ACKNOWLEDGED, {"_meta": stamp, "notifications": granted})
    )
    topics = _topics(call, granted)
    if not topics or engine.draining:
        return Result(meta=stamp)
    subscription = Subscription(round, topics)
    end = partial(core.subscriptions.end, subscription)
    core.subscriptions.add(subscription)
    engine.on_drain.add(end)
    try:
        for task_id in granted.task_ids or ():  # only now, so that no ending falls in between
            if change := await core.tasks.ending(task_id, call):
                subscription.deliver(change.topic, change.frame_before_id(), is_last=True)
        return await while_token_lasts(round, subscription.run)
    finally:
        engine.on_drain.discard(end)
        core.subscriptions.remove(subscription)


def check_stream_count(open_streams: int, limits: Limits) -> None:
    if open_streams >= limits.max_subscriptions:
        raise over_limit("Too many listen streams", "max_subscriptions", limits.max_subscriptions)


async def while_token_lasts(round: Round, run: Callable[[], Awaitable[None]]) -> Result:
    """Run a stream until it ends or its caller's token expires, and give its final result."""
    principal, expired = round.peer.principal, {}
    if principal is None or principal.expires_at is None:
        await run()
    else:
        with trio.move_on_after(max(0, principal.expires_at - time.time())) as validity:
            await run()
        expired = {meta.TOKEN_EXPIRED: True} if validity.cancelled_caught else {}
    return Result(meta={meta.SUBSCRIPTION_ID: round.request.id, **expired})


def _check_filter(wanted: SubscriptionFilter, limits: Limits) -> None:
    named = len(wanted.resource_subscriptions or ()) + len(wanted.task_ids or ())
    if named > (limit := limits.max_subscription_uris):
        raise over_limit("The filter names too much", "max_subscription_uris", limit)
    if len(encode(wanted)) > limits.max_filter_bytes:
        raise over_limit("The filter is too large", "max_filter_bytes", limits.max_filter_bytes)


async def _grant(call: Call, wanted: SubscriptionFilter) -> SubscriptionFilter:
    """The part of a filter that this server can honour."""
    core, round = call.core, call.round
    uris = wanted.resource_subscriptions if core.resources.offered else None
    for uri in uris or ():
        if found := core.resources.find(uri):
            found[0].handler.check_scopes(round.peer)
    if wanted.task_ids:
        require_capabilities(TASKS, round.meta.capabilities)
    named = dict.fromkeys(wanted.task_ids or ())
    tasks = [id for id in named if await core.tasks.may_listen(id, call)]
    return SubscriptionFilter(
        tools_list_changed=(wanted.tools_list_changed and core.tools.offered) or None,
        prompts_list_changed=(wanted.prompts_list_changed and core.prompts.offered) or None,
        resources_list_changed=(wanted.resources_list_changed and core.resources.offered) or None,
        resource_subscriptions=uris or None,
        task_ids=tasks or None,
    )


def _topics(call: Call, granted: SubscriptionFilter) -> set[str]:
    return {
        *methods.list_changes(granted),
        *map(resource_topic, granted.resource_subscriptions or ()),
        *(task_topic(id, call.round.peer.owner) for id in granted.task_ids or ()),
    }
