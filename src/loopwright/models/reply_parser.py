"""The incremental reply parser that the protocols share. It does no I/O."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, ClassVar

from msgspec import Meta
from msgspec.json import decode, encode
from msgspec.structs import replace

from loopwright.content.python_literal import convert_python_literal
from loopwright.events import TextEvent, ThinkingEvent
from loopwright.messages import (
    FINAL_ANSWER,
    Billing,
    Call,
    Citation,
    Opaque,
    Part,
    Reply,
    StopReason,
    Text,
    Thinking,
    Usage,
)
from loopwright.models.answer_tool import AnswerDelta
from loopwright.models.errors import ModelError
from loopwright.models.model import Request
from loopwright.models.transport.decoding import SSEDecoder, exceeds_max_depth, parse_arguments

type TokenCount = Annotated[int, Meta(ge=0, le=2**40)] | None  # None if it was not reported.

_MAX_BLOCKS = 5000
_MAX_UNTRUSTED_TOOLS = 100
_STANDARD_TIERS = ("", "auto", "default", "standard", "on_demand", "unspecified")
_PARSE_ERRORS = (ValueError, TypeError, LookupError, AttributeError, RecursionError)
_JSON_DELIMITER = re.compile(r'["{}\\]')
# Provider-side tools that read no external content.
_TRUSTED_TOOL = (
    r"(\w+_)?code_(execution|interpreter)|tool_search\w*|advisor|image_generation|python"
)


class Block:
    """A reply part of type `kind` that is still being received, with `native` and `citations`."""

    id = name = ""
    native: dict[str, Any] | None = None
    citations: tuple[Citation, ...] = ()
    names_by_alias: dict[str, str] | None = None  # For arguments whose keys are aliases.
    is_commentary = False
    is_closed = False  # Whether the protocol has marked the end of the block.
    server_parsed = False  # Whether the server parsed the arguments, which hides their truncation.
    _scanned_count = _depth = _scan_offset = 0
    _in_string = _is_balanced = False

    def __init__(self, kind: type[Part]) -> None:
        self.kind = kind
        self.fragments: list[str] = []  # Text deltas, or the JSON text of a call's arguments.

    def append_arguments(self, arguments: Any) -> None:
        """Append `arguments`, which is JSON text or, from some servers, a decoded value."""
        if type(arguments) is str:
            if arguments:
                self.fragments.append(arguments)
        elif arguments is not None:
            self.fragments.append(encode(arguments).decode())
            self.server_parsed = True

    def reset_arguments(self) -> None:
        self.fragments = []
        self._scanned_count = self._depth = self._scan_offset = 0
        self._in_string = self._is_balanced = self.server_parsed = False

    def is_balanced(self) -> bool:
        """Return whether the arguments' outer brace is closed. Each fragment is scanned once."""
        for fragment in self.fragments[self._scanned_count :]:
            for match in _JSON_DELIMITER.finditer(fragment):
                if match.start() < self._scan_offset:
                    continue
                if match[0] == "\\":
                    self._scan_offset = match.end() + 1
                elif match[0] == '"':
                    self._in_string = not self._in_string
                elif not self._in_string:
                    self._depth += 1 if match[0] == "{" else -1
                    self._is_balanced = self._depth == 0
            self._scan_offset = max(0, self._scan_offset - len(fragment))
        self._scanned_count = len(self.fragments)
        return self._is_balanced

    def build_part(self) -> Part:
        text = "".join(self.fragments)
        if self.native and exceeds_max_depth(self.native):
            raise ValueError("a block is nested too deeply")
        if self.kind is Call:
            if type(self.id) is not str or type(self.name) is not str:
                raise TypeError("a call's id or name is not a string")
            arguments = parse_arguments(text)
            if arguments is None:
                arguments = _parse_wrapped_arguments(text.strip())
            raw = text if arguments is None else ""
            name = self.name.partition("<|")[0]  # vLLM can leave gpt-oss's next token in a name.
            return Call(self.id, name, arguments, raw, self.native or None)
        if self.kind is Opaque:
            return Opaque(self.native or {})
        if self.kind is Thinking:
            return Thinking(text, self.native or None)
        return Text(text, self.native or None, self.citations, self.is_commentary)


