import asyncio

from hypothesis import given
from hypothesis import strategies as st

import loopwright as lw
from loopwright.events import RetryEvent, TextEvent
from loopwright.journal.entries import Started
from loopwright.result import NO_OUTPUT
from loopwright.server import schemas
from loopwright.server.runner import LiveRunState
from loopwright.server.streaming import DeltaTracker
from loopwright.testing import ScriptedModel, call
from tests.server.serving import (
    RUNS,
    SLOW_STREAM,
    parse_events,
    read_until,
)
from tests.support.processes import wait_until as wait_until
from tests.support.provider import Provider


def join_text(events):
    return "".join(event.data["text"] for event in events if event.type == "text")


async def test_stream_sends_text_then_step_then_result(client):
    events = await client.fetch_events(RUNS, prompt="look", mode="stream")
    expected_types = "started prompt setup text step tool_result text step result"
    assert [event.type for event in events] == expected_types.split()
    assert join_text(events) == "Looking. Done: Order 17 cost $20."
    ids = [event.id for event in events if event.type != "text"]
    assert ids == sorted(set(ids))


async def test_provider_deltas_concatenate_to_full_text(start_server):
    expected = "A fairly long answer, in many pieces. " * 20
    with Provider([expected]) as provider:
        client = await start_server(lw.Agent(provider.create_model("anthropic")))
        assert join_text(await client.fetch_events(RUNS, prompt="hi", mode="stream")) == expected


async def test_anonymous_run_in_a_memory_store_is_priced_in_the_usage_report(start_server):
    with Provider(["Hi"]) as provider:
        client = await start_server(lw.Agent(provider.create_model("anthropic")))
        result = (await client.post(RUNS, prompt="hi")).body
    [row] = (await client.get("/api/usage", by="model")).body
    assert row["unpriced"] == 0 and row["usd"] == result["cost"] > 0


async def test_run_continues_after_disconnect_and_stream_resumes(client, shop):
    async with client.request("POST", RUNS, json=SLOW_STREAM) as response:
        first_events = await read_until("text", parse_events(response))
        assert response.headers["Loopwright-Session"] == "s"
        response.close()
    headers = {"Last-Event-ID": str(first_events[-2].id)}
    async with client.request("GET", "/api/sessions/s/events", headers) as response:
        stream = parse_events(response)
        later_events = await read_until("text", stream)
        shop.reply_released.set()
        later_events += await read_until("result", stream)
    assert [event.type for event in later_events] == ["retry", "text", "text", "step", "result"]
    assert join_text(later_events) == later_events[-1].data["output"] == "One two."


async def test_another_server_streams_run_from_store(client, start_server, shop):
    other_server = await start_server(shop.agent.store)
    await client.post(RUNS, prompt="slow", session="s", mode="background")
    async with other_server.request("GET", "/api/sessions/s/events") as response:
        stream = parse_events(response)
        await read_until("prompt", stream)
        shop.reply_released.set()
        assert join_text(await read_until("result", stream)) == "One two."


async def test_slow_subscriber_does_not_block_run_or_lose_events(start_server):
    @lw.tool(read_only=True, max_chars=100)
    def read_page(number: int) -> str:
        return "x" * 500_000

    script = [call("read_page", number=number) for number in range(40)]
    agent = lw.Agent(
        ScriptedModel(*script, "Read."), tools=[read_page], budget=lw.Budget(steps=None)
    )
    client = await start_server(agent)
    async with client.request("POST", RUNS, json=SLOW_STREAM) as response:  # 20 MB exceeds buffers.
        await wait_until(lambda: agent.store.sessions(status="done"))
        events = [event.type async for event in parse_events(response)]
    assert events.count("tool_result") == 40 and events[-1] == "result"


async def test_tool_progress_is_streamed(start_server):
    progress_received = asyncio.Event()

    async def report_progress(ctx: lw.Context) -> str:
        ctx.progress("Halfway", 1, 2)
        await progress_received.wait()
        return "ok"

    client = await start_server(
        lw.Agent(ScriptedModel(call("report_progress"), "Done."), tools=[report_progress])
    )
    async with client.request("POST", RUNS, json=SLOW_STREAM) as response:
        progress = (await read_until("progress", parse_events(response)))[-1].data
        progress_received.set()
    assert (progress["message"], progress["done"], progress["total"]) == ("Halfway", 1, 2)


