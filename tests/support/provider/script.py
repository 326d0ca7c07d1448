"""The item types of a provider script."""

import json
import threading
from dataclasses import dataclass, field

from loopwright.messages import Usage


@dataclass
class ToolUse:
    """A tool call. String `arguments` are sent verbatim. If `id` is None, one is generated."""

    name: str
    arguments: dict | str = field(default_factory=dict)
    id: str | None = None

    @property
    def json(self):
        return self.arguments if isinstance(self.arguments, str) else json.dumps(self.arguments)


@dataclass
class Turn:
    """A reply.

    Attributes:
        calls: `ToolUse` objects, or tuples of their fields.
        thinking: Sent with a signature. "" sends only the signature.
        stop: `end`, `length`, `refusal` or `pause`, mapped to the protocol's value, or a raw value.
        usage: Reported instead of the counted tokens.
        search: Whether the reply starts with a provider-side web search.
        delay: Seconds before the response starts.
        chunk_delay: Seconds before each call and before the final events of a stream.
        finish_event: If not None, the final events of a stream are sent only after it is set.
        fault: How the reply fails before its final events: `cut` drops the connection, `eof`
            ends the body cleanly, `error` sends an error inside the 200, `silent` hangs, and
            `pings` hangs while sending keep-alives.
    """

    text: str = ""
    calls: list = field(default_factory=list)
    thinking: str | None = None
    stop: str = "end"
    usage: Usage | None = None
    search: bool = False
    delay: float = 0
    chunk_delay: float = 0
    fault: str = ""
    finish_event: threading.Event | None = None

    def __post_init__(self):
        self.calls = [item if isinstance(item, ToolUse) else ToolUse(*item) for item in self.calls]


@dataclass
class ErrorResponse:
    """An HTTP error."""

    status: int = 500
    message: str = "Scripted failure."
    code: str = ""
    retry_after: float | None = None
    headers: dict = field(default_factory=dict)
    delay: float = 0


@dataclass
class RawResponse:
    """A response body as bytes, or as a list of chunks sent `chunk_delay` seconds apart."""

    data: bytes | list
    status: int = 200
    headers: dict = field(default_factory=dict)
    chunk_delay: float = 0
    delay: float = 0


def call(name, /, **arguments):
    """Return a turn that calls the tool `name`, like `loopwright.testing.call`."""
    return Turn(calls=[ToolUse(name, arguments)])
