"""The AG-UI endpoint. A thread is a session, and an interrupt is a pending call.

A client sends its whole history with each request, but only its last user message and the results
of pending external calls are used. The rest comes from the journal, so a client cannot forge a
server tool's result, a system message or an approval.

`threadId` is the session's name, and `runId` is the idempotency key of a request with a new
message. `forwardedProps` is ignored.

**Interrupts.** The payload for `tool_call` is `{approved, editedArgs?, reason?}`, and needs a
caller with `decides`. For `input_required` it is `{answer}` or a string, from anyone who can access
the session. Its `message` is the question, and its schema's `examples` are the choices. The status
`cancelled` denies the call. `metadata.loopwright` has the pending call and the session's queued
`messages`. A request can have both `resume` and a new user message. To receive questions as tool
calls, list `ask_user` in `tools` and answer with a `tool` message.

An interrupt can close before it is answered, for example when an operator sends a prompt. Its entry
in `resume` then decides nothing, and is returned in an `interrupt_closed` event. An answer to a
closed question reaches the model as `[Answer to a closed question: ...]`, before any new user
message. The run ends with the session's current interrupts.

For a caller who cannot approve, the run finishes with `success` after a `pending` event for each
call, and later messages leave those calls pending. After a decision through another route, the run
continues with only the front-end tools that have an open call, and its events go to the session's
event stream. An approved front-end call becomes pending as `external`. The client receives it with
the reply to its next message, if that request has the client's history.

A program is one `run_code` call, and its inner calls are not sent. One that needs approval is an
interrupt on that call, with its own tool and arguments in `metadata.loopwright`.

**Front-end tools.** A `tool` message can have attachments, or an `error` that makes the result a
failure, and a new user message can follow it. A new user message without it closes a call that the
client has received, with an unknown outcome. A server tool with `external=True` is answered in the
same way, but stays pending across a new message. A `tool` message for any other call is ignored.
After untrusted text from a source other than the client, a front-end call needs approval, and the
client does not receive it until then.

A front-end tool with a server tool's name is omitted, with a `tool_omitted` event. Sub-agents and
the specialists of a handoff do not receive front-end tools. Arguments are validated against the
tool's schema, in which each `$ref` is inlined, a recursive one allows any value, and the
`unevaluated*` keywords are ignored. A request can have 64 tools, 256 KiB of JSON in `tools` after
inlining, and 256 KiB in `state`.

**Context and state.** Each `context` item is appended to the prompt as `[Context: description]` and
its value, and a non-empty `state` as `[Shared state]` and its JSON. They have the trust of the
user's message and stay in the history, so each turn adds their tokens again. A request that
continues a run sends only the items that changed. A request without `state` keeps the stored one.
Sub-agents do not share the state.

**Edits.** User messages are matched by `id`, so each needs its own.

- If the last message is an earlier one and `runId` is new, its turn and all later ones are removed.
- If a new message follows an earlier one, the turns that are missing between them are removed.
- A new message with no earlier ones is appended.
- An edited message that is not the last one is rejected as `invalid`.

The rewind follows the agent's input guardrails, so a rejected edit removes no turn and closes no
call. The guardrails of a handoff's specialist run after it. A caller cannot rewind past a pending
call that they cannot decide.

**Attachments.** A message can have inline images, audio, video, PDFs and UTF-8 text files, named by
`metadata.filename`. No URL is fetched. Any other attachment is omitted, the model is told, and the
run continues. For a user message, the client also gets an `attachment_omitted` event.

**Events.** `CUSTOM` carries a tool's `progress`, an extension's note, `pending`,
`interrupt_closed`, `tool_omitted` or `attachment_omitted`. `RUN_ERROR` reports a rejected request,
a halt or a failure. `usage` on `RUN_FINISHED` and `RUN_ERROR` has the tokens of each model,
including sub-agents and auxiliary calls. A resume reports only its own.

**Fleets** support questions, the server's external tools and `context`. They store no message ids,
so a user message with `resume` is new if it follows the interrupted call in `messages`, or differs
from the prompt of the interrupted run.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable, Sequence
from itertools import chain
from typing import Any
from weakref import WeakValueDictionary

from ag_ui import core as ag
from ag_ui.encoder import EventEncoder

from loopwright.agent import Agent
from loopwright.errors import ConfigError, Error
from loopwright.extension import Extension
from loopwright.journal import State
from loopwright.journal.decisions import build_decisions
from loopwright.journal.entries import Decision, Note, Tainted, now
from loopwright.journal.names import check_name
from loopwright.messages import Media, Pending, build_prompt, clean
from loopwright.server.agui_events import EventTranslator
from loopwright.server.agui_extension import (
    ClientExtension,
    RewindExtension,
    get_shared_state,
    set_shared_state,
)
from loopwright.server.agui_history import Thread, list_call_ids, list_last_results, load_thread
from loopwright.server.agui_input import (
    format_late_answer,
    parse_content,
    parse_result,
    parse_resume,
)
from loopwright.server.agui_tools import SOURCE_NOTE
from loopwright.server.errors import RequestError, convert_error
from loopwright.server.request_context import RequestContext, StreamCursor, compute_digest
from loopwright.server.schemas import DecisionsRequest, StartRequest
from loopwright.server.service import Service
from loopwright.server.streaming import HEARTBEAT_FRAME, EventStream, follow_session
from loopwright.threads import in_thread
from loopwright.tools.toolbox import legal_name

__all__ = ["get_shared_state", "set_shared_state"]


# Concurrent duplicates of a request would each try to record its decisions and taint.
_session_locks = WeakValueDictionary[tuple[Service, str], asyncio.Lock]()


class AgUiStream(EventStream):
    """A stream of AG-UI events."""


async def run_agui(context: RequestContext, params: ag.RunAgentInput) -> AgUiStream:
    """Run the agent for an AG-UI client. Requests with the same runId share one run."""
    check_name("threadId", params.thread_id)
    check_name("runId", params.run_id)
    encoder = EventEncoder()

    def encode_events(*events: ag.BaseEvent) -> bytes:
        return "".join(map(encoder.encode, events)).encode() or HEARTBEAT_FRAME

    # The run starts outside the generator, which a disconnect can cancel. AG-UI reports errors
    # as events, so an error is raised again inside the generator.
    start_error: Error | None = None
    try:
        session = context.qualify_session(params.thread_id)
        async with _session_locks.setdefault((context.service, session), asyncio.Lock()):
            request = await _parse_request(context, params, session)
            cursor = await request.submit_run()
    except Error as error:
        start_error = error

    async def generate_chunks() -> AsyncIterator[bytes]:
        yield encode_events(
            ag.RunStartedEvent(
                thread_id=params.thread_id,
                run_id=params.run_id,
                protocol_version=ag.PROTOCOL_VERSION,
            )
        )
        try:
            if start_error:
                raise start_error
            if request.notices:
                yield encode_events(*request.notices)
            if cursor is None:
                outcome = ag.RunFinishedSuccessOutcome()
                yield encode_events(
                    ag.RunFinishedEvent(
                        thread_id=params.thread_id, run_id=params.run_id, outcome=outcome
                    )
                )
                return
            translator = request.translator
            async for batch in follow_session(
                context, cursor, single_run=True, on_entry=translator.record_entry
            ):
                outputs = (translator.translate_event(event) for _, event in batch)
                yield encode_events(*chain.from_iterable(outputs))
            if translator.result is None:
                context.service.check_not_draining()
            is_paused = translator.result and translator.result.pending
            messages = await context.read_queued_messages(params.thread_id) if is_paused else ()
            yield encode_events(*translator.finish_run(messages))
        except Error as error:
            _, body = convert_error(error)
            yield encode_events(ag.RunErrorEvent(message=body.message, code=body.code))

    return AgUiStream(generate_chunks(), context.service)


async def _parse_request(
    context: RequestContext, params: ag.RunAgentInput, session: str
) -> _ClientRequest:
    info = await context.find_session(params.thread_id)
    if info:
        thread = await load_thread(context.store, session, params)
    else:
        thread = Thread(params, State(session))
    agent = await context.get_agent(session, info.user if info else context.identity.qualify_user())
    return await in_thread(_ClientRequest, context, params, thread, agent)


class _ClientRequest:
    """The request `params` in `context` to run `agent` on `thread`. The constructor may be slow.

    Attributes:
        notices: The events that report what was omitted from the request.
    """

    def __init__(
        self,
        context: RequestContext,
        params: ag.RunAgentInput,
        thread: Thread,
        agent: Agent[Any] | None,
    ) -> None:
        self._context, self._params, self._thread = context, params, thread
        self._session = thread.state.session
        self._extension = extension = ClientExtension(params)
        self._extensions = () if context.service.has_fleet else (extension,)
        self.notices: list[ag.CustomEvent] = []
        if extension.front_end_tools and not self._extensions:
            message = "A server with a fleet has no front-end tools."
            self.notices.append(ag.CustomEvent(name="tool_omitted", value=message))
        tools = [tool for tool in (agent.tools if agent else ()) if tool.external is True]
        tools += extension.front_end_tools.values()
        client_tools = {legal_name(tool.name): tool.name for tool in tools}
        self.translator = EventTranslator(
            params, thread, client_tools, can_approve=bool(context.identity.decides)
        )
        self._stale_entries, self._repeated_entries, self._open_entries = self._classify_resume()
        self.notices += [
            ag.CustomEvent(name="interrupt_closed", value=entry.model_dump(by_alias=True))
            for entry in self._stale_entries
        ]
        self._prompt = self._parse_prompt()
        self._decisions = decisions = self._parse_decisions()
        self._decided_ids = {*decisions.approve, *decisions.deny, *decisions.results}

    async def submit_run(self) -> StreamCursor | None:
        """Start or resume the run that the request asks for. Return None if it has no events."""
        if self._prompt:
            return await self._start_run(self._prompt)
        if self._stale_entries and not self._decided_ids:
            state = self._thread.state
            is_paused = state.pending and state.prompted_run and state.prompted_run.ended
            # The end of the last run lists the interrupts that replace the closed ones.
            return StreamCursor(self._session, self._thread.last_end_index) if is_paused else None
        # Otherwise `resume_run` rejects the request, or finds that it is a retry.
        if self._decided_ids <= {call.id for call in self._thread.state.pending}:
            self._check_interrupts_answered()
        await self._taint_session()
        return await self._context.resume_run(
            self._params.thread_id, self._decisions, extensions=self._extensions
        )

    def _classify_resume(self) -> tuple[list[ag.ResumeEntry], ...]:
        """Split `resume` into entries for closed calls, already recorded entries, and the rest."""
        thread, actor = self._thread, self._context.identity.name
        closed_ids = thread.pending_calls.keys() - {call.id for call in thread.state.pending}
        stale_entries: list[ag.ResumeEntry] = []
        repeated_entries: list[ag.ResumeEntry] = []
        open_entries: list[ag.ResumeEntry] = []
        for entry in self._params.resume or ():
            if entry.interrupt_id not in closed_ids:
                open_entries.append(entry)
                continue
            body = self._parse_entries([entry])
            decisions = build_decisions(body.approve, body.deny, body.build_results(), actor)
            is_repeated = all(map(thread.has_decision, decisions))
            (repeated_entries if is_repeated else stale_entries).append(entry)
        return stale_entries, repeated_entries, open_entries

    def _parse_entries(self, entries: Sequence[ag.ResumeEntry]) -> DecisionsRequest:
        ids = {entry.interrupt_id for entry in entries}
        return parse_resume(self._params.resume or (), self._thread.pending_calls, ids)

    def _parse_prompt(self) -> StartRequest | None:
        """Return the new user message after any answers to closed questions, if there is either."""
        params, calls = self._params, self._thread.pending_calls
        answers = self._parse_entries(self._stale_entries).results
        parts: list[str | Media] = [format_late_answer(calls[id], answers[id]) for id in answers]
        # As part of the prompt, context passes input guardrails and leaves the prefix unchanged.
        sections = self._extension.context_sections
        if params.messages and isinstance(message := params.messages[-1], ag.UserMessage):
            texts, files, omissions = parse_content(message.content)
            prompt = build_prompt([*texts, *sections, *files])
            if not params.resume or self._thread.is_new_message(prompt):
                self._extension.message = message
                parts += [*texts, *files]
                self.notices += [
                    ag.CustomEvent(name="attachment_omitted", value=text) for text in omissions
                ]
        if not parts and not self._extension.message:
            return None
        prompt = build_prompt([*parts, *sections])
        return StartRequest(prompt.text, params.thread_id, files=prompt.media)

    def _parse_decisions(self) -> DecisionsRequest:
        params, thread, entries = self._params, self._thread, self._open_entries
        if not (entries or self._prompt):
            entries = self._repeated_entries  # `resume_run` finds the run that they resumed.
        decisions = self._parse_entries(entries)
        results = self._match_results(thread.state.pending, params.messages)
        if not (results or self._prompt or params.resume):  # It may repeat an earlier request.
            messages = list_last_results(params.messages)
            if not (results := self._match_results(thread.pending_calls.values(), messages)):
                raise ConfigError(
                    "Without `resume`, messages must end with a user message, or have a tool "
                    "message whose toolCallId is that of a pending external call."
                )
        return DecisionsRequest(decisions.approve, decisions.deny, results | decisions.results)

    def _match_results(
        self, calls: Iterable[Pending], messages: Iterable[ag.Message]
    ) -> dict[str, object]:
        """Return the results in `messages` for those `calls` that need one, by pending id."""
        ids = {self._thread.get_tool_call_id(call): call.id for call in calls if call.needs_result}
        return {
            ids[message.tool_call_id]: parse_result(message)
            for message in messages
            if isinstance(message, ag.ToolMessage) and message.tool_call_id in ids
        }

    def _list_undecided_calls(self) -> list[Pending]:
        return [call for call in self._thread.state.pending if call.id not in self._decided_ids]

    def _check_interrupts_answered(self) -> None:
        if self._stale_entries:  # The client has not received the session's current interrupts.
            return
        calls = self._list_undecided_calls()
        if ids := [call.id for call in calls if self.translator.is_interrupt(call)]:
            message = f"Answer every interrupt in one `resume`. Missing: {', '.join(ids)}."
            raise RequestError(409, "pending", message)

    async def _taint_session(self) -> None:
        """Record the taint of the external results in the request, before they are stored."""
        state, results = self._thread.state, self._decisions.results
        calls = [call for call in state.pending if call.id in results and call.reason == "external"]
        known_sources = {note.data for note in state.notes.get(SOURCE_NOTE, ())} & {*state.taint}
        tool_names = {self.translator.get_client_name(call.tool) for call in calls}
        if sources := tool_names - known_sources:
            await self._context.authorize_decisions(self._session, self._decisions)
            async with self._context.store.edit(self._session) as writer:
                for source in sorted(map(clean, sources)):
                    writer.add(Note(SOURCE_NOTE, source, at=now()))
                    if source not in writer.state.taint:
                        writer.add(Tainted(source, now()))

    async def _start_run(self, prompt: StartRequest) -> StreamCursor:
        context, params, thread = self._context, self._params, self._thread
        extensions: Sequence[Extension] = self._extensions
        decisions: Sequence[Decision] = ()
        previous_run = thread.state.get_keyed_run(compute_digest(params.run_id))
        if not (previous_run and previous_run.has_prompt):
            turn_count = 0
            if self._extension.message:
                turn_count = await in_thread(thread.count_replaced_turns)
            if turn_count and not context.service.has_fleet:
                context.authorize_rewind(thread.state, turn_count)
                extensions = [RewindExtension(context, params), *extensions]
            else:
                if not previous_run:  # It is no retry.
                    self._check_interrupts_answered()
                decisions = await self._prepare_decisions()
        return await context.start_run(
            prompt,
            params.run_id,
            keep_pending=self._must_keep_calls(),
            decisions=decisions,
            extensions=extensions,
        )

    def _must_keep_calls(self) -> bool:
        """Return whether an open call is approved, or the front end has not abandoned it."""
        state, front_end_tools = self._thread.state, self._extension.front_end_tools
        if self._decisions.approve or state.kept_calls:
            return True
        return any(
            record.child_decisions or (record.decision and record.decision.approved)
            for record in state.calls.values()
        ) or any(
            not call.needs_result or call.tool not in front_end_tools or self._is_undelivered(call)
            for call in self._list_undecided_calls()
        )

    def _is_undelivered(self, call: Pending) -> bool:
        """Return whether the client sends its history, and that history lacks `call`."""
        messages = self._params.messages
        call_id = self._thread.get_tool_call_id(call)
        return len(messages) > 1 and call_id not in list_call_ids(messages)

    async def _prepare_decisions(self) -> Sequence[Decision]:
        """Return the authorised decisions that precede the prompt, after recording their taint."""
        if not self._decided_ids:
            return ()
        arguments = await self._context.authorize_decisions(self._session, self._decisions)
        await self._taint_session()
        return build_decisions(**arguments)
