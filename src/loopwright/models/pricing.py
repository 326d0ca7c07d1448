"""Token prices, the genai-prices catalog, and the settings that make a cost unbounded.

Published prices include long-context tiers, and dated and time-of-day rates. They are loaded when a
cost is first read, which blocks once for about 0.1 s. They are instead loaded on a thread if the
run has a token or cost limit, a user or a durable store, or if the model shares its name with an
earlier model object that has another price. A reply's `repr` and serialized forms include the cost
only in such a run, or if `price` was passed or the reply has `billing`.

Price adjustments:
    - `Reply.billing.usd`, as from OpenRouter, is the cost even if `price` was passed. Otherwise a
      passed `price` is not adjusted for tier or region.
    - `billing.service_tier` and `billing.speed` select the published price of the tier that served
      the request, if it has one, even if `extra` requested another. An unpublished `ultrafast`
      price is 6 times the standard one.
    - `billing.region`, a Vertex region or a regional host such as `eu.api.openai.com` adds 10%,
      from Claude 4.5, GPT-5.4 and Gemini 3 on, except for Gemini's previews. Bedrock in GovCloud
      adds 20% to the global price.
    - On Azure, `region="global"` has the published price, `us` adds 10%, `eu` and `apac` add 20%,
      and any other value adds 50%. These are Azure's highest premiums, and older models have lower
      ones. A deployment with no `region` is priced as global, except under a cost limit.
    - After Claude's server-side fallback (`billing.model`), each attempt has its own model's price.
      An attempt that declined before any output is charged only in the categories that Anthropic
      bills.
    - `billing.audio_tokens` are charged at the model's audio rate.
    - Each model in `billing.other_usage`, as from Claude's advisor tool, is charged at its own
      price and under its own name.
"""

import contextlib
import math
import re
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec import Struct

from loopwright.errors import ConfigError, check_type
from loopwright.messages import Reply, Usage

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo

type CatalogEntry = ModelInfo  # One model's record in genai-prices.

_FIELDS_BY_EFFECT = {
    "changes the amount of output": (
        "max_tokens max_completion_tokens max_output_tokens maxOutputTokens n_predict n best_of "
        "candidateCount candidate_count prediction"
    ),
    "changes the price": (
        "service_tier serviceTier speed inference_geo model models fallbacks audio modalities "
        "responseModalities cache_control prompt_cache_options"
    ),
    "adds input on the server": (
        "tools mcp_servers plugins web_search_options search_parameters documents container "
        "previous_response_id conversation prompt thread cachedContent context_management "
        "system instructions systemInstruction"
    ),
}
_BOUNDED_VALUES = (1, "auto", "default", "flex", "standard", "standard_only", "global")
_SEARCH_MODEL_PATTERN = r"sonar|:online|search-(preview|api)|deep-research|compound"
_GLOBAL_REGIONS = ("", "global", "not_available")
# The multiplier of inference that is confined to one geography, by host and region. The key ""
# covers every other region. The catalog has Bedrock's regional prices, but not GovCloud's.
_REGIONAL_MULTIPLIERS = {
    "azure": {"us": 1.1, "eu": 1.2, "apac": 1.2, "": 1.5},
    "aws": {"us-gov": 1.2 / 1.1, "": 1.0},
}
# Outside Azure and Bedrock, these models cost the same in every region.
_UNIFORM_PRICE_PATTERN = (
    r"claude-([234]|(sonnet|opus)-4(-[01])?$)|gpt-([34]|oss|5(\.[123])?(-|$))|embedding"
    r"|^(o\d|codex|computer-use)|gemini-([12]\.|.*preview)|gemma"
)
_TIER_ALIASES = {"priority": "fast", "fast": "priority"}  # A model may list only one of them.
_ULTRAFAST_MULTIPLIER = 6  # OpenAI's highest published one, for a model that lists none.
PREMIUM_TIERS = ("priority", "fast", "ultrafast")
_OPENROUTER_MARKUP = 2.0  # Under a cost limit, a request excludes the routes that cost more.


