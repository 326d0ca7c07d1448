"""A worker whose event loop is blocked, with Temporal's timeouts scaled down."""

import asyncio
import os
import threading
from datetime import timedelta

import pytest
from temporalio import activity
from temporalio.worker import Worker

import loopwright as lw
from loopwright.background import block_on
from loopwright.temporal import AgentPlugin, connect
from loopwright.testing import call
from tests.support.processes import wait_until
from tests.support.scripts import build_call_script

pytestmark = [pytest.mark.temporal, pytest.mark.postgres]

HEARTBEAT_TIMEOUT = timedelta(seconds=2)


@pytest.fixture(autouse=True)
def shorten_heartbeats(monkeypatch):
    monkeypatch.setattr("loopwright.temporal.workflow._HEARTBEAT_TIMEOUT", HEARTBEAT_TIMEOUT)
    monkeypatch.setattr("loopwright.temporal.heartbeat.INTERVAL_SECONDS", 0.1)


async def create_worker(cluster, agent, **settings):
    return Worker(  # One client cannot have two workers on a task queue.
        await connect(target_host=os.environ["LOOPWRIGHT_TEST_TEMPORAL"]),
        task_queue=cluster.task_queue,
        plugins=[AgentPlugin(agent, **settings)],
        max_cached_workflows=0,
        max_heartbeat_throttle_interval=timedelta(seconds=0.2),
    )


async def test_run_stays_on_a_worker_whose_loop_is_blocked_past_the_heartbeat_timeout(cluster):
    async def has_outlasted_timeout(info):
        description = await cluster.get_workflow(fleet, "s").describe()
        (state,) = description.raw_description.pending_activities
        assert state.attempt == 1
        heartbeat_time = state.last_heartbeat_time.ToSeconds()
        return heartbeat_time > (info.started_time + HEARTBEAT_TIMEOUT).timestamp()

    async def pay_order() -> str:
        info = activity.info()
        block_on(wait_until(lambda: has_outlasted_timeout(info)))
        return "paid"

    def get_last_text(request):
        return request.messages[-1].text

    fleet = cluster.create_fleet(call("pay_order"), get_last_text, tools=[pay_order])
    async with await create_worker(cluster, fleet.agent):
        assert (await fleet.run("Go", session="s")).output == "paid"


async def test_run_is_taken_over_after_the_blocked_loop_timeout(cluster, caplog):
    started_event, release_event, payments = threading.Event(), threading.Event(), []

    async def pay_order() -> str:
        payments.append(1)
        started_event.set()
        release_event.wait()
        return "paid"

    fleet = cluster.create_fleet(build_call_script(call("pay_order")), tools=[pay_order])

    async def run_blocked_worker():
        async with await create_worker(
            cluster, fleet.agent, blocked_loop_timeout=timedelta(seconds=0.3)
        ):
            await asyncio.to_thread(release_event.wait)

    # Another spelling of the URL opens a separate store, as another process would.
    other_store = lw.open_store(cluster.url.replace("postgresql:", "postgres:"))
    await fleet.submit("Go", session="s")
    blocked_worker = asyncio.create_task(asyncio.to_thread(asyncio.run, run_blocked_worker()))
    try:
        await wait_until(started_event.is_set)
        async with await create_worker(cluster, fleet.agent.replace(store=other_store)):
            (pending,) = (await fleet.result("s")).pending
    finally:
        release_event.set()
        await blocked_worker
        other_store.close()
    assert (pending.reason, payments) == ("interrupted", [1])
    assert "blocked for over 0.3 s" in caplog.text
