"""Replay of a recorded session against the current agent, with no model call or side effect."""

import asyncio
import contextlib
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, takewhile
from typing import Any, cast, get_args

from msgspec.structs import replace

from loopwright.agent import LIVE_EXECUTORS, Agent
from loopwright.content import Content
from loopwright.context import Context, Program
from loopwright.errors import ConfigError, check_type, parse_strings
from loopwright.extension import Extension, Order, ProceedTool
from loopwright.history import diff
from loopwright.history.diff import Aspect, Divergence, MissingRecord
from loopwright.history.programs import load_programs
from loopwright.history.recorded_program import ReplayJournal, build_transcript_with_programs
from loopwright.history.transcript import CallTranscript, RunTranscript, StepTranscript
from loopwright.journal import entries as e
from loopwright.journal.run_request import RunRequest
from loopwright.messages import Call, Pending, Reply, ResultReason, Text, ToolResult
from loopwright.models import Model, Request
from loopwright.result import Halted, Result
from loopwright.runtime.approval import CHANGED_PREVIEW_NOTICE
from loopwright.runtime.executor import ToolOutput, invoke_tool
from loopwright.runtime.programs import run_program
from loopwright.runtime.run import Run
from loopwright.runtime.runner import run_agent
from loopwright.runtime.scheduler import AbortRun, ToolLock
from loopwright.store import Store, open_store
from loopwright.threads import in_thread
from loopwright.tools import Tool

_FUNCTION_REASONS = ("", "tool_error", "exception", "timeout", "unreadable_result", "withheld")
"""The reasons of the results for which the tool's function ran."""

_APPROVAL_CHECK_TIMEOUT_SECONDS = 1
"""How long a call waits for a sibling to become pending first. A changed agent may never ask."""

_FORMAT_1_REASONS: dict[str, ResultReason] = {
    "a new prompt arrived": "new_prompt",
    "the run was cancelled": "cancelled",
    "the conversation was forked": "forked",
    "Not run, because of another call:": "lock_timeout",
}


async def replay(
    agent: Agent[Any],
    session: str,
    *,
    store: Store | str | None = None,
    deps: Any = None,
    rerun: Collection[str] = (),
    ignore: Collection[Aspect] = (),
) -> Divergence | None:
    """Return the first difference between `agent` and the recording of `session`, or None.

    Replies, tool results and decisions come from the recording. The current instructions, schemas,
    predicates, extensions and output type are executed, as are programs. Nothing is stored.

    Args:
        store: The store that holds `session`. Defaults to the agent's.
        deps: As for `Agent.run`.
        rerun: The names of read-only tools to execute, so that their results are compared.
        ignore: The aspects not to compare, such as `"instructions"`. The others are `prompt`,
            `tools`, `reply`, `approval`, `result` and `ending`.

    What is replayed:
        - Auxiliary model calls, sub-agents' results, results of external tools, answers to
          questions, and refusals caused by a conflicting call also come from the recording.
          Validation, checks and the step limit are executed.
        - Extensions' hooks repeat their own side effects, and MCP servers are started to list their
          tools.
        - An imported history is imported again, so the current tools decide whether it taints the
          session. Rewound turns are replayed, and a kept call is restored at its recorded step.
        - No sub-agent runs. If one was still paused when its call was kept or closed, the rest of
          that run is not compared.
        - A program runs with its recorded results, decisions, clock and random seed, and its calls
          are compared like the model's. One that was kept across a prompt is compared only up to
          its first pause.
    """
    check_type("agent", agent, Agent, "an Agent")
    rerun, ignore = parse_strings("rerun", rerun), parse_strings("ignore", ignore)
    if invalid_aspects := set(ignore) - set(aspects := get_args(Aspect)):
        raise ConfigError(f"ignore must be among {aspects}, got {sorted(invalid_aspects)}.")
    if invalid_names := set(rerun) - {tool.name for tool in agent.tools if tool.read_only}:
        raise ConfigError(f"rerun accepts only read-only tools, got {sorted(invalid_names)}.")
    source = open_store(store or agent.store)
    user = (await source.info(session)).user
    entries = list(map(_infer_reason, await source.entries(session)))
    _clear_guard_replies(entries)
    for recorded_run in await _load_runs(source, session, entries):
        if recorded_run.prompt is None:  # A guardrail rejected the prompt, which is not stored.
            continue
        recording = _RecordedRun(recorded_run, rerun)
        executors = LIVE_EXECUTORS._replace(
            send_request=recording.send_request,
            invoke_tool=recording.invoke_tool,
            run_program=recording.run_program,
            is_live=False,
        )
        request = _build_request(recorded_run)
        with contextlib.closing(Store()) as scratch_store:
            # A memory store does not create a session that has a generated id, so it must exist.
            earlier_entries = entries[: recorded_run.start_index] or [e.Note("replay")]
            await scratch_store.create(session, earlier_entries, user=user)
            config = agent.replace(store=scratch_store, extensions=[recording, *agent.extensions])
            with contextlib.suppress(Halted, MissingRecord):
                while request.prompt or request.decisions:
                    result = await run_agent(
                        config, request, session, executors, user=user, deps=deps
                    )
                    request = RunRequest(decisions=recording.pop_decisions(result))
            replayed_entries = await scratch_store.entries(session)
            replayed_run = (await _load_runs(scratch_store, session, replayed_entries))[-1]
        if divergence := diff.find_divergence(recorded_run, replayed_run, ignore):
            return divergence
    return None


