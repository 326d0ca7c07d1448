"""Conversion of an MCP server's content to text, media and data."""

import base64
import re
from typing import Any

import msgspec
from mcp import types

from loopwright.content import content_of
from loopwright.errors import ToolError
from loopwright.extensions.mcp.stdio import MAX_BLOCKS
from loopwright.messages import Media
from loopwright.models.transport.decoding import MAX_JSON_DEPTH, exceeds_max_depth

_MAX_VALUE_COUNT = 1_000_000
_TEXT_TYPE = r"(?i)text/|[\w/.-]+[/+-]((nd)?json|xml|yaml|toml|javascript|sql)\b"


def select_data(result: types.CallToolResult, content: Any, is_wrapped: bool) -> Any:
    """Return the data in `result` for a program, or else its `content`. It may be `is_wrapped`."""
    data = result.structured_content
    if not isinstance(content, str):
        return content
    if data is None or _exceeds_max_values(data) or exceeds_max_depth([data]):
        data = _parse_json_or_text(content)
        return data if isinstance(data, dict | list) else content
    return data.get("result") if is_wrapped and isinstance(data, dict) else data


def convert_result(result: types.CallToolResult) -> str | list[str | Media]:
    parts = [convert_block(block) for block in result.content[:MAX_BLOCKS]]
    if len(result.content) > MAX_BLOCKS:
        parts.append(f"[Omitted: the content blocks after the first {MAX_BLOCKS:,}.]")
    texts = [part for part in parts if isinstance(part, str)]
    media = [part for part in parts if isinstance(part, Media)]
    data = result.structured_content
    if _exceeds_max_values(data):
        texts.append(f"[Omitted: structured data of over {_MAX_VALUE_COUNT:,} values.]")
    elif exceeds_max_depth([data]):
        texts.append(f"[Omitted: structured data nested over {MAX_JSON_DEPTH} levels deep.]")
    elif data is not None and not _is_duplicate(data, texts):
        texts.append(content_of(data)[0])
    if result.is_error:
        raise ToolError("\n".join(texts))
    return [*texts, *media] if media else "\n".join(texts)


def _exceeds_max_values(data: Any) -> bool:
    values = [data]
    for value in values:
        if isinstance(value, dict | list):
            if len(values) + len(value) > _MAX_VALUE_COUNT:
                return True
            values += value.values() if isinstance(value, dict) else value
    return False


def convert_block(block: types.ContentBlock) -> str | Media:
    if isinstance(block, types.TextContent):
        return block.text
    if isinstance(block, types.ResourceLink):
        return f"[{block.name}]({block.uri}) {block.description or ''}".strip()
    source = block.resource if isinstance(block, types.EmbeddedResource) else block
    if isinstance(source, types.TextResourceContents):
        return f"{source.uri}:\n{source.text}"
    base64_data = source.blob if isinstance(source, types.BlobResourceContents) else source.data
    try:
        data = base64.b64decode(base64_data)
        return data.decode() if re.match(_TEXT_TYPE, source.mime_type or "") else Media(data)
    except ValueError:  # The call succeeded, and its other blocks are still valid.
        return f"[Omitted: {source.mime_type or 'data'} that is not valid media or UTF-8 text.]"


def _is_duplicate(data: Any, texts: list[str]) -> bool:
    """Return whether `texts` contain the structured `data`, as the specification recommends."""
    is_wrapped = isinstance(data, dict) and len(data) == 1
    unwrapped_data = next(iter(data.values())) if is_wrapped else data
    values = [_parse_json_or_text(text) for text in texts]
    return unwrapped_data in (texts, values, *texts, *values) or data in values


def _parse_json_or_text(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except ValueError, msgspec.DecodeError, RecursionError:
        return text
