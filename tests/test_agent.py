"""`Agent`: runs, streams, sessions and configuration."""

import asyncio
import contextvars
import functools
import inspect
import logging
import pickle
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import loopwright as lw
from loopwright.loop import loop
from loopwright.redaction import Redactor
from loopwright.testing import ScriptedModel, call
from tests.support import provider as wire
from tests.support.scripts import build_call_script

PNG = b"\x89PNG\r\n\x1a\n" + bytes(20)


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@pytest.mark.parametrize("protocol", wire.PROTOCOLS)
@pytest.mark.parametrize("stream", [True, False])
async def test_a_result_of_one_tool_reaches_the_next(protocol, stream):
    script = [wire.call("add", a=1, b=2), wire.call("add", a=3, b=4), "It is 7."]
    with wire.Provider(script) as provider:
        result = await lw.Agent(provider.create_model(protocol, stream=stream), tools=[add]).run(
            "Sum"
        )
    assert result.output == "It is 7."
    assert provider.requests[-1].results == ["3", "7"]
    assert (result.steps, result.usage) == (3, provider.billed)


def test_the_loop_is_at_most_40_lines():
    assert len(inspect.getsourcelines(loop)[0]) <= 40


async def test_a_stream_yields_step_tool_and_text_events_and_ends_with_the_result():
    agent = lw.Agent(ScriptedModel(call("add", a=1, b=2), "It is 3."), tools=[add])
    events = [event async for event in agent.stream("1 + 2?")]
    assert [event.type for event in events] == [
        *("step", "tool_call", "tool_result"),
        *("text", "text", "text", "step", "result"),
    ]
    assert (
        "".join(event.text for event in events if event.type == "text") == events[-1].result.output
    )


async def test_instructions_and_tools_get_the_context():
    def describe_context(ctx: lw.Context[dict]) -> str:
        return f"{ctx.user} in {ctx.session} at {ctx.deps['shop']}"

    model = ScriptedModel(call("describe_context"), "done")
    agent = lw.Agent(model, instructions=lambda ctx: f"Serve {ctx.user}.", tools=[describe_context])
    await agent.run("hi", session="s", user="u1", deps={"shop": "north"})
    assert model.requests[0].instructions == "Serve u1."
    assert model.requests[1].messages[-1].text == "u1 in s at north"


def test_a_session_continues_in_another_process(tmp_path):
    program = (
        "import sys, loopwright as lw; from loopwright.testing import ScriptedModel\n"
        "model = ScriptedModel(lambda request: ' '.join(m.text for m in request.messages))\n"
        f"print(lw.Agent(model, store={f'sqlite:///{tmp_path}/runs.db'!r})"
        ".run_sync(sys.argv[1], session='s').output)"
    )
    for prompt in "one", "two":
        process = subprocess.run([sys.executable, "-c", program, prompt], capture_output=True)
    assert (process.stdout.strip(), process.stderr) == (b"one one two", b"")


async def test_an_unnamed_session_can_be_continued_and_writes_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    agent = lw.Agent(ScriptedModel(lambda request: str(len(request.messages))))
    first_result = await agent.run("a")
    assert (await agent.run("b", session=first_result.session)).output == "3"
    assert (await agent.run("c")).output == "1"
    assert not list(tmp_path.iterdir())


async def test_a_session_belongs_to_its_user():
    agent = lw.Agent(ScriptedModel(lambda request: "ok"))
    await agent.run("hi", session="s", user="u1")
    with pytest.raises(lw.UnknownSession):
        await agent.run("hi", session="s", user="u2")
    with pytest.raises(lw.UnknownSession):
        await agent.resume("s", user="u2")


async def test_a_retry_with_the_same_key_starts_no_second_run():
    model = ScriptedModel("first", "second")
    agent = lw.Agent(model)
    for _ in range(2):
        assert (await agent.run("hi", session="s", key="k1")).output == "first"
    assert (await agent.run("hi", session="s", key="k2")).output == "second"
    with pytest.raises(lw.ConfigError, match="k1"):
        await agent.run("hi", session="s", key="k1")
    assert len(model.requests) == 2


