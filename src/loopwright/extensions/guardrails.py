"""User-defined checks on input, output, tool arguments and tool results. They fail closed."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy, replace
from functools import partial
from itertools import groupby
from typing import Any

import msgspec

from loopwright.context import Context
from loopwright.errors import Error
from loopwright.events import Event, TextEvent, ThinkingEvent
from loopwright.extension import (
    Extension,
    Order,
    ProceedModel,
    ProceedTool,
    adapt_callback,
    bind_call,
)
from loopwright.journal.decisions import (
    block_decision,
    is_program_data,
    list_guard_stages,
    needs_admission,
    rewrite_decision,
)
from loopwright.journal.entries import Decision
from loopwright.messages import (
    Call,
    Media,
    Pending,
    Prompt,
    Reply,
    Text,
    Thinking,
    ToolResult,
    clean,
)
from loopwright.models import Request, TransportState
from loopwright.output import FINAL_ANSWER, split_reply
from loopwright.redaction import Redactor, redact_secrets, restore_json
from loopwright.result import Halted
from loopwright.threads import in_thread
from loopwright.tools.toolbox import legal_name

type Guard = Callable[..., Any]

_MAX_INLINE_CHARS = 2000  # Redacting shorter text is faster than switching to a thread.
# Sent in place of a blocked result. Results with other statuses contain only the runtime's text.
_STATUS_MESSAGES = {
    "ok": "The call ran and succeeded, so do not repeat it.",
    "error": "The call ended with an error.",
    "unknown": "Outcome unknown: the call may or may not have taken effect.",
}


class Blocked(Error):
    """Raise `Blocked(reason)` in a guard. `reason` is stored, so it must not quote blocked text."""


class Guardrails(Extension):
    """Run guards, which are sync or async functions `guard(value)` or `guard(ctx, value)`.

    A guard returns None or True to pass, a new value to rewrite, or False to block. An exception,
    such as `Blocked`, also blocks.

    Args:
        input: Guards for each user message, whose block halts the run, answer and denial reason.
        output: Guards for each reply's text, or a typed answer as JSON. A block halts the run.
        arguments: Guards for each `Call`, which may return new arguments. A block denies the call.
        results: Guards for the text of each tool result. A block withholds the result.

    Execution:
        The guards of a stage run in order, each on the previous one's value. Sync guards run on a
        thread. A block emits a `note` event named `guardrail`. Of an exception other than
        `Blocked`, only the type is stored. A guard can ask a model within the run's budget with
        `await ctx.ask(question, purpose="guard")`, whose reply is stored for replay.

    Input and output guards:
        A blocked message is not stored or sent. A blocked reply is charged but not shown or stored,
        and its calls do not run. Output guards also check thinking and commentary. Beside an
        answer, those are checked together, and a block drops both without halting.

        With output guards, reads do not start while a reply streams, and a typed answer gives one
        `partial_output` event, after the guards. Its rewrite must be JSON. A rewritten reply loses
        its signatures, its provider-side blocks and each citation's `quote`.

    Argument guards:
        Guards see a call with any edits by the approver, and the model is told why it was blocked.
        They run again when a paused call resumes. If the rewrite then differs, the call is pending
        once more, and afterwards runs as shown. An argument that a guard adds keeps the value that
        was shown. A redactor masks both the stored call and the value that the tool receives. For
        validated arguments, use a tool's `needs_approval` predicate.

    Result guards:
        Guards see each result or error, with the call in `ctx.call`. After a block, the model is
        told whether the call succeeded. They also see automatically recalled memories, and text
        files in a result supplied for a question or an external call. An `ask_user` answer passes
        the input guards and then the result guards, and a block withholds it from the model.

    Decisions:
        `resume` runs the guards before it stores a decision, and again only if a later run applies
        it. `Store.decide` and a fleet have no agent, so only `redact_secrets` precedes storage
        there. The same holds for the guards of a sub-agent or specialist.

    Sub-agents:
        A decision on a sub-agent's call also passes the parent's guards. With output or result
        guards, the parent's stream omits the sub-agent's text, partial output, calls and results.
        A specialist reached by a handoff runs under the router's guards.
    """

    order = Order.GUARDRAILS

    def __init__(
        self,
        *,
        input: Guard | Iterable[Guard] = (),
        output: Guard | Iterable[Guard] = (),
        arguments: Guard | Iterable[Guard] = (),
        results: Guard | Iterable[Guard] = (),
    ) -> None:
        self._input = _Stage("input", input)
        self._output = _Stage("output", output)
        self._arguments = _Stage("arguments", arguments)
        self._results = _Stage("results", results)
        argument_guards = self._arguments.guards
        self._redactors = [guard for guard, _ in argument_guards if isinstance(guard, Redactor)]
        result_redactors = [item for item, _ in self._results.guards if isinstance(item, Redactor)]
        # A preview quotes both the arguments and what a tool would read.
        self._preview_redactors = list(dict.fromkeys([*self._redactors, *result_redactors]))
        self.screens_replies = bool(self._output.guards)
        self.screens_content = bool(self._output.guards or self._results.guards or self._redactors)
        self._secret_stages = tuple(
            stage.name
            for stage in (self._input, self._arguments, self._results)
            if any(guard is redact_secrets for guard, _ in stage.guards)
        )

    async def admit(self, ctx: Context[Any], prompt: Prompt) -> Prompt:
        try:
            return await _guard_message(self._input, ctx, prompt)
        except Blocked as block:
            reason = self._input.record_block(ctx, block)
            raise Halted("guardrail", f"The input was blocked: {reason}.") from block.__cause__

    async def redact_preview(self, preview: str) -> str:
        for redactor in self._preview_redactors:
            preview = await in_thread(_redact_diff, redactor, preview)
        return preview

    async def _guard_decision(
        self, ctx: Context[Any], pending: Pending, decision: Decision
    ) -> Decision:
        if decision.approved:  # The other argument guards run once, in `wrap_tool`.
            for redactor in self._redactors:
                arguments = await _redact_value(redactor, decision.arguments)
                decision = rewrite_decision(decision, arguments=arguments)
            return decision
        if decision.block_reason or self._has_guarded(ctx, decision):
            return decision
        ctx.root.scratch[id(self), decision.id] = True
        stage_names = set(list_guard_stages(pending, decision))
        if decision.result is not None and needs_admission(pending):
            stage_names.remove("input")  # `admit` checks it.
        stages = [item for item in (self._input, self._results) if item.name in stage_names]
        ctx = bind_call(ctx, Call(pending.call, legal_name(pending.tool), pending.arguments))
        text = decision.reason if decision.result is None else decision.result
        try:
            guarded = await _guard_supplied_result(stages, ctx, Prompt(text, decision.media))
            if decision.result is None:
                return rewrite_decision(decision, reason=guarded.text)
            if guarded.text != text and is_program_data(pending, decision):
                with self._results.report_blocks(ctx):
                    json_text = await in_thread(_restore_json, text, guarded.text)
                guarded = replace(guarded, text=json_text)
        except Blocked as block:
            return block_decision(decision, str(block))
        return rewrite_decision(decision, result=guarded.text, media=guarded.media)

    def _has_guarded(self, ctx: Context[Any], decision: Decision) -> bool:
        """Return whether these guards have checked `decision` in the run `ctx` or an ancestor."""
        return (id(self), decision.id) in ctx.root.scratch

    async def wrap_model(self, ctx: Context[Any], request: Request, proceed: ProceedModel) -> Reply:
        if not (self._output.guards or self._redactors):
            return await proceed(request)
        deferred_emit = request.emit if self._output.guards else None
        emit = partial(_emit_unless_text, deferred_emit) if deferred_emit else request.emit
        transport = TransportState(None, request.transport.cache)  # No call starts unguarded.
        reply = await proceed(request.replace(emit=emit, transport=transport))
        try:
            reply = await self._guard_reply(ctx, reply)
        except Blocked as block:
            reason = self._output.record_block(ctx, block)
            raise Halted("guardrail", f"The output was blocked: {reason}.") from block.__cause__
        if deferred_emit and reply.thinking:
            deferred_emit(ThinkingEvent(reply.thinking))
        if deferred_emit and reply.text:
            deferred_emit(TextEvent(reply.text))
        return reply

    async def wrap_tool(self, ctx: Context[Any], call: Call, proceed: ProceedTool) -> ToolResult:
        stages = self._list_supplied_result_stages(ctx, call)
        has_guards = stages or self._arguments.guards or self._results.guards
        if not has_guards or _is_final_answer(ctx, call):
            return await proceed(call)
        # A tool can be called by its original or its sanitised name. Guards receive the latter.
        guarded_call = replace(call, name=legal_name(call.name))
        ctx = bind_call(ctx, guarded_call)
        if self._arguments.guards and call.arguments is not None:
            try:
                guarded_call = await self._arguments.run_guards(ctx, guarded_call)
            except Blocked as block:
                reason = self._arguments.record_block(ctx, block)
                text = f"Not run: a guardrail blocked this call: {reason}."
                return ToolResult(call.id, call.name, text, "denied")
            call = replace(call, arguments=guarded_call.arguments)
        result = await proceed(call)
        if not (stages or self._results.guards) or result.status not in _STATUS_MESSAGES:
            return result
        record = ctx.state.calls.get(call.id) if result.reason == "supplied" else None
        try:
            if record and (decision := record.decision):
                if decision.block_reason:
                    raise Blocked(decision.block_reason.rstrip("."))
                if result.text == decision.result and self._has_guarded(ctx, decision):
                    return result
            if stages:
                return await _guard_supplied_result(stages, ctx, result)
            text = await self.guard_result(ctx, result.text)
            if text != result.text and ctx.is_in_program and not (result.is_text or result.failed):
                with self._results.report_blocks(ctx):
                    text = await in_thread(_restore_json, result.text, text)
            return replace(result, text=text)
        except Blocked as block:
            text = f"{_STATUS_MESSAGES[result.status]} A guardrail withheld its result: {block}."
            # A program would use the notice as data, so its call must raise.
            is_error = ctx.is_in_program and not result.failed
            return replace(
                result, text=text, media=(), status="error" if is_error else result.status
            )

    def _list_supplied_result_stages(self, ctx: Context[Any], call: Call) -> list[_Stage]:
        """Return the stages that guard an end user's result for `call` in `ctx`, if it has one."""
        if not (self._input.guards or self._results.guards):
            return []
        record = ctx.state.calls.get(call.id)
        reason = record.pending.reason if record and record.pending else ""
        if record and record.has_answer:  # The result is the tool's, and not the user's answer.
            return []
        stages = {"question": [self._input, self._results], "external": [self._results]}
        return [stage for stage in stages.get(reason, ()) if stage.guards]

    async def guard_result(self, ctx: Context[Any], text: str) -> str:
        """Return `text` after the result guards, or note the block in `ctx` and raise Blocked."""
        with self._results.report_blocks(ctx):
            return await self._results.run_guards(ctx, text)

    async def _guard_reply(self, ctx: Context[Any], reply: Reply) -> Reply:
        text = await self._guard_text(ctx, reply.text, is_json=ctx.agent.output_type is not str)
        calls = [await self._guard_call(ctx, call) for call in reply.calls]
        commentary = [
            part.text for part in reply.parts if type(part) is Text and part.is_commentary
        ]
        original_thinking = "".join([reply.thinking, *commentary])
        try:
            thinking = await self._guard_text(ctx, original_thinking)
        except Blocked:  # Output guards may not suit reasoning, so drop it and do not halt.
            thinking = ""
        detail = reply.detail
        if reply.stop == "refusal":  # The detail of a refusal is model output.
            detail = await self._guard_text(ctx, detail)
        original_content = (reply.text, original_thinking, reply.calls, reply.detail)
        if (text, thinking, calls, detail) == original_content:
            return reply
        # Signatures are now invalid, and native blocks may contain the original text. A reply with
        # no origin is encoded like a reply from another provider.
        citations = tuple(replace(citation, quote="") for citation in reply.citations)
        text_parts = [
            part for part in (Thinking(thinking), Text(text, None, citations)) if part.text
        ]
        calls = [replace(call, native=None) for call in calls]
        return replace(reply, parts=(*text_parts, *calls), origin="", detail=detail)

    async def _guard_text(self, ctx: Context[Any], text: str, *, is_json: bool = False) -> str:
        if not (self._output.guards and text.strip()):
            return text
        thinking, json_text = split_reply(text) if is_json else ("", "")
        if (data := _decode_answer(json_text)) is None:
            return await self._output.run_guards(ctx, text)
        guarded_data = await self._output.run_guards(ctx, data)  # Escapes could hide text.
        is_unchanged = guarded_data == data and not _has_duplicate_keys(json_text)
        if is_unchanged and await self._guard_text(ctx, thinking) == thinking:
            return text
        return msgspec.json.encode(guarded_data).decode()

    async def _guard_call(self, ctx: Context[Any], call: Call) -> Call:
        if not _is_final_answer(ctx, call):
            # Only redactors are idempotent, so only they run both here and in `wrap_tool`.
            for redactor in self._redactors:
                call = await _redact_value(redactor, call)
            return call
        if call.arguments is None:
            return replace(call, raw=await self._guard_text(ctx, call.raw))
        return replace(call, arguments=await self._output.run_guards(ctx, call.arguments))


