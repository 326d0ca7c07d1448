"""The lossless JSON format of a history."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from loopwright.errors import ConfigError, check_iterable
from loopwright.history.rows import DATA_ERRORS, build_index_error, enumerate_messages
from loopwright.journal.entries import encode
from loopwright.messages import Message

VERSION = 1

type StoredJSON = str | bytes | Mapping[str, Any]


class _Document(msgspec.Struct):
    version: int
    messages: list[msgspec.Raw] | msgspec.UnsetType = msgspec.UNSET


_decode_documents = msgspec.json.Decoder(_Document).decode_lines
_decode_message = msgspec.json.Decoder(Message).decode


def to_json(messages: Iterable[Message]) -> str:
    """Return `messages` as one line of versioned JSON, with their signatures, media and taint.

    Every reply carries the taint of the earlier messages, so trimming a history preserves its
    taint.
    """
    encoded_messages = []
    for index, message in enumerate_messages(messages):
        try:
            encoded_messages.append(msgspec.Raw(encode(message)))
        except DATA_ERRORS as error:
            raise build_index_error(index, error) from None
    return encode(_Document(VERSION, encoded_messages)).decode()


def from_json(data: StoredJSON | Iterable[StoredJSON]) -> list[Message]:
    """Return the messages in `data`: the output of `to_json`, or several outputs in order.

    Several outputs may be in an iterable, or concatenated. Each may have been decoded to a dict.

    An output may also be bytes.
    """
    rows = [data] if isinstance(data, str | bytes | Mapping) else data
    check_iterable("data", rows, "the output of to_json, or a list of such outputs")
    messages: list[Message] = []
    for row_index, row in enumerate(rows):
        for encoded_message in _parse_row("data" if row is data else f"data[{row_index}]", row):
            try:
                messages.append(_decode_message(encoded_message))
            except DATA_ERRORS as error:
                raise build_index_error(len(messages), error) from None
    return messages


def _parse_row(name: str, row: StoredJSON) -> list[msgspec.Raw]:
    """Return the encoded messages in `row`, which errors call `name`."""
    messages = []
    try:
        for document in _decode_documents(row if isinstance(row, str | bytes) else encode(row)):
            if document.version != VERSION:
                hint = "Upgrade loopwright to read a newer version"
                raise ValueError(f"version must be {VERSION}, got {document.version}. {hint}")
            if document.messages is msgspec.UNSET:
                raise ValueError("it has no messages field")
            messages += document.messages
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(f"{name} is not valid output of to_json: {error}.") from None
    return messages
