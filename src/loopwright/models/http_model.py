"""The base class of the four HTTP protocols: request encoding and its per-run cache."""

import hashlib
import os
import re
import string
import threading
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

from msgspec import Raw
from msgspec.json import encode
from msgspec.structs import replace

from loopwright.messages import (
    Call,
    Message,
    Part,
    Prompt,
    Reply,
    Text,
    Thinking,
    ToolResult,
    count_content_bytes,
)
from loopwright.models import pricing, request_guard
from loopwright.models.auth import ENDPOINT_CLASSES, Route
from loopwright.models.errors import ModelError
from loopwright.models.families import get_min_window
from loopwright.models.json_schema import build_strict_schema, normalize_parameters
from loopwright.models.model import Model, Request, Surcharge, ToolSpec
from loopwright.models.options import Options
from loopwright.models.providers import PROVIDERS
from loopwright.models.reply_parser import ReplyParser
from loopwright.models.transport import http
from loopwright.threads import in_thread

type Json = dict[str, Any]
type CallResult = tuple[Call, ToolResult]  # The call has the id and name that the provider sees.

EMPTY_TEXT = "(empty)"
_CONTINUE_PROMPT = Prompt("Continue.")
_IDENTIFIER_PATTERN = re.compile(r"[a-zA-Z0-9_-]{1,64}")
_BASE62_DIGITS = string.digits + string.ascii_letters
_MAX_CACHED_TOOL_LISTS = 64
_MAX_INLINE_BYTES = 2**22  # Encoding takes about 5 ms per MB of files.
_PROVIDER_TOOL_TOKENS = 10_000  # The hidden definition and instructions of one provider tool.
_HOSTS_BY_DOMAIN = {"azure.com": "azure", "openrouter.ai": "openrouter"}  # For any `base_url`.
_VENDORS_BY_PREFIX = {"claude": "anthropic", "gemini": "google", "gpt": "openai"}
_STATUS_HINTS: dict[int | None, str] = {
    401: " (Check the API key.)",
    404: " (Check the model's name and base_url.)",
}


