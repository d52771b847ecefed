"""The replies to a JSON-RPC batch, gathered into one message within the server's limits."""

from ..._protocol.budget import Accumulator
from ..._protocol.errors import RpcError, over_limit
from ..._protocol.jsonrpc import encode_error
from ..._server.engine import Engine
from ..._server.seam import Handle, Reply
from ...types import RequestId
from .relay import Relay


class BatchReplies:
    """The transport's `Handle` for all the members."""

    def __init__(self, engine: Engine, reply: Reply) -> None:
        self._engine = engine
        self._reply = reply
        self._gathered = Accumulator(engine.budget)
        self._gathered_ids: list[RequestId | None] = []
        self._refusals: list[bytes] = []  # small, and sent in place of what did not fit
        self._awaited = 1  # for `seal`, so that a quick member cannot end the batch
        self.members: list[Handle] = []

    def expect(self, id: RequestId | None) -> Reply:
        self._awaited += 1
        return _Member(self, id, self._reply)

    def seal(self) -> None:
        """No more members will come."""
        self.take(None, None)

    def cancel(self) -> None:
        for member in self.members:
            member.cancel()
        self._gathered.clear()

    def take(self, id: RequestId | None, frame: bytes | None) -> None:
        if frame is not None:
            if refusal := self._keep(b"," + frame):
                self._refuse(id, refusal)
            else:
                self._gathered_ids.append(id)
        self._awaited -= 1
        if not self._awaited:
            if not self._gathered.add(b""):  # it was evicted while it waited for a slow member
                self._gathered.clear()
                for lost in self._gathered_ids:
                    self._refuse(lost, self._engine.budget.refusal())
            frames = b"".join([self._gathered.take(), *self._refusals])
            self._reply.finish(b"[%b]" % frames[1:] if frames else None)

    def _refuse(self, id: RequestId | None, error: RpcError) -> None:
        self._refusals.append(b"," + encode_error(id, error))

    def _keep(self, piece: bytes) -> RpcError | None:
        limit = self._engine.limits.max_message_bytes
        if self._gathered.size + len(piece) >= limit:
            return over_limit("The batch's replies are too large", "max_message_bytes", limit)
        return None if self._gathered.add(piece) else self._engine.budget.refusal()


class _Member(Relay):
    def __init__(self, batch: BatchReplies, id: RequestId | None, reply: Reply) -> None:
        super().__init__(reply)
        self._batch = batch
        self._id = id

    def finish(self, frame: bytes | None, error: RpcError | None = None) -> None:
        self._batch.take(self._id, frame)
