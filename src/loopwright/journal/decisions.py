"""Conversion of approvals, denials and supplied results to entries."""

import getpass
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import replace

from loopwright.content import content_of
from loopwright.errors import ConfigError, NotPending, OutcomeUnknown, ToolError, check_flags
from loopwright.journal.entries import Decision, encode, now
from loopwright.journal.state import State
from loopwright.messages import Media, Pending, clean

_MAX_ARGUMENT_BYTES = 4 * 2**20
_MAX_ARGUMENT_DEPTH = 100  # The same as for a model's arguments.


@dataclass(frozen=True)
class Remember:
    """An approval, with any edited `arguments`, that also covers the session's later calls.

    An approver can return it, and `approve` can map a pending id to it.

    For example, `approve={first.id: Remember(), second.id: None}` remembers only the first.

    - Its scope is `Pending.remember_scope`, or that of the edited call. If that is None, or if a
      redeploy has changed it, the call is approved once.
    - It never covers an `interrupted` call, and the approval of such a call is not remembered.
    - Validation, guardrails and a predicate that refuses still apply. It is recorded when the run
      resumes and the approved call passes them.
    - It covers calls in its scope that are already pending, except those kept from an earlier
      prompt.
    - It belongs to the agent that made the call, and extends to sub-agents that share the same tool
      object. One given for a sub-agent covers that agent's later tasks from the same tool, but not
      its parent. If one tool runs several agents, give them distinct names.
    - It stops applying if a redeploy or an MCP server changes the tool's parameters or defaults.
    - It survives restarts, rewinds, export and import. A fork and `history=` start with none.
    - `Store.list_approvals` and `Store.revoke_approval` take the top-level session. The latter
      raises `SessionBusy` during a run, so cancel the run first.
    """

    arguments: Mapping[str, Any] | None = None


type Approvals = Iterable[str | Pending] | Mapping[str, Mapping[str, Any] | Remember | None]
"""Pending calls or their ids, or a mapping from each id to edited arguments or `Remember`."""

type Denials = Iterable[str | Pending] | Mapping[str, str | None]
"""Pending calls or their ids, or a mapping from each id to a reason for the model."""


def build_decisions(
    approve: Approvals = (),
    deny: Denials = (),
    results: Mapping[str, Any] | None = None,
    by: str | None = None,
    remember: bool = False,
) -> list[Decision]:
    """Return an entry for each id in `approve`, `deny` and `results`, decided by `by`.

    `remember` applies to every id in `approve`.
    """
    check_flags(remember=remember)
    if not isinstance(results, Mapping | None):
        raise ConfigError(f"results must map pending ids to values, got {results!r:.80}.")
    actor, timestamp = get_actor_name(by), now()
    decisions = []
    for id, value in _index_by_id(approve).items():
        is_wrapped = isinstance(value, Remember)
        edit = _normalize_arguments(id, value.arguments if is_wrapped else value)
        decisions.append(
            Decision(id, True, actor, arguments=edit, at=timestamp, remember=remember or is_wrapped)
        )
    decisions += [
        Decision(id, False, actor, clean(reason) if isinstance(reason, str) else "", at=timestamp)
        for id, reason in _index_by_id(deny).items()
    ]
    for id, value in (results or {}).items():
        if isinstance(value, OutcomeUnknown):  # Like a denial, it leaves the outcome unresolved.
            decisions.append(
                Decision(id, False, actor, clean(str(value)), at=timestamp, is_error=True)
            )
            continue
        is_error = isinstance(value, ToolError)
        if isinstance(value, BaseException) and not is_error:
            raise ConfigError(
                f"The result for {id!r} is a {type(value).__name__}. Pass lw.ToolError(message) if "
                "the call failed, or lw.OutcomeUnknown(message) if it may have taken effect."
            )
        text, media = content_of(str(value) if is_error else value)
        decision = Decision(id, False, actor, "", None, text, timestamp, media, is_error)
        decisions.append(replace(decision, is_text=isinstance(value, str)))
    for id, count in Counter(decision.id for decision in decisions).items():
        if count > 1:
            raise ConfigError(f"Id {id!r} appears in more than one of approve, deny and results.")
    return decisions


def check_decisions(state: State, decisions: Sequence[Decision]) -> None:
    """Raise `NotPending` unless each of `decisions` names a call that is pending in `state`."""
    calls = {pending.id: pending for pending in state.pending}
    for decision in decisions:
        if (pending := calls.get(decision.id)) and pending.needs_result and decision.approved:
            raise ConfigError(
                f"{decision.id!r} ({pending.tool}) is pending as {pending.reason}, so it cannot be "
                "approved. Pass its result in results=, or deny it."
            )
        if pending is None:
            pending_summary = ", ".join(f"{id} ({calls[id].tool})" for id in calls) or "nothing"
            raise NotPending(
                f"{decision.id!r} is not pending in session {state.session!r}: it was never "
                f"issued, is already decided, or its call was closed. "
                f"Pending now: {pending_summary}."
            )


