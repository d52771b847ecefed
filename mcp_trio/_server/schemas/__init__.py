"""Annotations to JSON Schema, JSON to arguments, and return values to results."""

from .encoding import to_json
from .forms import Form
from .metadata import Header
from .output import ToolOutput
from .problems import InvalidArguments
from .signature import Signature

__all__ = ["Form", "Header", "InvalidArguments", "Signature", "ToolOutput", "to_json"]
