"""Behaviour specific to the Postgres backend."""

import asyncio
import contextlib
import traceback
from urllib.parse import urlsplit

import pytest

import loopwright as lw
from loopwright.journal.entries import FORMAT
from tests.store.shop import Shop, list_session_ids
from tests.support.postgres import (
    add_url_options,
    create_database,
    execute_sql,
    find_free_port,
    replace_port,
    start_pgbouncer,
)
from tests.support.processes import wait_until

pytest.importorskip("psycopg")


class FaultProxy:
    """A TCP proxy that drops every second write's "commit" or "reply", as `drop` selects."""

    def __init__(self, url, *, drop=None):
        self.target, self.drop, self._configured_drop = urlsplit(url), None, drop
        self.query_count = self.commit_count = 0
        self._tasks = set()

    async def __aenter__(self):
        self.server = await asyncio.start_server(self._handle_client, "127.0.0.1", 0)
        url = replace_port(self.target.geturl(), self.server.sockets[0].getsockname()[1])
        self.store = lw.open_store(add_url_options(url, "sslmode=disable"))
        await self.store.sessions()
        self.drop, self.query_count, self.commit_count = self._configured_drop, 0, 0
        return self

    async def __aexit__(self, *_):
        await asyncio.to_thread(self.store.close)
        self.server.close()
        await asyncio.gather(*self._tasks)

    async def _handle_client(self, client, to_client):
        self._tasks.add(asyncio.current_task())
        server, to_server = await asyncio.open_connection(self.target.hostname, self.target.port)
        response_task, is_write = asyncio.create_task(self._forward_bytes(server, to_client)), False
        with contextlib.suppress(ConnectionError):
            while data := await client.read(1 << 20):
                is_write = b"READ COMMITTED" in data or (is_write and b"BEGIN" not in data)
                self.query_count += is_write and data.startswith(b"Q")
                if is_write and data.endswith(b"COMMIT\0"):
                    self.commit_count += 1
                    if self.drop and self.commit_count % 2:
                        response_task.cancel()
                        await asyncio.wait([response_task])
                        if self.drop == "reply":
                            to_server.write(data)
                            await server.read(1)
                        break
                to_server.write(data)
        response_task.cancel()
        to_server.close()
        to_client.close()

    async def _forward_bytes(self, reader, writer):
        with contextlib.suppress(ConnectionError):
            while data := await reader.read(1 << 20):
                writer.write(data)


async def exercise_store(store):
    shop = Shop(store, budget=lw.Budget(user_usd_per_day=1))
    paused_result = await shop.run("refund", session="s", user="ua")
    await store.send("s", "Quickly")
    result = await shop.resume("s", approve=[paused_result.pending[0].id])

    assert shop.refunds == [5]
    assert [message.text for message in result.messages] == [
        "refund",
        "",
        "Refunded.",
        "Quickly",
        "Done.",
    ]
    assert (await store.state("s")).messages == result.messages
    (spend,) = await store.usage()
    assert (spend.requests, spend.usd) == (2, pytest.approx(result.cost))
    text = await store.export("s")
    await store.delete("s")
    assert await store.import_(text) == ["s"]
    assert await store.delete_user("ua") == 1


@pytest.mark.parametrize("drop", ["commit", "reply"])
async def test_write_commits_once_when_its_commit_or_response_is_lost(postgres_url, drop):
    async with FaultProxy(postgres_url, drop=drop) as proxy:
        await exercise_store(proxy.store)
    assert proxy.commit_count > 10


async def test_write_takes_two_round_trips(postgres_url):
    async with FaultProxy(postgres_url) as proxy:
        await Shop(proxy.store, budget=lw.Budget(user_usd_per_day=1)).run("hello", user="ua")
    index_read_count = 2  # Once per run: the session's row, and its new entries.
    assert 0 < proxy.query_count - index_read_count <= 2 * proxy.commit_count <= 14


async def test_pgbouncer_transaction_mode_works_without_session_state(postgres_url):
    with (
        start_pgbouncer(postgres_url) as pooler,
        contextlib.closing(lw.open_store(pooler.url)) as store,
    ):
        await exercise_store(store)
        shop = Shop(store, budget=lw.Budget(user_usd_per_day=1))
        await asyncio.gather(*(shop.run("helper", user="ub") for _ in range(30)))

        assert len(await list_session_ids(store, status="done")) == 30
        select_session_state = (
            "SELECT name FROM pg_prepared_statements"
            " UNION ALL SELECT name FROM pg_settings WHERE source = 'session'"
            " AND name <> 'application_name' AND name <> 'client_encoding'"
            " UNION ALL SELECT mode FROM pg_locks WHERE pid = pg_backend_pid()"
            " AND locktype = 'advisory'"
        )
        assert [execute_sql(pooler.url, select_session_state) for _ in range(4)] == [[]] * 4


