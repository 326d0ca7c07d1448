"""Conversion to and from the messages of Anthropic's Messages API."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from loopwright.history.content_parts import (
    build_part_file,
    build_text_file,
    build_text_part,
    describe_media,
    format_system_text,
    join_content,
    parse_media,
)
from loopwright.history.markers import add_markers, parse_markers
from loopwright.history.rows import MessageList, Row, get_string, list_parts, parse_rows
from loopwright.journal.entries import encode
from loopwright.messages import Call, Media, Message, Prompt, Reply, Text, Thinking, ToolResult
from loopwright.models import Request
from loopwright.models.errors import ModelError
from loopwright.models.http_model import EMPTY_TEXT, sanitize_id
from loopwright.models.protocols.anthropic import AnthropicParser
from loopwright.models.providers import PROVIDERS
from loopwright.models.transport.decoding import SSEDecoder

_ORIGIN = "anthropic"  # It names no model, so no model is sent the native data of such a reply.
_CALL_ID_PATTERN = re.compile(r"[a-zA-Z0-9_-]+")
_REQUIRED_STRINGS = {"text": ("text",), "thinking": ("thinking",), "tool_use": ("id", "name")}
_USER_BLOCK_TYPES = ("tool_result", "image", "image_url", "document")
_PROVIDER_BLOCK_PATTERN = (
    r"search_result|container_upload|browser_state|tool_(reference|addition|removal)"
)


def from_anthropic(messages: Iterable[Any]) -> list[Message]:
    """Convert Messages API `messages`, which are dicts or SDK objects, for `run(history=)`."""
    return parse_markers(parse_rows(messages, _add_row, origin=_ORIGIN))


def _add_row(history: MessageList, row: Row) -> None:
    blocks = list_parts(row.get("content"))
    match role := row.get("role"):
        case "assistant" if row.get("tool_calls"):
            raise ValueError("it has tool_calls, so convert it with from_openai")
        case "assistant":
            history.add_reply(_parse_reply(blocks))
        case "system" | "developer":
            history.messages.append(Prompt(*_parse_content(blocks), source="system"))
        case "user":
            other_blocks = []
            for block in blocks:
                if block["type"] == "tool_result":
                    history.add_result(_parse_result(block))
                else:
                    other_blocks.append(block)
            if other_blocks or not blocks:
                history.messages.append(Prompt(*_parse_content(other_blocks)))
        case _:
            raise ValueError(f"role must be user, assistant or system, got {role!r:.40}")


def _parse_result(block: Row) -> ToolResult:
    text, media = _parse_content(block.get("content"))
    call_id = get_string(block, "tool_use_id")
    return ToolResult(call_id, "", text, "error" if block.get("is_error") else "ok", media)


def _parse_content(content: Any) -> tuple[str, tuple[Media, ...]]:
    if isinstance(content, str):
        return content, ()
    return join_content(item for block in list_parts(content) for item in _parse_block(block))


def _parse_block(block: Row) -> list[str | Media]:
    kind, name = block["type"], get_string(block, "title", "")
    default_type = "image/jpeg" if kind == "image" else "application/pdf"
    match kind, block.get("source"):
        case "text", _:
            return [get_string(block, "text")]
        case "document", {"type": "text", "data": str(text)}:
            return [build_text_file(text, name)]
        case "document", {"type": "content", "content": content}:
            text, media = _parse_content(content)
            return [build_text_file(text, name), *media]
        case "image" | "document", {"data": str(source)} | {"url": str(source)}:
            return [parse_media(source, name, default_type)]
        case "image" | "document", {"file_id": str()}:
            return [build_part_file(block)]
    if re.fullmatch(_PROVIDER_BLOCK_PATTERN, kind):
        return [build_part_file(block)]
    raise ValueError(f"a content block of type {kind!r:.40} is unknown or incomplete")


def _parse_reply(blocks: list[Row]) -> Reply:
    match blocks:
        case [{"type": "text", "text": str(text)} as block] if text and not block.get("citations"):
            return Reply((Text(text),), origin=_ORIGIN)
    for block in blocks:
        if block["type"] in _USER_BLOCK_TYPES:
            raise ValueError(f"an assistant message cannot have a block of type {block['type']}")
        for key in _REQUIRED_STRINGS.get(block["type"], ()):
            get_string(block, key)
    parser = AnthropicParser(Request(()), SSEDecoder())
    parser.feed_data(encode({"content": blocks, "stop_reason": "end_turn"}))
    try:
        return parser.build_reply(_ORIGIN, None)
    except ModelError:
        raise ValueError("a content block has a field of the wrong type") from None


def to_anthropic(messages: Iterable[Message]) -> list[dict[str, Any]]:
    """Convert `messages` to the JSON data of Messages API messages.

    Other providers' thinking and blocks, arguments that are not valid JSON, and usage are omitted.
    A note replaces audio, video and the URL of a text file. System messages stay in the list, so
    move a leading one to `system=` before calling Anthropic directly.
    """
    rows: list[Row] = []
    follows_result = False
    for message in add_markers(messages, _has_native_blocks):
        if isinstance(message, Reply):
            if blocks := list(_build_reply_blocks(message)):
                rows.append({"role": "assistant", "content": blocks})
        elif isinstance(message, Prompt) and message.source == "system":
            rows.append({"role": "system", "content": format_system_text(message)})
        elif follows_result:  # The results of one reply must be in one message.
            rows[-1]["content"] += _build_user_blocks(message)
        elif isinstance(message, Prompt) and not message.media:
            rows.append({"role": "user", "content": message.text or EMPTY_TEXT})
        else:
            rows.append({"role": "user", "content": _build_user_blocks(message)})
        follows_result = isinstance(message, ToolResult)
    json_rows: list[Row] = msgspec.to_builtins(rows)  # It copies, and encodes bytes as base64.
    return json_rows


def _build_user_blocks(message: Prompt | ToolResult) -> list[Row]:
    blocks = [build_text_part(message.text)] if message.text.strip() else []
    blocks += map(_build_media_block, message.media)
    if isinstance(message, Prompt):
        return blocks
    block = {"type": "tool_result", "tool_use_id": sanitize_id(message.call, _CALL_ID_PATTERN)}
    content = blocks if message.media else message.text
    return [{**block, "content": content, **({"is_error": True} if message.failed else {})}]


def _build_media_block(media: Media) -> Row:
    source: Row = {"type": "base64", "media_type": media.type, "data": media.data}
    if media.kind == "text" and not media.url:
        source |= {"type": "text", "data": media.decode_text()}
    elif media.kind not in ("image", "pdf"):
        return build_text_part(describe_media(media))
    elif media.url:
        source = {"type": "url", "url": media.url}
    if media.kind == "image":
        return {"type": "image", "source": source}
    return {"type": "document", "source": source, **({"title": media.name} if media.name else {})}


def _has_native_blocks(reply: Reply) -> bool:
    provider = PROVIDERS.get(reply.origin.partition(":")[0])
    return provider is not None and provider.protocol == "anthropic"


def _omit_nulls(block: Row) -> Row:
    """Return `block` without the null fields of a response, which a request may not have."""
    return {
        key: _omit_nulls(value) if key == "content" and isinstance(value, dict) else value
        for key, value in block.items()
        if value is not None
    }


def _build_reply_blocks(reply: Reply) -> Iterator[Row]:
    for part in reply.parts:
        native = _omit_nulls(part.native) if part.native and _has_native_blocks(reply) else {}
        if isinstance(part, Call):
            id = sanitize_id(part.id, _CALL_ID_PATTERN)
            block = {"type": "tool_use", "id": id, "name": part.name, "input": part.arguments or {}}
            yield block | ({"caller": native["caller"]} if "caller" in native else {})
        elif isinstance(part, Text):
            citations = [  # Only a response's citation has a `file_id`.
                {key: value for key, value in citation.items() if key != "file_id"}
                for citation in native.get("citations", ())
            ]
            if part.text.strip():
                yield build_text_part(part.text) | ({"citations": citations} if citations else {})
        elif isinstance(part, Thinking) and native.get("signature"):
            yield {"type": "thinking", "thinking": part.text, "signature": native["signature"]}
        elif native.get("type") not in (None, "container"):
            yield native
