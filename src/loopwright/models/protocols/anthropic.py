"""The Anthropic Messages protocol."""

import re
import time
from collections.abc import Coroutine, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

from msgspec import Raw, Struct
from msgspec.json import Decoder, decode, encode
from msgspec.structs import replace

from loopwright.messages import (
    Billing,
    Call,
    Citation,
    Opaque,
    Part,
    Prompt,
    Reply,
    Text,
    Thinking,
    Usage,
)
from loopwright.models import pricing
from loopwright.models.answer_tool import add_answer_tool, extract_answer
from loopwright.models.errors import ModelError
from loopwright.models.families import UNKNOWN_FAMILY, Family, find_family
from loopwright.models.http_model import EMPTY_TEXT, CallResult, Json, get_result_text
from loopwright.models.json_schema import alias_properties, build_strict_schema, rename_keys
from loopwright.models.model import BilledItem, Request, Surcharge, ToolSpec
from loopwright.models.options import Options
from loopwright.models.protocols.media import MediaModel
from loopwright.models.reply_parser import Block, ReplyParser, TokenCount
from loopwright.models.transport.decoding import decode_json, parse_arguments
from loopwright.models.transport.errors import parse_error

# Models before Claude 4.6 take a token budget in place of an effort level.
_THINKING_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 12288}
_MIN_THINKING_BUDGET = 1024
# An ARN, a gateway's alias or another vendor's model. It receives only the options that are set.
_DEFAULT_FAMILY = Family(("low", "medium", "high", "xhigh", "max"), "without_reasoning")
_SCHEMA_LIMIT_PATTERN = r"(?i)schema is too complex|grammar|parameters with union types"
_MAX_CACHE_MARKERS = 4
_CACHE_LOOKBACK_BLOCKS = 20  # A marker finds only the cache entries within this many blocks.
_STANDARD_BILLING_VALUES = (None, "", "standard", "global", "not_available")
# The categories in which a refusal before any output is not billed.
_UNBILLED_REFUSAL_CATEGORIES = (None, "cyber", "cryptanalysis", "general_harms")


class _UsageDetails(Struct, gc=False):
    web_search_requests: TokenCount = None
    thinking_tokens: TokenCount = None


class _TokenCounts(Struct, gc=False):
    input_tokens: TokenCount = None
    cache_read_input_tokens: TokenCount = None
    cache_creation_input_tokens: TokenCount = None
    output_tokens: TokenCount = None


class _Iteration(_TokenCounts, gc=False):
    """The token counts of one server-side pass of a request, with its `type` and `model`."""

    type: str = ""
    model: str | None = None

    def build_usage(self) -> Usage:
        return Usage(
            self.input_tokens or 0,
            self.cache_read_input_tokens or 0,
            self.cache_creation_input_tokens or 0,
            self.output_tokens or 0,
        )


class _Usage(_TokenCounts, gc=False):
    output_tokens_details: _UsageDetails | None = None
    server_tool_use: _UsageDetails | None = None
    service_tier: str | None = None
    speed: str | None = None
    inference_geo: str | None = None
    iterations: list[_Iteration] | None = None


class _Delta(Struct, gc=False):
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None
    signature: str | None = None
    citation: Any = None
    content: Any = None
    encrypted_content: Any = None
    stop_reason: str | None = None
    stop_details: Json | None = None
    container: Json | None = None


class _Event(Struct, gc=False):
    """A stream event, or a complete message."""

    type: str = ""
    index: int = 0
    id: str | None = None
    model: str | None = None
    delta: _Delta | None = None
    content_block: Json | None = None
    message: _Event | str | None = None
    content: list[Json] | None = None
    stop_reason: str | None = None
    stop_details: Json | None = None
    container: Json | None = None
    usage: _Usage | None = None
    incomplete: bool | None = None
    error: Any = None


class _TextBlock(Struct, gc=False, tag="text"):
    text: str


class _TextTurn(Struct, gc=False):
    """A message with only text. It is cheaper to build and to encode than dicts."""

    role: str
    content: tuple[_TextBlock]


_EVENT_DECODER = Decoder(_Event, strict=False)


@lru_cache(1024)
def _get_names_by_alias(tool: ToolSpec) -> dict[str, str]:
    return alias_properties(tool.parameters)[1]