async def test_transaction_waiting_for_a_lock_blocks_no_other(postgres_url):
    import psycopg

    store = lw.open_store(postgres_url)
    await store.sessions()

    def wait_for_lock(tx):
        tx.execute("SET LOCAL lock_timeout = 0")
        return tx.execute("SELECT version FROM lw_format FOR UPDATE").fetchone()

    with psycopg.connect(postgres_url) as other_connection:
        other_connection.execute("SELECT FROM lw_format FOR UPDATE")
        blocked_write = asyncio.ensure_future(store.database.write(wait_for_lock))
        await wait_until(
            lambda: execute_sql(postgres_url, "SELECT 1 FROM pg_locks WHERE NOT granted")
        )
        await exercise_store(store)
    assert await blocked_write == (FORMAT,)


async def test_deadlock_is_retried(postgres_url):
    store = lw.open_store(postgres_url)
    await store.database.write(lambda tx: tx.execute("CREATE TABLE t (name TEXT)"))

    def lock_in_order(first_name, second_name, tx):
        tx.lock(first_name)
        tx.execute("SELECT pg_sleep(0.2)")
        tx.lock(second_name)
        tx.execute("INSERT INTO t VALUES (?)", (first_name,))

    await asyncio.gather(
        *(
            store.database.write(lambda tx, order=order: lock_in_order(*order, tx))
            for order in ("ab", "ba")
        )
    )
    assert sorted(execute_sql(postgres_url, "SELECT name FROM t")) == [("a",), ("b",)]


async def test_database_defaults_do_not_weaken_transactions(postgres_url):
    for setting in (
        "synchronous_commit = off",
        "default_transaction_isolation = 'repeatable read'",
        "standard_conforming_strings = off",
        "bytea_output = escape",
    ):
        execute_sql(postgres_url, f"ALTER DATABASE {urlsplit(postgres_url).path[1:]} SET {setting}")
    store, text = lw.open_store(postgres_url), "\\' --"
    query = (
        "SELECT current_setting('synchronous_commit'), current_setting('transaction_isolation'), ?"
    )

    row = await store.database.write(lambda tx: tx.execute(query, (text,)).fetchone())

    assert row == ("on", "read committed", text)
    await exercise_store(store)


async def test_each_schema_is_a_separate_store_with_its_own_pool_size(postgres_url):
    await Shop(postgres_url).run("hello")
    execute_sql(postgres_url, "CREATE SCHEMA b")
    url = add_url_options(postgres_url, "pool_size=2&options=-csearch_path%3Db,public")

    with contextlib.closing(lw.open_store(url)) as store:
        assert await store.sessions() == []

        def get_backend_pid(tx):
            return tx.execute("SELECT pg_backend_pid(), pg_sleep(0.01)").fetchone()

        assert (
            len(
                set(
                    await asyncio.gather(*(store.database.read(get_backend_pid) for _ in range(40)))
                )
            )
            <= 2
        )


@pytest.mark.postgres
async def test_non_utf8_database_is_rejected():
    with (
        create_database(options="ENCODING LATIN1 LOCALE 'C' TEMPLATE template0") as url,
        pytest.raises(lw.StoreError, match=r"LATIN1.*UTF8"),
    ):
        await lw.open_store(url).sessions()


async def test_error_does_not_quote_parameters(postgres_url):
    store = lw.open_store(postgres_url)
    with pytest.raises(lw.StoreError, match="missing") as error_info:
        await store.database.write(
            lambda tx: tx.execute("SELECT ? FROM missing", ("pri" + "vate",))
        )
    assert "private" not in "".join(traceback.format_exception(error_info.value))


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("app:hunter2@{}/shop", "refused"),
        ("{}/shop?password=x@hunter2", "refused"),
        ("app:hunter2@{}/shop?sslmode=maybe", "sslmode"),
        ("app:hunter2@{}/shop?colour=red", "not valid"),
        ("app:hunter2@{}/shop?pool_size=0", "not valid"),
        ("app:hunter2%zz@{}/shop", "percent-encoded"),
        ("app:x@hunter2@{}/shop", "percent-encoded"),
        ("app:hunter2/x@{}/shop", "percent-encoded"),
        ("app:hunter2/x?y@{}/shop", "percent-encoded"),
        ("{}?password=x@hunter2", "percent-encoded"),
        ("127.0.0.1:hunter2/shop", "not valid"),
    ],
)
async def test_invalid_url_is_reported_without_its_password(url, message, caplog):
    shop = Shop("postgres://" + url.format(f"127.0.0.1:{find_free_port()}"))

    with caplog.at_level("DEBUG"), pytest.raises(lw.Error, match=message) as error_info:
        await shop.run("hello")

    assert "hunter2" not in "".join(traceback.format_exception(error_info.value)) + caplog.text
    assert shop.model.requests == []
