"""Stand-ins for objects that live on the Trio thread. They know none of those objects' methods."""

import inspect
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, ClassVar

from .._client.listening import Events
from ..types import Event
from .jobs import Portal, Work, with_callbacks_in_caller


class Caller(ABC):
    """How one kind of program waits for Trio. Its results come back through `stand_in`."""

    stand_ins: ClassVar[dict[type, type["StandIn"]]]

    def __init__(self, portal: Portal) -> None:
        self._portal = portal

    @abstractmethod
    def call(self, work: Work) -> Any: ...

    @abstractmethod
    def hold(self, manager: AbstractAsyncContextManager[Any]) -> Any: ...

    def stand_in(self, value: Any) -> Any:
        kind = self.stand_ins.get(type(value))
        return kind(value, self) if kind else value


class StandIn:
    def __init__(self, target: Any, caller: Caller) -> None:
        self._target = target
        self._caller = caller

    def __repr__(self) -> str:
        return f"<portal to {self._target!r}>"

    def __dir__(self) -> list[str]:
        return [name for name in dir(self._target) if not name.startswith("_")]

    def _member(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        member = getattr(self._target, name)
        return wraps(member)(partial(self._invoke, member)) if inspect.ismethod(member) else member

    if not TYPE_CHECKING:  # a checker would take this to mean that every name exists
        __getattr__ = _member

    def _invoke(self, method: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        work = partial(method, *arguments, **with_callbacks_in_caller(options))
        if inspect.iscoroutinefunction(method):
            return self._caller.call(work)
        value = work()  # no plain method needs the Trio thread
        if isinstance(value, AbstractAsyncContextManager):
            return self._caller.hold(value)
        return self._caller.stand_in(value)


class EventsStandIn(StandIn):
    """An event is kept until the caller takes it, so a wait that is given up loses none."""

    def __init__(self, target: Events, caller: Caller) -> None:
        super().__init__(target, caller)
        self._kept: deque[Event] = deque()

    async def _fetch(self) -> bool:
        if not self._kept and (event := await anext(self._target, None)) is not None:
            self._kept.append(event)
        return bool(self._kept)
