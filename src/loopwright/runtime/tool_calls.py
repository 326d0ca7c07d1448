"""The tool calls of one reply, from the extensions to the stored result.

`_process_call` invokes the `wrap_tool` hooks, and `_execute_call` is their innermost handler.
"""

import asyncio
import difflib
import logging
import os
from collections.abc import Container, Hashable, Iterable
from functools import partial
from itertools import batched
from typing import Any

import msgspec
from msgspec.structs import replace

from loopwright.content import EMPTY_TEXT
from loopwright.context import Context
from loopwright.errors import StoreError, ToolError
from loopwright.events import ToolCallEvent, ToolResultEvent
from loopwright.journal.calls import CallRecord, ensure_unique_id
from loopwright.journal.entries import Intent, Resolved, Write, encode, generate_id, now
from loopwright.journal.recovery import UNKNOWN_OUTCOME_HINT, close_call, format_writes
from loopwright.messages import Call, PendingReason, Reply, Status, ToolAttempt, ToolResult, clean
from loopwright.result import Halted
from loopwright.runtime import approval, questions, remembered_approvals
from loopwright.runtime.approval import Allow, Defer, Deny
from loopwright.runtime.final_output import check_final_call_retries
from loopwright.runtime.middleware import chain_hooks
from loopwright.runtime.run import Run
from loopwright.runtime.scheduler import AbortRun, CallDeferred, ToolExecution, ToolLock
from loopwright.secret_patterns import format_stored_error, mask_secret_arguments, mask_secrets
from loopwright.store.writer import JournalWriter
from loopwright.tools import Tool, result_limits
from loopwright.tools.predicates import BoundCall, evaluate_predicate
from loopwright.tools.questions import QuestionRequired, RestartRequired
from loopwright.tools.toolbox import legal_name

log = logging.getLogger("loopwright")

MAX_IDENTICAL_RESULTS = 2
MAX_IDENTICAL_CALLS = 5
_MAX_LISTED_TOOLS = 50
_CALLS_PER_BATCH = 64
_CANCELLED_TEXT = "Not run: the run was cancelled, so this call was not started."
_CANCELLED = Deny("cancelled", _CANCELLED_TEXT, "not_run")


async def execute_tool_calls(run: Run) -> None:
    """Advance each open call of `run` until it has a result or waits for a decision."""
    if run.events and run.events.buffer:
        await run.events.wait_until_drained()
    await process_calls(run, run.state.calls.values())
    if run.state.run.repeat_counter.max_refused_count >= MAX_IDENTICAL_CALLS:
        message = f"The model made the same call {MAX_IDENTICAL_CALLS} times with no new result."
        raise Halted("repeating", message)
    if run.config.output and not run.state.calls:
        check_final_call_retries(run)


async def process_calls(run: Run, records: Iterable[CallRecord]) -> None:
    """Process `records` of `run` concurrently, including any started while the reply streamed."""
    scheduler, calls = run.locals.scheduler, [record.call for record in records]
    scheduler.mark_reply_stored()
    run.writer.schedule_save()
    if len(calls) == 1 and not scheduler.executions:  # The common case needs no task.
        await _process_call(run, scheduler.add_call(calls[0]))
    else:
        await _start_tasks(run, calls[len(scheduler.executions) :])
        if tasks := scheduler.list_tasks():
            await asyncio.wait(tasks)
    error = scheduler.error
    scheduler.reset()
    if error:
        raise error


def decode_call(run: Run, call: Call) -> Call:
    """Return `call` with JSON text decoded where its tool in `run` takes an array or object."""
    tool = run.request_config.toolbox.tools.get(call.name)
    if tool is None or not call.arguments:
        return call
    arguments = tool.signature.decode_arguments(call.arguments)
    return call if arguments is call.arguments else replace(call, arguments=arguments)


def decode_calls(run: Run, reply: Reply) -> Reply:
    """Decode the calls of `reply`, before `run` passes them to a hook, approver or the journal."""
    parts = tuple([decode_call(run, part) if type(part) is Call else part for part in reply.parts])
    return reply if parts == reply.parts else replace(reply, parts=parts)


