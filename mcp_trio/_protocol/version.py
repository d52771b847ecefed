"""Which revision of the protocol, and which release of the library, this is."""

LIBRARY_VERSION = "0.1.0"
PROTOCOL_VERSION = "2026-07-28"
