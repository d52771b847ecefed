"""A stdio server with no library under it, whose tools misbehave on request."""

import json
import os
import signal
import subprocess
import sys
import time

SLEEPER = """
import signal, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN if sys.argv[1] == "True" else signal.SIG_DFL)
print(file=sys.stderr, flush=True)
time.sleep(60)
"""


def write(**message):
    os.write(1, json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")


def describe():
    return {"pid": os.getpid(), "cwd": os.getcwd(), "env": dict(os.environ)}


def spawn(stubborn=False, own_session=False):
    """Start a grandchild, which holds our stdin and stdout."""
    argv = [sys.executable, "-S", "-c", SLEEPER, str(stubborn)]
    process = subprocess.Popen(argv, stderr=subprocess.PIPE, start_new_session=own_session)
    process.stderr.readline()
    return {"pid": process.pid}


def linger(on_term):
    """Outlast the end of input, and on SIGTERM do this."""
    global lingers
    lingers = True
    signal.signal(signal.SIGTERM, lambda *_: exec(on_term))


def publish(uri):
    write(method="notifications/resources/updated", params={"uri": uri, "_meta": stamp})


def run(code):
    exec(code)


lingers = False
for line in sys.stdin:
    request = json.loads(line)
    id, params = request.get("id"), request["params"]
    if request["method"] == "server/discover":
        about = {"supportedVersions": ["2026-07-28"], "capabilities": {}}
        write(id=id, result={"resultType": "complete", **about})
    elif request["method"] == "subscriptions/listen":
        stamp = {"io.modelcontextprotocol/subscriptionId": id}
        granted = {"notifications": params["notifications"], "_meta": stamp}
        write(method="notifications/subscriptions/acknowledged", params=granted)
    elif request["method"] == "tools/list":
        write(id=id, result={"resultType": "complete", "tools": []})
    elif request["method"] == "tools/call":
        data = globals()[params["name"]](**params["arguments"])
        write(id=id, result={"content": [], "structuredContent": data or {}})
if lingers:
    os.write(1, b"goodbye\n" * 100_000)  # more than a pipe holds
    print("input ended", file=sys.stderr, flush=True)
    time.sleep(60)
