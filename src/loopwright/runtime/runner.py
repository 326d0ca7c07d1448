"""The lifecycle of a run: lease the session, start, resume or delegate, and record the end."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from loopwright.budget import Budget
from loopwright.budget.meter import Account, Meter
from loopwright.config import AgentConfig
from loopwright.context import Context
from loopwright.errors import ConfigError, Suspended
from loopwright.events import ResultEvent, RetryEvent, StepEvent
from loopwright.journal import State
from loopwright.journal.calls import CallRecord
from loopwright.journal.entries import Decision, Ended, Note, now
from loopwright.journal.kept_calls import close_calls_for_prompt, keep_calls, restore_calls
from loopwright.journal.recovery import close_call, close_reservations
from loopwright.journal.run_request import RunAction, RunRequest, check_run_request
from loopwright.loop import loop
from loopwright.messages import Prompt, clean
from loopwright.models.request_guard import ModelRequestForbidden
from loopwright.result import Halted, Result, build_timeout_error
from loopwright.runtime.decision_guards import guard_decisions
from loopwright.runtime.event_stream import EventQueue, wait_for_abandoned_stream
from loopwright.runtime.final_output import has_halted_on_reply
from loopwright.runtime.imported_history import build_import_entry, restore_safeguards
from loopwright.runtime.middleware import chain_hooks, get_middleware
from loopwright.runtime.model_call import receive_messages
from loopwright.runtime.outcome import build_result, describe_error, read_output
from loopwright.runtime.run import Executors, Run, RunLocals
from loopwright.runtime.tool_calls import process_calls
from loopwright.store.writer import JournalWriter
from loopwright.threads import in_thread

log = logging.getLogger("loopwright")

_OPEN_GRACE_SECONDS = 2
"""Added to `Budget.seconds` for opening the session, so that a short limit still stores the run."""

_TRIAL_NOTE = "eval_trial"
"""Marks a session that only an evaluation may run, because other executors execute its writes."""

_SPEND_LIMITS = ("usd", "user_usd_per_day", "pool", "tokens")
"""The limits of a delegate that a budget passed to the run cannot raise."""

trial_run_function: ContextVar[Callable[..., Coroutine[Any, Any, Result[Any]]] | None]
trial_run_function = ContextVar("trial_run_function", default=None)
"""Replaces `run_agent` for each agent that a tool, hook or approver starts in an evaluation."""


async def run_agent(
    config: AgentConfig[Any],
    request: RunRequest,
    session: str | None,
    executors: Executors,
    *,
    user: str | UnsetType | None = UNSET,
    deps: Any = None,
    events: EventQueue | None = None,
) -> Result[Any]:
    """Lease `session` for `user`, serve `request` with the agent `config`, and release it.

    `executors` performs the calls, tools receive `deps`, and `events` receives the events.
    """
    await wait_for_abandoned_stream(session, events)
    store, run, result = config.store, None, None
    open_writer = store.open_writer(session, user=user, create=request.prompt is not None)
    if (seconds := request.limits.get("seconds", config.budget.seconds)) is None:
        writer = await open_writer
    else:
        try:
            writer = await asyncio.wait_for(open_writer, seconds + _OPEN_GRACE_SECONDS)
        except TimeoutError:
            error = build_timeout_error(seconds)
            error.result = build_result(State(session or ""), {})
            raise error from None
    try:
        if writer.state.is_earlier_id(request.key):
            await in_thread(writer.state.merge_earlier_entries)
        run = build_run(config, writer, request, deps, events, executors)
        return (result := await run_session(run, request))
    except Halted as halt:
        result = halt.result
        raise
    finally:
        try:
            await writer.close(timeout=run.remaining_seconds if run else None)
        finally:
            await store.schedule_eviction(writer, result)


def build_run(
    config: AgentConfig[Any],
    writer: JournalWriter,
    request: RunRequest,
    deps: Any,
    events: EventQueue | None,
    executors: Executors,
    parent: Run | None = None,
    parent_call_id: str = "",
) -> Run:
    """Return the `Run` in which the agent `config` serves `request` on the session of `writer`.

    `deps`, `events`, `executors`, `parent` and `parent_call_id` become its fields.
    """
    state, middleware, run_locals = writer.state, get_middleware(config), RunLocals()
    previous_run, run_locals.history = state.prompted_run, request.history
    if request.prompt and not (previous_run and request.key == previous_run.started.key != ""):
        previous_run = None
    limits = {**previous_run.limits, **request.limits} if previous_run else request.limits
    budget, deadline = middleware.budget.override(limits), None
    if budget.seconds is not None:
        used_seconds = previous_run.tally.seconds if previous_run else 0
        deadline = run_locals.start_time + budget.seconds - used_seconds
    # Loading prices takes 0.1 s, which a run can skip if nothing records or observes its cost.
    track_cost = writer.database.durable or writer.user is not None or middleware.observes_cost
    if parent:  # A resumed parent could not price a model that only its sub-agent has.
        parent_model_names = {model.name for model in parent.config.models}
        has_own_model = any(model.name not in parent_model_names for model in config.models)
        track_cost |= parent.meter.tracks_cost or has_own_model
    scopes = ((Account(writer), budget), *(parent.scopes if parent else ()))
    return Run(
        middleware,
        middleware.base_request_config,
        parent.store if parent else config.store,
        writer,
        state,
        budget,
        scopes,
        Meter(scopes, track_cost=track_cost),
        deadline,
        deps,
        events,
        executors,
        run_locals,
        parent,
        parent_call_id,
    )


async def run_session(run: Run, request: RunRequest) -> Result[Any]:
    """Start or resume `run` as `request` needs, and record how it ends."""
    state, writer = run.state, run.writer
    try:
        if writer.was_cancelled_on_open and not request.prompt:
            raise Halted("cancelled", "The run was cancelled.")
        action = check_run_request(state, request)
    except Halted as halt:
        halt.result = run.build_result()
        raise
    if action == "return":
        run.account.models |= {model.name: model for model in run.config.models}
        return run.build_result(read_output(state, run.config.output))
    is_trial_session = _TRIAL_NOTE in state.notes
    if is_trial_session and run.executors.is_live and not run.executors.is_trial:
        raise ConfigError(
            f"Session {state.session!r} is from an evaluation, and continuing it would execute "
            "write tools. Rerun the evaluation to resume it, or send its prompt in a new session."
        )
    if run.executors.is_trial and state.prompted_run and not is_trial_session:
        raise ConfigError(
            f"An evaluation cannot continue session {state.session!r}, because it would store "
            "stubbed results in a real conversation. Use a new session, or stub the calling tool."
        )
    if action == "resume" and run.deps is None:
        _check_deps_not_needed(run)
    await run.meter.check_models(run.config.models)
    try:
        decisions = request.decisions and await _guard_until_deadline(run, request.decisions)
    except Suspended:
        raise
    except Exception as error:
        _record_guard_failure(run, request, action, error)
        raise

    must_repeat_reply = action == "resume" and has_halted_on_reply(state)
    writer.extend(close_reservations(state))
    writer.extend(decisions)
    writer.add(request.build_started(run.config.name, action, has_deps=run.deps is not None))
    if run.executors.is_trial and not is_trial_session:
        writer.add(Note(_TRIAL_NOTE, at=now()))
    if must_repeat_reply:
        writer.extend([close_call(record, "incomplete_reply") for record in state.calls.values()])
        run.request_retry("Your last reply did not finish. Resend the complete reply.", "resume")

    try:
        result = await _run_until_deadline(run, request if action == "start" else RunRequest())
    except Suspended:
        raise
    except Exception as error:
        if isinstance(error, Halted):
            _close_undecided_calls(run)
            error.result = run.build_result()
        _record_end(run, describe_error(error))
        raise
    except ModelRequestForbidden as error:
        _record_end(run, Ended("failed", type(error).__name__, str(error)))
        raise
    except BaseException:
        if not run.is_suspending:
            _record_end(run, Ended("halted", "cancelled"))
        raise
    if run.middleware.wrap_run:  # A hook may have added usage since the loop returned.
        result = run.build_result(result.output) if result.done else run.build_result()
    _record_end(run, Ended("done" if result.done else "paused"))
    run.notify_watchers(ResultEvent(result))
    return result


async def _guard_until_deadline(run: Run, decisions: Sequence[Decision]) -> list[Decision]:
    """Return `decisions` after the guards of `run`. After a halt, their calls are still pending."""
    try:
        async with asyncio.timeout_at(run.deadline) as timeout:
            return await guard_decisions(run, decisions)
    except TimeoutError:
        if not timeout.expired():
            raise
        halt = build_timeout_error(run.budget.seconds)
    except Halted as error:
        halt = error
    halt.result = run.build_result()
    raise halt


def _record_guard_failure(
    run: Run, request: RunRequest, action: RunAction, error: Exception
) -> None:
    """Record that `error` ended `request` before its decisions were stored, for subscribers.

    Neither its limits nor its time count, so that the decisions can be sent again.
    """
    request, has_deps = request._replace(limits={}), run.deps is not None
    run.writer.add(request.build_started(run.config.name, action, has_deps=has_deps))
    run.locals.start_time = run.locals.event_loop.time()
    _record_end(run, describe_error(error))


async def delegate_session(
    run: Run, config: AgentConfig[Any], prompt: Prompt | None
) -> Result[Any]:
    """Continue `run` with the agent `config` and `prompt`, under the limits of both."""
    # A limit that equals the delegating agent's is already in force, as overridden for this run.
    limits = {
        name: getattr(config.budget, name)
        for name, value in config.budget.declared_limits.items()
        if value is not None
        and getattr(config.budget, name) != getattr(run.middleware.budget, name)
        and (name in _SPEND_LIMITS or name not in run.state.run.limits)
    }
    lower_limits = {
        name: min(limits[name], getattr(run.budget, name) or limits[name])
        for name in limits.keys() & {"steps", "seconds", "parallel_calls"}
    }
    budget, deadline = run.budget.override(lower_limits), run.deadline
    if "seconds" in lower_limits:
        own_deadline = run.locals.start_time + lower_limits["seconds"] - run.state.tally.seconds
        deadline = min(own_deadline, deadline or own_deadline)
    scopes = (run.scopes[0], (run.account, Budget(**limits)), *run.scopes[1:])
    middleware = get_middleware(config, run.middleware.explicit_extensions)
    meter = Meter(scopes, track_cost=run.meter.tracks_cost or middleware.observes_cost)
    delegate = replace(
        run, middleware=middleware, budget=budget, scopes=scopes, meter=meter, deadline=deadline
    )
    await meter.check_models(config.models)
    try:
        async with asyncio.timeout_at(None if deadline == run.deadline else deadline) as timeout:
            return await _run_middleware(delegate, prompt)
    except TimeoutError:
        if not timeout.expired():
            raise
        await run.locals.scheduler.cancel_calls()
        raise build_timeout_error(budget.seconds) from None


def _run_middleware(run: Run, prompt: Prompt | None) -> Awaitable[Result[Any]]:
    """Pass `prompt` through the `wrap_run` hooks of `run` to the loop."""
    configured_run: Run | None = None  # Hooks may proceed repeatedly, but it is built only once.

    async def proceed(prompt: Prompt | None) -> Result[Any]:
        nonlocal configured_run
        if prompt:
            if supplied_records := _list_supplied_calls(run.state):
                configured_run = configured_run or await _configure_run(run)
                await process_calls(configured_run, supplied_records)
            await _add_prompt(run, prompt)
        configured_run = configured_run or await _configure_run(run)
        if configured_run.request_config.setup != run.state.setup:
            if run.state.recent.imported_messages and run.state.setup is None:
                restore_safeguards(configured_run)  # It needs the tools, which are now known.
            run.writer.add(configured_run.request_config.setup)
        if run.state.kept_calls:
            return await _loop_with_kept_calls(configured_run, is_resume=prompt is None)
        return await loop(configured_run)

    return chain_hooks(run.middleware.wrap_run, proceed, Context(run))(prompt)


async def _loop_with_kept_calls(run: Run, *, is_resume: bool) -> Result[Any]:
    """Run the loop of `run`, and reopen its kept calls as `restore_calls` does for `is_resume`."""
    if run.state.calls:  # They advance first, and are kept in turn if they are still pending.
        result = await loop(run)
        if not _restore_kept_calls(run, is_resume):
            return result
    else:
        _restore_kept_calls(run, is_resume)
    return await loop(run)


def _restore_kept_calls(run: Run, is_resume: bool) -> bool:
    tools = run.request_config.toolbox.tools
    run.writer.extend(entries := restore_calls(run.state, tools, is_resume=is_resume))
    if entries and run.state.reply:
        run.emit(StepEvent(run.state.tally.steps, run.state.reply))
    return bool(entries)


async def _configure_run(run: Run) -> Run:
    request_config = await run.middleware.build_request_config(Context(run))
    is_unchanged = request_config is run.request_config
    return run if is_unchanged else replace(run, request_config=request_config)


def _list_supplied_calls(state: State) -> list[CallRecord]:
    """Return the calls of an earlier run in `state` whose results a person has supplied."""
    records = () if state.run.has_prompt else state.calls.values()
    return [record for record in records if record.has_supplied_result]


async def _add_prompt(run: Run, prompt: Prompt) -> None:
    state = run.state
    if not state.run.has_prompt:  # Only an admitted prompt closes the open calls.
        keep_pending = state.run.started.keep_pending
        run.writer.extend(keep_calls(state) if keep_pending else close_calls_for_prompt(state))
        if run.locals.history:
            run.writer.add(await build_import_entry(run, run.locals.history))
    elif state.calls:
        raise ConfigError(
            "An extension passed a new prompt to proceed() in a paused run. Check result.done."
        )
    elif state.reply:
        run.emit(RetryEvent(prompt.text))
    try:
        if run.locals.earlier_message_ids and not state.run.has_prompt:
            await receive_messages(run, run.locals.earlier_message_ids)
    finally:
        run.writer.add(replace(prompt, text=clean(prompt.text), at=prompt.at or now()))


async def _run_until_deadline(run: Run, request: RunRequest) -> Result[Any]:
    """Serve `request` until `run.deadline`. A cancellation request expires it immediately."""
    prompt, writer, event_loop = request.prompt, run.writer, run.locals.event_loop
    timeout = asyncio.timeout_at(run.deadline)
    try:
        if prompt or run.deadline is None or run.deadline > event_loop.time():
            async with timeout:
                writer.on_cancel = partial(
                    event_loop.call_soon_threadsafe, _expire_timeout, writer, timeout
                )
                if writer.is_cancelled:
                    _expire_timeout(writer, timeout)
                if prompt and writer.has_messages:
                    await _record_earlier_messages(run, request.last_message_id)
                return await _run_middleware(run, prompt)
    except TimeoutError:
        if not timeout.expired():
            raise
    finally:
        writer.on_cancel = None
        await run.locals.scheduler.cancel_calls()
    if writer.is_cancelled:
        raise Halted("cancelled", "The run was cancelled.")
    raise build_timeout_error(run.budget.seconds)


def _expire_timeout(writer: JournalWriter, timeout: asyncio.Timeout) -> None:
    if writer.on_cancel and not timeout.expired():  # It is None once the run has left `timeout`.
        timeout.reschedule(0)


async def _record_earlier_messages(run: Run, last_id: int | None) -> None:
    """Record that inbox messages up to `last_id` precede `run`'s prompt, before more arrive."""
    ids = [message.id for message in await run.writer.read_inbox()]
    run.locals.earlier_message_ids = frozenset(id for id in ids if last_id is None or id <= last_id)
    run.writer.has_messages = len(ids) > len(run.locals.earlier_message_ids)


