"""A project directory, and an agent that makes one workspace call at a time in it."""

import os
import shutil
import subprocess

import loopwright as lw
from loopwright.testing import ScriptedModel, call
from loopwright.toolkits import workspace

SECRET = "correct-horse-battery"


def write_files(root, contents_by_path):
    for path, content in contents_by_path.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(content if isinstance(content, bytes) else content.encode())


def read_files(root):
    """Return the content of each file under `root`, or the target of each link, except .git."""
    return {
        str(path.relative_to(root)): path.readlink() if path.is_symlink() else path.read_bytes()
        for path in root.rglob("*")
        if (path.is_symlink() or path.is_file()) and ".git" not in path.relative_to(root).parts
    }


def run_git(root, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.test"]
    command = ["git", *identity, "-c", "gc.auto=0", *arguments]
    return subprocess.run(command, cwd=root, check=True, capture_output=True, text=True).stdout


def commit_all(root):
    for arguments in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "First commit"]):
        run_git(root, *arguments)


def install_bubblewrap_script(directory, body):
    """Return a PATH on which `bwrap` is the shell script `body`. $real is the real program."""
    directory.mkdir(exist_ok=True)
    (directory / "bwrap").write_text(f"#!/bin/sh\nreal={shutil.which('bwrap')}\n{body}\n")
    (directory / "bwrap").chmod(0o755)
    return f"{directory}{os.pathsep}{os.environ['PATH']}"


WITHOUT_OVERLAY = """\
case "$*" in
    --help) $real --help | /bin/grep -v overlay;;
    *--overlay-src*) echo "bwrap: Unknown option --overlay-src" >&2; exit 1;;
    *) exec $real "$@";;
esac"""


class Driver:
    """Runs one prompt for each call, in one `session` of `store`, on a workspace of `root`."""

    def __init__(self, root, *, store=None, session="s", **options):
        self.root, self.session, self._replies = root, session, []
        self.model = ScriptedModel(lambda _: self._replies.pop(0) if self._replies else "Done.")
        self.agent = lw.Agent(self.model, tools=workspace(root, **options), store=store)

    def run(self, *replies):
        self._replies = list(replies)
        return self.agent.run_sync("Go on.", session=self.session)

    def call_tool(self, tool, /, **arguments):
        result = self.run(call(tool, **arguments))
        assert result.done, result.pending
        return get_last_tool_result(result)

    def run_command(self, command):
        """Return the output of `command`, which must succeed."""
        result = self.call_tool("run_command", command=command)
        assert result.status == "ok", result.text
        return result.text

    def run_python(self, code):
        return self.call_tool("run_python", code=code)

    def request_apply(self):
        [pending] = self.run(call("apply_changes")).pending
        return pending

    def approve(self, pending):
        return get_last_tool_result(self.agent.resume_sync(self.session, approve=[pending]))

    def apply(self):
        """Approve the staged changes, which must apply, and return their preview."""
        result = self.approve(pending := self.request_apply())
        assert result.status == "ok", result.text
        return pending.preview


def get_last_tool_result(result):
    return [message for message in result.messages if isinstance(message, lw.ToolResult)][-1]
