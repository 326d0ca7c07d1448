"""An approval covers the diff that was shown, and not one that differs when the call runs."""

import itertools

import pytest

import loopwright as lw
from loopwright.testing import ScriptedModel, call
from loopwright.toolkits import files


def build_editor(root, *calls):
    tools = [tool.replace(needs_approval=True) for tool in files(root)]
    return lw.Agent(ScriptedModel(list(calls), "Done."), tools=tools)


@pytest.mark.parametrize("action", ["approve", "deny"])
@pytest.mark.parametrize("original_text", [None, "old\n"])
async def test_a_write_is_pending_again_if_its_file_changed(tmp_path, original_text, action):
    path = tmp_path / "notes.txt"
    if original_text:
        path.write_text(original_text)
    agent = build_editor(tmp_path, call("write_file", path="notes.txt", text="new\n"))
    result = await agent.run("Go.", session="s")
    path.write_text("old\nunsaved work\n")
    [pending] = (await agent.resume("s", approve=result.pending)).pending
    assert "-unsaved work" in pending.preview and "unsaved work" in path.read_text()
    assert await lw.replay(agent, "s") is None
    assert (await agent.resume("s", **{action: [pending]})).done
    assert (path.read_text() == "new\n") == (action == "approve")
    assert await lw.replay(agent, "s") is None


async def test_edits_that_only_move_each_other_take_one_decision(tmp_path):
    (path := tmp_path / "notes.txt").write_text("a\nb\n")
    calls = [call("edit_file", path="notes.txt", old=old, new=f"{old}\n{old}2") for old in "ab"]
    agent = build_editor(tmp_path, *calls)
    assert (await agent.resume("s", approve=(await agent.run("Go.", session="s")).pending)).done
    assert path.read_text() == "a\na2\nb\nb2\n"


@pytest.mark.parametrize("template", ["Sent at {}.", "@@ -0,0 +1 @@\n+id {}"])
async def test_a_preview_that_differs_every_time_takes_one_decision(template):
    counter = itertools.count()

    @lw.tool(needs_approval=True, preview=lambda: template.format(next(counter)))
    def send(text: str) -> str:
        return "Sent."

    agent = lw.Agent(ScriptedModel(call("send", text="Hi."), "Done."), tools=[send])
    assert (await agent.resume("s", approve=(await agent.run("Go.", session="s")).pending)).done


@pytest.mark.parametrize("action", ["approve", "deny"])
@pytest.mark.parametrize(
    "content", [b"unsaved work\n", b"line\n" * 300_000], ids=["small", "large"]
)
async def test_an_edit_that_overwrites_unseen_content_is_pending_again(tmp_path, content, action):
    (path := tmp_path / "other.txt").write_bytes(content)
    agent = build_editor(tmp_path, call("write_file", path="notes.txt", text="new\n"))
    [pending] = (await agent.run("Go.", session="s")).pending
    arguments = {"path": "other.txt", "text": "mine\n"}
    [pending] = (await agent.resume("s", approve={pending.id: arguments})).pending
    assert pending.arguments == arguments and "other.txt" in pending.preview
    assert path.read_bytes() == content

    result = await agent.resume("s", **{action: [pending]})
    assert result.done and not (tmp_path / "notes.txt").exists()
    assert path.read_bytes() == (b"mine\n" if action == "approve" else content)
    assert action == "deny" or "A person changed the arguments" in result.messages[2].text
    assert await lw.replay(agent, "s") is None


@pytest.mark.parametrize("is_file_changed", [False, True])
async def test_edited_text_is_pending_again_only_if_its_file_changed(tmp_path, is_file_changed):
    (path := tmp_path / "notes.txt").write_text("title\nold\n")
    agent = build_editor(tmp_path, call("write_file", path="notes.txt", text="title\nnew\n"))
    [pending] = (await agent.run("Go.", session="s")).pending
    if is_file_changed:
        path.write_text("title\nold\nunsaved work\n")
    result = await agent.resume("s", approve={pending.id: {"path": "notes.txt", "text": "mine\n"}})
    assert bool(result.pending) == is_file_changed == (path.read_text() != "mine\n")


async def test_an_edit_whose_preview_fails_stays_pending():
    def preview_message(text):
        if not text:
            raise lw.ToolError("text is empty.")
        return text

    @lw.tool(needs_approval=True, preview=preview_message)
    def send(text: str) -> str:
        return "Sent."

    agent = lw.Agent(ScriptedModel(call("send", text="Hi."), "Done."), tools=[send])
    [pending] = (await agent.run("Go.", session="s")).pending
    [rejected] = (await agent.resume("s", approve={pending.id: {"text": ""}})).pending
    assert (rejected.id, rejected.error) == (pending.id, "text is empty.")
