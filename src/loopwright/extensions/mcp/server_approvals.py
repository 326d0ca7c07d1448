"""The elicitation requests with which an agent's MCP server asks a client's user for approvals."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from mcp import types
from mcp.server.mcpserver import Context
from mcp.shared.exceptions import MCPError
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from loopwright.messages import Pending
from loopwright.result import Result

_SCHEMA = {
    "type": "object",
    "properties": {"approve": {"type": "boolean", "title": "Run this call"}},
    "required": ["approve"],
}


class Decisions(NamedTuple):
    """The pending ids to `approve` and `deny` in `session`, and all `asked_ids` of this call."""

    session: str
    approve: list[str]
    deny: list[str]
    asked_ids: list[str]


def supports_forms(ctx: Context) -> bool:
    capability = ctx.client_capabilities.elicitation if ctx.client_capabilities else None
    # A capability that names no mode means form mode.
    return capability is not None and (capability.form is not None or capability.url is None)


def list_approvable(result: Result[Any]) -> list[Pending]:
    """Return the calls in `result` to ask about. An `interrupted` one needs an investigation."""
    calls = () if result.done else result.pending
    return [call for call in calls if call.reason in ("approval", "tainted")]


async def request_decisions(
    ctx: Context, session: str, calls: list[Pending], asked_ids: Iterable[str]
) -> Decisions | types.InputRequiredResult:
    """Ask the client of `ctx` about `calls` of `session`, after `asked_ids`.

    From protocol 2026-07-28, the decisions arrive in a retry, where `read_decisions` finds them.
    """
    ids = [call.id for call in calls]
    if ctx.protocol_version in MODERN_PROTOCOL_VERSIONS:
        requests: types.InputRequests = {
            call.id: types.ElicitRequest(
                params=types.ElicitRequestFormParams(
                    message=_describe_call(call), requested_schema=_SCHEMA
                )
            )
            for call in calls
        }
        # The SDK encrypts and authenticates the state, so a client cannot add ids to it.
        state = json.dumps([session, ids, sorted(asked_ids)])
        return types.InputRequiredResult(input_requests=requests, request_state=state)
    responses = {}
    for call in calls:
        try:
            responses[call.id] = await ctx.session.elicit_form(
                _describe_call(call), _SCHEMA, related_request_id=ctx.request_id
            )
        except MCPError:  # The client could not ask, so the remaining calls stay pending.
            break
    return _build_decisions(session, ids, asked_ids, responses)


def read_decisions(ctx: Context) -> Decisions | None:
    """Return the decisions in the request of `ctx`, or None if it is not a retry."""
    if ctx.request_state is None:
        return None
    session, ids, asked_ids = json.loads(ctx.request_state)
    return _build_decisions(session, ids, asked_ids, ctx.input_responses or {})


def _build_decisions(
    session: str, ids: list[str], asked_ids: Iterable[str], responses: Mapping[str, object]
) -> Decisions:
    decisions = Decisions(session, [], [], [*asked_ids, *ids])
    for id in ids:
        match responses.get(id):
            case types.ElicitResult(action="accept", content={"approve": True}):
                decisions.approve.append(id)
            case (
                types.ElicitResult(action="decline")
                | types.ElicitResult(action="accept", content={"approve": False})
            ):
                decisions.deny.append(id)
    return decisions


def _describe_call(call: Pending) -> str:
    arguments = json.dumps((call.defaults or {}) | call.arguments, ensure_ascii=False)
    origin = f" for the sub-agent {call.agent}" if call.agent else ""
    lines = [f"Run {call.tool}{origin} with {arguments}?"]
    if call.sources:
        lines.append(f"The session has read untrusted text from: {', '.join(call.sources)}.")
    # A margin and escapes keep the model's text from imitating or reordering the request.
    lines += [f"| {line}" for line in call.preview.splitlines()]
    return "\n".join("".join(map(_escape_character, line)) for line in lines)


def _escape_character(character: str) -> str:
    return character if character.isprintable() else ascii(character)[1:-1]
