"""`python -m mcp_trio` is the `mcp-trio` command."""

from ._cli import main

main()
