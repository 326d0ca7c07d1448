import asyncio
import json
import socket
import subprocess
import sys
from functools import partial

import psutil
import pytest
import uvicorn
from mcp import Client
from mcp.server.mcpserver import Context, MCPServer

import loopwright as lw
from loopwright.extensions.mcp import connection, open_calls, pool
from loopwright.extensions.mcp.forms import build_response
from loopwright.history.replay import replay
from loopwright.testing import ScriptedModel, call
from tests.extensions.mcp.test_official_servers import build_npm_settings
from tests.support.processes import wait_until
from tests.support.scripts import get_tool_results

STATELESS = {"STATELESS": "1"}
each_protocol = pytest.mark.parametrize("env", [{}, STATELESS], ids=["handshake", "stateless"])
each_lost_call = pytest.mark.parametrize(
    "env", [{}, STATELESS | {"EPHEMERAL": "1"}], ids=["handshake", "stateless"]
)


def build_form(message="How many?", **fields):
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    return {"message": message, "requestedSchema": schema}


SEATS = build_form(seats={"type": "integer", "minimum": 1})
NAME = build_form("Who?", name={"type": "string"})
TWO_SEATS = {"action": "accept", "content": {"seats": 2}}


def build_servers(server, env, **settings):
    return lw.MCP({"a": server.build_settings(env, "asking_server.py", **settings)})


def build_agent(servers, *forms, tool="a__book", **settings):
    model = ScriptedModel(call(tool, forms=list(forms)), "Done.")
    return lw.Agent(model, extensions=[servers, *settings.pop("extensions", ())], **settings)


async def answer_question(agent, result, answer):
    [pending] = result.pending
    assert pending.reason == "question"
    return await agent.resume(result.session, results={pending.id: answer})


def get_responses(result):
    return json.loads(get_tool_results(result)[-1].text)


@each_protocol
async def test_answers_continue_an_approved_call_once_and_the_session_replays(server, env):
    async with build_servers(server, env, needs_approval=True) as servers:
        asked_reasons = []
        agent = build_agent(
            servers, SEATS, NAME, approver=lambda item: not asked_reasons.append(item.reason)
        )
        result = await agent.run("go", session="s")
        [pending] = result.pending
        assert pending.arguments["question"].startswith("The MCP server a asks: How many?")
        assert pending.sources == ("a__book",)
        with pytest.raises(lw.ConfigError, match="cannot be approved"):
            await agent.resume("s", approve=[pending])
        result = await answer_question(agent, result, "0")
        assert "seats" in result.pending[0].error
        result = await answer_question(agent, result, "2")
        result = await answer_question(agent, result, {"name": "Ann"})
        assert await replay(agent, "s") is None
    assert get_responses(result) == [TWO_SEATS, {"action": "accept", "content": {"name": "Ann"}}]
    assert (server.read_log(), asked_reasons) == (["start", "finish"], ["approval"])


@each_protocol
async def test_denial_declines_the_question(server, env):
    async with build_servers(server, env) as servers:
        agent = build_agent(servers, SEATS)
        result = await agent.resume("s", deny=(await agent.run("go", session="s")).pending)
    assert get_responses(result) == [{"action": "decline"}]


async def test_stateless_call_continues_after_a_restart_with_its_edited_arguments(server, tmp_path):
    store = f"sqlite:///{tmp_path}/runs.db"
    async with build_servers(server, STATELESS, needs_approval=True) as servers:
        agent = build_agent(servers, NAME, store=store)
        [pending] = (await agent.run("go", session="s")).pending
        result = await agent.resume("s", approve={pending.id: {"forms": [SEATS]}})
    async with build_servers(server, STATELESS, needs_approval=True) as servers:
        agent = lw.Agent(ScriptedModel("Done."), extensions=[servers], store=store)
        result = await answer_question(agent, result, 2)
    assert get_tool_results(result)[-1].text.endswith(json.dumps([TWO_SEATS]))
    assert server.read_log() == ["start", "finish"]


