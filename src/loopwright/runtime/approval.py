"""The policy that decides whether a call may run: approval, taint and unknown outcomes."""

import asyncio
import copy
import logging
import sys
from collections.abc import Hashable, Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from loopwright.context import Context
from loopwright.errors import ConfigError, ToolError, check_type
from loopwright.events import PendingEvent
from loopwright.journal.calls import CallRecord
from loopwright.journal.decisions import Remember, build_decisions
from loopwright.journal.entries import Decision, Write, generate_id, now
from loopwright.journal.recovery import UNKNOWN_OUTCOME_HINT
from loopwright.messages import Call, Pending, PendingReason, ResultReason, Status, clean
from loopwright.runtime import remembered_approvals
from loopwright.runtime.decision_guards import apply_guardrails, guard_decisions
from loopwright.runtime.executor import format_exception, format_frames, propagate_assertion
from loopwright.runtime.run import Run
from loopwright.secret_patterns import mask_secret_arguments
from loopwright.tools import Tool
from loopwright.tools.json_schema import remove_keyword
from loopwright.tools.predicates import BoundCall, evaluate_predicate

log = logging.getLogger("loopwright")

MAX_APPROVER_CALLS = 3
"""How often the approver is asked about one call, if its edits keep being rejected or changed."""

_DECISIONS_PER_YIELD = 64

CHANGED_PREVIEW_NOTICE = "The diff has changed since it was approved.\n"


class Allow(Struct, frozen=True):
    """The call may run. It repeats `repeated_writes`, which have the same arguments."""

    repeated_writes: tuple[Write, ...] = ()


class Deny(Struct, frozen=True):
    """The call must not run, for `reason`. The model receives `text` in a result with `status`."""

    reason: ResultReason
    text: str
    status: Status = "error"


class Defer(Struct, frozen=True):
    """The call waits for a decision on `pending`."""

    pending: Pending


def build_bound_call(
    tool: Tool, ctx: Context[Any], call: Call, recorded_defaults: Mapping[str, Any] | None = None
) -> BoundCall:
    """Validate `call` for `tool` in `ctx`. Default factories reuse `recorded_defaults`."""
    signature, arguments = tool.signature, call.arguments or {}
    if tool.parameters is not None or not signature.may_generate_defaults:
        return BoundCall(tool, ctx, call, signature.validate(arguments), {})
    from loopwright.tools.default_factories import validate_with_defaults

    values, defaults = validate_with_defaults(signature, arguments, recorded_defaults or {})
    return BoundCall(tool, ctx, call, values, defaults)


def get_defaults(bound_call: BoundCall, arguments: dict[str, Any] | None) -> dict[str, Any]:
    """Return the default values of `bound_call` to show beside `arguments`."""
    fixed_defaults = bound_call.tool.signature.get_omitted_defaults(arguments or {})
    return fixed_defaults | bound_call.generated_defaults


async def check_call(run: Run, bound_call: BoundCall, lock_key: Hashable) -> Allow | Deny | Defer:
    """Apply the policy of `run` to `bound_call`, whose lock key is `lock_key`."""
    tool, call = bound_call.tool, bound_call.call
    record = run.state.calls.get(call.id)
    if record and record.has_answer and record.agent == run.config.name:
        return Allow()  # The call was allowed when it started, and this is not a repeat.
    reason: PendingReason | None = None
    try:  # An approval does not skip a predicate, because the predicate may refuse the call.
        needs_approval = tool.needs_approval
        if callable(needs_approval):
            needs_approval = await evaluate_predicate(bound_call, "needs_approval")
        # Taint that arrived after an idempotent call started cannot have chosen its arguments.
        is_restart = record and record.intent and record.started_arguments == call.arguments
        if run.state.taint and not is_restart and not await _is_allowed_when_tainted(bound_call):
            reason = "tainted"
        elif needs_approval:
            reason = "approval"
    except Exception as error:
        return deny_for_exception(run, tool, call, error)

    identical_writes: tuple[Write, ...] = ()
    blocking_ids: tuple[str, ...] = ()
    if run.unknown_writes:
        identical_writes = find_identical_writes(run, tool, call)
        blocking_ids = await _find_blocking_writes(run, bound_call, identical_writes, lock_key)
    is_unsafe_restart = bool(record and record.intent and not (tool.idempotent or tool.read_only))
    if blocking_ids or is_unsafe_restart:
        reason = "interrupted"

    if record and record.decision:
        is_covered = record.acknowledged_writes.issuperset(blocking_ids) and not (
            is_unsafe_restart and record.is_decision_used
        )
        if is_covered and _is_approved(run, record, bound_call):
            if record.decision.remember and record.pending and _is_approvable(record.pending):
                await remembered_approvals.remember_decision(
                    run, bound_call, record.pending, record.decision
                )
            return Allow(identical_writes)
        reason = reason or "approval"
    if reason is None:
        return Allow(identical_writes)
    scope = None
    if reason != "interrupted":
        scope = await remembered_approvals.compute_scope(bound_call)
        if remembered_approvals.find_approval(run, call.name, scope):
            return Allow(identical_writes)
    pending = build_pending(run, bound_call, reason)
    return Defer(replace(pending, unknown_writes=blocking_ids, remember_scope=scope))