class _Stage:
    """The `guards` of the stage `name`, in order."""

    def __init__(self, name: str, guards: Guard | Iterable[Guard]) -> None:
        guards = guards if isinstance(guards, Iterable) else [guards]
        self.name = name
        self.guards = [(guard, adapt_callback(guard, f"Each {name} guard")) for guard in guards]

    async def run_guards[T](self, ctx: Context[Any], value: T) -> T:
        """Return `value` (text, a call or JSON) as rewritten for `ctx`, or raise Blocked."""
        for guard, call_guard in self.guards:
            name = getattr(guard, "__name__", type(guard).__name__)
            try:
                if isinstance(guard, Redactor):
                    value = await _redact_value(guard, value)
                else:
                    argument = _build_guard_argument(value)
                    result = await call_guard(ctx, argument)
                    value = _apply_guard_result(name, value, argument, result)
            except Blocked, Halted:
                raise
            except Exception as error:  # Its message may contain the guarded text.
                raise Blocked(f"the guard {name} failed with {type(error).__name__}") from error
        return value

    @contextmanager
    def report_blocks(self, ctx: Context[Any]) -> Iterator[None]:
        """Note in `ctx` a block or a halt of a result's guard, and raise either as Blocked."""
        try:
            yield
        except Blocked as block:
            raise Blocked(self.record_block(ctx, block)) from None
        except Halted as halt:  # The call still needs a result.
            cause = f"its guard was halted ({halt.reason})"
            raise Blocked(self.record_block(ctx, cause)) from None

    def record_block(self, ctx: Context[Any], cause: Blocked | str) -> str:
        """Store a `guardrail` note for `cause` in `ctx`, and return the reason."""
        reason = clean(str(cause)).rstrip(".") or "no reason was given"
        call_fields = {"tool": ctx.call.name, "call": ctx.call.id} if ctx.call else {}
        ctx.note("guardrail", {"stage": self.name, "reason": reason, **call_fields})
        return reason


