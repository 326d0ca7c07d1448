"""The `Model` interface, and `call_models`, the only layer that retries a request or falls back."""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

from msgspec import Struct, field
from msgspec.structs import replace

from loopwright.backoff import compute_backoff
from loopwright.events import Event, RetryEvent
from loopwright.messages import (
    Billing,
    Call,
    Media,
    Message,
    Reply,
    Usage,
    build_prompt,
)
from loopwright.models import pricing
from loopwright.models.errors import ModelError
from loopwright.models.price_cache import CatalogValues, find_catalog_values
from loopwright.models.pricing import Price
from loopwright.threads import KeyedSemaphore, in_thread

MAX_BACKOFF_SECONDS = 8.0
MAX_RETRY_AFTER_SECONDS = 120.0  # A server that requests a longer delay counts as unavailable.
_INVALID_REQUEST_STATUSES = (400, 422)
_KINDS_WITHOUT_FALLBACK = ("overflow", "bad_call", "refusal")

logger = logging.getLogger("loopwright.models")
_catalog_lock = KeyedSemaphore()


class ToolSpec(Struct, frozen=True, eq=False):
    """A tool's `name` (valid for every provider), `description` and `parameters` JSON Schema."""

    name: str
    description: str
    parameters: dict[str, Any]


class TransportState(Struct, eq=False):
    """The internal `on_call` callback and `cache` that the runtime passes with a request."""

    # Receives each tool call, in order, once its arguments are complete and while the reply is
    # still streaming, so that a read-only tool can start early. A model may omit it.
    on_call: Callable[[Call], None] | None = None
    # Encoded messages and size estimates, reused by the later steps of the same run.
    cache: dict[Any, Any] = field(default_factory=dict)


class Request(Struct, frozen=True, eq=False):
    """The immutable input of one model call.

    Attributes:
        messages: The history. Each reply is followed directly by its tool results, in call order.
        instructions: The system prompt.
        tools: The tool declarations. The tuple keeps its identity while the tools are unchanged.
        output: A JSON Schema for the answer, set only if `supports_native_output` accepts it.
        max_tokens: An output limit below the model's own, set when the budget requires one.
        has_cost_limit: Whether the bill must stay within the prices in the model's `ModelInfo`.
        prefix_change_index: Messages before this index were generated under a different prefix,
            so their prefix-bound thinking must be omitted.
        session: The session id, for providers that route their prompt cache by a key.
        emit: Receives text, thinking and retry events as they arrive. None if there is no consumer.
        transport: Internal callbacks and caches.
        streams_answer: Whether `emit` also accepts the `AnswerDelta`s of a `final_answer` call.
    """

    messages: tuple[Message, ...]
    instructions: str = ""
    tools: tuple[ToolSpec, ...] = ()
    output: dict[str, Any] | None = None
    max_tokens: int | None = None
    prefix_change_index: int = 0
    session: str = ""
    emit: Callable[[Event], None] | None = None
    transport: TransportState = field(default_factory=TransportState)
    has_cost_limit: bool = False
    streams_answer: bool = False

    def replace(self, **changes: Any) -> Self:
        """Return a copy in which the fields named in `changes` have the new values."""
        return replace(self, **changes)


class ModelInfo(Struct, frozen=True):
    """A model's `price` and `context_window`. None means unknown.

    `published_window` is the provider's limit. A user may configure a lower `context_window`.
    `possible_prices` may replace `price` because of the account's default tier or region.
    A bill may exceed them by the factor `max_markup`, because of the deployment or route.
    """

    price: Price | None = None
    context_window: int | None = None
    published_window: int | None = None
    possible_prices: tuple[Price, ...] = ()
    max_markup: float = 1.0

    def get_max_rates(self, input_tokens: int) -> tuple[float, float]:
        """Return the highest input and output rates that may apply to `input_tokens`, or zeros."""
        prices = filter(None, (self.price, *self.possible_prices))
        rates = [price.get_max_rates(input_tokens) for price in prices] or [(0.0, 0.0)]
        input_rates, output_rates = zip(*rates, strict=True)
        return max(input_rates) * self.max_markup, max(output_rates) * self.max_markup


class BilledItem(NamedTuple):
    """The `usage` of one `model` in a request, and its `cost` in USD if that is known."""

    model: str
    usage: Usage
    cost: float | None


def sum_costs(items: Sequence[BilledItem]) -> float | None:
    """Return the total cost of `items`, or None if any of them has no cost."""
    costs = [item.cost for item in items if item.cost is not None]
    return round(sum(costs), 12) if len(costs) == len(items) else None


