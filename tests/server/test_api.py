import asyncio
import base64
import datetime
import hashlib
from unittest import mock

import pydantic
import pytest

import loopwright as lw
from loopwright.journal import entries
from loopwright.journal.entries import Ended, Started
from loopwright.messages import Text
from loopwright.testing import ScriptedModel, call
from tests.server.conftest import parametrize_stores
from tests.server.serving import (
    RUNS,
)


async def start_paused_run(client, prompt="refund", session="s"):
    result = (await client.post(RUNS, prompt=prompt, session=session)).body
    assert result["status"] == "paused"
    return [pending["id"] for pending in result["pending"]]


async def test_run_returns_output_and_usage(client):
    status, result = await client.post(RUNS, prompt="look")
    assert (status, result["output"], result["steps"]) == (200, "Done: Order 17 cost $20.", 2)
    assert result["cost"] > 0 and result["tokens"]["input"] > 0


async def test_typed_output_is_returned_as_json(start_server):
    class DueDate(pydantic.BaseModel):
        day: datetime.date

    model = ScriptedModel(call("final_answer", day="2030-01-02"))
    client = await start_server(lw.Agent(model, output_type=DueDate))
    assert (await client.post(RUNS, prompt="When?")).body["output"] == {"day": "2030-01-02"}


async def test_session_with_special_characters_continues_from_journal(client, shop):
    for prompt in ("one", "two"):
        result = (await client.post(RUNS, prompt=prompt, session="a/b é")).body
        assert result["output"] == f"You said: {prompt}"
    assert len(shop.model.requests[-1].messages) == 3
    assert (await client.get("/api/sessions/a%2Fb%20é")).body["info"]["steps"] == 2


async def test_files_reach_model_and_transcript_omits_their_data(client, shop):
    png = base64.b64encode(b"\x89PNG\r\n\x1a\nrest").decode()
    await client.post(RUNS, prompt="see", session="s", files=[{"data": png, "name": "a.png"}])
    assert shop.model.requests[0].messages[0].media[0].type == "image/png"
    events = (await client.get("/api/sessions/s")).body["events"]
    expected = {"name": "a.png", "media_type": "image/png", "size": 12, "id": "1-0"}
    assert events[1]["event"]["files"] == [expected]


async def test_failed_run_returns_result_with_error_message(client):
    status, result = await client.post(RUNS, prompt="fail")
    assert (status, result["status"], result["message"]) == (
        200,
        "failed",
        "scripted: Overloaded.",
    )


async def test_background_run_that_cannot_start_is_rejected(start_server):
    client = await start_server(lw.Agent(ScriptedModel("Hi"), budget=lw.Budget(usd=1)))
    status, error = await client.post(RUNS, prompt="x", mode="background")
    assert status == 422 and "price" in error["message"]


async def test_resume_applies_edits_and_denials(client, shop):
    first_id, second_id = await start_paused_run(client, "refund both")
    edits = {first_id: {"order": 1, "usd": 0.5}}
    result = await client.post(
        "/api/sessions/s/resume", approve=edits, deny={second_id: "Too late"}
    )
    assert shop.refunds == [(1, 0.5)] and "Too late" in result.body["output"]


@parametrize_stores
async def test_duplicate_approvals_execute_call_once(client, start_server, shop):
    pending_ids, other_server = await start_paused_run(client), await start_server(shop.agent)
    requests = [
        server.post("/api/sessions/s/resume", approve=pending_ids)
        for server in [client, other_server] * 3
    ]
    assert {body.get("output") for _, body in await asyncio.gather(*requests)} == {
        "Done: Refunded $20."
    }
    repeated_response = await other_server.post("/api/sessions/s/resume", approve=pending_ids)
    assert repeated_response.body["output"] == "Done: Refunded $20." and shop.refunds == [(17, 20)]
    assert (await client.post("/api/sessions/s/resume", deny=pending_ids)).body[
        "code"
    ] == "not_pending"


