"""HTTP/2: one layer under the server, the gRPC services and their client."""