class ReplyParser:
    """Parses the response to `request` with `decoder`. Any input yields `Reply` or `ModelError`.

    Call `feed_data` with each chunk, then `build_reply`. A subclass implements `parse_payloads`,
    which sets `stop_reason` and `usage`, and sets `done` at the final event.
    """

    STOP_REASONS: ClassVar[Mapping[str, StopReason]]

    done = False
    stop_reason = ""
    refusal = ""
    usage = Usage()
    max_tokens: int | None = None  # The output limit that was sent. It is set when the body ends.
    request_id = response_id = served_model = ""
    billing: Billing | None = None
    is_tier_requested = False  # If so, a standard tier or speed also changes the expected price.
    untrusted_tools: tuple[str, ...] = ()
    _next_block_index = 0  # The first block that `handle_idle` has not processed.
    _empty_call: Block | None = None  # Remembered so that it is not parsed again on each chunk.
    _answer_block: Block | None = None  # The latest `final_answer` call.
    _answer_fragments: list[str] | None = None  # Its list, which a protocol replaces to restart it.
    _answer_index = 0  # The first of those fragments that has not been emitted.

    def __init__(self, request: Request, decoder: SSEDecoder) -> None:
        self.request = request
        # `emit` is None while a protocol buffers text, and is otherwise `emit_output`.
        self.emit = self.emit_output = request.emit
        self.decoder = decoder
        self.blocks: list[Block] = []
        self.blocks_by_key: dict[Any, Block] = {}  # By the index, id or kind that a delta names.

    def parse_payloads(self, payloads: Sequence[bytes]) -> None:
        raise NotImplementedError

    def is_complete(self) -> bool:
        """Return whether the body, which has ended, contained a complete reply."""
        return self.done

    def finalize_blocks(self) -> None:
        """Apply the protocol's final changes to `blocks`, after the body has ended."""

    def feed_data(self, chunk: bytes) -> None:
        try:
            if self.request.streams_answer:
                self._parse_with_answer_deltas(chunk)
            elif not self.done:
                self.parse_payloads(self.decoder.feed_data(chunk))
            return
        except _PARSE_ERRORS as error:
            parse_error = _build_parse_error(error)
        raise parse_error  # Outside the handler, so that unredacted data is not in its context.

    def _parse_with_answer_deltas(self, chunk: bytes) -> None:
        """Parse `chunk`, and emit what each of its payloads adds to a `final_answer` call."""
        for payload in () if self.done else self.decoder.feed_data(chunk):
            self.parse_payloads((payload,))
            if self.done:
                return
            if self.blocks and self.blocks[-1].name == FINAL_ANSWER:
                self._answer_block = self.blocks[-1]
            if (block := self._answer_block) and not block.is_closed and self.request.emit:
                start = self._answer_index if block.fragments is self._answer_fragments else 0
                self._answer_fragments, self._answer_index = block.fragments, len(block.fragments)
                if text := "".join(block.fragments[start:]):
                    self.request.emit(
                        AnswerDelta(text, is_first=not start, names_by_alias=block.names_by_alias)
                    )

    def handle_idle(self) -> None:
        """Pass each newly completed call to `on_call`, so that read-only tools can start early."""
        on_call, blocks = self.request.transport.on_call, self.blocks
        while on_call and not self.stop_reason and self._next_block_index < len(blocks):
            block = blocks[self._next_block_index]
            if block.kind is Call:
                is_last = block is blocks[-1]
                is_known_empty = is_last and block is self._empty_call
                if is_known_empty or not (block.is_closed or block.is_balanced()):
                    return
                try:
                    call = block.build_part()
                except _PARSE_ERRORS:
                    call = None
                if not isinstance(call, Call) or call.arguments is None or not call.name:
                    self._next_block_index = _MAX_BLOCKS  # No later call may start before this one.
                    return
                if is_last and not call.arguments:  # `max_tokens` may have truncated them.
                    self._empty_call = block
                    return
                on_call(call)
            self._next_block_index += 1

    def build_reply(self, origin: str, max_tokens: int | None) -> Reply:
        """Return the reply of `origin` after the body ends. `max_tokens` is the limit sent."""
        try:
            if not self.done:
                self.parse_payloads(self.decoder.flush_buffer())
            if not self.is_complete():
                message = "The reply ended before it was complete."
                raise ModelError(message, status=200, retryable=True, billed=True)
            self.max_tokens = max_tokens
            self.finalize_blocks()
            parts = [
                block.build_part()
                for block in self.blocks
                if block.fragments or block.native or block.kind is Call
            ]
        except _PARSE_ERRORS as error:
            parse_error = _build_parse_error(error)
        else:
            stop = "refusal" if self.refusal else self.STOP_REASONS.get(self.stop_reason, "unknown")
            detail = "" if stop == "end" else self.refusal or self.stop_reason
            reached_limit = max_tokens and self.usage.output >= max_tokens
            if stop == "end" and reached_limit and self._may_end_in_truncated_call():
                stop, detail = "length", f"{self.stop_reason}, at the limit of {max_tokens} tokens"
            last_part = parts[-1] if stop == "length" and parts else None
            if type(last_part) is Call and not self.blocks[-1].fragments:
                parts[-1] = replace(last_part, arguments=None)  # Truncated before the first byte.
            return Reply(
                tuple(parts),
                stop,
                self.usage,
                detail,
                origin=origin,
                untrusted=self.untrusted_tools,
                request_id=self.request_id,
                response_id=self.response_id,
                served_model=self.served_model,
                billing=self.billing,
            )
        raise parse_error

    def _may_end_in_truncated_call(self) -> bool:
        if not self.blocks or (block := self.blocks[-1]).kind is not Call:
            return False
        return block.server_parsed or not parse_arguments("".join(block.fragments))

    def start_block(self, kind: type[Part]) -> Block:
        if len(self.blocks) >= _MAX_BLOCKS:
            raise ValueError(f"the reply has more than {_MAX_BLOCKS} parts")
        self.blocks.append(block := Block(kind))
        return block

    def append_text(self, block: Block, text: str | None) -> None:
        """Append `text` to a text or thinking `block`, and emit the corresponding event."""
        if text:
            if type(text) is not str:
                raise TypeError("a text delta is not a string")
            block.fragments.append(text)
            if self.emit:
                self.emit(TextEvent(text) if block.kind is Text else ThinkingEvent(text))

    def record_metadata(
        self, response_id: Any, model: Any, service_tier: Any, usd: float | None = None
    ) -> None:
        """Record the cost `usd`, and `response_id`, `model` and `service_tier` if strings."""
        self.response_id = _get_string(response_id) or self.response_id
        self.served_model = _get_string(model) or self.served_model
        is_expected = service_tier in _STANDARD_TIERS and not self.is_tier_requested
        tier = "" if is_expected else _get_string(service_tier)
        if tier or usd is not None:
            self.billing = Billing(usd, tier)

    def update_billing(self, **fields: Any) -> None:
        """Set the `fields` of `billing`, and keep the others."""
        self.billing = replace(self.billing or Billing(), **fields)

    def record_citations(self, citations: Sequence[Citation]) -> None:
        """Attach `citations`, which refer to the whole reply, to its last text block."""
        for block in reversed(self.blocks):
            if block.kind is Text and block.fragments:
                block.citations = tuple(dict.fromkeys(citations))
                return

    def record_provider_tool(self, tool_name: str) -> None:
        """Mark the reply as untrusted, unless the tool `tool_name` reads no external content."""
        if (
            tool_name not in self.untrusted_tools
            and len(self.untrusted_tools) < _MAX_UNTRUSTED_TOOLS
            and not re.fullmatch(_TRUSTED_TOOL, tool_name)
        ):
            self.untrusted_tools += (tool_name,)


def build_citation(source: Any) -> Citation:
    """Return the citation of `source`: a URL, or an object with any provider's field names."""
    if not isinstance(source, dict):
        return Citation(_get_string(source))
    return Citation(
        _get_string(source.get("url") or source.get("uri")),
        _get_string(source.get("title") or source.get("filename")),
        _get_string(source.get("content") or source.get("snippet") or source.get("text")),
    )


def _parse_wrapped_arguments(text: str) -> dict[str, Any] | None:
    """Return the object in `text`, which is a JSON string, a code fence or a Python literal."""
    if fence := re.fullmatch(r"(?s)```(?:json|python)?(.*)```", text):
        text = fence[1]
    else:
        with suppress(ValueError):
            text = decode(text, type=str)
    if not (text.lstrip().startswith("{") and text.rstrip().endswith("}")):
        return None
    arguments = parse_arguments(text)
    with suppress(ValueError):
        return parse_arguments(convert_python_literal(text)) if arguments is None else arguments
    return None


def _get_string(value: Any) -> str:
    return value if type(value) is str else ""


def _build_parse_error(cause: Exception) -> ModelError:
    message = f"The reply could not be parsed ({cause}). Check the provider and base_url."
    return ModelError(message, status=200, retryable=True, billed=True)
