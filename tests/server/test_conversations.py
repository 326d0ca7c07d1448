"""Answers, kept calls, rewinding, media and partial output over HTTP."""

import asyncio
import base64

import pytest
from msgspec.structs import replace

import loopwright as lw
from loopwright.events import PartialOutputEvent
from loopwright.testing import ScriptedModel, call
from loopwright.toolkits import questions
from tests.server.conftest import authenticate_by_header, create_paused_session
from tests.server.serving import RUNS, SLOW_STREAM, parse_events, read_until

SESSION = "/api/sessions/s"
RESUME, REWIND = f"{SESSION}/resume", f"{SESSION}/rewind"
PNG = b"\x89PNG\r\n\x1a\n0000"
FILE = {"data": base64.b64encode(PNG).decode(), "name": 'a"\r\né.png'}


@lw.tool(external=True, untrusted=True)
def read_page() -> str:
    """Read the page in the browser."""


@pytest.fixture
def start_paused_run(start_server, shop):
    """Returns a function that pauses user u1's session at `calls`, and returns client and ids."""

    async def start_run(*calls, **settings):
        model = ScriptedModel(list(calls), "Done.")
        tools = [*shop.agent.tools, read_page, *questions()]
        agent = shop.agent.replace(model=model, tools=tools, **settings)
        client = await start_server(agent, authenticate=authenticate_by_header)
        owner = client.copy_for_user("u1")
        result = (await owner.post(RUNS, prompt="a", session="s")).body
        return owner, *(pending["id"] for pending in result["pending"])

    return start_run


async def list_events(client, event_type):
    events = [item["event"] for item in (await client.get(SESSION)).body["events"]]
    return [event for event in events if event["type"] == event_type]


async def test_the_right_to_answer_is_not_the_right_to_approve(start_paused_run, shop):
    calls = call("ask_user", question="Which?"), call("refund", order=1, usd=1)
    owner, question, refund = await start_paused_run(*calls)
    for path in (RESUME, f"{SESSION}/decisions"):
        for body in (
            {"approve": [question]},
            {"approve": [refund]},
            {"deny": [refund]},
            {"results": {question: "a", refund: "b"}},
            {"errors": {refund: "a"}},
            {"files": {refund: [FILE]}},
        ):
            assert (await owner.post(path, **body)).status == 403
        assert (await owner.copy_for_user("u2").post(path, results={question: "a"})).status == 404
    for _ in range(2):
        result = (await owner.post(RESUME, results={question: "Blue"})).body
        assert [pending["id"] for pending in result["pending"]] == [refund]
    assert (await list_events(owner, "tool_result"))[0]["text"] == "Blue" and not shop.refunds


async def test_an_end_user_cannot_resolve_an_unknown_outcome(multi_user_client, shop):
    store = shop.agent.store
    await create_paused_session(store, reason="interrupted")
    await store.create("owned", await store.entries("s"), user="u1")
    owner = multi_user_client.copy_for_user("u1")
    assert (await owner.post("/api/sessions/owned/resume", results={"ask_1": "ok"})).status == 403


async def test_a_result_with_media_taints_and_is_served(start_paused_run, shop):
    owner, id = await start_paused_run(call("read_page"))
    url_file = {"data": "", "url": "http://127.0.0.1/a.png", "url_type": "image/png"}
    assert (await owner.post(RESUME, files={id: [url_file]})).status == 422
    assert (await owner.post(RESUME, errors={id: "a"}, results={id: "b"})).status == 422
    await owner.post(RESUME, results={id: "A page."}, files={id: [FILE]})
    [result] = await list_events(owner, "tool_result")
    assert result["text"] == "A page."
    assert (await shop.agent.store.state("s")).taint == ("read_page",)
    query = {"session": "s", "id": result["files"][0]["id"]}
    async with owner.request("GET", "/api/media", params=query) as response:
        assert (response.content_type, await response.read()) == ("image/png", PNG)
        assert response.headers["X-Content-Type-Options"] == "nosniff"
        assert response.content_disposition.filename == FILE["name"]
    assert (await owner.copy_for_user("u2").get("/api/media", **query)).status == 404


@pytest.mark.parametrize("field", ["results", "errors", "deny"])
async def test_an_end_users_text_passes_result_guardrails(start_paused_run, shop, field):
    guardrails = lw.Guardrails(results=[lambda text: "forbidden" not in text])
    owner, id = await start_paused_run(call("read_page"), extensions=[guardrails])
    files = {id: [FILE]} if field == "results" else {}
    assert (await owner.post(RESUME, **{field: {id: "forbidden"}}, files=files)).status == 200
    state, transcript = await shop.agent.store.state("s"), (await owner.get(SESSION)).body
    assert state.taint and "forbidden" not in repr(state.view) + repr(transcript)
    for index in range(transcript["position"] + 1):
        assert (await owner.get("/api/media", session="s", id=f"{index}-0")).status == 404


