"""Full-text search of sessions, on every backend."""

import asyncio
import contextlib
import itertools
import random
import sqlite3
from datetime import timedelta

import pytest

import loopwright as lw
from loopwright.history.fork import fork
from loopwright.journal import entries
from loopwright.messages import Call, Reply, Text, Thinking, ToolResult
from loopwright.store import qualify_name, search_index
from loopwright.store.search_terms import extract_query_terms
from loopwright.store.sessions import MAX_UNNAMED_SESSIONS
from loopwright.testing import ScriptedModel, call
from tests.store.shop import Shop, list_session_ids, run_until_cancelled
from tests.support.processes import Worker, wait_until
from tests.support.stores import create_store, lock_database


async def search_ids(store, query, **filters):
    return await list_session_ids(store, search=query, **filters)


async def count_documents(store):
    sql = "SELECT count(*) FROM lw_search_terms"
    return await store.database.read(lambda tx: tx.execute(sql).fetchone()[0])


async def append_entries(store, session, *journal):
    async with store.edit(session) as writer:
        writer.extend(journal)


async def test_words_match_across_prompts_answers_and_tool_arguments(store):
    @lw.tool(read_only=True)
    def find_order(query: dict) -> str:
        return "resultword"

    arguments = {"keyword": [{"id": 48213, "note": "first\nfragile"}]}
    model = ScriptedModel("Hello.", call("find_order", query=arguments), "It left Lisbon.")
    agent = lw.Agent(model, tools=[find_order], instructions="instructionword", store=store)
    await agent.run("filler " * 100 + "umbrella", session="s")
    await agent.run("Where is my kettle?", session="s")

    for query in "umbrella", "KETTLE", "48213", "fragile", "lisbon  48213, umbrella hello":
        assert await search_ids(store, query) == ["s"], query
    for query in "kettle teapot", "kett", "resultword", "instructionword", "keyword":
        assert await search_ids(store, query) == [], query


async def test_identifiers_and_scripts_match_and_no_query_is_syntax(store, shop):
    texts = [
        "Order #ORD-2026-0017 and INV99812, snake_case",
        "Mail Ann.Lee+shop@Example.com.",
        "Mail ann.lee+shop@other.com or bob@example.com",
        "Zoë paid at the Straße café in Łódź, ΟΔΟΣ",
        "我想退款订单77341，東京タワーで。주문을 취소 किताब",
    ]
    for number, text in enumerate(texts):
        await shop.run("Hi", session=f"s{number}")
        await shop.run(text, session=f"s{number}")

    expected_matches = {
        (0,): ["ord-2026-0017", "0017", "inv99812", "99812", "ＩＮＶ99812", "snake", '"order*'],
        (1,): ["ann.lee+shop@example.com", "<ANN.LEE+SHOP@EXAMPLE.COM>"],
        (2,): ["bob@example.com", "mail OR bob", "!bob:*", "-bob", "^bob & (mail"],
        (2, 1): ["example.com", "ann lee"],
        (3,): ["zoe", "ZOË", "cafe\u0301", "STRASSE", "lodz", "οδος"],
        (4,): ["退款", "款", "订单77341", "77341", "タワー 東京", "주문", "किताब"],
        (): ["京東", "कि", "bob OR zoe", "bob | zoe", "NEAR(bob mail)", "terms:bob", "'", "ord00*"],
    }
    for numbers, queries in expected_matches.items():
        for query in queries:
            assert await search_ids(store, query) == [f"s{number}" for number in numbers], query
    assert await search_ids(store, " ".join(map(str, range(3000)))) == []


async def test_json_answer_and_edited_arguments_are_searched(store, shop):
    (pending,) = (await shop.run("refund", session="s")).pending
    await store.decide("s", approve={pending.id: {"usd": 731}})
    await shop.resume("s")
    await append_entries(store, "s", Reply((Text(r'{"city": "in\nZ\u00fcrich"}'),)))

    assert await search_ids(store, "731 zurich") == ["s"]