def _is_approvable(pending: Pending) -> bool:
    """Return whether a policy may decide `pending`. One that allowed a write would repeat it."""
    return pending.reason in ("approval", "tainted")


def build_pending(run: Run, bound_call: BoundCall, reason: PendingReason) -> Pending:
    """Return the entry by which `bound_call` waits in `run` for `reason`."""
    call = bound_call.call
    arguments = copy.deepcopy(call.arguments or {})
    return Pending(
        generate_id("ask"),
        call.name,
        arguments,
        reason,
        run.state.session,
        call.id,
        run.state.taint,
        at=now(),
        defaults=get_defaults(bound_call, arguments),
        # A default value may be a secret, which `defaults` masks.
        parameters=remove_keyword(bound_call.tool.signature.schema, "default"),
    )


async def add_preview(run: Run, bound_call: BoundCall, pending: Pending) -> Defer | Deny:
    """Return `pending` with the preview of `bound_call`, or `run`'s denial if the preview fails."""
    try:
        preview = await evaluate_predicate(bound_call, "preview")
        check_type("The result of preview", preview, str, "a string")
        for extension in run.extensions:
            preview = await extension.redact_preview(preview)
    except Exception as error:
        return deny_for_exception(run, bound_call.tool, bound_call.call, error)
    return Defer(replace(pending, preview=clean(preview)))


async def check_preview(run: Run, bound_call: BoundCall) -> Defer | Deny | None:
    """Defer `bound_call`, which is about to start in `run`, if its approved diff is now stale."""
    record = run.state.calls.get(bound_call.call.id)
    if not (record and record.decision and (pending := record.pending) and pending.preview):
        return None
    # A call with no arguments, such as `apply_changes`, is defined by the preview that was stored.
    if record.intent or not pending.arguments:
        return None
    approved_preview = pending.preview.removeprefix(CHANGED_PREVIEW_NOTICE)
    is_edited = record.decision.arguments is not None
    if (approved_changes := _list_changed_lines(approved_preview)) is None and not is_edited:
        return None
    if remembered_approvals.find_approval(run, pending.tool, pending.remember_scope):
        return None
    if is_edited:
        scope = await remembered_approvals.compute_scope(bound_call)
        pending = replace(build_pending(run, bound_call, pending.reason), remember_scope=scope)
    pending = replace(pending, id=generate_id("ask"), at=now(), sources=run.state.taint, error="")
    current = await add_preview(run, bound_call, pending)
    if isinstance(current, Deny):
        return current
    changes = _list_changed_lines(current.pending.preview)
    if changes == approved_changes:
        return None
    if is_edited and not _has_unseen_removal(current.pending.preview, approved_preview):
        return None  # The approver wrote the lines that it adds.
    repeated = await add_preview(run, bound_call, pending)
    if isinstance(repeated, Defer) and _list_changed_lines(repeated.pending.preview) != changes:
        return None  # It differs every time, so no approval could ever match it.
    return Defer(replace(pending, preview=CHANGED_PREVIEW_NOTICE + current.pending.preview))


def _list_changed_lines(preview: str) -> list[str] | None:
    """Return the lines of `preview` without context or positions, or None if it is not a diff."""
    _, separator, hunks = f"\n{preview}".partition("\n@@ -")
    if not separator:
        return [preview] if preview.startswith("diff ") else None
    return [line for line in hunks.split("\n")[1:] if line and not line.startswith((" ", "@@"))]


def _has_unseen_removal(preview: str, shown_preview: str) -> bool:
    """Return whether the diff `preview` removes content that is absent from `shown_preview`."""
    changes = _list_changed_lines(preview)
    if changes == [preview]:  # It has no hunks, as for a binary file.
        return "\nnew file mode " not in preview
    hunks = f"\n{shown_preview}".partition("\n@@ -")[2]
    shown_lines = {line[1:] for line in hunks.split("\n") if line.startswith((" ", "-"))}
    return any(line[0] == "-" and line[1:] not in shown_lines for line in changes or ())


