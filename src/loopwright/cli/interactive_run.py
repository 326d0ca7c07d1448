"""Run an agent from a terminal: stream events, prompt for decisions, and handle signals."""

import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import click

from loopwright.agent import Agent
from loopwright.arguments import Input
from loopwright.budget import Budget
from loopwright.cli.decision_prompts import DecisionPrompt, confirm_more_steps
from loopwright.cli.input import attach_terminal
from loopwright.cli.loader import open_deps
from loopwright.cli.options import combine_decorators, json_option, omit_none, start_tracing
from loopwright.cli.pending_calls import WarningFilter, print_pending_call
from loopwright.cli.rendering import EventRenderer, format_call, format_count
from loopwright.cli.saved_options import SaveOptions
from loopwright.cli.session_lookup import Session, add_agent_options
from loopwright.cli.signals import cancel_on_signal
from loopwright.cli.staged_changes import (
    APPLY_PROMPT,
    APPLY_TOOL,
    ApplyRequest,
    has_unoffered_write,
)
from loopwright.cli.terminal import (
    LIMIT_FLAGS,
    ExitCode,
    format_json,
    get_exit_code,
    print_error,
    print_status,
    reserve_stdout,
)
from loopwright.errors import Error
from loopwright.events import Event
from loopwright.folders import cache_folder
from loopwright.messages import Pending
from loopwright.models.errors import ModelError
from loopwright.models.price_cache import enable_cache
from loopwright.result import Halted, Result

_MAX_ADDED_STEPS = 100

# The options of every command that runs an agent. `open_run` takes the last four.
add_run_options = combine_decorators(
    add_agent_options,
    click.option("--no-ask", is_flag=True, help="Pause for approval without prompting."),
    json_option,
    click.option("-q", "--quiet", is_flag=True, help="Show only the output and errors."),
    click.option(
        "-v",
        "--verbose",
        is_flag=True,
        help="Show reasoning, each step's usage, every call and untruncated results.",
    ),
)