async def test_search_is_limited_to_the_user_and_the_tenant(store, shop):
    for session, user in {"a": "u1", "b": None, "c": qualify_name("acme", "u1")}.items():
        await shop.run("red kettle", session=session, user=user)

    assert await search_ids(store, "kettle red") == ["c", "b", "a"]
    assert await search_ids(store, "kettle red", user="u1") == ["a"]
    assert await search_ids(store, "kettle red", user=None) == ["b"]
    assert await search_ids(store, "kettle red", tenant="acme") == ["c"]
    assert await search_ids(store, "kettle red", tenant="other") == []


async def test_text_that_the_api_hides_is_not_searched(store, shop):
    history = [lw.Prompt("systemword", source="system"), lw.Prompt("Hi"), Reply((Text("Ahoy"),))]
    await shop.run("helper", session="s", history=history)
    await append_entries(store, "s", lw.Prompt("exceptionword", source="output"))

    assert await search_ids(store, "ahoy") == ["s"]
    for query in "systemword", "exceptionword", "helped":
        assert await search_ids(store, query) == [], query
    assert len(await search_ids(store, "helped", parent="s")) == 1
    assert await search_ids(store, "helped") == []


async def test_running_session_is_found_and_indexed_again_later(store, shop):
    await shop.run("Hi", session="s")
    run_task = await shop.start_blocked_run("s")
    assert await search_ids(store, "wait") == ["s"]

    await store.send("s", "kettle")
    shop.release_tool.set()
    await run_task
    assert await search_ids(store, "kettle wait") == ["s"]


async def test_session_of_a_killed_process_is_found(durable_url):
    store = lw.open_store(durable_url)
    await Shop(store).run("Hi", session="s")
    with Worker(run_until_cancelled, durable_url, "s"):
        await wait_until(lambda: search_ids(store, "", status="running"))

    assert await search_ids(store, "wait") == ["s"]


async def test_imports_forks_and_rewound_turns_are_found(store, shop):
    await shop.run("Hi", session="s")
    await shop.run("kettle", session="s")
    await fork(store, "s", into="early", step=1)
    await fork(store, "s", into="late")
    await store.rewind("s")
    backup = await store.export("s")
    await store.delete("s")
    await store.import_(backup)

    assert sorted(await search_ids(store, "kettle")) == ["late", "s"]


async def test_huge_prompts_neither_fail_a_run_nor_hide_the_next_prompt(store):
    model = ScriptedModel(lambda _: "Done.", context_window=10**9)
    agent = lw.Agent(model, store=store)
    await agent.run("x" * 5000 + " ".join(f"a{index}" for index in range(200_000)), session="s")
    await agent.run("kettle", session="s")
    assert await search_ids(store, "a9000 kettle") == ["s"]

    prompts = [lw.Prompt(" ".join(f"{x}{index}" for index in range(20_000))) for x in "bcdefghi"]
    await append_entries(store, "s", *prompts)
    assert await search_ids(store, "kettle") == ["s"]


async def test_corrupt_journal_does_not_fail_a_search(store, shop):
    await shop.run("Hi", session="corrupt")
    await store.database.write(lambda tx: tx.execute("UPDATE lw_entries SET data = ?", (b"{",)))
    sql = "UPDATE lw_sessions SET indexed_length = 0, needs_indexing = 1"
    await store.database.write(lambda tx: tx.execute(sql))
    await shop.run("Hi", session="s")

    assert "s" in await search_ids(store, "done")


async def test_search_uses_the_existing_index_if_it_cannot_write(tmp_path, caplog):
    url = f"sqlite:///{tmp_path}/runs.db"
    with contextlib.closing(create_store(url, timeout=0.05)) as store:
        shop = Shop(store)
        await shop.run("Hi", session="finished")
        run_task = await shop.start_blocked_run("running")
        await asyncio.sleep(0.05)
        with lock_database(url):
            assert await search_ids(store, "done") == ["finished"]
        shop.release_tool.set()
        await run_task
    assert "Search may miss recent text" in caplog.text