class Price(Struct, frozen=True, omit_defaults=True):
    """A model's rates in USD.

    Attributes:
        input: USD per million uncached input tokens.
        output: USD per million output tokens.
        cache_read: USD per million tokens read from the cache. None means the `input` rate.
        cache_write: USD per million tokens written to the cache. None means the `input` rate.
        search: USD per provider-side web search.
        tiers: Pairs of a threshold and the price of a request with more input tokens than that.
        request: USD per request.
    """

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None
    search: float | None = None
    tiers: tuple[tuple[int, Price], ...] = ()
    request: float = 0.0

    def __post_init__(self) -> None:
        optional_rates = (self.cache_read, self.cache_write, self.search)
        for rate in (self.input, self.output, self.request, *filter(None, optional_rates)):
            if not isinstance(rate, int | float) or not 0 <= rate < math.inf:
                raise ConfigError(f"A price must be a finite, non-negative number, got {rate!r}.")
        for tier in self.tiers if isinstance(self.tiers, tuple | list) else [None]:
            if not isinstance(tier, tuple | list) or [*map(type, tier)] != [int, Price]:
                raise ConfigError(f"tiers must be (int, Price) pairs, got {self.tiers!r:.80}.")

    def cost(self, usage: Usage) -> float | None:
        """Return the USD cost of one request's `usage`, or None if its searches have no price."""
        check_type("usage", usage, Usage, "a Usage")
        rates, highest_threshold = self, -1
        for threshold, price in self.tiers:
            if highest_threshold < threshold < usage.input_tokens:
                rates, highest_threshold = price, threshold
        if usage.searches and self.search is None:
            return None
        micro_usd = (
            usage.input * rates.input
            + usage.cache_read * (rates.input if rates.cache_read is None else rates.cache_read)
            + usage.cache_write * (rates.input if rates.cache_write is None else rates.cache_write)
            + usage.output * rates.output
        )
        return micro_usd / 1e6 + usage.searches * (self.search or 0) + self.request

    def get_max_rates(self, input_tokens: int) -> tuple[float, float]:
        """Return the maximum USD per input and per output token, for up to `input_tokens`."""
        input_rate = max(self.input, self.cache_read or 0, self.cache_write or 0) / 1e6
        output_rate = self.output / 1e6
        for threshold, price in self.tiers:
            if input_tokens > threshold:
                tier_input_rate, tier_output_rate = price.get_max_rates(input_tokens)
                input_rate = max(input_rate, tier_input_rate)
                output_rate = max(output_rate, tier_output_rate)
        return input_rate, output_rate


class CatalogKey(NamedTuple):
    """Selects `model_id` at the provider that serves `url`, or else at `provider_id`."""

    model_id: str
    provider_id: str
    url: str = ""


def parse_price(price: Price | tuple[float, float] | None) -> Price | None:
    """Convert `price` to a `Price` if it is an `(input, output)` pair, or return it unchanged."""
    if price is None or isinstance(price, Price):
        return price
    if isinstance(price, tuple | list) and len(price) == 2:
        return Price(*price)
    raise ConfigError(
        f"price must be a Price or (input, output) in USD per million tokens, got {price!r}."
    )


def get_published_price(
    entry: CatalogEntry, timestamp: float, conditions: Mapping[str, str]
) -> Price | None:
    """Return the price of `entry` at Unix time `timestamp`, or None if it has no token price.

    `conditions` may specify a `service_tier`, a `speed`, a `host`, a `region` or a cache `ttl`.
    """
    multiplier = _get_regional_multiplier(entry.id, conditions)
    if (tier := conditions.get("service_tier")) and not _lists_tier(entry, tier):
        conditions = {**conditions, "service_tier": _TIER_ALIASES.get(tier, tier)}
        multiplier *= _ULTRAFAST_MULTIPLIER if tier == "ultrafast" else 1
    prices = entry.get_prices(datetime.fromtimestamp(timestamp, UTC), conditions)
    rates = [rate for rate in vars(prices).values() if rate is not None]
    if rates and prices.input_mtok is None:  # A model without any rate is free.
        return None

    def build_price(input_tokens: int, tiers: tuple[tuple[int, Price], ...] = ()) -> Price:
        def get_rate(key: str, divisor: int = 1) -> float | None:
            rate = getattr(prices, key)
            if hasattr(rate, "tiers"):
                tier_prices = [tier.price for tier in rate.tiers if input_tokens > tier.start]
                rate = tier_prices[-1] if tier_prices else rate.base
            if rate is None:
                return None
            return round(float(rate / divisor) * (multiplier if "mtok" in key else 1), 12)

        hourly_rate = get_rate("cache_write_1h_mtok") if conditions.get("ttl") == "1h" else None
        return Price(
            input=get_rate("input_mtok") or 0.0,
            output=get_rate("output_mtok") or 0.0,
            cache_read=get_rate("cache_read_mtok"),
            cache_write=hourly_rate or get_rate("cache_write_mtok"),
            search=get_rate("web_searches_kcount", 1000),
            tiers=tiers,
            request=get_rate("requests_kcount", 1000) or 0.0,
        )

    starts = sorted({tier.start for rate in rates for tier in getattr(rate, "tiers", ())})
    return build_price(0, tuple((start, build_price(start + 1)) for start in starts))


