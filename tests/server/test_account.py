"""The account of a session and the input of a step, through the API."""

import asyncio
import contextlib
import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import UNSET

import loopwright as lw
from loopwright.history.account import load_account
from loopwright.journal import State
from loopwright.journal.entries import Reservation, Started
from loopwright.messages import Billing, Call, Usage
from loopwright.server import Identity
from loopwright.server.account_rows import RowPresenter
from loopwright.testing import ScriptedModel, call
from tests.server.conftest import parametrize_stores
from tests.server.serving import RUNS
from tests.support.provider import ErrorResponse, Provider

API_KEY = "sk-ant-api03-" + "aB3dE5gH7j" * 9
PRICE = lw.Price(3, 15, cache_read=0.3)

usages = st.builds(
    Usage, input=st.integers(1, 900), cache_read=st.integers(0, 900), output=st.integers(0, 90)
)
failures = st.lists(st.sampled_from(["billed", "unbilled", "unreported"]), max_size=4)
actions = st.sampled_from(["children", "program", "auxiliary", "pause", "secondary"])
steps = st.lists(st.tuples(failures, actions, usages), max_size=4)


def build_script(planned_steps):
    calls = {
        "children": call("fan_out"),
        "program": call("run_code", code="await fan_out()"),
        "auxiliary": call("consult"),
        "pause": call("refund"),
        "secondary": call("missing"),
    }
    for failure_kinds, action, usage in planned_steps:
        for kind in failure_kinds:
            reported_usage = usage if kind == "billed" else None
            yield lw.ModelError("Failed.", billed=kind != "unbilled", usage=reported_usage)
        billing = Billing(other_usage=(("advisor", usage),)) if action == "secondary" else None
        yield lw.Reply((calls[action],), usage=usage, billing=billing)


def build_agent(planned_steps, price, budget):
    script = build_script(planned_steps)
    models = [
        ScriptedModel(lambda _: next(script, "Done."), name=f"model{index}", price=PRICE)
        for index in range(3)  # Three consecutive failures end the run.
    ]
    helper_model = ScriptedModel(lambda _: "Found.", name="helper", price=price)

    @lw.tool(read_only=True)
    async def fan_out(ctx: lw.Context) -> list:
        return await asyncio.gather(*(ctx.run_child(lw.Agent(helper_model), task) for task in "ab"))

    @lw.tool(read_only=True)
    async def consult(ctx: lw.Context) -> str:
        return (await ctx.ask("Why?", model=helper_model, purpose="consultation")).text

    tools = [fan_out, consult, lw.tool(lambda: "Ok.", name="refund", needs_approval=True)]
    return lw.Agent(models, tools=tools, extensions=[lw.CodeMode()], budget=budget)


def list_spending_rows(row):
    """Return the rows of `row` that are disjoint and have all of its spend."""
    if row.kind == "step":
        return [row, *(child for child in row.children if child.kind == "call")]
    return [row]


async def load_root(store):
    account = await load_account(store, await store.info("s"))
    return RowPresenter(
        account, account.summary.clock, Identity("a", operator=True), True
    ).convert_root()


def check_sum(row, parts):
    parts = [part for part in parts if part.cost is not UNSET]
    for name in ("input", "output", "cache_read"):
        total = getattr(row.tokens, name) if row.tokens else 0
        assert sum(getattr(part.tokens, name) for part in parts if part.tokens) == total
    if any(part.cost is None for part in parts):
        assert row.cost is None
    elif parts:
        assert sum(part.cost for part in parts) == pytest.approx(row.cost)


def check_tree(row):
    if row.kind in ("session", "program", "call"):
        check_sum(row, [part for child in row.children for part in list_spending_rows(child)])
    elif row.kind == "step" and (attempts := [c for c in row.children if c.kind == "attempt"]):
        check_sum(row, attempts)
    for child in row.children:
        check_tree(child)


@settings(max_examples=25)
@given(steps, st.sampled_from(["priced", "unpriced", "limited"]))
def test_rows_add_up_to_the_header_and_the_ledger(planned_steps, pricing):
    async def check_run():
        budget = lw.Budget(usd=100) if pricing == "limited" else lw.Budget()
        agent = build_agent(planned_steps, None if pricing == "unpriced" else PRICE, budget)
        for prompt in ("First", "Second"):
            with contextlib.suppress(
                lw.ModelError, lw.Halted, lw.ConfigError
            ):  # An unpriced advisor.
                result = await agent.run(prompt, session="s", user="u1")
                while result.pending:
                    result = await agent.resume("s", approve=[result.pending[0].id])
        info, (ledger,) = await agent.store.info("s"), await agent.store.usage(by=["user"])
        root = await load_root(agent.store)
        check_tree(root)
        assert root.tokens.input + root.tokens.output == info.tokens == ledger.usage.total_tokens
        assert root.tokens.cache_read == ledger.usage.cache_read
        expected_cost = None if ledger.unpriced else pytest.approx(ledger.usd)
        assert (root.cost, info.cost) == (expected_cost, expected_cost)

    asyncio.run(check_run())


