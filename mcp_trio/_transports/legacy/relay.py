"""The part of a `Reply` that a translator passes on as it is."""

from ..._server.seam import Reply


class Relay:
    def __init__(self, reply: Reply) -> None:
        self._reply = reply

    @property
    def backed_up(self) -> bool:
        return self._reply.backed_up

    async def drained(self) -> None:
        await self._reply.drained()

    def notify(self, frame: bytes) -> None:
        self._reply.notify(frame)