@each_lost_call
async def test_lost_write_restarts_only_after_an_approval_and_reuses_the_answer(server, env):
    async with build_servers(server, env) as servers:
        agent = build_agent(servers, SEATS, approver=lambda _: True)
        result = await agent.run("go", session="s")
        await servers.close()
        [pending] = (await answer_question(agent, result, "2")).pending
        assert (pending.reason, server.read_log()) == ("interrupted", ["start"])
        assert "cannot continue" in pending.preview
        result = await agent.resume("s", approve=[pending])
        assert await replay(agent, "s") is None
    assert (get_responses(result), server.read_log()) == ([TWO_SEATS], ["start", "start", "finish"])


@each_lost_call
async def test_lost_read_restarts_by_itself(server, env):
    async with build_servers(server, env) as servers:
        agent = build_agent(servers, SEATS, tool="a__look")
        result = await agent.run("go", session="s")
        await servers.close()
        assert get_responses(await answer_question(agent, result, "2")) == [TWO_SEATS]


@each_protocol
async def test_server_crash_after_the_answer_is_an_unknown_outcome(server, env):
    write = call("a__book", forms=[SEATS], crash=True)
    async with build_servers(server, env) as servers:
        agent = lw.Agent(ScriptedModel(write, write), extensions=[servers])
        result = await answer_question(agent, await agent.run("go", session="s"), "2")
    assert (result.pending[0].reason, server.read_log()) == ("interrupted", ["start", "finish"])


async def test_new_prompt_leaves_an_unanswered_write_unknown(server):
    write = call("a__book", forms=[SEATS])
    async with build_servers(server, STATELESS) as servers:
        agent = lw.Agent(ScriptedModel(write, write), extensions=[servers])
        await agent.run("go", session="s")
        assert await replay(agent, "s") is None
        [pending] = (await agent.run("again", session="s")).pending
    assert (pending.reason, server.read_log()) == ("interrupted", ["start"])


@each_protocol
@pytest.mark.parametrize("caller", ["sub-agent", "program"])
async def test_nested_call_asks_through_the_top_level_session(server, env, caller):
    async with build_servers(server, env) as servers:
        if caller == "program":
            model = ScriptedModel(call("run_code", code=f"await a__book(forms=[{SEATS}])"), "Done.")
            agent = lw.Agent(model, extensions=[servers, lw.CodeMode()])
        else:
            tool = build_agent(servers, SEATS, name="clerk").as_tool()
            agent = lw.Agent(ScriptedModel(call("clerk", task="Book"), "Done."), tools=[tool])
        result = await answer_question(agent, await agent.run("go", session="s"), "2")
    assert (result.output, get_tool_results(result)[0].status) == ("Done.", "ok")
    assert server.read_log() == ["start", "finish"]


def test_open_request_outlives_the_event_loop_of_its_run(server):
    servers = build_servers(server, {})
    agent = build_agent(servers, SEATS)
    result = asyncio.run(agent.run("go", session="s"))
    result = asyncio.run(answer_question(agent, result, "2"))
    asyncio.run(servers.close())
    assert get_responses(result) == [TWO_SEATS]


async def test_question_that_may_belong_to_another_session_is_refused(server):
    async with build_servers(server, {}) as servers:
        other_run = asyncio.ensure_future(build_agent(servers, tool="a__wait").run("go"))
        await wait_until(server.read_log)
        result = await build_agent(servers, SEATS).run("go")
        other_run.cancel()
        await asyncio.wait([other_run])
    assert "only open request" in get_responses(result)[0]["message"]


async def cancel_delayed_call(server, servers, *forms):
    task = asyncio.ensure_future(build_agent(servers, *forms, tool="a__wait").run("go", user="ann"))
    await wait_until(server.read_log)
    task.cancel()
    await asyncio.wait([task])


async def test_late_question_of_a_cancelled_call_reaches_no_other_call(server):
    async with build_servers(server, {}) as servers:
        await cancel_delayed_call(server, servers, NAME)
        model = ScriptedModel(call("a__book", forms=[SEATS], after_delayed=True), "Done.")
        result = await lw.Agent(model, extensions=[servers]).run("go", user="bob")
    assert not result.pending
    assert "timed out or was cancelled" in get_responses(result)[0]["message"]


