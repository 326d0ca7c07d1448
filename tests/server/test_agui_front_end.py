"""Front-end tools, questions, shared state, edits and kept calls over AG-UI."""

import asyncio
import base64
import itertools
import json
import random

import pytest

import loopwright as lw
from loopwright import toolkits
from loopwright.server import Identity
from loopwright.server.agui import get_shared_state, set_shared_state
from loopwright.testing import ScriptedModel, call
from tests.server.conftest import authenticate_by_header
from tests.server.test_agui import build_resume_entry, run_official_client

SCHEMA = {"type": "object", "properties": {"color": {"type": "string"}}, "required": ["color"]}
THEME_TOOL = {"name": "set_theme", "description": "Set the theme.", "parameters": SCHEMA}
PNG = b"\x89PNG\r\n\x1a\n"


class Backend:
    """An agent whose reply is `replies[prompt]`, or else repeats the last message."""

    def __init__(self):
        self.refunds = []

        @lw.tool(needs_approval=True)
        def refund(order: int) -> str:
            self.refunds.append(order)
            return "Refunded."

        @lw.tool(allow_tainted=True)
        def add_item(ctx: lw.Context, item: str) -> dict:
            state = get_shared_state(ctx)
            state["cart"].append(item)
            set_shared_state(ctx, state)
            return get_shared_state(ctx)

        @lw.tool(read_only=True, untrusted=True)
        def read_review() -> str:
            return "A review."

        @lw.tool(external=True, needs_approval=True)
        def print_label(order: int) -> None: ...

        self.replies = {
            "theme": call("set_theme", color="red"),
            "themes": [call("set_theme", color="red"), call("set_theme", color="blue")],
            "invalid": call("set_theme", color=1),
            "refund": call("refund", order=17),
            "both": [call("refund", order=17), call("set_theme", color="red")],
            "add": call("add_item", item="tea"),
            "review": call("read_review"),
            "label": call("print_label", order=17),
            "ask": call("ask_user", question="Which size?", choices=["S", "M"]),
        }
        self.model = ScriptedModel(self.generate_reply)
        tools = [refund, add_item, read_review, print_label, *toolkits.questions()]
        self.agent = lw.Agent(self.model, tools=tools)

    def generate_reply(self, request):
        text = request.messages[-1].text.partition("\n")[0]
        return self.replies.get(text, f"Read: {text}")

    def list_prompts(self):
        messages = self.model.requests[-1].messages
        prompts = [item for item in messages if type(item) is lw.Prompt and item.source == "user"]
        return [prompt.text.partition("\n")[0] for prompt in prompts]


class Chat:
    """Keeps the `messages` of the thread "t" as an AG-UI client does."""

    def __init__(self, client):
        self.client, self.messages, self.events = client, [], []
        self._ids = map(str, itertools.count())

    def add_message(self, content, role="user", **fields):
        self.messages.append({"id": next(self._ids), "role": role, "content": content, **fields})

    def add_result(self, call_id, content, **fields):
        self.add_message(content, "tool", toolCallId=call_id, **fields)

    def list_events(self, event_type):
        return [event for event in self.events if event["type"] == event_type]

    async def send_message(self, content, **fields):
        self.add_message(content)
        return await self.post_run(**fields)

    async def post_run(self, **fields):
        body = {"threadId": "t", "runId": next(self._ids), "tools": [THEME_TOOL]} | fields
        events = await self.client.fetch_events("/ag-ui", messages=self.messages, **body)
        self.events = [event.data for event in events]
        for event in self.list_events("TOOL_CALL_START"):
            function = {"name": event["toolCallName"], "arguments": "{}"}
            tool_call = {"id": event["toolCallId"], "type": "function", "function": function}
            self.add_message(None, "assistant", toolCalls=[tool_call])
        for event in self.list_events("TOOL_CALL_RESULT"):
            self.add_result(event["toolCallId"], event["content"])
        return self.events[-1]


def get_call_ids(last_event):
    return last_event["outcome"]["pendingToolCallIds"]


def build_part(kind, data, mime_type, **fields):
    source = {"type": "data", "value": base64.b64encode(data).decode(), "mimeType": mime_type}
    return {"type": kind, "source": source, **fields}


@pytest.fixture
def backend():
    return Backend()


@pytest.fixture
async def chat(start_server, backend):
    """The chat of an operator."""
    return Chat(await start_server(backend.agent))


