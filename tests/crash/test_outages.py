"""Full disks, locked or restarting databases, and suspended lease owners."""

import asyncio
import contextlib
import os
import signal
import time

import pytest

import loopwright as lw
from loopwright.store import spend
from loopwright.store.leases import verify_lease
from tests.crash.scenario import ANSWER, Scenario
from tests.support.postgres import execute_sql, start_pgbouncer, start_private_server
from tests.support.processes import Worker, wait_until
from tests.support.stores import create_store, lock_database


async def run_with_file_size_limit(scenario, size):
    import resource

    await scenario.store.sessions()
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    return await scenario.run_to_completion()


async def test_full_disk_at_any_point_stops_the_run_without_data_loss(provider, tmp_path):
    failure_count = 0
    for kilobytes in range(36, 1000, 6):
        scenario = Scenario(
            f"sqlite:///{tmp_path}/{kilobytes}.db", provider, tmp_path, f"e{kilobytes}"
        )
        with Worker(run_with_file_size_limit, scenario, kilobytes * 1024) as worker:
            result = worker.wait_for_result()
        with contextlib.closing(scenario.store):
            await scenario.recover_and_verify(provider)
        if result == ANSWER:
            break
        assert isinstance(result, lw.StoreError)
        assert f"{kilobytes}.db failed" in str(result)
        failure_count += 1
    assert result == ANSWER
    assert failure_count > 5


class BeforeIntent(lw.Extension):
    """Awaits `action()` once, before the intent of a call to `tool` is stored."""

    def __init__(self, tool, action):
        self.tool, self.action = tool, action

    async def wrap_tool(self, ctx, call, proceed):
        if call.name == self.tool and self.action:
            action, self.action = self.action, None
            await action()
        return await proceed(call)


async def test_full_database_prevents_the_write_and_the_process_recovers(
    durable_url, provider, tmp_path
):
    scenario = Scenario(durable_url, provider, tmp_path)
    store = scenario.store
    if durable_url.startswith("sqlite"):
        fill_statements = ["PRAGMA max_page_count = 1"]
        restore_statements = ["PRAGMA max_page_count = 1000000"]
    else:
        fill_statements = [
            "CREATE FUNCTION is_full() RETURNS trigger LANGUAGE plpgsql"
            " AS $$ BEGIN RAISE disk_full; END $$",
            "CREATE TRIGGER is_full BEFORE INSERT ON lw_entries EXECUTE FUNCTION is_full()",
        ]
        restore_statements = ["DROP TRIGGER is_full ON lw_entries"]

    def execute_statements(statements):
        return store.database.write(lambda tx: [tx.execute(sql).rowcount for sql in statements])

    with pytest.raises(lw.StoreError, match="full"):
        await scenario.run_to_completion(
            scenario.build_agent(
                extensions=[BeforeIntent("charge", lambda: execute_statements(fill_statements))]
            )
        )

    await execute_statements(restore_statements)
    await scenario.recover_and_verify(provider)


async def test_locked_database_delays_the_write_without_blocking_the_event_loop(
    durable_url, provider, tmp_path
):
    scenario = Scenario(durable_url, provider, tmp_path)
    stack, acquired_locks = contextlib.ExitStack(), []

    async def acquire_lock():
        acquired_locks.append(
            await asyncio.to_thread(stack.enter_context, lock_database(durable_url))
        )

    with stack:
        run = asyncio.create_task(
            scenario.run_to_completion(
                scenario.build_agent(extensions=[BeforeIntent("charge", acquire_lock)])
            )
        )
        await wait_until(lambda: acquired_locks)
        for _ in range(250):  # Longer than one wait for a lock in Postgres.
            await asyncio.sleep(0.01)
        assert (run.done(), scenario.start_counts["charge"]) == (False, 0)

    assert await run == ANSWER
    await scenario.assert_invariants(provider)


async def test_lock_timeout_raises_store_error(durable_url, provider, tmp_path):
    scenario = Scenario(durable_url, provider, tmp_path)
    # Longer than Postgres's lock_timeout, so that the server reports the cause.
    store = scenario.store = create_store(durable_url, timeout=3)
    await store.sessions()

    with lock_database(durable_url), pytest.raises(lw.StoreError, match="lock"):
        await scenario.run_to_completion()

    assert provider.requests == []
    await scenario.recover_and_verify(provider)


@pytest.mark.postgres
@pytest.mark.parametrize("is_pooled", [False, True], ids=["direct", "pgbouncer"])
async def test_runs_survive_postgres_crashes(provider, tmp_path, is_pooled):
    # With these settings, a crash would lose the last ten seconds of commits.
    with (
        start_private_server("synchronous_commit=off", "wal_writer_delay=10000") as server,
        start_pgbouncer(server.url, 4) if is_pooled else contextlib.nullcontext(server) as endpoint,
        contextlib.closing(lw.open_store(endpoint.url)),
    ):
        scenarios = [Scenario(endpoint.url, provider, tmp_path, f"e{index}") for index in range(12)]
        runs = asyncio.gather(*(scenario.run_to_completion() for scenario in scenarios))
        for call_name in ("read_shelf1", "charge", "ship1"):
            await wait_until(
                lambda call_name=call_name: any(
                    scenario.start_counts[call_name] for scenario in scenarios
                )
            )
            server.crash()
            await asyncio.to_thread(server.start)

        assert await runs == [ANSWER] * 12
        for scenario in scenarios:
            await scenario.assert_invariants(provider)
            assert set(scenario.start_counts.values()) == {1}
            assert len(scenario.list_requests(provider)) == 4