async def test_question_of_a_call_that_ends_at_once_reaches_no_other_call(server):
    async with build_servers(server, {}) as servers:
        await cancel_delayed_call(server, servers, NAME)
        write = call("a__book", forms=[SEATS], after_delayed=True, end_delayed=True)
        result = await lw.Agent(ScriptedModel(write, "Done."), extensions=[servers]).run("go")
    assert not any("Who?" in item.arguments["question"] for item in result.pending)


async def test_questions_work_again_after_a_cancelled_call_that_gets_no_response(server):
    async with build_servers(server, {}) as servers:
        await cancel_delayed_call(server, servers)
        assert not (await build_agent(servers, SEATS).run("go")).pending
        agent = build_agent(servers, SEATS)
        result = await answer_question(agent, await agent.run("go", session="s"), "2")
    assert get_responses(result) == [TWO_SEATS]


async def test_cancelled_call_with_a_response_does_not_block_questions(server):
    async with build_servers(server, {}) as servers:
        await cancel_delayed_call(server, servers)
        model = ScriptedModel(call("a__book", forms=[SEATS], after_delayed=True), "Done.")
        result = await lw.Agent(model, extensions=[servers]).run("go")
    assert result.pending[0].reason == "question"


def build_pid_agent(servers, *forms, tool="a__book"):
    model = ScriptedModel(call(tool, forms=list(forms), pid=True), "Done.")
    return lw.Agent(model, extensions=[servers])


async def test_waiting_call_keeps_its_process_and_later_calls_return_to_the_first(server):
    async with build_servers(server, {}, max_connections=4) as servers:
        [first_pid] = get_responses(await build_pid_agent(servers).run("go"))
        ann_agent, bob_agent = build_pid_agent(servers, NAME), build_pid_agent(servers, SEATS)
        ann_result = await ann_agent.run("go", session="ann")
        bob_result = await bob_agent.run("go", session="bob")
        assert "How many?" in bob_result.pending[0].arguments["question"]
        response, ann_pid = get_responses(await answer_question(ann_agent, ann_result, "Ann"))
        assert (response["content"], ann_pid) == ({"name": "Ann"}, first_pid)
        response, bob_pid = get_responses(await answer_question(bob_agent, bob_result, "2"))
        assert (response, bob_pid != first_pid) == (TWO_SEATS, True)
        assert get_responses(await build_pid_agent(servers).run("go")) == [first_pid]
    await wait_until(lambda: not psutil.pid_exists(bob_pid))


async def test_additional_connection_closes_when_idle_but_not_while_its_call_waits(
    server, monkeypatch
):
    monkeypatch.setattr(pool, "IDLE_TIMEOUT_SECONDS", 0.05)
    async with build_servers(server, {}, max_connections=4) as servers:
        await build_agent(servers, NAME).run("go")
        agent = build_pid_agent(servers, SEATS)
        result = await agent.run("go", session="s")
        await asyncio.sleep(0.2)
        _, pid = get_responses(await answer_question(agent, result, "2"))
        await wait_until(lambda: not psutil.pid_exists(pid))


async def test_crash_of_one_process_loses_only_its_own_question(server):
    async with build_servers(server, {}, max_connections=4) as servers:
        [first_pid] = get_responses(await build_pid_agent(servers).run("go"))
        agents = [build_agent(servers, SEATS) for _ in range(2)]
        lost_result = await agents[0].run("go", session="lost")
        other_result = await agents[1].run("go", session="other")
        wrapper = psutil.Process(first_pid).parent()
        psutil.Process(first_pid).kill()
        await wait_until(lambda: not wrapper.is_running())
        assert get_responses(await answer_question(agents[1], other_result, "2")) == [TWO_SEATS]
        [pending] = (await answer_question(agents[0], lost_result, "2")).pending
        assert pending.reason == "interrupted"
        assert get_responses(await agents[0].resume("lost", approve=[pending])) == [TWO_SEATS]


