"""An inner call is gated, journaled and recovered like any other."""

import asyncio
import os
import signal

import pytest

import loopwright as lw
from loopwright.history import from_json, to_json
from loopwright.testing import ScriptedModel, call
from loopwright.toolkits import questions
from tests.support.processes import Worker
from tests.support.programs import Shop, build_model, list_results
from tests.support.stores import store_url  # noqa: F401

REFUNDS = """
import asyncio
orders = await asyncio.gather(*[get_order(id=id) for id in (1, 2, 20)])
for order in orders:
    try:
        await refund(id=order["id"], usd=order["usd"])
    except PermissionError:
        print("denied")
    except BaseException:
        print("caught")
"finished"
"""


async def test_a_resume_continues_the_program_and_repeats_no_call(shop, store_url):  # noqa: F811
    store = lw.open_store(store_url)
    result = await shop.build_agent(REFUNDS, store=store).run("Refund them.", session="s")
    [pending] = result.pending
    assert (pending.tool, pending.arguments) == ("refund", {"id": 20, "usd": 200})
    assert (pending.session, pending.agent, pending.from_program) == ("s", "", True)
    assert await store.pending() == [pending] and shop.writes == [(1, 10), (2, 20)]
    agent = shop.build_agent(REFUNDS, store=store)
    assert (await agent.resume("s")).pending == [pending]
    assert (await agent.resume("s", approve=[pending])).output == "finished"
    assert shop.writes == [(1, 10), (2, 20), (20, 200)] and sorted(shop.reads) == [1, 2, 20]


async def test_calls_that_wait_are_listed_together_and_decided_apart(shop):
    code = """
import asyncio
async def try_refund(id):
    try:
        return await refund(id=id, usd=500)
    except PermissionError:
        return "denied"
await asyncio.gather(*map(try_refund, range(4)))
"""
    agent = shop.build_agent(code)
    first, second, third, fourth = (await agent.run("Go.", session="s")).pending
    result = await agent.resume("s", approve={first.id: {"id": 0, "usd": 5}}, deny=[second])
    assert result.pending == [third, fourth]
    result = await agent.resume("s", approve=[third], results={fourth.id: {"ok": True}})
    assert result.output.splitlines() == [
        '["123","denied","123",{"ok":true}]',
        "[Calls of refund denied: 1.]",
        '[A person changed the arguments of a call of refund to {"id":0,"usd":5}.]',
    ]
    assert shop.writes == [(0, 5), (2, 500)]


async def test_an_approver_is_asked_once_for_each_call_and_can_remember(shop):
    requests = []

    def approve_call(pending):
        requests.append((pending.session, pending.arguments["id"]))
        return [True, lw.Remember(), None][len(requests) - 1]

    code = "for id in range(5): await refund(id=id, usd=500)"
    agent = shop.build_agent(code, code, approver=approve_call)
    assert (await agent.run("Go.", session="s")).done and len(shop.writes) == 10
    assert len((await agent.run("Go.", session="t")).pending) == 1
    assert requests == [("s", 0), ("s", 1), ("t", 0)]


@pytest.mark.parametrize(
    "programs",
    [["await read_mail()\nawait refund(id=1)"], ["await read_mail()\n0", "await refund(id=1)"]],
)
async def test_taint_gates_later_writes(shop, programs):
    [pending] = (await shop.build_agent(*programs).run("Go.")).pending
    assert (pending.tool, pending.reason, pending.sources) == ("refund", "tainted", ("read_mail",))
    assert not shop.writes


