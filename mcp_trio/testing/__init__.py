"""For testing servers with raw frames, and transports against the contract that all keep."""

from . import _calls, _endings  # noqa: F401 - they fill CHECKS
from ._harness import Harness, request
from ._subject import Subject
from ._trial import CHECKS, Served

__all__ = ["CHECKS", "Harness", "Served", "Subject", "request"]