async def test_resuming_a_finished_run_costs_nothing():
    agent = lw.Agent(ScriptedModel("once"))
    await agent.run("hi", session="s")
    assert (await agent.resume("s")).output == "once"


async def test_changed_instructions_do_not_send_thinking_bound_to_the_old_ones():
    with wire.Provider(lambda request: wire.Turn("ok", thinking="hm")) as provider:
        agent = lw.Agent(provider.create_model("anthropic"), instructions="Be brief.")
        await agent.run("one", session="s")
        await agent.replace(instructions="Be kind.").run("two", session="s")
        await agent.replace(tools=[add]).run("three", session="s")
    assert len(provider.requests) == 3


async def test_a_prompt_can_contain_an_image():
    model = ScriptedModel("a dot")
    await lw.Agent(model).run(["What is this?", lw.Media(PNG)])
    assert model.requests[0].messages[0].media[0].type == "image/png"


async def test_steps_calls_and_halts_are_logged(caplog):
    agent = lw.Agent(ScriptedModel(call("add", a=1, b=2)), tools=[add], budget=lw.Budget(steps=1))
    with caplog.at_level(logging.INFO, "loopwright"), pytest.raises(lw.Halted):
        await agent.run("go")
    assert "add({'a': 1, 'b': 2})" in caplog.text
    assert re.search("halted.*steps", caplog.text)


async def test_run_sync_works_twice_inside_a_running_loop_and_inside_a_tool():
    inner_agent = lw.Agent(ScriptedModel(lambda request: "inner"))
    request_id = contextvars.ContextVar("request_id")

    async def run_inner_agent() -> str:
        return f"{inner_agent.run_sync('hi').output} {request_id.get()}"

    agent = lw.Agent(
        ScriptedModel(build_call_script(call("run_inner_agent"))), tools=[run_inner_agent]
    )
    for number in range(2):
        request_id.set(number)
        assert agent.run_sync("go").messages[2].text == f"inner {number}"


def test_one_agent_serves_many_threads_and_event_loops():
    with wire.Provider(lambda request: "ok") as provider, ThreadPoolExecutor(8) as pool:
        agent = lw.Agent(provider.create_model())
        run_functions = [agent.run_sync, lambda prompt: asyncio.run(agent.run(prompt))] * 20
        assert set(pool.map(lambda run: run("hi").output, run_functions)) == {"ok"}


def test_an_agent_is_immutable():
    agent = lw.Agent(ScriptedModel())
    with pytest.raises(AttributeError, match="replace"):
        agent.name = "other"
    assert agent.replace(name="other").store is agent.store


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda model: lw.Agent(model, tools=add), "tools"),
        (lambda model: lw.Agent(model, tools=[add, lw.tool(len, name="add")]), "'add'"),
        (lambda model: lw.Agent(model, tools=["add"]), "function"),
        (lambda model: lw.Agent(model, extensions=[lw.Extension]), "instance"),
        (lambda model: lw.Agent(model, store="mysql://db"), "sqlite:///"),
        (lambda model: lw.Agent([]), "provider:name"),
        (lambda model: lw.Agent(model).run_sync(" "), "empty"),
        (lambda model: lw.Agent(model).run_sync({"role": "user"}), "(?i)prompt"),
        (lambda model: lw.Agent(model).run_sync("hi", session=""), "session"),
        (lambda model: lw.Agent(model).run_sync("hi", user=7), "user"),
        (lambda model: lw.Budget(usd=float("nan")), "usd"),
        (lambda model: lw.Budget(steps=-1), "steps"),
        (lambda model: lw.Budget(0.5), "usd=0.5"),
        (lambda model: lw.Agent(model, budget=0.5), "Budget"),
        (lambda model: lw.Agent(model, system_prompt="x"), "instructions="),
        (lambda model: lw.Agent(model, instructions=lambda: "x"), "instructions"),
        (lambda model: lw.Agent(model, tools=[lw.Agent(model)]), "as_tool"),
        (lambda model: lw.Agent(model, tools=[lw.Agent(model).as_tool]), "as_tool.*Call it"),
        (lambda model: lw.Agent(model).run_sync("hi", session_id="s"), "session, user"),
        (lambda model: lw.Agent(model).resume_sync("s", approve=True), "result.pending"),
        (lambda model: lw.tool(add, read_only=lambda a: True), "read_only"),
        (lambda model: lw.tool(functools.partial(lw.tool(add), 1)), "outermost"),
        (lambda model: type("E", (lw.Extension,), {"wrap_tools": add}), "wrap_tools"),
        (lambda model: type("E", (lw.Extension,), {"instructions": "text"}), "async def"),
        (lambda model: lw.Media(b"<html>"), "PNG"),
    ],
)
def test_a_configuration_error_names_its_cause(build, message):
    with pytest.raises(lw.ConfigError, match=message):
        build(ScriptedModel())