def deny_for_exception(run: Run, tool: Tool, call: Call, error: Exception) -> Deny:
    """Return `run`'s denial of `call`, after a predicate or validator of `tool` raised `error`."""
    description = format_exception(error)
    if isinstance(error, ToolError):
        return Deny("refused", description)
    propagate_assertion(Context(run), error)
    summary = mask_secret_arguments(description, call.arguments, tool.signature.secret_names)
    if run.root.middleware.screens_content or run.middleware.screens_content:
        summary = type(error).__name__  # No guardrail has checked the message.
    _log_bug(
        f"Session {run.state.session}: {tool.name} was not run, because its predicate or validator "
        f"raised {summary}\n{format_frames(error)}"
    )
    return Deny("predicate_exception", f"Not run: {description}")


def _log_bug(message: str) -> None:
    """Log `message`, or print it if logging is not configured, since no caller gets an error."""
    log.error("%s", message)
    has_handler = log.root.handlers or any(
        type(item) is not logging.NullHandler for item in log.handlers
    )
    if not has_handler and log.isEnabledFor(logging.ERROR):
        print(f"loopwright: {message}", file=sys.stderr)


async def describe_denial(run: Run, record: CallRecord) -> Deny:
    """Return the text for the model of `run` when a person denies the call in `record`."""
    assert record.pending and record.decision
    # A process without the agent may have stored the decision.
    decision = await apply_guardrails(run, record.pending, record.decision)
    reason = f" Reason: {decision.reason}" if decision.reason else ""
    is_external = record.pending is not None and record.pending.reason == "external"
    if record.has_started_writing and is_external and decision.is_error:
        return Deny("denied", f"Outcome unknown.{reason} {UNKNOWN_OUTCOME_HINT}", "unknown")
    if record.has_started_writing and not is_external:
        text = "Outcome unknown: this call was interrupted, and a person chose not to rerun it."
        return Deny("denied", f"{text}{reason} {UNKNOWN_OUTCOME_HINT}", "unknown")
    if record.pending and record.pending.unknown_writes:
        reason += " The outcome of the earlier call is still unknown."
    return Deny("denied", f"Not run: a person denied this call.{reason}", "denied")


def find_identical_writes(run: Run, tool: Tool, call: Call) -> tuple[Write, ...]:
    """Return `run`'s unknown writes of `tool` with `call`'s requested or effective arguments."""
    record = run.state.calls.get(call.id)
    requested_arguments = record.requested_arguments if record else None
    defaults = tool.signature.schema_defaults | tool.signature.defaults

    def is_identical(write: Write) -> bool:
        if write.arguments == call.arguments:
            return True
        if requested_arguments is not None and requested_arguments == write.requested_arguments:
            return True
        try:
            first_call = build_bound_call(
                tool, Context(run), replace(call, arguments=write.arguments)
            )
            values = build_bound_call(
                tool, Context(run), call, first_call.generated_defaults
            ).values
            return defaults | first_call.values == defaults | values
        except Exception:  # The tool's parameters have changed since that write.
            return False

    writes = run.unknown_writes.values()
    return tuple(write for write in writes if write.tool == call.name and is_identical(write))


async def _find_blocking_writes(
    run: Run, bound_call: BoundCall, identical_writes: tuple[Write, ...], lock_key: Hashable
) -> tuple[str, ...]:
    """Return the ids of the unknown writes in `run` that `bound_call` could repeat.

    These are `identical_writes`, and recent writes whose key may equal `lock_key`.
    """
    recent_ids = run.state.recent_write_ids | run.root.state.recent_write_ids
    tool, blocking_ids = bound_call.tool, []
    for write in list(run.unknown_writes.values()):
        if run.request_config.toolbox.tools.get(write.tool) is not tool:
            continue
        if write.idempotent and (tool.idempotent or tool.read_only):
            continue
        # A retry may have other arguments, so only a different lock key marks another write.
        if write in identical_writes or (
            write.id in recent_ids and not await _has_other_lock_key(bound_call, write, lock_key)
        ):
            blocking_ids.append(write.id)
    return tuple(blocking_ids)


async def _has_other_lock_key(bound_call: BoundCall, write: Write, lock_key: Hashable) -> bool:
    """Compare `bound_call`'s `lock_key` with that of `write`, recomputed since none is stored."""
    if lock_key is None or not callable(bound_call.tool.lock):
        return False
    try:
        call = Call("", write.tool, write.arguments)
        bound_write = build_bound_call(
            bound_call.tool, bound_call.ctx, call, bound_call.generated_defaults
        )
        return await evaluate_predicate(bound_write, "lock") not in (None, lock_key)
    except Exception:
        return False


