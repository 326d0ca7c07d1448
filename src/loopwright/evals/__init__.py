"""Evaluations: run an agent on cases, score the results, and compare them with a baseline.

Write tools:
    Write tools are not executed at any depth, but `as_tool()` sub-agents and code mode's programs
    run. A stub applies to any tool, and also answers a question or an external call. `allow_writes`
    is needed for a tool that calls `ctx.run_child`. A call that leaves a trial `paused` is
    cancelled, so that nobody can approve it later.

    An agent that a tool starts with `run` or `stream` follows the same rules, but its calls and
    cost are not part of the trial. It cannot continue a session from outside an evaluation, or
    queue a run on a fleet. `loopwright eval` refuses `--fleet`, because workers do not stub. To
    apply the rules in a thread, start it with `contextvars.copy_context().run`.

    Only the evaluation can continue a trial's session, or one that a tool's agent created during a
    trial. Continuing it with a resume, an approval or a new prompt raises `ConfigError`, and so
    does continuing a fork of it.

Reruns:
    A named rerun retries only errors. Each reused result has `earlier` set. An agent counts as
    changed if its instructions, models, tools, sub-agents, extensions, limits, `deps`, stubs or
    skill files differ, or the user's functions and globals that they refer to.

    A rerun also reloads each stored trial's instructions and tools, including those of sub-agents
    and handoff specialists, which detects a changed prompt file or MCP tool list. Instructions with
    the current time therefore always count as changed, so pass a fixed time in `deps`. A change in
    what is loaded at run time by an agent that a tool creates or starts is not detected.

Exit codes:
    `loopwright eval` exits with 1 for a pass rate below the minimum or a significant regression, 2
    for invalid input, and 4 if a shared cost limit stopped it.
"""

from loopwright.evals.case_files import read_cases
from loopwright.evals.cases import Case, load_session_cases
from loopwright.evals.comparison import Comparison, compare_reports
from loopwright.evals.evaluation import assert_passes, evaluate
from loopwright.evals.judge import Judge
from loopwright.evals.junit import format_junit
from loopwright.evals.report import CaseResult, Report, TrialResult, read_report
from loopwright.evals.scorers import (
    Trial,
    check_called,
    check_contains,
    check_equals,
    check_fields,
    check_limits,
    check_not_called,
)
from loopwright.evals.tool_calls import ToolCall

__all__ = [
    "Case",
    "CaseResult",
    "Comparison",
    "Judge",
    "Report",
    "ToolCall",
    "Trial",
    "TrialResult",
    "assert_passes",
    "check_called",
    "check_contains",
    "check_equals",
    "check_fields",
    "check_limits",
    "check_not_called",
    "compare_reports",
    "evaluate",
    "format_junit",
    "load_session_cases",
    "read_cases",
    "read_report",
]