class HTTPModel(Model):
    """The HTTP model `prefix:model_id` with `options`. A subclass sets its `parser_class`."""

    parser_class: type[ReplyParser]
    path: ClassVar[str]
    messages_field = "messages"
    key_header = ""  # The header that carries the API key. Empty for a bearer token.
    resumes_paused_reply = False  # Whether a paused reply is sent back as the last message.
    last_block_fields = b""  # Encoded JSON fields to add to the last block of the last message.
    max_reply_bytes = http.MAX_REPLY_BYTES
    # The maximum that the provider adds to any request, and in addition to a request with tools.
    overhead_tokens: tuple[int, int]

    def __init__(self, prefix: str, model_id: str, options: Options) -> None:
        self.name, self.id, self.prefix = f"{prefix}:{model_id}", model_id, prefix
        self.provider = provider = PROVIDERS[prefix]
        self.max_tokens = options.get("max_tokens")
        self.context_window = options.get("context_window")
        self.price = pricing.parse_price(options.get("price"))
        self.concurrency = options.get("concurrency")
        self.retries = retries if (retries := options.get("retries")) is not None else self.retries
        self.effort = options.get("effort")
        self.temperature, self.top_p = options.get("temperature"), options.get("top_p")
        self.cache = options.get("cache", True)
        self.stream = options.get("stream") is not False
        self.timeout = options.get("timeout") or 3600.0
        self.idle_timeout = options.get("idle_timeout") or 600.0
        self.extra = extra = dict(options.get("extra") or {})
        self.provider_tools = list(options.get("provider_tools") or ())
        self._native_output = options.get("native_output")
        self._tools_cache: dict[int, tuple[tuple[ToolSpec, ...], Raw]] = {}
        self._output_schema_cache: tuple[Json, Json | None] | None = None
        route = Route(self.name, model_id, self.build_path(), self.key_header, self.stream)
        self.endpoint = endpoint = ENDPOINT_CLASSES[provider.cloud](provider, route, options)
        if base_model := options.get("base_model"):
            self.id = base_model  # It selects the parameters and the price. `route` has the alias.
            if self.provider.protocol != "gemini":  # Gemini's URL names the model.
                endpoint.body_overrides = {"model": model_id, **endpoint.body_overrides}
        self.min_published_window = get_min_window(self.id)
        self._price_conditions = self._build_price_conditions()
        self._possible_conditions = pricing.list_possible_conditions(provider.pricing_id, extra)
        # Identifies the replies whose signatures and opaque blocks this model accepts. Azure's
        # encrypted reasoning is valid only on the resource that produced it.
        host_origin = f"{self.name}@{endpoint.host}"
        is_host_bound = self.provider.cloud == "azure" and route.path == "/responses"
        self.origin = self.name if endpoint.is_official and not is_host_bound else host_origin
        self._origin_aliases = (self.name, host_origin) if endpoint.is_official else ()
        self.configure_protocol()
        self.needs_price_lookup = False
        if not self.price and (key := self._get_catalog_key()):
            is_deferred = pricing.register_price_source(self.origin, key, self._price_conditions)
            self.needs_price_lookup = not is_deferred

    def accepts_origin(self, origin: str) -> bool:
        # Stored sessions may name an official host's origin with or without the host.
        return origin == self.origin or origin in self._origin_aliases

    def _build_price_conditions(self) -> dict[str, str]:
        """Return the settings of this model that select its published price."""
        endpoint, extra = self.endpoint, self.extra
        domain = ".".join(endpoint.host.split(".")[-2:])
        host = _HOSTS_BY_DOMAIN.get(domain, self.provider.pricing_id)
        region = extra.get("inference_geo") or ""
        if host == "aws":
            region = "us-gov" if "us-gov" in self.name + endpoint.region else ""
        elif host == "azure" or self.provider.cloud == "vertex":
            region = endpoint.region.strip().lower()
        elif endpoint.host.endswith(".api.openai.com"):
            region = endpoint.host.partition(".")[0]
        conditions = {key: str(extra[key]) for key in ("service_tier", "speed") if extra.get(key)}
        return conditions | {"host": host, "region": region}

    # Methods that each protocol overrides.

    def configure_protocol(self) -> None:
        """Compute the values that are the same for every request."""

    def build_path(self) -> str:
        """Return the request path, relative to the base URL."""
        return self.path

    def build_fields(self, request: Request, max_tokens: int | None) -> Json:
        """Return the body fields for `request` and `max_tokens`, except messages and tools."""
        raise NotImplementedError

    def build_system_message(self, request: Request) -> Json | None:
        """Return the message that precedes the history of `request`, if the protocol has one."""
        return None

    def build_tools(self, tools: Sequence[ToolSpec]) -> list[Json]:
        """Return the declarations of `tools`."""
        raise NotImplementedError

    def build_user_turn(self, results: list[CallResult], prompts: list[Prompt]) -> list[Json]:
        """Return the messages for the tool `results` and the `prompts` that follow one reply."""
        raise NotImplementedError

    def build_model_turn(self, parts: Sequence[Part], is_complete: bool) -> list[Json]:
        """Encode a reply's `parts`. `is_complete` is False if it stopped and is not resumed."""
        raise NotImplementedError

    def build_text_turns(self, prompt: Prompt, answer: Text) -> Sequence[object]:
        """Return the messages for `prompt` and its `answer`, which have only non-blank text."""
        return self.build_user_turn([], [prompt]) + self.build_model_turn([answer], True)

    def get_call_id(self, call: Call, is_same_origin: bool) -> str:
        """Return the id to send for `call`. `is_same_origin` is True if this model generated it."""
        return sanitize_id(call.id, _IDENTIFIER_PATTERN)

    def convert_output_schema(self, schema: Json) -> Json | None:
        """Return `schema` in a form that the provider can enforce, or None if there is none."""
        return build_strict_schema(schema)

    def can_enforce_schema(self, with_tools: bool) -> bool:
        """Return the default of `native_output`, for a request that has tools if `with_tools`."""
        mode = self.provider.native_output
        is_known_server = self.endpoint.is_official or not self.provider.pricing_id
        return is_known_server and mode != "never" and (mode == "always" or not with_tools)

    def get_provider_tool_surcharge(self) -> Surcharge:
        """Return the upper bound on the searches and model passes of `provider_tools`."""
        return Surcharge(unbounded_reason="its provider_tools have no limit on the number of uses")

    # Methods that all protocols share.

    async def reply(self, request: Request) -> Reply:
        if request_guard.overrides or request_guard.ENVIRONMENT_VARIABLE in os.environ:
            request_guard.check_request_allowed(self.name)
        max_tokens = self.max_tokens
        if request.max_tokens and not (max_tokens and max_tokens < request.max_tokens):
            max_tokens = request.max_tokens
        endpoint, history = self.endpoint, self._get_history_encoder(request)
        if history.is_large(request):
            data = await in_thread(self._encode_exclusively, history, request, max_tokens)
        else:
            data = self.encode_body(request, max_tokens)
        if endpoint.cached_target:
            address, headers = endpoint.cached_target
        else:
            address, headers, data = await endpoint.resolve_target(data)
        body = http.RequestBody(data)
        del data  # `body` releases the bytes once they are sent.
        parser = self.parser_class(request, endpoint.decoder_class())
        parser.is_tier_requested = "service_tier" in self.extra or "speed" in self.extra
        idle_timeout = self.idle_timeout if self.stream else self.timeout
        try:
            await http.send_request(
                address, headers, body, parser, self.timeout, idle_timeout, self.max_reply_bytes
            )
            reply = parser.build_reply(self.origin, max_tokens)
            is_requested_model = reply.served_model == endpoint.route.model_id
            return replace(reply, served_model="") if is_requested_model else reply
        except ModelError as error:
            error.model, error.request_id = self.name, parser.request_id
            error.billing = parser.billing
            if error.status == 429 and not (parser.blocks or parser.usage.total_tokens):
                error.billed = False  # A stream was throttled before it produced anything.
            error.message += _STATUS_HINTS.get(error.status, "")
            endpoint.redact_error(error, headers)
            raise
        finally:
            if parser.billing:
                self._record_served_tier(parser.billing.service_tier.lower())

    def _record_served_tier(self, tier: str) -> None:
        """Add `tier` to the prices that later reservations allow for, if it is a premium one."""
        conditions = {"service_tier": tier}
        if tier in pricing.PREMIUM_TIERS and conditions not in self._possible_conditions:
            self._possible_conditions = [*self._possible_conditions, conditions]
            if self._cached_info:  # Expire it. The catalog stays loaded.
                self._cached_info = 0, self._cached_info[1]

    def _get_history_encoder(self, request: Request) -> _HistoryEncoder:
        cache = request.transport.cache
        encoder: _HistoryEncoder = cache.get(self) or cache.setdefault(self, _HistoryEncoder(self))
        return encoder

    def _encode_exclusively(
        self, history: _HistoryEncoder, request: Request, max_tokens: int | None
    ) -> bytes:
        with history.lock:  # The thread of a cancelled attempt may still be using it.
            return self.encode_body(request, max_tokens)

    def encode_body(self, request: Request, max_tokens: int | None) -> bytes:
        """Return the JSON body for `request` and `max_tokens`, reusing encoded messages."""
        history = self._get_history_encoder(request)
        try:
            fields = self.build_fields(request, max_tokens)
            if request.tools or self.provider_tools:
                fields["tools"] = self._encode_tools(request.tools)
            if request.has_cost_limit and self._price_conditions["host"] == "openrouter":
                fields |= self._build_max_price_field()
            if self.extra or self.endpoint.body_overrides:
                fields = _merge_fields(fields, self.endpoint.body_overrides)
                fields = _merge_fields(fields, self.extra)
            prefix = b'%b,"%b":[' % (encode(fields)[:-1], self.messages_field.encode())
            turns = history.encode_messages(request)
            if system_message := self.build_system_message(request):
                prefix += encode(system_message)
            start, stop, suffix = 0 if system_message else 1, len(turns), b"]}"
            if self.last_block_fields:  # Insert them before the `}]}` that closes the message.
                stop, suffix = -3, self.last_block_fields + b"}]}]}"
            return b"".join((prefix, memoryview(turns)[start:stop], suffix))
        except (ValueError, TypeError, RecursionError) as error:
            raise ModelError(f"The request cannot be encoded: {error}", model=self.name) from None

    def _build_max_price_field(self) -> Json:
        """Return the field that excludes the OpenRouter routes above the reserved price."""
        info = self.get_info_sync()
        if self.price or not info.price:
            return {}
        rates = {"prompt": info.price.input, "completion": info.price.output}
        return {"provider": {"max_price": {k: v * info.max_markup for k, v in rates.items()}}}

    def _encode_tools(self, tools: tuple[ToolSpec, ...]) -> Raw:
        if cache_entry := self._tools_cache.get(id(tools)):
            return cache_entry[1]
        normalized_tools = []
        for tool in tools:
            try:
                parameters = normalize_parameters(tool.parameters)
            except ValueError as error:
                raise ValueError(f"in the tool {tool.name}, {error}.") from None
            normalized_tools.append(ToolSpec(tool.name, tool.description, parameters))
        encoded_tools = Raw(encode(self.build_tools(normalized_tools) + self.provider_tools))
        if len(self._tools_cache) >= _MAX_CACHED_TOOL_LISTS:
            self._tools_cache.clear()
        self._tools_cache[id(tools)] = tools, encoded_tools  # Holding `tools` prevents id reuse.
        return encoded_tools

    def get_output_schema(self, schema: Json) -> Json | None:
        """Return the cached result of `convert_output_schema(schema)`."""
        cache_entry = self._output_schema_cache
        if not cache_entry or cache_entry[0] is not schema:
            cache_entry = self._output_schema_cache = schema, self.convert_output_schema(schema)
        return cache_entry[1]

    def supports_native_output(self, schema: Json, with_tools: bool) -> bool:
        is_enabled = self._native_output
        if is_enabled is None:  # Search citations cannot be combined with an output schema.
            is_enabled = not self.provider_tools and self.can_enforce_schema(with_tools)
        return is_enabled and self.get_output_schema(schema) is not None

    def get_surcharge(self, request: Request) -> Surcharge:
        tokens, tool_tokens = self.overhead_tokens
        if request.tools or request.output or self.provider_tools:
            tokens += tool_tokens + _PROVIDER_TOOL_TOKENS * len(self.provider_tools)
        surcharge = self.get_provider_tool_surcharge() if self.provider_tools else Surcharge()
        reason = self._unbounded_reason or surcharge.unbounded_reason
        return Surcharge(tokens, surcharge.searches, surcharge.rounds, reason)

    @cached_property
    def _unbounded_reason(self) -> str:
        extra, tier = self.extra, self.extra.get("service_tier")
        if tier in pricing.PREMIUM_TIERS and not self.price and (entry := self._catalog_entry):
            extra = extra | {"service_tier": None} if pricing.has_tier_price(entry, tier) else extra
        reason = pricing.get_unbounded_reason(self.endpoint.route.model_id, extra)
        return reason or pricing.get_unbounded_reason(self.id, {})

    def _get_catalog_key(self, model_id: str = "") -> pricing.CatalogKey | None:
        model_id = model_id or self.id
        if not (pricing_id := self.provider.pricing_id):
            return None
        if self.id != self.endpoint.route.model_id and not self.endpoint.is_official:
            pricing_id = _VENDORS_BY_PREFIX.get(model_id.partition("-")[0], pricing_id)
        # An unknown host is assumed to be a gateway, unless the model has open weights.
        is_self_hosted = not self.endpoint.is_official and re.search("oss|gemma", model_id)
        return pricing.CatalogKey(
            model_id, "" if is_self_hosted else pricing_id, self.endpoint.public_url
        )