def needs_admission(pending: Pending) -> bool:
    """Return whether an answer to `pending` passes the `admit` hooks on its way to the asker."""
    return pending.reason == "question" and bool(pending.continuation or pending.agent)


def list_guard_stages(pending: Pending, decision: Decision) -> tuple[str, ...]:
    """Return the guardrail stages that check the content of the `decision` on `pending`."""
    if decision.approved:
        return ("arguments",) if decision.arguments else ()
    if decision.result is None:
        return ("results" if decision.is_error else "input",) if decision.reason else ()
    if pending.reason != "question":
        return ("results",)
    return ("input",) if pending.continuation else ("input", "results")


def rewrite_decision(decision: Decision, **content: Any) -> Decision:
    """Return `decision` with the fields in `content`, marked as rewritten if any differs."""
    rewritten = replace(decision, **content)
    if rewritten == decision or decision.is_rewritten:
        return rewritten
    return replace(rewritten, is_rewritten=True, original_size=decision.content_size)


def block_decision(decision: Decision, reason: str) -> Decision:
    """Return `decision` with a notice in place of the content that a guard blocked for `reason`."""
    field_name, noun = ("reason", "reason") if decision.result is None else ("result", "answer")
    notice = f"A guardrail withheld the {noun}. {reason.rstrip('.')}."
    return rewrite_decision(decision, media=(), block_reason=reason, **{field_name: notice})


def mask_decisions(state: State, decisions: Sequence[Decision]) -> list[Decision]:
    """Return `decisions`, masked at each stage for which `state` records `redact_secrets`.

    This needs no agent, so it also covers the guardrails of other processes and of sub-agents.
    """
    calls, masked_decisions = {pending.id: pending for pending in state.pending}, []
    agent_stages = state.setup.secret_stages if state.setup else ()
    for decision in decisions:
        pending = calls[decision.id]
        stages = {*agent_stages, *pending.secret_stages}
        is_masked = stages.intersection(list_guard_stages(pending, decision))
        masked_decisions.append(_mask_decision(pending, decision) if is_masked else decision)
    return masked_decisions


def is_program_data(pending: Pending, decision: Decision) -> bool:
    """Return whether a program decodes the result of the `decision` on `pending` as JSON."""
    return pending.from_program and not (decision.is_text or decision.is_error)


def _mask_decision(pending: Pending, decision: Decision) -> Decision:
    from loopwright.redaction import redact_secrets, restore_json

    result = redact_secrets(decision.result)
    if result and decision.result and is_program_data(pending, decision):
        result = restore_json(decision.result, result) or result
    files = list(decision.media)
    for index, file in enumerate(files):
        if not file.url and file.kind == "text":
            text = file.decode_text()
            if (masked_text := redact_secrets(text)) != text:
                files[index] = Media(masked_text.encode(), file.name)
    return rewrite_decision(
        decision,
        reason=redact_secrets(decision.reason),
        arguments=redact_secrets(decision.arguments),
        result=result,
        media=tuple(files),
    )


def get_actor_name(by: str | None) -> str:
    """Return the name to record for an action: `by`, or else this process's login name."""
    try:
        return clean(str(by) if by else getpass.getuser())
    except OSError:  # A container's user often has no name.
        return "unknown"


def _index_by_id(calls: Iterable[str | Pending] | Mapping[str, Any]) -> Mapping[str, Any]:
    if isinstance(calls, Mapping):
        return calls
    items = calls if isinstance(calls, Iterable) and not isinstance(calls, str) else [calls]
    ids = [item.id if isinstance(item, Pending) else item for item in items]
    if not all(isinstance(id, str) for id in ids):
        raise ConfigError("Pass pending calls or their ids, as in approve=result.pending.")
    return dict.fromkeys(ids)


def _normalize_arguments(id: str, arguments: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """Round-trip the `arguments` for `id` through JSON, so that every process runs the same."""
    if arguments is None:
        return None
    try:
        data = encode(arguments)
        if len(data) > _MAX_ARGUMENT_BYTES:
            raise ValueError(
                f"the limit is {_MAX_ARGUMENT_BYTES >> 20} MB, got {len(data):,} bytes."
            )
        normalized_arguments = msgspec.json.decode(data, type=dict[str, Any])
        _check_depth(normalized_arguments)
    except (TypeError, ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise ConfigError(f"The arguments for {id} must be a JSON object: {error}") from None
    return normalized_arguments


def _check_depth(value: Any, depth: int = 1) -> None:
    if isinstance(value, dict | list):
        if depth > _MAX_ARGUMENT_DEPTH:
            raise ValueError(f"the limit is {_MAX_ARGUMENT_DEPTH} levels of nesting.")
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, depth + 1)
