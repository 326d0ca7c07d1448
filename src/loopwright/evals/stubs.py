"""The policy that keeps write tools from executing in an evaluation."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from loopwright.config import AgentConfig
from loopwright.content import content_of
from loopwright.context import Context
from loopwright.errors import ConfigError
from loopwright.evals.tool_calls import ToolCall, parse_json
from loopwright.journal.entries import Decision, now
from loopwright.journal.run_request import RunRequest
from loopwright.messages import Pending
from loopwright.result import Result
from loopwright.runtime.executor import ToolOutput, invoke_tool
from loopwright.runtime.run import Executors
from loopwright.runtime.runner import run_agent, trial_run_function
from loopwright.runtime.scheduler import ToolLock
from loopwright.tools import Tool
from loopwright.tools.toolbox import legal_name

STUB_NOTE = "eval_stub"
_DEFAULT_OUTPUT = ToolOutput("ok", "OK", is_text=True)
_MAX_RESUMES = 1000


def build_stub_outputs(stubs: Mapping[str, Any]) -> dict[str, ToolOutput]:
    """Return the output for each value of `stubs`, by the tool name that the model uses."""
    outputs = {}
    for name, value in stubs.items():
        if callable(value):
            raise ConfigError(f"The stub of {name} must be a result, got a function.")
        text, media = content_of(value)
        outputs[legal_name(name)] = ToolOutput("ok", text, "", media, isinstance(value, str))
    return outputs


class StubPolicy(NamedTuple):
    """Replaces the tools in `outputs`, and each write that matches none of `allowed_patterns`.

    `invoke_tool` is the run's executor, which sub-agents, handoffs and programs inherit. An
    extension would not reach sub-agents, and would precede validation.
    """

    outputs: Mapping[str, ToolOutput]
    allowed_patterns: Sequence[str]
    recorded_writes: Sequence[ToolCall]

    async def run_agent(
        self,
        config: AgentConfig[Any],
        request: RunRequest,
        session: str | None,
        executors: Executors,
        **options: Any,
    ) -> Result[Any]:
        """Call the runtime's `run_agent` with these arguments, and resume each stubbed call.

        The policy also applies to any other agent that the run's code starts.
        """
        executors = executors._replace(invoke_tool=self.invoke_tool, is_trial=True)
        with trial_run_function.set(self.run_agent):
            for _ in range(_MAX_RESUMES):
                result = await run_agent(config, request, session, executors, **options)
                if not (decisions := list(filter(None, map(self.decide_call, result.pending)))):
                    break
                session = result.session
                request = RunRequest(decisions=decisions, limits=request.limits)
        return result

    async def invoke_tool(
        self, tool: Tool, ctx: Context[Any], values: dict[str, Any], lock: ToolLock | None
    ) -> ToolOutput:
        name = legal_name(tool.name)
        is_exempt = tool.read_only or tool.runs_program or tool.runs_agent
        if not self._has_stub(name) and (is_exempt or self._is_allowed(name)):
            return await invoke_tool(tool, ctx, values, lock)
        ctx.note(STUB_NOTE, {"tool": name, "executed": False})
        arguments = ctx.call.arguments if ctx.call else None
        for call in self.recorded_writes:
            if (call.tool, call.arguments) == (name, arguments):
                is_text = not isinstance(parse_json(call.result), dict | list)
                return ToolOutput("ok", call.result, is_text=is_text)
        return self.outputs.get(name, _DEFAULT_OUTPUT)

    def decide_call(self, pending: Pending) -> Decision | None:
        """Return the decision on `pending` if it cannot execute, or None to leave it pending."""
        if pending.needs_result:
            if (output := self.outputs.get(pending.tool)) is None:
                return None
            text, is_text = output.text, output.is_text
            return Decision(pending.id, False, "eval", result=text, at=now(), is_text=is_text)
        # An interrupted call is a write, so it was stubbed unless it is allowed.
        was_stubbed = pending.reason == "interrupted" and not self._is_allowed(pending.tool)
        if was_stubbed or self._has_stub(pending.tool):
            return Decision(pending.id, True, "eval", at=now())
        return None

    def _has_stub(self, name: str) -> bool:
        is_recorded = any(call.tool == name for call in self.recorded_writes)
        return name in self.outputs or (is_recorded and not self._is_allowed(name))

    def _is_allowed(self, name: str) -> bool:
        patterns = self.allowed_patterns
        return any(fnmatchcase(name, item) or name == legal_name(item) for item in patterns)