async def test_approval_of_unknown_id_executes_nothing(client, shop):
    await start_paused_run(client)
    other_session_ids = await start_paused_run(client, session="other")
    for pending_ids in (["ask_unknown"], other_session_ids):
        assert (await client.post("/api/sessions/s/resume", approve=pending_ids)).status == 409
    assert shop.refunds == []


@pytest.mark.parametrize("prompt", ["hi", "refund"])
async def test_resume_of_finished_or_undecided_run_returns_same_result(client, shop, prompt):
    result = await client.post(RUNS, prompt=prompt, session="s")
    assert await client.post("/api/sessions/s/resume") == result
    assert len(shop.model.requests) == 1


@parametrize_stores
async def test_idempotency_key_shares_one_run_across_servers(client, start_server, shop):
    key, other_server = {"Idempotency-Key": "k"}, await start_server(shop.agent)
    responses = await asyncio.gather(
        *[server.post(RUNS, key, prompt="hi") for server in [client, other_server] * 3]
    )
    restarted_server = await start_server(shop.agent)
    responses.append(await restarted_server.post(RUNS, key, prompt="hi"))
    assert all(response == responses[0] for response in responses) and responses[0].status == 200
    assert len(shop.model.requests) == 1
    assert (await client.post(RUNS, key, prompt="else")).body["code"] == "key_reused"


async def test_retry_with_earlier_key_returns_its_own_result(client, shop):
    for key in ("one", "two", "one"):
        result = await client.post(RUNS, {"Idempotency-Key": key}, prompt=key, session="s")
        assert result.body["output"] == f"You said: {key}"
    assert len(shop.model.requests) == 2


async def test_busy_session_accepts_messages_and_rejects_second_run(client, shop):
    status, accepted_run = await client.post(RUNS, prompt="slow", mode="background")
    session = accepted_run["session"]
    assert status == 202
    assert (await client.post(RUNS, prompt="x", session=session)).body["code"] == "session_busy"
    assert (await client.post(f"/api/sessions/{session}/messages", text="also")).status == 204
    shop.reply_released.set()
    events = await client.fetch_events(f"/api/sessions/{session}/events")
    assert events[-1].data["output"] == "You said: also"


@parametrize_stores
async def test_cancel_stops_run_on_another_server(client, start_server, shop):
    await client.post(RUNS, prompt="slow", session="s", mode="background")
    other_server = await start_server(shop.agent)
    assert (await other_server.post("/api/sessions/s/cancel")).status == 204
    assert (await other_server.fetch_events("/api/sessions/s/events"))[-1].data[
        "reason"
    ] == "cancelled"


async def test_run_above_max_runs_gets_429(start_server, shop):
    client = await start_server(shop.agent, max_runs=1)
    await client.post(RUNS, prompt="slow", session="s", mode="background")
    async with client.request("POST", RUNS, json={"prompt": "hi"}) as response:
        assert (response.status, response.headers["Retry-After"]) == (429, "1")
    shop.reply_released.set()
    await client.fetch_events("/api/sessions/s/events")
    assert (await client.post(RUNS, prompt="hi")).status == 200


@parametrize_stores
async def test_fork_resumes_from_its_step(client):
    await client.post(RUNS, prompt="look", session="s")
    fork = (await client.post("/api/sessions/s/fork", step=1)).body
    assert fork["steps"] == 1
    result = (await client.post(f"/api/sessions/{fork['id']}/resume")).body
    assert result["output"] == "Done: Order 17 cost $20."


@parametrize_stores
async def test_sessions_pending_calls_and_usage_are_listed(client):
    await client.post(RUNS, prompt="find this", user="u1")
    pending_ids = await start_paused_run(client)
    assert [item["user"] for item in (await client.get("/api/sessions", search="FIND")).body] == [
        "u1"
    ]
    assert [item["id"] for item in (await client.get("/api/sessions", status="paused")).body] == [
        "s"
    ]
    assert [item["id"] for item in (await client.get("/api/pending")).body] == pending_ids
    rows = (await client.get("/api/usage", by="user")).body
    assert [(row["user"], row["requests"]) for row in rows] == [("", 1), ("u1", 1)]


