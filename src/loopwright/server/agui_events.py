"""Translation of a run's stream events to AG-UI events."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
from ag_ui import core as ag

from loopwright.journal.entries import Charge, Entry, Note, generate_id
from loopwright.journal.note_retention import MESSAGE_NOTE
from loopwright.messages import Pending, Reply
from loopwright.server import schemas
from loopwright.server.agui_extension import STATE_NOTE
from loopwright.server.agui_history import Thread, list_call_ids
from loopwright.server.agui_input import Approval
from loopwright.server.agui_tools import SOURCE_NOTE, TOOLS_NOTE

_APPROVAL_SCHEMA = msgspec.json.schema(Approval)["$defs"]["Approval"]
_REPEATED_WRITE_MESSAGE = (
    "Run {}? An earlier call to it may have taken effect, and this one may repeat it."
)
_MESSAGE_BY_REASON = {
    "tainted": "Run {}? The session has read untrusted text.",
    "interrupted": "Run {} again? It was interrupted, and may have taken effect.",
}


class EventTranslator:
    """Translate the stream events of the run that `params` requested on `thread` to AG-UI events.

    A client executes every call that it receives without a result. So a call of `client_tools`,
    which maps the model's names to the client's, is sent only once it has passed the approval
    policy. Unless `can_approve` is true, a call that needs approval is not an interrupt, because a
    client cannot send another message until it has answered each interrupt.
    """

    def __init__(
        self,
        params: ag.RunAgentInput,
        thread: Thread,
        client_tools: Mapping[str, str],
        *,
        can_approve: bool,
    ) -> None:
        self.result: schemas.ResultEvent | None = None
        self.thread = thread
        self._params, self._client_tools, self._can_approve = params, client_tools, can_approve
        self._messages = list(params.messages)
        self._message_id = generate_id("msg")
        self._reasoning_id: str | None = None
        self._is_text_open = self._has_sent_deltas = False
        self._usage: list[ag.TokenUsage] = []
        self._withheld_calls: dict[str, tuple[schemas.ToolCallBody, ag.AssistantMessage]] = {}
        self._sent_call_ids = set(list_call_ids(params.messages))
        self._answered_call_ids = {
            item.tool_call_id for item in params.messages if isinstance(item, ag.ToolMessage)
        }

    def record_entry(self, entry: Entry) -> None:
        """Record the fields of `entry` that its stream event omits."""
        match entry:
            case Charge() if entry.usage.total_tokens:
                self._usage.append(_convert_charge(entry))
            case Reply():
                self.thread.record_calls(entry)

    def get_client_name(self, tool_name: str) -> str:
        """Return the name under which the tool that the model calls `tool_name` was declared."""
        return self._client_tools.get(tool_name, tool_name)

    def is_client_call(self, pending: Pending) -> bool:
        """Return whether the client answers `pending` with a tool message."""
        is_client_tool = pending.tool in self._client_tools
        return pending.reason == "external" or (pending.needs_result and is_client_tool)

    def is_interrupt(self, pending: Pending) -> bool:
        """Return whether the client answers `pending` with an entry in `resume`."""
        return not self.is_client_call(pending) and (pending.needs_result or self._can_approve)

    def translate_event(self, event: schemas.StreamEvent) -> Iterator[ag.BaseEvent]:
        match event:
            case schemas.ThinkingDelta():
                yield from self._append_reasoning(event.text)
            case schemas.TextDelta():
                yield from self._append_text(event.text)
            case schemas.RetryEvent() if self._has_sent_deltas:  # Only a snapshot removes text.
                yield from self._close_message()
                yield ag.MessagesSnapshotEvent(messages=self._messages)
            case schemas.StepEvent():
                yield from self._translate_step(event)
            case schemas.ToolResultEvent():
                yield from self._translate_result(event)
            case schemas.ProgressEvent():
                yield ag.CustomEvent(name="progress", value=msgspec.structs.asdict(event))
            case Note(data={"source": "tool", "state": state}) if event.name == STATE_NOTE:
                yield ag.StateSnapshotEvent(snapshot=state)
            case Note() if event.name not in (MESSAGE_NOTE, SOURCE_NOTE, STATE_NOTE, TOOLS_NOTE):
                yield ag.CustomEvent(name=event.name, value=event.data)
            case schemas.ResultEvent():
                self.result = event

    def _append_reasoning(self, text: str) -> Iterator[ag.BaseEvent]:
        if self._reasoning_id is None:
            self._reasoning_id, self._has_sent_deltas = generate_id("msg"), True
            yield ag.ReasoningStartEvent(message_id=self._reasoning_id)
            yield ag.ReasoningMessageStartEvent(message_id=self._reasoning_id)
        yield ag.ReasoningMessageContentEvent(message_id=self._reasoning_id, delta=text)

    def _append_text(self, text: str) -> Iterator[ag.BaseEvent]:
        yield from self._close_reasoning()
        if not self._is_text_open:
            self._is_text_open = self._has_sent_deltas = True
            yield ag.TextMessageStartEvent(message_id=self._message_id, role="assistant")
        yield ag.TextMessageContentEvent(message_id=self._message_id, delta=text)

    def _close_reasoning(self) -> Iterator[ag.BaseEvent]:
        if self._reasoning_id:
            yield ag.ReasoningMessageEndEvent(message_id=self._reasoning_id)
            yield ag.ReasoningEndEvent(message_id=self._reasoning_id)
        self._reasoning_id = None

    def _close_message(self) -> Iterator[ag.BaseEvent]:
        yield from self._close_reasoning()
        if self._is_text_open:
            yield ag.TextMessageEndEvent(message_id=self._message_id)
        self._message_id = generate_id("msg")
        self._is_text_open = self._has_sent_deltas = False

    def _translate_step(self, step: schemas.StepEvent) -> Iterator[ag.BaseEvent]:
        message = ag.AssistantMessage(id=self._message_id, content=step.text)
        yield from self._close_message()
        calls = [call for call in step.calls if not call.restores]
        if calls or step.text:
            self._messages.append(message)
        for call in calls:
            if call.name in self._client_tools:
                self._withheld_calls[call.id] = call, message
            else:
                yield from self._send_call(call, message)

    def _send_call(
        self, call: schemas.ToolCallBody, message: ag.AssistantMessage
    ) -> Iterator[ag.BaseEvent]:
        name, arguments = self.get_client_name(call.name), call.arguments
        if not isinstance(arguments, str):
            arguments = msgspec.json.encode(arguments).decode()
        tool_call = ag.ToolCall(
            id=call.id, function=ag.FunctionCall(name=name, arguments=arguments)
        )
        message.tool_calls = [*(message.tool_calls or ()), tool_call]
        self._sent_call_ids.add(call.id)
        yield ag.ToolCallStartEvent(
            tool_call_id=call.id, tool_call_name=name, parent_message_id=message.id
        )
        yield ag.ToolCallArgsEvent(tool_call_id=call.id, delta=arguments)
        yield ag.ToolCallEndEvent(tool_call_id=call.id)

    def _translate_result(self, result: schemas.ToolResultEvent) -> Iterator[ag.BaseEvent]:
        call_id, text = self.thread.get_first_call_id(result.call), result.text
        if call_id in self._answered_call_ids or result.reason in ("kept", "rewound"):
            return
        if withheld_call := self._withheld_calls.pop(call_id, None):
            yield from self._send_call(*withheld_call)
        id = generate_id("msg")
        self._messages.append(ag.ToolMessage(id=id, tool_call_id=call_id, content=text))
        yield ag.ToolCallResultEvent(message_id=id, tool_call_id=call_id, content=text)

    def _send_client_call(self, call_id: str, pending: Pending) -> Iterator[ag.BaseEvent]:
        """Send `pending` as `call_id`, with any changes that were made to its arguments."""
        if call_id not in self._sent_call_ids:
            call = schemas.ToolCallBody(call_id, pending.tool, pending.arguments)
            new_message = ag.AssistantMessage(id=self._message_id)
            _, message = self._withheld_calls.get(call_id, (call, new_message))
            yield from self._send_call(call, message)

    def finish_run(self, messages: Sequence[schemas.QueuedMessage] = ()) -> Iterator[ag.BaseEvent]:
        """Yield the last events. An approver must see the session's queued `messages`."""
        yield from self._close_message()
        result = self.result
        assert result is not None
        usage = ag.aggregate_token_usage(self._usage) or None
        interrupts, call_ids = [], []
        for pending in result.pending:
            call_id = self.thread.get_tool_call_id(pending)
            if self.is_client_call(pending):
                call_ids.append(call_id)
                yield from self._send_client_call(call_id, pending)
            elif self.is_interrupt(pending):
                call_id = self.thread.get_first_call_id(pending.call)
                interrupts.append(_build_interrupt(pending, call_id, messages))
            else:
                yield ag.CustomEvent(name="pending", value=msgspec.to_builtins(pending))
        outcome: Any
        if interrupts and result.status == result.session_status:  # Not a rejected prompt.
            outcome = ag.RunFinishedInterruptOutcome(interrupts=interrupts)
        elif result.status in ("done", "paused"):
            outcome = ag.RunFinishedSuccessOutcome(pending_tool_call_ids=call_ids or None)
        elif result.reason == "cancelled":
            outcome = ag.RunFinishedCancelledOutcome()
        else:
            message, code = result.message or result.reason, result.reason or result.status
            yield ag.RunErrorEvent(message=message, code=code, usage=usage)
            return
        thread_id, run_id = self._params.thread_id, self._params.run_id
        yield ag.RunFinishedEvent(
            thread_id=thread_id, run_id=run_id, result=result.output, outcome=outcome, usage=usage
        )


