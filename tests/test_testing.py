"""`loopwright.testing`: contexts, overrides, forbidden requests and assertions in tools."""

import asyncio
import os
import subprocess
import sys

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

import loopwright as lw
from loopwright import server
from loopwright.search.embeddings import embeddings
from loopwright.testing import (
    ModelRequestForbidden,
    ScriptedModel,
    allow_model_requests,
    build_context,
    call,
    forbid_model_requests,
    override_agent,
)
from tests.support.provider import Provider
from tests.support.provider import call as provider_call

VARIABLE = "LOOPWRIGHT_FORBID_MODEL_REQUESTS"


def build_model(text):
    return ScriptedModel(lambda _: text)


def build_parent(child):
    def generate_reply(request):
        messages = request.messages
        return messages[-1].text if len(messages) > 1 else call(child.name, task="Go.")

    return lw.Agent(ScriptedModel(generate_reply), name="parent", tools=[child.as_tool()])


@pytest.fixture
def provider():
    with Provider(lambda _: "Real.") as provider:
        yield provider


def test_a_tool_can_be_called_directly_with_a_built_context():
    @lw.tool
    def refund(ctx: lw.Context[dict], order: str) -> str:
        ctx.progress("Refunding", 1, 2)
        ctx.note("refund", order)
        ctx.taint("email")
        ctx.say("Be brief.", source="refund")
        ctx.suspend()
        ctx.deps[order] = ctx.user
        return ctx.idempotency_key

    ctx = build_context(deps={}, user="ann")
    assert refund(ctx, "17") == ctx.idempotency_key != build_context().idempotency_key
    assert (ctx.deps, ctx.notes("refund"), ctx.state.taint) == ({"17": "ann"}, ["17"], ("email",))
    assert [event.type for event in ctx.events] == ["progress", "note", "taint"]
    assert ctx.is_suspended and ctx.room > 0 and ctx.extensions and ctx.depth == 0
    assert ctx.store.sync.info(ctx.session).user == "ann"


async def test_a_built_context_asks_models_and_runs_sub_agents():
    read_page = lw.tool(lambda: "Text.", name="read_page", untrusted=True, read_only=True)
    child = lw.Agent(ScriptedModel(call("read_page"), "Child."), tools=[read_page])
    ctx = build_context(agent=lw.Agent(build_model("Asked.")))
    assert (await ctx.ask("Go.", purpose="test")).text == "Asked."
    assert (await ctx.run_child(child, "Go."), ctx.state.taint) == ("Child.", ("read_page",))


def test_overrides_nest_apply_to_a_sub_agent_and_are_restored_after_an_error():
    parent = build_parent(child := lw.Agent(build_model("original")))
    with pytest.raises(KeyError), override_agent(child, model=(model := build_model("outer"))):
        with override_agent(child, instructions="Inner."):
            assert parent.run_sync("Go.").output == "outer"
        parent.run_sync("Go.")
        raise KeyError
    assert [request.instructions for request in model.requests] == ["Inner.", ""]
    assert parent.run_sync("Go.").output == "original"


@pytest.mark.parametrize("is_first_run_overridden", [False, True])
def test_an_override_applies_to_a_specialist(is_first_run_overridden):
    billing_agent = lw.Agent(build_model("original"), name="billing")
    handoff = lw.Handoff([billing_agent], back=True)
    router = lw.Agent(build_model(call("transfer_to_billing")), extensions=[handoff])
    if not is_first_run_overridden:
        router.run_sync("Go.")
    with override_agent(billing_agent, model=(model := build_model("new")), tools=[build_tool()]):
        assert router.run_sync("Go.").output == "new"
    assert {tool.name for tool in model.requests[0].tools} >= {"check", "transfer_to_agent"}
    assert router.run_sync("Go.").output == "original"


def test_a_copy_keeps_its_own_settings_and_does_not_change_its_original():
    agent = lw.Agent(build_model("original"))
    other_model_copy, plain_copy = agent.replace(model=build_model("own")), agent.replace()
    with override_agent(agent, model=build_model("new")):
        assert other_model_copy.run_sync("Go.").output == "own"
    with override_agent(plain_copy, model=build_model("new")):
        assert agent.run_sync("Go.").output == "original"


def test_an_override_applies_to_fastapi_and_the_server():
    agent, app = lw.Agent(build_model("original")), FastAPI()

    @app.get("/ask")
    async def ask() -> str:
        return (await agent.run("Go.")).output

    app.mount(
        "/agent", server.app(agent, authenticate=lambda _: server.Identity("ann"), hosts=["*"])
    )
    with TestClient(app) as client, override_agent(agent, model=build_model("overridden")):
        assert client.get("/ask").json() == "overridden"
        response = client.post("/agent/api/runs", json={"prompt": "Go."})
        assert response.json()["output"] == "overridden"