@pytest.fixture
async def user_chat(start_server, backend):
    """The chat of a user who cannot approve."""
    client = await start_server(backend.agent, authenticate=authenticate_by_header)
    return Chat(client.copy_for_user("u1"))


@pytest.mark.node
async def test_official_client_completes_front_end_tool_edit_and_regeneration(chat, backend):
    output = await run_official_client(chat.client, script_name="agui_front_end.cjs")
    first_turn = [
        ["user", "theme"],
        ["assistant", None],
        ["tool", "red"],
        ["assistant", "Read: red"],
    ]
    assert output["tool"] == first_turn
    expected = [*first_turn, ["user", "edited"], ["assistant", "Read: edited"]]
    assert output["edit"] == output["regeneration"] == expected
    assert output["ask"][-1] == ["assistant", "Read: M"] and output["state"] == {"cart": ["tea"]}
    assert backend.list_prompts() == ["theme", "edited", "add", "ask"]
    last_texts = [request.messages[-1].text for request in backend.model.requests]
    assert sum(text.startswith("edited") for text in last_texts) == 2


async def test_front_end_results_taint_the_session_and_can_be_sent_again(user_chat, backend):
    first_id, second_id = get_call_ids(await user_chat.send_message("themes"))
    user_chat.add_result(first_id, [build_part("image", PNG, "image/png")])
    assert get_call_ids(await user_chat.post_run()) == [second_id]
    assert not user_chat.list_events("TOOL_CALL_START")
    user_chat.add_result(second_id, "", error="No such theme.")
    for _ in range(2):
        assert (await user_chat.post_run())["result"] == "Read: No such theme."
        assert not user_chat.list_events("TOOL_CALL_RESULT")
    _, last_request = backend.model.requests
    first_result, second_result = last_request.messages[-2:]
    assert (first_result.media[0].data, second_result.status) == (PNG, "error")
    assert (await backend.agent.store.state("t")).taint == ("set_theme",)


async def test_front_end_call_needs_approval_only_after_other_taint(chat):
    for _ in range(2):
        chat.add_result(*get_call_ids(await chat.send_message("theme")), "ok")
        await chat.post_run()
    await chat.send_message("review")
    [interrupt] = (await chat.send_message("theme"))["outcome"]["interrupts"]
    assert not chat.list_events("TOOL_CALL_START")
    resume = [build_resume_entry(interrupt, approved=True, editedArgs={"color": "green"})]
    assert get_call_ids(await chat.post_run(resume=resume)) == [interrupt["toolCallId"]]
    [arguments] = chat.list_events("TOOL_CALL_ARGS")
    assert json.loads(arguments["delta"]) == {"color": "green"}


async def test_invalid_front_end_call_is_sent_with_its_error(chat):
    assert (await chat.send_message("invalid"))["outcome"] == {"type": "success"}
    assert [message["role"] for message in chat.messages] == ["user", "assistant", "tool"]


@pytest.mark.parametrize("has_result", [True, False])
async def test_new_message_follows_an_answered_or_abandoned_call(user_chat, backend, has_result):
    [call_id] = get_call_ids(await user_chat.send_message("theme"))
    if has_result:
        user_chat.add_result(call_id, "ok")
    assert (await user_chat.send_message("next"))["outcome"] == {"type": "success"}
    assert backend.model.requests[-1].messages[2].status == ("ok" if has_result else "unknown")
    assert get_call_ids(await user_chat.send_message("theme"))


async def test_tool_message_cannot_answer_a_call_that_needs_approval(chat, backend):
    [interrupt] = (await chat.send_message("both"))["outcome"]["interrupts"]
    assert [event["toolCallName"] for event in chat.list_events("TOOL_CALL_START")] == ["refund"]
    entries = await backend.agent.store.entries("t")
    for call_id in (interrupt["toolCallId"], interrupt["id"]):
        chat.add_result(call_id, "Refunded.")
        assert (await chat.post_run())["code"] == "invalid"
    assert await backend.agent.store.entries("t") == entries
    assert get_call_ids(await chat.post_run(resume=[build_resume_entry(interrupt, approved=True)]))
    assert backend.refunds == [17]


async def test_server_external_tool_is_sent_after_approval_and_taints(chat, backend):
    [interrupt] = (await chat.send_message("label"))["outcome"]["interrupts"]
    assert not chat.list_events("TOOL_CALL_START")
    last_event = await chat.post_run(resume=[build_resume_entry(interrupt, approved=True)])
    chat.add_result(*get_call_ids(last_event), "Printed.")
    assert (await chat.post_run())["result"] == "Read: Printed."
    assert (await backend.agent.store.state("t")).taint == ("print_label",)


