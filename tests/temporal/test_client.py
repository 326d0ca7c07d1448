"""A `Fleet` returns and raises what its agent would."""

import asyncio
from datetime import timedelta

import pytest
from pydantic import BaseModel

import loopwright as lw
from loopwright.evals import Case, evaluate
from loopwright.temporal import Fleet, FleetError, RunFailed
from loopwright.testing import ScriptedModel, call
from tests.support.postgres import create_database, execute_sql
from tests.support.processes import wait_until
from tests.support.scripts import build_call_script, get_tool_results

pytestmark = [pytest.mark.temporal, pytest.mark.postgres]

PNG = lw.Media(b"\x89PNG\r\n\x1a\n" + bytes(3_000_000))


@lw.tool(read_only=True)
def get_order(ctx: lw.Context, order: str) -> str:
    return f"{order} at {ctx.deps}"


class Rating(BaseModel):
    score: int


async def test_run_returns_typed_output_and_uses_the_workers_deps(cluster):
    script = call("get_order", order="17"), call("final_answer", score=9)
    model = ScriptedModel(*script, price=lw.Price(3, 15))
    fleet = cluster.create_fleet(model, tools=[get_order], output_type=Rating)
    async with cluster.create_worker(fleet, deps=lambda session, user: f"{user}'s {session}"):
        result = await fleet.run(["Judge this", PNG], session="s", user="ua")
        await cluster.get_workflow(fleet, "s").result()
    assert result.output == Rating(score=9)
    assert get_tool_results(result)[0].text == "17 at ua's s"
    assert result.messages[0].media == (PNG,)  # Exceeds Temporal's payload limit.
    assert (result.steps, result.cost) == (2, pytest.approx((await cluster.store.info("s")).cost))


async def test_evaluation_cannot_queue_a_run(cluster):
    fleet = cluster.create_fleet("Done")

    @lw.tool(read_only=True)
    async def submit_task() -> str:
        try:
            return await fleet.submit("Go")
        except lw.ConfigError as error:
            return str(error)

    model = ScriptedModel(call(submit_task), lambda request: request.messages[-1].text)
    report = await evaluate(lw.Agent(model, tools=[submit_task]), [Case("Go", "Stub the tool")])
    assert report.pass_rate == 1
    with pytest.raises(lw.ConfigError, match="must be an Agent"):
        await evaluate(fleet, [Case("Go")])


async def test_session_continues_across_runs(cluster):
    async with cluster.start_fleet(lambda request: f"{len(request.messages)}") as fleet:
        session = "é" * 256
        answers = [(await fleet.run("More", session=session)).output for _ in range(5)]
    assert answers == ["1", "3", "5", "7", "9"]


async def test_key_starts_one_run_in_every_phase(cluster):
    model = ScriptedModel("first", "second")
    fleet = cluster.create_fleet(model)
    await asyncio.gather(*(fleet.submit("Go", session="s", key="k") for _ in range(5)))
    async with cluster.create_worker(fleet):
        runs = await asyncio.gather(*(fleet.run("Go", session="s", key="k") for _ in range(5)))
        runs.append(await fleet.run("Go", session="s", key="k"))
        assert [run.output for run in runs] == ["first"] * 6
        assert len(model.requests) == 1
        await fleet.run("Again", session="s", key="other")
    with pytest.raises(lw.ConfigError, match="has a later run"):
        await fleet.submit("Go", session="s", key="k")


async def test_busy_session_or_other_users_session_is_rejected(cluster):
    fleet = cluster.create_fleet("done")
    await fleet.submit("Go", session="queued", user="ua", key="k")
    for request in fleet.submit("Other", session="queued"), fleet.resume("queued"):
        with pytest.raises(lw.SessionBusy):
            await request
    with pytest.raises(lw.UnknownSession):
        await fleet.submit("Go", session="queued", user="ub", key="k")

    await fleet.agent.run("Go", session="local", user="ua")
    with pytest.raises(lw.UnknownSession):
        await fleet.submit("Go", session="local", user="ub")
    async with cluster.store.edit("local"):
        with pytest.raises(lw.SessionBusy):
            await fleet.submit("Go", session="local")
    for method in fleet.result, fleet.resume, fleet.cancel:
        with pytest.raises(lw.UnknownSession):
            await method("absent")


