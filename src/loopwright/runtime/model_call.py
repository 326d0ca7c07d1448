"""One step: the inbox, the extensions, fallback, retries, the budget, and the stored reply."""

import logging
import re
from collections.abc import Awaitable, Container, Sequence
from functools import partial

from msgspec.structs import replace

from loopwright.budget.meter import BudgetExceeded
from loopwright.context import Context
from loopwright.errors import ConfigError, StoreError, Suspended
from loopwright.events import RetryEvent, StepEvent
from loopwright.extension import AskAgain, ProceedModel
from loopwright.journal.entries import Compacted, Received, now
from loopwright.journal.excerpt import remove_refused_content
from loopwright.messages import Message, Prompt, Reply
from loopwright.models import Model, Request, call_models
from loopwright.models.errors import CallAsTextError, ModelError
from loopwright.models.model import TransportState
from loopwright.result import Halted, build_timeout_error
from loopwright.runtime.final_output import MAX_OUTPUT_RETRIES
from loopwright.runtime.middleware import admit_prompt, chain_hooks
from loopwright.runtime.partial_output import open_partial_stream
from loopwright.runtime.run import Run
from loopwright.runtime.tool_calls import (
    assign_call_ids,
    decode_calls,
    mask_arguments,
    start_early_call,
)
from loopwright.secret_patterns import mask_secrets

_MEDIA_ERROR_STATUSES = (400, 413, 415, 422)
# OpenRouter reports a text-only model with status 404, and llama.cpp with status 500.
_MEDIA_ERROR_PATTERN = r"(?i)(image|file|pdf|audio|video) input|multi-?modal"

log = logging.getLogger("loopwright")


async def call_model(run: Run) -> None:
    """Send the conversation of `run` to the model, and store its reply."""
    await _prepare_step(run)
    state, middleware, scheduler = run.state, run.middleware, run.locals.scheduler
    setup, toolbox, native_schema = run.request_config
    request = Request(
        tuple(state.view),
        setup.instructions,
        toolbox.specs,
        native_schema,
        prefix_change_index=state.prefix_change_index,
        session=state.session,
        # Text deltas are frequent, so they skip `run.emit` if no extension watches them.
        emit=run.emit if middleware.watch else run.events.put if run.events else None,
        transport=TransportState(partial(start_early_call, run), run.locals.request_cache),
    )
    partial_stream = None
    if request.emit and (output_type := middleware.config.output):
        partial_stream = open_partial_stream(run, output_type)
        request = partial_stream.attach_request(run, request)
    send_to_models = partial(run.executors.send_request, run, middleware.config.models, None)
    proceed = chain_hooks(middleware.wrap_model, send_to_models, Context(run))

    def send_through_hooks(request: Request) -> Awaitable[Reply]:
        run.locals.journaled_request = request
        return proceed(request)

    try:
        try:
            reply = await send_through_hooks(request)
        except ModelError as error:
            reply = await _retry_without_media(run, send_through_hooks, request, error)
        except BudgetExceeded, ConfigError:
            if not (change := _plan_unread_media_removal(request.messages)):
                raise
            reply = await send_through_hooks(_apply_change(request, change))
            run.writer.add(replace(change, at=now()))
    except AskAgain:
        return await scheduler.cancel_calls()
    except ModelError as error:
        await scheduler.cancel_calls()
        if error.kind == "refusal":
            message = f"The provider stopped the request: {mask_secrets(str(error)):.500}"
            raise Halted("refusal", message) from error
        if error.kind != "bad_call" or state.retry_counts.get("call", 0) >= MAX_OUTPUT_RETRIES:
            if isinstance(error, CallAsTextError):
                message = f"The model wrote a tool call as text after {MAX_OUTPUT_RETRIES} retries."
                raise Halted("invalid_output", message) from error
            raise
        return run.request_retry(f"Your tool call was invalid: {error.message:.2000}", "call")

    reply = await assign_call_ids(run, reply)
    run.writer.add(reply := replace(reply, taint=state.taint) if state.taint else reply)
    for source in reply.untrusted:
        run.add_taint(source)
    if log.isEnabledFor(logging.INFO):
        _log_step(run, reply)
    if run.has_listeners:
        if partial_stream:
            partial_stream.finish_step(run, reply)
        run.emit(StepEvent(state.tally.steps, reply))
    return None