def _convert_charge(charge: Charge) -> ag.TokenUsage:
    """Convert `charge`, omitting zero partial counts, which its provider may not report."""
    provider, separator, model = charge.model.partition(":")
    usage = charge.usage
    return ag.TokenUsage(
        provider=provider if separator else None,
        model=model if separator else charge.model,
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        total_tokens=usage.total_tokens,
        reasoning_tokens=usage.reasoning or None,
        cached_input_tokens=usage.cache_read or None,
        cache_write_input_tokens=usage.cache_write or None,
    )


def _build_interrupt(
    pending: Pending, call_id: str, messages: Sequence[schemas.QueuedMessage]
) -> ag.Interrupt:
    template = _MESSAGE_BY_REASON.get(pending.reason, "Run {}?")
    if pending.unknown_writes:
        template = _REPEATED_WRITE_MESSAGE
    reason, message, schema = "tool_call", template.format(pending.tool), _APPROVAL_SCHEMA
    if pending.reason == "question":
        reason, message = "input_required", str(pending.arguments.get("question", pending.tool))
        answer = {"type": "string", "examples": pending.arguments.get("choices") or []}
        schema = {"type": "object", "properties": {"answer": answer}, "required": ["answer"]}
    return ag.Interrupt(
        id=pending.id,
        reason=reason,
        message=message,
        tool_call_id=call_id,
        response_schema=schema,
        metadata={
            "loopwright": msgspec.to_builtins(pending) | {"messages": msgspec.to_builtins(messages)}
        },
    )