def test_an_invalid_override_changes_nothing():
    agent = lw.Agent(build_model("original"))
    for settings in ({"modle": "x"}, {"model": build_model("new"), "tools": 3}):
        with pytest.raises(lw.ConfigError), override_agent(agent, **settings):
            pass
    assert agent.run_sync("Go.").output == "original"


def test_forbidden_request_errors_are_not_suppressed(provider):
    real_model = provider.create_model()

    async def ask_model(ctx: lw.Context) -> str:
        try:
            return (await ctx.ask("Go.", model=real_model, purpose="test")).text
        except Exception:
            return "Swallowed."

    def run_other_agent() -> str:
        return lw.Agent(real_model).run_sync("Go.").output

    read_page = lw.tool(lambda: "Text.", name="read_page", untrusted=True, read_only=True)
    detection = lw.InjectionDetection(real_model)
    agents = [
        lw.Agent([real_model, build_model("Fallback.")]),
        build_parent(lw.Agent(real_model)),
        lw.Agent(ScriptedModel(call(ask_model), "Done."), tools=[ask_model]),
        lw.Agent(ScriptedModel(call(run_other_agent), "Done."), tools=[run_other_agent]),
        lw.Agent(
            ScriptedModel(call(read_page), "Done."), tools=[read_page], extensions=[detection]
        ),
    ]
    with forbid_model_requests():
        for agent in agents:
            with pytest.raises(ModelRequestForbidden, match="anthropic:"):
                agent.run_sync("Go.")
        assert not provider.requests
        with allow_model_requests():
            assert agents[0].run_sync("Go.").output == "Real."
        with pytest.raises(ModelRequestForbidden):
            list(agents[0].stream_sync("Go."))
    assert agents[0].run_sync("Go.").output == "Real."


def test_a_forbidden_request_is_recorded_as_a_failure(provider):
    agent = lw.Agent(provider.create_model())
    with forbid_model_requests(), pytest.raises(ModelRequestForbidden):
        agent.run_sync("Go.", session="s")
    end_entry = agent.store.sync.state("s").ended
    assert (end_entry.status, end_entry.reason) == ("failed", "ModelRequestForbidden")


async def test_embeddings_and_local_models_are_forbidden(provider, tmp_path):
    models = [embeddings("openai:small", base_url=provider.get_base_url("openai"), api_key="key")]
    if sys.version_info < (3, 15):
        models.append(embeddings("local:missing"))
    with forbid_model_requests():
        with pytest.raises(ModelRequestForbidden):
            await lw.model(f"local:{tmp_path}/missing.gguf").ask("Go.")
        for model in models:
            with pytest.raises(ModelRequestForbidden):
                await model.compute_vectors(["Text."], None)


@pytest.mark.parametrize("is_set_before_import", [False, True])
def test_the_environment_variable_forbids_requests(provider, is_set_before_import):
    statements = ["import loopwright as lw", f"import os; os.environ['{VARIABLE}'] = '1'"]
    request = "lw.Agent('anthropic:claude-sonnet-5-6').run_sync('Go.')"
    if is_set_before_import:
        statements.reverse()
        request = "import asyncio; asyncio.run(lw.model('anthropic:claude-sonnet-5-6').ask('Go.'))"
    command = [sys.executable, "-c", "\n".join([*statements, request])]
    process = subprocess.run(
        command, env=os.environ | provider.get_environment(), capture_output=True, text=True
    )
    assert "ModelRequestForbidden: The real model" in process.stderr and not provider.requests


def fail_assertion():
    assert 1 + 1 == 3, "Expected 3."


async def fail_in_task_group():
    async with asyncio.TaskGroup() as group:
        group.create_task(asyncio.to_thread(fail_assertion))


def build_tool(function=lambda: "Checked.", **options):
    return lw.tool(function, name="check", **options)


@pytest.mark.parametrize("has_parent", [False, True])
@pytest.mark.parametrize(
    "tool",
    [
        build_tool(fail_assertion, read_only=True, retries=2),
        build_tool(fail_in_task_group),
        build_tool(needs_approval=fail_assertion),
        build_tool(lock=fail_assertion),
    ],
)
def test_a_failed_assertion_fails_a_scripted_run(tool, has_parent):
    agent = lw.Agent(ScriptedModel(call("check"), "Done."), tools=[tool])
    with pytest.raises(AssertionError, match="Expected 3"):
        (build_parent(agent) if has_parent else agent).run_sync("Go.")


def test_a_failed_assertion_is_a_tool_error_unless_an_ancestor_is_scripted():
    with Provider(
        lambda request: "Done." if request.results else provider_call("check")
    ) as provider:
        agent = lw.Agent(provider.create_model(), tools=[build_tool(fail_assertion)])
        assert agent.run_sync("Go.").output == "Done."
        with pytest.raises(AssertionError, match="Expected 3"):
            build_parent(agent).run_sync("Go.")
