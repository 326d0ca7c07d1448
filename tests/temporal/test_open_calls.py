"""Imported history, external calls, questions, kept calls and rewinds on a fleet."""

import asyncio
from datetime import timedelta

import pytest

import loopwright as lw
from loopwright import toolkits
from loopwright.messages import Text
from loopwright.testing import call
from tests.support.postgres import execute_sql
from tests.support.processes import wait_until
from tests.support.programs import Shop, build_model
from tests.support.scripts import get_tool_results

pytestmark = [pytest.mark.temporal, pytest.mark.postgres]

PNG = lw.Media(b"\x89PNG\r\n\x1a\n" + bytes(10))


@lw.tool(external=True)
def take_screenshot() -> None:
    """Capture the browser's page."""


def generate_reply(request):
    message = request.messages[-1]
    return call("refund", usd=5) if message.text == "Refund" else f"after: {message.text}"


async def keep_refund(fleet):
    """Return the pending refund of the session `s`, whose latest run is done."""
    paused_result = await fleet.run("Refund", session="s")
    result = await fleet.run("Any update?", session="s", keep_pending=True)
    assert result.done and result.pending == paused_result.pending != []
    await wait_for_timer(fleet.client.get_workflow_handle(fleet.workflow_id("s")))
    return result.pending


async def wait_for_timer(workflow):
    """Wait until `workflow` is idle, because a task lost at shutdown is retried only after 10 s."""
    async for event in workflow.fetch_history_events(wait_new_event=True):
        if event.HasField("timer_started_event_attributes"):
            history = await workflow.fetch_history()
            if history.events[-1].event_id == event.event_id:
                return


async def test_history_reaches_the_worker_and_is_deleted_from_the_job(cluster, refund):
    history = [lw.Prompt("Hello", media=(PNG,)), lw.Reply((Text("Hi"),))]
    async with cluster.start_fleet(generate_reply, tools=[refund]) as fleet:
        result = await fleet.run("Refund", session="s", history=history)
        with pytest.raises(lw.ConfigError, match="needs a new session"):
            await fleet.submit("Again", session="s", history=history)
    assert result.messages[:2] == history and result.new_messages == result.messages[2:]
    assert execute_sql(cluster.url, "SELECT history FROM lw_jobs") == [(None,)]


async def test_external_calls_take_results_and_have_no_approval_timeout(cluster):
    calls = [call(take_screenshot), call(take_screenshot), call("ask_user", question="Which?")]
    fleet = cluster.create_fleet(calls, "done", tools=[take_screenshot, *toolkits.questions()])
    async with cluster.create_worker(fleet, approval_timeout=timedelta(0)):
        pending = (await fleet.run("Go", session="s")).pending
        with pytest.raises(lw.ConfigError, match="cannot be approved"):
            await fleet.resume("s", approve=pending)
        values = PNG, lw.ToolError("No tab"), "Blue"
        await fleet.resume(
            "s", results=dict(zip([item.id for item in pending], values, strict=True))
        )
        image, error, answer = get_tool_results(await fleet.result("s"))
    assert (image.media, error.status, answer.text) == ((PNG,), "error", "Blue")


async def test_a_key_in_an_answer_is_masked_before_it_is_stored(cluster):
    key, guardrails = "sk-" + "a1B2c3D4" * 4, lw.Guardrails(input=lw.redact_secrets)
    script = call("ask_user", question="Key?"), "done"
    fleet = cluster.create_fleet(*script, tools=toolkits.questions(), extensions=[guardrails])
    async with cluster.create_worker(fleet):
        [pending] = (await fleet.run("Go", session="s")).pending
        await fleet.resume("s", results={pending.id: key})
        [answer] = get_tool_results(await fleet.result("s"))
    assert answer.text == "[redacted key]"
    assert key not in repr(await fleet.agent.store.entries("s"))