async def test_parallel_calls_get_their_own_questions(server):
    calls = [call("a__look", forms=[build_form(name, name={"type": "string"})]) for name in "xyz"]
    async with build_servers(server, {}, max_connections=3) as servers:
        agent = lw.Agent(ScriptedModel(calls, "Done."), extensions=[servers])
        pending = (await agent.run("go", session="s")).pending
        answers = {item.id: item.arguments["question"].splitlines()[0][-1] for item in pending}
        result = await agent.resume("s", results=answers)
    names = [json.loads(item.text)[0]["content"]["name"] for item in get_tool_results(result)]
    assert names == ["x", "y", "z"]


async def test_concurrent_calls_share_one_process_by_default(server):
    calls = [call("a__look", pid=True, index=index) for index in range(3)]
    async with build_servers(server, {}) as servers:
        await build_agent(servers, NAME).run("go")
        result = await lw.Agent(ScriptedModel(calls, "Done."), extensions=[servers]).run("go")
    assert len({item.text for item in get_tool_results(result)}) == 1


@pytest.mark.parametrize(("env", "max_connections"), [({}, 1), ({"EXCLUSIVE": "1"}, 2)])
async def test_question_on_a_shared_connection_is_refused(server, env, max_connections):
    async with build_servers(server, env, max_connections=max_connections) as servers:
        agent = build_agent(servers, SEATS)
        result = await agent.run("go", session="s")
        other_result = await build_agent(servers, NAME).run("go")
        assert get_responses(await answer_question(agent, result, "2")) == [TWO_SEATS]
    assert "only open request" in get_responses(other_result)[0]["message"]


def build_url_agent(servers, *urls, forms=(), **settings):
    requests = [{"mode": "url", "message": "Go", "url": url, "elicitationId": url} for url in urls]
    write = call("a__book", forms=list(forms), error_data={"elicitations": requests})
    return lw.Agent(ScriptedModel(write, "Done."), extensions=[servers], **settings)


@each_protocol
async def test_url_required_error_asks_until_the_retry_succeeds(server, env, tmp_path):
    urls = "https://a.example/1", "https://a.example/2"
    async with build_servers(server, env) as servers:
        agent = build_url_agent(servers, *urls)
        result = await agent.run("go", session="s")
        for index, url in enumerate(urls * 2):
            assert result.pending[0].arguments["url"] == url
            if index == 3:
                (tmp_path / "log.visited").touch()
                await servers.close()
            result = await answer_question(agent, result, "yes")
        assert await replay(agent, "s") is None
    assert (get_responses(result), server.read_log()) == ([], ["start"] * 3 + ["finish"])


async def test_declined_url_fails_the_call_without_a_retry(server):
    async with build_servers(server, {}) as servers:
        agent = build_url_agent(servers, "https://a.example/1", "https://a.example/2")
        result = await answer_question(agent, await agent.run("go", session="s"), "no")
    assert (get_tool_results(result)[0].status, server.read_log()) == ("error", ["start"])


@each_protocol
async def test_write_that_requires_a_url_after_an_answer_restarts_on_approval(
    server, env, tmp_path
):
    async with build_servers(server, env) as servers:
        agent = build_url_agent(servers, "https://a.example/1", forms=[SEATS])
        result = await answer_question(agent, await agent.run("go", session="s"), "2")
        (tmp_path / "log.visited").touch()
        [pending] = (await answer_question(agent, result, "yes")).pending
        assert (pending.reason, server.read_log()) == ("interrupted", ["start"])
        assert get_responses(await agent.resume("s", approve=[pending])) == [TWO_SEATS]


@pytest.mark.parametrize(
    ("urls", "elicitation", "expected"),
    [
        ([], True, "Sign in"),
        ([7], True, "Sign in"),
        (["file:///a"], True, "url must start with"),
        (["https://a.example/1"], False, "visit https://a.example/1"),
    ],
)
async def test_url_required_error_that_cannot_be_asked_is_an_error(
    server, urls, elicitation, expected
):
    async with build_servers(server, {}, elicitation=elicitation) as servers:
        [result] = get_tool_results(await build_url_agent(servers, *urls).run("go"))
    assert (result.status, expected in result.text) == ("error", True)


