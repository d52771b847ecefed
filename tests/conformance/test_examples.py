"""The specification's example messages, from the folder that `MCP_SPEC_EXAMPLES` names.

It is `schema/2026-07-28/examples` in the specification's repository.
"""

import json
import os
from pathlib import Path

import msgspec

from mcp_trio import types
from mcp_trio._protocol import codec, jsonrpc
from mcp_trio._protocol.capabilities import read_meta
from mcp_trio._protocol.methods import EVENT_TYPES, LOG, PROGRESS

# Where one type of ours stands for several of the specification's.
TYPES = {
    "BlobResourceContents": types.ResourceContents,
    "TextResourceContents": types.ResourceContents,
    "ElicitRequestFormParams": types.ElicitRequestParams,
    "ElicitRequestURLParams": types.ElicitRequestParams,
    "InputRequests": dict[str, types.InputRequest],
    "LoggingMessageNotificationParams": types.LogMessage,
    "ProgressNotificationParams": types.Progress,
    "ResourceUpdatedNotificationParams": types.ResourceUpdated,
    "SubscriptionsListenResult": types.Result,
}
RESPONSE_TYPES = [types.ElicitResult, types.CreateMessageResult, types.ListRootsResult]
NOTIFICATION_TYPES = {**EVENT_TYPES, LOG: types.LogMessage, PROGRESS: types.Progress}
# The protocol requires these, or we always write them, even where an example leaves them out.
ADDED = {"isError": False, "ttlMs": 0, "cacheScope": "private", "resultType": "complete"}


def through(kind, value):
    again = json.loads(codec.encode(msgspec.json.decode(json.dumps(value), type=kind)))
    added = again.keys() - value.keys()
    return {k: v for k, v in again.items() if not (k in added and ADDED.get(k, ...) == v)}


def round_trip(name, value):
    if "jsonrpc" in value:
        return round_trip_message(name, value)
    if kind := TYPES.get(name, getattr(types, name, None)):
        if name.endswith("Request"):
            return {**through(kind, value), **{k: value[k] for k in ["id"] if k in value}}
        return through(kind, value)
    if name.endswith("Error"):
        return through(jsonrpc.ErrorObject, value)
    if name.endswith("Schema"):
        form = {"message": "", "requestedSchema": {"properties": {"field": value}}}
        return through(types.ElicitRequestParams, form)["requestedSchema"]["properties"]["field"]
    if name == "InputResponses":
        return {key: through(response_type(one), one) for key, one in value.items()}
    assert name.endswith("Params"), name
    return jsonrpc.Request.build(1, "any", value).params


def round_trip_message(name, value):
    message = through(jsonrpc.Message, value)
    if "result" in value:
        kind = name.removesuffix("Response")
        asks = value["result"].get("resultType") == "input_required"
        message["result"] = round_trip("InputRequiredResult" if asks else kind, value["result"])
    elif "params" in value and value["method"] in NOTIFICATION_TYPES:
        message["params"] = through(NOTIFICATION_TYPES[value["method"]], value["params"])
    elif "params" in value and "id" in value:
        request = jsonrpc.Request(json.dumps(value).encode())
        assert read_meta(request).version == "2026-07-28"
        message["params"] = request.params
    return message


def response_type(response):
    return next(kind for kind in RESPONSE_TYPES if kind.__struct_encode_fields__[0] in response)


def test_every_example_decodes_and_encodes_without_loss():
    paths = sorted(Path(os.environ["MCP_SPEC_EXAMPLES"]).glob("*/*.json"))
    assert len(paths) > 100
    for path in paths:
        example = json.loads(path.read_text())
        assert round_trip(path.parent.name, example) == example, path
