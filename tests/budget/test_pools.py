"""Pools declared at several depths of sub-agents, and their migration from store format 1."""

import asyncio
import itertools
import os

import pytest

import loopwright as lw
from loopwright.store import schema
from loopwright.testing import ScriptedModel, call
from tests.support.processes import Worker

PRICE = lw.Price(input=0, output=1000)
USD_PER_REPLY = 0.1
OUTPUT_TOKENS = 100


def build_nested_agent(store, pools, reply=None):
    """Return a chain of agents, outermost first, with one of `pools` each, and the last's model.

    Only the last agent has a cost. By default it calls a tool until a limit halts it.
    """
    counter = itertools.count()

    def call_read(request):
        return lw.Reply((call("read", n=next(counter)),), usage=lw.Usage(1, output=OUTPUT_TOKENS))

    def call_sub_agent(request):
        is_prompt = isinstance(request.messages[-1], lw.Prompt)
        return call(request.tools[0].name, task="Read.") if is_prompt else "done"

    model = ScriptedModel(reply or call_read, price=PRICE, max_tokens=OUTPUT_TOKENS)
    read_tool = lw.tool(lambda n: "text", name="read", read_only=True)
    agent = lw.Agent(
        model, tools=[read_tool], budget=lw.Budget(steps=50, pool=pools[-1]), store=store
    )
    for pool in reversed(pools[:-1]):
        free_model = ScriptedModel(call_sub_agent, name="free", price=lw.Price(0, 0))
        tools = [agent.as_tool()]
        agent = lw.Agent(free_model, tools=tools, budget=lw.Budget(pool=pool), store=store)
    return agent, model


async def count_replies_until_halted(store, pools, user=None):
    agent, model = build_nested_agent(store, pools)
    with pytest.raises(lw.Halted) as exc_info:
        await agent.run("go", user=user)
    assert exc_info.value.reason == "pool_usd"
    return len(model.requests)


async def get_total_usd(store):
    return sum(row.usd for row in await store.usage())


async def execute_sql(store, *statements):
    def execute_all(tx):
        for statement in statements:
            tx.execute(statement)

    await store.database.write(execute_all)


@pytest.mark.parametrize("amounts", [(0.31, 9, 9), (9, 0.31, 9), (9, 9, 0.31)])
async def test_every_pool_applies_and_usage_counts_each_request_once(store, amounts):
    pools = [lw.Pool(name, usd) for name, usd in zip("bca", amounts, strict=True)]
    assert await count_replies_until_halted(store, pools) == 3
    assert await get_total_usd(store) == pytest.approx(3 * USD_PER_REPLY)
    for name in "abc":
        assert await count_replies_until_halted(store, [lw.Pool(name, 0.51)]) == 2


@pytest.mark.parametrize("amounts", [(0.21, 9), (9, 0.21)])
async def test_one_pool_name_with_two_amounts_uses_the_smaller_and_counts_once(store, amounts):
    assert await count_replies_until_halted(store, [lw.Pool("a", usd) for usd in amounts]) == 2


async def test_concurrent_runs_that_nest_two_pools_in_opposite_orders_share_both(store):
    pools = [lw.Pool("a", 9), lw.Pool("b", 1.01)]
    runs = [count_replies_until_halted(store, order) for order in [pools, pools[::-1]] * 4]
    assert sum(await asyncio.gather(*runs)) == 10
    assert await get_total_usd(store) == pytest.approx(10 * USD_PER_REPLY)


async def test_delete_user_refunds_no_pool(store):
    pools = [lw.Pool("a", 0.21), lw.Pool("b", 0.21)]
    assert await count_replies_until_halted(store, pools, user="u") == 2
    await store.delete_user("u")
    for pool in pools:
        assert await count_replies_until_halted(store, [pool]) == 0
    assert await store.usage(user="u") == []


async def exit_during_request(url, pools):
    agent, _ = build_nested_agent(url, pools, lambda request: os._exit(0))
    await agent.run("go", session="s", user="u")


@pytest.mark.parametrize("recovery", ["none", "resume", "delete_user"])
async def test_an_attempt_whose_process_died_counts_once_against_each_pool(durable_url, recovery):
    pools = [lw.Pool("a", 0.11), lw.Pool("b", 0.11)]
    with Worker(exit_during_request, durable_url, pools) as worker:
        worker.process.join()
    store = lw.open_store(durable_url)
    await execute_sql(store, "UPDATE lw_sessions SET lease = 0")

    if recovery == "resume":
        with pytest.raises(lw.Halted, match="pool_usd"):
            await build_nested_agent(store, pools)[0].resume("s")
    elif recovery == "delete_user":
        await store.delete_user("u")

    assert await get_total_usd(store) == pytest.approx(USD_PER_REPLY)
    for name in "ab":
        assert await count_replies_until_halted(store, [lw.Pool(name, 0.31)]) == 2


async def exit_during_request_with_token_limit(url):
    model = ScriptedModel(lambda request: os._exit(0), max_tokens=1000)
    await lw.Agent(model, store=url).run("go", session="s", budget=lw.Budget(tokens=1000))


async def test_an_attempt_whose_process_died_counts_against_the_token_limit(durable_url):
    with Worker(exit_during_request_with_token_limit, durable_url) as worker:
        worker.process.join()
    await execute_sql(lw.open_store(durable_url), "UPDATE lw_sessions SET lease = 0")
    with pytest.raises(lw.Halted) as exc_info:
        await lw.Agent(ScriptedModel("ok"), store=durable_url).resume("s")
    assert (exc_info.value.reason, exc_info.value.result.usage.total_tokens) == ("tokens", 1000)


@pytest.mark.parametrize("has_memories", [False, True])
async def test_a_format_1_store_keeps_pool_spend_and_open_reservations(
    durable_url, has_memories, monkeypatch
):
    store = lw.open_store(durable_url)
    with monkeypatch.context() as patch:
        patch.setattr(schema, "FORMAT", 1)
        patch.setattr(schema, "MIGRATIONS", schema.MIGRATIONS[:1])
        await execute_sql(
            store,
            *["CREATE TABLE lw_memories (owner TEXT)"] * has_memories,
            "INSERT INTO lw_spend VALUES"
            " ('u', '2027-01-02', 'm', 'b', 0, 0.2, 0, 2, 0, 2, 0, 0, 200)",
            "INSERT INTO lw_holds VALUES"
            " ('hold_1', 99, 'fence_1', 'u', '2027-01-02', 'm', 'b', 0.1)",
        )
    store.close()

    assert await count_replies_until_halted(store, [lw.Pool("a", 9), lw.Pool("b", 0.51)]) == 2
    assert await get_total_usd(store) == pytest.approx(0.5)
    query = "SELECT name, user_column FROM lw_user_tables"
    user_tables = await store.database.read(lambda tx: tx.execute(query).fetchall())
    assert user_tables == [("lw_memories", "owner")] * has_memories