def start_early_call(run: Run, call: Call) -> None:
    """Start `call` in `run` while its reply streams, if it and all preceding calls are reads."""
    scheduler, tool = run.locals.scheduler, run.request_config.toolbox.tools.get(call.name)
    scheduler.accepts_early_calls &= tool is not None and tool.can_start_early
    scheduler.accepts_early_calls &= len(scheduler.unfinished) < _get_max_unfinished_calls(run)
    if scheduler.accepts_early_calls:
        _start_task(run, _ensure_unique_id(run, decode_call(run, call), scheduler.executions))


async def assign_call_ids(run: Run, reply: Reply) -> Reply:
    """Return `reply` with unique call ids, and cancel the early calls of `run` that it omits."""
    scheduler, calls = run.locals.scheduler, reply.calls
    if scheduler.executions:
        expected = [(item.call.name, item.call.arguments) for item in scheduler.executions.values()]
        actual = [(call.name, call.arguments) for call in calls[: len(expected)]]
        if expected != actual or reply.stop not in ("end", "pause"):
            await scheduler.cancel_calls()
    elif len(calls) == 1 and _ensure_unique_id(run, calls[0], ()) is calls[0]:
        return reply  # The common case needs no copy.
    early_ids, parts = iter(scheduler.executions), []
    used_ids: set[str] = set()
    for part in reply.parts:
        if type(part) is Call:
            id = next(early_ids, None)
            part = replace(part, id=id) if id else _ensure_unique_id(run, part, used_ids)
            used_ids.add(part.id)
        parts.append(part)
    return replace(reply, parts=tuple(parts)) if calls else reply


def _ensure_unique_id(run: Run, call: Call, used_ids: Container[str]) -> Call:
    return ensure_unique_id(call, is_used=call.id in used_ids or run.state.has_result(call.id))


def _get_max_unfinished_calls(run: Run) -> int:
    return run.budget.parallel_calls + _CALLS_PER_BATCH


async def _start_tasks(run: Run, calls: list[Call]) -> None:
    """Start `calls` in batches, so that a large reply of `run` does not stall the event loop."""
    scheduler = run.locals.scheduler
    for index, batch in enumerate(batched(calls, _CALLS_PER_BATCH, strict=False)):
        if index and not scheduler.error:
            try:
                await run.writer.save()  # A memory store would encode all results at once.
            except StoreError as error:
                scheduler.error = scheduler.error or error
        if index:
            await scheduler.wait_for_capacity(_get_max_unfinished_calls(run))
        for call in batch:
            _start_task(run, call)


def _start_task(run: Run, call: Call) -> None:
    execution = run.locals.scheduler.add_call(call)
    execution.task = asyncio.create_task(_process_call(run, execution))


async def _process_call(run: Run, execution: ToolExecution) -> None:
    """Pass `execution` through the extensions of `run`, and store its result if it gets one."""
    scheduler, is_deferred = run.locals.scheduler, True
    record = run.state.calls.get(execution.call.id)  # None while the reply is streaming.
    is_first_start = record is not None and not record.has_started_writing
    try:
        if record and record.pending and record.status == "pending":
            execution.awaits_external_result = record.pending.needs_result
            return
        if record and (denial := _check_reply(run)):
            result = _build_denial(execution.call, denial)
        elif record and record.is_denied:
            result = _build_denial(execution.call, await approval.describe_denial(run, record))
        else:
            result = await _run_extensions(run, execution, record)
        if not scheduler.is_reply_stored:
            await scheduler.wait_until_reply_stored()
        await _store_result(run, execution, result)
        is_deferred = False
    except CallDeferred:
        pass
    except asyncio.CancelledError as error:
        scheduler.error = scheduler.error or error
        is_open = execution.call.id in run.state.calls
        if record and record.intent and is_open and is_first_start and not execution.has_started:
            # The intent is stored but the function was never called, so the outcome is known.
            result = replace(_build_denial(execution.call, _CANCELLED), at=now())
            _report_write(run, record, result)
            run.writer.add(result)
    except BaseException as error:  # Running calls may finish, and no others start.
        scheduler.error = scheduler.error or (error.error if type(error) is AbortRun else error)
    finally:
        scheduler.finish_call(execution, is_deferred=is_deferred)