async def _redact_value[T](redactor: Redactor, value: T) -> T:
    if isinstance(value, str) and len(value) <= _MAX_INLINE_CHARS:
        return redactor(value)
    return await in_thread(redactor, value)


def _restore_json(original_text: str, text: str) -> str:
    """Return the guarded `text` as JSON if `original_text` was JSON, or raise Blocked."""
    if (json_text := restore_json(original_text, text)) is None:
        raise Blocked("a guard rewrote it as text that is not JSON")
    return json_text


def _redact_diff(redactor: Redactor, text: str) -> str:
    """Mask `text`. A diff's + and - markers must neither hide a match nor be masked with one."""
    lines: list[str] = []
    for marker, block in groupby(text.split("\n"), lambda line: line[:1]):
        if marker in ("+", "-"):
            content = redactor("\n".join(line[1:] for line in block))
            lines += [marker + line for line in content.split("\n")]
        else:
            lines += block
    return redactor("\n".join(lines))


def _build_guard_argument(value: Any) -> Any:
    if isinstance(value, Call):  # A guard must not mutate the stored reply.
        return replace(value, arguments=deepcopy(value.arguments))
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _apply_guard_result(name: str, value: Any, argument: Any, result: Any) -> Any:
    """Return the replacement for `value`, where guard `name` returned `result` for `argument`."""
    if result is False:
        raise Blocked(f"the guard {name} refused it")
    if isinstance(result, Blocked):
        raise result
    if result is None or result is True:
        result = argument
    if isinstance(value, Call):
        is_same_tool = isinstance(result, Call) and result.name == value.name
        arguments = result.arguments if is_same_tool else result
        if isinstance(arguments, dict):
            return replace(value, arguments=msgspec.json.decode(msgspec.json.encode(arguments)))
    elif isinstance(result, str):
        if isinstance(value, str):
            return clean(result)
        return msgspec.json.decode(result, type=dict if isinstance(value, dict) else Any)
    expected = "a dict of arguments" if isinstance(value, Call) else "text"
    raise Blocked(
        f"the guard {name} returned a {type(result).__name__}, not None, True, False or {expected}"
    )


