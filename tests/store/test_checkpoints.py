"""A long session continues from a checkpoint, which changes no request and no guarantee."""

import contextlib
import pickle
import random

import httpx2
import msgspec
import pytest

import loopwright as lw
from loopwright.cli.session_lookup import Resolver, StoreLocation
from loopwright.journal import entries
from loopwright.journal.links import is_typed_url
from loopwright.journal.rewind import count_turns
from loopwright.server import app
from loopwright.testing import ScriptedModel, call
from tests.support.long_chat import Chat, apply_random_operation
from tests.support.long_chat import chat as chat
from tests.support.long_chat import checkpoint_short_sessions as checkpoint_short_sessions
from tests.support.long_chat import decoded_entries as decoded_entries

PNG = bytes.fromhex("89504e470d0a1a0a0000000d4948445200000010000000100802000000")


async def test_turn_reads_only_recent_entries_and_no_dropped_media(chat, decoded_entries):
    await chat.send_prompt(["Look.", lw.Media(PNG, "image/png")], key="first")
    await chat.send_filler(100)
    decoded_entries.clear()
    for index in range(20):
        await chat.send_prompt("More.", call("search", query=f"q{index}"), key=f"key{index}")
    assert len(decoded_entries) < 20 * 150 < 20 * (await chat.store.info("s")).length / 3
    assert not any(getattr(entry, "media", ()) for entry in decoded_entries)


async def test_server_turn_reads_only_recent_entries(chat, decoded_entries):
    await chat.send_filler(100)
    decoded_entries.clear()
    transport = httpx2.ASGITransport(app(chat.agent, token="t" * 32))
    headers = {"Authorization": f"Bearer {'t' * 32}", "Idempotency-Key": "one"}
    async with httpx2.AsyncClient(transport=transport, base_url="http://localhost") as client:
        body = {"prompt": "Hi", "session": "s"}
        first_response = await client.post("/api/runs", json=body, headers=headers)
        assert first_response.json()["status"] == "done"
        assert not any("Question 0." in getattr(entry, "text", "") for entry in decoded_entries)
        await chat.send_filler()
        repeated_response = await client.post("/api/runs", json=body, headers=headers)
    assert repeated_response.json() == first_response.json()


async def test_search_finds_the_first_and_latest_prompt_of_a_long_session(chat):
    await chat.send_filler(130)
    await chat.send_prompt("Where is order 48213?")
    assert [info.id for info in await chat.store.sessions(search="48213 question")] == ["s"]


async def test_result_has_every_message_as_of_its_own_run(chat):
    result = await chat.send_filler()
    expected = (await chat.store.state("s")).messages
    await chat.send_filler()
    await chat.store.rewind("s", 70)
    assert len(expected) == 100
    assert result.messages == pickle.loads(pickle.dumps(result)).messages == expected


async def test_deletion_removes_the_checkpoint_and_a_result_never_reads_a_new_session(chat):
    result = await chat.send_filler()
    assert await chat.count_checkpoints() == 1
    await chat.store.delete("s")
    assert await chat.count_checkpoints() == 0
    await chat.send_filler()
    with pytest.raises(lw.UnknownSession, match="was deleted"):
        assert result.messages


@pytest.mark.parametrize("data", [b"{", b'{"version": 99}'])
async def test_unreadable_checkpoint_is_rebuilt(chat, decoded_entries, data):
    await chat.send_filler()
    await chat.execute_sql("UPDATE lw_checkpoints SET data = ?", data)
    assert len((await chat.send_prompt("More.")).messages) == 102
    decoded_entries.clear()
    await chat.send_prompt("More.")
    assert 0 < len(decoded_entries) < 20


async def test_unknown_write_taint_and_key_outlast_a_checkpoint(chat):
    await chat.send_prompt("Pay.", call("pay", order=1, fail=True), key="pay")
    await chat.send_prompt("Read.", call("read_mail"))
    await chat.send_filler()
    with pytest.raises(lw.ConfigError, match="has a later run"):
        await chat.send_prompt("Pay.", key="pay")
    calls = [call("pay", order=1, fail=True), call("pay", order=2)]
    result = await chat.send_prompt("Pay again.", calls)
    assert [pending.reason for pending in result.pending] == ["interrupted", "tainted"]
    assert chat.paid_orders == [1]