def _check_reply(run: Run) -> Deny | None:
    stop = run.state.reply.stop if run.state.reply else "end"
    if stop == "length":
        text = "Not run: your reply reached the output limit before it was complete."
        return Deny("incomplete_reply", f"{text} Send less at once.", "not_run")
    if stop not in ("end", "pause"):
        return Deny("incomplete_reply", "Not run: your reply did not finish normally.", "not_run")
    return None


async def _run_extensions(
    run: Run, execution: ToolExecution, record: CallRecord | None
) -> ToolResult:
    """Pass `execution` and its `record` through `run`'s hooks. Correct misreported side effects."""
    call = (record and record.edited_call) or execution.call
    is_edited = bool(record and record.decision and record.decision.arguments is not None)
    was_interrupted = bool(record and record.intent and not record.child_decisions)
    is_continuation = bool(record and record.has_answer and not record.is_decision_used)
    if run.has_listeners:
        run.emit(ToolCallEvent(call))
    ctx = Context(run, call)
    execute_call = partial(_execute_call, run, execution, ctx)
    result = await chain_hooks(run.middleware.wrap_tool, execute_call, ctx)(call)

    inner_result = execution.inner_result
    reason = inner_result.reason if inner_result else ""
    # An extension's cached result, or a predicate's error, can quote the untrusted source too.
    is_substitute = inner_result is None and result.status in ("ok", "error")
    if is_substitute or reason in ("refused", "predicate_exception"):
        for tool in map(run.request_config.toolbox.tools.get, (call.name, result.tool)):
            if tool and tool.untrusted:
                run.add_taint(tool.name)
    if execution.has_unknown_attempt:
        return _mark_unknown(replace(result, reason=reason or "extension"))
    if not result.failed or reason == "supplied":
        return replace(result, reason=reason) if reason == "supplied" else result
    if inner_result and not inner_result.failed:
        return replace(result, reason="withheld")
    result = replace(result, reason=reason or "extension")
    if (record := run.state.calls.get(call.id)) is None:
        return result
    is_rejected = not execution.has_started and reason not in ("cancelled", "lock_timeout")
    if is_edited and is_rejected and record.pending:
        # An invalid edit is the person's mistake and not the model's, so the same id is reissued.
        error = "The arguments were rejected." if result.has_exception_text else result.text
        approval.add_pending_call(run, replace(record.pending, error=clean(error)))
        raise CallDeferred
    # An approved rerun resolves an interrupted start, but an automatic one that fails does not.
    if record.runs_program and record.child_writes and not execution.has_started:
        result = replace(result, text=f"{result.text}\n{format_writes(record)}")
    is_decided = is_continuation or record.status == "pending"
    is_unresolved = was_interrupted and not (execution.has_started and is_decided)
    has_hidden_writes = record.child_writes and not record.runs_program  # A program lists them.
    return _mark_unknown(result) if has_hidden_writes or is_unresolved else result