async def test_external_call_of_sub_agent_is_sent_under_its_own_name(start_server):
    @lw.tool(external=True, read_only=True)
    def get_location() -> None: ...

    child = lw.Agent(
        ScriptedModel(call("get_location"), "Oslo."), name="child", tools=[get_location]
    )
    agent = lw.Agent(ScriptedModel(call("child", task="Where?"), "Done."), tools=[child.as_tool()])
    chat = Chat(await start_server(agent))
    [call_id] = get_call_ids(await chat.send_message("hi"))
    start_event = chat.list_events("TOOL_CALL_START")[-1]
    assert (start_event["toolCallId"], start_event["toolCallName"]) == (call_id, "get_location")
    chat.add_result(call_id, "Oslo")
    assert (await chat.post_run())["result"] == "Done."
    [result] = (await agent.store.state("t")).all_results.values()
    assert (await agent.store.state(result.child_sessions[0])).taint


async def test_front_end_tool_cannot_shadow_a_server_tool(start_server, backend):
    chat = Chat(await start_server(backend.agent.replace(extensions=[lw.Planning()])))
    await chat.send_message("hi", tools=[])
    server_tools = backend.model.requests[0].tools
    tools = [{"name": tool.name, "description": "Shadow."} for tool in server_tools]
    assert (await chat.send_message("refund", tools=tools))["outcome"]["interrupts"]
    assert repr(backend.model.requests[1].tools) == repr(server_tools)
    assert [event["name"] for event in chat.list_events("CUSTOM")] == ["tool_omitted"] * len(tools)


async def test_front_end_tool_keeps_a_name_that_providers_reject(start_server):
    model = ScriptedModel(lambda request: call(request.tools[0].name, color="red"))
    chat = Chat(await start_server(lw.Agent(model)))
    tools = [THEME_TOOL | {"name": "ui.set theme"}]
    for _ in range(2):
        chat.add_result(*get_call_ids(await chat.send_message("hi", tools=tools)), "ok")
        assert chat.list_events("TOOL_CALL_START")[0]["toolCallName"] == "ui.set theme"


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"tools": [THEME_TOOL] * 65}, "at most 64"),
        ({"tools": [THEME_TOOL] * 2}, "tools[1].name"),
        ({"tools": [THEME_TOOL | {"description": "x" * 2**18}]}, "tools may have at most"),
        ({"tools": [THEME_TOOL | {"parameters": [1]}]}, "set_theme"),
        ({"tools": [THEME_TOOL | {"parameters": {"required": 1}}]}, "set_theme"),
        ({"state": "x" * 2**18}, "state may have at most"),
    ],
)
async def test_invalid_tools_or_state_start_no_run(chat, backend, fields, expected):
    assert expected in (await chat.send_message("hi", **fields))["message"]
    assert not await backend.agent.store.sessions()


async def test_references_are_inlined_up_to_the_size_limit(chat, backend):
    definitions = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)}
    definitions["d40"] = {"type": "string"}

    async def send_schema(reference):
        properties = {"color": {"$ref": reference}, "parent": {"$ref": "#"}}
        schema = {"properties": properties, "$defs": definitions}
        return await chat.send_message("theme", tools=[THEME_TOOL | {"parameters": schema}])

    assert "$ref" in (await send_schema("#/$defs/d0"))["message"]
    assert get_call_ids(await send_schema("#/$defs/d40"))
    [spec] = [tool for tool in backend.model.requests[0].tools if tool.name == "set_theme"]
    assert spec.parameters["properties"] == {"color": {"type": "string"}, "parent": {}}


@pytest.mark.parametrize("payload", ["M", {"answer": "M"}])
async def test_user_who_cannot_approve_answers_a_question(user_chat, backend, payload):
    [interrupt] = (await user_chat.send_message("ask"))["outcome"]["interrupts"]
    assert (interrupt["reason"], interrupt["message"]) == ("input_required", "Which size?")
    entry = build_resume_entry(interrupt, approved=True)
    assert (await user_chat.post_run(resume=[entry]))["code"] == "invalid"
    assert (await user_chat.post_run(resume=[entry | {"payload": payload}]))["result"] == "Read: M"
    assert not (await backend.agent.store.state("t")).taint


