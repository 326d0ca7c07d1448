"""An agent that analyses the data files in a directory with Python, and returns a chart.

python examples/analyst.py DIRECTORY "Chart the monthly revenue in sales.csv"

It uses the packages of the directory's virtual environment, or else of this one, so install pandas
and matplotlib. Its code runs in a sandbox. Only saving its files to the directory needs approval.
"""

import argparse

import loopwright as lw
from loopwright.toolkits import workspace


def build_agent(directory: str = ".") -> lw.Agent:
    return lw.Agent(
        "auto",
        name="analyst",
        instructions="Answer with run_python, pandas and matplotlib. Look at the data first. "
        "Save each chart as a PNG file, and call apply_changes to deliver the files.",
        tools=workspace(directory),
        budget=lw.Budget(usd=2),
    )


def confirm_diff(call: lw.Pending) -> bool:
    for line in call.preview.expandtabs().splitlines():
        print(line if line.isprintable() else ascii(line))  # The model wrote this text.
    return input("Save these files? [y/N] ") == "y"


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("directory")
    parser.add_argument("question")
    options = parser.parse_args()

    agent = build_agent(options.directory).replace(approver=confirm_diff)
    result = agent.run_sync(options.question)
    for media in result.media:  # An application can show these without saving anything.
        print(media)
    print(result.output)