class _AliasedCall(Block):
    """A call whose arguments use aliases, which `names_by_alias` maps to parameter names."""

    names_by_alias: dict[str, str]

    def __init__(self, names_by_alias: dict[str, str]) -> None:
        super().__init__(Call)
        self.names_by_alias = names_by_alias

    def build_part(self) -> Part:
        call = super().build_part()
        assert type(call) is Call
        # The aliases are stored, so that the call is sent back as the model wrote it.
        aliases = {name: alias for alias, name in self.names_by_alias.items()}
        arguments = rename_keys(call.arguments, self.names_by_alias)
        return replace(
            call, arguments=arguments, native={**(call.native or {}), "aliases": aliases}
        )


class AnthropicParser(ReplyParser):
    """Parses a message or its stream of events."""

    STOP_REASONS = {  # noqa: RUF012
        **dict.fromkeys(("end_turn", "tool_use", "stop_sequence"), "end"),
        **dict.fromkeys(("max_tokens", "model_context_window_exceeded"), "length"),
        **dict.fromkeys(("pause_turn", "compaction"), "pause"),
        "refusal": "refusal",
    }

    _container: Json | None = None
    _refusal_categories: tuple[Any, ...] = ()  # One for each model that declined.

    def parse_payloads(self, payloads: Sequence[bytes]) -> None:
        for payload in payloads:
            if payload == b"[DONE]":
                continue
            event = decode_json(_EVENT_DECODER, payload)
            kind, delta = event.type, event.delta
            if kind == "content_block_delta" and delta:
                block = self.blocks_by_key[event.index]
                if block.kind is Text and delta.text:
                    self.append_text(block, delta.text)
                else:
                    self._apply_delta(block, delta)
            elif kind == "content_block_start" and event.content_block:
                self.blocks_by_key[event.index] = self._parse_block(event.content_block)
            elif kind == "content_block_stop":
                if event.index in self.blocks_by_key:
                    self._close_block(self.blocks_by_key[event.index], event)
            elif kind == "message_start" and isinstance(event.message, _Event):
                if self.blocks:
                    raise ValueError("a second message started before the first one ended")
                self._parse_message(event.message)
            elif kind == "message_delta":
                self._update_metadata(delta or event, event.usage)
            elif kind == "message_stop":
                self.done = True
                return
            elif event.error or kind == "error":
                raise parse_error(event.error or event.message)
            elif (kind == "message" or event.content is not None) and not self.decoder.is_stream:
                self._parse_message(event)
                self.done = True

    def _parse_message(self, message: _Event) -> None:
        self.response_id, self.served_model = message.id or "", message.model or ""
        for content in message.content or ():
            self._parse_block(content)
        self._update_metadata(message, message.usage)

    def _parse_block(self, content: Json) -> Block:
        kind = content.pop("type")
        if kind == "text":
            block = self.start_block(Text)
            self.append_text(block, content.get("text"))
            if content.get("citations"):
                block.native = {"citations": content["citations"]}
        elif kind == "thinking":
            block = self.start_block(Thinking)
            self.append_text(block, content.pop("thinking", ""))
            block.native = {**content, "signature": content.get("signature") or ""}
        elif kind == "tool_use":
            block = self._start_call(content.get("name"))
            block.id, block.name = content.pop("id", None) or "", content.pop("name", None) or ""
            arguments = content.pop("input", None)  # In a stream, {} is a placeholder.
            block.append_arguments(arguments or (None if self.decoder.is_stream else {}))
            if content.get("caller") in (None, {"type": "direct"}):
                content.pop("caller", None)
            block.native = content
        else:
            block = self.start_block(Thinking if kind == "redacted_thinking" else Opaque)
            block.native = {"type": kind, **content}
            if kind == "fallback":
                self._refusal_categories += ((content.get("trigger") or {}).get("category"),)
            elif kind.endswith("_tool_use"):
                block.native.setdefault("id", "")
                prefix = "mcp:" if kind == "mcp_tool_use" else ""
                self.record_provider_tool(prefix + str(content.get("name")))
            elif kind.startswith("web_") or (
                kind == "mcp_tool_result" and not self.untrusted_tools
            ):
                # The corresponding call may be in an earlier, paused reply.
                self.record_provider_tool(kind.removesuffix("_tool_result"))
        return block

    def _start_call(self, tool_name: str | None) -> Block:
        block = self.start_block(Call)
        for tool in self.request.tools:
            if tool.name == tool_name:
                if names_by_alias := _get_names_by_alias(tool):
                    block = self.blocks[-1] = _AliasedCall(names_by_alias)
                break
        return block

    def _apply_delta(self, block: Block, delta: _Delta) -> None:
        if delta.partial_json and block.kind in (Call, Opaque):
            if block.server_parsed:
                block.reset_arguments()
            block.fragments.append(delta.partial_json)
            return
        if delta.thinking and block.kind is Thinking:
            self.append_text(block, delta.thinking)
        native = block.native = block.native or {}
        if delta.signature:
            native["signature"] = delta.signature
        if delta.citation:
            native.setdefault("citations", []).append(delta.citation)
        if delta.content:
            native["content"] = delta.content
        if delta.encrypted_content:
            native["encrypted_content"] = delta.encrypted_content

    def _close_block(self, block: Block, event: _Event) -> None:
        block.is_closed = True
        if event.incomplete:  # An incomplete block must not be executed or sent back.
            block.native = None
            block.fragments = ["".join(block.fragments) + "…"] if block.kind is Call else []

    def _update_metadata(self, source: _Event | _Delta, usage: _Usage | None) -> None:
        self.stop_reason = source.stop_reason or self.stop_reason
        if self.stop_reason == "refusal" and source.stop_details:
            self.refusal = str(source.stop_details.get("explanation") or "")
        self._container = source.container or self._container
        if not usage:
            return
        # The counts are cumulative. An omitted count, for which gateways send 0, is unchanged.
        previous_usage, server_tools = self.usage, usage.server_tool_use
        uncached_tokens, cache_read_tokens = usage.input_tokens, usage.cache_read_input_tokens
        cache_write_tokens = usage.cache_creation_input_tokens
        if not (uncached_tokens or cache_read_tokens or cache_write_tokens):
            uncached_tokens = cache_read_tokens = cache_write_tokens = None
        details = usage.output_tokens_details
        self.usage = Usage(
            previous_usage.input if uncached_tokens is None else uncached_tokens,
            previous_usage.cache_read if cache_read_tokens is None else cache_read_tokens,
            previous_usage.cache_write if cache_write_tokens is None else cache_write_tokens,
            usage.output_tokens or previous_usage.output,
            (server_tools and server_tools.web_search_requests) or previous_usage.searches,
            (details and details.thinking_tokens) or previous_usage.reasoning,
        )
        if usage.service_tier not in _STANDARD_BILLING_VALUES:
            self.update_billing(service_tier=usage.service_tier)
        if usage.speed and (self.is_tier_requested or usage.speed not in _STANDARD_BILLING_VALUES):
            self.update_billing(speed=usage.speed)
        if usage.inference_geo not in _STANDARD_BILLING_VALUES:
            self.update_billing(region=usage.inference_geo)
        if usage.iterations:
            self._record_iterations(usage.iterations)

    def _record_iterations(self, iterations: list[_Iteration]) -> None:
        """Add to `billing` the `iterations` that the top-level token counts exclude."""
        fallback_model = iterations[-1].type == "fallback_message" and iterations[-1].model
        if fallback_model:  # The top-level counts are those of this model alone.
            self.served_model = fallback_model
            self.update_billing(model=fallback_model)
        model_ids = dict.fromkeys(item.model for item in iterations if item.type == "message")
        categories = dict(zip(model_ids, self._refusal_categories, strict=False))
        other_usage = []
        for item in iterations:
            has_declined = fallback_model and item.model not in (None, fallback_model)
            category = categories.get(item.model)
            is_billed = item.output_tokens or category not in _UNBILLED_REFUSAL_CATEGORIES
            if (has_declined and is_billed) or item.type not in ("message", "fallback_message"):
                other_usage.append((item.model or self.served_model, item.build_usage()))
        if other_usage:
            self.update_billing(other_usage=tuple(other_usage))

    def finalize_blocks(self) -> None:
        if self.stop_reason == "schema_enforcement_failed":
            message = "The reply did not match its schema (schema_enforcement_failed)."
            raise ModelError(message, status=200, retryable=True, billed=True, usage=self.usage)
        for block in self.blocks:
            if not block.native:
                continue
            if block.kind is Opaque and block.fragments:
                block.native["input"] = parse_arguments("".join(block.fragments)) or {}
            elif block.kind is Text:
                block.citations = tuple(map(_parse_citation, block.native.get("citations", ())))
        if len(self.blocks) > 2:
            self._mark_separators()
        last_block = self.blocks[-1] if self.blocks else None
        if last_block and last_block.kind is Thinking and last_block.native == {"signature": ""}:
            last_block.native = None  # The block ended before its signature.
        if self._container and self.blocks:
            fields = {key: str(self._container.get(key)) for key in ("id", "expires_at")}
            self.start_block(Opaque).native = {"type": "container", **fields}
            self.blocks.insert(0, self.blocks.pop())

    def _mark_separators(self) -> None:
        """Keep each blank block that precedes thinking, so that `build_model_turn` sees the gap."""
        for block, successor in pairwise(self.blocks[1:]):
            precedes_thinking = successor.kind is Thinking and block.kind in (Text, Opaque)
            if precedes_thinking and not (block.native or "".join(block.fragments).strip()):
                block.kind, block.native = Text, {"type": "text"}