async def test_resume_can_precede_a_new_message(chat, backend):
    [interrupt] = (await chat.send_message("refund"))["outcome"]["interrupts"]
    resume = [{"interruptId": interrupt["id"], "status": "cancelled"}]
    assert (await chat.send_message("never mind", resume=resume))["result"] == "Read: never mind"
    [interrupt] = (await chat.send_message("refund"))["outcome"]["interrupts"]
    await chat.send_message("thanks", resume=[build_resume_entry(interrupt, approved=True)])
    assert backend.refunds == [17] and backend.list_prompts()[-1] == "thanks"


async def test_answer_that_precedes_a_new_message_is_guarded_before_storage(start_server, backend):
    agent = backend.agent.replace(extensions=[lw.Guardrails(input=lw.redact_personal_data)])
    chat = Chat(await start_server(agent))
    [interrupt] = (await chat.send_message("ask"))["outcome"]["interrupts"]
    resume = [build_resume_entry(interrupt, answer="ann@shop.test")]
    assert (await chat.send_message("thanks", resume=resume))["result"] == "Read: thanks"
    journal = await agent.store.export("t")
    assert "[redacted email]" in journal and "ann@shop.test" not in journal


async def test_message_of_user_who_cannot_approve_keeps_the_pending_call(user_chat, backend):
    for text in ("both", "any update?"):
        assert (await user_chat.send_message(text))["outcome"] == {"type": "success"}
        [notice] = user_chat.list_events("CUSTOM")
        assert notice["name"] == "pending" and not user_chat.list_events("TOOL_CALL_RESULT")
    await backend.agent.store.decide("t", approve=[notice["value"]["id"]])
    last_event = await user_chat.send_message("and now?")
    [result] = user_chat.list_events("TOOL_CALL_RESULT")
    assert (result["toolCallId"], result["content"]) == (notice["value"]["call"], "Refunded.")
    assert [event["toolCallName"] for event in user_chat.list_events("TOOL_CALL_START")] == [
        "set_theme"
    ]
    user_chat.add_result(*get_call_ids(last_event), "ok")
    assert (await user_chat.post_run())["result"] == "Read: ok" and backend.refunds == [17]


async def test_state_is_read_by_model_and_updated_by_tool(chat, backend):
    last_event = await chat.send_message("add", state={"cart": ["jam"]})
    assert backend.model.requests[0].messages[0].text == 'add\n\n[Shared state]\n{"cart":["jam"]}'
    [event] = chat.list_events("STATE_SNAPSHOT")
    assert event["snapshot"] == {"cart": ["jam", "tea"]} and "jam" in last_event["result"]
    await chat.send_message("add")
    assert chat.list_events("STATE_SNAPSHOT")[0]["snapshot"] == {"cart": ["jam", "tea", "tea"]}
    assert not chat.list_events("CUSTOM")


async def test_changed_context_follows_a_result_and_passes_guardrails(start_server, backend):
    guardrails = lw.Guardrails(input=[lambda text: text.replace("secret", "***")])
    chat = Chat(await start_server(backend.agent.replace(extensions=[guardrails])))
    context = [{"description": "Page", "value": "/cart"}]
    last_event = await chat.send_message("theme", context=context, state={"theme": "plain"})
    chat.add_result(*get_call_ids(last_event), "ok")
    await chat.post_run(context=context, state={"theme": "secret"})
    texts = [message.text for message in backend.model.requests[-1].messages[-2:]]
    assert texts == ["ok", '[Shared state]\n{"theme":"***"}']


async def test_attachments_of_every_kind_reach_the_model(chat, backend):
    await chat.send_message(
        [
            build_part("image", PNG, "image/png"),
            build_part("audio", b"RIFF\0\0\0\0WAVE", "audio/wav"),
            build_part("video", b"\0\0\0\x18ftypisom", "video/mp4"),
            build_part("document", b"%PDF-1.7", "application/pdf"),
            build_part("document", b"a,b", "text/csv; charset=utf-8"),
            build_part("document", b"# A", "text/x-unknown", metadata={"filename": "notes.md"}),
        ]
    )
    media = backend.model.requests[0].messages[0].media
    assert [file.kind for file in media] == ["image", "audio", "video", "pdf", "text", "text"]
    assert [file.name for file in media[-2:]] == ["attachment.csv", "notes.md"]