async def _load_runs(store: Store, session: str, entries: list[e.Entry]) -> list[RunTranscript]:
    """Return the runs in the `entries` of `session`, with its programs from `store`."""
    programs = await load_programs(store, session)
    return await in_thread(build_transcript_with_programs, session, entries, programs)


class _RecordedRun(Extension):
    """Replaces the model, approvers and tools (except `rerun_names`) of the recorded `run`."""

    order = Order.INTERFACE

    def __init__(self, run: RunTranscript, rerun_names: Collection[str]) -> None:
        self._rerun_names = rerun_names
        steps = [item for item in run.items if isinstance(item, StepTranscript)]
        programs = [call.program for step in steps for call in step.calls if call.program]
        all_steps = [*steps, *(step for program in programs for step in program.steps)]
        self._calls = {call.call.id: call for step in all_steps for call in step.calls}
        self._inner_call_ids: dict[str, str] = {}  # By the ids of their pending entries.
        self._decisions = {id: deque(_list_decisions(call)) for id, call in self._calls.items()}
        self._earlier_requests = dict(chain.from_iterable(map(_find_earlier_requests, all_steps)))
        self._has_returned = defaultdict[str, asyncio.Event](asyncio.Event)  # By call id.
        self._previous_step_count = run.previous_step_count
        # A decision that no step follows takes effect in a later run.
        self._kept_decisions = deque(
            item for item in run.kept_decisions if steps and item.step_count < steps[-1].number
        )
        self._replayed_ids: set[str] = set()
        self._replies = defaultdict[str | None, deque[tuple[Reply, list[e.Entry]]]](deque)
        self._child_writes = defaultdict[str, list[e.Write]](list)
        for item in (item for program in programs for item in program.items):
            if isinstance(item, e.Write) and item.call:
                self._child_writes[item.call].append(item)
        external_entries: list[e.Entry] = []  # Such as the taint of a recalled memory.
        is_importing = False
        for item in run.items:
            if isinstance(item, e.Imported | e.Setup):
                is_importing = isinstance(item, e.Imported)
            elif isinstance(item, StepTranscript):
                if not item.reply.restores_calls:
                    self._replies[None].append((item.reply, external_entries))
                    external_entries = []
                call_effects = {id(effect) for call in item.calls for effect in call.effects}
                external_entries += [
                    entry
                    for entry in item.entries
                    if isinstance(entry, e.Tainted | e.Private) and id(entry) not in call_effects
                ]
            elif isinstance(item, e.Write) and item.call:
                self._child_writes[item.call].append(item)
            elif isinstance(item, e.Tainted | e.Private | e.Write | e.Resolved | e.Revoked):
                if not is_importing:  # The current tools decide what an imported history shows.
                    external_entries.append(item)
            elif isinstance(item, e.Charge) and item.reply_text and not item.child:
                self._replies[item.purpose].append((Reply((Text(item.reply_text),)), []))

    async def send_request(
        self, run: Run, models: Sequence[Model], purpose: str | None, request: Request
    ) -> Reply:
        if not self._replies[purpose]:
            raise MissingRecord
        reply, external_entries = self._replies[purpose].popleft()
        for entry in external_entries:
            if not (isinstance(entry, e.Tainted) and entry.source in run.state.taint):
                run.writer.add(entry)
        return reply

    async def invoke_tool(
        self, tool: Tool, ctx: Context[Any], values: dict[str, Any], lock: ToolLock | None
    ) -> ToolOutput:
        if tool.name in self._rerun_names:
            return await invoke_tool(tool, ctx, values, lock)
        call = self._calls.get(ctx.call.id if ctx.call else "")
        if call and call.program and tool.runs_program:
            output = await invoke_tool(tool, ctx, values, lock)
            for note in call.effects:  # Its tools' notes are stored with the conversation.
                if isinstance(note, e.Note):
                    ctx.note(note.name, note.data, pin=note.pin)
            return output
        if call is None or (result := call.result) is None or not diff.is_reproducible(result):
            raise AbortRun(MissingRecord())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_APPROVAL_CHECK_TIMEOUT_SECONDS):
                for call_id in self._earlier_requests[result.call]:
                    await self._has_returned[call_id].wait()
        for effect in call.effects:  # Such as a plan, or a sub-agent's taint.
            if isinstance(effect, e.Note):
                ctx.note(effect.name, effect.data, pin=effect.pin)
            elif isinstance(effect, e.Private):
                ctx.mark_private(effect.source)
            elif effect.source != tool.name:
                ctx.taint(effect.source)
        run = cast(Run, ctx._run)
        run.writer.extend(self._child_writes[result.call])
        if execution := run.locals.scheduler.executions.get(result.call):
            # The sub-agents that set these are not replayed.
            execution.is_tainted, execution.links = result.is_tainted, result.links
            execution.is_public |= result.is_public and bool(result.child_sessions)
        self._replayed_ids.add(result.call)
        has_started = any(isinstance(entry, e.Intent) for entry in call.entries)
        if not (has_started or result.reason in _FUNCTION_REASONS):
            return ToolOutput("ok", "(The tool would run.)")
        return ToolOutput(result.status, result.text, result.reason, result.media, result.is_text)

    async def run_program(
        self, run: Run, call: Call | None, source: str, execute: Program
    ) -> Content:
        recorded_call = self._calls.get(call.id) if call else None
        if recorded_call is None or (program := recorded_call.program) is None:
            raise AbortRun(MissingRecord())
        return await run_program(
            run, call, source, lambda journal: execute(ReplayJournal(journal, program))
        )

    async def wrap_tool(self, ctx: Context[Any], call: Call, proceed: ProceedTool) -> ToolResult:
        try:
            return await self._replay_call(call, proceed)
        finally:
            self._has_returned[call.id].set()
            record = ctx.state.calls.get(call.id) if ctx.is_in_program else None
            if record and record.pending:
                self._inner_call_ids[record.pending.id] = call.id

    async def _replay_call(self, call: Call, proceed: ProceedTool) -> ToolResult:
        recorded_result = self._calls[call.id].result if call.id in self._calls else None
        if recorded_result is None:
            return await proceed(call)
        if recorded_result.reason == "lock_timeout" and not self._decisions[call.id]:
            return recorded_result  # This result depends on timing, not on the agent.
        result = await proceed(call)
        # The recorded text already includes what the extensions add.
        if call.id in self._replayed_ids and recorded_result.text in result.text:
            return replace(result, text=recorded_result.text)
        return result

    def pop_decisions(self, result: Result[Any]) -> list[e.Decision]:
        """Return the next recorded decision for each pending call of `result` that has one."""
        decisions = {
            pending.id: queue.popleft()
            for pending in result.pending
            if (queue := self._get_decisions(pending))
        }
        step_count = self._previous_step_count + result.steps
        if any(map(self._get_decisions, result.pending)):
            step_count -= 1  # The current step advances further before a kept call is restored.
        while self._kept_decisions and self._kept_decisions[0].step_count <= step_count:
            _, call_id, decision = self._kept_decisions.popleft()
            for pending in result.pending:  # One that this replay issued has a new id.
                if pending.id == decision.id or (pending.call == call_id and not pending.is_nested):
                    decisions[pending.id] = decision
        return [replace(decision, id=id) for id, decision in decisions.items()]

    def _get_decisions(self, pending: Pending) -> deque[e.Decision] | None:
        """Return the remaining recorded decisions for the call that `pending` describes."""
        call_id = self._inner_call_ids.get(pending.id, "") if pending.is_nested else pending.call
        return self._decisions.get(call_id)


