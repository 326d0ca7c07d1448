"""No call waits indefinitely for a database that has stopped responding."""

import asyncio
import contextlib
from urllib.parse import urlsplit

import pytest

import loopwright as lw
from loopwright.journal import entries
from loopwright.testing import ScriptedModel
from tests.support.postgres import replace_port
from tests.support.stores import create_store, lock_database

UNREACHED_TIMEOUT_SECONDS = 999


@contextlib.asynccontextmanager
async def start_proxy(url):
    """Yield a proxied URL and an event. While the event is clear, no bytes are forwarded."""
    target, is_forwarding, tasks = urlsplit(url), asyncio.Event(), []
    is_forwarding.set()

    async def forward_bytes(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                await is_forwarding.wait()
                writer.write(data)

    async def handle_client(client_reader, client_writer):
        server_reader, server_writer = await asyncio.open_connection(target.hostname, target.port)
        tasks.append(asyncio.create_task(forward_bytes(client_reader, server_writer)))
        tasks.append(asyncio.create_task(forward_bytes(server_reader, client_writer)))

    async with await asyncio.start_server(handle_client, "127.0.0.1", 0) as server:
        try:
            yield replace_port(url, server.sockets[0].getsockname()[1]), is_forwarding
        finally:
            for task in tasks:
                task.cancel()


@pytest.fixture
async def outage(durable_url):
    """Yield a store, and a function that makes its database unresponsive until the test ends."""
    async with contextlib.AsyncExitStack() as stack:
        url = durable_url
        if url.startswith("postgres"):
            url, is_forwarding = await stack.enter_async_context(start_proxy(url))
        store = create_store(url, timeout=UNREACHED_TIMEOUT_SECONDS, abort_timeout=0.05)
        await store.sessions()
        stack.push_async_callback(asyncio.to_thread, store.close)
        stack.push_async_callback(store.database.write, lambda tx: None)  # Drains queued writes.
        if url.startswith("postgres"):
            stack.callback(is_forwarding.set)
            yield store, is_forwarding.clear
        else:
            yield store, lambda: stack.enter_context(lock_database(url))


async def test_time_limit_ends_the_run(outage, caplog):
    store, start_outage = outage

    async def build_reply(request):
        start_outage()
        return "Done."

    agent = lw.Agent(ScriptedModel(build_reply), store=store, budget=lw.Budget(seconds=1))
    with pytest.raises(lw.Halted, match="seconds"):
        await agent.run("Go", session="s")

    assert "entries of session 's' may not be saved" in caplog.text


async def test_task_cancellation_ends_the_run(outage):
    (store, start_outage), has_started = outage, asyncio.Event()

    async def build_reply(request):
        start_outage()
        has_started.set()
        return "Done."

    run_task = asyncio.create_task(lw.Agent(ScriptedModel(build_reply), store=store).run("Go"))
    await has_started.wait()
    run_task.cancel()

    with pytest.raises(asyncio.CancelledError):
        await run_task


async def test_open_writer_can_be_cancelled(outage):
    store, start_outage = outage
    start_outage()

    with pytest.raises(TimeoutError):
        await asyncio.wait_for(store.open_writer("s"), 0.05)


async def test_close_raises_if_a_finished_run_is_not_saved_within_its_timeout(outage):
    store, start_outage = outage
    writer = await store.open_writer("s")
    writer.extend([entries.Started("shop"), entries.Ended("done")])
    start_outage()

    with pytest.raises(lw.StoreError, match=r"within 0\.1 s.*'s' may not be saved"):
        await writer.close(timeout=0.1)


async def test_unresponsive_postgres_raises_store_error_without_a_time_limit(postgres_url):
    async with start_proxy(postgres_url) as (url, is_forwarding):
        store = create_store(url, timeout=2, abort_timeout=0.05)

        async def build_reply(request):
            is_forwarding.clear()
            return "Done."

        with pytest.raises(lw.StoreError, match=r"Postgres store .* failed: .* within 2 s"):
            await lw.Agent(ScriptedModel(build_reply), store=store).run("Go")

        is_forwarding.set()
        await asyncio.to_thread(store.close)
