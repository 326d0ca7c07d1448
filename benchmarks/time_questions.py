"""The embedded model's accuracy and latency on time questions, through the CLI.

    python benchmarks/time_questions.py accuracy [--split tuning]
    python benchmarks/time_questions.py latency OTHER_PYTHON [--pairs 9]

`accuracy` runs one command for each question: 40 in `test` and 100 in `tuning`. An answer is
correct if it contains every expected value.

`latency` takes a seeded sample of the test questions. It alternates commands between this
environment and that of OTHER_PYTHON, which has another version of loopwright, after one unmeasured
command in each. CPU time is reported on POSIX only.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime

from time_question_cases import build_test_cases, build_tuning_cases

SPLITS = {"tuning": build_tuning_cases, "test": build_test_cases}


def run_command(python, question):
    """Return the command's JSON result, its tool call log, and its wall and CPU seconds."""
    command = [python, "-P", "-m", "loopwright", "run", "--model", "local", "--json", question]
    with tempfile.TemporaryDirectory() as home_directory:
        start_wall, start_cpu = time.perf_counter(), get_child_cpu_seconds()
        process = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            env=os.environ | {"LOOPWRIGHT_HOME": home_directory},
        )
        wall_seconds, cpu_seconds = (
            time.perf_counter() - start_wall,
            get_child_cpu_seconds() - start_cpu,
        )
    return json.loads(process.stdout or "{}"), process.stderr, wall_seconds, cpu_seconds


def get_child_cpu_seconds():
    times = os.times()
    return times.children_user + times.children_system


def measure_accuracy(split):
    cases = SPLITS[split]()
    correct_count = 0
    for question, *checks in cases:
        now = datetime.now(UTC)
        result, log, wall_seconds, cpu_seconds = run_command(sys.executable, question)
        answer = result.get("output") or ""
        is_correct = all(check(answer, now) for check in checks)
        correct_count += is_correct
        print(
            f"{'PASS' if is_correct else 'FAIL'} {wall_seconds:.0f} s, {cpu_seconds:.0f} s CPU: "
            f"{question}"
        )
        print(f"     {answer}" if is_correct else f"{log}     {answer}", flush=True)
    print(f"{split}: {correct_count} of {len(cases)} correct")


def measure_latency(other_python, pair_count):
    interpreters = {"other": other_python, "this": sys.executable}
    for python in interpreters.values():
        run_command(python, "What time is it in Oslo?")
    samples = {name: [] for name in interpreters}
    for question, *_ in random.Random(0).sample(build_test_cases(), pair_count):
        for name, python in interpreters.items():
            result, log, wall_seconds, cpu_seconds = run_command(python, question)
            if not result:
                sys.exit(log)
            samples[name].append((wall_seconds, cpu_seconds))
            print(
                f"{name:5} {wall_seconds:6.1f} s {cpu_seconds:6.1f} s CPU  {question}", flush=True
            )
    for index, metric in enumerate(("wall", "CPU")):
        other_median, own_median = (
            statistics.median(row[index] for row in samples[name]) for name in interpreters
        )
        if other_median:
            print(
                f"Median {metric}: {own_median:.1f} s against {other_median:.1f} s, "
                f"ratio {own_median / other_median:.2f}"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    subparsers = parser.add_subparsers(dest="mode", required=True)
    accuracy_parser, latency_parser = (
        subparsers.add_parser("accuracy"),
        subparsers.add_parser("latency"),
    )
    accuracy_parser.add_argument("--split", choices=SPLITS, default="test")
    latency_parser.add_argument("other_python")
    latency_parser.add_argument("--pairs", type=int, default=9)
    arguments = parser.parse_args()
    if arguments.mode == "accuracy":
        measure_accuracy(arguments.split)
    else:
        measure_latency(arguments.other_python, arguments.pairs)


if __name__ == "__main__":
    main()
