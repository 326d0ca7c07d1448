"""Measure what a workspace adds to a command, and how long it takes to open and to diff.

    python -m benchmarks.workspace [FILE_COUNT ...]

Each figure is the median elapsed time of a tool call through `Agent.run`, on a SQLite store.

The root is an overlay of a Git repository with ten files in each directory. Before a call, the
workspace checks each directory for edits. From 1,000 directories, on a local Linux file system, it
does so only after an inotify event.
"""

import asyncio
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import loopwright as lw
from loopwright.testing import ScriptedModel, call
from loopwright.toolkits import workspace
from tests.support.workspace import commit_all, run_git, write_files

FILES_PER_DIRECTORY = 10
REPEAT_COUNT = 5
COMMAND_COUNT = 50


def create_repository(root, file_count):
    contents = {".gitignore": ".env\n", ".env": "TOKEN=unused\n"}
    for index in range(file_count):
        directory = index // FILES_PER_DIRECTORY
        contents[f"p{directory // 100}/d{directory}/f{index}.py"] = f"value = {index}\n"
    write_files(root, contents)
    commit_all(root)
    run_git(root, "gc", "-q")


async def time_calls(agent, session, calls):
    """Return the milliseconds from each of `calls` to the next request, or to the pause."""
    replies, times = iter([*calls, "Done."]), []

    def generate_reply(_):
        times.append(time.perf_counter())
        return next(replies)

    result = await agent.replace(model=ScriptedModel(generate_reply)).run("Go.", session=session)
    assert not any(item.failed for item in result.new_messages if type(item) is lw.ToolResult)
    times.append(time.perf_counter())
    return [(times[index + 1] - times[index]) * 1000 for index in range(len(calls))]


async def measure_repository(directory, file_count):
    create_repository(root := directory / "root", file_count)
    agent = lw.Agent(ScriptedModel(), tools=workspace(root), store=directory / "runs.db")
    samples = {}

    def add_sample(name, milliseconds):
        samples.setdefault(name, []).append(milliseconds)

    for index in range(REPEAT_COUNT):
        calls = {
            "open, with a first command": call("run_command", command="true"),
            "first file tool": call("read_file", path="p0/d0/f0.py"),
            "edit": call("edit_file", path="p0/d0/f0.py", old="value", new="number"),
            "first git status": call("run_command", command="git status"),
            "first run_python": call("run_python", code="1"),
            "later run_python": call("run_python", code="2"),
        }
        times = await time_calls(agent, f"s{index}", calls.values())
        for name, milliseconds in zip(calls, times, strict=True):
            add_sample(name, milliseconds)
        for number in range(COMMAND_COUNT // REPEAT_COUNT):
            await asyncio.sleep(0.3)  # After a pause, as for a real model, the root is rechecked.
            command = call("run_command", command=f"echo {number}")
            add_sample("a command", *await time_calls(agent, f"s{index}", [command]))
            start_time = time.perf_counter()
            subprocess.run(["/bin/bash", "-c", f"echo {number}"], capture_output=True)
            add_sample("the same, unconfined", (time.perf_counter() - start_time) * 1000)
        add_sample("diff", *await time_calls(agent, f"s{index}", [call("apply_changes")]))
    print(f"{file_count:,} files")
    for name, values in samples.items():
        print(f"  {name:28} {statistics.median(values):8.1f} ms")


if __name__ == "__main__":
    for file_count in map(int, sys.argv[1:] or [500, 50_000]):
        with tempfile.TemporaryDirectory() as directory:
            os.environ["LOOPWRIGHT_HOME"] = f"{directory}/data"
            asyncio.run(measure_repository(Path(directory), file_count))
