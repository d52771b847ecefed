"""MCP's JSON survives the typed messages, or is refused by name."""

import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mcp_grpc_transport_proto import mcp_messages_pb2 as pb

from mcp_trio._transports.grpc.rpcs import RPCS
from mcp_trio._transports.grpc.shapes import Unmappable

RPC = {rpc.method: rpc for rpc in RPCS}
CALL = RPC["tools/call"]

TEXT = {"type": "text", "text": "hi"}
NOTES = {"audience": ["user", "assistant"], "priority": 0.3, "lastModified": "2026-01-01"}
ICONS = [{"src": "data:,", "mimeType": "image/png", "sizes": ["1x1"], "theme": "dark"}]
BLOCKS = [
    {"type": "text", "text": "", "annotations": NOTES, "_meta": {"a": None}},
    {"type": "image", "data": "AAE=", "mimeType": "image/png"},
    {"type": "audio", "data": "AAE=", "mimeType": "audio/wav"},
    {"type": "resource", "resource": {"uri": "a:b", "blob": "AAE="}},
    {"type": "resource_link", "uri": "a:b", "name": "b", "size": 2**60, "icons": ICONS},
]
TITLED = [{"const": "r", "title": "Red"}]
FORM = {
    "s": {"type": "string", "format": "date-time", "minLength": 0, "default": "", "title": "S"},
    "i": {"type": "integer", "minimum": -(2**60), "default": 0},
    "j": {"type": "integer"},
    "n": {"type": "number", "maximum": 0.5, "default": 0.1},
    "b": {"type": "boolean", "default": True},
    "one": {"type": "string", "enum": ["r"], "default": "r"},
    "titled": {"type": "string", "oneOf": TITLED},
    "many": {"type": "array", "items": {"type": "string", "enum": ["r"]}, "minItems": 1},
    "many titled": {"type": "array", "items": {"anyOf": TITLED}, "default": ["r"]},
}


def asking(method, params):
    return {
        "resultType": "input_required",
        "inputRequests": {"q": {"method": method, "params": params}},
    }


def form(**properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return asking("elicitation/create", {"mode": "form", "message": "?", "requestedSchema": schema})


def sampling(**params):
    messages = [{"role": "user", "content": TEXT}]
    return asking("sampling/createMessage", {"messages": messages, "maxTokens": 9, **params})


def carried(method, result):
    return RPC[method].decode_result(RPC[method].encode_result(copy.deepcopy(result)))


@pytest.mark.parametrize(
    ("method", "result"),
    [
        ("tools/call", {"content": BLOCKS, "structuredContent": {}, "isError": True}),
        ("tools/call", {"content": [], "_meta": {"k": [1, 2.5, {"x": []}]}}),
        ("tools/call", form(**FORM) | {"requestState": ""}),
        ("tools/call", asking("elicitation/create", {"mode": "url", "message": "", "url": "a:b"})),
        ("tools/call", asking("roots/list", {})),
        ("tools/call", sampling(temperature=0.7, stopSequences=["."], includeContext="thisServer")),
        ("tools/call", sampling(modelPreferences={"hints": [{"name": "m"}], "costPriority": 0})),
        ("tools/list", {"tools": [], "ttlMs": 1500, "cacheScope": "public"}),
        ("tools/list", {"tools": [{"name": "t", "inputSchema": {"type": "object"}}], "ttlMs": 0}),
        (
            "prompts/list",
            {"prompts": [{"name": "p", "arguments": [{"name": "a", "required": False}]}]},
        ),
        ("prompts/get", {"messages": [{"role": "user", "content": block} for block in BLOCKS]}),
        ("resources/list", {"resources": [{"uri": "a:b", "name": "b", "annotations": NOTES}]}),
        ("resources/templates/list", {"resourceTemplates": [{"uriTemplate": "{a}", "name": "a"}]}),
        ("resources/read", {"contents": [{"uri": "a:b", "text": ""}], "cacheScope": "private"}),
        ("completion/complete", {"completion": {"values": ["a"], "total": 0, "hasMore": True}}),
    ],
)
def test_results_come_back_as_they_were(method, result):
    assert carried(method, result) == {"resultType": "complete"} | result


ANSWERS = {
    "a": {"action": "accept", "content": {"n": 1}},
    "b": {"role": "assistant", "content": TEXT, "model": "m", "stopReason": "endTurn"},
    "c": {"roots": []},
}


@pytest.mark.parametrize(
    ("method", "params"),
    [
        ("tools/list", {"_meta": {"progressToken": 7}}),
        ("tools/call", {"name": "t", "inputResponses": ANSWERS, "requestState": "s"}),
        ("prompts/get", {"name": "p", "arguments": {"a": ""}}),
        ("resources/read", {"uri": "a:b"}),
        (
            "completion/complete",
            {
                "ref": {"type": "ref/resource", "uri": "a:{b}"},
                "argument": {"name": "b", "value": ""},
                "context": {"arguments": {"c": "d"}},
            },
        ),
    ],
)
def test_params_come_back_as_they_were(method, params):
    assert RPC[method].decode_params(RPC[method].encode_params(params)) == params


SCALARS = (
    st.none()
    | st.booleans()
    | st.integers(-(2**53), 2**53)
    | st.floats(allow_nan=False, allow_infinity=False).filter(lambda x: not 2**53 < abs(x) <= 2**64)
    | st.text()
)
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner))


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(VALUES)
def test_any_arguments_come_back_as_they_were(value):
    params = {"name": "t", "arguments": {"x": value}}
    assert CALL.decode_params(CALL.encode_params(params)) == params


