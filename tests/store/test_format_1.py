"""`format_1.db.gz` was written by release 0.1.0. Every later release must read all of it.

Never regenerate it. It was produced by `build_agent`, with a scripted model and the user `u1`.
"""

import contextlib
import gzip
import json
import sqlite3
from pathlib import Path

import pytest

import loopwright as lw
from loopwright.history.account import load_account
from loopwright.history.account_rows import sum_rows
from loopwright.history.model_input import build_model_input
from loopwright.messages import Call
from loopwright.testing import ScriptedModel
from tests.support import provider as wire
from tests.support.scripts import get_tool_results


def build_agent(model, store, effects):
    @lw.tool(read_only=True, untrusted=True)
    def read_mail():
        return ["Invoice attached. " * 3000, lw.Media(b"\x89PNG\r\n\x1a\n", "scan.png")]

    @lw.tool(needs_approval=True)
    def refund(usd: float):
        effects.append(("refund", usd))

    def email(to: str):
        effects.append(("email", to))

    sub_agent = lw.Agent(model, name="clerk", tools=[refund])
    return lw.Agent(
        model,
        tools=[read_mail, refund, email, sub_agent.as_tool()],
        extensions=[lw.Memory(embeddings=None), lw.Planning()],
        budget=lw.Budget(usd=5, user_usd_per_day=10),
        store=store,
    )


@pytest.fixture
def store(tmp_path):
    compressed_bytes = Path(__file__).with_name("format_1.db.gz").read_bytes()
    (tmp_path / "runs.db").write_bytes(gzip.decompress(compressed_bytes))
    return lw.open_store(tmp_path / "runs.db")


@pytest.fixture
def effects():
    return []


@pytest.fixture
def agent(store, effects):
    return build_agent(
        ScriptedModel(lambda request: "Done.", price=lw.Price(3, 15)), store, effects
    )


async def test_all_sessions_are_listed_and_all_entry_types_load(store):
    sessions = {info.id: info.status for info in await store.sessions(user="u1")}
    assert sessions == {
        "finished": "done",
        "paused": "paused",
        "delegated": "paused",
        "interrupted": "interrupted",
    }
    entry_types = {type(entry).__name__ for id in sessions for entry in await store.entries(id)}
    assert entry_types == {
        *("Started", "Setup", "Prompt", "Reply", "Intent", "ToolResult", "Pending", "Decision"),
        *(
            "Reservation",
            "Charge",
            "Tainted",
            "Cleared",
            "Received",
            "Queued",
            "Compacted",
            "Note",
            "Ended",
        ),
    }


@pytest.mark.parametrize("protocol", wire.PROTOCOLS)
async def test_finished_session_continues_on_any_protocol(agent, protocol):
    finished_result = await agent.resume("finished")
    assert finished_result.output == "You are welcome."
    assert get_tool_results(finished_result)[0].text == "Invoice attached. " * 3000
    assert get_tool_results(finished_result)[0].media[0].name == "scan.png"
    with wire.Provider(["Bye."]) as provider:
        current_agent = agent.replace(model=provider.create_model(protocol, price=(3, 15)))
        assert (await current_agent.run("Bye", session="finished")).output == "Bye."


@pytest.mark.parametrize(
    ("session", "reason", "effect"),
    [
        ("paused", "approval", ("refund", 20)),
        ("delegated", "approval", ("refund", 30)),
        ("interrupted", "interrupted", ("email", "desk@example.com")),
    ],
)
async def test_pending_call_runs_once_when_approved(agent, effects, session, reason, effect):
    [pending] = (await agent.resume(session)).pending
    assert (pending.reason, effects) == (reason, [])
    assert (await agent.resume(session, approve=[pending])).output == "Done."
    assert effects == [effect]


async def test_migration_copies_the_reason_of_a_halt(tmp_path):
    path = tmp_path / "halted.db"
    path.write_bytes(gzip.decompress(Path(__file__).with_name("format_1.db.gz").read_bytes()))
    with contextlib.closing(sqlite3.connect(path, autocommit=True)) as connection:
        connection.execute("UPDATE lw_sessions SET status = 'halted' WHERE id = 'finished'")
        connection.execute(
            "UPDATE lw_entries SET data = ? WHERE position ="
            " (SELECT (num << 24) + length - 1 FROM lw_sessions WHERE id = 'finished')",
            [b'{"type": "ended", "status": "halted", "reason": "steps"}'],
        )
    assert (await lw.open_store(path).info("finished")).reason == "steps"


async def test_memories_and_spend_are_readable(store):
    [memory] = await lw.Memories(store, user="u1", embeddings=None).search("parcel")
    assert memory.text == "Wants each parcel left at the side door."
    [row] = await store.usage(by=["user", "day"])
    assert (row.user, row.day, row.requests) == ("u1", "2027-01-02", 9)
    assert row.usd == pytest.approx(9 * 0.0045)


async def test_format_1_export_is_imported_with_all_entries(store, tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "runs.db")) as connection:
        session_number = connection.execute(
            "SELECT num FROM lw_sessions WHERE id = 'finished'"
        ).fetchone()
        rows = connection.execute(
            "SELECT data FROM lw_entries WHERE position >> 24 = ? ORDER BY position", session_number
        )
        entries = [json.loads(data) for (data,) in rows]
    line = {"format": 1, "session": "finished", "user": "u1", "parent": None, "entries": entries}
    destination = lw.open_store()

    assert await destination.import_(json.dumps(line)) == ["finished"]

    assert await destination.entries("finished") == await store.entries("finished")


async def test_every_session_has_an_account_and_the_input_of_each_step(store):
    for info in await store.sessions():
        account = await load_account(store, info)
        rows = account.root.children
        calls = [child for row in rows for child in row.children if type(child.item) is Call]
        totals = sum_rows([*rows, *calls])
        assert (totals.usage.total_tokens, totals.cost) == (info.tokens, pytest.approx(info.cost))
        for step in range(1, info.steps + 1):
            assert build_model_input(info.id, await store.entries(info.id), step).messages


async def test_migrated_sessions_are_searched_by_later_prompts_answers_and_arguments(store):
    assert [info.id for info in await store.sessions(search="brief welcome 10")] == ["finished"]