async def test_transcript_maps_child_sessions_to_calls(start_server, shop):
    script = [call("shop", task="one"), call("shop", task="two")], "Both done."
    client = await start_server(lw.Agent(ScriptedModel(*script), tools=[shop.agent.as_tool()]))
    await client.post(RUNS, prompt="go", session="s")
    transcript = (await client.get("/api/sessions/s", clip=3)).body
    events = [item["event"] for item in transcript["events"]]
    calls = next(event["calls"] for event in events if event["type"] == "step")
    tasks = {call["id"]: call["arguments"]["task"] for call in calls}
    assert {child["call"]: child["info"]["title"] for child in transcript["children"]} == tasks
    results = [
        (event["text"], event["clipped"]) for event in events if event["type"] == "tool_result"
    ]
    assert results == [("You", 10)] * 2


async def test_store_only_server_records_decisions_without_resuming(client, start_server, shop):
    pending_ids, store_server = await start_paused_run(client), await start_server(shop.agent.store)
    assert (await store_server.post(RUNS, prompt="hi")).body["code"] == "no_agent"
    assert await store_server.post("/api/sessions/s/decisions", approve=pending_ids) == (200, [])
    assert shop.refunds == []
    result = await client.post("/api/sessions/s/resume", approve=pending_ids)
    assert result.body["output"] == "Done: Refunded $20."


async def test_session_of_another_agent_is_not_resumed(client, start_server, shop):
    pending_ids, other_server = (
        await start_paused_run(client),
        await start_server(shop.agent.replace(name="other")),
    )
    assert (await other_server.post("/api/sessions/s/resume", approve=pending_ids)).body[
        "code"
    ] == "other_agent"
    assert shop.refunds == []


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"{", "truncated"),
        (b"{}", "prompt"),
        (b'{"prompt": " "}', "empty"),
        (b'{"prompt": "\xff"}', "UTF-8"),
        (b'{"prompt": "x", "messages": []}', "messages"),
        (b'{"prompt": "x", "session": "\\u0000"}', "session"),
        (b'{"prompt": "x", "files": [{"data": "PGh0bWw+"}]}', "not a PNG"),
        (
            b'{"prompt": "x", "files": [{"data": "", "url": "gs://a/b", "url_type": "image/png"}]}',
            "not a url",
        ),
    ],
)
async def test_invalid_body_is_rejected_with_cause(client, body, cause):
    headers = {"Content-Type": "application/json"}
    status, error = await client.fetch_response("POST", RUNS, data=body, headers=headers)
    assert status == 422 and cause in error["message"]


async def test_deeply_nested_body_is_rejected(client):
    body, headers = b'{"results": {"a": ' + b"[" * 200_000, {"Content-Type": "application/json"}
    response = await client.fetch_response(
        "POST", "/api/sessions/s/resume", data=body, headers=headers
    )
    assert response.status == 422 and "nested" in response.body["message"]


async def test_request_does_not_return_result_of_previous_run(start_server, shop):
    async def create_deps(request):
        if shop.model.requests:  # The first run ends while the second request is being prepared.
            shop.reply_released.set()
            await first_run
        return "deps"

    client = await start_server(shop.agent, deps=create_deps)
    await client.post(RUNS, prompt="slow", session="s", mode="background")
    first_run = asyncio.create_task(client.fetch_events("/api/sessions/s/events"))
    assert (await client.post(RUNS, prompt="b", session="s")).body["output"] == "You said: b"


async def test_retry_of_interrupted_run_is_superseded_by_later_prompt(client, shop):
    key, store = {"Idempotency-Key": "k"}, shop.agent.store
    await client.post(RUNS, key, prompt="a", session="model")
    await store.create("s", (await store.entries("model"))[:2], user=None)
    await client.post(RUNS, prompt="b", session="s")
    status, error = await client.post(RUNS, key, prompt="a", session="s")
    assert (status, error.get("code")) == (409, "superseded")


async def test_retry_of_run_interrupted_before_prompt_executes_once(client, shop):
    key, store = {"Idempotency-Key": "k"}, shop.agent.store
    await client.post(RUNS, key, prompt="a", session="model")
    await store.create("s", (await store.entries("model"))[:1], user=None)
    for _ in range(2):
        response = await client.post(RUNS, key, prompt="a", session="s")
        assert response.body["output"] == "You said: a"
    assert len(shop.model.requests) == 2