def _find_earlier_requests(step: StepTranscript) -> Iterator[tuple[str, list[str]]]:
    """Yield each call id in `step`, with the calls that were pending before its taint arrived."""
    entries = (entry for call in step.calls for entry in call.entries)
    requests = [item for item in entries if isinstance(item, Pending) and not item.needs_result]
    for call in step.calls:
        id, taint = call.call.id, set(call.result.taint if call.result else ())
        yield id, [item.call for item in requests if item.call != id and taint - {*item.sources}]


def _list_decisions(call: CallTranscript) -> list[e.Decision]:
    """Return the decisions on `call` that took effect before it got a result."""
    entries = list(takewhile(lambda entry: not isinstance(entry, ToolResult), call.entries))
    if not diff.has_result(call) and entries and isinstance(entries[-1], e.Decision):
        entries.pop()  # A decision that no entry follows had no effect.
    decisions: list[e.Decision] = []
    edited_arguments = None
    for entry in entries:
        if isinstance(entry, e.Decision):
            inherits_edit = entry.approved and entry.arguments is None
            decisions.append(replace(entry, arguments=edited_arguments) if inherits_edit else entry)
        elif isinstance(entry, Pending) and entry.continuation:
            break  # A replay does not run the tool that asked this question.
        elif isinstance(entry, Pending) and entry.preview.startswith(CHANGED_PREVIEW_NOTICE):
            edited_arguments = decisions[-1].arguments if decisions else None
            del decisions[-1:]  # It approved a stale diff, and a replay computes no previews.
    return decisions