async def test_extensions_and_guardrails_see_each_call_in_its_session(shop):
    calls = []

    class Recorder(lw.Extension):
        async def wrap_tool(self, ctx, call, proceed):
            calls.append((call.name, ctx.session, ctx.depth, ctx.deps))
            ctx.note("seen", call.name)
            return await proceed(call)

    guardrails = lw.Guardrails(arguments=[lambda call: call.arguments.get("id") != 2])
    agent = shop.build_agent(REFUNDS, extensions=[Recorder(), guardrails])
    events = [event async for event in agent.stream("Go.", session="s", deps="d")]
    assert calls == [(name, "s", 0, "d") for name in ["run_code", *["get_order"] * 3]]
    assert "guardrail blocked" in events[-1].result.output and sorted(shop.reads) == [1, 20]
    inner_events = [event.event for event in events if event.type == "child"]
    assert [event.type for event in inner_events].count("tool_result") == 3
    assert len((await agent.store.state("s")).notes["seen"]) == 4


async def test_a_program_cannot_catch_a_halt(shop):
    class Stopper(lw.Extension):
        async def wrap_tool(self, ctx, call, proceed):
            if call.name == "refund" and call.arguments["id"] == 2:
                raise lw.Halted("stopped")
            return await proceed(call)

    agent = shop.build_agent(REFUNDS, extensions=[Stopper()])
    with pytest.raises(lw.Halted, match="stopped"):
        await agent.run("Go.", session="s")
    result = await agent.replace(extensions=[lw.CodeMode()]).resume("s")
    assert result.pending and shop.writes == [(1, 10), (2, 20)]


async def test_a_failure_lists_the_writes_and_their_repetition_needs_a_decision(shop):
    failing_code = "await refund(id=1)\nprint('one')\nawait get_order(id=-1)"
    agent = shop.build_agent(failing_code, "await refund(id=2)", "await refund(id=1)")
    result = await agent.run("Go.")
    failure, success = list_results(result)
    assert failure.status == "error" and failure.text == (
        "Line 3: RuntimeError: get_order: There is no such order.\n    await get_order(id=-1)\n"
        "Its output until then:\none\n"
        'These writes had already happened, so do not repeat them:\n- refund({"id":1})'
    )
    assert success.text == "123" and shop.writes == [(1, 1), (2, 1)]
    assert [(item.tool, item.reason) for item in result.pending] == [("refund", "interrupted")]


async def test_a_program_cannot_retry_a_write_with_an_unknown_outcome(shop):
    code = "for _ in range(2):\n    try: await refund(id=13)\n    except RuntimeError: pass"
    [pending] = (await shop.build_agent(code).run("Go.")).pending
    assert pending.reason == "interrupted" and shop.writes == [(13, 1)]


async def test_a_new_prompt_stops_a_paused_program_and_lists_its_writes(shop):
    agent = shop.build_agent(REFUNDS, "await refund(id=3)")
    await agent.run("Go.", session="s")
    stopped, success = list_results(await agent.run("Refund only order 3.", session="s"))
    assert '- refund({"id":2,"usd":20.0})' in stopped.text and success.text == "123"


@pytest.mark.parametrize("code", ["await refund(id=1, usd=10.0)\n1 / 0", REFUNDS])
async def test_an_imported_history_protects_the_writes_of_an_unfinished_program(shop, code):
    agent = shop.build_agent(code)
    await agent.run("Go.", session="s")
    messages = (await agent.run("What happened?", session="s")).messages
    agent = shop.build_agent(code, "await refund(id=1, usd=10.0)")
    [pending] = (await agent.run("Retry.", history=from_json(to_json(messages)))).pending
    assert (pending.tool, pending.arguments["id"], pending.reason) == ("refund", 1, "interrupted")


async def test_a_resume_waits_for_the_lease_of_its_program(shop):
    agent = shop.build_agent(REFUNDS)
    result = await agent.run("Go.", session="s")
    session = (await agent.store.state("s")).get_child_session(result.pending[0].call)
    writer = await agent.store.open_writer(session, parent="s")
    asyncio.get_running_loop().call_later(0.1, lambda: asyncio.ensure_future(writer.close()))
    assert (await agent.resume("s", approve=result.pending)).output == "finished"


