"""The handshake era (2025-11-25 and earlier), translated at the edge on both sides."""
