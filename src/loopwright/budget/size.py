"""Request sizes in tokens, computed without a tokenizer: an upper bound and an estimate.

No tokenizer produces more than one token per byte. That bound is about four times the real count,
so the provider's own count is used for the prefix that it has already counted.
"""

import functools
import math

import msgspec

from loopwright.messages import Call, Media, Message, Opaque, Reply, ToolResult
from loopwright.models import Model, Request, ToolSpec

_FRAMING_TOKENS = 32  # The maximum that a provider adds around one message, call or tool.
_BYTES_PER_TOKEN = 3
_TYPICAL_IMAGE_TOKENS = 1600
_TYPICAL_BYTES_PER_TOKEN = {"text": _BYTES_PER_TOKEN, "pdf": 30, "audio": 1000, "video": 1000}
_MAX_WINDOW_TOKENS = 10_000_000  # Assumed for a model whose context window is unknown.


class Size(msgspec.Struct, frozen=True, gc=False):
    """The size of a request's input.

    Attributes:
        bytes: The bytes of text, including an allowance for framing.
        estimate: The estimated token count.
        bound: An upper bound on the token count. It is infinite if the request contains a PDF
            that the provider has not counted yet, and at least the context window if it contains
            uncounted audio or video, or the URL of anything but an image.
        counted: Whether the provider has counted a prefix, and with it any hidden prompt.
    """

    bytes: int
    estimate: int
    bound: float
    counted: bool


class _Totals(msgspec.Struct, frozen=True, gc=False):
    text_bytes: int = 0
    file_count: int = 0
    reasoning_tokens: int = 0


_NO_PROVIDER_COUNT = (0, _Totals())

type _Attachment = tuple[Media, bool]  # The flag is True in a tool result.


class _SizeCache:
    """Running totals for the `request` prefix `key`, so that each message is counted once."""

    def __init__(self, request: Request, key: object) -> None:
        self.key = key
        self.messages: tuple[Message, ...] = ()
        text_bytes = _count_text_bytes(request.instructions) + _count_tool_bytes(request.tools)
        schema_bytes = len(msgspec.json.encode(request.output)) if request.output else 0
        self.totals = _Totals(text_bytes + schema_bytes)
        self.files: list[_Attachment] = []
        self.urls: list[_Attachment] = []  # Their content can change, so no count covers them.
        # By model name: the latest reported input tokens, and the totals of that request.
        self.provider_counts: dict[str, tuple[int, _Totals]] = {}

    def add_new_messages(self, request: Request) -> None:
        text_bytes, reasoning_tokens = self.totals.text_bytes, self.totals.reasoning_tokens
        for index in range(len(self.messages), len(request.messages)):
            message = request.messages[index]
            if isinstance(message, Reply):
                is_same_prefix = message.sent == text_bytes and index >= request.prefix_change_index
                if is_same_prefix and (input_tokens := message.usage.input_tokens):
                    totals = _Totals(text_bytes, len(self.files), reasoning_tokens)
                    self.provider_counts[message.model] = (input_tokens, totals)
                if message.usage.output and any(part.native for part in message.parts):
                    reasoning_tokens += message.usage.output  # It may expand to hidden reasoning.
            else:
                for media in message.media:
                    attachments = self.urls if media.url else self.files
                    attachments.append((media, type(message) is ToolResult))
            text_bytes += weigh(message)
        self.messages = request.messages
        self.totals = _Totals(text_bytes, len(self.files), reasoning_tokens)


def weigh(message: Message) -> int:
    """Return the bytes of text in `message`, including an allowance for framing."""
    byte_count = _FRAMING_TOKENS
    if not isinstance(message, Reply):
        return byte_count + _count_text_bytes(message.text) + len(getattr(message, "call", ""))
    for part in message.parts:
        if type(part) is Call:  # Providers render arguments with extra spaces and tags.
            arguments = msgspec.json.encode(part.arguments)
            byte_count += len(arguments) + arguments.count(b",") * 16
            byte_count += len(part.name + part.id) + _FRAMING_TOKENS
        elif type(part) is Opaque:
            byte_count += len(msgspec.json.encode(part.native))
        else:
            byte_count += _count_text_bytes(part.text)  # type: ignore[union-attr]
    return byte_count


def request_bytes(request: Request) -> int:
    """Return the bytes of text in `request`, including an allowance for framing."""
    return _update_size_cache(request).totals.text_bytes


def measure(request: Request, model: Model) -> Size:
    """Return the size of `request` as input to `model`."""
    cache = _update_size_cache(request)
    totals = cache.totals
    counted_tokens, counted_totals = cache.provider_counts.get(model.name) or _NO_PROVIDER_COUNT
    text_bytes = totals.text_bytes - counted_totals.text_bytes
    known_tokens = counted_tokens + totals.reasoning_tokens - counted_totals.reasoning_tokens
    estimate = known_tokens + text_bytes // _BYTES_PER_TOKEN
    token_bound: float = known_tokens + text_bytes
    if cache.urls or totals.file_count > counted_totals.file_count:
        attachments = cache.files[counted_totals.file_count :]
        estimate += sum(_estimate_media_tokens(media) for media, _ in attachments)
        token_bound += _compute_media_bound(attachments + cache.urls, model)
    return Size(totals.text_bytes, estimate, token_bound, counted_tokens > 0)


def _estimate_media_tokens(media: Media) -> int:
    bytes_per_token = _TYPICAL_BYTES_PER_TOKEN.get(media.kind)
    return len(media.data) // bytes_per_token if bytes_per_token else _TYPICAL_IMAGE_TOKENS


def _compute_media_bound(attachments: list[_Attachment], model: Model) -> float:
    token_bound: float = 0
    for media, is_result in attachments:
        if not model.accepts_media(media, is_result):  # No such request is sent.
            continue
        if media.is_unbounded:
            return model.get_max_input_tokens() or _MAX_WINDOW_TOKENS
        if media.kind == "text":
            token_bound += len(media.data) + _count_text_bytes(media.name) + 2 * _FRAMING_TOKENS
        else:
            token_bound += math.inf if media.kind == "pdf" else model.image_tokens
    return token_bound


def _update_size_cache(request: Request) -> _SizeCache:
    cache: _SizeCache | None = request.transport.cache.get(_SizeCache)
    messages = request.messages
    key = request.instructions, request.tools, request.output, request.prefix_change_index
    if (
        cache is None
        or cache.key != key
        or (messages is not cache.messages and messages[: len(cache.messages)] != cache.messages)
    ):
        cache = request.transport.cache[_SizeCache] = _SizeCache(request, key)
    if messages is not cache.messages:
        cache.add_new_messages(request)
    return cache


def _count_text_bytes(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


@functools.lru_cache(maxsize=64)
def _count_tool_bytes(tools: tuple[ToolSpec, ...]) -> int:
    return len(msgspec.json.encode(tools)) + _FRAMING_TOKENS * len(tools)