async def _guard_message[M: (Prompt, ToolResult)](
    stage: _Stage, ctx: Context[Any], message: M
) -> M:
    """Return `message` after the guards of `stage` have seen its text and text files in `ctx`."""
    text, files = await stage.run_guards(ctx, message.text), list(message.media)
    for index, file in enumerate(files):
        if stage.guards and not file.url and file.kind == "text":
            content = await stage.run_guards(ctx, file.decode_text())
            files[index] = Media((content if content.strip() else "(empty)").encode(), file.name)
    return replace(message, text=text, media=tuple(files))


async def _guard_supplied_result[M: (Prompt, ToolResult)](
    stages: list[_Stage], ctx: Context[Any], result: M
) -> M:
    """Return `result` after the guards of `stages`, or note the block in `ctx` and raise it."""
    for stage in stages:
        with stage.report_blocks(ctx):
            result = await _guard_message(stage, ctx, result)
    return result


def _is_final_answer(ctx: Context[Any], call: Call) -> bool:
    # Without an output type, a tool named final_answer is an ordinary tool.
    return call.name == FINAL_ANSWER and ctx.agent.output_type is not str


def _decode_answer(json_text: str) -> Any:
    """Return the object, array or string in `json_text`, or None if it has none."""
    try:
        return msgspec.json.decode(json_text, type=dict | list | str)
    except msgspec.DecodeError, RecursionError:
        return None


def _has_duplicate_keys(json_text: str) -> bool:
    """Return whether decoding `json_text` drops a value, which guards would then not receive."""
    objects: list[list[tuple[str, Any]]] = []
    json.loads(json_text, object_pairs_hook=objects.append)
    return any(len(dict(pairs)) < len(pairs) for pairs in objects)


def _emit_unless_text(emit: Callable[[Event], None], event: Event) -> None:
    if not isinstance(event, TextEvent | ThinkingEvent):
        emit(event)