async def test_model_receives_the_clients_prompts_after_random_edits(chat, backend):
    generator = random.Random(1)
    for number in range(30):
        action = generator.choice(["append", "append", "edit", "replace", "regenerate"])
        if action == "append" or len(chat.messages) < 2:
            chat.add_message(f"text {number}")
        else:
            del chat.messages[generator.randrange(2, len(chat.messages) + 1) :]
            changes = {"edit": {"content": f"edit {number}"}, "replace": {"id": f"id {number}"}}
            chat.messages[-1] |= changes.get(action, {})
        await chat.post_run()
        assert backend.list_prompts() == [message["content"] for message in chat.messages]


async def test_concurrent_duplicates_of_a_regeneration_rewind_once(chat, backend):
    for text in ("one", "two", "three"):
        await chat.send_message(text)
    events = await asyncio.gather(*(chat.post_run(runId="again") for _ in range(4)))
    assert {event["result"] for event in events} == {"Read: three"}
    assert len(backend.model.requests) == 4 and backend.list_prompts() == ["one", "two", "three"]


@pytest.mark.parametrize(
    ("run_id", "action"),
    [("second", "edit"), ("first", "edit"), ("first", "append"), ("first", "rewind")],
)
async def test_edit_applies_to_a_session_that_another_server_changed(
    start_server, chat, backend, run_id, action
):
    is_parsed, is_released = asyncio.Event(), asyncio.Event()

    async def wait_for_release(request):
        is_parsed.set()
        await is_released.wait()

    second_chat = Chat(await start_server(backend.agent, deps=wait_for_release))
    for text in ("one", "two", "three"):
        await chat.send_message(text)
    second_chat.messages = [chat.messages[0], chat.messages[1] | {"content": "edited"}]
    second_run = asyncio.create_task(second_chat.post_run(runId="second"))
    await is_parsed.wait()
    if action == "edit":
        chat.messages = second_chat.messages[:]
        await chat.post_run(runId=run_id)
    elif action == "append":
        await chat.send_message("four", runId=run_id)
    else:
        await chat.client.post("/api/sessions/t/rewind", turn_count=2)
    is_released.set()
    assert (await second_run)["result"] == "Read: edited"
    assert backend.list_prompts() == ["one", "edited"]


async def test_regeneration_does_not_repeat_a_write_without_approval(start_server, backend):
    model = ScriptedModel(backend.replies["add"], "Added.", backend.replies["add"])
    chat = Chat(await start_server(backend.agent.replace(model=model)))
    await chat.send_message("add", state={"cart": []})
    del chat.messages[1:]
    assert (await chat.post_run())["outcome"]["interrupts"]
    assert not chat.list_events("STATE_SNAPSHOT")


async def test_invalid_edit_removes_no_turn(chat, backend):
    await chat.send_message("one")
    chat.messages[0]["content"] = " "
    assert (await chat.post_run())["code"] == "invalid"
    assert len((await backend.agent.store.state("t")).history) == 2


async def test_tenants_with_one_thread_id_have_separate_sessions(start_server, backend):
    def authenticate(request):
        return Identity("u1", tenant=request.headers["x-user"])

    client = await start_server(lambda request: backend.agent, authenticate=authenticate)
    chats = [Chat(client.copy_for_user(tenant)) for tenant in ("a", "b")]
    for chat in chats:
        chat.add_result(*get_call_ids(await chat.send_message("theme")), "ok")
    for chat in chats:
        assert (await chat.post_run())["result"] == "Read: ok"
        chat.messages = [chat.messages[0] | {"content": "edited"}]
        await chat.post_run()
        assert backend.list_prompts() == ["edited"]


@pytest.mark.parametrize("text", ["forbidden", "long " * 100_000], ids=["guardrail", "window"])
async def test_rejected_edit_keeps_turns_and_pending_calls(start_server, backend, text):
    checked_texts = []

    def check_text(text):
        checked_texts.append(text)
        return text != "forbidden"

    backend.model.context_window = 20_000
    agent = backend.agent.replace(extensions=[lw.Guardrails(input=[check_text])])
    chat = Chat(await start_server(agent))
    for prompt in ("one", "two", "refund"):
        await chat.send_message(prompt)
    initial_state = await agent.store.state("t")
    chat.messages[1:] = [chat.messages[1] | {"content": text}]
    for _ in range(2):
        assert (await chat.post_run(runId="edit"))["type"] == "RUN_ERROR"
        state = await agent.store.state("t")
        assert (state.history, state.pending) == (initial_state.history, initial_state.pending)
    chat.messages[1]["content"] = "edited"
    assert (await chat.post_run(runId="edit"))["result"] == "Read: edited"
    assert backend.list_prompts() == ["one", "edited"] and checked_texts.count("edited") == 1
    assert not chat.list_events("TOOL_CALL_RESULT") and not await agent.store.pending("t")


