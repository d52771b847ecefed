"""Every bound on what a peer can make us hold or wait for."""

from dataclasses import dataclass, fields

KIB = 1024
MIB = 1024 * KIB


@dataclass(frozen=True, kw_only=True, slots=True)
class Limits:
    """Sizes in bytes and times in seconds, the same on every transport.

    A refusal names the field that caused it. `math.inf` turns a timeout off.
    """

    max_message_bytes: int = 16 * MIB
    """One body, line, SSE event, WebSocket message or gRPC message, on either side."""
    max_buffered_bytes: int = 256 * MIB
    """All of a server's large requests, queued replies and kept task results together."""
    max_unsent_bytes: int = 1 * MIB
    """Output that a peer has not taken, past which its calls wait and its requests do too."""
    max_head_bytes: int = 16 * KIB
    """An HTTP request line with its headers."""

    head_timeout: float = 10
    """For a request's head to arrive, and for the TLS handshake before the first one."""
    idle_timeout: float = 60
    """For a body to follow its head, and for the next request on an HTTP connection."""
    write_timeout: float = 60
    """For a peer to take some of the output that is waiting for it."""
    keepalive_interval: float = 15
    """Between comments on a quiet SSE reply, and between WebSocket pings."""
    shutdown_grace: float = 5
    """For busy requests to finish at shutdown, and again for the lifespan's teardown."""

    max_connections: int = 16_384
    """Open connections. The one that has been idle longest makes room for a new one."""
    max_in_flight: int = 1024
    """Unanswered requests on one connection."""
    max_calls: int = 16_384
    """Running calls in the whole server, not counting listen streams."""
    max_threads: int = 40
    """`def` handlers that run at once. Half of them at most may be waiting for an answer."""

    max_subscriptions: int = 16_384
    """Open listen streams."""
    max_subscription_uris: int = 1024
    """Resources and tasks that one listen stream names."""
    max_filter_bytes: int = 64 * KIB
    """One listen stream's filter, as JSON."""
    max_pending_events: int = 1024
    """Different notifications that wait for one slow listener or callback."""

    max_parked_calls: int = 1024
    """Calls that are waiting for an answer to a question."""
    max_parked_age: float = 600
    """For the answer to a question to come, whether the call is parked or its state sealed."""
    max_tasks: int = 1024
    """Tasks, whether running or finished."""
    task_timeout: float = 24 * 3600
    """For a task to finish, unless its tool has a `timeout=`."""
    task_result_ttl: float = 3600
    """That a finished task's result is kept."""

    max_sessions: int = 1024
    """HTTP sessions of clients that open with `initialize`. An idle one makes room."""
    session_timeout: float = 3600
    """For the next request in such a session, unless it has a call or a stream open."""

    page_size: int = 100
    """Items on one page of a list."""

    request_timeout: float = 60
    """For a client to get the answer to one round trip."""
    listen_ack_timeout: float = 10
    """For a client to see its listen stream acknowledged."""
    max_input_rounds: int = 10
    """Rounds of questions that a client answers for one call."""
    max_list_pages: int = 1024
    """Pages that a client follows for one list."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if not (value > 0 or (value == 0 and field.name == "shutdown_grace")):
                raise ValueError(f"Limits.{field.name} must be positive, not {value!r}")
