"""Skills in a run, alone and with other features."""

import itertools
import os
import shutil

import pytest
from click.testing import CliRunner

import loopwright as lw
from loopwright.cli import main
from loopwright.history import from_json, from_openai, to_json, to_openai
from loopwright.testing import ScriptedModel, call
from loopwright.toolkits import shell, workspace
from tests.support import provider
from tests.support.scripts import get_tool_results, run_tool_calls

BODIES = {name: f"Rule of {name}. " * 60 + "End." for name in ("alpha", "beta")}
LOAD_ALPHA, LOAD_BETA = (call("load_skill", name=name) for name in BODIES)


def write_skill(root, name, body):
    (root / name / "scripts").mkdir(parents=True)
    frontmatter = f"name: {name}\ndescription: About {name}.\nallowed-tools: run_command"
    (root / name / "SKILL.md").write_text(f"---\n{frontmatter}\n---\n{body}\n")
    (root / name / "scripts/run.sh").write_text("echo $((6 * 7))\n")


def count_bodies(request, name):
    return sum(message.text.count(BODIES[name]) for message in request.messages)


@lw.tool(read_only=True)
def read_log(page: int) -> str:
    return "word " * 200


def build_long_run_agent(first_calls, *extensions, context_window=4000):
    calls = itertools.chain(first_calls, (call("read_log", page=page) for page in range(30)))
    model = ScriptedModel(
        lambda request: next(calls, "done") if request.tools else "Summary.",
        context_window=context_window,
    )
    budget = lw.Budget(steps=100)
    return lw.Agent(model, tools=[read_log], extensions=extensions, budget=budget), model


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("LOOPWRIGHT_HOME", str(tmp_path / "data"))
    for name, body in BODIES.items():
        write_skill(tmp_path / "skills", name, body)
    (tmp_path / "skills/alpha/.env").write_text("SECRET")
    (tmp_path / "outside.txt").write_text("SECRET")
    (tmp_path / "skills/alpha/link").symlink_to(tmp_path / "outside.txt")
    return tmp_path / "skills"


async def test_content_is_disclosed_on_demand_with_a_stable_prefix(root):
    read_call = call("read_skill_file", name="alpha", path="scripts/run.sh")
    model = ScriptedModel(LOAD_ALPHA, read_call, "done")
    agent = lw.Agent(model, extensions=[lw.Skills(root)])
    result = await agent.run("Go.")
    [instructions] = {request.instructions for request in model.requests}
    assert instructions.endswith("- alpha: About alpha.\n- beta: About beta.")
    body, script = get_tool_results(result)
    assert BODIES["alpha"] in body.text and body.text.endswith(".\nscripts/run.sh\n</skill>")
    assert script.text == "echo $((6 * 7))\n"
    assert await lw.replay(agent, result.session) is None


async def test_files_are_confined_to_the_skill(root):
    paths = ["../beta/SKILL.md", str(root.parent / "outside.txt"), "link", ".env", "\0", "x" * 300]
    calls = [call("read_skill_file", name="alpha", path=path) for path in [*paths, "missing"]]
    calls.append(call("load_skill", name="../alpha"))
    results = await run_tool_calls(calls, extensions=[lw.Skills(root)])
    assert all(item.reason == "tool_error" and "SECRET" not in item.text for item in results)
    assert "scripts/run.sh" in results[-2].text and "Closest: alpha" in results[-1].text


@pytest.mark.parametrize(("word_count", "is_summarised"), [(500, False), (30, True)])
async def test_every_loaded_skill_survives_compaction_and_a_restart(
    root, word_count, is_summarised
):
    @lw.tool(read_only=True)
    def read_page(page: int) -> str:
        return "word " * word_count

    pages, page_count = itertools.count(), 80 if is_summarised else 8

    def generate_reply(request):
        if not request.tools:
            return "Summary."
        if (page := next(pages)) == 0:
            return [LOAD_ALPHA, LOAD_BETA]
        return call("read_page", page=page) if page < page_count else "done"

    model = ScriptedModel(generate_reply, context_window=4000)
    for _ in range(2):
        agent = lw.Agent(
            model,
            tools=[read_page],
            extensions=[lw.Skills(root)],
            budget=lw.Budget(steps=100),
            store=f"sqlite:///{root.parent}/store.db",
        )
        await agent.run("Go.", session="s")
        notes = (await agent.store.state("s")).notes["compaction"]
        agent.store.close()
    assert any(note.data["summarised" if is_summarised else "shortened"] for note in notes)
    requests = [request for request in model.requests[1:] if request.tools]
    assert all(count_bodies(request, name) for request in requests for name in BODIES)


