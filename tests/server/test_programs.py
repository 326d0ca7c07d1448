"""Programs in the HTTP API and AG-UI."""

import pytest

import loopwright as lw
from loopwright.testing import ScriptedModel, call
from tests.server.conftest import authenticate_by_header
from tests.server.serving import RUNS
from tests.server.test_agui import build_resume_entry, build_user_message, post_run
from tests.server.test_redaction import EXCEPTION_TEXT, find_order, read_session
from tests.support.programs import Shop

PROGRAM = "order = await get_order(id=20)\nawait refund(id=20, usd=order['usd'])"


async def test_the_api_lists_a_program_and_only_its_current_pending_calls(start_server):
    client = await start_server(Shop().build_agent(PROGRAM))
    events = await client.fetch_events(RUNS, prompt="Go", session="s", mode="stream")
    [pending] = events[-1].data["pending"]
    assert (pending["tool"], pending["from_program"]) == ("refund", True)
    transcript = (await client.get("/api/sessions/s")).body
    [child] = transcript["children"]
    assert (child["call"], transcript["info"]["steps"]) == (pending["call"], 1)

    path = f"/api/sessions/{child['info']['id']}"
    program = (await client.get(path)).body
    events = [item["event"] for item in program["events"]]
    assert events[0]["is_program"] and events[1]["text"] == PROGRAM
    calls = [call["name"] for event in events for call in event.get("calls", ())]
    assert calls == ["get_order", "refund"]
    assert [item["id"] for item in program["pending"]] == [pending["id"]]
    await client.post(RUNS, prompt="Never mind", session="s")
    assert (await client.get(path)).body["pending"] == []


async def test_an_inner_approval_is_an_interrupt_on_the_program_call(start_server):
    shop = Shop()
    client = await start_server(shop.build_agent(PROGRAM))
    [interrupt] = (await post_run(client, "1", build_user_message("Go")))["outcome"]["interrupts"]
    pending = interrupt["metadata"]["loopwright"]
    assert (interrupt["message"], interrupt["toolCallId"]) == ("Run refund?", pending["call"])
    assert pending["from_program"] and pending["arguments"] == {"id": 20, "usd": 200}
    event = await post_run(client, "2", resume=[build_resume_entry(interrupt, approved=True)])
    assert (event["result"], shop.writes) == ("123", [(20, 200)])


@pytest.mark.parametrize(
    "program", ["await find_order()", "await refund(id=1)\nawait find_order()"]
)
async def test_exception_text_in_a_program_is_sent_only_to_operators(start_server, program):
    agent = Shop().build_agent(tools=[find_order])
    agent = agent.replace(model=ScriptedModel(call("run_code", code=program), "Done."))
    server = await start_server(agent, authenticate=authenticate_by_header)
    user = server.copy_for_user("u1")
    events = await user.fetch_events(RUNS, prompt="Go", session="s", mode="stream")
    fork = (await user.post("/api/sessions/s/fork")).body["id"]
    assert EXCEPTION_TEXT not in str([events, await read_session(user, "s")])
    assert EXCEPTION_TEXT not in await read_session(user, fork)
    assert EXCEPTION_TEXT in await read_session(server.copy_for_user("admin"), "s")


async def test_a_program_session_hides_printed_exception_text(start_server):
    program = "try:\n    await find_order()\nexcept RuntimeError as error:\n    print(error)"
    agent = Shop().build_agent(program, tools=[find_order])
    server = await start_server(agent, authenticate=authenticate_by_header)
    user = server.copy_for_user("u1")
    await user.post(RUNS, prompt="Go", session="s")
    [info] = await agent.store.sessions(parent="s")
    transcript = (await user.get("/api/sessions/s")).body
    results = [item for item in transcript["events"] if item["event"]["type"] == "tool_result"]
    assert results and EXCEPTION_TEXT not in str(results)
    assert EXCEPTION_TEXT not in await read_session(user, info.id)
    assert EXCEPTION_TEXT in await read_session(server.copy_for_user("admin"), info.id)


async def test_unscreened_program_output_is_hidden_from_users(start_server):
    guardrails = lw.Guardrails(output=[lambda text: True])
    agent = Shop().build_agent("await get_order(id=1)", extensions=[guardrails])
    server = await start_server(agent, authenticate=authenticate_by_header)
    user = server.copy_for_user("u1")
    await user.post(RUNS, prompt="Go", session="s")
    [info] = await agent.store.sessions(parent="s")
    assert (await user.get("/api/sessions/s")).body["children"] == []
    assert (await user.get(f"/api/sessions/{info.id}")).status == 404
