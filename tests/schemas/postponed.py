"""Handlers whose annotations are strings, with names that only this module has."""

from __future__ import annotations

from typing import Annotated, NotRequired, TypedDict

from mcp_trio import Context
from tests.schemas.models import Colour


class Job(TypedDict):
    colour: Colour
    coats: NotRequired[int]


async def paint(job: Annotated[Job, "What to do."], ctx: Context[dict] | None, secret: str) -> str:
    """Paint."""
    assert isinstance(ctx, Context)
    return job["colour"].name


class Painter:
    async def __call__(self, job: Annotated[Job, "What to do."], ctx: Context) -> str:
        """Paint."""
        return await paint(job, ctx, "")
