"""The OpenAI Responses protocol. Requests are stateless, and reasoning is returned encrypted."""

import re
from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.json import Decoder, encode
from msgspec.structs import asdict

from loopwright.events import TextEvent, ThinkingEvent
from loopwright.messages import Call, Media, Opaque, Part, Prompt, Text, Thinking
from loopwright.models.errors import ModelError
from loopwright.models.http_model import EMPTY_TEXT, CallResult, Json, get_result_text
from loopwright.models.model import Surcharge, ToolSpec
from loopwright.models.protocols.openai_common import OpenAIModel, OpenAIUsage, parse_annotations
from loopwright.models.protocols.openai_markup import MarkupParser
from loopwright.models.protocols.think_tags import format_thinking
from loopwright.models.reply_parser import Block, ReplyParser
from loopwright.models.transport.decoding import decode_json
from loopwright.models.transport.errors import parse_error

_ITEM_KINDS: dict[str, type[Part]] = {"message": Text, "reasoning": Thinking, "function_call": Call}
_DELTA_KINDS: dict[str | None, type[Part]] = {
    "response.output_text.delta": Text,
    "response.reasoning_summary_text.delta": Thinking,
    "response.reasoning_text.delta": Thinking,
    "response.function_call_arguments.delta": Call,
}
_NON_OUTPUT_TYPES = ("reasoning_text", "input_text")  # Message content that is not output text.
_FINAL_EVENTS = ("response.completed", "response.incomplete", "response.failed", "response.done")
_UNSUPPORTED_INCLUDE_PATTERN = r"(?i)encrypted.content.{0,20} not supported"


class _Event(Struct, gc=False):
    """A stream event, or a complete response."""

    type: str | None = None
    output_index: int | None = None
    delta: Any = None
    item: Json | None = None
    response: _Event | None = None
    status: str | int | None = None
    output: list[Json] | str | None = None
    incomplete_details: Json | None = None
    usage: OpenAIUsage | None = None
    error: Any = None
    message: Any = None
    code: Any = None
    id: Any = None
    model: Any = None
    service_tier: Any = None


_EVENT_DECODER = Decoder(_Event, strict=False)