class Surcharge(Struct, frozen=True):
    """An upper bound on what a provider bills in addition to a request's text and tool schemas.

    Attributes:
        tokens: Input tokens of the chat template, tool preamble and provider tool definitions.
            The delimiters around each message and tool are not included.
        searches: The number of billed provider-side searches.
        rounds: Additional server-side model passes, each of which may fill the context window.
        unbounded_reason: Why no upper bound exists, or "" if one does.
    """

    tokens: int = 0
    searches: int = 0
    rounds: int = 0
    unbounded_reason: str = ""


class RateLimitState(Struct):
    """State shared by all runs on one model, across threads. Times are from `time.monotonic()`."""

    semaphore: KeyedSemaphore | None
    paused_until: float = 0.0  # No request is sent before this time. It is set after a 429.
    unavailable_until: float = 0.0  # Until this time, the model is tried last in a fallback list.
    hidden_tokens: int = 0  # The largest billed input that exceeded its request's upper bound.
    adaptation_count: int = 0  # How many times `adapt_to_error` has changed the model's requests.


class Model:
    """A language model. To add your own, subclass this and implement `reply`.

    Attributes:
        name: `provider:name`. It defaults to the name of the class.
        retries: The number of additional attempts after a retryable error.
        initial_retry_delay: Seconds before the first retry, unless the server specifies a delay.
        fallback_cooldown: Seconds for which a failed model is tried last in a fallback list.
        max_tokens: The output limit that is sent with each request, if any.
        context_window: The configured window in tokens. `get_info` adds the published value.
        price: The configured price. `get_info` adds the published value.
        concurrency: The maximum number of requests in flight, across all threads.
        image_tokens: The maximum number of tokens that one image costs.
        budget_max_tokens: The output limit that a budget reserves instead of the default one.

    Retries:
        - Lost connections, timeouts, unfinished streams, errors inside a 200, and the statuses 408,
          409, 429 and 5xx are retried. Spend caps, daily quotas and billing errors are not.
        - The delay is the server's, or else 0.5 s doubling to 8 s, with jitter. If the server
          requests more than 120 s, the error is raised immediately. A 429 delays every run that
          shares the model object.
        - An error's type and code take precedence over its status and text. Inside a stream, a rate
          limit counts as a 429 and an invalid request as a 400.
        - If an optional field is rejected, the request is resent once without it, and the model
          object omits it from then on.

    Fallback:
        A status of 400 or 422 does not start the `fallback_cooldown`. If the provider stops a
        conversation under its misalignment, biology or cyber policy, no other model is tried, and
        the run halts as `refusal`.

    Rejected histories:
        - If signed or encrypted thinking is rejected, as after a change to `provider_tools` or a
          hook that edits the request, a run omits that model's earlier thinking. Except on Claude,
          it also omits that model's provider-side tool results.
        - If a request with files gets a 400, 415 or 422, or the model has no image input, a run
          omits the older half of the earlier files, then all earlier files, then only the new
          files, then all files, until a request succeeds. An unrelated 400 therefore takes up to
          four more requests to be raised.
        - Tool results lose their files before prompts do, and the model gets a notice for each
          affected message. The files of a new user prompt are always sent, so that the user gets
          the error.
        - The journal records an omission that succeeded, and later requests repeat it.
    """

    name: str = ""
    retries: int = 2
    initial_retry_delay: float = 0.5
    fallback_cooldown: float = 60.0
    max_tokens: int | None = None
    context_window: int | None = None
    price: Price | None = None
    concurrency: int | None = None
    image_tokens: int = 5000

    budget_max_tokens: int | None = None
    min_published_window = 0  # A lower bound in tokens, known without loading the catalog.
    binds_thinking = False  # Whether thinking is valid only after the prefix that produced it.

    _price_conditions: Mapping[str, str] = {}
    _possible_conditions: Sequence[Mapping[str, str]] = ()
    _cached_info: tuple[float, ModelInfo] | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.name = cls.name or cls.__name__

    async def reply(self, request: Request) -> Reply:
        """Send `request` once and return the reply. Raise `ModelError` on failure."""
        raise NotImplementedError(f"{type(self).__name__} must define `async def reply(request)`.")

    async def ask(self, prompt: str | Sequence[str | Media]) -> Reply:
        """Send `prompt` with retries, and return the reply even if it is truncated or a refusal.

        `prompt` is a string, or a list of strings and `Media`. A failed request raises
        `ModelError`.
        """
        started_at = time.time()
        reply = await call_models([self], Request((build_prompt(prompt),)))
        price = pricing.parse_price(self.price)
        if reply.billing or self.needs_price_lookup:
            price = (await self.get_info()).price
        bill = self.itemize_bill(reply.usage, reply.billing, price)
        cost = sum_costs(bill) if reply.usage.input_tokens else None
        return replace(reply, model=self.name, cost=cost, at=started_at)

    def accepts_origin(self, origin: str) -> bool:
        """Return whether the model is sent the native data of a reply that has this `origin`."""
        return bool(origin)

    def accepts_media(self, media: Media, is_result: bool) -> bool:
        """Return whether the provider accepts `media` in a prompt, or a result if `is_result`."""
        return True

    def get_max_input_tokens(self) -> int | None:
        """Return the larger of the configured and the published window, without a lookup."""
        published_window = self._cached_info and self._cached_info[1].published_window
        return max(self.context_window or 0, published_window or 0) or None

    def adapt_to_error(self, error: ModelError) -> bool:
        """Omit from later requests what `error` rejected. Return whether anything changed."""
        return False

    def supports_native_output(self, schema: dict[str, Any], with_tools: bool) -> bool:
        """Return whether `Request.output` may be `schema`, with tools if `with_tools` is true."""
        return False

    def get_surcharge(self, request: Request) -> Surcharge:
        """Return the upper bound on what the provider adds to the bill for `request`."""
        return Surcharge()

    async def get_info(self) -> ModelInfo:
        """Return the configured price and context window, or else the published values."""
        if not self._cached_info:
            await _catalog_lock.acquire()  # Concurrent runs must not start one thread each.
            try:
                if not self._cached_info:
                    return await in_thread(self.get_info_sync)
            finally:
                _catalog_lock.release()
        return self.get_info_sync()

    def get_info_sync(self) -> ModelInfo:
        """Return the same value as `get_info`. The first call may block for about 0.1 s."""
        minute = time.time() // 60  # Published prices depend on the date and the time of day.
        if self._cached_info and self._cached_info[0] == minute:
            return self._cached_info[1]
        values = self._find_catalog_values()
        window, (price, *prices) = values.context_window, values.prices
        info = ModelInfo(pricing.parse_price(self.price), self.context_window or window, window)
        if price and not info.price:
            other_prices = tuple(other for other in prices if other and other != price)
            markup = pricing.get_max_markup(self._price_conditions)
            info = replace(info, price=price, possible_prices=other_prices, max_markup=markup)
        vars(self)["_cached_info"] = minute, info  # A subclass may be a frozen dataclass.
        return info

    def itemize_bill(
        self, usage: Usage, billing: Billing | None, price: Price | None
    ) -> list[BilledItem]:
        """Return the cost of `usage`, then that of each other model that `billing` lists.

        `price` applies unless `billing` overrides it. Await `get_info` first, or this may block.
        """
        if billing is None:
            return [BilledItem(self.name, usage, price.cost(usage) if price else None)]
        if billing.usd is not None:
            return [BilledItem(self.name, usage, billing.usd)]
        names = ("service_tier", "speed", "region")
        conditions = {name: value.lower() for name in names if (value := getattr(billing, name))}
        if not self.price and self._catalog_entry:
            price = self._get_published_price(self._catalog_entry, conditions)
        items = self.itemize_bill(usage, None, price)
        for model_id, other_usage in billing.other_usage:
            name, other_price = f"{self.name.partition(':')[0]}:{model_id}", price
            if name != self.name:
                key = self._get_catalog_key(model_id) if model_id else None
                entry = key and pricing.find_catalog_entry(*key)
                other_price = self._get_published_price(entry, conditions)
            cost = other_price.cost(other_usage) if other_price else None
            items.append(BilledItem(name, other_usage, cost))
        return items

    def _find_catalog_values(self) -> CatalogValues:
        """Return the catalog values, with the expected price before the other possible ones."""
        conditions = [
            {**self._price_conditions, **item} for item in ({}, *self._possible_conditions)
        ]
        return find_catalog_values(self._get_catalog_key(), conditions)

    def _get_published_price(
        self, entry: pricing.CatalogEntry | None, conditions: Mapping[str, str]
    ) -> Price | None:
        conditions = {**self._price_conditions, **conditions}
        return pricing.get_published_price(entry, time.time(), conditions) if entry else None

    def _get_catalog_key(self, model_id: str = "") -> pricing.CatalogKey | None:
        """Return the key of this model, or of `model_id` at its provider, if it may be listed."""
        prefix, _, own_id = self.name.partition(":")
        model_id = model_id or own_id
        return pricing.CatalogKey(model_id, prefix) if model_id and prefix != "local" else None

    @cached_property
    def _catalog_entry(self) -> pricing.CatalogEntry | None:
        key = self._get_catalog_key()
        return key and pricing.find_catalog_entry(*key)

    @cached_property
    def needs_price_lookup(self) -> bool:
        """Whether a reply has a published cost only if `get_info` is called to compute it."""
        return not self.price and self._get_catalog_key() is not None

    @cached_property
    def rate_limit_state(self) -> RateLimitState:
        """The state that every run on this model object shares."""
        return RateLimitState(KeyedSemaphore(self.concurrency) if self.concurrency else None)

    def __repr__(self) -> str:
        return f"<Model {self.name}>"