async def test_failed_submit_keeps_its_job_only_with_a_key(cluster):
    fleet = cluster.create_fleet(lambda request: "done")
    offline_fleet = await cluster.create_offline_fleet(fleet)
    for options in {"key": "k", "session": "retried"}, {"key": "k", "session": "not retried"}, {}:
        with pytest.raises(FleetError):
            await offline_fleet.submit("Go", **options)
    assert execute_sql(cluster.url, "SELECT key FROM lw_jobs") == [("k",), ("k",)]
    async with cluster.create_worker(fleet):
        assert (await fleet.run("Go", session="retried", key="k")).output == "done"
        execute_sql(cluster.url, "UPDATE lw_jobs SET at = at - 60")
        await wait_until(cluster.has_no_jobs)
    assert (await fleet.result("not retried")).output == "done"


async def test_halt_has_a_result_and_resumes_with_a_new_budget(cluster):
    script = call("get_order", order="1"), call("get_order", order="2"), "done"
    async with cluster.start_fleet(*script, tools=[get_order]) as fleet:
        with pytest.raises(lw.Halted) as halt:
            await fleet.run("Go", session="s", budget=lw.Budget(steps=2))
        assert (halt.value.reason, halt.value.result.steps) == ("steps", 2)
        await fleet.resume("s", budget=lw.Budget(steps=3))
        assert (await fleet.result("s")).output == "done"


async def test_model_error_keeps_its_fields_and_a_retry_by_key_resumes(cluster):
    expected = lw.ModelError("No credit.", model="scripted", status=402)
    async with cluster.start_fleet(expected, "done") as fleet:
        with pytest.raises(lw.ModelError) as error:
            await fleet.run("Go", session="s", key="k")
        assert vars(error.value) == vars(expected)
        result = await fleet.run("Go", session="s", key="k")
    assert [message.text for message in result.messages] == ["Go", "done"]


async def test_start_failure_is_recorded_and_keeps_pending_calls(cluster, refund, refunds):
    should_fail = []
    fleet = cluster.create_fleet(build_call_script(call("refund", usd=5)), tools=[refund])
    async with cluster.create_worker(fleet, deps=lambda session, user: should_fail and 1 / 0):
        with pytest.raises(lw.ConfigError, match="price"):
            await fleet.run("Go", session="new", user="ua", budget=lw.Budget(usd=1))
        info = await cluster.store.info("new")
        assert (info.status, info.user) == ("failed", "ua")

        paused_result = await fleet.run("Go", session="s")
        should_fail.append(True)
        with pytest.raises(RunFailed, match="ZeroDivisionError"):
            await fleet.run("Never mind", session="s")
        should_fail.clear()
        await fleet.resume("s", approve=[paused_result.pending[0].id])
        assert (await fleet.result("s")).output == "done"
    assert refunds == [5]


async def test_stream_yields_the_events_since_the_latest_request(cluster, refund, refunds):
    async with cluster.start_fleet(call("refund", usd=5), "done", tools=[refund]) as fleet:
        session = await fleet.submit("Go")
        first_events = [event async for event in fleet.stream(session)]
        assert [event.type for event in first_events] == ["step", "tool_call", "pending", "result"]
        with pytest.raises(lw.NotPending):
            await fleet.resume(session, approve=["ask_never"])
        await fleet.resume(session, approve={first_events[2].pending.id: {"usd": 3}}, by="ua")
        for _ in "while it runs", "afterwards":
            second_events = [event async for event in fleet.stream(session)]
            assert [event.type for event in second_events] == ["tool_result", "step", "result"]
            await cluster.get_workflow(fleet, session).result()
    assert (second_events[-1].result.output, refunds) == ("done", [3])


async def test_paused_run_has_no_activity_and_continues_after_store_decide(
    cluster, refund, refunds
):
    script = [call("refund", usd=1), call("refund", usd=2)], call("get_order", order="1"), "done"
    async with cluster.start_fleet(*script, tools=[refund, get_order]) as fleet:
        first_call, second_call = (
            await fleet.run("Go", session="s", budget=lw.Budget(steps=2))
        ).pending
        workflow = cluster.get_workflow(fleet, "s")

        async def is_idle():
            return not (await workflow.describe()).raw_description.pending_activities

        await wait_until(is_idle)
        await cluster.store.decide("s", approve=[first_call.id])
        assert (await fleet.result("s")).pending == [second_call]
        await cluster.store.decide("s", deny=[second_call.id])
        with pytest.raises(lw.Halted, match="2 steps"):  # The limit persists across pauses.
            await fleet.result("s")
    assert refunds == [1]


