"""A coding agent that works in a sandboxed view of a directory. You approve one diff at the end.

python examples/coder.py DIRECTORY "Add a function that computes the median, with a test"
loopwright run examples/coder.py:build_agent "Fix the failing tests in the current directory"

Its commands have no network and cannot change the directory, so they run without approval.
"""

import argparse

import loopwright as lw
from loopwright.toolkits import workspace


def build_agent(directory: str = ".") -> lw.Agent:
    return lw.Agent(
        "auto",
        name="coder",
        instructions="Read the code before you change it, and run the tests afterwards. "
        "When they pass, review `git diff` and call apply_changes.",
        tools=workspace(directory),
        budget=lw.Budget(usd=2),
    )


def confirm_diff(call: lw.Pending) -> bool:
    for line in call.preview.expandtabs().splitlines():
        print(line if line.isprintable() else ascii(line))  # The model wrote this text.
    return input("Apply it? [y/N] ") == "y"


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("directory")
    parser.add_argument("task", nargs="?", default="Fix the failing tests.")
    options = parser.parse_args()

    agent = build_agent(options.directory).replace(approver=confirm_diff)
    print(agent.run_sync(options.task).output)
