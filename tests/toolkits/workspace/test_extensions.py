"""A workspace combined with tool search, handoffs, guardrails and forks."""

import pytest

import loopwright as lw
from loopwright.testing import ScriptedModel, call
from loopwright.toolkits import workspace
from tests.support.workspace import get_last_tool_result

pytestmark = pytest.mark.sandbox

WRITE_CALL = call("write_file", path="new.txt", text="new\n")
COMMANDS = [call("run_command", command=f"echo {index}") for index in range(12)]


def list_workspace_prompts(result):
    prompts = [message for message in result.messages if type(message) is lw.Prompt]
    return [prompt.text for prompt in prompts if prompt.source == "workspace"]


def build_router(specialist, *script, **settings):
    model = ScriptedModel(*script, call(f"transfer_to_{specialist.name}"))
    return lw.Agent(model, extensions=[lw.Handoff([specialist])], **settings)


@pytest.mark.parametrize("listed_count", [0, 2])
async def test_searched_tools_keep_the_step_limit_and_the_reminder(root, listed_count):
    tools = workspace(root)
    model = ScriptedModel(WRITE_CALL, *COMMANDS, "Done.", "Done.")
    agent = lw.Agent(
        model, tools=tools[:listed_count], extensions=[lw.ToolSearch(tools[listed_count:])]
    )
    assert (await agent.run("Go.", session="s")).done
    [reminder] = list_workspace_prompts(await agent.run("Go on.", session="s"))
    assert "files: 1" in reminder and model.requests[-1].messages[-1].text == reminder
    assert await lw.replay(agent, "s") is None


async def test_a_specialist_keeps_the_workspaces_step_limit(root):
    specialist = lw.Agent(ScriptedModel(*COMMANDS, "Done."), name="coder", tools=workspace(root))
    assert (await build_router(specialist).run("Go.")).done


async def test_a_specialists_step_limit_applies_under_a_router_with_a_workspace(root):
    model, budget = ScriptedModel(*COMMANDS, "Done."), lw.Budget(steps=10)
    specialist = lw.Agent(model, name="coder", tools=workspace(root), budget=budget)
    with pytest.raises(lw.Halted, match="10 steps"):
        await build_router(specialist, tools=workspace(root)).run("Go.")


async def test_a_router_and_a_specialist_on_one_root_send_one_reminder(root):
    specialist = lw.Agent(ScriptedModel("Done.", "Done."), name="coder", tools=workspace(root))
    router = build_router(specialist, WRITE_CALL, tools=workspace(root))
    await router.run("Go.", session="s")
    assert len(list_workspace_prompts(await router.run("Go on.", session="s"))) == 1


async def test_a_reminder_counts_only_the_files_of_its_own_root(root, tmp_path):
    (tmp_path / "other").mkdir()
    model = ScriptedModel(call("run_command", command="touch a b"), "Done.", "Done.")
    specialist = lw.Agent(model, name="coder", tools=workspace(tmp_path / "other"))
    router = build_router(specialist, WRITE_CALL, tools=workspace(root))
    await router.run("Go.", session="s")
    [reminder] = list_workspace_prompts(await router.run("Go on.", session="s"))
    assert "files: 2" in reminder


async def test_a_specialist_without_a_workspace_is_not_reminded(root):
    specialist = lw.Agent(ScriptedModel("Done.", "Done."), name="billing")
    router = build_router(specialist, WRITE_CALL, tools=workspace(root))
    await router.run("Go.", session="s")
    assert not list_workspace_prompts(await router.run("Go on.", session="s"))


async def test_a_fork_is_not_reminded_of_changes_that_it_lacks(root):
    agent = lw.Agent(ScriptedModel(WRITE_CALL, "Done.", "Done."), tools=workspace(root))
    await agent.run("Go.", session="s")
    result = await agent.run("Go on.", session=await lw.fork(agent.store, "s", step=2))
    [notice] = list_workspace_prompts(result)
    assert "starts afresh" in notice


@pytest.mark.parametrize(
    "pattern, expected_text",
    [(r"\d+", "Applied"), (r"\w{16,}", "Applied"), (r"set \S+", "a guardrail masked")],
)
async def test_a_redacted_preview_is_applied_unless_its_id_is_masked(root, pattern, expected_text):
    guardrails = lw.Guardrails(results=[lw.Redactor({"id": pattern})])
    model = ScriptedModel(WRITE_CALL, call("apply_changes"), "Done.")
    agent = lw.Agent(model, tools=workspace(root), extensions=[guardrails])
    result = await agent.resume("s", approve=(await agent.run("Go.", session="s")).pending)
    assert expected_text in get_last_tool_result(result).text
    assert (root / "new.txt").exists() == (expected_text == "Applied")
