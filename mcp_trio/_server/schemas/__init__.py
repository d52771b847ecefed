"""Annotations to JSON Schema, JSON to arguments, and return values to results."""

from .forms import Form
from .metadata import Header
from .output import ToolOutput
from .problems import InvalidArguments
from .repair import Repair
from .signature import Signature

__all__ = ["Form", "Header", "InvalidArguments", "Repair", "Signature", "ToolOutput"]
