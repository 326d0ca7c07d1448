"""The validation and call matching that the converters share. A row is a provider's message."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from loopwright.errors import ConfigError, check_iterable
from loopwright.messages import Call, Message, Prompt, Reply, Text, ToolResult, clean

type Row = dict[str, Any]

DATA_ERRORS = ConfigError, TypeError, ValueError, RecursionError


def build_index_error(index: int, error: Exception) -> ConfigError:
    """Convert `error`, one of `DATA_ERRORS`, to an error that names the message's `index`."""
    return ConfigError(f"messages[{index}] is not valid: {str(error).rstrip('.')}.")


def enumerate_messages(messages: Iterable[Message]) -> Iterator[tuple[int, Message]]:
    """Yield each of `messages` with its index, after checking its type."""
    check_iterable("messages", messages, "a list of messages, such as result.new_messages")
    for index, message in enumerate(messages):
        if not isinstance(message, Message):
            kind = type(message).__name__
            raise ConfigError(
                f"messages[{index}] must be a Prompt, Reply or ToolResult, got {kind}."
            )
        yield index, message


def parse_rows(
    rows: Iterable[Any],
    add_row: Callable[[MessageList, Row], None],
    *,
    origin: str = "",
    markup_prefixes: tuple[str, ...] = (),
) -> list[Message]:
    """Return the messages that `add_row` builds from each of `rows`.

    A row with only a role and text is the same in every format, and is converted here, to a prompt
    or to a reply from `origin`. A user's text that has one of `markup_prefixes` goes to `add_row`.
    """
    if isinstance(rows, Mapping) or hasattr(rows, "model_dump"):
        raise ConfigError(f"messages must be a list of messages, got one {type(rows).__name__}.")
    check_iterable("messages", rows, "a list of dicts or SDK objects")
    message_list = MessageList()
    for index, row in enumerate(rows):
        if type(row) is dict and len(row) == 2 and type(text := row.get("content")) is str:
            role = row.get("role")
            if role == "user" and text and not text.startswith(markup_prefixes):
                message_list.messages.append(Prompt(clean(text)))
                continue
            if role == "assistant" and text:
                message_list.messages.append(Reply((Text(clean(text)),), origin=origin))
                message_list.open_calls.clear()
                continue
        try:
            if not isinstance(data := _convert_to_builtins(row), dict):
                raise TypeError(f"it must be a dict or an SDK object, got {type(row).__name__}")
            add_row(message_list, data)
        except DATA_ERRORS as error:
            raise build_index_error(index, error) from None
    return message_list.messages


def _convert_to_builtins(value: Any) -> Any:
    """Return a copy of `value` in which pydantic models are dicts and strings can be encoded."""
    if isinstance(value, str):
        return clean(value)
    if type(value) is not dict:
        if hasattr(value, "model_dump"):
            value = value.model_dump(by_alias=True, warnings=False)
        if isinstance(value, (list, tuple)):
            return [_convert_to_builtins(item) for item in value]
        if not isinstance(value, Mapping):
            return value
    return {key: _convert_to_builtins(item) for key, item in value.items()}


class MessageList:
    """The `messages` so far, and the `open_calls` of the latest reply, which have no result yet."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.open_calls: list[Call] = []

    def add_reply(self, reply: Reply) -> None:
        self.messages.append(reply)
        self.open_calls = reply.calls

    def add_result(self, result: ToolResult) -> None:
        """Add `result`, with the tool name of the open call that it answers."""
        call = next((call for call in self.open_calls if call.id == result.call), None)
        if call is None:
            raise ValueError(
                f"it has a result for the call {result.call!r:.80}, but the assistant message "
                "before it has no unanswered call with that id"
            )
        self.open_calls.remove(call)
        self.messages.append(replace(result, tool=call.name))


def get_string(data: Row, key: str, default: str | None = None) -> str:
    """Return the string at `key` in `data`. It is required unless there is a `default`."""
    value = default if data.get(key) is None else data[key]
    if not isinstance(value, str):
        raise TypeError(f"{key} must be a string, got {type(value).__name__}")
    return value


def list_parts(content: Any) -> list[Row]:
    """Return `content`, which is null, a string or a list of parts, as a list of parts."""
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not (content is None or isinstance(content, list)):
        raise TypeError(f"content must be a string, a list or null, got {type(content).__name__}")
    items = content or ()
    parts = [{"type": "text", "text": item} if isinstance(item, str) else item for item in items]
    for index, part in enumerate(parts):
        if not (isinstance(part, dict) and isinstance(part.get("type"), str)):
            raise TypeError(f"content[{index}] must be a string, or a dict with a type")
    return parts
