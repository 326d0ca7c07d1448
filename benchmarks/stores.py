"""Measure the durable stores: steps, concurrent runs, reopening, listing, search and loop lag.

    python benchmarks/stores.py [--postgres URL] [--directory DIRECTORY] [--only WORKLOAD]

The model is scripted and in this process, so only the store and the loop are measured. On Postgres
it creates a temporary database on that server. CPU time is that of this process only.
"""

import argparse
import asyncio
import contextlib
import itertools
import os
import random
import sqlite3
import statistics
import sys
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import loopwright as lw
from loopwright.journal import entries
from loopwright.store.entry_rows import MAX_SESSION_ENTRIES
from loopwright.testing import ScriptedModel, call
from tests.support.postgres import create_database, execute_sql

SESSION_COUNT = 100_000


def build_agent(store, step_count, *, read_only, delay=0.0, **budget):
    """Return an agent whose runs take `step_count` steps. Each tool call returns 1 kB."""

    @lw.tool(read_only=read_only)
    async def process_item(index: int) -> str:
        return f"{index}: " + "lorem ipsum " * 85

    async def generate_reply(request):
        model.requests.clear()
        await asyncio.sleep(delay)
        step = len(request.messages) // 2 + 1
        return call("process_item", index=step) if step < step_count else "Done."

    model = ScriptedModel(generate_reply, price=lw.Price(1, 5))
    return lw.Agent(
        model, tools=[process_item], store=store, budget=lw.Budget(steps=None, **budget)
    )


async def measure_time(action, round_count=5):
    """Return the median wall time and CPU time of `action`, in milliseconds."""
    wall_times, cpu_times = [], []
    for _ in range(round_count):
        wall_start, cpu_start = time.perf_counter(), time.process_time()
        await action()
        wall_times.append(time.perf_counter() - wall_start)
        cpu_times.append(time.process_time() - cpu_start)
    return 1e3 * statistics.median(wall_times), 1e3 * statistics.median(cpu_times)


async def measure_steps(url):
    for name, read_only in ("read", True), ("synced write", False):
        agent = build_agent(url, 100, read_only=read_only)
        wall_ms, cpu_ms = await measure_time(lambda agent=agent: agent.run("Go"))
        yield f"step with a {name}, ms", wall_ms / 100
        yield f"step with a {name}, CPU ms", cpu_ms / 100


async def measure_concurrent_runs(url):
    async def run_concurrently(agent):
        results = await asyncio.gather(
            *(agent.run("Go", user=f"u{index % 50}") for index in range(500))
        )
        assert {(result.output, result.steps) for result in results} == {("Done.", 5)}

    for name, budget in ("", {}), (", per-user limits", {"user_usd_per_day": 100}):
        agent = build_agent(url, 5, read_only=False, delay=0.1, **budget)
        wall_ms, cpu_ms = await measure_time(
            lambda agent=agent: run_concurrently(agent), round_count=1
        )
        yield f"500 concurrent runs{name}, s", wall_ms / 1e3
        yield f"500 concurrent runs{name}, CPU s", cpu_ms / 1e3


async def measure_reopening(url):
    source = build_agent(None, 2000, read_only=True)
    await source.run("Go", session="long")
    agent = build_agent(url, 2000, read_only=True)
    await agent.store.import_(await source.store.export("long"))

    async def reopen_session():
        assert (await agent.resume("long")).steps == 2000

    yield "reopen 2,000 steps, ms", (await measure_time(reopen_session, round_count=9))[0]


def insert_sessions(tx, indexes, now):
    """Insert a session for each of `indexes`, with 60 words drawn from a Zipf distribution."""
    vocabulary = [f"w{rank}x" for rank in range(1, 20_001)]
    weights = list(itertools.accumulate(1 / rank for rank in range(1, 20_001)))
    generator, rows, journals = random.Random(indexes[0]), [], []
    for index in indexes:
        number, title, updated = 10**6 - index, f"Where is order {index}?", now - index
        words = " ".join(generator.choices(vocabulary, cum_weights=weights, k=60))
        age = "recent" if index < SESSION_COUNT / 2 else "old"
        text = f"The {age} parcel TRK{index:07} for Zoë: {words}"
        rows.append((number, f"run_{index:020x}", f"u{index % 1000}", title, updated, updated))
        journals.append((number * MAX_SESSION_ENTRIES, entries.encode(lw.Prompt(text))))
    tx.executemany(
        "INSERT INTO lw_sessions (num, id, owner, title, created, updated, agent, status, length)"
        " VALUES (?, ?, ?, ?, ?, ?, 'agent', 'done', 1)",
        rows,
    )
    tx.executemany("INSERT INTO lw_entries VALUES (?, ?)", journals)