async def test_continuous_progress_does_not_delay_step_event(start_server, shop):
    progress_received = asyncio.Event()

    @lw.tool(read_only=True)
    async def report_progress(ctx: lw.Context) -> str:
        while not progress_received.is_set():
            ctx.progress("Busy")
            await asyncio.sleep(0)
        return "ok"

    model = ScriptedModel(call("report_progress"), "Done.")
    client = await start_server(shop.agent.replace(model=model, tools=[report_progress]))
    async with client.request("POST", RUNS, json=SLOW_STREAM) as response:
        events = await read_until("progress", parse_events(response))
        progress_received.set()
    assert [event.type for event in events[-2:]] == ["step", "progress"]


async def test_reconnect_from_any_event_returns_remaining_events(client):
    events = await client.fetch_events(RUNS, prompt="look", session="s", mode="stream")
    stored_events = [event for event in events if event.id]
    for index, last_event in enumerate(stored_events[:-1], 1):
        replayed_events = await client.fetch_events(
            "/api/sessions/s/events", {"Last-Event-ID": str(last_event.id)}
        )
        assert [event for event in replayed_events if event.id] == stored_events[index:]


async def test_subscriber_limit_is_released_on_disconnect(start_server, shop):
    client, path = await start_server(shop.agent, max_subscribers=5), "/api/sessions/s/events"
    await client.post(RUNS, prompt="slow", session="s", mode="background")
    subscribers = [await client.request("GET", path) for _ in range(6)]
    assert [subscriber.status for subscriber in subscribers] == [200] * 5 + [429]
    for subscriber in subscribers:
        subscriber.close()
    async with asyncio.timeout(30):
        while (subscriber := await client.request("GET", path)).status == 429:
            subscriber.close()
    subscriber.close()
    assert subscriber.status == 200


async def test_interrupted_run_ends_stream_and_can_be_resumed(client, shop):
    await shop.agent.store.create("s", [Started("shop", at=1), lw.Prompt("hi")], user=None)
    assert (await client.fetch_events("/api/sessions/s/events"))[-1].data["status"] == "interrupted"
    assert (await client.post("/api/sessions/s/resume")).body["output"] == "You said: hi"


async def test_idle_stream_is_closed(start_server, shop):
    client = await start_server(shop.agent, heartbeat_interval=0.01)
    last_id = (await client.fetch_events(RUNS, prompt="hi", session="s", mode="stream"))[-1].id
    assert await client.fetch_events(f"/api/sessions/s/events?after={last_id}") == []


@given(st.lists(st.sampled_from(["a", "b", "retry", "poll"])))
def test_deltas_concatenate_to_step_text_for_any_poll_order(actions):
    live_run, tracker, expected, deltas = LiveRunState(), DeltaTracker(), "", []
    for action in actions:
        if action == "poll":
            deltas += tracker.read_deltas(live_run, ())
        else:
            live_run.handle_event(RetryEvent("") if action == "retry" else TextEvent(action))
            expected = "" if action == "retry" else expected + action
    step = schemas.StepEvent(
        expected, "", [], "end", "m", schemas.TokenCounts(0, 0, 0, 0), None, 0, 0
    )
    deltas += tracker.complete_step(step, NO_OUTPUT)
    received_text = ""
    for delta in deltas:
        assert isinstance(delta, schemas.RetryEvent | schemas.TextDelta)
        received_text = "" if isinstance(delta, schemas.RetryEvent) else received_text + delta.text
    assert received_text == expected


async def test_subscriber_is_disconnected_after_send_timeout(start_server):
    reply_released = asyncio.Event()

    async def generate_reply(request):
        request.emit(TextEvent("x" * 40_000_000))  # Exceeds the socket buffers.
        await reply_released.wait()
        return "done"

    client = await start_server(
        lw.Agent(ScriptedModel(generate_reply)),
        max_subscribers=1,
        send_timeout=0.5,
        heartbeat_interval=1e-6,
    )
    body = {"prompt": "go", "mode": "background"}
    async with client.request("POST", RUNS, json=body | {"mode": "stream"}):
        assert (await client.post(RUNS, **body)).status == 429
        async with asyncio.timeout(30):
            while (response := await client.post(RUNS, **body)).status == 429:
                await asyncio.sleep(0.1)
    reply_released.set()
    assert response.status == 202


async def test_invalid_last_event_id_is_rejected(client):
    await client.post(RUNS, prompt="hi", session="s")
    assert (await client.get("/api/sessions/s/events", {"Last-Event-ID": "x"})).status == 422
