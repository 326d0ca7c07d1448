"""The OpenAI Chat Completions protocol, including the dialects of compatible servers."""

import re
from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Raw, Struct
from msgspec.json import Decoder, encode

from loopwright.messages import Call, Citation, Part, Prompt, Text, Thinking
from loopwright.models.http_model import EMPTY_TEXT, CallResult, Json, get_result_text, sanitize_id
from loopwright.models.model import Request, ToolSpec
from loopwright.models.protocols import openai_markup
from loopwright.models.protocols.openai_common import OpenAIModel, OpenAIUsage, parse_annotations
from loopwright.models.protocols.think_tags import format_thinking
from loopwright.models.reply_parser import Block, ReplyParser, build_citation
from loopwright.models.transport.decoding import UNTYPED_DECODER, SSEDecoder, decode_json
from loopwright.models.transport.errors import parse_error

_CALL_ID_PATTERN = re.compile(r"[a-zA-Z0-9_-]{1,40}")
_MISTRAL_CALL_ID_PATTERN = re.compile(r"[a-zA-Z0-9]{9}")
_PLACEHOLDER_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}
_REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_text")
_SIGNATURE_FIELDS = ("reasoning_opaque", "thought_signature", "extra_content")
_DETAIL_TEXT_FIELDS = {"reasoning.text": "text", "reasoning.summary": "summary"}


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: Any = None


class _CallDelta(Struct, gc=False):
    index: int | None = None
    id: str | int | None = None
    function: _Function | None = None
    extra_content: Any = None


class _Message(Struct, gc=False):
    content: str | list[Json] | None = None
    tool_calls: list[_CallDelta] | None = None
    function_call: _Function | str | list[Any] | None = None  # Only an object is a call.
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None
    reasoning_text: str | None = None
    reasoning_details: list[Json] | None = None
    reasoning_opaque: Any = None
    thought_signature: Any = None
    extra_content: Any = None
    annotations: list[Json] | None = None
    executed_tools: list[Json] | None = None


class _Status(Struct, gc=False):
    """The `usage` and `error` that may appear in a chunk, in a choice, or under `x_groq`."""

    usage: OpenAIUsage | None = None
    error: Any = None


class _Choice(_Status):
    index: int | None = None
    delta: _Message | None = None
    message: _Message | None = None
    finish_reason: str | None = None


class _Chunk(_Status):
    choices: list[_Choice] | None = None
    x_groq: _Status | None = None
    citations: list[Raw] | None = None
    search_results: list[Raw] | None = None
    message: Any = None
    detail: Any = None


class _Metadata(Struct, gc=False):
    """The `id`, `model` and `service_tier` of every chunk, decoded only from the final chunks."""

    id: Any = None
    model: Any = None
    service_tier: Any = None


class _TextDelta(Struct, gc=False, forbid_unknown_fields=True):
    content: str
    role: Any = None


class _TextChoice(Struct, gc=False):
    delta: _TextDelta
    index: Literal[0] = 0
    finish_reason: None = None
    error: None = None


class _TextChunk(Struct, gc=False):
    """A `_Chunk` whose `choices` add only text, as most do. Any other fails to decode as this."""

    choices: tuple[_TextChoice]
    usage: None = None
    error: None = None
    x_groq: None = None
    citations: None = None
    search_results: None = None


_TEXT_CHUNK_DECODER = Decoder(_TextChunk)
_CHUNK_DECODER = Decoder(_Chunk, strict=False)
_METADATA_DECODER = Decoder(_Metadata)


def _starts_new_call(block: Block, call_id: str, name: str) -> bool:
    """Return whether a delta with `call_id` and `name` starts a call, or continues `block`."""
    has_new_id = call_id and block.id and call_id != block.id
    if has_new_id or block.fragments == ["null"] or block.is_balanced():
        return True
    return name != block.name and bool(call_id or block.fragments or not block.id)


