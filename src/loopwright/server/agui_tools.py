"""An AG-UI client's tools. The session stores them, because any route can continue their calls."""

from collections.abc import Mapping, Sequence
from typing import Any

from loopwright.context import Context
from loopwright.extension import Extension, Order
from loopwright.output import FINAL_ANSWER
from loopwright.tools import Tool, tool
from loopwright.tools.json_schema import Schema
from loopwright.tools.result_limits import read_result
from loopwright.tools.toolbox import legal_name

SOURCE_NOTE = "agui_source"
"""Its data is the name of a tool whose result came from the client."""

TOOLS_NOTE = "agui_tools"
"""Its data has the arguments of `build_front_end_tool` for each new or changed tool."""


def build_front_end_tool(name: str, description: str, parameters: Schema) -> Tool:
    """Return the external tool `name`, with `description` and the schema `parameters`."""
    # The client executes each call, so only the client can guard against a repeated one.
    options: dict[str, Any] = {"external": True, "untrusted": True, "idempotent": True}
    options["allow_tainted"] = _has_only_client_taint
    return Tool(_skip_call, name, description, parameters, in_programs=False, **options)


class FrontEndTools(Extension):
    """Adds the tools of the session's open front-end calls, and those of the request.

    Attributes:
        front_end_tools: The request's tools, by the name that the model uses.
    """

    order = Order.ADMISSION  # A request whose prompt is rejected stores nothing.

    def __init__(self) -> None:
        self.front_end_tools: Mapping[str, Tool] = {}

    async def tools(self, ctx: Context[Any]) -> Sequence[Tool]:
        declarations = _read_declarations(ctx)
        if not (declarations or self.front_end_tools):
            return ()
        records = ctx.state.open_calls
        open_names = {item.pending.tool if item.pending else item.call.name for item in records}
        tools = dict(self.front_end_tools)
        for name in sorted(open_names & declarations.keys() - tools.keys()):
            tools[name] = build_front_end_tool(**declarations[name])
        if not tools:
            return ()
        server_tools = [*ctx.agent.tools, read_result]
        for extension in ctx.agent.extensions:
            if extension is not self:
                server_tools += map(tool, await extension.tools(ctx))
        reserved_names = {FINAL_ANSWER, *(legal_name(item.name) for item in server_tools)}
        for name in sorted(reserved_names & self.front_end_tools.keys()):
            ctx.note("tool_omitted", f"The client's tool {name!r} has a server tool's name.")
        tools = {name: item for name, item in tools.items() if name not in reserved_names}
        changes = [
            declaration
            for name, item in tools.items()
            if (declaration := _describe_tool(item)) != declarations.get(name)
        ]
        if changes:
            ctx.note(TOOLS_NOTE, changes)
        return list(tools.values())


def _describe_tool(item: Tool) -> dict[str, Any]:
    return {"name": item.name, "description": item.description, "parameters": item.parameters}


def _read_declarations(ctx: Context[Any]) -> dict[str, dict[str, Any]]:
    """Return the latest declaration of each front-end tool in the session of `ctx`."""
    return {legal_name(item["name"]): item for items in ctx.notes(TOOLS_NOTE) for item in items}


def _skip_call(**arguments: Any) -> None:  # A docstring would become the default description.
    pass


async def _has_only_client_taint(ctx: Context[Any]) -> bool:
    """Allow a front-end call if the client itself supplied all the untrusted text in `ctx`."""
    return set(ctx.state.taint) <= set(ctx.notes(SOURCE_NOTE))