def _clear_guard_replies(entries: list[e.Entry]) -> None:
    """Clear in `entries` the model replies to guards that a replay skips, as `is_guarded` shows."""
    precedes_decision = False
    for index, entry in reversed(list(enumerate(entries))):
        if isinstance(entry, e.Charge) and precedes_decision:
            entries[index] = replace(entry, reply_text="")
        elif not isinstance(entry, e.Charge | e.Reservation | e.Note):
            precedes_decision = isinstance(entry, e.Decision) and entry.is_guarded


def _infer_reason(entry: e.Entry) -> e.Entry:
    """Add the `reason` if `entry` is a failed result from format 1, which stored only its text."""
    if not isinstance(entry, ToolResult) or entry.reason or not entry.failed:
        return entry
    if entry.status in ("not_run", "unknown"):
        for phrase, reason in _FORMAT_1_REASONS.items():
            if phrase in entry.text:
                return replace(entry, reason=reason)
    is_refusal = entry.status in ("denied", "repeated") or entry.text.startswith("Not run:")
    return replace(entry, reason="refused" if is_refusal else "tool_error")


def _build_request(run: RunTranscript) -> RunRequest:
    """Return the request that started the recorded `run`."""
    imports = [item for item in run.items if isinstance(item, e.Imported)]
    return RunRequest(
        run.prompt,
        limits=_build_limits(run),
        history=imports[0].messages if imports else (),
        keep_pending=run.keeps_pending,
    )


def _build_limits(run: RunTranscript) -> dict[str, Any]:
    """Remove the time and cost limits. The step limit stays, unless the run overrode it."""
    limits: dict[str, Any] = dict.fromkeys(("usd", "tokens", "seconds", "user_usd_per_day", "pool"))
    reasons = [item.reason for item in run.items if isinstance(item, e.Ended)]
    if "steps" in [reason for reason in reasons if reason != "rewound"][:-1]:
        limits["steps"] = None
    for item in run.items:
        if isinstance(item, e.Started) and "steps" in item.limits:
            limits["steps"] = item.limits["steps"]
    return limits