@pytest.mark.parametrize("shop", ["memory"], indirect=True)
async def test_memory_store_evicts_only_old_finished_unnamed_sessions(start_server, shop):
    client = await start_server(shop.agent, max_unnamed_sessions=3)

    async def start_run(prompt="hi", **options):
        return (await client.post(RUNS, prompt=prompt, **options)).body.get("session")

    retained_sessions = [
        await start_run(session="named"),
        await start_run("refund"),
        await start_run(session=await start_run()),
    ]
    unnamed_sessions = [await start_run() for _ in range(8)]
    assert {item["id"] for item in (await client.get("/api/sessions")).body} == {
        *retained_sessions,
        *unnamed_sessions[-3:],
    }
    assert (await client.post(RUNS, prompt="And?", session=unnamed_sessions[0])).status == 404


async def test_wait_mode_reads_journal_once(start_server, shop):
    script = [call("lookup", order=number) for number in range(8)]
    client = await start_server(shop.agent.replace(model=ScriptedModel(*script, "Done.")))
    with mock.patch.object(entries, "decode_entries", wraps=entries.decode_entries) as decode:
        assert (await client.post(RUNS, prompt="go")).body["steps"] == 9
    assert decode.call_count == 1


@pytest.mark.parametrize("name", ["..", "a\nb", "a/events"])
async def test_session_id_that_no_route_matches_is_rejected(client, shop, name):
    assert (await client.post(RUNS, prompt="hi", session=name)).status == 422
    assert shop.model.requests == []


@parametrize_stores
async def test_queued_message_is_visible_until_model_receives_it(client, shop):
    await client.post(RUNS, prompt="slow refund", session="s", mode="background")
    await client.post("/api/sessions/s/messages", text="Do not refund")
    (message,) = (await client.get("/api/sessions/s")).body["messages"]
    assert (message["sender"], message["text"]) == ("operator", "Do not refund")
    shop.reply_released.set()
    assert (await client.fetch_events("/api/sessions/s/events"))[-1].data["status"] == "paused"
    (pending,) = (await client.get("/api/pending")).body
    assert pending["messages"] == [message]
    await client.post("/api/sessions/s/resume", deny=[pending["id"]])
    transcript = (await client.get("/api/sessions/s")).body
    assert transcript["messages"] == [] and "Do not refund" in str(transcript["events"])


@parametrize_stores
async def test_rejected_prompt_leaves_earlier_run_unchanged(guarded_client, shop):
    client = guarded_client
    pending_ids = await start_paused_run(client)
    result = (await client.post(RUNS, prompt="forbidden", session="s")).body
    assert (result["status"], result["session_status"], result["steps"]) == ("halted", "paused", 0)
    transcript = (await client.get("/api/sessions/s")).body
    assert transcript["info"]["status"] == "paused"
    assert [pending["id"] for pending in transcript["pending"]] == pending_ids

    await client.post("/api/sessions/s/decisions", approve=pending_ids)
    await client.post(RUNS, prompt="forbidden", session="s")
    final_response = await client.post("/api/sessions/s/resume", approve=pending_ids)
    assert final_response.body["output"] == "Done: Refunded $20."
    result = (await client.post(RUNS, prompt="forbidden", session="s")).body
    assert (result["status"], result["session_status"]) == ("halted", "done")
    assert await client.post("/api/sessions/s/resume") == final_response
    assert await client.post("/api/sessions/s/resume", approve=pending_ids) == final_response
    assert shop.refunds == [(17, 20)]