async def test_a_kept_program_continues_after_another_prompt(shop):
    agent = shop.build_agent(REFUNDS)
    [pending] = (await agent.run("Go.", session="s")).pending
    assert (await agent.run("Any news?", session="s", keep_pending=True)).pending == [pending]
    assert (await agent.resume("s", approve=[pending])).output == "finished"
    assert shop.writes == [(1, 10), (2, 20), (20, 200)]


async def test_time_and_randomness_are_the_same_after_a_resume(shop):
    code = """
import datetime, random, time
values = [time.time(), random.random(), random.Random().random(), str(datetime.datetime.now())]
time.sleep(0.01)
await record(values=values)
values += [time.time(), list({"a", "b", "c"})]
await record(values=values)
await refund(id=1, usd=500)
await record(values=values)
"""
    records = []
    agent = shop.build_agent(
        code, tools=[lw.tool(lambda values: records.append(values), name="record")]
    )
    result = await agent.run("Go.")
    await agent.resume(result.session, approve=result.pending)
    assert len(records) == 3 and records[1] == records[2]
    assert records[1][4] >= records[1][0] + 0.009
    await agent.run("Go.")
    assert records[3][1] != records[0][1]


async def test_a_program_that_diverges_stops_and_repeats_nothing(shop):
    agent = shop.build_agent(REFUNDS)
    result = await agent.run("Go.")
    upgraded_agent = agent.replace(tools=[shop.refund])
    result = await upgraded_agent.resume(result.session, approve=result.pending)
    assert "did not make the calls that it had made before" in result.output
    assert '- refund({"id":1,"usd":10.0})' in result.output and len(shop.writes) == 2


async def test_a_paused_program_that_cannot_be_resumed_lists_its_writes(shop):
    agent = shop.build_agent("await refund(id=1)\nawait refund(id=2, usd=500)")
    result = await agent.run("Go.")
    result = await agent.replace(extensions=[]).resume(result.session, approve=result.pending)
    assert "no tool 'run_code'" in result.output and '- refund({"id":1})' in result.output


def run_program_in_forked_child():
    agent = Shop().build_agent("1 + 1")
    agent.run_sync("Go.")
    if not (pid := os.fork()):
        signal.alarm(30)
        try:
            agent.run_sync("Go.")
        except lw.ConfigError as error:
            os._exit(0 if "forked" in str(error) else 1)
        os._exit(1)
    return os.waitpid(pid, 0)[1], agent.run_sync("Go.").output


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs os.fork")
def test_a_forked_child_raises_and_its_parent_still_runs_programs():
    with Worker(run_program_in_forked_child) as worker:
        assert worker.wait_for_result() == (0, "2")


async def test_sub_agents_and_questions_pause_inside_a_program(shop):
    clerk_model = build_model("await refund(id=1, usd=500)")
    clerk = lw.Agent(clerk_model, name="clerk", tools=[shop.refund], extensions=[lw.CodeMode()])
    code = "[await clerk(task='Refund it.'), await ask_user(question='How many?')]"
    agent = shop.build_agent(code, tools=[clerk.as_tool(), *questions()])
    [pending] = (await agent.run("Go.", session="s")).pending
    assert (pending.tool, pending.agent) == ("refund", "clerk")
    [question] = (await agent.resume("s", approve=[pending])).pending
    assert (await agent.resume("s", results={question.id: "7"})).output == '["123","7"]'
    assert shop.writes == [(1, 500)]


async def test_a_program_cannot_catch_the_budget_of_its_sub_agents():
    price = lw.Price(1000, 1000)
    child = lw.Agent(ScriptedModel(lambda _: "Yes.", price=price, max_tokens=10), name="child")
    code = "while True:\n    try: await child(task='Go on.')\n    except BaseException: pass"
    model = ScriptedModel(call("run_code", code=code), price=lw.Price(0, 0))
    agent = lw.Agent(model, tools=[child.as_tool()], extensions=[lw.CodeMode()])
    with pytest.raises(lw.Halted, match="usd") as halt:
        await agent.run("Go.", budget=lw.Budget(usd=2))
    assert 0 < halt.value.result.cost <= 2