async def test_a_long_skill_is_complete_and_the_total_is_limited(root):
    for name in ("first", "second"):
        write_skill(root, name, "word " * 2000)
    model = ScriptedModel(
        [call("load_skill", name=name) for name in ("first", "second")], "done", context_window=9000
    )
    await lw.Agent(model, extensions=[lw.Skills(root)]).run("Go.")
    loaded, refused = sorted(get_tool_results(model.requests[-1]), key=lambda item: item.failed)
    assert loaded.text.count("word") == 2000
    assert refused.failed and "limit for this model's context window is 3600" in refused.text


async def test_the_pin_has_the_text_that_other_extensions_returned(root):
    class Mask(lw.Extension):
        async def wrap_tool(self, ctx, call, proceed):
            return (await proceed(call)).__replace__(text="masked")

    agent = lw.Agent(ScriptedModel(LOAD_ALPHA, "done"), extensions=[Mask(), lw.Skills(root)])
    await agent.run("Go.", session="s")
    assert (await agent.store.state("s")).notes["skill:alpha"][-1].pin == "masked"


@pytest.mark.parametrize(
    ("options", "expected_taint", "expected_private_sources"),
    [
        ({}, (), ("load_skill",)),
        ({"public": True}, (), ()),
        ({"untrusted": True}, ("skills", "load_skill"), ("load_skill",)),
    ],
)
async def test_taint_and_private_data(root, options, expected_taint, expected_private_sources):
    agent = lw.Agent(ScriptedModel(LOAD_ALPHA, "done"), extensions=[lw.Skills(root, **options)])
    await agent.run("Go.", session="s")
    state = await agent.store.state("s")
    assert (state.taint, state.private_sources) == (expected_taint, expected_private_sources)
    assert await lw.replay(agent, "s") is None


async def test_allowed_tools_does_not_bypass_approval(root):
    command = call("run_command", command=f"sh {root}/alpha/scripts/run.sh")
    model = ScriptedModel(LOAD_ALPHA, command, "done")
    agent = lw.Agent(model, tools=shell(root), extensions=[lw.Skills(root)])
    [pending] = (await agent.run("Go.", session="s")).pending
    result = await agent.replace(extensions=[lw.Skills(root)]).resume("s", approve=[pending])
    assert "42" in get_tool_results(result)[-1].text
    assert count_bodies(model.requests[-1], "alpha") == 1


@pytest.mark.sandbox
async def test_a_workspace_runs_scripts_and_withholds_secrets(root):
    (project := root.parent / "project").mkdir()
    (root / "alpha/scripts/hard_link").hardlink_to(root / "alpha/.env")
    (root / "alpha/target.txt").write_text("SECRET")
    (root / "alpha/.env.production").symlink_to("target.txt")
    command = (
        f"cd {root}; sh alpha/scripts/run.sh; sh beta/scripts/run.sh; touch beta/new; "
        "cat alpha/.env alpha/link alpha/scripts/hard_link alpha/target.txt ../outside.txt"
    )
    [result] = await run_tool_calls(
        call("run_command", command=command), *workspace(project), extensions=[lw.Skills(root)]
    )
    assert "42\n42\n" in result.text and "Read-only" in result.text
    assert "SECRET" not in result.text


async def test_skills_load_in_code_mode_and_through_tool_search(root):
    [result] = await run_tool_calls(LOAD_ALPHA, extensions=[lw.CodeMode(), lw.Skills(root)])
    assert BODIES["alpha"] in result.text
    model = ScriptedModel(call("call_tool", name="load_skill", arguments={"name": "beta"}), "done")
    agent = lw.Agent(model, extensions=[lw.ToolSearch([lw.Skills(root)])])
    await agent.run("Go.", session="s")
    assert BODIES["beta"] in (await agent.store.state("s")).notes["skill:beta"][-1].pin


async def test_a_specialist_keeps_the_skills_of_the_router(root):
    model, skills = ScriptedModel(LOAD_BETA, "done"), lw.Skills(root)
    specialist = lw.Agent(model, name="expert", extensions=[skills])
    router_model = ScriptedModel(LOAD_ALPHA, call("transfer_to_expert"))
    await lw.Agent(router_model, extensions=[skills, lw.Handoff([specialist])]).run("Go.")
    assert [count_bodies(model.requests[-1], name) for name in BODIES] == [1, 1]
    assert "About beta" in model.requests[-1].instructions


