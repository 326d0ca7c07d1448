"""Decodes response bodies: server-sent events, AWS event streams and lenient JSON."""

import codecs
import re
import struct
from base64 import b64decode
from collections.abc import Sequence
from typing import Any

from msgspec import DecodeError
from msgspec.json import Decoder, encode

MAX_JSON_DEPTH = 100
UNTYPED_DECODER: Decoder[Any] = Decoder()

# One data line after an optional event line, which is what almost every event has.
_SIMPLE_EVENT = re.compile(rb"^(?:event:(?! *error\b).*+\n)?data: (\S.*+)\n\n", re.MULTILINE)
_AWS_PRELUDE_BYTES = 12
_AWS_ERROR_HEADER = rb"(?s):(?:exception-type|error-code)\x07..(\w+)"
_JSON_STRING = r'"(?:[^"\\]++|\\.)*+"?'
_CONTROL_ESCAPES = {ord("\n"): "\\n", ord("\r"): "\\r", ord("\t"): "\\t"}
# Group 1 matches an escaped backslash or a valid surrogate pair. The rest is a lone surrogate.
_SURROGATE_ESCAPE = re.compile(
    r"(\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2})|\\ud[89a-f][0-9a-f]{2}", re.IGNORECASE
)


def decode_json[T](decoder: Decoder[T], data: bytes | str) -> T:
    """Decode `data` with `decoder`, replacing invalid UTF-8 and lone surrogates with U+FFFD."""
    try:
        return decoder.decode(data)
    except ValueError:
        text = data if isinstance(data, str) else data.decode(errors="replace")
        return decoder.decode(_SURROGATE_ESCAPE.sub(lambda match: match[1] or "\ufffd", text))


def parse_arguments(text: str) -> dict[str, Any] | None:
    """Return a call's arguments: {} if `text` is blank or null, None if it is not a JSON object."""
    try:
        value = _decode_arguments(text) if text.strip() else None
    except DecodeError, RecursionError:
        return None
    if value is None:
        return {}
    if type(value) is not dict or (len(text) > 2 * MAX_JSON_DEPTH and exceeds_max_depth(value)):
        return None
    return value


def _decode_arguments(text: str) -> Any:
    """Decode `text`, accepting the unescaped line breaks and tabs that models write in strings."""
    try:
        return decode_json(UNTYPED_DECODER, text)
    except DecodeError:
        text = re.sub(_JSON_STRING, lambda match: match[0].translate(_CONTROL_ESCAPES), text)
        return decode_json(UNTYPED_DECODER, text)


def exceeds_max_depth(value: Any) -> bool:
    """Return whether `value` is nested so deeply that storing it could overflow the stack."""
    containers = [value]
    for _ in range(MAX_JSON_DEPTH):
        containers = [
            child
            for parent in containers
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) in (dict, list)
        ]
        if not containers:
            return False
    return True


class SSEDecoder:
    """Splits a body into JSON payloads: one for each server-sent event, or one document.

    `is_stream` is detected from the first byte, because `Content-Type` headers are unreliable.
    """

    def __init__(self) -> None:
        self.is_stream: bool | None = None
        self._buffer = bytearray()
        self._after_cr = False

    def feed_data(self, chunk: bytes) -> Sequence[bytes]:
        """Return the payloads that `chunk` completes."""
        buffer = self._buffer
        if self.is_stream is None:
            chunk = (bytes(buffer) + chunk).removeprefix(codecs.BOM_UTF8).lstrip()
            buffer.clear()
            if codecs.BOM_UTF8.startswith(chunk):
                buffer += chunk
                return ()
            self.is_stream = chunk[0] not in b"{[<"
        if not self.is_stream:
            buffer += chunk
            return ()
        if self._after_cr or b"\r" in chunk:
            remainder = chunk.removeprefix(b"\n") if self._after_cr else chunk
            self._after_cr = chunk.endswith(b"\r")
            chunk = remainder.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if buffer:
            start = len(buffer) - 1
            buffer += chunk
            if buffer.find(b"\n\n", start) < 0:
                return ()
            chunk = bytes(buffer)
        parts = _SIMPLE_EVENT.split(chunk)  # The payloads alternate with any other text.
        remainder = parts.pop()
        if any(parts[::2]) or b"\n\n" in remainder:
            *events, buffer[:] = chunk.split(b"\n\n")
            return [payload for event in events for payload in _parse_event(event)]
        buffer[:] = remainder
        return parts[1::2]

    def flush_buffer(self) -> Sequence[bytes]:
        """Return the remaining payloads: the document, or a final event without its blank line."""
        remainder = bytes(self._buffer)
        return _parse_event(remainder) if self.is_stream else [remainder]


def _parse_event(event: bytes) -> list[bytes]:
    if event.lstrip().startswith(b"{"):  # Gemini aborts a stream with an unframed error object.
        return [event]
    lines, is_error = [], False
    for line in event.split(b"\n"):
        field, _, value = line.partition(b":")
        value = value.strip()
        is_error = is_error or field == b"error" or (field, value) == (b"event", b"error")
        if field in (b"data", b"error") and value:
            lines.append(value)
    if is_error and lines:
        error = lines[0] if lines[-1] == b"[DONE]" else b"\n".join(lines)
        if not error.startswith((b"{", b'"')):
            error = encode(error.decode(errors="replace"))
        return [b'{"error":%b}' % error]
    if all(line == b"[DONE]" or line[:1] + line[-1:] == b"{}" for line in lines):
        return lines  # Separate events, from a server that omits the blank lines.
    return [b"\n".join(lines)]


class AWSEventStreamDecoder(SSEDecoder):
    """Decodes Bedrock's binary event stream. Checksums are ignored, since TLS ensures integrity."""

    def feed_data(self, chunk: bytes) -> Sequence[bytes]:
        if self.is_stream is None:
            self.is_stream = chunk.startswith(b"\0")
        if not self.is_stream:
            return super().feed_data(chunk)
        buffer = self._buffer
        buffer += chunk
        payloads = []
        while len(buffer) >= _AWS_PRELUDE_BYTES:
            frame_size, headers_size = struct.unpack_from(">II", buffer)
            if len(buffer) < frame_size:
                break
            payload_offset = _AWS_PRELUDE_BYTES + headers_size
            body = UNTYPED_DECODER.decode(buffer[payload_offset : max(frame_size - 4, 0)])
            if "bytes" in body:
                payloads.append(b64decode(body["bytes"]))
            else:  # An exception's type is only in the frame's headers.
                match = re.search(_AWS_ERROR_HEADER, bytes(buffer[:payload_offset]))
                error_type = match[1].decode() if match else ""
                payloads.append(encode({"error": {"type": error_type, "error": body}}))
            del buffer[:frame_size]
        return payloads

    def flush_buffer(self) -> Sequence[bytes]:
        return () if self.is_stream else super().flush_buffer()