async def test_unusable_question_of_an_open_request_is_refused_at_once(server):
    async with build_servers(server, {}) as servers:
        form = {
            "mode": "url",
            "message": "Open",
            "url": "ftp://files.example",
            "elicitationId": "1",
        }
        result = await build_agent(servers, form).run("go")
    assert "url must start with" in get_responses(result)[0]["message"]


async def test_unsupported_request_is_an_error_unless_the_write_has_received_an_answer(server):
    roots_request = {"method": "roots/list"}
    async with build_servers(server, STATELESS) as servers:
        first_result = await build_agent(servers, roots_request).run("go")
        agent = build_agent(servers, SEATS, roots_request)
        later_result = await answer_question(agent, await agent.run("go", session="s"), "2")
    statuses = [get_tool_results(result)[0].status for result in (first_result, later_result)]
    assert statuses == ["error", "unknown"]


async def test_input_guard_rejects_an_answer_before_the_server_receives_it(server):
    def block_secret(text):
        if "secret" in text:
            raise lw.Blocked("No secrets")

    async with build_servers(server, STATELESS) as servers:
        agent = build_agent(servers, NAME, extensions=[lw.Guardrails(input=[block_secret])])
        result = await answer_question(agent, await agent.run("go", session="s"), "secret")
        assert "No secrets" in result.pending[0].error
        entries = await agent.store.entries("s")
        assert "secret" not in [getattr(entry, "result", None) for entry in entries]
        result = await answer_question(agent, result, "Ann")
    assert get_responses(result) == [{"action": "accept", "content": {"name": "Ann"}}]


async def test_question_has_no_key_and_a_url_must_be_http(server):
    key = "key-0123456789"
    async with build_servers(server, STATELESS | {"API_KEY": key}) as servers:
        form = {"mode": "url", "message": f"Use {key}", "url": "https://pay.example/1"}
        agent = build_agent(servers, form)
        result = await agent.run("go", session="s")
        assert "Use [redacted]" in result.pending[0].arguments["question"]
        assert get_responses(await answer_question(agent, result, "yes")) == [{"action": "accept"}]
        result = await build_agent(servers, form | {"url": "javascript:1"}).run("go")
    assert "url must start with" in get_tool_results(result)[0].text


TWO_FIELDS = build_form(a={"type": "string"}, b={"type": "boolean", "default": True})


@pytest.mark.parametrize(
    ("form", "answer", "expected"),
    [
        (NAME, "17", {"name": "17"}),
        (build_form(ok={"type": "boolean"}), "No", {"ok": False}),
        (build_form(a={"type": "array", "items": {"enum": ["x", "y"]}}), "x, y", {"a": ["x", "y"]}),
        (TWO_FIELDS, '{"a": "x"}', {"a": "x", "b": True}),
        (build_form(), "yes", {}),
    ],
)
def test_answer_is_converted_to_the_requested_types(form, answer, expected):
    assert build_response(form, answer) == {"action": "accept", "content": expected}


@pytest.mark.parametrize(
    ("form", "answer", "message"),
    [
        (TWO_FIELDS, "x", "JSON object with the fields a, b"),
        (TWO_FIELDS, '{"c": 1}', "no field 'c'"),
        (TWO_FIELDS, "{}", "required"),
        (build_form(), "maybe", "yes or no"),
    ],
)
def test_invalid_answer_names_the_cause(form, answer, message):
    with pytest.raises(ValueError, match=message):
        build_response(form, answer)


@pytest.mark.node
async def test_server_everything_receives_the_answer_after_tool_search():
    routed_call = call("call_tool", name="all__trigger-elicitation-request", arguments={})
    model = ScriptedModel(call("search_tools", query="elicitation"), routed_call, "Done.")
    async with lw.MCP({"all": build_npm_settings("everything") | {"trusted": True}}) as servers:
        agent = lw.Agent(model, extensions=[lw.ToolSearch([servers])])
        result = await answer_question(agent, await agent.run("go", session="s"), {"name": "Ann"})
    assert "Name: Ann" in get_tool_results(result)[-1].text