async def test_earlier_result_is_readable_and_its_id_is_not_reused(chat):
    await chat.send_prompt("Search.", lw.Call("call_0", "search", {"query": "needle"}))
    await chat.send_filler()
    result = await chat.send_prompt("Reread.", lw.Call("call_0", "read_result", {"id": "call_0"}))
    tool_result = result.new_messages[2]
    assert tool_result.call != "call_0"
    assert "needle found." in tool_result.text


async def test_kept_call_is_checkpointed_and_runs_once_when_approved(chat, decoded_entries):
    await chat.send_prompt("Pay.", call("read_mail"), call("pay", order=1))
    result = await chat.send_filler(60, keep_pending=True)
    decoded_entries.clear()
    assert (await chat.agent.resume("s", approve=result.pending)).done
    assert len(decoded_entries) < 100
    assert chat.paid_orders == [1]


async def test_writes_of_a_kept_sub_agent_outlast_a_checkpoint(chat):
    @lw.tool(needs_approval=True)
    def ship() -> str:
        return "Shipped"

    model = ScriptedModel(call("pay", order=1), call("ship"), "Done.")
    clerk = lw.Agent(model, name="clerk", tools=[*chat.agent.tools, ship])
    chat.agent = chat.agent.replace(tools=[clerk.as_tool()])
    await chat.send_prompt("Order.", call("clerk", task="Pay and ship."))
    result = await chat.send_filler(keep_pending=True)
    assert (await chat.agent.resume("s", approve=result.pending)).done
    state = await chat.store.load_recent_state("s")
    assert state.earlier_entries
    assert describe_state(state) == describe_state(await chat.store.state("s"))
    assert chat.paid_orders == [1]


async def test_cli_lookup_and_recent_url_read_only_recent_entries(chat, decoded_entries):
    await chat.send_prompt("First.")
    await chat.send_prompt("Read https://example.com/old")
    await chat.send_filler()
    await chat.send_prompt("Read https://example.com/new")
    decoded_entries.clear()
    session = await Resolver(None).load_session(StoreLocation(chat.store, "usual"), "s")
    assert is_typed_url([session.state], "https://example.com/new")
    assert len(decoded_entries) < 100
    assert is_typed_url([session.state], "https://example.com/old")


async def test_rewind_of_the_last_turn_reads_only_recent_entries(chat, decoded_entries):
    await chat.send_filler()
    decoded_entries.clear()
    for _ in range(25):  # At least one of these turns compacts.
        await chat.send_prompt("More. " * 20)
        request = chat.model.requests[-1]
        await chat.send_prompt(await chat.store.rewind("s"))
        assert [item.text for item in chat.model.requests[-1].messages] == [
            item.text for item in request.messages
        ]
    assert any(type(entry) is entries.Compacted for entry in decoded_entries)
    assert not any(
        getattr(entry, "text", "").startswith("Question 0.") for entry in decoded_entries
    )


async def test_checkpoint_keeps_only_the_latest_plan(chat):
    for query in ("first", "second"):
        await chat.send_prompt("Search.", call("search", query=query))
    await chat.send_filler()
    state = await chat.store.load_recent_state("s")
    assert [note.data for note in state.notes["plan"]] == ["second"]
    assert [note.data for note in state.list_notes("plan")] == ["first", "second"]


async def test_checkpoint_keeps_the_note_of_a_rewritten_compaction(chat):
    await chat.send_prompt("First.")
    async with chat.store.edit("s") as writer:
        writer.add(entries.Note("compaction", {"rewritten": True}))
    await chat.send_filler(100)
    notes = (await chat.store.load_recent_state("s")).notes["compaction"]
    assert notes[0].data["rewritten"]
    assert len(notes) <= 3


