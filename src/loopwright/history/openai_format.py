"""Conversion to and from the messages of OpenAI's Chat Completions API."""

import base64
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from msgspec.structs import replace

from loopwright.history.content_parts import (
    build_part_file,
    build_text_file,
    build_text_part,
    format_system_text,
    join_content,
    parse_media,
)
from loopwright.history.markers import add_markers, parse_markers
from loopwright.history.rows import MessageList, Row, get_string, list_parts, parse_rows
from loopwright.journal.entries import encode, generate_id
from loopwright.messages import (
    Call,
    Media,
    Message,
    Part,
    Prompt,
    Reply,
    Text,
    Thinking,
    ToolResult,
)
from loopwright.models.protocols.openai_common import parse_annotations
from loopwright.models.transport.decoding import parse_arguments

_AUDIO_FORMATS = {"audio/wav": "wav", "audio/mpeg": "mp3"}
_TEXT_FILE = re.compile(r'<file name="([^\n]*)">\n(.*)\n</file>', re.DOTALL)
# A tool message may contain only text, so a result's media follows in a user message.
_RESULT_LABEL_TEMPLATE = "From the tool call {}:"
_RESULT_LABEL = re.compile(_RESULT_LABEL_TEMPLATE.format("(.*)"))
_MARKUP_PREFIXES = ("<file ", _RESULT_LABEL_TEMPLATE.partition("{")[0])


def from_openai(messages: Iterable[Any]) -> list[Message]:
    """Convert Chat Completions `messages`, which are dicts or SDK objects, for `run(history=)`."""
    return parse_markers(parse_rows(messages, _add_row, markup_prefixes=_MARKUP_PREFIXES))


def _add_row(history: MessageList, row: Row) -> None:
    match role := row.get("role"):
        case "system" | "developer":
            history.messages.append(Prompt(*_parse_content(row.get("content")), source="system"))
        case "user":
            _add_user_row(history, row)
        case "assistant":
            history.add_reply(_parse_reply(row))
        case "tool" | "function":
            if role == "tool":
                call_id = get_string(row, "tool_call_id")
            else:  # The legacy format has no ids.
                name = get_string(row, "name")
                call_id = next((call.id for call in history.open_calls if call.name == name), name)
            text, media = _parse_content(row.get("content"))
            history.add_result(ToolResult(call_id, "", text, media=media))
        case _:
            roles = "system, developer, user, assistant, tool or function"
            raise ValueError(f"role must be {roles}, got {role!r:.40}")


def _add_user_row(history: MessageList, row: Row) -> None:
    """Add `row` to `history` as a prompt, except for the media that it labels as a result's."""
    messages, prompt_items, result_index = history.messages, [], None
    items = list(map(_parse_part, list_parts(row.get("content"))))
    for item in items:
        if isinstance(item, str):
            label = _RESULT_LABEL.fullmatch(item)
            result_index = _find_result_index(messages, label[1]) if label else None
        if result_index is None:
            prompt_items.append(item)
        elif isinstance(item, Media):
            result: Any = messages[result_index]
            messages[result_index] = replace(result, media=(*result.media, item))
    if prompt_items or not items:
        messages.append(Prompt(*join_content(prompt_items)))


def _find_result_index(messages: list[Message], call_id: str) -> int | None:
    """Return the index of the result for `call_id` among the results that end `messages`."""
    for index in reversed(range(len(messages))):
        if not isinstance(result := messages[index], ToolResult):
            break
        if result.call == call_id:
            return index
    return None


def _parse_content(content: Any) -> tuple[str, tuple[Media, ...]]:
    return join_content(map(_parse_part, list_parts(content)))


def _parse_part(part: Row) -> str | Media:
    match part["type"], part.get(part["type"]):
        case "text" | "input_text" | "output_text", _:
            text = get_string(part, "text")
            return (
                build_text_file(file[2], file[1]) if (file := _TEXT_FILE.fullmatch(text)) else text
            )
        case "image_url", {"url": str(url)} | str(url):
            return parse_media(url, default_type="image/jpeg")
        case "audio_url", {"url": str(url)}:
            return parse_media(url, default_type="audio/mpeg")
        case "video_url", {"url": str(url)}:
            return parse_media(url, default_type="video/mp4")
        case "input_audio", {"data": str(data)}:
            return parse_media(data, default_type="audio/mpeg")
        case "file", {"file_data": str(data)}:
            return parse_media(data, get_string(part["file"], "filename", ""))
        case "file", {"file_id": str()}:
            return build_part_file(part)
    raise ValueError(f"a content part of type {part['type']!r:.40} is unknown or incomplete")


