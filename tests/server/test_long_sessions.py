"""The server reads little of a long journal, and responds as if it had read all of it."""

import asyncio
import contextlib
import random

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import loopwright as lw
from loopwright.history.account import load_account
from loopwright.history.account_outline import OutlineCache
from loopwright.history.fork import fork
from loopwright.server import Identity
from loopwright.server.account_rows import RowPresenter
from loopwright.server.agui import get_shared_state
from loopwright.server.call_history import build_call_history, load_tracker, track_call
from loopwright.testing import ScriptedModel, call
from tests.server.conftest import authenticate_by_header
from tests.server.test_agui import build_resume_entry, build_user_message
from tests.support.long_chat import Chat, apply_random_operation
from tests.support.long_chat import chat as chat
from tests.support.long_chat import checkpoint_short_sessions as checkpoint_short_sessions
from tests.support.long_chat import decoded_entries as decoded_entries
from tests.support.stores import create_store
from tests.support.stores import durable_url as durable_url
from tests.support.stores import store as store

OPERATOR = Identity("admin", operator=True)
PNG = bytes.fromhex("89504e470d0a1a0a0000000d4948445200000010000000100802000000")


@pytest.fixture(autouse=True)
def use_short_ranges(monkeypatch):
    monkeypatch.setattr("loopwright.history.account_outline._MIN_SECTION_ENTRIES", 5)
    monkeypatch.setattr("loopwright.history.account._BATCH_ENTRIES", 40)
    monkeypatch.setattr("loopwright.server.call_history._MIN_EARLIER_ENTRIES", 7)


def create_chat_with_sub_agent():
    def generate_reply(request):
        is_payment = request.messages[-1].text == "Pay."
        return call("pay", order=9) if is_payment else "Done."

    chat = Chat(lw.Store())
    clerk = lw.Agent(ScriptedModel(generate_reply), name="clerk", tools=chat.agent.tools)
    chat.agent = chat.agent.replace(tools=[*chat.agent.tools, clerk.as_tool()])
    return chat


async def apply_operation(chat, rng, index, keep_pending):
    """Change the session of `chat` at random, or replace it with a fork or an imported history."""
    choice, store = rng.random(), chat.store
    with contextlib.suppress(lw.Halted, lw.ModelError):
        if choice < 0.15:
            task = call("clerk", task=rng.choice(["Pay.", "Look."]))
            await chat.send_prompt("Delegate.", task, keep_pending=keep_pending)
        elif choice < 0.2:
            await chat.send_prompt("Fail.", lw.ModelError("Failed."), keep_pending=keep_pending)
        elif choice < 0.25:
            await store.send("s", "Hurry.", by="desk")
        elif choice < 0.28:
            await chat.send_prompt(["Look.", lw.Media(PNG, "image/png")], keep_pending=keep_pending)
        elif choice < 0.3:
            history = (await store.state("s")).history[:2]
            await store.delete("s")
            await chat.send_prompt("Continue.", history=history if len(history) == 2 else ())
        else:
            await apply_random_operation(chat, rng, index, keep_pending)


async def load_page(store, session, page, cache=None):
    account = await load_account(store, await store.info(session), page, cache=cache)
    root = RowPresenter(account, account.summary.clock, OPERATOR, True).convert_root()
    return root, account.start, account.row_count, account.earlier_step_count


@settings(max_examples=6, phases=[Phase.generate])  # A seed cannot be shrunk.
@given(st.integers(0, 2**32), st.booleans())
def test_account_from_a_cached_outline_equals_one_from_the_whole_journal(seed, keep_pending):
    async def check_pages(store, session):
        start = rng.randrange(120)
        for page in (slice(-rng.randint(1, 30), None), slice(start, start + rng.randint(1, 30))):
            expected = await load_page(store, session, page)
            assert await load_page(store, session, page, cache) == expected

    async def check_session():
        chat = create_chat_with_sub_agent()
        await chat.send_prompt("First.")
        for index in range(45):
            await apply_operation(chat, rng, index, keep_pending)
            if rng.random() < 0.6:
                await check_pages(chat.store, "s")
        root, *_ = await load_page(chat.store, "s", slice(None), cache)
        rows = [child for row in root.children for child in (row, *row.children)]
        texts = [row.text for row in rows if row.kind in ("prompt", "step") and not row.is_removed]
        history = (await chat.store.state("s")).history
        assert texts == [item.text for item in history if type(item) is not lw.ToolResult]
        copy = await fork(chat.store, "s")
        for _ in range(2):
            await check_pages(chat.store, copy)
            await chat.agent.run("More.", session=copy)
        await chat.store.delete("s")
        await check_pages(chat.store, copy)

    rng, cache = random.Random(seed), OutlineCache()
    asyncio.run(check_session())


