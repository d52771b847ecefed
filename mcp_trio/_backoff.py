"""The pause between one opening of a listen stream and the next."""

import trio

_FIRST_SECONDS = 0.05


class Backoff:
    """It doubles while the stream keeps breaking, and starts afresh after one that lasted."""

    def __init__(self, max_seconds: float = 5) -> None:
        self._max_seconds = max_seconds
        self._seconds = _FIRST_SECONDS
        self._since = trio.current_time()

    @property
    def at_most(self) -> bool:
        return self._seconds == self._max_seconds

    def mark(self) -> None:
        """Count the next pause from now."""
        self._since = trio.current_time()

    def reset(self) -> None:
        self._seconds = _FIRST_SECONDS

    async def wait(self) -> None:
        if trio.current_time() - self._since > 2 * self._max_seconds:
            self.reset()
        await trio.sleep_until(self._since + self._seconds)
        self._seconds = min(2 * self._seconds, self._max_seconds)
        self.mark()