class ResponsesParser(ReplyParser):
    """Parses a response or its stream of events."""

    STOP_REASONS = {  # noqa: RUF012
        "completed": "end",
        "content_filter": "refusal",
        **dict.fromkeys(("max_output_tokens", "max_messages", "max_tokens", "length"), "length"),
        "reasoning_deadline_exceeded": "length",
    }

    _search_count = 0
    _last_finished_item: tuple[int | None, Json] | None = None
    _buffered_commentary: tuple[Block, ...] = ()

    def parse_payloads(self, payloads: Sequence[bytes]) -> None:
        for payload in payloads:
            if payload == b"[DONE]":
                continue
            event = decode_json(_EVENT_DECODER, payload)
            if kind := _DELTA_KINDS.get(event.type):
                block = self._get_block(event.output_index, kind)
                if kind is Call:
                    block.append_arguments(event.delta)
                else:
                    self.append_text(block, event.delta)
            elif event.item is not None:
                self._parse_item_event(event, event.item)
            elif event.response and event.type in _FINAL_EVENTS:
                self._parse_response(event.response, event.type.removeprefix("response."))
                return
            elif event.error or event.type == "error":
                raise parse_error(event.error or {"message": event.message, "code": event.code})
            elif not self.decoder.is_stream and (
                isinstance(event.output, list) or event.status in ("completed", "incomplete")
            ):
                self._parse_response(event, "completed")

    def _get_block(self, index: int | None, kind: type[Part], force_new: bool = False) -> Block:
        """Return the open `kind` block at `index`, or a new one if none exists or `force_new`."""
        block = None if force_new else self.blocks_by_key.get(kind if index is None else index)
        if block is None or block.kind is not kind or block.is_closed:
            block = self.blocks_by_key[index] = self.blocks_by_key[kind] = self.start_block(kind)
        return block

    def _parse_item_event(self, event: _Event, item: Json) -> None:
        kind, index = _ITEM_KINDS.get(item["type"], Opaque), event.output_index
        if event.type == "response.output_item.added":
            self._last_finished_item = None
            block = self._get_block(index, kind, force_new=True)
            self._apply_phase(block, item)
            if kind is Call:
                block.id, block.name = item.get("call_id") or "", item.get("name") or ""
                block.native = {"id": item["id"]} if item.get("id") else None
        elif (index, item) != self._last_finished_item:  # A duplicated call must not run twice.
            self._last_finished_item = index, item
            self._finish_block(self._get_item_block(index, kind, item), item)

    def _apply_phase(self, block: Block, item: Json) -> None:
        """Buffer `block` if `item` is commentary, until the next item shows if it is reply text."""
        if block.kind is Text and (phase := item.get("phase")):
            block.is_commentary = phase == "commentary"
        self.emit = None if block.is_commentary else self.emit_output
        if block.is_commentary:
            if not block.fragments and block not in self._buffered_commentary:
                self._buffered_commentary += (block,)
        elif self._buffered_commentary and block.kind is not Thinking:
            self._emit_commentary(is_text=block.kind is Call)

    def _emit_commentary(self, is_text: bool) -> None:
        blocks, self._buffered_commentary = self._buffered_commentary, ()
        for block in blocks:
            if self.emit_output and (text := "".join(block.fragments)):
                is_thinking = block.is_commentary and not is_text
                self.emit_output(ThinkingEvent(text) if is_thinking else TextEvent(text))

    def finalize_blocks(self) -> None:
        commentary = [block for block in self.blocks if block.is_commentary]
        if commentary and not any(map(_is_answer, self.blocks)):
            self._emit_commentary(is_text=True)
            for block in commentary:
                block.is_commentary = False

    def _get_item_block(self, index: int | None, kind: type[Part], item: Json) -> Block:
        """Return the `kind` block of a finished `item`, found by `index` or else by content."""
        block = None if index is None else self.blocks_by_key.get(index)
        if not block or block.kind is not kind:
            key = kind, item.get("call_id") if kind is Call else ""
            for candidate in self.blocks:
                if not candidate.is_closed and (candidate.kind, candidate.id) == key:
                    return candidate
        return self._get_block(index, kind)

    def _finish_block(self, block: Block, item: Json) -> None:
        """Close `block` with the content of the final `item`, which overrides its deltas."""
        block.is_closed = True
        self._apply_phase(block, item)
        item = {key: value for key, value in item.items() if value is not None}
        if block.kind is Call:
            block.id = item.pop("call_id", "") or block.id or item.get("id", "")
            block.name = item.pop("name", "") or block.name
            if arguments := item.pop("arguments", None):
                block.reset_arguments()
                block.append_arguments(arguments)
            if item.pop("status", None) == "incomplete":
                block.is_closed, block.server_parsed = False, True
            del item["type"]
            block.native = item
            return
        if block.kind is Opaque:
            block.native = item
            if item["type"].endswith(("_call", "_list_tools")):
                self.record_provider_tool(item["type"].removesuffix("_call"))
            if item["type"] == "web_search_call":
                self._search_count += item.get("action", {}).get("type", "search") == "search"
            return
        content = item.get("content", [])
        content = [{"text": content}] if isinstance(content, str) else content
        if block.kind is Text:
            output_parts = [part for part in content if part.get("type") not in _NON_OUTPUT_TYPES]
            text = "".join([part.get("text") or "" for part in output_parts])
            self.refusal += "".join([part.get("refusal") or "" for part in content])
            block.native = {key: item[key] for key in ("id", "phase") if key in item}
            annotations = [entry for part in content for entry in part.get("annotations") or ()]
            if annotations:
                block.native["annotations"] = annotations
                block.citations = tuple(dict.fromkeys(parse_annotations(annotations)))
                if any(annotation.get("type") == "url_citation" for annotation in annotations):
                    self.record_provider_tool("web_search")
        else:
            text = "\n\n".join([part.get("text") or "" for part in item.get("summary") or content])
            item.pop("status", None)
            block.native = item
        if not block.fragments:
            self.append_text(block, text)
        elif text:
            block.fragments = [text]
        self.emit = self.emit_output

    def _parse_response(self, response: _Event, default_status: str) -> None:
        output = response.output if isinstance(response.output, list) else []
        # Some servers list the items only in the final response, and others only in events.
        if len(output) > sum(block.is_closed for block in self.blocks):
            streamed_blocks, self.blocks = self.blocks[::-1], []
            for item in output:
                kind = _ITEM_KINDS.get(item["type"], Opaque)
                if streamed_blocks and streamed_blocks[-1].kind is kind:
                    self.blocks.append(block := streamed_blocks.pop())
                else:
                    block = self.start_block(kind)
                if not block.is_closed:
                    self._finish_block(block, item)
        if response.usage:
            self.usage = response.usage.to_usage(self._search_count)
        usd = response.usage.get_reported_usd() if response.usage else None
        self.record_metadata(response.id, response.model, response.service_tier, usd)
        if (
            details := response.usage and response.usage.input_tokens_details
        ) and details.audio_tokens:
            self.update_billing(audio_tokens=details.audio_tokens)
        status = str(response.status or default_status)
        if response.error or status == "failed":
            error = parse_error(response.error or "The response has the status 'failed'.")
            error.usage = self.usage if response.usage else None
            raise error
        self.stop_reason = str((response.incomplete_details or {}).get("reason") or status)
        last_block = self.blocks[-1] if self.blocks else None
        is_call_incomplete = last_block and last_block.server_parsed and not last_block.is_closed
        if self.stop_reason == "completed" and is_call_incomplete:
            self.stop_reason = "max_output_tokens"  # The call itself was marked incomplete.
        self.done = True