async def test_page_update_reads_only_its_rows(start_server, durable_url, decoded_entries):
    chat = Chat(create_store(durable_url))  # It behaves like another process.
    client = await start_server(lw.Agent(chat.model, store=durable_url))
    await chat.send_filler(100)
    await client.get("/api/account", session="s", limit=10)
    await chat.send_prompt("Last.")
    decoded_entries.clear()
    page = (await client.get("/api/account", session="s", limit=10)).body
    assert "Last." in [row.get("text") for row in page["root"]["children"]]
    assert len(decoded_entries) < 150 < page["position"] / 3
    chat.store.close()


@pytest.mark.parametrize(
    ("old_text", "new_text"),
    [("Question 1.", "Redacted."), ('"input":', '"input":1'), ('"user":"u1"', '"user":"u2"')],
)
async def test_account_shows_a_rewritten_session(start_server, chat, old_text, new_text):
    async def get_accounts(client):
        clients = map(client.copy_for_user, ("u1", "u2"))
        return [await item.get("/api/account", session="s", start=0) for item in clients]

    async def replace_session(archive):
        await chat.store.delete("s")
        await chat.store.import_(archive)

    await chat.send_filler(10, user="u1")
    await replace_session(archive := await chat.store.export("s"))
    client = await start_server(chat.agent, authenticate=authenticate_by_header)
    old_responses = await get_accounts(client)
    await replace_session(archive.replace(old_text, new_text))
    new_client = await start_server(chat.agent, authenticate=authenticate_by_header)
    assert await get_accounts(client) == await get_accounts(new_client) != old_responses


@pytest.mark.parametrize("seed", range(4))
async def test_call_history_from_a_checkpoint_equals_one_from_the_whole_journal(seed):
    def describe_tracker(tracker):
        history = build_call_history(tracker.pending, tracker, [], OPERATOR)
        return tracker.pending, tracker.child_prefix, history

    chat, rng, ids = create_chat_with_sub_agent(), random.Random(seed), set()
    await chat.send_prompt("Read.", call("read_mail"))
    for index in range(60):
        if index % 6 == 0:
            await chat.send_prompt("Pay.", call("pay", order=index), keep_pending=True)
        with contextlib.suppress(lw.ConfigError):
            await apply_random_operation(chat, rng, index, keep_pending=seed % 2 == 1)
        ids.update(pending.id for pending in await chat.store.pending("s"))
        for id in ids if index % 5 == 0 else ():
            tracker = await load_tracker(chat.store, "s", id)
            expected = track_call("s", await chat.store.entries("s"), id)
            assert describe_tracker(tracker) == describe_tracker(expected)
    assert ids


async def test_approval_reads_only_what_its_card_shows(start_server, chat, decoded_entries):
    await chat.send_prompt("Read.", call("read_mail"))
    await chat.send_filler(100)
    [pending] = (await chat.send_prompt("Pay.", call("pay", order=1))).pending
    await chat.send_filler(25, keep_pending=True)
    client = await start_server(chat.agent)
    decoded_entries.clear()
    history = (await client.get("/api/pending/context", session="s", id=pending.id)).body["history"]
    assert [item["text"] for item in history["untrusted_results"]] == ["Mail"]
    assert (history["messages"][0]["text"], len(history["messages"])) == ("Pay.", 26)
    await client.post("/api/sessions/s/resume", approve=[pending.id])
    assert chat.paid_orders == [1]
    assert not any("Question 30." in getattr(entry, "text", "") for entry in decoded_entries)


def build_messages(count):
    return [build_user_message(f"Question {index}. " * 10, f"m{index}") for index in range(count)]


async def post_messages(client, messages, run_id=None, **fields):
    run_id = run_id or str(random.random())
    fields |= {"threadId": "s", "runId": run_id, "messages": messages}
    return (await client.fetch_events("/ag-ui", **fields))[-1].data


@pytest.mark.parametrize("window", [1, 20, 100])
async def test_agui_turn_reads_only_recent_entries(start_server, decoded_entries, window):
    @lw.tool(needs_approval=True)
    def get_count(ctx: lw.Context) -> int:
        return get_shared_state(ctx)["count"]

    chat, messages = Chat(lw.Store()), build_messages(90)
    client = await start_server(chat.agent.replace(tools=[get_count]))
    for count in range(1, len(messages)):
        if count == 70:
            decoded_entries.clear()
        for _ in range(3 if count > 70 else 1):  # It regenerates the answer.
            event = await post_messages(client, messages[:count][-window:], state={"count": count})
            assert event["outcome"] == {"type": "success"}
    chat.calls = [call("get_count")]
    [interrupt] = (await post_messages(client, messages[-window:]))["outcome"]["interrupts"]
    await post_messages(client, [], resume=[build_resume_entry(interrupt, approved=True)])
    assert chat.model.requests[-1].messages[-1].text == "89"
    assert not any(getattr(item, "text", "").startswith("Question 0.") for item in decoded_entries)