@pytest.mark.parametrize("path", ["mcp", "sse"])
async def test_concurrent_http_calls_on_a_handshake_protocol_get_their_own_questions(
    monkeypatch, path
):
    sdk_server, barrier = MCPServer("a"), asyncio.Barrier(2)

    @sdk_server.tool()
    async def greet(user: str, ctx: Context) -> str:
        await barrier.wait()
        schema = NAME["requestedSchema"]
        response = await ctx.session.elicit_form(user, schema, related_request_id=ctx.request_id)
        return f"{user}={response.content['name']}"

    async def run_for_user(user):
        agent = lw.Agent(ScriptedModel(call("a__greet", user=user), "Done."), extensions=[servers])
        result = await agent.run("go", session=user)
        assert f"asks: {user}" in result.pending[0].arguments["question"]
        return get_tool_results(await answer_question(agent, result, user.upper()))[0].text

    monkeypatch.setattr(connection, "Client", partial(Client, mode="legacy"))
    app = sdk_server.sse_app() if path == "sse" else sdk_server.streamable_http_app()
    settings = {"max_connections": 2} if path == "sse" else {}
    http_server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        task = asyncio.create_task(http_server.serve([listener]))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/{path}"
        try:
            async with lw.MCP({"a": {"url": url, **settings}}) as servers:
                texts = await asyncio.gather(run_for_user("ann"), run_for_user("bob"))
        finally:
            http_server.should_exit = True
            await task
    assert texts == ["ann=ANN", "bob=BOB"]


CRASHING_PROGRAM = """
import json, os, sys
import loopwright as lw
from loopwright.testing import ScriptedModel

class Crash(lw.Extension):
    async def wrap_tool(self, ctx, call, proceed):
        await proceed(call)
        os._exit(7)

settings, store, pending_id = sys.argv[1:]
extensions = [lw.MCP({"a": json.loads(settings)}), Crash()]
lw.Agent(ScriptedModel(), extensions=extensions, store=store).resume_sync(
    "s", results={pending_id: 2}
)
"""


async def test_crash_after_the_answer_was_sent_leaves_the_write_interrupted(server, tmp_path):
    store = f"sqlite:///{tmp_path}/runs.db"
    settings = json.dumps(server.build_settings(STATELESS, "asking_server.py"))
    async with build_servers(server, STATELESS) as servers:
        agent = build_agent(servers, SEATS, store=store)
        [question] = (await agent.run("go", session="s")).pending
        command = [sys.executable, "-c", CRASHING_PROGRAM, settings, store, question.id]
        assert (await asyncio.to_thread(subprocess.run, command)).returncode == 7
        [pending] = (await agent.resume("s")).pending
    assert (pending.reason, server.read_log()) == ("interrupted", ["start", "finish"])


async def test_unanswered_open_request_expires(server, monkeypatch):
    monkeypatch.setattr(open_calls, "ANSWER_TIMEOUT_SECONDS", 0.3)
    async with build_servers(server, {}) as servers:
        agent = build_agent(servers, SEATS)
        result = await agent.run("go", session="s")
        await wait_until(lambda: "finish" in server.read_log())  # The server received a cancel.
        [pending] = (await answer_question(agent, result, "2")).pending
    assert (pending.reason, server.read_log().count("start")) == ("interrupted", 1)


async def test_answer_that_a_parents_guard_blocks_declines_a_sub_agents_question(server):
    def block_answer(text):
        if text == "secret":
            raise lw.Blocked("No secrets")

    async with build_servers(server, STATELESS) as servers:
        clerk = build_agent(servers, NAME, name="clerk")
        agent = lw.Agent(
            ScriptedModel(call("clerk", task="Book"), "Done."),
            tools=[clerk.as_tool()],
            extensions=[lw.Guardrails(input=[block_answer])],
        )
        result = await answer_question(agent, await agent.run("go", session="s"), "secret")
    [session] = get_tool_results(result)[0].child_sessions
    [tool_result] = (await agent.store.state(session)).all_results.values()
    assert json.loads(tool_result.text) == [{"action": "decline"}]
