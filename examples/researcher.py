"""An agent that researches public pages with parallel sub-agents, and writes a report.

python examples/researcher.py "What is new in the releases at https://docs.python.org/3/whatsnew/?"
loopwright run examples/researcher.py:build_agent "A question, with the URL to start from"

The session holds no private data, so it follows links freely. Only the report needs approval.
"""

import argparse
from collections.abc import Sequence

import loopwright as lw
from loopwright.toolkits import files, web


def build_agent(directory: str = ".", allow_private: Sequence[str] = ()) -> lw.Agent:
    [fetch_url] = web(allow_private=allow_private)
    # The researcher cannot read files. After reading one, it would need approval for each link.
    [write_file] = [tool for tool in files(directory) if tool.name == "write_file"]

    # Each reader has its own context window, so the researcher's contains only their findings.
    reader = lw.Agent(
        "auto",
        name="reader",
        instructions="Answers one question from a URL and the pages that it links to, with quotes "
        "and their URLs.",
        tools=[fetch_url],
    )
    return lw.Agent(
        "auto",
        name="researcher",
        instructions="Read the page that the user gives. Then give each part of the question to a "
        "reader, all at once, with a link to start from. Write only what they found to report.md.",
        tools=[fetch_url, reader.as_tool(), write_file],
        budget=lw.Budget(usd=2),  # The limit includes the readers' cost.
    )


def confirm_call(call: lw.Pending) -> bool:
    for line in (call.preview or str(call.arguments)).splitlines():
        print(line if line.isprintable() else ascii(line))  # A page may have written this text.
    return input(f"Run {call.tool}? [y/N] ") == "y"


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("question")
    parser.add_argument("--allow-private", action="append", default=[], metavar="HOST")
    options = parser.parse_args()

    agent = build_agent(allow_private=options.allow_private).replace(approver=confirm_call)
    print(agent.run_sync(options.question).output)
