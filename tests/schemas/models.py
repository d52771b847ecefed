"""Types of each supported family, for the tests to share."""

import enum
from dataclasses import dataclass, field
from typing import Generic, Literal, NamedTuple, NotRequired, TypedDict, TypeVar

import msgspec
import pydantic

T = TypeVar("T")


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


@dataclass
class Point:
    x: int
    y: int = 0


class PointDict(TypedDict):
    x: int
    y: NotRequired[int]


class PointStruct(msgspec.Struct):
    x: int
    y: int = 0


class PointModel(pydantic.BaseModel):
    x: int
    y: int = 0


class PointTuple(NamedTuple):
    x: int
    y: int = 0


@dataclass
class Tree:
    value: int
    children: list["Tree"] = field(default_factory=list)


class TreeModel(pydantic.BaseModel):
    value: int
    children: list["TreeModel"] = []


@dataclass
class Box(Generic[T]):
    item: T


@dataclass
class Cat:
    kind: Literal["cat"]
    lives: int


@dataclass
class Dog:
    kind: Literal["dog"]
    tricks: list[str]


class Move(msgspec.Struct, tag="move", rename="camel"):
    step_count: int


class Stop(msgspec.Struct, tag="stop"):
    pass