type _Attempt = Callable[[Model, Request], Awaitable[Reply]]


def _send_request(model: Model, request: Request) -> Awaitable[Reply]:
    return model.reply(request)


def call_models(
    models: Sequence[Model], request: Request, attempt: _Attempt = _send_request
) -> Awaitable[Reply]:
    """Send `request` to each of `models` in order, with retries, and return the first reply.

    A model that failed recently is tried last. `attempt(model, request)` makes one attempt; the
    default calls `model.reply` outside any budget. An `overflow` or `bad_call` error is raised
    immediately, because the caller can correct it, and so is a `refusal`. If every model fails,
    the last `ModelError` is raised with the earlier errors as its notes, and the first of them
    that was retryable as its cause.
    """
    if len(models) == 1:
        return _call_with_retries(models[0], request, attempt)
    return _call_with_fallback(models, request, attempt)


async def _call_with_fallback(
    models: Sequence[Model], request: Request, attempt: _Attempt
) -> Reply:
    now = time.monotonic()
    queue = sorted(models, key=lambda model: model.rate_limit_state.unavailable_until > now)
    earlier_errors: list[ModelError] = []
    while True:
        model = queue.pop(0)
        try:
            reply = await _call_with_retries(model, request, attempt)
        except ModelError as error:
            if error.kind in _KINDS_WITHOUT_FALLBACK:
                raise
            if error.status not in _INVALID_REQUEST_STATUSES:
                cooldown = max(model.fallback_cooldown, error.retry_after or 0)
                model.rate_limit_state.unavailable_until = time.monotonic() + cooldown
            if not queue:
                for earlier_error in earlier_errors:
                    error.add_note(f"An earlier model failed: {earlier_error}")
                if cause := next((other for other in earlier_errors if other.retryable), None):
                    raise error from cause
                raise
            earlier_errors.append(error)
            _report_retry(request, f"{error} (falling back to {queue[0].name})", 0.0)
        else:
            model.rate_limit_state.unavailable_until = 0.0
            return reply


