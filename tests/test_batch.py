"""Resumable batches."""

import asyncio
import json
from contextlib import aclosing

import pytest
from hypothesis import given
from hypothesis import strategies as st

import loopwright as lw
from loopwright.batch import Task, read_tasks, run_batch
from loopwright.testing import ScriptedModel, call


def build_tasks(*prompts, name="test"):
    return read_tasks([json.dumps({"prompt": prompt}) for prompt in prompts], name)


@given(st.lists(st.sampled_from("abc")), st.lists(st.sampled_from("abcd")), st.randoms())
def test_reordering_and_adding_lines_preserves_each_tasks_session(
    old_prompts, added_prompts, random
):
    new_prompts = old_prompts + added_prompts
    random.shuffle(new_prompts)
    original_tasks, reordered_tasks = (
        {task.session: task.prompt for task in build_tasks(*prompts)}
        for prompts in (old_prompts, new_prompts)
    )
    assert len(reordered_tasks) == len(new_prompts)
    assert original_tasks.items() <= reordered_tasks.items()


@given(st.lists(st.text(st.characters())))
def test_any_line_is_a_task_or_is_reported(lines):
    line_numbers = [number for number, line in enumerate(lines, 1) if line.lstrip("\ufeff").strip()]
    assert [task.line for task in read_tasks(lines, "test")] == line_numbers


def test_a_tasks_session_depends_on_user_and_batch_but_not_on_whitespace_or_other_fields():
    lines = '{"prompt":"a"}', ' { "note": 1, "prompt": "\\u0061" }\r', '{"prompt":"a","User":4}'
    plain_task, spaced_task, owned_task = (read_tasks([line], "test")[0] for line in lines)
    assert plain_task == spaced_task and owned_task.user == "4"
    assert (
        len({plain_task.session, owned_task.session, build_tasks("a", name="other")[0].session})
        == 3
    )


def test_a_deeply_nested_line_is_invalid():
    nested_line = '{"prompt": "a", "x": ' + "[" * 100_000
    invalid_task, valid_task = read_tasks([nested_line, '{"prompt": "a"}'], "test")
    assert invalid_task.status == "invalid" and isinstance(valid_task, Task)


async def test_concurrency_limits_the_number_of_active_runs():
    active_sessions, limit_reached, active_counts = set(), asyncio.Event(), []

    async def reply(request):
        active_sessions.add(request.session)
        active_counts.append(len(active_sessions))
        if len(active_sessions) == 3:
            limit_reached.set()
        await limit_reached.wait()
        active_sessions.remove(request.session)
        return "ok"

    batch = run_batch(lw.Agent(ScriptedModel(reply)), build_tasks(*"a" * 10), concurrency=3)
    assert [outcome.output async for outcome in batch] == ["ok"] * 10
    assert max(active_counts) == 3


async def test_a_failed_task_affects_no_other_and_is_retried_by_a_rerun():
    model = ScriptedModel("one", RuntimeError("secret"), "three", "two")
    agent = lw.Agent(model)
    first_outcomes = [
        outcome async for outcome in run_batch(agent, build_tasks(*"abc"), concurrency=1)
    ]
    assert [outcome.status for outcome in first_outcomes] == ["done", "failed", "done"]
    assert "secret" not in repr(first_outcomes)
    second_outcomes = [
        outcome.output async for outcome in run_batch(agent, build_tasks(*"abc"), concurrency=1)
    ]
    assert second_outcomes == ["one", "two", "three"]


async def test_closing_the_iterator_releases_every_session():
    async def reply(request):
        return "quick" if request.messages[0].text == "a" else await asyncio.Event().wait()

    agent = lw.Agent(ScriptedModel(reply))
    async with aclosing(run_batch(agent, build_tasks(*"bca"))) as batch:
        assert (await anext(batch)).output == "quick"
    assert await agent.store.sessions(status="running") == []


async def test_strings_are_prompts_whose_tools_receive_deps():
    def read_deps(ctx: lw.Context[str]) -> str:
        return ctx.deps

    def generate_reply(request):
        prompt, *messages = request.messages
        return f"{prompt.text} {messages[-1].text}" if messages else call("read_deps")

    agent = lw.Agent(ScriptedModel(generate_reply), tools=[read_deps])
    for deps in ("x", "y"):  # A batch with no name never returns an earlier answer.
        outcomes = [item async for item in run_batch(agent, ["a", " ", "a"], deps=deps)]
        outcomes.sort(key=lambda outcome: outcome.line)
        assert [outcome.status for outcome in outcomes] == ["done", "invalid", "done"]
        assert [outcome.output for outcome in outcomes[::2]] == [f"a {deps}"] * 2


async def test_a_named_batch_of_strings_resumes_for_the_same_user():
    agent = lw.Agent(model := ScriptedModel(lambda _: "Done."))
    for user, request_count in [("ann", 2), ("ann", 2), ("bob", 4)]:
        batch = run_batch(agent, iter("aa"), name="nightly", user=user)
        assert [outcome.output async for outcome in batch] == ["Done."] * 2
        assert len(model.requests) == request_count


async def test_a_failed_assertion_in_a_tool_propagates_to_the_test():
    def refund(order: str) -> None:
        assert order == "18"

    agent = lw.Agent(ScriptedModel(call("refund", order="17")), tools=[refund])
    with pytest.raises(AssertionError, match="17"):
        await anext(run_batch(agent, ["Refund 17."]))
