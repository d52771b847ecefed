"""For testing servers with raw frames, and transports against the contract that all keep."""

from ._harness import Harness, request

__all__ = ["Harness", "request"]