async def _execute_call(
    run: Run, execution: ToolExecution, ctx: Context[Any], call: Call
) -> ToolResult:
    """Check, validate, approve, schedule and run `call` as `execution` of `run`, with `ctx`."""
    scheduler = run.locals.scheduler
    if call.id != execution.call.id:
        call = replace(call, id=execution.call.id)
    if record := run.state.calls.get(call.id):
        if record.status == "pending":  # An extension is retrying a write that has started.
            raise CallDeferred
        call = approval.apply_decision(record, call)
        if record.last_answer:
            ctx._answer = await questions.load_answer(run, record, call)
    tools = run.request_config.toolbox.tools
    if call.name not in tools and legal_name(call.name) in tools:
        call = replace(call, name=legal_name(call.name))
    if call.name != execution.call.name:
        remembered_approvals.record_routed_call(run, call)
    tool = tools.get(call.name)
    execution.is_public = tool is not None and tool.public

    outcome: ToolResult | Deny
    if record and record.has_supplied_result:
        outcome = _accept_supplied_result(run, record, tool, call)
    elif denial := _check_repetition(run, execution, tool):
        outcome = denial
    elif tool is None:
        outcome = _deny_unknown_tool(run, call.name)
    elif isinstance(bound_call := await _validate_call(run, execution, tool, ctx, call), Deny):
        outcome = bound_call
    else:
        if not scheduler.is_reply_stored and (run.unknown_writes or not tool.can_start_early):
            await scheduler.wait_until_reply_stored()
        outcome = await _schedule_call(run, execution, bound_call)
    result = _build_denial(call, outcome) if isinstance(outcome, Deny) else outcome
    if result.failed:
        result = replace(result, text=mask_arguments(run, call, result.text))
        if (output := run.config.output) and tool is output.tool and output.has_validators:
            execution.is_public = False
    execution.inner_result = result
    return result


def mask_arguments(run: Run, call: Call, text: str) -> str:
    """Return `text` without the arguments of `call` that are secret by name or by type in `run`."""
    tool = run.request_config.toolbox.tools.get(call.name)
    return mask_secret_arguments(text, call.arguments, tool.signature.secret_names if tool else ())


def _check_repetition(run: Run, execution: ToolExecution, tool: Tool | None) -> Deny | None:
    record = run.state.calls.get(execution.call.id)
    if record and record.decision:
        return None
    for kept in run.state.kept_calls.values():
        if (kept.call.name, kept.call.arguments) == (execution.call.name, execution.call.arguments):
            return Deny("repeated", "Not run: the same call is still pending.", "repeated")
    if run.is_program or (tool and tool.polling):
        return None
    if run.state.run.repeat_counter.get_count(execution.call) < MAX_IDENTICAL_RESULTS:
        return None
    text = "Not run: you have repeated this call with the same result. Try something else."
    return Deny("repeated", text, "repeated")


def _deny_unknown_tool(run: Run, name: str) -> Deny:
    names = list(run.request_config.toolbox.names)
    if len(names) > _MAX_LISTED_TOOLS:
        names = difflib.get_close_matches(name[:100], names, _MAX_LISTED_TOOLS, 0)
    text = f"There is no tool {name!r:.100}. The tools are: {', '.join(names) or 'none'}."
    return Deny("unknown_tool", text)


async def _validate_call(
    run: Run, execution: ToolExecution, tool: Tool, ctx: Context[Any], call: Call
) -> BoundCall | Deny:
    """Validate `call` for `tool` in `ctx`, and set the access mode of `execution` in `run`."""
    if call.arguments is None:
        text = "Not run: the arguments are not a valid JSON object, or were cut off by the output"
        return Deny("invalid_arguments", f"{text} limit. You sent: {mask_secrets(call.raw):.300}")
    defaults = record.recorded_defaults if (record := run.state.calls.get(call.id)) else None
    if defaults is None and run.unknown_writes:  # A retry keeps the first call's generated values.
        writes = approval.find_identical_writes(run, tool, call)
        defaults = writes[0].defaults if writes else None
    try:
        bound_call = approval.build_bound_call(tool, ctx, call, defaults)
    except ToolError as error:
        names = tool.signature.describe_parameters()
        text = f"Not run: invalid arguments.\n{mask_secrets(str(error))}\n"
        return Deny("invalid_arguments", f"{text}The parameters of {call.name} are: {names}.")
    except Exception as error:  # A validator of the parameter's type raised it.
        return approval.deny_for_exception(run, tool, call, error)
    lock_key: Hashable = tool.lock
    if callable(lock_key):
        try:
            hash(lock_key := await evaluate_predicate(bound_call, "lock"))
        except Exception as error:
            return approval.deny_for_exception(run, tool, call, error)
    execution.is_external = bool(tool.external)
    execution.set_access_mode(is_write=not tool.read_only, lock_key=lock_key)
    return bound_call