def _parse_reply(row: Row) -> Reply:
    parts: list[Part] = []
    if isinstance(reasoning := row.get("reasoning_content") or row.get("reasoning"), str):
        parts.append(Thinking(reasoning))
    texts = []
    for part in list_parts(row.get("content")):
        if part["type"] == "thinking":
            parts.append(Thinking(_parse_content(part.get("thinking"))[0]))
        elif part["type"] in ("text", "output_text", "refusal"):
            texts.append(get_string(part, "refusal" if part["type"] == "refusal" else "text"))
        else:
            raise ValueError(f"an assistant's content part must be text, got {part['type']!r:.40}")
    transcript = audio.get("transcript") if isinstance(audio := row.get("audio"), dict) else None
    annotations = _get_objects(row, "annotations")
    if text := "".join(texts) or get_string(row, "refusal", transcript or ""):
        parts.append(Text(text, None, tuple(parse_annotations(annotations))))
    calls = _get_objects(row, "tool_calls")
    if row.get("function_call") and not calls:
        calls = [{"id": generate_id("call"), "function": row["function_call"]}]
    has_searched = row.get("executed_tools") or any("url_citation" in item for item in annotations)
    return Reply(
        (*parts, *map(_parse_call, calls)), untrusted=("web_search",) if has_searched else ()
    )


def _get_objects(row: Row, key: str) -> list[Row]:
    items = row.get(key) or []
    if not (isinstance(items, list) and all(isinstance(item, dict) for item in items)):
        raise TypeError(f"{key} must be a list of dicts")
    return items


def _parse_call(call: Row) -> Call:
    function = call.get("function") or call.get("custom")
    if not isinstance(function, dict):
        raise TypeError("a tool call must have a function, with a name and arguments")
    value = function.get("arguments", function.get("input"))
    text = value if isinstance(value, str) else encode(value).decode()
    arguments = parse_arguments(text)
    raw = text if arguments is None else ""
    return Call(get_string(call, "id"), get_string(function, "name"), arguments, raw)


def to_openai(messages: Iterable[Message]) -> list[dict[str, Any]]:
    """Convert `messages` to the JSON data of Chat Completions messages. Thinking is omitted.

    Citations, provider-side tool blocks, the `error` status and usage are omitted too. A document's
    URL, video, and any audio but inline WAV or MP3 become a `file` part, which `from_openai`
    accepts but OpenAI's API may reject.
    """
    rows: list[Row] = []
    for _, group in groupby(add_markers(messages), type):
        result_parts: list[Row] = []
        for message in group:
            rows += _build_rows(message)
            if isinstance(message, ToolResult) and message.media:
                label = build_text_part(_RESULT_LABEL_TEMPLATE.format(message.call))
                result_parts += [label, *map(_build_media_part, message.media)]
        if result_parts:
            rows.append({"role": "user", "content": result_parts})
    return rows


def _build_rows(message: Message) -> Iterator[Row]:
    if isinstance(message, ToolResult):
        yield {"role": "tool", "tool_call_id": message.call, "content": message.text}
    elif isinstance(message, Reply):
        text = "".join(part.text for part in message.parts if isinstance(part, Text))
        if calls := list(map(_build_call, message.calls)):
            yield {"role": "assistant", "content": text or None, "tool_calls": calls}
        else:
            yield {"role": "assistant", "content": text}
    elif message.source == "system":
        yield {"role": "system", "content": format_system_text(message)}
    else:
        parts = [build_text_part(message.text)] if message.text else []
        parts += map(_build_media_part, message.media)
        yield {"role": "user", "content": parts if message.media else message.text}


def _build_call(call: Call) -> Row:
    arguments = call.raw if call.arguments is None else encode(call.arguments).decode()
    return {
        "id": call.id,
        "type": "function",
        "function": {"name": call.name, "arguments": arguments},
    }


def _build_media_part(media: Media) -> Row:
    if media.kind == "text" and not media.url:
        return build_text_part(replace(media, name=" ".join(media.name.split())).format_text())
    data = base64.b64encode(media.data).decode()
    if media.type in _AUDIO_FORMATS and not media.url:
        audio = {"data": data, "format": _AUDIO_FORMATS[media.type]}
        return {"type": "input_audio", "input_audio": audio}
    url = media.url or f"data:{media.type};base64,{data}"
    if media.kind == "image":
        return {"type": "image_url", "image_url": {"url": url}}
    name = media.name or f"document.{media.type.partition('/')[2]}"
    return {"type": "file", "file": {"filename": name, "file_data": url}}
