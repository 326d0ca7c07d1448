"""SIGKILL at every commit and at random times.

LOOPWRIGHT_TEST_KILLS sets the random count. Without it, a program is killed at only some commits.
"""

import itertools
import os
import random
import signal
import time
from collections import Counter

import pytest

from tests.crash.program_scenario import ProgramScenario
from tests.crash.scenario import ANSWER, WRITE_NAMES, Scenario
from tests.support.processes import CONTEXT, Worker, wait_until
from tests.support.stores import create_store

KILL_COUNT = int(os.environ.get("LOOPWRIGHT_TEST_KILLS", "20"))
IS_EXHAUSTIVE = "LOOPWRIGHT_TEST_KILLS" in os.environ
DECISIONS = ["approve", "deny", "results"]


def shorten_lease(scenario):
    """Use a short lease on Postgres, where each recovery waits for the lease to expire."""
    if scenario.url.startswith("postgres"):
        scenario.store = create_store(scenario.url, lease_seconds=0.25)


async def kill_at_write(scenario, kill_index, phase):
    """Kill this process at the write `kill_index`: (synced writes, unsynced writes after those).

    Timing determines how many unsynced writes occur. If too few do, the next synced one is used.
    """
    shorten_lease(scenario)
    agent, synced_count, unsynced_count = scenario.build_agent(), 0, itertools.count()
    database = agent.store.database
    write = database.write

    async def write_and_kill(work, *, sync=False):
        nonlocal synced_count, unsynced_count
        is_target = (synced_count, next(unsynced_count)) == kill_index or (
            sync and synced_count == kill_index[0]
        )

        def kill_in_phase(current_phase):
            if is_target and current_phase == phase:
                scenario.log_event("died", "synced" if sync else "unsynced")
                os.kill(os.getpid(), signal.SIGKILL)

        def run_work_and_kill(tx):
            value = work(tx)
            tx.execute("SELECT 1").fetchone()  # Postgres has now executed all but the commit.
            kill_in_phase("before")
            return value

        value = await write(run_work_and_kill, sync=sync)
        kill_in_phase("after")
        if sync:
            synced_count, unsynced_count = synced_count + 1, itertools.count()
        return value

    database.write = write_and_kill
    return await scenario.run_to_completion(agent)


@pytest.mark.parametrize("phase", ["before", "after"])
async def test_invariants_hold_after_a_kill_at_each_commit(durable_url, provider, tmp_path, phase):
    kill_count, interrupted_calls = await kill_at_commits(
        Scenario, durable_url, provider, tmp_path, phase
    )
    assert kill_count > 20
    assert interrupted_calls == set(WRITE_NAMES)


@pytest.mark.timeout(1200 if IS_EXHAUSTIVE else 120)
@pytest.mark.parametrize("phase", ["before", "after"])
async def test_program_survives_a_kill_at_each_commit(durable_url, provider, tmp_path, phase):
    kill_count, interrupted_calls = await kill_at_commits(
        ProgramScenario, durable_url, provider, tmp_path, phase, stride=1 if IS_EXHAUSTIVE else 22
    )
    print(f"{kill_count} kills, which interrupted {len(interrupted_calls)} writes")
    assert len(interrupted_calls) >= (20 if IS_EXHAUSTIVE else 1)


async def kill_at_commits(scenario_class, durable_url, provider, tmp_path, phase, stride=1):
    """Kill a run at each `stride`-th synced commit, and at the unsynced commits before it.

    Return the number of kills, and the names of the calls that they interrupted.
    """
    interrupted_calls, synced_count, unsynced_count = set(), 0, 0
    for kill_count in itertools.count():
        decision_kind = DECISIONS[kill_count % 3]
        scenario = scenario_class(
            durable_url, provider, tmp_path, f"e{kill_count}", on_interrupted=decision_kind
        )
        with Worker(kill_at_write, scenario, (synced_count, unsynced_count), phase) as worker:
            result = worker.wait_for_result()
        await scenario.recover_and_verify(provider)
        if result is not None:
            break
        assert worker.process.exitcode == -signal.SIGKILL
        interrupted_calls |= {
            call_name
            for call_name, reason, _ in scenario.list_events(decision_kind)
            if reason == "interrupted"
        }
        was_synced = ("synced",) in scenario.list_events("died")
        synced_count, unsynced_count = (
            (synced_count + stride, 0) if was_synced else (synced_count, unsynced_count + 1)
        )

    assert result == ANSWER
    return kill_count, interrupted_calls


async def measure_run_seconds(scenario, warm_up_scenario, started_event):
    shorten_lease(scenario)
    await warm_up_scenario.run_to_completion()  # Otherwise most kills occur in imports.
    started_event.set()
    start_time = time.monotonic()
    await scenario.retry_to_completion()
    return time.monotonic() - start_time


@pytest.mark.timeout(120 + 4 * KILL_COUNT)
async def test_invariants_hold_after_kills_at_random_times(durable_url, provider, tmp_path):
    await kill_at_random_times(Scenario, durable_url, provider, tmp_path, KILL_COUNT)


@pytest.mark.timeout(120 + 8 * KILL_COUNT)
async def test_program_survives_kills_at_random_times(durable_url, provider, tmp_path):
    kill_count = KILL_COUNT if IS_EXHAUSTIVE else 4
    await kill_at_random_times(ProgramScenario, durable_url, provider, tmp_path, kill_count)


async def kill_at_random_times(scenario_class, durable_url, provider, tmp_path, kill_count):
    rng, scenario_numbers, kills_by_length = random.Random(4), itertools.count(), Counter()

    def create_scenario():
        name = f"e{next(scenario_numbers)}"
        return scenario_class(
            durable_url, provider, tmp_path, name, on_interrupted=rng.choice(DECISIONS)
        )

    def run_worker(scenario, seconds=None):
        with Worker(
            measure_run_seconds, scenario, create_scenario(), started_event := CONTEXT.Event()
        ) as worker:
            assert started_event.wait(60), worker.wait_for_result()
            if seconds is not None:
                time.sleep(seconds)
                worker.kill()
            return worker.wait_for_result()

    run_seconds = run_worker(create_scenario())
    while kills_by_length.total() < kill_count:
        scenario = create_scenario()
        # A second attempt kills the recovery too.
        for is_first_attempt in rng.choice([[True], [True], [True, False]]):
            result = run_worker(scenario, rng.uniform(0, run_seconds))
            if result is not None:
                assert isinstance(result, float), result
                if is_first_attempt:  # Adapt to the machine's load.
                    run_seconds = result
                break
            kills_by_length[len(await scenario.read_journal())] += 1
            run_seconds *= 1.05
        if durable_url.startswith("postgres"):  # A commit may still be in flight.
            await wait_until(lambda: is_database_idle(scenario.store))  # noqa: B023
        await scenario.recover_and_verify(provider)

    print(f"{kills_by_length.total()} kills, at {len(kills_by_length)} journal lengths")
    assert len(kills_by_length) > min(kill_count // 10, 10)


def is_database_idle(store):
    select_writers = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database()"
    select_writers += " AND backend_xid IS NOT NULL"
    return store.database.read(lambda tx: not tx.execute(select_writers).fetchall())
