"""WebSocket: one message in each text message, and many requests on one connection."""
