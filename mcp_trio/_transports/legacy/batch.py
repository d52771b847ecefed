"""The replies to a JSON-RPC batch, gathered into one."""

from ..._protocol.errors import RpcError
from ..._server.seam import Handle, Reply


class Batch:
    """The `Reply` for each member, and the transport's `Handle` for them all."""

    def __init__(self, reply: Reply) -> None:
        self._reply = reply
        self._frames: list[bytes] = []
        self._awaited = 1  # for `seal`, so that a quick member cannot end the batch
        self.members: list[Handle] = []

    def expect(self) -> None:
        self._awaited += 1

    def seal(self) -> None:
        """No more members will come."""
        self.finish(None)

    def cancel(self) -> None:
        for member in self.members:
            member.cancel()

    @property
    def backed_up(self) -> bool:
        return self._reply.backed_up

    async def drained(self) -> None:
        await self._reply.drained()

    def notify(self, frame: bytes) -> None:
        self._reply.notify(frame)

    def finish(self, frame: bytes | None, error: RpcError | None = None) -> None:
        if frame is not None:
            self._frames.append(frame)
        self._awaited -= 1
        if not self._awaited:
            self._reply.finish(b"[%b]" % b",".join(self._frames) if self._frames else None)
