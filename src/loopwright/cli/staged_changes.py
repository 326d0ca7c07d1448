"""Offers a workspace's staged changes to the user, when the model has answered without doing so."""

from typing import Any

from loopwright.context import Context
from loopwright.extension import Extension, ProceedModel
from loopwright.journal.entries import generate_id
from loopwright.messages import Call, Message, Prompt, Reply, Text, ToolResult
from loopwright.models import Request
from loopwright.result import Result

APPLY_TOOL = "apply_changes"
APPLY_PROMPT = "Apply the staged changes."
_ANSWERS = {"ok": "Applied.", "denied": "The changes are still staged."}
_WRITE_TOOLS = ("write_file", "edit_file", "run_command", "run_python")


def has_unoffered_write(result: Result[Any]) -> bool:
    """Return whether the run in `result` used the workspace after it last offered a diff."""
    tools = [message.tool for message in result.new_messages if type(message) is ToolResult]
    relevant_tools = [tool for tool in tools if tool in (*_WRITE_TOOLS, APPLY_TOOL)]
    return bool(relevant_tools) and relevant_tools[-1] != APPLY_TOOL


def _is_reminder(message: Message) -> bool:
    return type(message) is Prompt and message.source == "workspace"


class ApplyRequest(Extension):
    """Replies to `APPLY_PROMPT` in place of the model, which is called only after an error."""

    async def wrap_model(self, ctx: Context[Any], request: Request, proceed: ProceedModel) -> Reply:
        match [item for item in request.messages[-4:] if not _is_reminder(item)]:
            case [*_, Prompt(text=text)] if text == APPLY_PROMPT:
                return Reply((Call(generate_id("call"), APPLY_TOOL, {}),))
            case [*_, Prompt(text=text), _, ToolResult(status=status)] if text == APPLY_PROMPT:
                if status in _ANSWERS and ctx.agent.output is None:
                    return Reply((Text(_ANSWERS[status]),))
        return await proceed(request)
