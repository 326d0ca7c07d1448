"""The tools and settings of every implementation. As a script, it serves `lookup` over MCP."""

import asyncio
import functools
import sys
import uuid

MODELS = {
    "anthropic": "claude-sonnet-4-6",
    "openai-chat": "gpt-4o",
    "openai": "gpt-4o",
    "gemini": "gemini-3.8-flash",
}
SYSTEM_PROMPT = "Use the tools, then answer."
MAX_STEPS = 5000
SERVER_TOKEN = "test" * 8
MCP_SERVER_COMMAND = [sys.executable, __file__]
MCP_CALL_LOG = "mcp_calls"  # The server appends one byte to this file for each call.

executed_calls = []


def build_tools(workload):
    """Return the `lookup` tool, followed by tools that the scripted model never calls."""
    padding = "lorem ipsum " * 85 * workload.result_kb

    def get_record_sync(key: str) -> str:
        """Look a record up by its key."""
        executed_calls.append(None)
        return f"{key}: {padding}"

    async def get_record(key: str) -> str:
        """Look a record up by its key."""
        if delay_ms := workload.tool_delays_ms[int(key[1:]) % len(workload.tool_delays_ms)]:
            await asyncio.sleep(delay_ms / 1000)
        return get_record_sync(key)

    def build_unused_tool(index):
        async def echo_key(key: str) -> str:
            """Another tool, which the model never calls."""
            return key

        def echo_key_sync(key: str) -> str:
            """Another tool, which the model never calls."""
            return key

        return rename_function(echo_key_sync if "sync" in workload else echo_key, f"spare_{index}")

    lookup_tool = rename_function(get_record_sync if "sync" in workload else get_record, "lookup")
    return [lookup_tool, *map(build_unused_tool, range(workload.tool_count - 1))]


def build_history(workload):
    """Return the messages that precede each prompt, in the form that all providers share."""
    return [
        {"role": ("user", "assistant")[index % 2], "content": f"{index}: {'lorem ipsum ' * 17}"}
        for index in range(workload.history_length)
    ]


def select_session(workload):
    return "chat" if "chat" in workload else uuid.uuid4().hex


def rename_function(function, name):
    function.__name__ = function.__qualname__ = name
    return function


@functools.cache
def get_output_type():
    import pydantic

    return pydantic.create_model("Answer", words=(list[str], ...))


if __name__ == "__main__":
    from mcp.server import MCPServer
    from mcp.types import ToolAnnotations
    from workloads import WORKLOADS

    server = MCPServer("records")
    annotations = ToolAnnotations(read_only_hint=True)
    lookup_tool = build_tools(WORKLOADS["short"])[0]

    @server.tool(name="lookup", annotations=annotations, structured_output=False)
    async def get_record(key: str) -> str:
        """Look a record up by its key."""
        call_log.write(b".")
        return await lookup_tool(key)

    with open(MCP_CALL_LOG, "ab", buffering=0) as call_log:
        server.run()