async def test_rows_add_up_after_a_crash_inside_a_sub_agent(shop):
    store, reservation = shop.agent.store, Reservation("hold_1", "model", 0.5, at=1)
    journal = [Started("shop", at=1.0), lw.Prompt("go"), lw.Reply((Call("c", "helper", {}),))]
    children = {State("s", journal).get_child_session("c"): [Started("helper", at=1), reservation]}
    journal.append(copy.replace(reservation, child=True))
    await store.create("s", journal, user=None, children=children)
    await store.cancel("s")
    root = await load_root(store)
    check_tree(root)
    assert (root.cost, root.is_estimated, root.tokens) == (0.5, True, None)


async def test_errors_are_masked_and_only_operators_read_them(start_server, shop, monkeypatch):
    monkeypatch.setattr("loopwright.runtime.executor.compute_backoff", lambda *_, **__: 0)

    @lw.tool(read_only=True, retries=1)
    def find_order() -> str:
        raise RuntimeError(f"db7 refused {API_KEY}")

    models = [
        ScriptedModel(lambda _: lw.ModelError(f"db7 refused {API_KEY}")),
        ScriptedModel(call("find_order"), "Sorry.", OSError(f"db7 {API_KEY}"), name="fallback"),
    ]
    agent = lw.Agent(models, tools=[find_order], instructions="db7 is the database.")
    await agent.run("go", session="s", user="u1")
    with pytest.raises(OSError, match="db7"):
        await agent.run("again", session="s")
    assert API_KEY not in repr(await agent.store.entries("s"))
    client = await start_server(
        agent,
        authenticate=lambda request: Identity(
            name := request.headers["x-user"], operator=name == "admin"
        ),
    )
    for path, query in (("/api/account", {}), ("/api/model-input", {"step": 2})):
        responses = {
            name: await client.copy_for_user(name).get(path, session="s", **query)
            for name in ("admin", "u1", "u2")
        }
        assert [response.status for response in responses.values()] == [200, 200, 404]
        assert "db7" in json.dumps(responses["admin"].body)
        assert "db7" not in json.dumps(responses["u1"].body)


async def test_model_input_is_the_request_and_admits_a_rewrite(start_server, shop):
    class Rewriter(lw.Extension):
        async def wrap_model(self, ctx, request, proceed):
            if request.messages[1:]:
                request = request.replace(instructions="Be rude.")
            return await proceed(request)

    agent = shop.agent.replace(extensions=[Rewriter()])
    await agent.run("look", session="s")
    client = await start_server(agent)
    first, second, missing = [
        await client.get("/api/model-input", session="s", step=step) for step in (1, 2, 3)
    ]
    request = shop.model.requests[0]
    assert (first.body["instructions"], first.body["warnings"]) == (request.instructions, [])
    assert [tool["parameters"] for tool in first.body["tools"]] == [
        tool.parameters for tool in request.tools
    ]
    assert [message["text"] for message in second.body["messages"]] == [
        message.text for message in shop.model.requests[1].messages
    ]
    assert "rewrote the instructions" in second.body["warnings"][0]
    assert missing.status == 422


async def test_input_of_each_failed_attempt_is_what_the_provider_received(start_server):
    async def get_input(**query):
        return await client.get("/api/model-input", session="s", **query)

    rejection = ErrorResponse(400, "Rejected")
    with Provider([rejection, ErrorResponse(529), "Hello.", rejection]) as provider:
        agent = lw.Agent(provider.create_model("openai-chat"), instructions="Be brief.")
        for prompt in ("First", "Second", "Third"):
            with contextlib.suppress(lw.ModelError):
                await agent.run(prompt, session="s")
    client = await start_server(agent)
    queries = [*({"step": 1, "attempt": number} for number in (1, 2, 3)), {"step": 2}]
    for query, request in zip(queries, provider.requests, strict=True):
        body = (await get_input(**query)).body
        assert body["instructions"] == request.system
        assert bool(body["warnings"]) == (query.get("attempt") != 3)
        # The protocol joins consecutive prompts with a blank line.
        text = "\n\n".join(item["text"] for item in body["messages"])
        assert text == "\n\n".join(message.text for message in request.messages)
    for query in ({"step": 1, "attempt": 0}, {"step": 2, "attempt": 2}, {"step": 3}):
        assert (await get_input(**query)).status == 422


async def test_pages_cover_every_row_and_an_unchanged_account_is_a_204(client, shop):
    for prompt in "abc":
        await shop.agent.run(prompt, session="s")
    account = (await client.get("/api/account", session="s")).body
    pages = [
        (await client.get("/api/account", session="s", start=start, limit=4)).body
        for start in range(0, account["row_count"], 4)
    ]
    assert [row for page in pages for row in page["root"]["children"]] == account["root"][
        "children"
    ]
    assert (await client.get("/api/account", session="s", version=account["version"])).status == 204


@parametrize_stores
async def test_message_with_a_used_key_is_not_queued_again(client, shop):
    async def send_message():
        await client.post("/api/sessions/s/messages", {"Idempotency-Key": "k"}, text="Wait")
        return [message.text for message in await shop.agent.store.inbox("s")]

    await client.post(RUNS, prompt="refund", session="s")
    assert await send_message() == await send_message() == ["Wait"]
    await client.post("/api/sessions/s/cancel")
    assert (await client.post(RUNS, prompt="hi", session="s")).body["status"] == "done"
    assert await send_message() == []