@pytest.mark.parametrize("field", ["results", "errors", "deny", "files"])
async def test_an_answer_passes_input_guardrails(start_paused_run, shop, field):
    guardrails = lw.Guardrails(input=[lambda text: "forbidden" not in text])
    owner, id = await start_paused_run(call("ask_user", question="?"), extensions=[guardrails])
    file = {"data": base64.b64encode(b"forbidden").decode(), "name": "a.txt"}
    await owner.post(RESUME, **{field: {id: [file] if field == "files" else "forbidden"}})
    [result] = await list_events(owner, "tool_result")
    assert "withheld" in result["text"] and not result["files"]


@pytest.mark.parametrize("route", ["resume", "decisions"])
async def test_an_answer_is_stored_masked_and_its_request_can_be_retried(
    start_paused_run, shop, route
):
    key, guardrails = "sk-" + "a1B2c3D4" * 4, lw.Guardrails(input=lw.redact_secrets)
    owner, id = await start_paused_run(call("ask_user", question="?"), extensions=[guardrails])
    for path in (f"{SESSION}/{route}", RESUME):
        assert (await owner.post(path, results={id: key})).status == 200
    assert key not in repr(await shop.agent.store.entries("s"))


@pytest.mark.parametrize(
    ("user", "body", "is_kept"),
    [
        ("u1", {}, True),
        ("u1", {"keep_pending": False}, False),
        ("admin", {}, False),
        ("admin", {"keep_pending": True}, True),
    ],
)
async def test_a_prompt_keeps_calls_that_its_sender_cannot_approve(
    multi_user_client, shop, user, body, is_kept
):
    sender, admin = map(multi_user_client.copy_for_user, (user, "admin"))
    [pending] = (await sender.post(RUNS, prompt="refund", session="s")).body["pending"]
    result = (await sender.post(RUNS, prompt="Any update?", session="s", **body)).body
    assert (result["status"], len(result["pending"])) == ("done", is_kept)
    assert len((await admin.get("/api/pending")).body) == is_kept
    if is_kept:
        for _ in range(2):
            result = (await admin.post(RESUME, approve=[pending["id"]])).body
            assert (result["output"], shop.refunds) == ("Done: Refunded $20.", [(17, 20)])
        assert (await list_events(sender, "tool_result"))[0]["reason"] == "kept"
        assert (await list_events(sender, "step"))[-2]["calls"][0]["restores"] == pending["call"]


async def test_a_rewind_closes_no_call_that_its_caller_cannot_decide(multi_user_client, shop):
    owner, admin = map(multi_user_client.copy_for_user, ("u1", "admin"))
    [pending] = (await owner.post(RUNS, prompt="refund", session="s")).body["pending"]
    assert (await owner.post(REWIND)).body["code"] == "pending"
    await owner.post(RUNS, prompt="Any update?", session="s", files=[FILE])
    assert (await owner.post(REWIND, turn_count=2)).body["code"] == "pending"
    assert (await owner.post(REWIND, turn_count=3)).status == 422
    removed_prompt = (await owner.post(REWIND)).body
    assert removed_prompt == {"prompt": "Any update?", "files": [FILE]}
    [event] = await list_events(owner, "rewound")
    assert (event["remaining_turn_count"], event["by"]) == (1, "u1")
    result = (await admin.post(RESUME, approve=[pending["id"]])).body
    assert result["output"] == "Done: Refunded $20."
    result = (await owner.post(RUNS, session="s", **removed_prompt)).body
    assert result["output"] == "You said: Any update?"


async def test_imported_history_is_one_event_with_its_files(client, shop):
    text_file = lw.Media(b"<script></script>", "a.html")
    history = [lw.Prompt("a", (lw.Media(PNG),)), lw.Reply(()), lw.Prompt("b", (text_file,))]
    await shop.agent.run("c", session="s", history=history)
    [imported] = await list_events(client, "imported")
    assert [event["type"] for event in imported["events"]] == ["prompt", "step", "prompt"]
    query = {"session": "s", "id": imported["events"][2]["files"][0]["id"]}
    async with client.request("GET", "/api/media", params=query) as response:
        assert (response.content_type, await response.read()) == ("text/plain", text_file.data)
        assert response.content_disposition.type == "attachment"