class MarkupResponsesParser(MarkupParser, ResponsesParser):
    """Also handles the think tags and calls that a server left in the text."""


class ResponsesModel(OpenAIModel):
    """A model behind the Responses API of OpenAI or a compatible server."""

    parser_class = ResponsesParser
    path = "/responses"
    messages_field = "input"

    def configure_protocol(self) -> None:
        super().configure_protocol()
        if not (self.is_openai or self.is_gpt):
            self.parser_class = MarkupResponsesParser
        self.static_fields["store"] = False
        if self.supports_reasoning:
            self.static_fields["include"] = ["reasoning.encrypted_content"]
            if effort := self.selected_effort:
                summary = {} if self.effort == "none" else {"summary": "auto"}
                self.static_fields["reasoning"] = {"effort": effort, **summary}

    def adapt_to_error(self, error: ModelError) -> bool:
        # A deployment's name does not show whether its model reasons.
        if re.search(_UNSUPPORTED_INCLUDE_PATTERN, error.message[:2000]):
            return self.static_fields.pop("include", None) is not None
        return super().adapt_to_error(error)

    def build_output_field(self, output_format: Json) -> Json:
        return {"text": {"format": {"type": "json_schema", **output_format}}}

    def build_tools(self, tools: Sequence[ToolSpec]) -> list[Json]:
        # By default, the server enables strict mode and makes every argument required.
        return [{"type": "function", **asdict(tool), "strict": False} for tool in tools]

    def build_user_turn(self, results: list[CallResult], prompts: list[Prompt]) -> list[Json]:
        items: list[Json] = []
        for call, result in results:
            output = self._build_content(get_result_text(result), result.media, is_result=True)
            items.append({"type": "function_call_output", "call_id": call.id, "output": output})
        if prompts:
            media = [item for prompt in prompts for item in prompt.media]
            content = self._build_content(self.join_prompts(prompts), media, is_result=False)
            items.append({"role": "user", "content": content or EMPTY_TEXT})
        return items

    def _build_content(self, text: str, media: Sequence[Media], is_result: bool) -> Any:
        if not media:
            return text
        text_parts = [{"type": "input_text", "text": text}] if text else []
        return self.build_media_parts(media, is_result=is_result) + text_parts

    def build_model_turn(self, parts: Sequence[Part], is_complete: bool) -> list[Json]:
        items: list[Json] = []
        include_ids = True  # The API rejects an item's id without the preceding reasoning item.
        follows_tags = False  # Thinking in tags and the text after it were one message.
        for part in parts:
            item = dict(part.native or {})
            if type(part) is Call:
                item |= {"type": "function_call", "call_id": part.id, "name": part.name}
                item["arguments"] = encode(part.arguments).decode()
                if not include_ids:
                    item.pop("id", None)
            elif type(part) is Text:
                text = items.pop()["content"] + part.text if follows_tags else part.text
                item = _build_message_item(text, item, include_ids)
            elif type(part) is Thinking and "tag" in item:
                item = _build_message_item(format_thinking(part.text, item["tag"]), {}, False)
            elif item.get("type") == "reasoning":
                if self.is_openai and not item.get("encrypted_content"):
                    include_ids = False
                    continue
                item.setdefault("summary", [])
            follows_tags = type(part) is Thinking and "role" in item
            if item:
                items.append(item)
        return items

    def get_provider_tool_surcharge(self) -> Surcharge:
        for tool in self.provider_tools:
            if not (kind := str(tool.get("type"))).startswith("web_search"):
                return Surcharge(unbounded_reason=f"the provider tool {kind} has no price")
        if not isinstance(max_calls := self.extra.get("max_tool_calls"), int):
            reason = "web search has no limit; set extra={'max_tool_calls': n}"
            return Surcharge(unbounded_reason=reason)
        return Surcharge(searches=max_calls, rounds=max_calls)


def _is_answer(block: Block) -> bool:
    return block.kind is Text and not block.is_commentary and any(map(str.strip, block.fragments))


def _build_message_item(text: str, native: Json, include_id: bool) -> Json:
    item_id, annotations = native.pop("id", None), native.pop("annotations", [])
    if not (item_id and include_id):
        return {**native, "type": "message", "role": "assistant", "content": text}
    content = [{"type": "output_text", "text": text, "annotations": annotations}]
    message = {"type": "message", "id": item_id, "role": "assistant", "status": "completed"}
    return {**native, **message, "content": content}


MODEL_CLASS = ResponsesModel
