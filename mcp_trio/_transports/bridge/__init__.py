"""A server that passes every request on to another, and everything that answers it back."""

from .sharing import bridge_to

__all__ = ["bridge_to"]