def send_request(
    run: Run, models: Sequence[Model], purpose: str | None, request: Request
) -> Awaitable[Reply]:
    """Send `request` to `models` with retries, in `run`'s budget. A step's `purpose` is None."""
    return call_models(models, request, partial(_send_attempt, run, purpose))


def _send_attempt(
    run: Run, purpose: str | None, model: Model, request: Request
) -> Awaitable[Reply]:
    if purpose is None and run.locals.scheduler.executions:
        return _cancel_calls_and_resend(run, model, request)
    if hooks := run.middleware.wrap_attempt:
        send_metered = partial(_send_metered, run, purpose, model)
        return chain_hooks(hooks, send_metered, Context(run), model)(request)
    return _send_metered(run, purpose, model, request)


async def _cancel_calls_and_resend(run: Run, model: Model, request: Request) -> Reply:
    await run.locals.scheduler.cancel_calls()  # A failed attempt started these reads.
    return await _send_attempt(run, None, model, request)


async def _send_metered(run: Run, purpose: str | None, model: Model, request: Request) -> Reply:
    try:
        reply, limit_error = await run.meter.send(model, request, purpose)
    except ModelError as error:
        if error.kind != "bad_thinking":
            raise
        change = _plan_thinking_removal(model, request.messages)
        log.warning("Session %s retries without thinking after %r", run.state.session, str(error))
        if request.emit:
            request.emit(RetryEvent(str(error)))
        reply, limit_error = await run.meter.send(model, _apply_change(request, change), purpose)
        if purpose is None:
            run.writer.add(replace(change, at=now()))
    if purpose is None:
        run.locals.output_limit_error = limit_error
        reply = decode_calls(run, reply)
        if (original := run.locals.journaled_request) and original is not request:
            reply = _mark_rewritten_fields(reply, original, request)
    return reply


def _mark_rewritten_fields(reply: Reply, original: Request, request: Request) -> Reply:
    """Record in `reply` the content of its `request` that differs from the journal's `original`."""
    names = tuple(
        name
        for name in ("instructions", "tools", "messages")
        if (value := getattr(request, name)) is not getattr(original, name)
        and value != getattr(original, name)
    )
    return replace(reply, rewritten=names) if names else reply


async def receive_messages(run: Run, only_ids: Container[int] | None = None) -> bool:
    """Save `run`, then add its inbox messages to the conversation. Return whether it had any.

    With `only_ids`, receive only those. A message that an `admit` hook rejects is discarded, and
    the hook's exception is raised after the other messages have been added.
    """
    writer, rejection = run.writer, None
    await writer.save()
    if not (writer.has_messages or only_ids):
        return False
    inbox = await writer.read_inbox()
    messages = [message for message in inbox if only_ids is None or message.id in only_ids]
    for message in messages:
        receipt, prompt = Received(message.id, message.sender), Prompt(message.text, at=now())
        try:
            writer.extend([receipt, await admit_prompt(run.middleware.admit, Context(run), prompt)])
        except BudgetExceeded, ModelError, StoreError:  # The message stays for the next attempt.
            raise
        except Exception as error:
            writer.add(receipt)
            rejection = rejection or error
    await writer.save()
    if rejection:
        raise rejection
    return bool(messages)


async def _prepare_step(run: Run) -> None:
    """Save and stream the entries of `run` before a billed request, and check for a stop."""
    if run.events and run.events.buffer:
        await run.events.wait_until_drained()
    state = run.state
    if state.reply and state.reply.stop == "pause" and not state.results:
        await run.writer.save()  # A paused reply must be sent back with nothing after it.
    else:
        for queued in state.queued[:]:
            run.writer.add(Prompt(queued.text, (), queued.source, now(), queued.unknown_writes))
        await receive_messages(run)
    check_for_stop(run)


def check_for_stop(run: Run) -> None:
    """Raise if `run` has been cancelled, has reached its deadline or must be suspended."""
    if run.is_cancelled:
        raise Halted("cancelled", "The run was cancelled.")
    if run.deadline is not None and run.deadline <= run.locals.event_loop.time():
        raise build_timeout_error(run.budget.seconds)
    if run.is_suspending:
        raise Suspended("The run was suspended.")