def _check_deps_not_needed(run: Run) -> None:
    """Raise `ConfigError` if `run` had `deps`, and an open call may read them."""
    if (run.state.prompted_run or run.state.run).started.deps:
        # A tool that an extension or a specialist adds is not known yet, so it may read `deps`.
        independent_names = {tool.name for tool in run.config.tools if not tool.uses_context}
        if any(record.call.name not in independent_names for record in run.state.open_calls):
            message = "The run was started with deps=, so resume() also requires deps=."
            raise ConfigError(message, parameter="deps")


def _close_undecided_calls(run: Run) -> None:
    """After a cancellation, close the calls whose approval would otherwise restart `run`."""
    for record in run.state.open_calls if run.writer.is_cancelled else ():
        reasons = {pending.reason for pending in record.list_pending()}
        has_unused_decision = record.decision and not record.is_decision_used
        if (
            reasons - {"interrupted"}
            or has_unused_decision
            or record.call.id in run.state.kept_calls
        ):
            run.writer.add(close_call(record, "cancelled"))


def _record_end(run: Run, ended: Ended) -> None:
    state, status = run.state, ended.status
    if ended.message or status == "failed":
        log.warning("Session %s %s (%s): %r", state.session, status, ended.reason, ended.message)
    session_status = ""
    if (previous_run := state.prompted_run) and not state.run.has_prompt:
        session_status = previous_run.ended.status if previous_run.ended else "running"
    seconds = round(run.locals.event_loop.time() - run.locals.start_time, 3)
    if run.middleware.screens_content:  # No guardrail or redaction has seen this text.
        ended = replace(ended, exception_text="")
    run.writer.add(replace(ended, seconds=seconds, at=now(), session_status=session_status))