class _HistoryEncoder:
    """Converts a history to turns that `model` accepts, and encodes each turn once in a run."""

    def __init__(self, model: HTTPModel) -> None:
        self._model = model
        self._messages: tuple[Message, ...] = ()
        self._prefix_change_index = 0
        self._turns = bytearray()
        self._content_bytes = 0
        self.lock = threading.Lock()

    def is_large(self, request: Request) -> bool:
        """Return whether this run's messages, up to `request`, are too slow for the event loop."""
        for message in request.messages[len(self._messages) :]:
            if not isinstance(message, Reply):
                self._content_bytes += count_content_bytes(message)
        return self._content_bytes > _MAX_INLINE_BYTES

    def encode_messages(self, request: Request) -> bytearray:
        """Return the items of the JSON message array of `request`, each preceded by a comma."""
        messages, start = request.messages, len(self._messages)
        is_same_change_index = request.prefix_change_index == self._prefix_change_index
        is_same_prefix = is_same_change_index and messages[:start] == self._messages
        if is_same_prefix and start == len(messages):
            return self._turns
        # Adjacent messages may merge into one turn, except where a reply follows a user turn.
        follows_user_turn = is_same_prefix and start and type(messages[start - 1]) is not Reply
        if not (follows_user_turn and self._select_parts(request, start)):
            start = 0
        encoded_turns = encode(self._build_turns(request, start))
        if not start:
            self._turns.clear()
        if encoded_turns != b"[]":
            self._turns += b","
            self._turns += memoryview(encoded_turns)[1:-1]
        self._messages, self._prefix_change_index = messages, request.prefix_change_index
        return self._turns

    def _build_turns(self, request: Request, start: int) -> list[object]:
        model, messages = self._model, request.messages
        turns: list[object] = []
        calls: dict[str, Call] = {}
        results: list[CallResult] = []
        prompts: list[Prompt] = []
        for index in range(start, len(messages)):
            message = messages[index]
            if type(message) is Prompt:
                prompts.append(message)
            elif type(message) is ToolResult:
                call = calls.get(message.call) or Call(message.call, message.tool, {})
                results.append((call, message))
            elif len(prompts) == 1 and not results and (answer := _get_answer(messages, index)):
                turns += model.build_text_turns(prompts.pop(), answer)
            elif type(message) is Reply and (parts := self._select_parts(request, index)):
                if results or prompts:
                    turns += model.build_user_turn(results, prompts)
                    results, prompts = [], []
                is_same_origin = model.accepts_origin(message.origin)
                for part_index, part in enumerate(parts):
                    if type(part) is Call:
                        calls[part.id] = self._sanitize_call(part, is_same_origin)
                        parts[part_index] = calls[part.id]
                successor = messages[min(index + 1, len(messages) - 1)]
                is_paused = is_same_origin and message.stop == "pause"
                has_continuation = type(successor) is Reply and successor.origin == message.origin
                is_resumed = is_paused and has_continuation and model.resumes_paused_reply
                turns += model.build_model_turn(parts, is_resumed or message.stop == "end")
                if type(successor) is Reply and not is_resumed:  # Providers reject a prefill.
                    prompts.append(_CONTINUE_PROMPT)
        if results or prompts:
            turns += model.build_user_turn(results, prompts)
        return turns

    def _select_parts(self, request: Request, index: int) -> list[Part]:
        """Return the parts of the reply at `index` in `request` that this model may receive."""
        reply = request.messages[index]
        if type(reply) is not Reply:
            return []
        parts: list[Part] = []
        is_same_origin = self._model.accepts_origin(reply.origin)
        is_thinking_stale = self._model.binds_thinking and index < request.prefix_change_index
        for part in reply.parts:
            if type(part) is Call:
                parts.append(part if is_same_origin else replace(part, native=None))
            elif type(part) is Text:
                if part.text.strip() or (is_same_origin and part.native):
                    parts.append(part if is_same_origin else Text(part.text))
            elif is_same_origin and not (type(part) is Thinking and is_thinking_stale):
                parts.append(part)
        while parts and type(parts[-1]) is Thinking:  # Providers reject trailing thinking.
            parts.pop()
        return parts

    def _sanitize_call(self, call: Call, is_same_origin: bool) -> Call:
        call_id, name = self._model.get_call_id(call, is_same_origin), call.name
        if not _IDENTIFIER_PATTERN.fullmatch(name):
            name = re.sub(r"[^a-zA-Z0-9_-]", "_", name)[:64] or "unnamed"
        if call_id == call.id and name == call.name and call.arguments is not None:
            return call
        return Call(call_id, name, call.arguments or {}, native=call.native)


