"""The load generator: raw framing on a selector, which costs a fraction of what a server does.

It shares no transport code with mcp_trio, so that it treats every server alike.
"""