@pytest.mark.parametrize("identity", [OPERATOR, Identity("ann")], ids=["operator", "user"])
async def test_retried_agui_request_reads_only_recent_entries(
    start_server, decoded_entries, identity
):
    async def post_twice(run_id, messages, **fields):
        fields["tools"] = [{"name": "pick", "description": "Pick.", "parameters": {}}]
        event = await post_messages(client, messages, run_id, **fields)
        request_count = len(chat.model.requests)
        assert await post_messages(client, messages, run_id, **fields) == event
        assert len(chat.model.requests) == request_count
        return event["outcome"]

    chat = Chat(lw.Store())
    await chat.send_filler(40, user=identity.user)
    agent = chat.agent.replace(tools=lw.toolkits.questions())
    client = await start_server(agent, authenticate=lambda request: identity)
    decoded_entries.clear()
    for index, message in enumerate(build_messages(42)[40:]):
        chat.calls = [call("pick"), call("ask_user", question="Which?")]
        [call_id] = (await post_twice(f"a{index}", [message]))["pendingToolCallIds"]
        result = {"id": "t", "role": "tool", "toolCallId": call_id, "content": "Red."}
        [interrupt] = (await post_twice(f"b{index}", [message, result]))["interrupts"]
        resume = [build_resume_entry(interrupt, answer="Blue.")]
        assert await post_twice(f"c{index}", [], resume=resume) == {"type": "success"}
    assert not any(getattr(item, "text", "").startswith("Question 0.") for item in decoded_entries)


async def test_call_that_is_open_at_a_checkpoint_is_served_as_from_the_journal(start_server):
    async def post_fields(run_id, *messages):
        tools = [{"name": "pick", "description": "Pick.", "parameters": {}}]
        return await post_messages(client, messages, run_id, tools=tools)

    async def check_history():
        [pending] = (await chat.send_prompt("Pay.", call("pay", order=1))).pending
        trackers = [await load_tracker(chat.store, "s", pending.id)]
        trackers += [track_call("s", await chat.store.entries("s"), pending.id)]
        history, expected = [build_call_history(pending, item, [], OPERATOR) for item in trackers]
        assert history == expected
        assert history.untrusted_results

    chat, messages = Chat(lw.Store()), build_messages(12)
    client, results = await start_server(chat.agent), []
    for index, message in enumerate(messages):  # Each result arrives with the next message.
        chat.calls = [call("pick")]
        event = await post_fields(f"r{index}", *results[-1:], message | {"content": "More. " * 200})
        [call_id] = event["outcome"]["pendingToolCallIds"]
        results.append({"id": "t", "role": "tool", "toolCallId": call_id, "content": f"{index}"})
    assert await chat.count_checkpoints() == 1
    await check_history()
    events = [await post_fields("retry", result) for result in results]
    await chat.execute_sql("DELETE FROM lw_checkpoints")
    assert events == [await post_fields("retry", result) for result in results]


@pytest.mark.parametrize("seed", range(4))
async def test_agui_edit_does_not_depend_on_the_checkpoint(start_server, seed):
    chats, rng, messages = [Chat(lw.Store()), Chat(lw.Store())], random.Random(seed), []
    clients = [await start_server(chat.agent) for chat in chats]
    for index, new_message in enumerate(build_messages(70)):
        run_id, sent_messages = f"r{index}", [*messages, new_message]
        cut_index = max(len(messages) - rng.choice([1, 1, 2, 3, 5, 14]), 0)
        match rng.randrange(12) if index > 25 else None:
            case 0:
                sent_messages = messages[: cut_index + 1]
            case 1:
                sent_messages = [*messages[:cut_index], new_message]
            case 2:
                sent_messages[cut_index] = messages[cut_index] | {"content": "Edited."}
            case 3:
                sent_messages = sent_messages[cut_index:]
            case 4:
                run_id, sent_messages = "r0", messages[:1]
        await chats[1].execute_sql("DELETE FROM lw_checkpoints")
        event, expected = [await post_messages(item, sent_messages, run_id) for item in clients]
        assert event == expected
        prompts, expected_prompts = [
            [item.text for item in (await chat.store.state("s")).user_prompts] for chat in chats
        ]
        assert prompts == expected_prompts
        messages = [item for item in [*messages, new_message] if item["content"] in prompts]
    assert await chats[0].count_checkpoints()
