"""Prices, and upper bounds on the cost of a request."""

import random
import time
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loopwright.errors import ConfigError
from loopwright.messages import Prompt, Usage
from loopwright.models import ModelInfo, Price, Request, model
from loopwright.models.families import get_min_window
from loopwright.models.pricing import get_published_price
from loopwright.models.providers import DEFAULT_MODELS

TIERED_PRICE = Price(3, 15, 0.3, 3.75, tiers=((200_000, Price(6, 22.5, 0.6, 7.5)),))
HELLO_REQUEST = Request((Prompt("Hello"),))
SEARCH_TOOL = {"type": "web_search_20250305", "name": "web_search"}


def test_cost_matches_genai_prices_for_every_token_priced_model():
    import genai_prices
    from genai_prices.data import providers

    rng, now, checked_count = random.Random(1), datetime.now(UTC), 0
    for provider, entry in [
        (catalog_provider, catalog_model)
        for catalog_provider in providers
        for catalog_model in catalog_provider.models
    ]:
        if price := get_published_price(entry, now.timestamp(), {}):
            max_count = rng.choice([1000, 300_000])
            searches = 0 if price.search is None else 2
            usage = Usage(*(rng.randrange(max_count) for _ in range(4)), searches)
            reference_usage = genai_prices.Usage(
                input_tokens=usage.input_tokens,
                cache_read_tokens=usage.cache_read,
                cache_write_tokens=usage.cache_write,
                output_tokens=usage.output,
                web_searches=searches,
            )
            expected = entry.calc_price(
                reference_usage, provider, genai_request_timestamp=now
            ).total_price
            assert price.cost(usage) == pytest.approx(float(expected)), entry.id
            checked_count += 1
    assert checked_count > 1000


def test_min_window_is_a_lower_bound_for_every_published_window():
    from genai_prices.data import providers

    entries = [entry for provider in providers for entry in provider.models if entry.context_window]
    assert [entry.id for entry in entries if entry.context_window < get_min_window(entry.id)] == []


@given(st.builds(Usage, *[st.integers(0, 150_000)] * 4), st.integers(0, 100_000))
def test_max_rates_bound_the_cost(usage, margin):
    input_rate, output_rate = TIERED_PRICE.get_max_rates(usage.input_tokens + margin)
    assert (
        TIERED_PRICE.cost(usage)
        <= usage.input_tokens * input_rate + usage.output * output_rate + 1e-9
    )


async def test_configured_price_overrides_the_published_price():
    info = await model("anthropic:claude-sonnet-5-6", price=(1, 2)).get_info()
    assert info == ModelInfo(Price(1, 2), 1_000_000, 1_000_000)


def test_one_hour_cache_uses_its_own_write_rate():
    prices = [
        model("anthropic:claude-sonnet-4-6", cache=cache).get_info_sync().price
        for cache in (True, "1h")
    ]
    assert [price.cache_write for price in prices] == [3.75, 6]


def test_price_changes_with_the_time_of_day(monkeypatch):
    client, prices = model("deepseek:deepseek-chat"), []
    for hour in (12, 20):
        now = datetime(2025, 6, 1, hour, tzinfo=UTC).timestamp()
        monkeypatch.setattr(time, "time", lambda now=now: now)
        prices.append(client.get_info_sync().price.input)
    assert prices == [0.27, 0.135]


@pytest.mark.parametrize(
    ("spec", "base_url"),
    [
        ("anthropic:claude-unheard-of", None),
        ("ollama:gpt-4o", None),
        ("vllm:deepseek-chat", None),
        ("openai-chat:gpt-oss-120b", "http://server.test/v1"),
    ],
)
def test_unknown_or_self_hosted_model_has_no_price(spec, base_url):
    assert model(spec, base_url=base_url).get_info_sync() == ModelInfo(None, None)


def test_known_base_url_selects_the_pricing_provider():
    client = model("openai-chat:deepseek-v4-pro", base_url="https://api.deepseek.com/v1")
    assert (
        client.get_info_sync() == model("deepseek:deepseek-v4-pro").get_info_sync() != ModelInfo()
    )


@pytest.mark.parametrize("prefix", DEFAULT_MODELS)
def test_every_default_model_has_a_price(prefix):
    assert model(f"{prefix}:{DEFAULT_MODELS[prefix]}").get_info_sync().price


def test_unpriced_search_makes_the_cost_unknown():
    assert Price(1, 2).cost(Usage(10, searches=1)) is None


@pytest.mark.parametrize("price", [(1,), (-1, 2), (float("nan"), 1), ("1", "2"), 3])
def test_invalid_price_raises_config_error(price):
    with pytest.raises(ConfigError, match="price"):
        model("ollama:x", price=price)


@pytest.mark.parametrize(
    ("spec", "options"),
    [
        ("anthropic:claude-sonnet-5-6", {"provider_tools": [SEARCH_TOOL]}),
        ("anthropic:claude-sonnet-5-6", {"provider_tools": [{"type": "code_execution_20250825"}]}),
        ("anthropic:x", {"extra": {"max_tokens": 64_000}}),
        ("openai:x", {"extra": {"service_tier": "priority"}}),
        ("openai:x", {"provider_tools": [{"type": "web_search"}]}),
        ("openai-chat:x", {"extra": {"n": 2}}),
        ("gemini:x", {"extra": {"generationConfig": {"candidateCount": 2}}}),
        ("gemini:x", {"extra": {"generationConfig": None}}),
        ("openrouter:openai/gpt-5:online", {}),
    ],
)
def test_unbounded_settings_report_a_reason(spec, options):
    assert model(spec, **options).get_surcharge(HELLO_REQUEST).unbounded_reason


def test_limited_searches_and_neutral_fields_are_bounded():
    options = {
        "provider_tools": [SEARCH_TOOL | {"max_uses": 3}],
        "extra": {"temperature": 0, "n": 1},
    }
    surcharge = model("anthropic:claude-sonnet-5-6", **options).get_surcharge(HELLO_REQUEST)
    assert (surcharge.searches, surcharge.rounds, surcharge.unbounded_reason) == (3, 3, "")