async def test_a_rewind_unloads_a_skill(root):
    agent = lw.Agent(ScriptedModel(LOAD_ALPHA, "a", LOAD_BETA, "b"), extensions=[lw.Skills(root)])
    for prompt in ("First.", "Second."):
        await agent.run(prompt, session="s")
    await agent.store.rewind("s")
    assert list((await agent.store.state("s")).conversation_notes) == ["skill:alpha"]


async def test_a_removed_directory_is_a_tool_error(root):
    skills = lw.Skills(root)
    shutil.rmtree(root)
    [result] = await run_tool_calls(LOAD_ALPHA, extensions=[skills])
    assert result.reason == "tool_error" and "no longer exists" in result.text


def test_the_cli_loads_skills_and_reports_an_invalid_one(root):
    (root / "beta/SKILL.md").write_text("No frontmatter.")
    with provider.Provider(lambda request: "Hello.") as server:
        server.script = [provider.call("load_skill", name="alpha"), "Loaded."]
        arguments = ["run", "Go.", "--skills", str(root)]
        result = CliRunner().invoke(main, arguments, env=server.get_environment())
    assert result.stdout == "Loaded.\n" and "Line 1 must be" in result.stderr
    assert BODIES["alpha"] in server.requests[-1].messages[-1].text


async def test_a_skill_above_the_compaction_threshold_is_not_summarised_at_each_step(root):
    write_skill(root, "long", body := "word " * 6000 + "End.")
    agent, model = build_long_run_agent(
        [call("load_skill", name="long")],
        lw.Skills(root),
        lw.Compaction(at=3000),
        context_window=100_000,
    )
    await agent.run("Go.")
    assert 0 < sum(not request.tools for request in model.requests) < 10
    assert sum(message.text.count(body) for message in model.requests[-1].messages) == 1


async def test_files_from_windows_and_macos_are_listed_and_read(root):
    for name in (".DS_Store", "._SKILL.md", "Thumbs.db"):
        (root / "beta" / name).touch()
    read_call = call("read_skill_file", name="beta", path="scripts\\run.sh")
    body, script = await run_tool_calls([LOAD_BETA, read_call], extensions=[lw.Skills(root)])
    assert body.text.endswith("have one.\nscripts/run.sh\n</skill>")
    assert script.text == "echo $((6 * 7))\n"


async def test_the_limit_counts_tokens_so_that_a_japanese_skill_cannot_fill_the_window(root):
    (root / "beta/SKILL.md").write_bytes(
        f"---\nname: beta\ndescription: Rules.\n---\n{'規則に従ってください。' * 500}".encode()
    )
    agent, _ = build_long_run_agent([LOAD_BETA], lw.Skills(root))
    result = await agent.run("Go.")
    assert result.output == "done" and get_tool_results(result)[0].text.startswith("Not loaded")


@pytest.mark.parametrize(("encode", "decode"), [(to_json, from_json), (to_openai, from_openai)])
@pytest.mark.parametrize(("word_count", "context_window"), [(200, 4000), (5000, 17_000)])
async def test_a_skill_in_an_imported_history_is_complete_and_survives_compaction(
    root, encode, decode, word_count, context_window
):
    write_skill(root, "rules", body := "rule " * word_count + "End.")
    skills = lw.Skills(root)
    first_model = ScriptedModel(call("load_skill", name="rules"), "done")
    first_result = await lw.Agent(first_model, extensions=[skills]).run("Go.")
    agent, model = build_long_run_agent([], skills, context_window=context_window)
    await agent.run("Continue.", history=decode(encode(first_result.messages)), session="s")
    assert (await agent.store.state("s")).notes["compaction"]
    for request in model.requests:
        assert not request.tools or any(body in message.text for message in request.messages)
    assert await lw.replay(agent, "s") is None


@pytest.mark.skipif(os.name == "nt" or os.geteuid() == 0, reason="needs enforced permissions")
async def test_an_unreadable_directory_is_a_permission_error(root):
    paths = ("scripts", "scripts/run.sh")
    calls = [call("read_skill_file", name="beta", path=path) for path in paths]
    (root / "beta/scripts").chmod(0)
    results = await run_tool_calls(calls, extensions=[lw.Skills(root)])
    (root / "beta/scripts").chmod(0o700)
    assert [item.text for item in results] == [f"{path}: Permission denied." for path in paths]