async def _call_with_retries(model: Model, request: Request, attempt: _Attempt) -> Reply:
    state = model.rate_limit_state
    attempt_index, adaptation_count, may_resend = 0, state.adaptation_count, True
    while True:
        if state.semaphore:
            await state.semaphore.acquire()
        try:
            while (pause := state.paused_until - time.monotonic()) > 0:
                await asyncio.sleep(pause + random.uniform(0, min(pause / 4, 1)))
            return await attempt(model, request)
        except ModelError as error:
            error.model = error.model or model.name
            if error.kind == "other" and not error.retryable and 400 <= (error.status or 0) < 500:
                state.adaptation_count += model.adapt_to_error(error)
                # The count also changes if a concurrent request received the same error first.
                if may_resend and state.adaptation_count != adaptation_count:
                    may_resend = False
                    request.transport.cache.clear()
                    _report_retry(request, str(error), 0.0)
                    continue
            delay = error.retry_after or compute_backoff(
                attempt_index, initial=model.initial_retry_delay, maximum=MAX_BACKOFF_SECONDS
            )
            if not error.retryable or error.kind != "other" or delay > MAX_RETRY_AFTER_SECONDS:
                raise
            if error.status == 429:
                state.paused_until = max(state.paused_until, time.monotonic() + delay)
            if attempt_index >= model.retries:
                raise
            _report_retry(request, str(error), delay)
        finally:
            if state.semaphore:
                state.semaphore.release()
        attempt_index += 1
        await asyncio.sleep(delay)


def _report_retry(request: Request, reason: str, delay: float) -> None:
    logger.warning("Retrying in %.1f s after %r", delay, reason)
    if request.emit:
        request.emit(RetryEvent(reason, delay))