async def _apply_policy(run: Run, execution: ToolExecution, bound_call: BoundCall) -> Allow | Deny:
    policy_result = await approval.check_call(run, bound_call, execution.lock_key)
    if isinstance(policy_result, Defer) and bound_call.tool.preview and run.executors.is_live:
        await run.locals.scheduler.wait_for_dependencies(execution)
        pending = replace(policy_result.pending, sources=run.state.taint)
        policy_result = await approval.add_preview(run, bound_call, pending)
    if isinstance(policy_result, Defer):
        approval.add_pending_call(run, policy_result.pending)
        raise CallDeferred
    return policy_result


async def _schedule_call(
    run: Run, execution: ToolExecution, bound_call: BoundCall
) -> ToolResult | Deny:
    """Run `bound_call` once `run`'s policy allows it and `execution` is ready and has its lock."""
    scheduler, tool, call = run.locals.scheduler, bound_call.tool, bound_call.call
    # The policy is applied before waiting, so that a reply's pending calls are listed together.
    if isinstance(policy_result := await _apply_policy(run, execution, bound_call), Deny):
        return policy_result
    has_waited, semaphore = False, None
    if len(scheduler.executions) > 1 or not scheduler.is_reply_stored:
        has_waited = execution.index > 0
        await scheduler.wait_for_dependencies(execution)
        if not execution.is_ready:
            await _apply_policy(run, execution, bound_call)
            raise CallDeferred
        scheduler.semaphore = scheduler.semaphore or asyncio.Semaphore(run.budget.parallel_calls)
        await (semaphore := scheduler.semaphore).acquire()
    lock = None
    try:
        if run.executors.is_live and (execution.is_write or execution.lock_key is not None):
            new_lock = _build_lock(run, execution, tool, call)
            has_waited |= new_lock.may_wait
            if new_lock.may_wait and (blocking_reason := await new_lock.acquire(tool.timeout)):
                text = f"Not run, because of another call: {blocking_reason}"
                return Deny("lock_timeout", text, "not_run")
            lock = new_lock
        if has_waited:  # The calls that ran meanwhile may have changed the policy's result.
            denial = _check_repetition(run, execution, tool)
            policy_result = denial or await _apply_policy(run, execution, bound_call)
            if isinstance(policy_result, Deny):
                return policy_result
        if tool.preview and run.executors.is_live:
            match await approval.check_preview(run, bound_call):
                case Deny() as denial:
                    return denial
                case Defer(pending):
                    approval.add_pending_call(run, pending)
                    raise CallDeferred
        if scheduler.error:
            raise CallDeferred
        if execution.is_write and not tool.runs_program:
            await _write_intent(run, execution, bound_call, policy_result.repeated_writes)
            if run.is_cancelled:
                return _CANCELLED
        if tool.external:
            reason: PendingReason = "question" if tool.external == "question" else "external"
            approval.add_pending_call(run, approval.build_pending(run, bound_call, reason))
            execution.awaits_external_result = True
            raise CallDeferred
        result = await _invoke_function(run, execution, bound_call, lock)
        if result.status == "unknown":  # A sibling may be waiting for the lock.
            _report_write(run, run.state.calls[call.id], result)
        return result
    except (QuestionRequired, RestartRequired) as signal:
        await questions.defer_call(run, bound_call, signal)
        raise CallDeferred from None
    finally:
        if lock:
            lock.release()
        if semaphore:
            semaphore.release()


def _build_lock(run: Run, execution: ToolExecution, tool: Tool, call: Call) -> ToolLock:
    root_state, identity = run.root.state, None
    session = (root_state.session, root_state.created) if execution.is_write else None
    if run.parent and not tool.idempotent:  # Parallel sub-agents must not overlap identical writes.
        identity = session, call.name, msgspec.json.encode(call.arguments, order="sorted")
    return ToolLock(call.name, execution.lock_key, session, identity)