async def _retry_without_media(
    run: Run, send_through_hooks: ProceedModel, request: Request, error: ModelError
) -> Reply:
    """After `error`, retry `request` via `send_through_hooks`, omitting files from `run`.

    A file that the provider rejects would otherwise fail every later request of the session.
    """
    for change in _plan_media_removals(request.messages):
        # An earlier model in the fallback list that was only unavailable may accept the files.
        cause = error.__cause__
        is_outage = isinstance(cause, ModelError) and not _may_reject_media(cause)
        if is_outage or not _may_reject_media(error):
            break
        log.warning("Session %s retries with fewer files after %r", run.state.session, str(error))
        try:
            reply = await send_through_hooks(_apply_change(request, change))
        except ModelError as next_error:
            error = next_error
        else:
            run.writer.add(replace(change, at=now()))
            return reply
    raise error


def _may_reject_media(error: ModelError) -> bool:
    return error.kind == "other" and (
        error.status in _MEDIA_ERROR_STATUSES
        or bool(re.search(_MEDIA_ERROR_PATTERN, error.message))
    )


def _plan_media_removals(messages: Sequence[Message]) -> list[Compacted]:
    """Return the alternative sets of files to omit from `messages`, in retry order.

    Omitting old files satisfies a limit on their number or size, omitting new ones removes a
    corrupt file, and omitting all suits a text-only model. A new prompt from the user keeps its
    files, so that the user receives the error.
    """
    old_prompts: list[int] = []
    old_results: list[int] = []
    new_indexes: list[int] = []
    has_seen_reply = has_seen_user_prompt = False
    for index, message in reversed(list(enumerate(messages))):
        if isinstance(message, Reply):
            has_seen_reply = True
            continue
        is_user_prompt = isinstance(message, Prompt) and message.source == "user"
        if message.media and has_seen_reply:
            (old_prompts if is_user_prompt else old_results).insert(0, index)
        elif message.media and (has_seen_user_prompt or not is_user_prompt):
            new_indexes.append(index)
        has_seen_user_prompt |= is_user_prompt
    old_indexes = old_results + old_prompts  # The user's files are kept the longest.
    older_half = old_indexes[: (len(old_indexes) + 1) // 2]
    index_lists = (older_half, old_indexes, new_indexes, old_indexes + new_indexes)
    return [
        Compacted(refused=indexes, changes_prefix=not set(indexes).isdisjoint(old_indexes))
        for indexes in dict.fromkeys(tuple(sorted(items)) for items in index_lists if items)
    ]


def _plan_unread_media_removal(messages: Sequence[Message]) -> Compacted | None:
    """Omit the files in `messages` that halted an earlier run, and would halt every later one."""
    indexes, has_seen_user_prompt = [], False
    for index in reversed(range(len(messages))):
        if isinstance(message := messages[index], Reply):
            break
        if message.media and has_seen_user_prompt:
            indexes.append(index)
        has_seen_user_prompt |= isinstance(message, Prompt) and message.source == "user"
    return Compacted(refused=tuple(indexes)) if indexes else None


def _plan_thinking_removal(model: Model, messages: Sequence[Message]) -> Compacted:
    """Return an entry that omits the thinking blocks in `messages` from requests to `model`."""
    if model.binds_thinking:  # This keeps the results of provider-side tools.
        return Compacted(changes_prefix=True)
    origins = {message.origin for message in messages if isinstance(message, Reply)}
    return Compacted(refused_origins=tuple(sorted(filter(model.accepts_origin, origins))))


def _apply_change(request: Request, change: Compacted) -> Request:
    messages = tuple(remove_refused_content(request.messages, change))
    index = len(messages) if change.changes_prefix else request.prefix_change_index
    return request.replace(messages=messages, prefix_change_index=index)


def _log_step(run: Run, reply: Reply) -> None:
    calls = [
        f"{call.name}({mask_secrets(mask_arguments(run, call, repr(call.arguments))):.500})"
        for call in reply.calls
    ]
    step = f"Session {run.state.session}, step {run.state.tally.steps}"
    usage = f"{reply.usage.input_tokens} in, {reply.usage.output} out, {reply.ms} ms"
    log.info("%s (%s): %s", step, usage, ", ".join(calls) or reply.stop)