def _get_answer(messages: Sequence[Message], index: int) -> Text | None:
    """Return the only part of the reply at `index`, if it is plain text between text prompts."""
    reply, prompt = messages[index], messages[index - 1]
    if type(reply) is not Reply or reply.stop != "end" or len(reply.parts) != 1:
        return None
    if type(prompt) is not Prompt or prompt.media or not prompt.text.strip():
        return None
    if index + 1 == len(messages) or type(messages[index + 1]) is not Prompt:
        return None
    part = reply.parts[0]
    return part if type(part) is Text and not part.native and part.text.strip() else None


def sanitize_id(call_id: str, pattern: re.Pattern[str], length: int = 24) -> str:
    """Return `call_id` if it matches `pattern`, or else its hash in `length` base-62 digits."""
    if pattern.fullmatch(call_id):
        return call_id
    digest = hashlib.sha256(call_id.encode()).digest()
    return "".join([_BASE62_DIGITS[byte % 62] for byte in digest[:length]])


def get_result_text(result: ToolResult) -> str:
    """Return the text of `result`, or a placeholder if it is blank, which providers reject."""
    return result.text if result.text and not result.text.isspace() else EMPTY_TEXT


def _merge_fields(fields: Mapping[str, Any], overrides: Mapping[str, Any]) -> Json:
    merged_fields = dict(fields)
    for key, value in overrides.items():
        if value is None:
            merged_fields.pop(key, None)
        elif isinstance(value, Mapping) and isinstance(merged_fields.get(key), dict):
            merged_fields[key] = _merge_fields(merged_fields[key], value)
        else:
            merged_fields[key] = value
    return merged_fields