def _parse_citation(citation: Json) -> Citation:
    return Citation(
        str(citation.get("url") or citation.get("source") or ""),
        str(citation.get("title") or citation.get("document_title") or ""),
        str(citation.get("cited_text") or ""),
    )


class AnthropicModel(MediaModel):
    """The Messages API model `prefix:model_id`, at Anthropic, a cloud provider or a gateway."""

    parser_class = AnthropicParser
    path = "/v1/messages"
    key_header = "x-api-key"
    binds_thinking = resumes_paused_reply = True
    overhead_tokens = (20, 800)

    def __init__(self, prefix: str, model_id: str, options: Options) -> None:
        self._rejected_schemas: list[Json] = []  # Output schemas that the server cannot compile.
        super().__init__(prefix, model_id, options)

    def configure_protocol(self) -> None:
        match = re.search(r"claude-(?:[a-z]+-)?(\d+)(?:[-.](\d)(?!\d))?", self.id)
        self.version = (int(match[1]), int(match[2] or 0)) if match else None
        family = find_family(self.id) if "claude" in self.id else UNKNOWN_FAMILY
        family = self.family = _DEFAULT_FAMILY if family is UNKNOWN_FAMILY else family
        self.effort = family.select_effort(self.effort)
        min_default_max_tokens = 32_000 if self.effort in ("xhigh", "max") else 0
        if not self.max_tokens:  # An interrupted attempt is charged its whole reservation.
            self.budget_max_tokens = max(UNKNOWN_FAMILY.default_max_tokens, min_default_max_tokens)
        max_tokens = self.max_tokens or max(family.default_max_tokens, min_default_max_tokens)
        self.max_tokens = min(max_tokens, family.max_output_tokens or max_tokens)
        self.sampling_fields = family.select_sampling(self.effort, self.temperature, self.top_p)
        # The text of default thinking is returned only on request.
        self.sends_thinking = bool(self.effort) or (
            family.reasons_by_default and "thinking" not in self.extra
        )
        self.image_tokens = 1650 if self.version and self.version < (4, 7) else 4800
        self.cache_marker: Json = {"cache_control": {"type": "ephemeral"}} if self.cache else {}
        if self.cache == "1h":
            self.cache_marker["cache_control"]["ttl"] = "1h"
            self._price_conditions = {**self._price_conditions, "ttl": "1h"}
        self.static_fields: Json = {"model": self.id, "stream": self.stream}
        if not self.provider.cloud:
            self.static_fields |= self.cache_marker
        elif self.cache_marker:  # Bedrock and Vertex reject a top-level `cache_control`.
            self.last_block_fields = b"," + encode(self.cache_marker)[1:-1]
        if betas := self.endpoint.body_betas:
            extra_betas = self.extra.get("anthropic_beta") or ()
            self.extra["anthropic_beta"] = list(dict.fromkeys([*extra_betas, *betas]))

    def reply(self, request: Request) -> Coroutine[Any, Any, Reply]:
        return self._reply_with_schema(request) if request.output else super().reply(request)

    async def _reply_with_schema(self, request: Request) -> Reply:
        if request.output not in self._rejected_schemas:
            try:
                return await super().reply(request)
            except ModelError as error:
                is_limit = error.status == 400 and re.search(_SCHEMA_LIMIT_PATTERN, error.message)
                if not (is_limit and request.output):
                    raise
                if request.output not in self._rejected_schemas:
                    self._rejected_schemas.append(request.output)
        return extract_answer(await super().reply(add_answer_tool(request)))

    def itemize_bill(
        self, usage: Usage, billing: Billing | None, price: pricing.Price | None
    ) -> list[BilledItem]:
        if not (billing and billing.model):
            return super().itemize_bill(usage, billing, price)
        other_usage = ((billing.model, usage), *billing.other_usage)
        billing = replace(billing, model="", other_usage=other_usage)
        return super().itemize_bill(Usage(), billing, price)[1:]

    def encode_body(self, request: Request, max_tokens: int | None) -> bytes:
        body = super().encode_body(request, max_tokens)
        if self.cache_marker and _count_new_blocks(request) >= _CACHE_LOOKBACK_BLOCKS:
            return self._mark_previous_turn(body)
        return body

    def _mark_previous_turn(self, body: bytes) -> bytes:
        """Return `body` with a cache marker at the end of the previous request's messages."""
        if body.count(b'"cache_control":{') >= _MAX_CACHE_MARKERS:
            return body
        fields = decode(body, type=dict[str, Raw])
        messages = decode(fields["messages"], type=list[Raw])
        for index in reversed(range(len(messages) - 1)):
            if (message := decode(messages[index]))["role"] == "user":
                message["content"][-1] |= self.cache_marker
                messages[index] = Raw(encode(message))
                break
        return encode({**fields, "messages": messages})

    def build_fields(self, request: Request, max_tokens: int | None) -> Json:
        fields: Json = {**self.static_fields, **self.sampling_fields, "max_tokens": max_tokens}
        if request.instructions.strip():  # A cache marker shares them across sessions.
            fields["system"] = [{"type": "text", "text": request.instructions, **self.cache_marker}]
        if self.sends_thinking:
            fields |= self._build_thinking_fields(max_tokens or 0)
        if self.provider_tools:
            fields |= self._build_container_field(request)
        if request.output:
            schema = self.get_output_schema(request.output)
            output_config = fields.setdefault("output_config", {})
            output_config["format"] = {"type": "json_schema", "schema": schema}
        return fields

    def _build_container_field(self, request: Request) -> Json:
        """Return the field that reuses the latest unexpired code container in `request`."""
        for message in reversed(request.messages):
            if type(message) is Reply and message.origin == self.origin and message.parts:
                native = message.parts[0].native or {}
                if native.get("type") == "container":
                    now = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(time.time()))
                    return {"container": native["id"]} if now < native["expires_at"] else {}
        return {}

    def _build_thinking_fields(self, max_tokens: int) -> Json:
        effort, family = self.effort, self.family
        if effort == "none":
            return {"thinking": {"type": family.thinking_off}} if family.thinking_off else {}
        if effort and family.thinking == "budget":
            budget = min(_THINKING_BUDGETS.get(effort, 24_000), max_tokens * 3 // 4)
            is_enabled = budget >= _MIN_THINKING_BUDGET
            return {"thinking": {"type": "enabled", "budget_tokens": budget}} if is_enabled else {}
        fields: Json = {"thinking": {"type": "adaptive", "display": "summarized"}}
        return fields | {"output_config": {"effort": effort}} if effort else fields

    def adapt_to_error(self, error: ModelError) -> bool:
        if error.status == 401 and self.endpoint.login:
            return self.endpoint.login.discard_token()
        if is_rejected := any(name in error.message for name in self.sampling_fields):
            self.sampling_fields = {}
        return is_rejected

    def build_tools(self, tools: Sequence[ToolSpec]) -> list[Json]:
        declarations: list[Json] = [
            {
                "name": tool.name,
                "description": tool.description,
                "input_schema": alias_properties(tool.parameters)[0],
            }
            for tool in tools
        ]
        if declarations:
            declarations[-1] |= self.cache_marker
        return declarations

    def build_user_turn(self, results: list[CallResult], prompts: list[Prompt]) -> list[Json]:
        content: list[Json] = []
        for call, result in results:
            text = get_result_text(result)
            block: Json = {"type": "tool_result", "tool_use_id": call.id, "content": text}
            if result.status != "ok":
                block["is_error"] = True
            elif result.media:  # An error result may contain only text.
                media_blocks = self.build_media_parts(result.media, is_result=True)
                block["content"] = [{"type": "text", "text": text}, *media_blocks]
            content.append(block)
        for prompt in prompts:
            if prompt.media:
                content += self.build_media_parts(prompt.media)
            if prompt.text.strip():
                content.append({"type": "text", "text": prompt.text})
        return [{"role": "user", "content": content or [{"type": "text", "text": EMPTY_TEXT}]}]

    def build_text_turns(self, prompt: Prompt, answer: Text) -> Sequence[object]:
        user_turn = _TextTurn("user", (_TextBlock(prompt.text),))
        return user_turn, _TextTurn("assistant", (_TextBlock(answer.text),))

    def build_model_turn(self, parts: Sequence[Part], is_complete: bool) -> list[Json]:
        blocks = list(filter(None, map(_build_block, parts)))
        result_ids = () if is_complete else [block.get("tool_use_id") for block in blocks]
        content: list[Json] = []
        follows_removed_block = False
        for block in blocks:
            kind = block["type"]
            # The API rejects blank text, and a provider-side call without its result.
            if (kind == "text" and not block["text"].strip()) or (
                not is_complete and kind.endswith("_tool_use") and block["id"] not in result_ids
            ):
                follows_removed_block = bool(content) and content[-1]["type"].endswith("thinking")
            # It also rejects thinking blocks that a removal has made adjacent.
            elif not (follows_removed_block and kind.endswith("thinking")):
                content.append(block)
                follows_removed_block = False
        while content and content[-1]["type"].endswith("thinking"):
            content.pop()
        return [{"role": "assistant", "content": content}] if content else []

    def convert_output_schema(self, schema: Json) -> Json | None:
        return build_strict_schema(
            schema,
            max_optional=24,
            max_unions=16,
            allow_recursion=False,
            allow_ref_description=True,
        )

    def can_enforce_schema(self, with_tools: bool) -> bool:
        return super().can_enforce_schema(with_tools) and (self.version or (0, 0)) >= (4, 5)

    def get_provider_tool_surcharge(self) -> Surcharge:
        use_count = search_count = 0
        for tool in self.provider_tools:
            kind, max_uses = str(tool.get("type")), tool.get("max_uses")
            # Versions dated 2026 or later filter their results with code, in unlimited passes.
            is_direct = kind < kind[:-8] + "2026" or tool.get("allowed_callers") == ["direct"]
            if not (kind.startswith(("web_search_", "web_fetch_")) and is_direct):
                return Surcharge(unbounded_reason=f"the provider tool {kind} has no usage limit")
            if not isinstance(max_uses, int):
                return Surcharge(unbounded_reason=f"the provider tool {kind} has no max_uses")
            use_count += max_uses
            search_count += max_uses if kind.startswith("web_search_") else 0
        return Surcharge(searches=search_count, rounds=use_count)


def _count_new_blocks(request: Request) -> int:
    """Return the number of blocks in `request` from the latest reply on, or 0 if it has none."""
    block_count = 0
    for message in reversed(request.messages):
        if isinstance(message, Reply):
            return block_count + len(message.parts)
        block_count += 1 + len(message.media)
    return 0


def _build_block(part: Part) -> Json | None:
    """Return the content block for `part`, or None if it is not sent back."""
    native = part.native or {}
    if type(part) is Call:
        block = {**native, "type": "tool_use", "id": part.id, "name": part.name}
        aliases = block.pop("aliases", None)
        block["input"] = rename_keys(part.arguments, aliases) if aliases else part.arguments
        return block
    if type(part) is Text:
        return {**native, "type": "text", "text": part.text}
    if type(part) is Thinking and "signature" in native:
        return {**native, "type": "thinking", "thinking": part.text}
    return None if native.get("type") in (None, "container") else native


MODEL_CLASS = AnthropicModel
