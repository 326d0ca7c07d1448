"""Replay, fork, rewind, archives and traces of sessions that ran programs."""

import asyncio

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pydantic import PositiveInt

import loopwright as lw
from loopwright import history, toolkits
from loopwright.history.programs import load_programs
from loopwright.testing import ScriptedModel, call
from tests.extensions.test_tracing import get_span_paths
from tests.support.processes import wait_until
from tests.support.programs import list_results
from tests.support.stores import store_url  # noqa: F401

REFUNDS = """
import asyncio, random
orders = await asyncio.gather(*[get_order(id=id) for id in range(3)])
receipt = await refund(id=random.randrange(100, 10**9), usd=5)
try:
    await refund(id=2, usd=200)
except PermissionError:
    print("denied")
receipt + str(len(orders))
"""


async def finish_refunds(agent):
    result = await agent.run("Go", session="s")
    return await agent.resume("s", approve=result.pending)


async def list_inner_results(store, session):
    """Return the tool and status of each result in the programs of `session`."""
    programs = await load_programs(store, session)
    entries = [entry for entries in programs.values() for entry in entries]
    return [(entry.tool, entry.status) for entry in entries if type(entry) is lw.ToolResult]


@pytest.mark.parametrize(
    "action", ["wait", "approve", "edit", "deny", "remember", "prompt", "cancel", "keep", "rewind"]
)
async def test_replay_of_a_paused_program_has_no_divergence_or_effect(shop, action):
    agent = shop.build_agent(REFUNDS + "await refund(id=3, usd=300)")
    [pending] = (await agent.run("Go", session="s")).pending
    decisions = {
        "approve": {"approve": [pending]},
        "edit": {"approve": {pending.id: {"id": 2, "usd": 150}}},
        "deny": {"deny": [pending]},
        "remember": {"approve": {pending.id: lw.Remember()}},
    }
    if action == "keep":
        await agent.run("Any news?", session="s", keep_pending=True)
    if action in (*decisions, "keep"):
        result = await agent.resume("s", **decisions.get(action, decisions["approve"]))
        assert (await agent.resume("s", approve=result.pending)).done
    elif action == "prompt":
        await agent.run("Stop", session="s")
    elif action == "cancel":
        await agent.store.cancel("s")
    elif action == "rewind":
        await agent.store.rewind("s")
    effects = shop.reads[:], shop.writes[:]
    assert await lw.replay(agent, "s") is None
    assert (shop.reads, shop.writes) == effects


@pytest.mark.parametrize(
    "program",
    [
        "await refund(id=1)\nawait get_order(id=-1)",
        "await refund(id=13)",
        "await get_order(id='one')",
        "import random\nrandom.random()",
        "await read_mail()\nawait refund(id=1)",
        "import time\ntime.time()",
        "import time\nawait refund(id=int(time.time() * 1e6), usd=200)\ntime.sleep(0.01)\n"
        "await get_order(id=int(time.time() * 1e6))\ntime.time()",
        "await helper(task='Go')",
        "await ask_user(question='Which?')",
    ],
)
async def test_replay_of_other_outcomes_has_no_divergence(shop, program):
    model = ScriptedModel(call("refund", id=7, usd=200), "Done.")
    helper = lw.Agent(model, name="helper", tools=[shop.refund])
    agent = shop.build_agent(program, tools=[helper.as_tool(), *toolkits.questions()])
    result = await agent.run("Go", session="s")
    assert await lw.replay(agent, "s") is None
    for pending in result.pending:
        decision = (
            {"results": {pending.id: "1"}} if pending.needs_result else {"approve": [pending]}
        )
        assert (await agent.resume("s", **decision)).done
        assert await lw.replay(agent, "s") is None


async def test_replay_of_a_program_that_started_after_its_call_was_kept(shop):
    calls = [call("refund", id=5, usd=200), call("run_code", code=REFUNDS)]
    agent = shop.build_agent().replace(model=ScriptedModel(calls, "Not yet.", "Done."))
    result = await agent.run("Go", session="s")
    await agent.run("Any news?", session="s", keep_pending=True)
    for _ in calls:
        result = await agent.resume("s", approve=result.pending)
        assert await lw.replay(agent, "s") is None
    assert result.done and len(shop.writes) == 3


async def test_replay_keeps_an_approval_check_before_the_taint_of_a_parallel_read(shop):
    @lw.tool(read_only=True, untrusted=True)
    async def read_page(ctx: lw.Context) -> str:
        await wait_until(lambda: ctx.state.pending)
        return "Hello."

    program = "import asyncio\nawait asyncio.gather(read_page(), refund(id=2, usd=200))"
    agent = shop.build_agent(program, tools=[read_page])
    [pending] = (await agent.run("Go", session="s")).pending
    assert pending.reason == "approval"
    assert await lw.replay(agent, "s") is None


async def test_replay_uses_the_decisions_of_an_approver_without_calling_it(shop):
    requests = []
    agent = shop.build_agent(REFUNDS, approver=lambda pending: not requests.append(pending))
    assert (await agent.run("Go", session="s")).done
    assert await lw.replay(agent, "s") is None
    assert len(requests) == 1


async def test_replay_of_a_program_that_was_interrupted_in_a_write(shop):
    has_started = asyncio.Event()

    async def ship() -> None:
        has_started.set()
        await asyncio.Event().wait()

    agent = shop.build_agent("await get_order(id=1)\nawait ship()", tools=[ship])
    task = asyncio.create_task(agent.run("Go", session="s"))
    await has_started.wait()
    task.cancel()
    await asyncio.wait([task])
    assert await lw.replay(agent, "s") is None
    [pending] = (await agent.resume("s")).pending
    assert await lw.replay(agent, "s") is None
    assert (await agent.resume("s", results={pending.id: "shipped"})).done
    assert await lw.replay(agent, "s") is None


