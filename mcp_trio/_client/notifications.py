"""What a client knows of each kind of notification, so that its links need not."""

import logging
from typing import TypeVar

import msgspec

from .._protocol import meta, methods
from .._protocol.codec import encode
from .._protocol.jsonrpc import Message
from .link import Outgoing

logger = logging.getLogger("mcp_trio.client")

T = TypeVar("T")


def read_notification(notification: Message, kind: type[T]) -> T | None:
    """Its parameters as `kind`. An invalid one is logged, and gives `None`."""
    try:
        return msgspec.convert(notification.params or {}, kind)
    except msgspec.ValidationError as error:
        logger.warning("Skipped an invalid %s: %a", notification.method, str(error))
        return None


def wants_logs(request: Outgoing) -> bool:
    return meta.LOG_LEVEL in request.params.get("_meta", ()) and request.method != methods.LISTEN


def addressee(notification: Message, wanting_logs: dict[int, None]) -> object:
    """The id of the request that a notification on a shared connection is for."""
    params = notification.params
    if notification.id is not None or not isinstance(params, dict):
        return None
    if notification.method == methods.PROGRESS:
        return params.get(meta.PROGRESS_TOKEN)
    if notification.method == methods.CANCELLED:
        return params.get("requestId")
    if notification.method == methods.LOG:  # it names no request, and all have one callback
        return next(reversed(wanting_logs), None)  # an older one may be suspended
    stamp = params.get("_meta")
    return stamp.get(meta.SUBSCRIPTION_ID) if isinstance(stamp, dict) else None


def merge_key(message: Message) -> object:
    """Equal for a message and those that supersede it: later progress, or the same event again."""
    if message.method == methods.PROGRESS:
        return methods.PROGRESS
    return id(message) if message.method in (methods.LOG, None) else encode(message)
