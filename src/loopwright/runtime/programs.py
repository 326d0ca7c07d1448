"""The tool calls of a program. They have a session of their own, as a sub-agent's do.

Each step of that session is a reply with the calls that the program awaits together, followed by
their results. So they take the same pipeline as the model's calls, and a rerun reads them back.
"""

import asyncio
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from loopwright.content import Content
from loopwright.context import Program, ProgramStep
from loopwright.errors import ToolError
from loopwright.events import Event
from loopwright.journal.entries import Ended, Setup, Started, encode, now
from loopwright.journal.recovery import close_calls, format_writes
from loopwright.messages import Call, Prompt, Reply, Text, ToolResult, clean
from loopwright.runtime.approval import MAX_APPROVER_CALLS, add_pending_call, request_approvals
from loopwright.runtime.model_call import check_for_stop
from loopwright.runtime.run import Run, RunLocals
from loopwright.runtime.scheduler import AbortRun, CallDeferred, ToolExecution
from loopwright.runtime.subagents import (
    ChildEventQueue,
    find_answer_links,
    inherit_trust,
    open_child_writer,
)
from loopwright.runtime.tool_calls import process_calls
from loopwright.secret_patterns import mask_secrets
from loopwright.store.writer import JournalWriter


class _ProgramEventQueue(ChildEventQueue):
    """Forwards events that have already passed the hooks of the run that they are forwarded to."""

    def put(self, event: Event) -> None:
        if self.parent.events:
            self.parent.events.put(self.wrap_event(event))


class _Journal:
    """The `ProgramJournal` of `run`, whose calls' ids start with `id_prefix`."""

    def __init__(self, run: Run, id_prefix: str) -> None:
        self._run, self._id_prefix = run, id_prefix
        self.session = run.state.session
        self.last_timestamp = now()

    def read_clock(self) -> float:
        self.last_timestamp = now()
        return self.last_timestamp

    async def sleep_until(self, timestamp: float) -> None:
        await asyncio.sleep(timestamp - now())

    def list_steps(self) -> list[ProgramStep]:
        state, results = self._run.state, self._run.state.all_results
        replies = (item for item in state.history if type(item) is Reply and item.calls)
        return [
            ProgramStep(reply.at, reply.calls, [results[call.id] for call in reply.calls])
            if not (state.calls and reply is state.reply)
            else ProgramStep(reply.at, reply.calls, None)
            for reply in replies
        ]

    def add_step(self, timestamp: float, calls: Sequence[tuple[str, dict[str, Any]]]) -> None:
        state = self._run.state
        parts = tuple(
            Call(f"{self._id_prefix}_{number}", name, arguments)
            for number, (name, arguments) in enumerate(calls, len(state.all_results) + 1)
        )
        self._run.writer.add(Reply(parts, at=timestamp, taint=state.taint))

    async def finish_step(self) -> list[ToolResult]:
        run, state = self._run, self._run.state
        try:
            while state.calls:
                if run.events and run.events.buffer:
                    await run.events.wait_until_drained()
                check_for_stop(run)
                await process_calls(run, state.calls.values())
                if state.calls and not await request_approvals(run):
                    raise CallDeferred
        except Exception as error:  # The call stays open, so a resume continues the program.
            raise AbortRun(error) from None
        assert state.reply
        return [state.results[call.id] for call in state.reply.calls]

    def list_edits(self) -> list[str]:
        return [
            f"[A person changed the arguments of a call of {call.name} to {arguments:.500}.]"
            for call in self._run.state.edited_calls
            if (arguments := mask_secrets(encode(call.arguments).decode()))
        ]


async def run_program(parent: Run, call: Call | None, source: str, execute: Program) -> Content:
    """Return the result of `execute`, which runs the program `source` in `call` of `parent`."""
    execution = parent.locals.scheduler.find_execution(call)
    if execution is None or parent.is_program:
        raise ToolError("A program requires an active tool call, outside any other program.")
    record = parent.state.calls[execution.call.id]
    session = parent.state.get_child_session(execution.call.id)
    execution.child_sessions = (session,)
    try:
        async with open_child_writer(parent, execution, session) as writer:
            run = _start_run(parent, execution, writer, source)
            return await _record_execution(run, execution, execute, _Journal(run, record.first_id))
    except ToolError as error:
        if record.child_writes:
            error.args = (f"{error}\n{format_writes(record)}",)
        raise
    except Exception as error:  # Such as a store error. The program has not failed.
        raise AbortRun(error) from None


def _start_run(parent: Run, execution: ToolExecution, writer: JournalWriter, source: str) -> Run:
    """Return the run of `source` on `writer`. It shares all but its journal with `parent`."""
    call_id, state, run_locals = execution.call.id, writer.state, RunLocals()
    run_locals.scratch = parent.scratch
    name, events = execution.call.name, None
    if parent.events:
        events = _ProgramEventQueue(parent, name, state.session, call_id)
    run = replace(
        parent,
        writer=writer,
        state=state,
        events=events,
        locals=run_locals,
        parent=parent,
        parent_call_id=call_id,
        is_program=True,
    )
    decisions = parent.state.calls[call_id].child_decisions
    writer.extend([decisions[pending.id] for pending in state.pending if pending.id in decisions])
    writer.add(Started(name, resumed=state.prompted_run is not None, at=now(), is_program=True))
    if state.prompted_run is None:
        writer.add(Prompt(clean(source), at=now()))
    if state.setup != (setup := Setup(run.config.name, "", (), "")):  # Approvals name the agent.
        writer.add(setup)
    inherit_trust(run, parent)
    return run


async def _record_execution(
    run: Run, execution: ToolExecution, execute: Program, journal: _Journal
) -> Content:
    """Call `execute` with `journal` for `execution`, and record in `run` how it ended."""
    assert run.parent
    parent, state, ended = run.parent, run.state, Ended("halted", "cancelled")
    try:
        content = await execute(journal)
        reply = Reply((Text(content.text),), at=journal.last_timestamp, taint=state.taint)
        run.writer.add(reply)
        if state.taint:
            execution.links += await find_answer_links(run, reply)
        results = state.all_results.values()
        execution.has_exception_text = any(result.has_exception_text for result in results)
        ended = Ended("done")
        return content
    except ToolError as error:
        run.writer.extend(close_calls(state, "program_failed"))
        ended = Ended("failed", "ToolError", str(error)[-1000:])
        raise
    except CallDeferred:
        ended = Ended("paused")
        for pending in state.pending:
            pending = replace(pending, session=parent.state.session, call=execution.call.id)
            add_pending_call(parent, replace(pending, from_program=True))
            if run.middleware.approver:  # It has already been asked.
                parent.locals.approver_call_counts[pending.id] = MAX_APPROVER_CALLS
        raise
    except AbortRun as signal:
        ended = Ended("failed", type(signal.error).__name__)
        raise
    finally:
        await run.locals.scheduler.cancel_calls()
        seconds = round(asyncio.get_running_loop().time() - run.locals.start_time, 3)
        run.writer.add(replace(ended, seconds=seconds, at=now()))
