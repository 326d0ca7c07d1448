"""Conversion of a tool's return value to text and media that every provider and store accepts."""

from typing import Any, NamedTuple

from loopwright.messages import Media, clean

EMPTY_TEXT = "(no output)"
MAX_STORED_CHARS = 20_000_000
JSON_SCALAR_TYPES = frozenset({str, int, float, bool, type(None)})


class Content(NamedTuple):
    """A result that is already `text` and `media`. A text file in it stays an attachment."""

    text: str
    media: tuple[Media, ...]


def content_of(value: Any) -> tuple[str, tuple[Media, ...]]:
    """Return the text and media that represent `value` in a tool result.

    Raise `ConfigError` if `value` contains an object whose only representation is its address.
    """
    text, media = (value, ()) if type(value) is str else _convert_value(value)
    if (excess := len(text) - MAX_STORED_CHARS) > 0:
        half_length = MAX_STORED_CHARS // 2
        text = f"{text[:half_length]}\n[{excess} characters were not kept.]\n{text[-half_length:]}"
    return clean(text) if text and not text.isspace() else EMPTY_TEXT, media


def _convert_value(value: Any) -> tuple[str, tuple[Media, ...]]:
    if value is None:
        return "", ()
    if type(value) is Content:
        return value
    if _is_json(value, max_depth=100):
        from pydantic_core import to_json

        try:
            return to_json(value, inf_nan_mode="strings").decode(), ()
        except ValueError:  # A lone surrogate.
            pass
    from loopwright.content.objects import convert_object

    return convert_object(value)


def _is_json(value: Any, max_depth: int) -> bool:
    """Return whether `value` has only exact JSON types, nested to at most `max_depth`."""
    if type(value) is dict and JSON_SCALAR_TYPES.issuperset(map(type, value)):
        value = value.values()
    elif type(value) is not list and type(value) is not tuple:
        return type(value) in JSON_SCALAR_TYPES
    for item in value:
        if type(item) not in JSON_SCALAR_TYPES and not (
            max_depth and _is_json(item, max_depth - 1)
        ):
            return False
    return True
