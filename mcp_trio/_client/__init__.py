"""The client: calls, retries, input rounds and the cache. Nothing here knows a transport."""