@pytest.mark.parametrize("wrap", [lambda inner: [inner], lambda inner: {"a": inner}])
def test_nesting_is_refused_before_the_peer_would_fail_to_parse_it(wrap):
    value, refused = {}, 0
    for _ in range(60):
        value = wrap(value)
        params = {"name": "t", "arguments": {"x": value}}
        try:
            message = CALL.encode_params(params)
        except Unmappable:
            refused += 1
        else:
            assert CALL.decode_params(message) == params
    assert 0 < refused <= 30


@pytest.mark.parametrize(
    ("result", "reason"),
    [
        ({"structuredContent": {"n": [2**53 + 1]}}, r"structuredContent\.n.*past 2\^53"),
        ({"structuredContent": [1]}, "not an object"),
        ({"content": [TEXT | {"annotations": {"priority": 1 / 3}}]}, "would round"),
        ({"content": [TEXT | {"novel": 1}]}, "novel.*no such field"),
        ({"resultType": "task"}, "'task' is none of"),
        (form(a={"type": "string", "format": "ipv4"}), "'ipv4' is none of"),
        (form(a={"type": "string", "pattern": "x"}), "pattern.*no such field"),
        (form(a={"type": "integer", "minimum": 0.5}), "minimum"),
        (sampling(tools=[]), "tools.*no such field"),
        (sampling(metadata={}), "metadata.*no such field"),
        (sampling(messages=[{"role": "user", "content": [TEXT, TEXT]}]), "one block, not 2"),
    ],
)
def test_what_the_protos_cannot_hold_is_refused(result, reason):
    with pytest.raises(Unmappable, match=reason):
        CALL.encode_result(result)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ({}, "exactly one"),
        ({"text": {}, "image": {}}, "exactly one"),
        ({"image": {"data": b"\x89PNG"}}, "base64 text"),
        ({"embedded_resource": {"contents": {"text": "a", "blob": b"AAE="}}}, "exactly one"),
        ({"text": {"annotations": {"priority": float("nan")}}}, "no nan"),
        ({"text": {"annotations": {"audience": [7]}}}, "enum"),
    ],
)
def test_messages_that_stand_for_no_json_are_refused(content, reason):
    with pytest.raises(Unmappable, match=reason):
        CALL.decode_result(pb.CallToolResponse(content=[content]).SerializeToString())


def tool_list(**hints):
    return {"tools": [{"name": "t", "inputSchema": {}, "annotations": hints}]}


def test_a_hint_that_is_true_by_default_is_written_as_true():
    message = RPC["tools/list"].encode_result(tool_list(title="T"))
    hints = pb.ListToolsResponse.FromString(message).tools[0].annotations
    assert (hints.destructive_hint, hints.open_world_hint) == (True, True)


def test_a_hint_that_is_false_stays_false():
    listed = tool_list(destructiveHint=False, openWorldHint=True)
    assert carried("tools/list", listed)["tools"] == listed["tools"]


def test_an_unset_hint_from_another_server_does_not_make_a_tool_look_harmless():
    message = pb.ListToolsResponse(tools=[{"name": "t", "annotations": {"title": "T"}}])
    [tool] = RPC["tools/list"].decode_result(message.SerializeToString())["tools"]
    assert tool["annotations"] == {"title": "T"}
