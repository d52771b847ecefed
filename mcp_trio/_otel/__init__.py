"""OpenTelemetry spans and duration metrics, by its semantic conventions for MCP."""
