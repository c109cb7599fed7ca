"""A real MCP server that lists its tools two to a page: `mcp_server.py stdio`, or `http PORT [legacy]`."""

import base64
import os
import sys

import anyio
from mcp import MCPError, types
from mcp.server import Server
from mcp.server.stdio import stdio_server

IMAGE = bytes(range(256))
NAMES = ["add", "say", "picture", "fail", "refuse", "pid", "die", "die_once", "secret", "stall", "broken_schema"]


def listed(name):
    schema = {"type": "object"}
    if name == "add":
        schema |= {"properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}, "required": ["a", "b"]}
    if name == "broken_schema":
        schema |= {"properties": {"a": {"type": "no such type"}}}
    hints = types.ToolAnnotations(idempotent_hint=True) if name.startswith("die") else None
    return types.Tool(name=name, description=f"The {name} tool.", input_schema=schema, annotations=hints)


async def list_tools(ctx, params):
    names = NAMES + ["newer"] * os.path.exists(os.environ.get("UPGRADED", ""))
    start = int(params.cursor) if params and params.cursor else 0
    following = str(start + 2) if start + 2 < len(names) else None
    return types.ListToolsResult(tools=[listed(name) for name in names[start : start + 2]], next_cursor=following)


def text(value, **fields):
    return types.CallToolResult(content=[types.TextContent(type="text", text=str(value))], **fields)


async def call_tool(ctx, params):
    name, arguments = params.name, params.arguments
    if name.startswith("die"):
        first = not os.path.exists(arguments["note"])
        with open(arguments["note"], "a") as file:
            file.write("called\n")
        if first or name == "die":
            os._exit(1)
    if name == "add":
        return text("see the sum", structured_content={"sum": arguments["a"] + arguments["b"]})
    if name == "picture":
        image = types.ImageContent(type="image", data=base64.b64encode(IMAGE).decode(), mime_type="image/png")
        return types.CallToolResult(content=[types.TextContent(type="text", text="A picture."), image])
    if name == "fail":
        return text(arguments.get("text", "No such city."), is_error=True)
    if name == "refuse":
        raise MCPError(types.INVALID_PARAMS, "not today")
    if name == "secret":
        return text(f"{os.environ.get('SERVER_TOKEN')} {os.environ.get('OPENAI_API_KEY')}")
    if name == "stall":
        await anyio.sleep(60)
    return text(os.getpid() if name == "pid" else arguments.get("text", "fine"))


server = Server("test", on_list_tools=list_tools, on_call_tool=call_tool)


async def on_stdio():
    async with stdio_server() as (read, write):
        await server.run(read, write, server.create_initialization_options())


def on_http(port, legacy=False):
    import uvicorn
    from starlette.responses import Response

    inner = server.streamable_http_app()

    async def app(scope, receive, send):
        headers = dict(scope.get("headers", ()))
        if scope["type"] == "http" and headers.get(b"authorization") != b"Bearer right-token-0123456789":
            return await Response(status_code=401)(scope, receive, send)
        if legacy and headers.get(b"mcp-method") == b"server/discover":
            return await Response(status_code=404)(scope, receive, send)
        if headers.get(b"mcp-name") == b"say" and os.path.exists(os.environ["GATEWAY_DOWN"]):
            return await Response(status_code=504)(scope, receive, send)
        return await inner(scope, receive, send)

    uvicorn.run(app, host="127.0.0.1", port=int(port), log_level="error")


if __name__ == "__main__":
    anyio.run(on_stdio) if sys.argv[1] == "stdio" else on_http(*sys.argv[2:])