def describe_state(state):
    """Return every attribute of `state` that a checkpoint must preserve, as comparable values."""
    partial_names = {"recent", "earlier_entries", "user_prompts", "edited_calls"}

    def convert(value):
        if isinstance(value, dict):
            return {key: convert(item) for key, item in value.items()}
        if isinstance(value, msgspec.Struct):
            return convert(msgspec.structs.asdict(value))
        has_identity = type(value).__eq__ is object.__eq__ and value is not None
        return convert(vars(value)) if has_identity else value

    fields = {name: value for name, value in vars(state).items() if name not in partial_names}
    records = fields.pop("_records_by_pending_id")
    fields["pending_records"] = {pending.id: records[pending.id] for pending in state.pending}
    log = {name: getattr(state.log, name) for name in state.log.__struct_fields__}
    log["view_snapshots"] = [snapshot.view for snapshot in log["view_snapshots"]]
    fields["notes"] = {name: state.list_notes(name) for name in state.notes}
    fields["conversation_notes"] = {
        name: notes[-1] for name, notes in state.conversation_notes.items()
    }
    fields["turn_count"] = count_turns(state)
    quoted_prompts = [*state.user_prompts[:1], *state.user_prompts[-12:]]
    return convert(fields | {"log": log, "prompts": [prompt.text for prompt in quoted_prompts]})


@pytest.mark.parametrize("status", ["paused", "halted", "failed"])
async def test_session_in_which_no_run_answers_reads_only_recent_entries(decoded_entries, status):
    chat, calls = Chat(lw.Store()), [call("read_mail"), call("pay", order=1)]
    script = {"paused": [calls[0], calls], "halted": calls, "failed": [lw.ModelError("Failed.")]}
    budget = lw.Budget(steps=1 if status == "halted" else 9)
    for index in range(40):
        decoded_entries.clear()
        with contextlib.suppress(lw.Halted, lw.ModelError):
            await chat.send_prompt(f"Question {index}. " * 60, *script[status], budget=budget)
        read_count, info = len(decoded_entries), await chat.store.info("s")
        assert info.status == status
    assert read_count < info.length / 3
    state = await chat.store.load_recent_state("s")
    assert describe_state(state) == describe_state(await chat.store.state("s"))


async def test_reworded_write_needs_approval_after_checkpoints_between_failed_runs(chat):
    scripts = [[call("pay", order=1, fail=True)], *[[]] * 20]
    for script in scripts:
        with pytest.raises(lw.ModelError):
            await chat.send_prompt("Pay. " * 200, *script, lw.ModelError("Failed."))
    assert await chat.count_checkpoints() == 1
    [pending] = (await chat.send_prompt("Pay.", call("pay", order=2))).pending
    assert (pending.reason, chat.paid_orders) == ("interrupted", [1])


@pytest.mark.parametrize("seed", range(6))
async def test_state_from_a_checkpoint_equals_the_fold_of_the_journal(seed):
    chat, rng, checkpointed_count = Chat(lw.Store()), random.Random(seed), 0
    await chat.send_prompt("First.")
    for index in range(70):
        await apply_random_operation(chat, rng, index, keep_pending=seed % 2 == 1)
        state = await chat.store.load_recent_state("s")
        checkpointed_count += state.earlier_entries is not None
        assert describe_state(state) == describe_state(await chat.store.state("s"))
    assert checkpointed_count > 10


async def test_compaction_keeps_the_prompt_of_an_unanswered_run_before_the_checkpoint(chat):
    await chat.send_filler(30)
    for index, prompt in enumerate(["Audit the ledger.", *["Continue."] * 6]):
        calls = [call("search", query=f"q{index}{step}", repeat=100) for step in range(3)]
        with pytest.raises(lw.Halted):
            await chat.send_prompt(prompt, *calls, budget=lw.Budget(steps=3))
    assert await chat.count_checkpoints() == 1
    view = (await chat.store.state("s")).view
    assert "Audit the ledger." in [message.text for message in view]