def test_importing_loads_no_heavy_library():
    heavy_modules = (
        "{'genai_prices', 'rich', 'click', 'jsonschema_rs', 'opentelemetry', 'numpy', 'pydantic'}"
    )
    program = f"import sys, loopwright; assert not {heavy_modules} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_every_public_name_loads():
    assert all(getattr(lw, name) for name in lw.__all__)


@pytest.mark.parametrize("hook", ["admit", "wrap_run", "wrap_model", "wrap_tool"])
async def test_a_hook_that_returns_none_is_named_in_the_error(hook):
    async def return_none(self, ctx, *args): ...

    extension = type("Incomplete", (lw.Extension,), {hook: return_none})()
    agent = lw.Agent(ScriptedModel(call("add", a=1, b=2)), tools=[add], extensions=[extension])
    with pytest.raises(lw.ConfigError, match="return_none"):
        await agent.run("go")


async def test_a_resume_without_deps_consumes_no_approval_and_a_result_pickles():
    def refund(ctx: lw.Context[list]):
        ctx.deps.append("refunded")

    agent = lw.Agent(
        ScriptedModel(call("refund"), "ok"), tools=[lw.tool(refund, needs_approval=True)]
    )
    paused_result = pickle.loads(pickle.dumps(await agent.run("go", session="s", deps=[])))
    with pytest.raises(lw.ConfigError, match="deps="):
        await agent.resume("s", approve=paused_result.pending)
    await agent.resume("s", approve=paused_result.pending, deps=(effects := []))
    assert (effects, paused_result.done, paused_result.cost) == (["refunded"], False, None)


@pytest.mark.parametrize(
    ("function", "arguments", "parameter"),
    [
        (lw.Media, (b"\x89PNG\r\n\x1a\n", 7), "name"),
        (Redactor, (["pattern"],), "masks"),
        (lw.embeddings, (None,), "spec"),
    ],
)
def test_argument_of_the_wrong_type_raises_a_config_error(function, arguments, parameter):
    with pytest.raises(lw.ConfigError, match=f"^{parameter} must be "):
        function(*arguments)


async def test_concurrent_first_runs_arrange_the_tools_of_extensions_once():
    arranged_tools = []

    class RecordTools(lw.ToolSearch):
        def arrange_tools(self, tools):
            arranged_tools.append([item.name for item in tools])
            return super().arrange_tools(tools)

    extensions = [lw.Planning(), RecordTools([lw.tool(lambda: "Noon.", name="get_time")])]
    agent = lw.Agent(ScriptedModel(*["Done."] * 20), extensions=extensions)
    results = await asyncio.gather(*(agent.run("Go.") for _ in range(20)))
    assert [result.output for result in results] == ["Done."] * 20
    assert sum("update_plan" in names for names in arranged_tools) == 1
