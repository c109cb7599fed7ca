"""A toolset, written from the protocol alone, that misbehaves on request: `unruly.py [FAULT_AT_START] [FILE]`."""

import json
import os
import subprocess
import sys
import time

FAULT = sys.argv[1] if len(sys.argv) > 1 else ""
asked_on_behalf_of = {}


def send(**frame):
    write(json.dumps(frame).encode() + b"\n")


def write(data):
    sys.stdout.buffer.write(data)
    sys.stdout.flush()


def greet(hello):
    if FAULT == "exit" or (FAULT == "exit_if" and os.path.exists(sys.argv[2])):
        sys.exit(3)
    handles = {"toolset": ["tools.list", "tools.run"], "llm": ["llm.complete"]}[hello["role"]]
    if FAULT != "silent":
        send(type="ready", version=2 if FAULT == "version" else 1, handles=handles[: 1 if FAULT == "partial" else 2])


def act(id, how, value=None, note=None):
    if note:
        with open(note, "a") as file:
            file.write(f"{how}\n")
    if how in ("die", "die_leaving_a_child"):
        if how != "die":
            subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(60)"])
        os._exit(1)
    if how == "hang":
        time.sleep(60)
    while how == "flood":
        write(value.encode() * 1000)
    if how == "garbage":
        write(b'\xff\xfe\n[]\n{"type":"reply"}\n\n{"type":"reply","id":99999}\n' + b"[" * 5000 + b"\n")
    if how == "raw":
        return write(value.replace("ID", str(id)).encode() + b"\n")
    if how == "ask":
        asked_on_behalf_of[1] = id
        return send(type="ask", id=1, **value)
    send(type="reply", id=id, value={"output": os.getpid() if how == "pid" else how})
    if how == "twice":
        send(type="reply", id=id, value={"output": "again"})
    return None


for line in sys.stdin.buffer:
    frame = json.loads(line)
    if frame["type"] == "hello":
        greet(frame)
    elif frame["type"] in ("reply", "error"):
        send(type="reply", id=asked_on_behalf_of.pop(frame["id"]), value={"output": frame})
    elif frame.get("tag") == "tools.list":
        schema = {"type": "object", "properties": {"how": {"type": "string"}}, "required": ["how"]}
        specs = [{"name": "act", "parameters": schema}, {"name": "act_briefly", "parameters": schema, "timeout": 0.2}]
        send(type="reply", id=frame["id"], value=specs)
    elif frame.get("tag") == "tools.run":
        act(frame["id"], **frame["body"]["arguments"])
    elif frame.get("tag") == "llm.complete":
        if FAULT != "hang":
            os._exit(1)
        prompt = frame["body"]["messages"][-1]["content"]
        if prompt == "hang":
            time.sleep(60)
        for _ in range(12 if prompt == "trickle" else 0):
            time.sleep(0.1)
            where = {name: frame["body"][name] for name in ("run_id", "step", "seq")}
            send(type="ask", to="feed", tag="feed.delta", body={**where, "kind": "token", "text": "."})
        send(type="reply", id=frame["id"], value={"text": str(os.getpid())})
