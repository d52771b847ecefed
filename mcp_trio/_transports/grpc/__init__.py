"""gRPC: the JSON-RPC tunnel and the typed service, server and client."""