@pytest.mark.parametrize("method", ["delete", "delete_user", "prune"])
async def test_deletion_removes_a_session_from_the_index(store, shop, method):
    await shop.run("helper", session="s", user="ua")
    await shop.run("kettle", session="s")
    assert await search_ids(store, "kettle") == ["s"]
    assert await search_ids(store, "helped", parent="s")

    argument = {"delete": "s", "delete_user": "ua", "prune": timedelta(0)}[method]
    await getattr(store, method)(argument)
    assert await count_documents(store) == 0
    await shop.run("Hi", session="s")  # SQLite reuses the deleted session's number.
    assert await search_ids(store, "kettle") == []


@pytest.mark.parametrize("max_in_place", [1000, 0])
async def test_deleted_terms_are_erased_from_sqlite_files(tmp_path, monkeypatch, max_in_place):
    monkeypatch.setattr(search_index, "_MAX_IN_PLACE_TERMS", max_in_place)
    with contextlib.closing(lw.open_store(tmp_path / "runs.db")) as store:
        for session, index in itertools.product(("kept", "secret"), range(20)):
            await Shop(store).run(f"{session}word {session}{index}", session=session)
        terms = extract_query_terms(" ".join(f"secret{end}" for end in ["word", *range(20)]))
        # FTS5 omits the prefix that a term shares with the previous one.
        traces = [b"secret", *terms, *(term.hex()[3:].encode() for term in terms)]

        def list_traces_on_disk():
            data = b"".join((tmp_path / name).read_bytes() for name in ("runs.db", "runs.db-wal"))
            return [trace for trace in traces if trace in data]

        assert len(list_traces_on_disk()) > len(terms) + 1
        await store.delete("secret")
        assert list_traces_on_disk() == []
        assert await search_ids(store, "kept0 kept19") == ["kept"]
    with contextlib.closing(sqlite3.connect(tmp_path / "runs.db")) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


async def test_memory_store_indexes_only_for_a_search_and_forgets_evicted_sessions():
    agent = lw.Agent(ScriptedModel(lambda _: "Done."))
    await agent.run("red kettle")
    assert await count_documents(agent.store) == 0
    assert await search_ids(agent.store, "kettle red")

    for _ in range(2 * MAX_UNNAMED_SESSIONS):
        await agent.run("Hi")
    assert await count_documents(agent.store) == 0
    assert await search_ids(agent.store, "kettle red") == []


async def test_durable_store_indexes_without_a_search(durable_url):
    store = lw.open_store(durable_url)
    await Shop(store).run("Hi", session="s")
    await fork(store, "s")
    assert await count_documents(store) == 2


@pytest.mark.parametrize("seed", range(2))
async def test_search_agrees_with_a_naive_search(store, seed):
    generator = random.Random(seed)
    vocabulary = [f"{stem}{number}" for stem in ("ab", "é", "ж") for number in range(12)]
    words_by_session = {}

    def draw_text(max_count):
        return " ".join(generator.sample(vocabulary, generator.randint(1, max_count)))

    for step in range(120):
        session = f"s{generator.randrange(10)}"
        if session in words_by_session and generator.random() < 0.2:
            await store.delete(session)
            del words_by_session[session]
            continue
        prompt, answer, argument, hidden = (draw_text(3) for _ in range(4))
        journal = [
            entries.Started("shop", at=1.7e9 + step),
            lw.Prompt(prompt),
            Reply((Thinking(hidden), Text(answer), Call(f"c{step}", "f", {"a": [argument]}))),
            ToolResult(f"c{step}", "f", hidden),
            entries.Ended("done", at=1.7e9 + step),
        ]
        if session in words_by_session:
            await append_entries(store, session, *journal)
        else:
            await store.create(session, journal, user=generator.choice(["u1", "u2"]))
        words_by_session.setdefault(session, set()).update(f"{prompt} {answer} {argument}".split())
        if generator.random() < 0.3:
            continue
        query, limit = draw_text(2), generator.choice([1, 2, 50])
        filters = generator.choice([{}, {"user": "u1"}, {"before": 1.7e9 + step - 5}])
        expected = [
            info.id
            for info in await store.sessions(**filters)
            if query in info.title or words_by_session[info.id] >= set(query.split())
        ]
        assert await search_ids(store, query.upper(), limit=limit, **filters) == expected[:limit]
