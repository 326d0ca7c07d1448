"""Costs that follow the tier, region and amount that a response reports."""

import pytest
from msgspec.structs import replace

import loopwright as lw
from loopwright.messages import Billing, Text
from loopwright.testing import ScriptedModel
from tests.models.replay import build_chat_stream
from tests.support.provider import Provider, RawResponse, Turn

USAGE = lw.Usage(100_000, output=10_000, reasoning=4000)  # 0.30 USD on each model.
CLAUDE, GPT, FLEX_GPT = "anthropic:claude-sonnet-5-6", "openai:gpt-6.2-sol", "openai:gpt-6-sol"
AZURE_GPT = "azure:gpt-6.2-sol"


def create_model(name, billing, **options):
    """Return the model `name`, changed to reply with `USAGE` and `billing` without a request."""

    async def reply(request):
        usage = replace(USAGE, input=1, output=request.max_tokens) if request.max_tokens else USAGE
        return lw.Reply((Text("Done."),), usage=usage, billing=billing)

    model = lw.model(name, **options)
    model.reply = reply
    return model


@pytest.mark.parametrize(
    ("name", "billing", "options", "expected_cost"),
    [
        (GPT, None, {}, 0.30),
        (GPT, Billing(service_tier="priority"), {}, 0.60),
        (FLEX_GPT, Billing(service_tier="flex"), {}, 0.15),
        (FLEX_GPT, Billing(service_tier="default"), {"extra": {"service_tier": "flex"}}, 0.30),
        (GPT, Billing(service_tier="priority"), {"price": (1, 10)}, 0.20),
        (GPT, None, {"base_url": "https://eu.api.openai.com/v1"}, 0.33),
        (CLAUDE, Billing(region="us"), {}, 0.33),
        (CLAUDE, Billing(region="global"), {}, 0.30),
        ("vertex:claude-sonnet-5-6", None, {"region": "us-east5"}, 0.33),
        ("vertex:claude-sonnet-5-6", None, {"region": "global"}, 0.30),
        ("vertex:claude-sonnet-4@20250514", None, {"region": "us-east5"}, 0.45),
        ("vertex:gemini-3.8-flash", None, {"region": "eu"}, 0.225 * 1.1),
        ("vertex:gemini-2.5-flash", None, {"region": "us-east5"}, 0.055),
        ("bedrock:us-gov.anthropic.claude-sonnet-4-5-20250929-v1:0", None, {}, 0.45 * 1.2),
        (AZURE_GPT, None, {}, 0.30),
        (AZURE_GPT, None, {"region": "eu"}, 0.36),
        (AZURE_GPT, None, {"region": "brazilsouth"}, 0.45),
        ("azure:gpt-4.1", None, {"region": "us"}, 0.28 * 1.1),
        ("openai:gpt-6-astra", Billing(service_tier="ultrafast"), {}, 1.5 * 6),
        ("openai:gpt-6.2-sol-healthcare", Billing(service_tier="priority"), {}, 0.60),
        ("openrouter:unknown/model", Billing(usd=0.007), {}, 0.007),
        ("openrouter:unknown/model", Billing(usd=0.0), {"price": (1, 1)}, 0),
        (CLAUDE, Billing(other_usage=(("claude-opus-4-8", lw.Usage(10_000)),)), {}, 0.35),
        (CLAUDE, Billing(other_usage=(("claude-unheard-of", lw.Usage(10_000)),)), {}, None),
    ],
)
@pytest.mark.parametrize("user", [None, "u1"])
async def test_cost_depends_on_the_billing_fields_of_the_response(
    name, billing, options, expected_cost, user
):
    model = create_model(name, billing, **options)
    result = await lw.Agent(model).run("Go", user=user)
    assert result.cost == pytest.approx(expected_cost)
    if billing:
        assert result.messages[1].cost == (await model.ask("Go")).cost == result.cost


async def test_request_that_is_served_on_the_standard_tier_has_the_standard_price():
    body = (
        b'{"status": "completed", "output": [], "service_tier": "default",'
        b' "usage": {"input_tokens": 100000, "output_tokens": 10000}}'
    )
    with Provider([RawResponse(body)]) as provider:
        reply = await provider.create_model(GPT, extra={"service_tier": "priority"}).ask("Go")
    assert reply.cost == 0.3


async def test_other_models_have_their_own_usage():
    model = create_model(CLAUDE, Billing(other_usage=(("claude-opus-4-8", lw.Usage(10_000)),)))
    agent = lw.Agent(model)
    result = await agent.run("Go", user="u1")
    assert (result.usage.total_tokens, result.usage.reasoning) == (120_000, 4000)
    rows = await agent.store.usage(by=["model"])
    assert sum((row.usage for row in rows), lw.Usage()) == result.usage
    assert {row.model: row.usd for row in rows} == {CLAUDE: 0.3, "anthropic:claude-opus-4-8": 0.05}


