"""Approvals that cover a session's later calls. The root session's journal holds all of them."""

import hashlib
import logging

from loopwright.errors import ToolError
from loopwright.journal.entries import Decision, RememberedApproval, encode, now
from loopwright.messages import Call, Pending, clean
from loopwright.runtime.executor import format_frames, propagate_assertion
from loopwright.runtime.run import Run
from loopwright.tools import Tool
from loopwright.tools.predicates import BoundCall, evaluate_predicate

log = logging.getLogger("loopwright")

type _Key = tuple[str, str]
"""The `id` and `schema_digest` of a remembered approval that would cover a call."""

_PENDING_KEYS, _ROUTED_TOOL = object(), object()  # Keys of `Run.scratch`.


async def compute_scope(bound_call: BoundCall) -> str | None:
    """Return the scope of `bound_call`: "" for its whole tool, or None if it has no scope."""
    tool = bound_call.tool
    if not callable(tool.remember_by):
        return "" if tool.remember_by else None
    try:
        scope = await evaluate_predicate(bound_call, "remember_by")
        if not isinstance(scope, str | None):
            raise TypeError("remember_by must return a str or None.")
    except Exception as error:  # The call can still be approved once.
        propagate_assertion(bound_call.ctx, error)
        if not isinstance(error, ToolError):
            name, frames = type(error).__name__, format_frames(error)
            log.error("The remember_by function of %s raised %s\n%s", tool.name, name, frames)
        return None
    # `clean` maps several strings to one, so a scope that it changes would cover other calls.
    return scope if scope and clean(scope) == scope else None


def find_approval(run: Run, tool_name: str, scope: str | None) -> RememberedApproval | None:
    """Return the approval of `tool_name` in `scope` for `run`, or an ancestor with that tool."""
    if scope is None or not run.root.state.remembered_approvals:
        return None
    return _find_by_keys(run, _list_keys(run, tool_name, scope))


async def remember_decision(
    run: Run, bound_call: BoundCall, pending: Pending, decision: Decision
) -> None:
    """Extend `decision` on `pending`, which approved `bound_call` in `run`, to later calls."""
    root, agent, tool_name = run.root, run.config.name, bound_call.call.name
    if decision.id in root.state.remembered_decision_ids:  # A revocation since then still applies.
        return
    if pending.remember_scope is None or (scope := await compute_scope(bound_call)) is None:
        return
    # A redeploy must not widen the scope that was shown. An edit may only move it.
    if scope == pending.remember_scope or (scope and decision.arguments is not None):
        id, digest = _compute_id(run, tool_name, scope), _hash_schema(bound_call.tool)
        root.writer.add(
            RememberedApproval(id, agent, tool_name, scope, decision.by, decision.id, now(), digest)
        )


def build_covered_decision(run: Run, pending: Pending) -> Decision | None:
    """Return an approval of `pending` if `run` has remembered one since it became pending."""
    if pending.remember_scope is None:
        return None
    # A sub-agent evaluates its own calls before it pauses. Its ancestors reuse those keys,
    # because a parallel sub-agent may remember an approval later.
    keys_by_id: dict[str, list[_Key]] = run.root.scratch.setdefault(_PENDING_KEYS, {})
    if not pending.agent:
        keys_by_id[pending.id] = _list_keys(run, pending.tool, pending.remember_scope)
    if approval := _find_by_keys(run, keys_by_id.get(pending.id, [])):
        return Decision(pending.id, True, approval.by, at=now(), covered_by=approval.id)
    return None


def is_revoked(run: Run, decision: Decision) -> bool:
    """Return whether `decision` came from a remembered approval that `run` no longer has."""
    is_derived = bool(decision.covered_by) and run.executors.is_live  # A replay has other timing.
    return is_derived and decision.covered_by not in run.root.state.remembered_approvals


def record_routed_call(run: Run, call: Call) -> None:
    """Record the tool to which an extension of `run`, such as tool search, has routed `call`."""
    run.scratch[_ROUTED_TOOL, call.id] = call.name


def _find_by_keys(run: Run, keys: list[_Key]) -> RememberedApproval | None:
    for id, schema_digest in keys:
        approval = run.root.state.remembered_approvals.get(id)
        if approval and approval.schema_digest == schema_digest:
            return approval
    return None


def _list_keys(run: Run, tool_name: str, scope: str) -> list[_Key]:
    """Return the key of `tool_name` in `scope` for `run`, and for each ancestor with that tool."""
    if (tool := run.request_config.toolbox.tools.get(tool_name)) is None:
        return []
    schema_digest = _hash_schema(tool)
    return [
        (_compute_id(owner, tool_name, scope), schema_digest)
        for owner in run.lineage
        if owner.request_config.toolbox.tools.get(tool_name) is tool
    ]


def _compute_id(run: Run, tool_name: str, scope: str) -> str:
    return f"allow_{_hash_value((_get_agent_path(run), tool_name, scope))}"


def _get_agent_path(run: Run) -> list[str]:
    """Return the names of the agents and tools that lead to `run`. Agent names are not unique."""
    if (parent := run.parent) is None:
        return [run.config.name]
    if run.is_program:
        return _get_agent_path(parent)
    call = parent.state.calls[run.parent_call_id].call
    tool_name = parent.scratch.get((_ROUTED_TOOL, call.id), call.name)
    return [*_get_agent_path(parent), tool_name, run.config.name]


def _hash_schema(tool: Tool) -> str:
    return _hash_value((tool.signature.schema, tool.signature.get_omitted_defaults({})))


def _hash_value(value: object) -> str:
    return hashlib.sha256(encode(value)).hexdigest()[:32]