@pytest.mark.parametrize("through_store", [False, True])
async def test_approval_of_a_kept_call_restarts_a_done_run(cluster, refund, refunds, through_store):
    guardrails = lw.Guardrails(input=[lambda text: text != "forbidden"])
    async with cluster.start_fleet(
        generate_reply, tools=[refund], extensions=[guardrails]
    ) as fleet:
        pending = await keep_refund(fleet)
        assert (await fleet.run("Still?", session="s", keep_pending=True)).pending == pending
        with pytest.raises(lw.Halted, match="guardrail"):
            await fleet.run("forbidden", session="s")
        await (cluster.store.decide if through_store else fleet.resume)("s", approve=pending)
        assert (await fleet.result("s")).output == "after: refunded"
        await wait_until(cluster.has_no_jobs)
    assert refunds == [5]


async def test_kept_call_is_closed_by_a_prompt_or_a_cancellation(cluster, refund):
    async with cluster.start_fleet(generate_reply, tools=[refund]) as fleet:
        await keep_refund(fleet)
        assert (await fleet.run("Never mind", session="s")).pending == []
        await wait_until(cluster.has_no_jobs)
        await keep_refund(fleet)
        await fleet.cancel("s")
        assert cluster.has_no_jobs() and await cluster.store.pending() == []


async def test_expired_kept_call_is_not_retried_while_deps_fail(cluster, refund):
    fleet, attempted = cluster.create_fleet(generate_reply, tools=[refund]), asyncio.Event()

    async def raise_error(session, user):
        attempted.set()
        raise lw.ConfigError("No tenant")

    async with cluster.create_worker(fleet):
        await keep_refund(fleet)
    async with cluster.create_worker(fleet, approval_timeout=timedelta(0), deps=raise_error):
        await cluster.get_workflow(fleet, "s").signal("wake")
        await attempted.wait()
        await wait_for_timer(cluster.get_workflow(fleet, "s"))
    async with cluster.create_worker(fleet, approval_timeout=timedelta(0)):
        await cluster.get_workflow(fleet, "s").signal("wake")
        await wait_until(cluster.has_no_jobs)
    assert "timed out" in (await fleet.result("s")).output


async def test_rewind_ends_the_workflow_of_a_paused_run(cluster, refund):
    async with cluster.start_fleet(generate_reply, tools=[refund]) as fleet:
        await fleet.run("Refund", session="s")
        prompt = await cluster.store.rewind("s")
        await cluster.get_workflow(fleet, "s").result()
        assert cluster.has_no_jobs()
        assert len((await fleet.run(prompt, session="s")).pending) == 1


@pytest.mark.parametrize("is_decided_first", [False, True])
async def test_call_kept_before_a_rewound_turn_still_runs(
    cluster, refund, refunds, is_decided_first
):
    async with cluster.start_fleet(generate_reply, tools=[refund]) as fleet:
        pending = await keep_refund(fleet)
    steps = [cluster.store.rewind("s"), cluster.store.decide("s", approve=pending)]
    for step in reversed(steps) if is_decided_first else steps:
        await step
    async with cluster.create_worker(fleet):
        assert (await fleet.result("s")).output == "after: refunded"
    assert refunds == [5]


async def test_a_typed_answer_is_one_partial_output(cluster):
    async with cluster.start_fleet('{"value": ["a"]}', output_type=list[str]) as fleet:
        events = [event async for event in fleet.stream(await fleet.submit("Go"))]
    assert [event.output for event in events if event.type == "partial_output"] == [["a"]]


async def test_a_paused_program_resumes_in_another_worker(cluster):
    program = "await refund(id=1)\nawait get_order(id=2)\nawait refund(id=2, usd=200)"
    first_shop, second_shop = Shop(), Shop()

    def start_fleet(shop):
        tools = [shop.get_order, shop.refund]
        return cluster.start_fleet(build_model(program), tools=tools, extensions=[lw.CodeMode()])

    async with start_fleet(first_shop) as fleet:
        [pending] = (await fleet.run("Go", session="s")).pending
        await wait_for_timer(cluster.get_workflow(fleet, "s"))
    async with start_fleet(second_shop) as fleet:
        await fleet.resume("s", approve=[pending])
        result = await fleet.result("s")
    assert pending.from_program and result.output == "123"
    assert (first_shop.reads, first_shop.writes) == ([2], [(1, 1)])
    assert (second_shop.reads, second_shop.writes) == ([], [(2, 200)])