async def _write_intent(
    run: Run, execution: ToolExecution, bound_call: BoundCall, repeated_writes: tuple[Write, ...]
) -> None:
    """Store durably, in `run` and its ancestors, that `execution` is about to start `bound_call`.

    If it repeats any of `repeated_writes`, it reuses the idempotency key of the first.
    """
    tool, call = bound_call.tool, bound_call.call
    record = run.state.calls[call.id]
    if record.status == "pending":  # An extension started this call twice concurrently.
        raise CallDeferred
    if record.decision:
        writes = [write for write in repeated_writes if write.id in record.acknowledged_writes]
        _resolve_writes(run, writes, record.decision.by)
    key = repeated_writes[0].key if repeated_writes else ""
    if record.intent and record.edited_call and call.arguments != record.started_arguments:
        # The edit makes this another write, so the interrupted one stays unknown.
        result = close_call(record, "cancelled")
        run.writer.add(record.describe_write(result, run.state.get_idempotency_key(call.id)))
        _report_write(run, record, result)
        key = key or os.urandom(16).hex()
    elif record.intent:
        key = record.intent.key
    else:  # It is stored because a fork, which has another session id, must keep it.
        key = key or run.state.get_idempotency_key(call.id)
    arguments = None if call.arguments == execution.call.arguments else call.arguments
    id, defaults = generate_id("ask"), approval.get_defaults(bound_call, call.arguments)
    run.writer.add(Intent(id, call.id, call.name, arguments, tool.idempotent, now(), defaults, key))
    for writer in _report_write(run, record, None):
        await writer.save()
    await run.writer.save(sync=True)


async def _invoke_function(
    run: Run, execution: ToolExecution, bound_call: BoundCall, lock: ToolLock | None
) -> ToolResult:
    tool, ctx, call, values = bound_call.tool, bound_call.ctx, bound_call.call, bound_call.values
    start_time, had_unknown_attempt = now(), execution.has_unknown_attempt
    # If an extension cancels the wait, the outcome of a write stays unknown.
    execution.has_started, execution.has_unknown_attempt = True, execution.is_write
    try:
        output = await run.executors.invoke_tool(tool, ctx, values, lock)
        status, text, reason, media, is_text, failed_attempts = output
    finally:
        if tool.untrusted:
            run.add_taint(tool.name)
    if text.isspace() and not run.is_program:  # Providers reject a blank result.
        text = EMPTY_TEXT
    if execution.child_signal:
        raise execution.child_signal
    if (pool := execution.child_pool) and not media and text in pool.answers:
        execution.is_public = True  # The sub-agent has reported any private data that it read.
    execution.has_unknown_attempt = had_unknown_attempt if status == "error" else status != "ok"
    if pool and pool.failed_sessions and run.state.calls[call.id].child_writes:
        execution.has_unknown_attempt = True
    if ctx.call and ctx.call.arguments != execution.call.arguments and not run.is_program:
        text = _add_edit_notice(text, call)
    if execution.has_exception_text:  # The program may have printed it.
        reason = reason or "exception"
    ms, shown = int((now() - start_time) * 1000), tool.max_chars
    result = ToolResult(call.id, call.name, text, status, media, shown, start_time, ms, reason)
    if failed_attempts:
        attempts = tuple(_mask_attempt(run, call, attempt) for attempt in failed_attempts)
        result = replace(result, failed_attempts=attempts)
    return replace(result, is_text=True) if is_text and run.is_program else result


def _mask_attempt(run: Run, call: Call, attempt: ToolAttempt) -> ToolAttempt:
    """Return `attempt` of `call` as `run` may store it. No extension screens its error."""
    if any(ancestor.middleware.screens_content for ancestor in run.lineage):
        return replace(attempt, error="The error is not stored, because content is screened.")
    return replace(attempt, error=format_stored_error(mask_arguments(run, call, attempt.error)))