class ChatParser(ReplyParser):
    """Parses the completion for `request`, or its stream of chunks, as `decoder` splits it."""

    STOP_REASONS = {  # noqa: RUF012
        **dict.fromkeys(("stop", "tool_calls", "function_call", "tool_call", ""), "end"),
        **dict.fromkeys(("eos", "eos_token", "end_turn", "stop_sequence", "tool_use"), "end"),
        **dict.fromkeys(("length", "model_length", "max_tokens"), "length"),
        **dict.fromkeys(("content_filter", "refusal", "sensitive"), "refusal"),
    }

    _text_block: Block | None = None
    _thinking_block: Block | None = None
    _last_call: Block | None = None
    _same_id_calls: tuple[tuple[Block, Block], ...] = ()
    _reasoning_field = ""  # The field in which this server sends reasoning.
    _has_message = False
    _expects_text = True
    _counts: OpenAIUsage | None = None
    _usage_payload = _finish_payload = b"{}"
    _sources: Sequence[Raw] = ()

    def __init__(self, request: Request, decoder: SSEDecoder) -> None:
        super().__init__(request, decoder)
        self._echo_fields: Json = {}  # The next request must contain these unchanged.
        self._citations: list[Citation] = []
        self._legacy_deltas: list[_CallDelta] = []

    def parse_payloads(self, payloads: Sequence[bytes]) -> None:
        for payload in payloads:
            if self._expects_text and self._text_block:
                try:
                    text = _TEXT_CHUNK_DECODER.decode(payload).choices[0].delta.content
                except ValueError:
                    self._expects_text = False  # The text has ended, or this server adds fields.
                else:
                    self.append_text(self._text_block, text)
                    continue
            if len(payload) < 10 and payload.strip() == b"[DONE]":
                self.done = True
                return
            chunk = decode_json(_CHUNK_DECODER, payload)
            if chunk.usage or chunk.error or chunk.x_groq or not chunk.choices:
                self._parse_usage_and_error(chunk)
                self._usage_payload = payload
            if chunk.citations or chunk.search_results:
                self._sources = chunk.search_results or chunk.citations or ()
                self.record_provider_tool("web_search")
            for choice in chunk.choices or ():
                if choice.index:
                    continue
                message = choice.delta  # Perplexity always sends both `delta` and `message`.
                if choice.message and not (self.decoder.is_stream and (message or self.blocks)):
                    message = choice.message
                if message:
                    self._has_message = True
                    self._parse_message(message)
                if choice.finish_reason or choice.error:
                    self._parse_final_choice(choice)
                    self._finish_payload = payload

    def _parse_usage_and_error(self, chunk: _Chunk) -> None:
        groq_status = chunk.x_groq or _Status()
        if counts := chunk.usage or groq_status.usage:
            usage, self._counts = counts.to_usage(), counts
            self.usage = usage if usage.total_tokens else self.usage
        error_text = not chunk.choices and (chunk.message or chunk.detail)
        if error_data := chunk.error or groq_status.error or error_text:
            error = parse_error(error_data)
            error.usage = self.usage if counts and self.usage.total_tokens else None
            raise error

    def _parse_final_choice(self, choice: _Choice) -> None:
        reason = self.stop_reason = (choice.finish_reason or "").lower()
        if choice.usage:
            self.usage = choice.usage.to_usage()
        if choice.error or reason in ("insufficient_system_resource", "abort"):
            raise parse_error(choice.error or f"The provider aborted the reply: {reason}.")

    def _parse_message(self, message: _Message) -> None:
        if message.reasoning_content or message.reasoning or message.reasoning_text:
            field = next(field for field in _REASONING_FIELDS if getattr(message, field))
            if isinstance(text := getattr(message, field), str):
                self._append_thinking(text, field)
        if message.reasoning_details:
            self._merge_reasoning_details(message.reasoning_details)
        if message.extra_content or message.thought_signature or message.reasoning_opaque:
            for field in _SIGNATURE_FIELDS:
                if signature := getattr(message, field):
                    self._echo_fields[field] = signature
        if content := message.content:
            if isinstance(content, str):
                self._append_content(content)
            else:
                self._parse_content_list(content)
        if message.tool_calls:
            self._merge_call_deltas(message.tool_calls)
        elif type(function := message.function_call) is _Function:
            self._legacy_deltas.append(_CallDelta(function=function))
        if message.refusal:
            self.refusal = (self.refusal + message.refusal)[:10_000]
        if message.annotations or message.executed_tools:
            self._citations += parse_annotations(message.annotations or ())
            if any(item.get("type") == "url_citation" for item in message.annotations or ()):
                self.record_provider_tool("web_search")
            for tool in message.executed_tools or ():
                self.record_provider_tool(str(tool.get("type")))

    def _merge_call_deltas(self, deltas: list[_CallDelta]) -> None:
        """Apply one chunk's `deltas`. Their indexes and ids may be missing, blank or reused."""
        named_blocks: set[Block] = set()
        for delta in deltas:
            if not (function := delta.function):
                continue
            call_id, name = str(delta.id or ""), function.name or ""
            block = self._find_call(delta.index, call_id, name)
            if block is None or (name and block in named_blocks):
                block = self._last_call = self.start_block(Call)
            elif name and block.name and _starts_new_call(block, call_id, name):
                self._last_call = self.start_block(Call)
                if block.id and call_id in (block.id, "") and name == block.name:
                    self._same_id_calls += ((block, self._last_call),)
                block = self._last_call
            block.id = block.id or call_id
            if name:
                named_blocks.add(block)
                if name != block.name:  # The name may also arrive in fragments.
                    block.name = (block.name + name)[:1000]
            self.blocks_by_key[delta.index] = self.blocks_by_key[block.id] = block
            if function.arguments and block.fragments == ["{}"]:  # The {} was a placeholder.
                block.reset_arguments()
            block.append_arguments(function.arguments)
            if delta.extra_content:
                block.native = {"extra_content": delta.extra_content}

    def _find_call(self, index: int | None, call_id: str, name: str) -> Block | None:
        block = self.blocks_by_key.get(index)
        if block and call_id and call_id != block.id and not index:
            return self.blocks_by_key.get(call_id, block)
        return block or (None if call_id or name else self._last_call)

    def _parse_content_list(self, content: list[Json]) -> None:
        """Parse Mistral's `content`, which is a list of text and thinking items."""
        for item in content:
            if item.get("type") == "text":
                self._append_content(item.get("text") or "")
            elif thinking := item.get("thinking"):
                for fragment in [{"text": thinking}] if isinstance(thinking, str) else thinking:
                    self._append_thinking(fragment.get("text"), "content")

    def _append_content(self, text: str) -> None:
        self._text_block = self._text_block or self.start_block(Text)
        self.append_text(self._text_block, text)

    def _append_thinking(self, text: str | None, field: str) -> None:
        self._thinking_block = self._thinking_block or self.start_block(Thinking)
        self._reasoning_field = field
        self.append_text(self._thinking_block, text)

    def _merge_reasoning_details(self, deltas: list[Json]) -> None:
        """Merge OpenRouter's reasoning `deltas`. The signature of each item arrives last."""
        details = self._echo_fields.setdefault("reasoning_details", [])
        for delta in deltas:
            text_field = _DETAIL_TEXT_FIELDS.get(delta.get("type", ""))
            detail = details[-1] if details and self.decoder.is_stream else {}
            if not text_field:
                details.append(delta)
                continue
            is_same_item = all(detail.get(key) == delta.get(key) for key in ("type", "index"))
            if not is_same_item or (detail.get("signature") and delta.get(text_field)):
                details.append(detail := {**delta, text_field: []})
            detail |= {key: value for key, value in delta.items() if value and key != text_field}
            detail[text_field].append(delta.get(text_field) or "")

    def is_complete(self) -> bool:
        # Some servers omit the finish reason and some omit [DONE]. A truncated stream has no usage.
        has_ended = not self.decoder.is_stream or (self.done and self.usage.total_tokens > 0)
        return bool(self.stop_reason) or (self._has_message and has_ended)

    def finalize_blocks(self) -> None:
        # A server may repeat a call of `tool_calls` in `function_call`, or send a blank one there.
        for delta in () if self._last_call else self._legacy_deltas:
            if delta.function and (delta.function.name or self._last_call):
                self._merge_call_deltas([delta])
        usd = self._counts.get_reported_usd() if self._counts else None
        for payload in (self._finish_payload, self._usage_payload):
            metadata = decode_json(_METADATA_DECODER, payload)
            tier = metadata.service_tier or (self.billing and self.billing.service_tier)
            self.record_metadata(metadata.id, metadata.model, tier, usd)
        if (
            details := self._counts and self._counts.prompt_tokens_details
        ) and details.audio_tokens:
            self.update_billing(audio_tokens=details.audio_tokens)
        if self._citations or self._sources:
            sources = [decode_json(UNTYPED_DECODER, bytes(source)) for source in self._sources]
            self.record_citations(self._citations or [*map(build_citation, sources)])
        for detail in self._echo_fields.get("reasoning_details", ()):
            for text_field in _DETAIL_TEXT_FIELDS.values():
                if isinstance(detail.get(text_field), list):
                    detail[text_field] = "".join(detail[text_field])
        for original, call in self._same_id_calls:
            if "".join(call.fragments) in ("", "".join(original.fragments)):
                self.blocks.remove(call)  # A duplicated call must not run twice.
        if self._thinking_block or self._echo_fields:
            thinking_block = self._thinking_block or self.start_block(Thinking)
            thinking_block.native = {"field": self._reasoning_field, "echo": self._echo_fields}
            self.blocks.sort(key=lambda block: block.kind is not Thinking)


