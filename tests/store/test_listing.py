"""Listing, filtering and pagination of sessions and spend, on every backend."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

import loopwright as lw
from loopwright.journal import entries
from tests.store.shop import Shop, list_session_ids


async def test_session_info_summarizes_the_journal(store, shop):
    first_result = await shop.run("  Where is\nmy order? ", session="s", user="ua")
    second_result = await shop.run("helper", session="s")

    (info,) = await store.sessions()
    assert (info.id, info.user, info.agent, info.status) == ("s", "ua", "shop", "done")
    assert (info.title, info.steps) == ("Where is my order?", 3)
    assert info.tokens == (first_result.usage + second_result.usage).total_tokens
    assert info.cost == pytest.approx(first_result.cost + second_result.cost)
    assert info.length == len(await store.entries("s"))
    assert info.created <= info.updated
    assert info == await store.info("s")
    assert (await store.state("s")).messages == second_result.messages
    assert await store.entries("s", 3) == (await store.entries("s"))[3:]
    assert await store.entries("s", 10**30) == []


async def test_sessions_are_filtered(store, shop):
    await shop.run("hello", session="a", user="ua")
    await shop.run("refund", session="b", user="ub")
    await Shop(store, name="other").run("helper", session="c", user="ua")
    with pytest.raises(lw.ModelError):
        await shop.run("fail", session="d")
    with pytest.raises(lw.Halted):
        await shop.run("helper", session="e", budget=lw.Budget(steps=1))
    run_task = await shop.start_blocked_run("f")

    assert await list_session_ids(store) == list("fedcba")
    assert await list_session_ids(store, user="ua") == ["c", "a"]
    assert await list_session_ids(store, user="") == []
    assert await list_session_ids(store, agent="other") == ["c"]
    assert await list_session_ids(store, user="ua", agent="shop") == ["a"]
    for status, session in {"paused": "b", "failed": "d", "halted": "e", "running": "f"}.items():
        assert await list_session_ids(store, status=status) == [session]
    (child,) = await store.sessions(parent="c")
    assert (child.agent, child.parent, child.user) == ("helper", "c", "ua")
    run_task.cancel()
    await asyncio.wait([run_task])


async def test_substring_search_is_literal_and_case_insensitive_in_any_script(store, shop):
    titles = ["100% sure!", "100 x sure", "a_b", "Привет, [мир]?*", "Приветы", "é\\d'."]
    for number, title in enumerate(titles):
        await shop.run(title, session=f"s{number}", user=f"User-{number}")

    expected_matches = {
        "0% SURE!": [0],
        "_": [2],
        "ПРИВЕТ": [4, 3],
        "привет, [МИР]?*": [3],
        "риве?": [],
        "риве.": [],
        "É\\d'": [5],
        "user-1": [1],
        "S2": [2],
        "\0\ud800": [],
    }
    for text, numbers in expected_matches.items():
        assert await list_session_ids(store, search=text) == [
            f"s{session_number}" for session_number in numbers
        ], text


async def test_pagination_skips_no_session_with_an_equal_timestamp(store):
    journal = [entries.Started("shop", at=1.7e9), lw.Prompt("Hi"), entries.Ended("done", at=1.7e9)]
    for number in range(25):
        await store.create(f"s{number}", journal, user=None)

    listed_ids, cursor = [], None
    while page := await store.sessions(limit=4, before=cursor):
        listed_ids += [info.id for info in page]
        cursor = page[-1].updated
    assert sorted(listed_ids) == sorted(f"s{number}" for number in range(25))


async def test_usage_is_grouped_by_user_day_and_model(store, shop):
    first_results = [await shop.run("helper", user="ua") for _ in range(3)]
    second_result = await shop.run("hello", user="Ub", budget=lw.Budget(usd=1))
    await Shop(store, price=None).run("hello", user="uc", session="unpriced")

    rows = await store.usage()
    today = datetime.now(UTC).date()
    assert [(row.user, row.model) for row in rows] == [
        (user, "scripted") for user in ("Ub", "ua", "uc")
    ]
    assert [(row.requests, row.unpriced) for row in rows] == [(1, 0), (9, 0), (1, 1)]
    assert [row.usd for row in rows] == pytest.approx(
        [second_result.cost, sum(run_result.cost for run_result in first_results), 0]
    )
    assert rows[1].usage == sum((result.usage for result in first_results), lw.Usage())
    assert rows[1].estimated == 0
    assert (await store.info("unpriced")).cost is None
    (total,) = await store.usage(by=["model"], since=today - timedelta(1))
    assert (total.user, total.requests) == ("", 11)
    assert await store.usage(user="Ub") == rows[:1]
    assert await store.usage(since=today + timedelta(1)) == []


async def test_invalid_arguments_are_named_in_the_error(store):
    calls = {
        "status must be": lambda: store.sessions(status="finished"),
        "limit must be": lambda: store.sessions(limit=-1),
        "user must be": lambda: store.sessions(user=42),
        "session must be": lambda: store.info(None),
        "Group usage by": lambda: store.usage(by=["usd; DROP TABLE lw_spend"]),
        "timedelta": lambda: store.prune(timedelta(days=-30)),
        "user must be a string of 1": lambda: store.delete_user(None),
        "message is empty": lambda: store.send("s", " "),
    }
    for message, call_method in calls.items():
        with pytest.raises(lw.ConfigError, match=message):
            await call_method()


async def test_unknown_session_is_rejected_by_every_method(store, shop):
    with pytest.raises(lw.ConfigError):  # The run acquires a lease, but stores no entry.
        await shop.run("hello", session="empty", budget=lw.Budget(user_usd_per_day=1))

    for session in ("missing", "empty"):
        read_methods = store.info, store.entries, store.state, store.export
        for method in (*read_methods, store.decide, store.cancel, store.delete, shop.resume):
            with pytest.raises(lw.UnknownSession, match=session):
                await method(session)
        with pytest.raises(lw.UnknownSession):
            await store.send(session, "Hello?")
    assert await store.sessions() == []


@pytest.mark.parametrize("url", ["", "runs", "sqlite://runs.db", "mysql://u:hunter2@h/d"])
def test_unsupported_store_url_is_rejected(url):
    with pytest.raises(lw.ConfigError, match="sqlite:///relative") as error_info:
        lw.open_store(url)
    assert "hunter2" not in str(error_info.value)


async def test_user_none_selects_only_unowned_data(store, shop):
    anonymous_result = await shop.run("refund", session="unowned")
    owned_result = await shop.run("refund", session="owned", user="ua")

    assert await list_session_ids(store) == ["owned", "unowned"]
    assert await list_session_ids(store, user=None) == ["unowned"]
    assert await store.pending() == owned_result.pending + anonymous_result.pending
    assert await store.pending(user=None) == anonymous_result.pending
    assert await store.pending("owned", user=None) == []
    assert [row.user for row in await store.usage()] == ["", "ua"]
    assert [row.user for row in await store.usage(user=None)] == [""]