async def test_rejected_prompt_does_not_supersede_interrupted_run(guarded_client, shop):
    client, key, store = guarded_client, {"Idempotency-Key": "k"}, shop.agent.store
    await client.post(RUNS, key, prompt="a", session="model")
    await store.create("s", (await store.entries("model"))[:2], user=None)
    result = (await client.post(RUNS, prompt="forbidden", session="s")).body
    assert (result["status"], result["session_status"]) == ("halted", "interrupted")
    entry_count = (await store.info("s")).length
    (event,) = await client.fetch_events(f"/api/sessions/s/events?after={entry_count}")
    assert event.data["status"] == "interrupted"
    assert (await client.post(RUNS, key, prompt="a", session="s")).body["output"] == "You said: a"


async def test_key_of_rejected_prompt_can_be_used_again(guarded_client):
    key = {"Idempotency-Key": "k"}
    for prompt, status in [("forbidden", "halted"), ("forbidden", "halted"), ("hi", "done")]:
        assert (await guarded_client.post(RUNS, key, prompt=prompt)).body["status"] == status


@pytest.mark.parametrize("prompt", ["slow", "refund"])
async def test_key_of_cancelled_run_does_not_restart_it(client, shop, prompt):
    key, mode = {"Idempotency-Key": "k"}, "background" if prompt == "slow" else "wait"
    await client.post(RUNS, key, prompt=prompt, session="s", mode=mode)
    await client.post("/api/sessions/s/cancel")
    request_count = len(shop.model.requests)
    result = (await client.post(RUNS, key, prompt=prompt, session="s")).body
    assert (result["status"], result["reason"]) == ("halted", "cancelled")
    assert (await client.post(RUNS, key, prompt="else", session="s")).body["code"] == "key_reused"
    assert len(shop.model.requests) == request_count


async def test_key_stored_in_format_1_is_recognized(client, shop):
    digests = [hashlib.sha256(data).hexdigest()[:24] for data in (b'["k"]', b'["hi",[]]')]
    start_entry, reply = Started("shop", key=":".join(digests), at=1), lw.Reply((Text("Stored."),))
    await shop.agent.store.create(
        "s", [start_entry, lw.Prompt("hi"), reply, Ended("done")], user=None
    )
    result = await client.post(RUNS, {"Idempotency-Key": "k"}, prompt="hi", session="s")
    assert result.body["output"] == "Stored." and shop.model.requests == []


async def test_new_prompt_streams_result_of_call_that_it_closes(client):
    await start_paused_run(client)
    events = await client.fetch_events(RUNS, prompt="hi", session="s", mode="stream")
    assert [event.type for event in events[:3]] == ["started", "tool_result", "prompt"]
    assert (events[1].data["status"], events[-1].data["pending"]) == ("not_run", [])


async def test_invalid_edit_leaves_call_pending_with_same_id(client, shop):
    (pending_id,) = await start_paused_run(client)
    for _ in range(2):
        edit = {pending_id: {"order": 17, "usd": "all"}}
        (pending,) = (await client.post("/api/sessions/s/resume", approve=edit)).body["pending"]
        assert pending["id"] == pending_id and "usd" in pending["error"]
    await client.post("/api/sessions/s/resume", approve=[pending_id])
    assert shop.refunds == [(17, 20)]


async def test_internal_entry_fields_are_not_sent(multi_user_client, shop):
    client = multi_user_client.copy_for_user("u1")
    events = await client.fetch_events(RUNS, prompt="fail", session="s", mode="stream")
    start_entry, *_, end_entry = await shop.agent.store.entries("s")
    assert start_entry.prompt_digest and end_entry.details
    for text in (str(events), str((await client.get("/api/sessions/s")).body)):
        assert not any(part in text for part in ("prompt_digest", "'details'", "Overloaded"))


@parametrize_stores
async def test_background_run_is_accepted_while_an_extension_is_waiting(start_server, shop):
    async def wait_for_release(text):
        await shop.reply_released.wait()

    guardrails = lw.Guardrails(input=[wait_for_release])
    client = await start_server(shop.agent.replace(extensions=[guardrails]))
    for _ in range(2):  # The retry joins a run that has no prompt yet.
        response = await client.post(
            RUNS, {"Idempotency-Key": "k"}, prompt="hi", session="s", mode="background"
        )
        assert response == (202, {"session": "s", "after": 0})
    assert (await client.get("/api/sessions/s")).body["info"]["status"] == "running"
