"""An MCP server that exposes an agent."""

import itertools
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import aclosing
from functools import partial
from typing import Any

from mcp import types
from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from pydantic_core import to_json, to_jsonable_python

from loopwright.agent import Agent
from loopwright.errors import Error, NotPending, check_flags
from loopwright.events import Event
from loopwright.extensions.mcp.server_approvals import (
    Decisions,
    list_approvable,
    read_decisions,
    request_decisions,
    supports_forms,
)
from loopwright.messages import Pending
from loopwright.result import Halted, Result
from loopwright.tools.toolbox import legal_name

# The SDK does not resolve a `type` statement, and would derive an output schema from it.
_Response = types.CallToolResult | types.InputRequiredResult


def mcp_server(
    agent: Agent[Any], *, user: str = "mcp", deps: Any = None, approvals: bool = False
) -> MCPServer:
    """Return a server with one tool that runs `agent` and one that resumes it.

    Each run receives `deps`. Clients can access only the sessions of `user`. They can answer
    questions, but cannot approve, so a new task leaves a call that awaits a person pending.
    With `approvals`, a client that supports elicitation is asked for its user's decisions.

    A client answers `ask_user` by passing `answers={"ask_5f0c": "large"}` to `NAME_resume`. It
    cannot supply the result of any other call, including an external tool's, or answer a question
    from one of the agent's own MCP servers.

    With `approvals`, each call that is pending as `approval` or `tainted` gets a form with its
    arguments, preview and sources of taint, and the run continues within the same tool call. Only
    `approve: true` runs the call. False or a declined form denies it, and a dismissed form leaves
    it pending. The decision is recorded under `user`, which is `--user` in the CLI.
    """
    check_flags(approvals=approvals)
    server = MCPServer(agent.name, log_level="WARNING")
    name, agent_tool = legal_name(agent.name), agent.as_tool()

    async def run_agent(task: str, ctx: Context, session: str = "") -> _Response:
        return await handle_call(ctx, partial(start_run, task, session))

    async def resume_session(
        session: str, ctx: Context, answers: dict[str, str] | None = None
    ) -> _Response:
        """Continue a session after a person's decisions, or with answers by question id."""
        return await handle_call(ctx, partial(resume_run, session, answers or {}))

    async def handle_call(
        ctx: Context, open_stream: Callable[[], Awaitable[AsyncGenerator[Event]]]
    ) -> _Response:
        may_ask = approvals and supports_forms(ctx)
        # A retry carries the original arguments, which must not start the task again.
        decisions = read_decisions(ctx) if approvals else None
        asked_ids: set[str] = set()
        call_counter = itertools.count(1)
        try:
            while True:
                events = resume_with(decisions) if decisions else await open_stream()
                result = await _consume_events(ctx, events, call_counter)
                asked_ids.update(decisions.asked_ids if decisions else ())
                calls = [call for call in list_approvable(result) if call.id not in asked_ids]
                if not (may_ask and calls):
                    return _convert_result(result)
                response = await request_decisions(ctx, result.session, calls, asked_ids)
                if isinstance(response, types.InputRequiredResult):
                    return response
                decisions = response
        except Error as error:
            suffix = f" Session: {error.result.session}" if isinstance(error, Halted) else ""
            return types.CallToolResult(content=_build_content(f"{error}{suffix}"), is_error=True)

    def resume_with(decisions: Decisions) -> AsyncGenerator[Event]:
        session, approve, deny, _ = decisions
        return agent.resume_stream(
            session, approve=approve, deny=deny, by=user, user=user, deps=deps
        )

    async def start_run(task: str, session: str) -> AsyncGenerator[Event]:
        calls = await agent.store.pending(session, user=user) if session else []
        keep_pending = not all(map(_is_agent_question, calls))
        return agent.stream(
            task, session=session or None, user=user, deps=deps, keep_pending=keep_pending
        )

    async def resume_run(session: str, answers: dict[str, str]) -> AsyncGenerator[Event]:
        calls = await agent.store.pending(session, user=user) if answers else []
        if other_ids := answers.keys() - {call.id for call in calls if _is_agent_question(call)}:
            raise NotPending(
                f"answers id {min(other_ids)!r:.80} is not a pending question of the agent."
            )
        return agent.resume_stream(session, results=answers, by=user, user=user, deps=deps)

    description = f"{agent_tool.description}\nTo continue a conversation, give its session."
    hints = types.ToolAnnotations(read_only_hint=agent_tool.read_only)
    server.tool(name, description=description, annotations=hints)(run_agent)
    server.tool(f"{name}_resume", annotations=hints)(resume_session)
    return server


async def _consume_events(
    ctx: Context, events: AsyncGenerator[Event], call_counter: Iterator[int]
) -> Result[Any]:
    async with aclosing(events):
        async for event in events:
            if event.type == "tool_call":
                await ctx.report_progress(next(call_counter), None, event.call.name)
            elif event.type == "result":
                result = event.result
    return result


def _convert_result(result: Result[Any]) -> types.CallToolResult:
    status = "done" if result.done else "paused"
    data: dict[str, Any] = {"session": result.session, "status": status}
    texts = []
    if result.done:
        data["output"] = output = to_jsonable_python(result.output)
        texts.append(output if isinstance(output, str) else to_json(output).decode())
    if result.pending:
        data["pending"] = [
            {"id": call.id, "tool": call.tool, "arguments": call.arguments, "reason": call.reason}
            for call in result.pending
        ]
        label, calls = "Still" if result.done else "Paused", map(_describe_call, result.pending)
        texts.append(f"{label} pending {'; '.join(calls)}. Then resume the session.")
    content = _build_content(*texts, f"Session: {result.session}")
    return types.CallToolResult(content=content, structured_content=data)


def _is_agent_question(call: Pending) -> bool:
    """Return whether a client may answer `call`. Another MCP server's question is for a person."""
    return call.reason == "question" and not call.continuation


def _describe_call(call: Pending) -> str:
    if _is_agent_question(call):
        return (
            f'an answer to {to_json(call.arguments).decode()}: pass answers={{"{call.id}": "..."}}'
        )
    if call.needs_result:
        return f"a result: {call.tool}: `loopwright answer {call.id} TEXT`"
    return f"approval: {call.tool}: `loopwright approve {call.id}`"


def _build_content(*texts: str) -> list[types.ContentBlock]:
    return [types.TextContent(type="text", text=text) for text in texts]