def _get_regional_multiplier(model_id: str, conditions: Mapping[str, str]) -> float:
    if (region := conditions.get("region", "")) in _GLOBAL_REGIONS:
        return 1.0
    if multipliers := _REGIONAL_MULTIPLIERS.get(conditions.get("host", "")):
        return multipliers.get(region, multipliers[""])
    return 1.0 if re.search(_UNIFORM_PRICE_PATTERN, model_id) else 1.1


def _lists_tier(entry: CatalogEntry, tier: str) -> bool:
    return any(variant.when.get("service_tier") == tier for variant in entry.price_variants or ())


def has_tier_price(entry: CatalogEntry, tier: str) -> bool:
    """Return whether `entry` has a known price for `tier`, one of `PREMIUM_TIERS`."""
    return tier == "ultrafast" or any(_lists_tier(entry, name) for name in _TIER_ALIASES)


def get_max_markup(conditions: Mapping[str, str]) -> float:
    """Return the largest factor by which a bill may exceed the published price at `conditions`."""
    if conditions.get("host") == "azure" and not conditions["region"]:
        return _REGIONAL_MULTIPLIERS["azure"][""]  # No response shows the type of a deployment.
    return _OPENROUTER_MARKUP if conditions.get("host") == "openrouter" else 1.0


def list_possible_conditions(provider_id: str, extra: Mapping[str, Any]) -> list[dict[str, str]]:
    """Return the price conditions that `provider_id` may apply although `extra` omits them."""
    conditions = [{"service_tier": "default"}] if extra.get("service_tier") else []
    if provider_id in ("openai", "azure") and extra.get("service_tier") in (None, "auto"):
        conditions.append({"service_tier": "priority"})  # A project's highest possible default.
    if provider_id == "anthropic" and not extra.get("inference_geo"):
        conditions.append({"region": "us"})  # A workspace may default to this geography.
    return conditions


@lru_cache(1024)
def find_catalog_entry(model_id: str, provider_id: str, url: str = "") -> CatalogEntry | None:
    """Return the entry for `model_id` at the provider that serves `url`, else at `provider_id`."""
    from genai_prices.data_snapshot import get_snapshot  # The import takes about 0.1 s.

    snapshot = get_snapshot()
    with contextlib.suppress(LookupError):
        provider_id = snapshot.find_provider(None, None, url).id
    if provider_id:
        with contextlib.suppress(LookupError):
            return snapshot.find_provider_model(model_id, None, provider_id, None)[1]
    return None


def get_unbounded_reason(model_id: str, extra: Mapping[str, Any]) -> str:
    """Return why `model_id` with the `extra` request fields has no cost bound, or "" if it has."""
    if re.search(_SEARCH_MODEL_PATTERN, model_id):
        return f"{model_id} makes an unlimited number of web searches"
    generation_config = extra.get("generationConfig", {})
    if not isinstance(generation_config, Mapping):
        return "the extra field 'generationConfig' removes the output limit"
    for field, value in {**extra, **generation_config}.items():
        is_removed = value is None and not field.startswith("max")
        if is_removed or (value in _BOUNDED_VALUES and field != "model"):
            continue
        for effect, fields in _FIELDS_BY_EFFECT.items():
            if field in fields.split():
                return f"the extra field {field!r} {effect}"
    return ""


# Loading the catalog takes 0.1 s, so a reply that has no stored cost is priced when `cost` is read.
# A reply cannot refer to its model, because it is plain data that is also stored as JSON.
_price_sources: dict[str, tuple[CatalogKey, Mapping[str, str]]] = {}  # By `Reply.origin`.
_stored_cost = vars(Reply)["cost"]


def register_price_source(origin: str, key: CatalogKey, conditions: Mapping[str, str]) -> bool:
    """Price `origin` on demand by `key` and `conditions`. Return False if it has another price."""
    return _price_sources.setdefault(origin, (key, conditions)) == (key, conditions)


def _get_reply_cost(reply: Reply) -> float | None:
    cost: float | None = _stored_cost.__get__(reply)
    is_deferred = cost is None and reply.usage.input_tokens and not reply.billing
    if is_deferred and (source := _price_sources.get(reply.origin)):
        entry = find_catalog_entry(*source[0])
        price = entry and get_published_price(entry, reply.at or time.time(), source[1])
        cost = price.cost(reply.usage) if price else None
        return cost and round(cost, 12)
    return cost


Reply.cost = property(_get_reply_cost, doc="The cost in USD, if known.")  # type: ignore[assignment]
