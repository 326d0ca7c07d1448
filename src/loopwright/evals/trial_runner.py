"""One trial: run a case with stubbed writes, and score the result."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from loopwright import arguments, threads
from loopwright.agent import LIVE_EXECUTORS, Agent
from loopwright.batch import build_outcome, is_fatal_error
from loopwright.budget import Budget
from loopwright.errors import ConfigError, SessionBusy, UnknownSession
from loopwright.evals.cases import Case, convert_to_json
from loopwright.evals.judge import Verdict, build_judge_request
from loopwright.evals.report import TrialResult, TrialStatus, add_costs
from loopwright.evals.scorers import Scorer, Trial
from loopwright.evals.stubs import StubPolicy
from loopwright.evals.tool_calls import load_tool_calls
from loopwright.history.transcript import build_transcript
from loopwright.journal.entries import Ended, Entry, Note, now
from loopwright.messages import clean
from loopwright.result import Halted, Result
from loopwright.runtime.executor import ToolOutput, format_exception

_RUN_KEY = "eval"
_FAILURE_NOTE = "eval_failure"
_SHARED_LIMITS = {"pool_usd": "The shared cost limit", "user_usd": "The user's daily cost limit"}


class TrialRunner(NamedTuple):
    """Runs `agent` with `deps` and `budget`, and applies `scorers` and `judges`, by fingerprint.

    `stub_outputs` and `allowed_writes` configure the `StubPolicy`. `is_resumed` is false if no
    trial has a session yet.
    """

    agent: Agent[Any]
    deps: Any
    budget: Budget
    scorers: Sequence[Scorer]
    judges: Mapping[str, Agent[Verdict]]
    stub_outputs: Mapping[str, ToolOutput]
    allowed_writes: Sequence[str]
    is_resumed: bool

    async def run_trial(self, case: Case, session: str) -> TrialResult:
        """Run or resume `case` in `session`. Raise only an error that every trial would get."""
        store, earlier_entries = self.agent.store, []
        if self.is_resumed:
            earlier_entries = await self._load_entries(session)
        for entry in earlier_entries:
            if isinstance(entry, Note) and entry.name == _FAILURE_NOTE:
                return TrialResult(**entry.data, session=session, earlier=True)
        try:
            result = await self._run_case(case, session)
        except Halted as halt:
            return await self._record_failure(halt.result, *_describe_error(halt, self.agent))
        except Exception as error:
            status, cause = _describe_error(error, self.agent)
            failure = TrialResult(status=status, cause=cause, session=session)
            with contextlib.suppress(UnknownSession):
                info = await store.info(session)
                failure = replace(failure, steps=info.steps, cost=info.cost)
            return failure
        if not result.done:
            calls = ", ".join(f"{call.tool} ({call.reason})" for call in result.pending)
            cause = f"The run paused for {calls}. A tool with a stub does not pause."
            return await self._record_failure(result, "paused", cause)

        entries = await store.entries(session)
        calls_made = await load_tool_calls(store, build_transcript(entries)[0])
        seconds = _sum_seconds(entries)
        trial = Trial(case, session, result.output, calls_made, result.steps, result.cost, seconds)
        status, cause, judge_cost = await self._score_trial(trial)
        return TrialResult(
            status=status,
            session=session,
            cause=clean(cause),
            output=convert_to_json(result.output),
            steps=result.steps,
            seconds=seconds,
            cost=result.cost,
            judge_cost=judge_cost,
            earlier=len(entries) == len(earlier_entries),
        )

    async def _load_entries(self, session: str) -> list[Entry]:
        try:
            return await self.agent.store.entries(session)
        except UnknownSession:
            return []

    async def _run_case(self, case: Case, session: str) -> Result[Any]:
        policy = StubPolicy(self.stub_outputs, self.allowed_writes, case.recorded_writes)
        options = {"session": session, "key": _RUN_KEY, "budget": self.budget}
        request = arguments.build_start_request(case.prompt, options)
        return await policy.run_agent(
            self.agent, request, session, LIVE_EXECUTORS, user=case.user, deps=self.deps
        )

    async def _record_failure(
        self, result: Result[Any], status: TrialStatus, cause: str
    ) -> TrialResult:
        """Return the failure of `result` with `status` and `cause`, and store it if it is final."""
        store, session = self.agent.store, result.session
        entries = await self._load_entries(session)
        fields: dict[str, Any] = {"status": status, "cause": clean(cause), "steps": result.steps}
        fields |= {"cost": result.cost, "seconds": _sum_seconds(entries)}
        if entries and status != "incomplete":
            async with store.edit(session) as writer:  # A rerun must not give it another attempt.
                writer.add(Note(_FAILURE_NOTE, fields, at=now()))
        if entries and result.pending and status != "incomplete":
            await store.cancel(session, by="eval")  # Nobody can continue a trial's session.
        return TrialResult(**fields, session=session)

    async def _score_trial(self, trial: Trial) -> tuple[TrialStatus, str, float | None]:
        """Return the status of `trial`, the cause of its failure, and the cost of its judges."""
        causes, costs = [], list[float | None]()
        for scorer in self.scorers:
            name = getattr(scorer, "__name__", type(scorer).__name__)
            try:
                verdict = await threads.call(scorer, trial)
            except AssertionError as error:
                verdict = f"{name}: {format_exception(error):.500}"
            except Exception as error:
                return "error", f"The scorer {name} raised {format_exception(error):.500}", 0.0
            if not isinstance(verdict, bool | str):
                actual = type(verdict).__name__
                return "error", f"The scorer {name} must return a bool or str, got {actual}.", 0.0
            if verdict is not True:
                causes.append(verdict or f"The scorer {name} returned {verdict!r}.")
        for fingerprint, judge in self.judges.items():
            if causes:  # The trial has failed, so a verdict would only add cost.
                break
            prompt, session = build_judge_request(trial, fingerprint)
            try:
                result = await judge.run(
                    prompt, session=session, user=trial.case.user, key=_RUN_KEY, budget=self.budget
                )
            except Exception as error:
                status, cause = _describe_error(error, judge)
                with contextlib.suppress(UnknownSession):
                    costs.append((await judge.store.info(session)).cost)
                status = "incomplete" if status == "incomplete" else "error"
                return status, f"The judge gave no verdict. {cause}", add_costs(costs)
            costs.append(result.cost)
            if not result.output.passed:
                causes.append(f"Judge: {result.output.reason:.500}")
        return "failed" if causes else "passed", " ".join(causes), add_costs(costs)


def _describe_error(error: Exception, agent: Agent[Any]) -> tuple[TrialStatus, str]:
    """Return the status and cause for `error` of `agent`. Raise it if every trial would get it."""
    if isinstance(error, Halted):
        if limit := _SHARED_LIMITS.get(error.reason):
            return "incomplete", f"{limit} does not cover another reply."
        return "halted", str(error)
    is_unpriced = isinstance(error, ConfigError) and error.parameter in ("price", "max_tokens")
    if is_unpriced or isinstance(error, SessionBusy) or is_fatal_error(error, agent):
        raise error
    return "error", clean(build_outcome(error, "").error)


def _sum_seconds(entries: Sequence[Entry]) -> float:
    return round(sum(entry.seconds for entry in entries if isinstance(entry, Ended)), 3)
