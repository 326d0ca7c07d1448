"""`format_2.db.gz` has every kind of entry and table in format 2. Every later release must read it.

Never regenerate it after a release. It was produced by `build_agent`, with a scripted model.
"""

import gzip
from pathlib import Path
from typing import get_args

import pytest

import loopwright as lw
from loopwright.evals.report_store import list_reports, load_report
from loopwright.journal.entries import Entry
from loopwright.testing import ScriptedModel, call
from loopwright.toolkits import questions
from tests.support import provider as wire


def build_agent(model, store, effects):
    @lw.tool(read_only=True, untrusted=True)
    def read_mail(ctx: lw.Context):
        ctx.mark_private("mailbox")
        return ["Invoice attached.", lw.Media(b"\x89PNG\r\n\x1a\n", "scan.png")]

    @lw.tool(needs_approval=True)
    def refund(usd: float):
        effects.append(("refund", usd))

    def email(to: str):
        effects.append(("email", to))
        raise TimeoutError

    @lw.tool(read_only=True, retries=1)
    def track_parcel():
        raise ConnectionError("The carrier is down.")

    return lw.Agent(
        model,
        tools=[read_mail, refund, email, track_parcel, *questions()],
        budget=lw.Budget(usd=5, user_usd_per_day=10),
        store=store,
    )


def build_model(*script):
    return ScriptedModel(*script, price=lw.Price(3, 15))


@pytest.fixture
def store(tmp_path):
    compressed_bytes = Path(__file__).with_name("format_2.db.gz").read_bytes()
    (tmp_path / "runs.db").write_bytes(gzip.decompress(compressed_bytes))
    return lw.open_store(tmp_path / "runs.db")


async def test_every_entry_type_loads(store):
    infos = await store.sessions(user="u1")
    entry_types = {type(entry) for info in infos for entry in await store.entries(info.id)}
    assert entry_types == set(get_args(Entry))


@pytest.mark.parametrize("session", ["history", "decisions", "failures", "long"])
async def test_finished_session_continues(store, session):
    message_count = len((await store.state(session)).messages)
    with wire.Provider(["Bye."]) as provider:
        agent = build_agent(provider.create_model("anthropic", price=(3, 15)), store, [])
        result = await agent.run("Bye", session=session)
    assert (result.output, len(result.messages)) == ("Bye.", message_count + 2)


@pytest.mark.parametrize(
    ("session", "expected"), [("kept", [("refund", 40)]), ("program", [("refund", 50)])]
)
async def test_pending_call_runs_once_when_approved(store, session, expected):
    agent = build_agent(build_model("Done."), store, effects := [])
    if session == "program":
        agent = agent.replace(extensions=[lw.CodeMode()])
    result = await agent.resume(session, approve=await store.pending(session))
    assert (result.output, effects) == ("Done.", expected)


async def test_question_takes_its_answer(store):
    [pending] = await store.pending("question")
    agent = build_agent(build_model(lambda request: request.messages[-1].text), store, [])
    assert (await agent.resume("question", results={pending.id: "Blue"})).output == "Blue"


async def test_unknown_write_of_a_rewound_turn_is_not_repeated(store):
    agent = build_agent(build_model(call("email", to="desk@example.com")), store, effects := [])
    [pending] = (await agent.run("Send it.", session="rewound")).pending
    assert (pending.reason, effects) == ("interrupted", [])


async def test_search_index_failed_attempts_and_report_are_readable(store):
    assert [info.id for info in await store.sessions(search="48213")] == ["long"]
    entries = await store.entries("failures")
    [result] = [entry for entry in entries if isinstance(entry, lw.ToolResult)]
    assert "The carrier is down." in result.failed_attempts[0].error
    assert any("Overloaded" in getattr(entry, "error", "") for entry in entries)
    [summary] = await list_reports(store)
    assert (await load_report(store, summary.id)).report.cases[0].trials[0].output == "Paris"
