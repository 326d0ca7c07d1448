"""Recognize programs, and select which of their many calls the terminal shows."""

from collections import Counter

from loopwright.events import ChildEvent, Event
from loopwright.extensions.code_mode.extension import TOOL_NAME
from loopwright.messages import Call

MAX_SIMILAR_CALLS = 5
"""How many of a program's calls with the same tool and outcome are shown."""


def get_source(call: Call) -> str | None:
    """Return the program that `call` runs, if it runs one."""
    match call.name == TOOL_NAME and call.arguments:
        case {"code": str(source), **others} if not others:
            return source
    return None


def is_program_event(event: ChildEvent) -> bool:
    return event.agent == TOOL_NAME


class CallSampler:
    """Selects the events of one running program: the first calls and failures of each tool."""

    def __init__(self) -> None:
        self._is_shown_by_id: dict[str, bool] = {}
        self._counts = Counter[tuple[str, str]]()  # By tool, and "call" or a failure's status.

    def add_event(self, event: Event) -> bool:
        """Count `event`, and return whether to show it."""
        match event.type:
            case "tool_call":
                if (id := event.call.id) not in self._is_shown_by_id:
                    self._is_shown_by_id[id] = self._count_event(event.call.name, "call")
                return self._is_shown_by_id[id]
            case "tool_result":
                result = event.result
                is_new_failure = result.failed and self._count_event(result.tool, result.status)
                return is_new_failure or self._is_shown_by_id.get(result.call, False)
            case "child" | "progress":
                return self._is_shown_by_id.get(event.call, True)
        return True

    def is_first_omission(self, tool: str) -> bool:
        """Record that a call of `tool` was omitted, and return whether it is the first."""
        self._counts[tool, "omitted"] += 1
        return self._counts[tool, "omitted"] == 1

    def _count_event(self, tool: str, kind: str) -> bool:
        self._counts[tool, kind] += 1
        return self._counts[tool, kind] <= MAX_SIMILAR_CALLS
