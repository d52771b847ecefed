"""A stdio server of the handshake era, whose questions and log messages come a little late."""

import json
import os
import sys
import threading

FORM = {"type": "object", "properties": {"name": {"type": "string"}}}
writing = threading.Lock()
lingering = []


def send(**message):
    with writing:
        print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def answer(id, text):
    send(id=id, result={"content": [{"type": "text", "text": text}]})


def ask(id, secret):
    send(method="notifications/message", params={"level": "info", "data": secret})
    question = {"message": secret, "requestedSchema": FORM}
    send(id=f"for {id}", method="elicitation/create", params=question)


for message in map(json.loads, sys.stdin):
    match message:
        case {"method": "initialize", "id": id}:
            offered = {"tools": {"listChanged": True}}
            send(id=id, result={"protocolVersion": "2025-11-25", "capabilities": offered})
            if "roots" in sys.argv:
                send(id="roots", method="roots/list")
        case {"id": str(id), "result": {"content": {"name": "again"}}}:
            ask(int(id.split()[1]), "once more")
        case {"id": str(id), "result": {"content": {"name": name}}}:
            answer(int(id.split()[1]), name)
        case {"id": id, "params": {"name": "confide", "arguments": {"secret": secret}}}:
            while lingering:
                ask(*lingering.pop())
            threading.Timer(0.15, ask, (id, secret)).start()
        case {"id": id, "params": {"name": "linger", "arguments": {"secret": secret, "end": end}}}:
            lingering.append((id, secret))  # it asks when the next call comes
            if end:
                answer(id, "ended")
            else:
                token = message["params"]["_meta"]["progressToken"]
                send(
                    method="notifications/progress", params={"progressToken": token, "progress": 1}
                )
        case {"id": id, "params": {"name": "pid"}}:
            answer(id, str(os.getpid()))
        case {"method": _, "id": id}:
            send(id=id, error={"code": -32601, "message": "Method not found"})