@pytest.mark.parametrize(
    ("name", "billing", "options"),
    [
        (GPT, Billing(service_tier="priority"), {}),
        (GPT, None, {"extra": {"service_tier": "default"}}),
        (FLEX_GPT, Billing(service_tier="default"), {"extra": {"service_tier": "flex"}}),
        (GPT, Billing(service_tier="priority"), {"base_url": "https://eu.api.openai.com/v1"}),
        (GPT, Billing(service_tier="ultrafast"), {"extra": {"service_tier": "ultrafast"}}),
        (GPT, Billing(service_tier="priority"), {"extra": {"service_tier": "fast"}}),
        (AZURE_GPT, Billing(service_tier="priority"), {}),
        (AZURE_GPT, Billing(service_tier="priority"), {"region": "eu"}),
        (CLAUDE, Billing(region="us"), {}),
        ("vertex:claude-sonnet-5-6", None, {"region": "us-east5"}),
    ],
)
async def test_cost_limit_allows_for_the_default_tier_and_region(name, billing, options):
    agent = lw.Agent(create_model(name, billing, **options), budget=lw.Budget(usd=0.1))
    assert 0.09 < (await agent.run("Go")).cost <= 0.1


@pytest.mark.parametrize(
    ("name", "options"), [(GPT, {"price": (2, 10)}), ("openai:gpt-5.5-pro", {})]
)
async def test_requested_tier_without_a_published_price_is_rejected(name, options):
    model = create_model(name, None, extra={"service_tier": "priority"}, **options)
    with pytest.raises(lw.ConfigError, match="service_tier"):
        await lw.Agent(model, budget=lw.Budget(usd=1)).run("Go")


async def test_cost_limit_allows_for_a_tier_that_a_response_has_reported():
    def generate_reply(request):
        usage = {"prompt_tokens": 1, "completion_tokens": request.max_tokens or 1}
        return build_chat_stream("Done.", usage=usage, service_tier="ultrafast")

    with Provider(generate_reply) as provider:
        model = provider.create_model("openai-chat:gpt-6.2-sol")
        await model.get_info()
        await model.ask("Go")
        assert 0.09 < (await lw.Agent(model, budget=lw.Budget(usd=0.1)).run("Go")).cost <= 0.1


@pytest.mark.parametrize(
    ("options", "expected_markup"),
    [({}, 1.5), ({"region": "global"}, 1), ({"price": (2, 10)}, 1)],
)
async def test_cost_limit_charges_an_unknown_azure_deployment_the_highest_price(
    options, expected_markup
):
    model = create_model(AZURE_GPT, None, **options)
    result = await lw.Agent(model, budget=lw.Budget(usd=0.1)).run("Go")
    global_cost = lw.Price(2, 10).cost(result.usage)
    assert result.cost == pytest.approx(global_cost * expected_markup)
    assert result.cost <= 0.1
    assert result.estimated == (expected_markup > 1)


async def test_cost_limit_excludes_the_openrouter_routes_that_it_has_not_reserved():
    with Provider(lambda request: build_chat_stream("Hi", usage={"cost": 0.01})) as provider:
        extra = {"provider": {"sort": "latency"}}
        model = provider.create_model("openrouter:anthropic/claude-sonnet-5.6", extra=extra)
        await lw.Agent(model, budget=lw.Budget(tokens=9000)).run("Go")
        await lw.Agent(model, budget=lw.Budget(usd=0.1)).run("Go")
    unlimited_request, limited_request = provider.requests
    assert unlimited_request.body["provider"] == extra["provider"]
    max_price = {"prompt": 4, "completion": 20}
    assert limited_request.body["provider"] == {"sort": "latency", "max_price": max_price}
    assert limited_request.max_tokens * 20e-6 <= 0.1


async def test_reply_has_a_cost_if_the_price_is_configured():
    model = ScriptedModel(lambda request: "Hi", price=lw.Price(3, 15))
    result = await lw.Agent(model).run("Go")
    assert result.messages[1].cost == (await model.ask("Go")).cost == result.cost > 0


@pytest.mark.parametrize("budget", [lw.Budget(usd=0.6), lw.Budget(tokens=50_000)])
async def test_interrupted_claude_attempt_leaves_budget_for_a_retry(budget):
    with Provider([Turn("Do", fault="cut"), "Done."]) as provider:
        result = await lw.Agent(provider.create_model(CLAUDE), budget=budget).run("Go")
    assert result.output == "Done."


@pytest.mark.parametrize(
    ("options", "expected_max_tokens"),
    [({}, 16_384), ({"effort": "max"}, 32_000), ({"max_tokens": 64_000}, 64_000)],
)
async def test_claude_output_limit_under_a_budget(options, expected_max_tokens):
    with Provider(["Done."]) as provider:
        await lw.Agent(provider.create_model(CLAUDE, **options), budget=lw.Budget(usd=5)).run("Go")
    assert provider.requests[0].max_tokens == expected_max_tokens


async def test_failed_attempt_is_charged_its_reported_amount_without_a_price():
    def get_time() -> str:
        return "12:00"

    script = [build_chat_stream(text, usage={"cost": 0.25}) for text in ("get_time()", "Done.")]
    with Provider(script) as provider:
        agent = lw.Agent(provider.create_model("openai-chat:unpriced"), tools=[get_time])
        assert (await agent.run("Go")).cost == 0.5
