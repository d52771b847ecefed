"""A stdio server of the handshake era. Its one tool asks a question, if the client can answer."""

import json
import sys

FORM = {"type": "object", "properties": {"name": {"type": "string"}}}


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


capabilities = {}
for message in map(json.loads, sys.stdin):
    match message:
        case {"method": "initialize", "id": id, "params": params}:
            capabilities = params["capabilities"]
            greeting = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}}
            send(id=id, result={**greeting, "instructions": "Old but sound"})
        case {"method": "tools/call", "params": {"name": "exit"}}:
            break
        case {"method": "tools/call", "id": id} if "elicitation" in capabilities:
            question = {"message": "Who?", "requestedSchema": FORM}
            send(id=f"for {id}", method="elicitation/create", params=question)
        case {"id": str(id), "result": {"content": {"name": name}}}:
            content = [{"type": "text", "text": f"Hello, {name}"}]
            send(id=int(id.split()[1]), result={"content": content})
        case {"method": "tools/list", "id": id}:
            send(id=id, result={"tools": [{"name": "greet", "inputSchema": {"type": "object"}}]})
        case {"method": "resources/read", "id": id}:
            send(id=id, error={"code": -32002, "message": "Resource not found"})
        case {"method": _, "id": id}:
            send(id=id, error={"code": -32601, "message": "Method not found"})
