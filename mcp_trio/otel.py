"""OpenTelemetry spans and duration metrics. Nothing imports this unless the program does."""

try:
    from ._otel.telemetry import Telemetry
except ModuleNotFoundError as error:
    raise ImportError("mcp_trio.otel needs OpenTelemetry: pip install 'mcp-trio[otel]'") from error

__all__ = ["Telemetry"]