@dataclass
class InteractiveRun:
    """Runs `agent` with `deps` in `session` for `renderer`. Public methods return an exit code.

    `can_prompt` allows terminal prompts for pending calls. `is_chat` is true in `loopwright chat`.
    `keep_pending` is passed with each prompt.
    """

    agent: Agent[Any]
    session: Session
    deps: Any
    renderer: EventRenderer
    can_prompt: bool
    budget: Budget  # The saved and explicit limits, for a new prompt.
    keep_pending: bool = False
    is_chat: bool = False
    _warnings: WarningFilter = field(default_factory=WarningFilter)
    _raised_limits: dict[str, Any] = field(default_factory=dict)  # For the current run.
    _prompt_seconds: float = 0.0  # The time that the current run has waited at prompts.

    async def send_prompt(self, prompt: Input, user: str | None = None) -> int:
        agent, self._raised_limits = self.agent, {}
        arguments = omit_none(session=self.session.id, user=user, budget=self.budget)
        events = agent.stream(prompt, deps=self.deps, keep_pending=self.keep_pending, **arguments)
        return await self._run_to_exit(events)

    async def regenerate_answer(self, turn_count: int = 1, by: str | None = None) -> int:
        """Remove the last `turn_count` turns as `by`, and send the first of their prompts again."""
        prompt = await self.agent.store.rewind(self.session.id, turn_count, by=by)
        # Calls that were kept before the removed turns were also kept across this prompt.
        return await replace(self, keep_pending=True).send_prompt(prompt)

    async def resume_session(self, **decisions: Any) -> int:
        events = self._open_resume_stream(decisions)
        return await self._run_to_exit(events, prompts_for_kept_calls=not decisions)

    def _open_resume_stream(self, decisions: dict[str, Any]) -> AsyncGenerator[Event[Any]]:
        # Only explicit limits override a run's.
        budget = Budget(**self.session.options.limits | self._raised_limits)
        return self.agent.resume_stream(self.session.id, deps=self.deps, budget=budget, **decisions)

    async def _run_to_exit(
        self, events: AsyncGenerator[Event[Any]], *, prompts_for_kept_calls: bool = False
    ) -> int:
        """Render `events`, and prompt for decisions between runs, when no lease is held.

        An answer ends the prompts, unless `prompts_for_kept_calls` is true.
        """
        start_time, deferred_ids, self._prompt_seconds = time.monotonic(), set[str](), 0.0
        try:
            result = await self._render_run(events)
            while calls := [call for call in result.pending if call.id not in deferred_ids]:
                is_finished = result.done and not prompts_for_kept_calls
                if is_finished or not (self.can_prompt and attach_terminal()):
                    break
                prompt = DecisionPrompt(self._warnings)
                with self._measure_prompt():
                    prompt.decide_calls(calls)
                decisions, ids = prompt.decisions, {call.id for call in calls}
                # A call whose edit is rejected keeps its id, and must be prompted for again.
                deferred_ids |= ids.difference(prompt.covered_ids, *decisions.values())
                if decisions:
                    result = await self._render_run(self._open_resume_stream(decisions))
        except KeyboardInterrupt as interrupt:
            self.renderer.flush_text()
            print_status(f"\nStopped. To continue: {self._format_resume_command()}", "yellow")
            return get_exit_code(interrupt)
        except Exception as error:
            self.renderer.flush_text()
            self._print_json_outcome(error)
            if not isinstance(error, Error):
                raise
            self._print_failure(error, time.monotonic() - start_time - self._prompt_seconds)
            return get_exit_code(error)
        if result.done:
            self.renderer.print_output(result.output)
        self._print_json_outcome(result)
        self.renderer.print_summary(result, time.monotonic() - start_time - self._prompt_seconds)
        for pending in result.pending:
            prefix = "Still pending: " if result.done else "Paused on "
            self._print_pending(pending, prefix, was_prompted=pending.id in deferred_ids)
        return await self._offer_staged_changes(result) if result.done else ExitCode.PAUSED

    async def _offer_staged_changes(self, result: Result[Any]) -> int:
        """Show the diff of a workspace that `result` left unapplied, or else how to apply it."""
        if not any(tool.name == APPLY_TOOL for tool in self.agent.tools):
            return ExitCode.DONE
        state = await self.agent.store.load_recent_state(result.session)
        notes = state.notes.get("workspace")
        if not (notes and (file_count := notes[-1].data["count"])):
            return ExitCode.DONE
        can_offer = self.can_prompt and not (self.renderer.as_json or result.pending)
        if can_offer and has_unoffered_write(result) and attach_terminal():
            return await self.send_prompt(APPLY_PROMPT)
        arguments = APPLY_PROMPT, "--session", result.session
        command = self.session.location.format_command("run", *arguments)
        hint = f"type: {APPLY_PROMPT}" if self.is_chat else f"run: {command}"
        print_status(
            f"Not applied: {format_count(file_count, 'file')}. To review, {hint}", "yellow"
        )
        return ExitCode.DONE

    @contextlib.contextmanager
    def _measure_prompt(self) -> Iterator[None]:
        start_time = time.monotonic()
        yield
        self._prompt_seconds += time.monotonic() - start_time

    async def _render_run(self, events: AsyncGenerator[Event[Any]]) -> Result[Any]:
        """Render `events`. At the step limit, offer to resume the run with a higher one."""
        while True:
            try:
                return await self._render_events(events)
            except Halted as halt:
                if halt.reason != "steps" or not (self.can_prompt and attach_terminal()):
                    raise
                self.renderer.flush_text()
                used_count = halt.result.steps
                step_count = min(max(used_count, 1), _MAX_ADDED_STEPS)
                with self._measure_prompt():
                    is_confirmed = confirm_more_steps(used_count, step_count)
                if not is_confirmed:
                    raise
            self._raised_limits = {"steps": used_count + step_count}
            events = self._open_resume_stream({})

    async def _render_events(self, events: AsyncGenerator[Event[Any]]) -> Result[Any]:
        with cancel_on_signal():
            async with contextlib.aclosing(events):
                async for event in events:
                    self.renderer.render_event(event)
        assert event.type == "result"
        if not event.result.done:
            self.renderer.flush_text()
        return event.result

    def _print_pending(self, pending: Pending, prefix: str, *, was_prompted: bool) -> None:
        if was_prompted:
            print_status(f"{prefix}{format_call(pending, 60)}", "bold")
        else:
            print_pending_call(pending, self._warnings, prefix)
        format_command = self.session.location.format_command
        if pending.needs_result:
            print_status(f"  {format_command('answer', pending.id, 'TEXT')}")
        else:
            print_status(f"  {format_command('approve', pending.id)}")
        print_status(f"  {format_command('deny', pending.id)}")
        if pending.reason == "interrupted":
            print_status(f"  {format_command('approve', pending.id, '--result', 'TEXT')}")

    def _print_failure(self, error: Error, seconds: float) -> None:
        if isinstance(error, Halted):
            self.renderer.print_summary(error.result, seconds)
        print_error(error)
        if isinstance(error, Halted) and error.reason in LIMIT_FLAGS:
            print_status(f"To continue: {self._format_resume_command(LIMIT_FLAGS[error.reason])}")
        elif isinstance(error, ModelError) and error.retryable:
            print_status(f"To continue: {self._format_resume_command()}")

    def _format_resume_command(self, flags: str = "") -> str:
        if self.is_chat and not flags:
            return "!resume"
        return self.session.location.format_command("resume", self.session.id, *flags.split())

    def _print_json_outcome(self, outcome: Result[Any] | Exception) -> None:
        if self.renderer.as_json:
            from loopwright.batch import build_outcome

            text = format_json(build_outcome(outcome, self.session.id))
            print(text, file=self.renderer.stdout, flush=True)


@contextlib.asynccontextmanager
async def open_run(
    session: Session, *, no_ask: bool, keep_pending: bool = False, **display_flags: bool
) -> AsyncIterator[InteractiveRun]:
    """Open the agent and deps of `session`, with `display_flags`. `no_ask` disables prompts.

    `keep_pending` is as for `Agent.run`.
    """
    with reserve_stdout() as stdout:
        start_tracing()
        enable_cache(cache_folder() / "prices.json")
        agent, resolved_options = session.build_agent()
        if agent.store.database.durable:
            saver = SaveOptions(session.location.kind, resolved_options)
            agent = agent.replace(extensions=[*agent.extensions, saver])
        if any(tool.name == APPLY_TOOL for tool in agent.tools):
            agent = agent.replace(extensions=[*agent.extensions, ApplyRequest()])
        renderer = EventRenderer(stdout, **display_flags)
        budget = Budget(**resolved_options.limits)
        async with open_deps(resolved_options.deps) as deps:
            yield InteractiveRun(agent, session, deps, renderer, not no_ask, budget, keep_pending)
