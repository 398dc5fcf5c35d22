"""An MCP server on standard input and output. Its argument is the PNG file of its screenshot."""

import base64
import json
import sys
from pathlib import Path

TOOLS = [
    {
        "name": "weather",
        "description": "Tells how cold a city is.",
        # Python's own regular expressions cannot read this pattern.
        "inputSchema": {
            "type": "object",
            "properties": {"city": {"type": "string", "pattern": r"^\p{L}+$"}},
        },
    },
    {
        "name": "screenshot",
        "description": "Shows the screen.",
        "inputSchema": {"type": "object", "properties": {}},
    },
    {
        "name": "logs",
        "description": "Reads a page of the logs.",
        "inputSchema": {"type": "object", "properties": {"page": {"type": "integer"}}},
    },
]


def result_of(method, params):
    if method == "initialize":
        about = {"name": "desk", "version": "1"}
        version = params["protocolVersion"]
        return {"protocolVersion": version, "capabilities": {"tools": {}}, "serverInfo": about}
    if method == "tools/list":
        return {"tools": [{**tool, "annotations": {"readOnlyHint": True}} for tool in TOOLS]}
    if method == "tools/call" and params["name"] == "screenshot":
        data = base64.b64encode(Path(sys.argv[1]).read_bytes()).decode()
        return {"content": [{"type": "image", "data": data, "mimeType": "image/png"}]}
    if method == "tools/call" and params["name"] == "logs":
        page = params["arguments"]["page"]
        text = " ".join(str(page * 10**6 + line) for line in range(600))
        return {"content": [{"type": "text", "text": text}]}
    if method == "tools/call":
        return {
            "content": [{"type": "text", "text": f"4 degrees in {params['arguments']['city']}"}]
        }
    return None


if __name__ == "__main__":
    for message in map(json.loads, sys.stdin):
        if "id" in message:
            result = result_of(message["method"], message.get("params"))
            error = {"code": -32601, "message": "No such method."}
            outcome = {"error": error} if result is None else {"result": result}
            print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **outcome}), flush=True)