async def test_only_operators_see_imported_system_messages(multi_user_client, shop):
    history = [lw.Prompt("Secret.", (lw.Media(PNG),), source="system")]
    await shop.agent.replace(instructions="").run("a", session="s", user="u1", history=history)
    admin, owner = map(multi_user_client.copy_for_user, ("admin", "u1"))
    [event] = (await list_events(admin, "imported"))[0]["events"]
    assert (await owner.get("/api/media", session="s", id=event["files"][0]["id"])).status == 404
    assert (await list_events(owner, "imported"))[0]["events"] == []


async def test_partial_output_is_streamed(start_server, shop):
    class PartialModel(ScriptedModel):
        async def reply(self, request):
            request.emit(PartialOutputEvent({"title": "A"}))
            await shop.reply_released.wait()
            return await super().reply(replace(request, emit=None))

    client = await start_server(shop.agent.replace(model=PartialModel("Done.")))
    async with client.request("POST", RUNS, json=SLOW_STREAM) as response:
        stream = parse_events(response)
        assert (await read_until("partial_output", stream))[-1].data["output"] == {"title": "A"}
        shop.reply_released.set()
        assert [event.type async for event in stream] == ["text", "step", "result"]


async def test_a_guarded_answer_is_one_partial_output(start_server):
    model = ScriptedModel('{"value": ["a"]}')
    guardrails = lw.Guardrails(output=lambda text: text.replace('"a"', '"b"'))
    client = await start_server(lw.Agent(model, output_type=list[str], extensions=[guardrails]))
    async with client.request("POST", RUNS, json={"prompt": "a", "mode": "stream"}) as response:
        events = [event async for event in parse_events(response)]
    assert [event.data["output"] for event in events if event.type == "partial_output"] == [["b"]]


async def test_a_user_cannot_pass_text_to_a_sub_agent_unguarded(start_server):
    model = ScriptedModel(call("ask_user", question="Which?"), "Done.")
    clerk = lw.Agent(model, name="clerk", tools=questions())
    agent = lw.Agent(
        ScriptedModel(call("clerk", task="Ask."), "Done."),
        tools=[clerk.as_tool()],
        extensions=[lw.Guardrails(input=lambda text: "Forbidden" not in text)],
    )
    client = await start_server(agent, authenticate=authenticate_by_header)
    client = client.copy_for_user("u1")
    [pending] = (await agent.run("Go.", session="s", user="u1")).pending
    [child] = await agent.store.sessions(parent="s")
    assert (await client.post(f"/api/sessions/{child.id}/messages", text="Forbidden")).status == 403
    await client.post(RESUME, results={pending.id: "Forbidden"})
    assert model.requests[-1].messages[-1].text.startswith("A guardrail withheld the answer.")


async def test_a_different_answer_is_not_a_repeat_of_a_rewritten_one(start_paused_run):
    extensions = [lw.Guardrails(input=lambda text: text != "Blue")]
    owner, id = await start_paused_run(call("ask_user", question="?"), extensions=extensions)
    for answer, expected in [("Blue", 200), ("Blue", 200), ("Orange", 409)]:
        assert (await owner.post(RESUME, results={id: answer})).status == expected


async def test_different_arguments_are_not_a_repeat_of_masked_ones(start_server):
    pay = lw.tool(lambda note, usd: "Paid.", name="pay", needs_approval=True)
    model = ScriptedModel(call("pay", note="a", usd=1), "Done.")
    extensions = [lw.Guardrails(arguments=lw.redact_personal_data)]
    client = await start_server(lw.Agent(model, tools=[pay], extensions=extensions))
    [pending] = (await client.post(RUNS, prompt="a", session="s")).body["pending"]
    for usd, expected in [(5, 200), (5, 200), (9, 409)]:
        approve = {pending["id"]: {"note": "ann@shop.test", "usd": usd}}
        assert (await client.post(RESUME, approve=approve)).status == expected
    assert (await client.post(RESUME, approve=[pending["id"]])).status == 409


async def test_a_resume_responds_if_the_guard_of_its_answer_times_out(start_paused_run):
    async def wait_on_answer(text):
        await asyncio.sleep(60 if text == "slow" else 0)

    settings = {"extensions": [lw.Guardrails(input=wait_on_answer)], "budget": lw.Budget(seconds=2)}
    owner, id = await start_paused_run(call("ask_user", question="?"), **settings)
    result = (await asyncio.wait_for(owner.post(RESUME, results={id: "slow"}), 20)).body
    assert (result["reason"], result["pending"][0]["id"]) == ("seconds", id)
    assert (await owner.post(RESUME, results={id: "Blue"})).body["status"] == "done"
