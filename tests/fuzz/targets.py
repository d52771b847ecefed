"""Every fuzz target: a function of bytes that asserts a parser's properties.

Each returns whether its input went deep, so that a test can tell when one has stopped testing.
"""

from tests.fuzz import envelopes, framing, header_values, http_requests, uri_templates

TARGETS = {
    target.__name__: target
    for target in (
        *(http_requests.boundaries, http_requests.repeated_heads),
        *(framing.events, framing.lines, framing.dropped_ids),
        *(framing.grpc_frames, framing.typed_messages),
        *(envelopes.requests, envelopes.mirrored_headers),
        *(uri_templates.templates, uri_templates.indexed_templates),
        *(header_values.grpc_timeouts, header_values.grpc_trailers, header_values.no_proxy),
        *(header_values.challenges, header_values.sealed_state),
    )
}