async def test_approval_timeout_denies_the_call(cluster, refund, refunds):
    fleet = cluster.create_fleet(call("refund", usd=5), "Sorry", tools=[refund])
    async with cluster.create_worker(fleet, approval_timeout=timedelta(seconds=0.5)):
        await fleet.submit("Go", session="s")
        await cluster.get_workflow(fleet, "s").result()
    result = await fleet.result("s")
    assert (result.output, refunds) == ("Sorry", [])
    assert get_tool_results(result)[0].status == "denied"
    assert "The approval timed out after 0.5 seconds" in get_tool_results(result)[0].text


async def test_new_prompt_closes_the_pending_calls(cluster, refund, refunds):
    async with cluster.start_fleet(call("refund", usd=5), "Fine", tools=[refund]) as fleet:
        paused_result = await fleet.run("Go", session="s")
        assert (await fleet.run("Never mind", session="s")).output == "Fine"
        with pytest.raises(lw.NotPending):
            await fleet.resume("s", approve=[paused_result.pending[0].id])
    assert refunds == []


@pytest.mark.parametrize("interface", ["fleet", "store", "temporal"])
async def test_cancel_ends_queued_running_and_paused_runs(cluster, refund, refunds, interface):
    request_started = asyncio.Event()

    async def generate_reply(request):
        if request.messages[0].text == "running":
            request_started.set()
            await asyncio.Event().wait()
        return call("refund", usd=5)

    model = ScriptedModel(generate_reply)
    fleet = cluster.create_fleet(model, tools=[refund])

    async def cancel_run(session):
        if interface == "temporal":
            return await cluster.get_workflow(fleet, session).cancel()
        return await (fleet if interface == "fleet" else cluster.store).cancel(session, by="ua")

    await cancel_run(await fleet.submit("queued", session="queued"))
    async with cluster.create_worker(fleet):
        await fleet.submit("running", session="running")
        await fleet.run("paused", session="paused")
        await request_started.wait()
        await cancel_run("running")
        await cancel_run("paused")
        await wait_until(cluster.has_no_jobs)
    for session in "queued", "running", "paused":
        with pytest.raises(lw.Halted, match="cancelled"):
            await fleet.result(session)
    assert sorted(request.messages[0].text for request in model.requests) == ["paused", "running"]
    assert (await cluster.store.pending(), refunds) == ([], [])


@pytest.mark.parametrize("interface", ["fleet", "store"])
async def test_cancel_just_before_the_run_starts_is_not_lost(cluster, interface):
    model = ScriptedModel("done")
    fleet = cluster.create_fleet(model)
    target = fleet if interface == "fleet" else cluster.store
    async with cluster.create_worker(fleet, deps=lambda session, user: target.cancel(session)):
        await fleet.submit("Go", session="s")
        await cluster.get_workflow(fleet, "s").result()
    with pytest.raises(lw.Halted, match="cancelled"):
        await fleet.result("s")
    assert model.requests == []


async def test_delete_user_deletes_queued_prompts(cluster):
    fleet = cluster.create_fleet("done")
    for user in "ua", "ub":
        await fleet.submit("Go", user=user)
    await cluster.store.delete_user("ua")
    assert execute_sql(cluster.url, "SELECT owner FROM lw_jobs") == [("ub",)]


async def test_workers_on_another_database_raise_fleet_error(cluster):
    agent = cluster.create_fleet("done").agent
    fleet = Fleet(cluster.client, agent, task_queue=cluster.task_queue, check_interval=0.3)
    with create_database() as other_url:
        other_fleet = Fleet(
            cluster.client, agent.replace(store=other_url), task_queue=fleet.task_queue
        )
        async with cluster.create_worker(other_fleet):
            with pytest.raises(FleetError, match="same Postgres database"):
                await fleet.run("Go")
        other_fleet.agent.store.close()


async def test_messages_keep_their_order_around_a_queued_prompt(cluster):
    fleet = cluster.create_fleet(lambda request: "Ok.")
    await fleet.agent.run("First.", session="s")
    await cluster.store.send("s", "Before.")
    await fleet.submit("Second.", session="s")
    await cluster.store.send("s", "After.")
    async with cluster.create_worker(fleet):
        result = await fleet.result("s")
    prompts = [message.text for message in result.messages if isinstance(message, lw.Prompt)]
    assert prompts == ["First.", "Before.", "Second.", "After."]


async def test_a_worker_remembers_an_approval(cluster, refund, refunds):
    script = call("refund", usd=1), call("refund", usd=2), "done"
    async with cluster.start_fleet(*script, tools=[refund]) as fleet:
        [pending] = (await fleet.run("Go", session="s")).pending
        await fleet.resume("s", approve=[pending], remember=True)
        assert (await fleet.result("s")).output == "done"
    assert refunds == [1, 2]