async def is_available(store):
    with contextlib.suppress(lw.StoreError):
        return await store.database.write(lambda tx: True)


@pytest.mark.postgres
async def test_unavailable_server_prevents_the_write(provider, tmp_path):
    with (
        start_private_server() as server,
        contextlib.closing(create_store(server.url, timeout=1)) as store,
    ):
        scenario = Scenario(server.url, provider, tmp_path)
        scenario.store = store
        with pytest.raises(lw.StoreError, match=r"127\.0\.0\.1/postgres failed"):
            await scenario.run_to_completion(
                scenario.build_agent(
                    extensions=[BeforeIntent("charge", lambda: asyncio.to_thread(server.crash))]
                )
            )
        assert scenario.start_counts["charge"] == 0
        server.start()
        await wait_until(lambda: is_available(store))
        await scenario.recover_and_verify(provider)


async def suspend_near_intent(scenario, phase):
    """Suspend this process before or after the first write's intent, until SIGCONT."""
    scenario.store = create_store(scenario.url, lease_seconds=1)
    pending_suspensions, database = [], scenario.store.database
    write, is_sqlite = database.write, scenario.url.startswith("sqlite")

    async def write_then_suspend(work, *, sync=False):
        value = await write(work, sync=sync)
        if sync and pending_suspensions and pending_suspensions.pop():
            await suspend_process()
        return value

    async def suspend_process():
        # On SQLite, a process suspended in a transaction would block every other writer.
        with database._writer.lock if is_sqlite else contextlib.nullcontext():
            scenario.suspend_process()

    async def arm_suspension():
        pending_suspensions.append(True)

    database.write = write_then_suspend
    action = suspend_process if phase == "before its intent" else arm_suspension
    return await scenario.run_to_completion(
        scenario.build_agent(extensions=[BeforeIntent("charge", action)])
    )


@pytest.mark.parametrize("phase", ["before its intent", "after its intent"])
async def test_process_resumed_after_a_takeover_is_fenced(durable_url, provider, tmp_path, phase):
    scenario = Scenario(durable_url, provider, tmp_path)
    with Worker(suspend_near_intent, scenario, phase) as worker:
        await wait_until(lambda: scenario.list_events("suspended"))
        assert await scenario.retry_to_completion() == ANSWER
        journal = await scenario.read_journal()
        start_counts, request_count = scenario.start_counts, len(provider.requests)

        os.kill(worker.process.pid, signal.SIGCONT)
        result = worker.wait_for_result()

    assert isinstance(result, lw.SessionBusy)
    assert "taken over" in str(result)
    assert await scenario.read_journal() == journal
    assert set(scenario.start_counts - start_counts) <= {"read_shelf4"}  # A read may run twice.
    assert (start_counts["charge"], len(provider.requests)) == (1, request_count)
    await scenario.assert_invariants(provider)


async def suspend_with_locks(scenario):
    """Suspend while one transaction locks the session and the user's spend, and six more wait."""
    scenario.store = create_store(scenario.url, lease_seconds=15)
    writer = await scenario.store.open_writer(scenario.name, user=scenario.name)
    database = writer.database

    def lock_user_spend(tx):
        return spend.lock_remaining_budget(tx, scenario.name, time.time(), 1, {})

    await asyncio.gather(*(database.read(lambda tx: time.sleep(0.5)) for _ in range(8)))
    entered_transactions = []

    def suspend_in_transaction(tx):
        lock_user_spend(tx)
        verify_lease(tx, writer.lease)
        if not entered_transactions:
            entered_transactions.append(True)
            time.sleep(0.5)
            scenario.suspend_process()

    suspended_write = asyncio.create_task(database.write(suspend_in_transaction))
    await wait_until(lambda: entered_transactions)
    queued_writes = [database.write(lock_user_spend) for _ in range(6)]
    results = await asyncio.gather(suspended_write, *queued_writes, return_exceptions=True)
    return results[0]


async def test_process_suspended_in_a_transaction_loses_its_locks(postgres_url, provider, tmp_path):
    scenario = Scenario(postgres_url, provider, tmp_path)
    select_locks = (
        "SELECT granted FROM pg_locks WHERE locktype = 'advisory'"
        " AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
    )
    with Worker(suspend_with_locks, scenario) as worker:
        await wait_until(lambda: scenario.list_events("suspended"))
        assert (True,) in execute_sql(postgres_url, select_locks)

        await wait_until(lambda: not execute_sql(postgres_url, select_locks))
        with pytest.raises(lw.SessionBusy):  # The lease has not expired yet.
            await scenario.run_to_completion()
        execute_sql(postgres_url, "UPDATE lw_sessions SET lease = 0")
        assert await scenario.run_to_completion() == ANSWER

        os.kill(worker.process.pid, signal.SIGCONT)
        assert isinstance(worker.wait_for_result(), lw.SessionBusy)
    await scenario.assert_invariants(provider)