@pytest.mark.parametrize("is_finished", [True, False])
@pytest.mark.parametrize(
    ("change", "aspect", "expected_text"),
    [
        ("approval", "approval", 'get_order({"id":0}) is pending'),
        ("exclude", "result", "get_order"),
        ("validation", "result", "invalid arguments"),
    ],
)
async def test_replay_reports_an_inner_call_under_its_program(
    shop, is_finished, change, aspect, expected_text
):
    agent = shop.build_agent(REFUNDS)
    result = await (finish_refunds(agent) if is_finished else agent.run("Go", session="s"))

    def get_order(id: PositiveInt) -> dict:
        raise AssertionError("A replay must not call a tool.")

    if change == "exclude":
        agent = agent.replace(extensions=[lw.CodeMode(exclude=["get_order"])])
    else:
        tool = lw.tool(get_order, read_only=True)
        tool = lw.tool(shop.get_order, needs_approval=True) if change == "approval" else tool
        agent = agent.replace(tools=[tool, shop.refund, shop.read_mail])
    divergence = await lw.replay(agent, "s", ignore=["tools"])
    assert (divergence.step, divergence.aspect) == (1, aspect)
    assert divergence.program_call == result.messages[1].calls[0].id
    assert expected_text in divergence.replayed and "in its program" in str(divergence)


async def test_replay_reruns_a_named_read_inside_a_program(shop):
    stock = [1, 2]
    get_stock = lw.tool(lambda: stock.pop(), name="get_stock", read_only=True)
    agent = shop.build_agent("await get_stock()", tools=[get_stock])
    await agent.run("Go", session="s")
    divergence = await lw.replay(agent, "s", rerun=["get_stock"])
    assert divergence.program_call and divergence.replayed == "get_stock({}): ok\n1"


async def test_forks_and_archives_keep_programs_without_the_original(shop, store_url):  # noqa: F811
    agent = shop.build_agent(REFUNDS, store=store_url)
    store = agent.store
    await finish_refunds(agent)
    expected = await list_inner_results(store, "s")
    assert len(expected) == 5
    assert await list_inner_results(store, await lw.fork(store, "s", step=0)) == []
    await lw.fork(store, await lw.fork(store, "s", into="first"), step=1, into="second")
    archive = await store.export("second")
    for session in ("s", "first", "second"):
        await store.delete(session)
    await store.import_(archive)
    assert await list_inner_results(store, "second") == expected
    assert (await agent.resume("second")).output == "1233"
    assert await lw.replay(agent, "second") is None
    assert len(shop.writes) == 2


@pytest.mark.parametrize("action", ["fork", "rewind", "history"])
async def test_a_write_of_a_paused_program_is_not_repeated_unasked(shop, action):
    program = "await refund(id=1)\nawait refund(id=2, usd=200)"
    agent = shop.build_agent(program)
    [pending] = (await agent.run("Go", session="s")).pending
    options = {"session": "s"}
    if action == "fork":
        options = {"session": await lw.fork(agent.store, "s")}
        results = await list_inner_results(agent.store, options["session"])
        assert results == [("refund", "ok"), ("refund", "not_run")]
        with pytest.raises(lw.NotPending):
            await agent.resume(options["session"], approve=[pending.id])
    elif action == "rewind":
        await agent.store.rewind("s")
    else:
        result = await agent.run("Stop", session="s")
        options = {"history": history.from_json(history.to_json(result.messages))}
    model = ScriptedModel(call("run_code", code=program), "Done.")
    result = await agent.replace(model=model).run("Again", **options)
    assert [(item.reason, item.arguments) for item in result.pending] == [
        ("interrupted", {"id": 1})
    ]
    assert shop.writes == [(1, 1)]


async def test_a_fork_omits_what_a_kept_program_did_after_its_last_step(shop):
    agent = shop.build_agent(REFUNDS)
    result = await agent.run("Go", session="s")
    await agent.run("Any news?", session="s", keep_pending=True)
    await agent.resume("s", approve=result.pending)
    for step, status in [(1, "not_run"), (2, "not_run"), (None, "ok")]:
        fork = await lw.fork(agent.store, "s", step=step)
        assert (await list_inner_results(agent.store, fork))[-1] == ("refund", status)


async def test_an_imported_paused_program_resumes(shop):
    agent = shop.build_agent(REFUNDS)
    result = await agent.run("Go", session="s")
    other_agent = shop.build_agent(REFUNDS, store=lw.Store())
    await other_agent.store.import_(await agent.store.export("s"))
    result = await other_agent.resume("s", approve=result.pending)
    assert list_results(result)[0].text == "1233"
    assert (len(shop.reads), len(shop.writes)) == (3, 2)
    assert history.from_json(history.to_json(result.messages)) == result.messages


async def test_inner_spans_are_children_of_the_run_code_span_of_each_resume(shop):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    agent = shop.build_agent(REFUNDS, extensions=[lw.Tracing(tracer_provider=provider)])
    prefix = "invoke_agent agent > execute_tool run_code > execute_tool "

    def list_inner_tools():
        paths = get_span_paths(exporter.get_finished_spans())
        exporter.clear()
        return sorted(
            path.removeprefix(prefix) for path in paths if "get_order" in path or "refund" in path
        )

    result = await agent.run("Go", session="s")
    assert list_inner_tools() == ["get_order", "refund"]
    await agent.resume("s", approve=result.pending)
    assert list_inner_tools() == ["refund"]