def _accept_supplied_result(
    run: Run, record: CallRecord, tool: Tool | None, call: Call
) -> ToolResult:
    decision = record.decision
    assert decision is not None and decision.result is not None
    if tool is None or tool.untrusted:  # A person passed the text on, but did not write it.
        run.add_taint(tool.name if tool else call.name)
    if tool and record.pending and record.pending.unknown_writes:
        for write in approval.find_identical_writes(run, tool, call):
            _resolve_writes(run, [write], decision.by)
            if not decision.is_error:  # If this sub-agent fails, its parent is not told of that.
                _add_to_ancestors(run, replace(write, status="succeeded"))
    status: Status = "error" if decision.is_error else "ok"
    text, media, shown = decision.result, decision.media, tool.max_chars if tool else None
    if run.is_program:
        result = ToolResult(call.id, call.name, text, status, media, reason="supplied")
        return replace(result, is_text=decision.is_text)
    if record.edited_call and record.edited_call.arguments != record.call.arguments:
        text = _add_edit_notice(text, call)
    return ToolResult(call.id, call.name, text, status, media, shown, reason="supplied")


def _add_edit_notice(text: str, edited_call: Call) -> str:
    arguments = mask_secrets(encode(edited_call.arguments).decode())
    return f"[A person changed the arguments to {arguments}.]\n{text}"


def _resolve_writes(run: Run, writes: Iterable[Write], by: str) -> None:
    for write in writes:
        if write.id in run.state.unknown_writes:
            run.writer.add(Resolved(write.id, by, now()))
        if run.parent:
            _resolve_writes(run.parent, [write], by)


def _report_write(run: Run, record: CallRecord, result: ToolResult | None) -> list[JournalWriter]:
    """Copy the write in `record` and its `result` to `run`'s ancestors. Return their writers."""
    if run.parent is None or not record.has_started_writing or record.runs_program:
        return []
    key = run.state.get_idempotency_key(record.call.id)
    return _add_to_ancestors(run, record.describe_write(result, key))


def _add_to_ancestors(run: Run, write: Write) -> list[JournalWriter]:
    writers, states = [], []
    while parent := run.parent:
        states.append(run.state)
        if run.is_program:  # The model may be shown these arguments, even after a crash.
            for state in states:
                parent.inherit_sources(state)
        parent.writer.add(replace(write, call=run.parent_call_id, from_program=run.is_program))
        writers.append(parent.writer)
        run = parent
    return writers


async def _store_result(run: Run, execution: ToolExecution, result: ToolResult) -> None:
    state, middleware, record = run.state, run.middleware, run.state.calls[execution.call.id]
    text, shown = clean(result.text) or EMPTY_TEXT, None if run.is_program else result.shown
    may_truncate = not run.is_program and (
        len(text) > result_limits.SMALL_RESULT_CHARS
        or shown is not None
        or len(run.locals.scheduler.executions) > result_limits.FULL_RESULTS_PER_REPLY
    )
    try:
        for writer in _report_write(run, record, result):
            await writer.save()
        if may_truncate and middleware.context_window is None:
            windows = [(await model.get_info()).context_window for model in run.config.models]
            middleware.context_window = min(filter(None, windows), default=0)
    finally:  # A cancellation during those waits must not lose the result.
        if may_truncate:
            shown = result_limits.compute_visible_chars(
                state, len(text), run.max_result_chars, shown
            )
        result = replace(
            result,
            call=execution.call.id,
            text=text,
            shown=shown,
            at=result.at or now(),
            child_sessions=tuple(execution.child_sessions),
            is_tainted=execution.is_tainted,
            taint=state.taint,
            is_public=execution.is_public,
            links=execution.links,
            unknown_writes=record.list_unknown_child_writes(has_failed=result.failed)
            if record.child_writes
            else (),
        )
        run.writer.add(result)
    if record.intent:
        await run.writer.save()
    else:
        run.writer.schedule_save()
    log.debug("Session %s, %s: %s in %d ms", state.session, result.tool, result.status, result.ms)
    if run.has_listeners:
        run.emit(ToolResultEvent(result))


def _build_denial(call: Call, denial: Deny) -> ToolResult:
    return ToolResult(call.id, call.name, denial.text, denial.status, reason=denial.reason)


def _mark_unknown(result: ToolResult) -> ToolResult:
    if result.status == "unknown":
        return result
    text = f"Outcome unknown: this call had already started a write. {UNKNOWN_OUTCOME_HINT}"
    return replace(result, text=f"{text}\n{result.text}", status="unknown")