class CallCheckingParser(ChatParser):
    """Also rejects a reply that is a tool call written as text."""

    def finalize_blocks(self) -> None:
        super().finalize_blocks()
        if not self._last_call:
            openai_markup.reject_call_as_text(self)


class MarkupChatParser(openai_markup.MarkupParser, ChatParser):
    """Also handles the think tags and calls that a server left in the text."""


class ChatModel(OpenAIModel):
    """A model behind the Chat Completions API of OpenAI or a compatible server."""

    parser_class: type[ChatParser] = MarkupChatParser
    path = "/chat/completions"

    def configure_protocol(self) -> None:
        super().configure_protocol()
        if self.is_gpt:  # These models do not reason in tags, so a tag is part of the answer.
            self.parser_class = CallCheckingParser
        host = self.endpoint.host
        name_and_host = f"{self.name} {host}".lower()
        self.is_mistral = bool(re.search(r"(mi|mini|magi|code|dev)stral|xtral", name_and_host))
        self.is_deepseek = self.prefix == "deepseek" or host == "api.deepseek.com"
        self.is_google = host.endswith("googleapis.com")
        if self.stream and self.provider.stream_usage and host != "api.mistral.ai":
            self.static_fields["stream_options"] = {"include_usage": True}
        if self.prefix == "openrouter":
            if self.selected_effort:
                self.static_fields["reasoning"] = {"effort": self.selected_effort}
            if self.cache and self.id.startswith("anthropic/"):
                ttl = {"ttl": "1h"} if self.cache == "1h" else {}
                self.static_fields["cache_control"] = {"type": "ephemeral", **ttl}
                self._price_conditions = {**self._price_conditions, **ttl}
        elif self.is_deepseek and self.effort == "none":
            self.static_fields["thinking"] = {"type": "disabled"}
        elif self.selected_effort:
            self.static_fields["reasoning_effort"] = self.selected_effort
        # Many compatible servers ignore `max_completion_tokens`; reasoning models require it.
        self.max_tokens_field = self.provider.max_tokens_field
        is_third_party = self.prefix == "openai-chat" and not self.endpoint.is_official
        if is_third_party and not self.is_reasoning_model:
            self.max_tokens_field = "max_tokens"

    def build_output_field(self, output_format: Json) -> Json:
        return {"response_format": {"type": "json_schema", "json_schema": output_format}}

    def build_tools(self, tools: Sequence[ToolSpec]) -> list[Json]:
        return [{"type": "function", "function": tool} for tool in tools]

    def get_call_id(self, call: Call, is_same_origin: bool) -> str:
        if self.is_mistral:
            return sanitize_id(call.id, _MISTRAL_CALL_ID_PATTERN, 9)
        if is_same_origin and call.id and not (self.is_openai or self.is_gpt):
            return call.id  # Some servers encode state in the id, such as a signature.
        return sanitize_id(call.id, _CALL_ID_PATTERN)

    def build_user_turn(self, results: list[CallResult], prompts: list[Prompt]) -> list[Json]:
        # A reply with a bad call is not stored, so a placeholder precedes its correction.
        messages: list[Json] = []
        start = 0
        checks_calls = self.parser_class in (CallCheckingParser, MarkupChatParser)
        for index, prompt in enumerate(prompts if checks_calls else ()):
            if prompt.source == "call" and (index or results):
                messages += self._build_user_messages(results, prompts[start:index])
                messages.append({"role": "assistant", "content": "I will call a tool."})
                results, start = [], index
        return messages + self._build_user_messages(results, prompts[start:])

    def _build_user_messages(self, results: list[CallResult], prompts: list[Prompt]) -> list[Json]:
        messages: list[Json] = []
        content: list[Json] = []
        for call, result in results:
            text = get_result_text(result)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": text})
            if result.media:  # A tool message may contain only text.
                content.append(_build_text_part(f"From the tool call {call.id}:"))
                content += self.build_media_parts(result.media, is_result=True)
        if not (prompts or content):
            return messages
        if messages and self.is_mistral:  # Mistral rejects a user message after a tool message.
            messages.append({"role": "assistant", "content": "OK."})
        if files := [media for prompt in prompts for media in prompt.media]:
            content += self.build_media_parts(files)
        text = self.join_prompts(prompts)
        if content and text:
            content.append(_build_text_part(text))
        return [*messages, {"role": "user", "content": content or text or EMPTY_TEXT}]

    def build_model_turn(self, parts: Sequence[Part], is_complete: bool) -> list[Json]:
        message: Json = {"role": "assistant"}
        text, calls = "", []
        content: list[Json] = []
        for part in parts:
            native = part.native or {}
            if type(part) is Call:
                function = {"name": part.name, "arguments": encode(part.arguments).decode()}
                calls.append({**native, "id": part.id, "type": "function", "function": function})
            elif type(part) is Text:
                text += part.text
            elif type(part) is Thinking:
                message |= native.get("echo", {})
                if tag := native.get("tag"):  # The chat template decides whether to keep it.
                    text += format_thinking(part.text, tag)
                elif native.get("field") == "content":
                    content = [{"type": "thinking", "thinking": [_build_text_part(part.text)]}]
                elif native.get("field") and "reasoning_details" not in message:
                    message[native["field"]] = part.text
        if content and text:
            content.append(_build_text_part(text))
        message["content"] = content or text or None
        if calls:
            message["tool_calls"] = calls
            if self.is_deepseek:
                message.setdefault("reasoning_content", "")
            if self.is_google and "extra_content" not in message:
                calls[0].setdefault("extra_content", _PLACEHOLDER_SIGNATURE)
        return [message]


def _build_text_part(text: str) -> Json:
    return {"type": "text", "text": text}


MODEL_CLASS = ChatModel