async def measure_listing(url):
    store, now = lw.open_store(url), time.time()
    for indexes in itertools.batched(reversed(range(SESSION_COUNT)), 5000, strict=False):
        await store.database.write(partial(insert_sessions, indexes=indexes, now=now))
    wall_ms, _ = await measure_time(lambda: store.sessions(search="parcel"), round_count=1)
    yield f"index {SESSION_COUNT:,} sessions, as after an upgrade, s", wall_ms / 1e3
    if url.startswith("postgres"):
        execute_sql(url, "VACUUM ANALYZE")  # As autovacuum would.
    cases = {
        "first page": {},
        "last page": {"before": now - SESSION_COUNT + 60},
        "one user": {"user": "u7"},
        "a status with no matches": {"status": "failed"},
    }
    for name, filters in cases.items():
        wall_ms, _ = await measure_time(lambda filters=filters: store.sessions(**filters))
        yield f"list {SESSION_COUNT:,}: {name}, ms", wall_ms
    yield f"list {SESSION_COUNT:,}: pending calls, ms", (await measure_time(store.pending))[0]
    queries = {
        "a rare word": "trk0099007",
        "a word in 1% of sessions": "w500x",
        "a word in every session": "parcel",
        "five common words": "the parcel for w1x w2x",
        "a word in the older half": "old",
        "two common words, never together": "recent old",
        "a rare word and an accented one": "Zoë trk0099007",
        "part of an id": f"{99_007:012x}",
    }
    for (name, query), filters in itertools.product(queries.items(), ({}, {"user": "u7"})):
        wall_ms, _ = await measure_time(partial(store.sessions, search=query, **filters))
        yield f"search {SESSION_COUNT:,}: {name}{', one user' if filters else ''}, ms", wall_ms


def lock_database(url):
    if url.startswith("postgres"):
        execute_sql(url, "BEGIN; LOCK TABLE lw_entries; SELECT pg_sleep(1); COMMIT")
    else:
        with contextlib.closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection:
            connection.execute("BEGIN IMMEDIATE")
            time.sleep(1)


async def measure_event_loop_lag(url):
    """Measure the delay of a 1 ms timer while 50 runs wait for another connection's lock."""
    agent = build_agent(url, 5, read_only=False, delay=0.02)
    await agent.run("Go")
    runs = asyncio.gather(*(agent.run("Go") for _ in range(50)))
    lock_thread = threading.Thread(target=lock_database, args=(url,))
    lock_thread.start()
    max_lag = 0.0
    while not runs.done():
        start_time = time.perf_counter()
        await asyncio.sleep(0.001)
        max_lag = max(max_lag, time.perf_counter() - start_time - 0.001)
    await runs
    lock_thread.join()
    yield "maximum event loop lag while locked for 1 s, ms", max_lag * 1e3


WORKLOADS = {
    "steps": measure_steps,
    "lag": measure_event_loop_lag,
    "concurrency": measure_concurrent_runs,
    "reopening": measure_reopening,
    "listing": measure_listing,
}


async def measure_store(url, workloads):
    with contextlib.closing(lw.open_store(url)) as store:
        await store.sessions()
        return {name: value for workload in workloads async for name, value in workload(url)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--postgres", default=os.environ.get("LOOPWRIGHT_TEST_POSTGRES"))
    parser.add_argument("--directory", help="the directory for the SQLite file")
    parser.add_argument("--only", action="append", choices=WORKLOADS, help="a workload to run")
    options = parser.parse_args()
    workloads = [WORKLOADS[name] for name in options.only or WORKLOADS]
    with tempfile.TemporaryDirectory(dir=options.directory) as directory:
        columns = {
            "SQLite": asyncio.run(measure_store(f"sqlite:///{directory}/runs.db", workloads))
        }
    if options.postgres:
        with create_database(options.postgres) as url:
            columns["Postgres"] = asyncio.run(measure_store(url, workloads))
    print(f"| | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}")
    for name in columns["SQLite"]:
        print(f"| {name} | {' | '.join(f'{column[name]:.2f}' for column in columns.values())} |")


if __name__ == "__main__":
    main()