async def _is_allowed_when_tainted(bound_call: BoundCall) -> bool:
    tool = bound_call.tool
    if callable(tool.allow_tainted):
        return bool(await evaluate_predicate(bound_call, "allow_tainted"))
    return tool.read_only if tool.allow_tainted is None else tool.allow_tainted


def _is_approved(run: Run, record: CallRecord, bound_call: BoundCall) -> bool:
    """Return whether `record` approves `run`'s agent, and `bound_call`'s tool and arguments."""
    pending, decision, call = record.pending, record.decision, bound_call.call
    if not (pending and decision and decision.approved):
        return False
    if remembered_approvals.is_revoked(run, decision):
        return False
    arguments = pending.arguments if decision.arguments is None else decision.arguments
    actual_arguments = call.arguments or {}
    if pending.defaults is not None:  # Format 1 did not store the defaults.
        defaults = get_defaults(bound_call, pending.arguments)
        arguments, actual_arguments = pending.defaults | arguments, defaults | actual_arguments
    return (record.agent, pending.tool, arguments) == (run.config.name, call.name, actual_arguments)


def apply_decision(record: CallRecord, call: Call) -> Call:
    """Return `call` as `record` shows it to its approver, unless it must be approved again.

    That is so if the extensions now rewrite it differently, except in the values that they add,
    such as a request id. It happens only once, because a rewrite may differ every time.
    """
    pending, decision = record.pending, record.decision
    if pending and pending.continuation:
        return replace(call, name=pending.tool, arguments=pending.continuation["arguments"])
    if not (pending and decision) or decision.arguments is not None:
        return call
    if decision.approved and record.approval_count == 1 and not record.intent:
        arguments, shown_arguments = dict(call.arguments or {}), pending.arguments
        if record.call.name == call.name:
            added_names = arguments.keys() - (record.call.arguments or {}).keys()
            arguments |= {name: shown_arguments[name] for name in added_names & {*shown_arguments}}
        if arguments != shown_arguments:
            return call
    return replace(call, name=pending.tool, arguments=pending.arguments)


def add_pending_call(run: Run, pending: Pending) -> None:
    """Store and emit `pending` in `run`, unless it is a sub-agent's call that is already listed."""
    if pending.id not in run.state.calls[pending.call].child_pending:
        if run.parent and (stages := run.middleware.secret_stages):  # The root stores its decision.
            pending = replace(
                pending, secret_stages=tuple(sorted({*stages, *pending.secret_stages}))
            )
        run.writer.add(pending)
        run.emit(PendingEvent(pending))


async def request_approvals(run: Run) -> bool:
    """Decide `run`'s pending calls by remembered approvals or its approver. Return if any was."""
    approver, counts = run.middleware.approver, run.locals.approver_call_counts
    if not run.executors.is_live:
        return False
    has_decision = False
    for index, pending in enumerate(run.state.pending, 1):
        if index % _DECISIONS_PER_YIELD == 0:  # An approver may never suspend.
            await asyncio.sleep(0)
        key = pending.id if pending.is_nested else pending.call
        is_approvable = _is_approvable(pending) and pending.call in run.state.calls
        if not is_approvable or counts.get(key, 0) >= MAX_APPROVER_CALLS:
            continue
        if decision := remembered_approvals.build_covered_decision(run, pending):
            counts[key] = counts.get(key, 0) + 1
            run.writer.add(decision)
            has_decision = True
            continue
        if approver is None:
            continue
        counts[key] = counts.get(key, 0) + 1
        await run.writer.save()
        if run.events:
            await run.events.wait_until_drained()
        shown = replace(copy.deepcopy(pending), session=run.conversation.state.session)
        response = await approver(Context(run), shown)
        if response is not None:
            run.writer.extend(await guard_decisions(run, _parse_response(pending.id, response)))
            has_decision = True
            if isinstance(response, Remember):
                break  # It may cover the others, once this call is checked.
    return has_decision


def _parse_response(pending_id: str, response: object) -> list[Decision]:
    if response is True or isinstance(response, Mapping | Remember):
        return build_decisions(approve={pending_id: None if response is True else response})
    if response is False or isinstance(response, str):
        return build_decisions(deny={pending_id: response or None})
    raise ConfigError(
        "An approver must return True, False, a reason to deny, edited arguments, Remember(), or "
        f"None to leave the call pending; got {response!r:.80}."
    )
