"""The `final_answer` tool: its deltas, and its use when a server rejects an output schema."""

from msgspec.json import encode
from msgspec.structs import replace

from loopwright.events import TextEvent
from loopwright.messages import FINAL_ANSWER, Call, Reply, Text, Thinking
from loopwright.models.model import Request, ToolSpec


class AnswerDelta(TextEvent, frozen=True, gc=False):
    """A fragment of the JSON arguments of a `final_answer` call. The runtime consumes it.

    It is a `TextEvent`, so that a hook that withholds text from `Request.emit` withholds it too.

    Attributes:
        is_first: Whether `text` starts the arguments, and replaces any earlier fragments.
        names_by_alias: The property names that the protocol sent under an alias.
    """

    is_first: bool = False
    names_by_alias: dict[str, str] | None = None


def add_answer_tool(request: Request) -> Request:
    """Return `request` with a tool in place of its `output` schema."""
    description = "Give your final answer. Call this once, when the work is done."
    instruction = f"When you have the answer, give it by calling {FINAL_ANSWER}."
    return request.replace(
        instructions=f"{request.instructions}\n\n{instruction}".lstrip(),
        tools=(*request.tools, ToolSpec(FINAL_ANSWER, description, request.output or {})),
        output=None,
    )


def extract_answer(reply: Reply) -> Reply:
    """Return `reply` with the arguments of its answer call as its text, and without that call.

    If `reply` has other calls, the answer is dropped, because it precedes their results.
    """
    answers = [call for call in reply.calls if call.name == FINAL_ANSWER]
    if not answers:
        return reply
    # A signature is not valid in an edited reply.
    parts = [part for part in reply.parts if type(part) is not Thinking and part not in answers]
    if not any(type(part) is Call for part in parts):
        arguments = answers[-1].arguments
        text = answers[-1].raw if arguments is None else encode(arguments).decode()
        parts = [*(part for part in parts if type(part) is not Text), Text(text)]
    return replace(reply, parts=tuple(parts))