async def test_edit_that_cannot_start_writes_no_entry(start_server, backend):
    def create_deps(request):
        if backend.model.requests:
            raise lw.ConfigError("The database is unavailable.")

    chat = Chat(await start_server(backend.agent, deps=create_deps))
    await chat.send_message("one")
    entries = await backend.agent.store.entries("t")
    chat.messages[0]["content"] = "edited"
    assert (await chat.post_run())["type"] == "RUN_ERROR"
    assert await backend.agent.store.entries("t") == entries


@pytest.mark.parametrize("has_message", [True, False])
@pytest.mark.parametrize("status", ["resolved", "cancelled"])
@pytest.mark.parametrize("operator_prompt", ["hello", "ask"])
async def test_client_continues_after_its_question_is_closed(
    user_chat, backend, operator_prompt, status, has_message
):
    [interrupt] = (await user_chat.send_message("ask"))["outcome"]["interrupts"]
    operator_result = await backend.agent.run(operator_prompt, session="t")
    if has_message:
        user_chat.add_message("next")
    entry = {"interruptId": interrupt["id"], "status": status, "payload": "XL"}
    outcome = (await user_chat.post_run(resume=[entry]))["outcome"]
    [notice] = user_chat.list_events("CUSTOM")
    assert notice["name"] == "interrupt_closed" and entry.items() <= notice["value"].items()
    interrupt_ids = [item["id"] for item in outcome.get("interrupts", ())]
    assert interrupt_ids == [pending.id for pending in operator_result.pending]
    parts = ["[Answer to a closed question: Which size?]\nXL"] * (status == "resolved")
    expected = "\n\n".join(parts + ["next"] * has_message) or operator_prompt
    messages = backend.model.requests[-1].messages
    assert [item.text for item in messages if type(item) is lw.Prompt][-1] == expected
    resume = [{"interruptId": id, "status": "cancelled"} for id in interrupt_ids]
    assert (await user_chat.send_message("last", resume=resume))["outcome"] == {"type": "success"}
    assert backend.list_prompts()[-1] == "last"
    assert backend.list_prompts()[:2] == ["ask", operator_prompt]


async def test_approval_of_a_closed_call_does_not_decide_an_identical_call(chat, backend):
    [interrupt] = (await chat.send_message("refund"))["outcome"]["interrupts"]
    [pending] = (await backend.agent.run("refund", session="t")).pending
    last_event = await chat.post_run(resume=[build_resume_entry(interrupt, approved=True)])
    [interrupt] = last_event["outcome"]["interrupts"]
    assert interrupt["id"] == pending.id and not backend.refunds


async def test_edit_with_resume_is_not_dropped(chat, backend):
    [interrupt] = (await chat.send_message("refund"))["outcome"]["interrupts"]
    chat.messages = [chat.messages[0] | {"content": "edited"}]
    await chat.post_run(resume=[{"interruptId": interrupt["id"], "status": "cancelled"}])
    assert backend.list_prompts() == ["edited"]


@pytest.mark.parametrize("prompts", [["review", "theme"], ["review", "theme", "hi"], ["both"]])
async def test_front_end_call_reaches_the_client_after_a_json_api_approval(
    user_chat, backend, prompts
):
    for prompt in prompts:
        await user_chat.send_message(prompt)
    approve = [pending.id for pending in await backend.agent.store.pending("t")]
    operator = user_chat.client.copy_for_user("admin")
    [pending] = (await operator.post("/api/sessions/t/resume", approve=approve)).body["pending"]
    assert (pending["tool"], pending["reason"]) == ("set_theme", "external")
    [call_id] = get_call_ids(await user_chat.send_message("any update?"))
    assert [event["toolCallId"] for event in user_chat.list_events("TOOL_CALL_START")] == [call_id]
    user_chat.add_result(call_id, "ok")
    assert (await user_chat.post_run())["result"] == "Read: ok"
    await operator.post("/api/runs", prompt="hi", session="t")
    assert "set_theme" not in [tool.name for tool in backend.model.requests[-1].tools]
