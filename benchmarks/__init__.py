"""Benchmarks of mcp_trio beside other MCP libraries. Run `python -m benchmarks --help`."""
