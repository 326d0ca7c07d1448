"""Benchmark loopwright against hand-written SDK loops and six runtimes, on one scripted model.

    python benchmarks/race [--workloads NAME,...] [--only NAME,...] [--repeat N] [--no-large]
    python benchmarks/race --quick

The first run installs the peers into .venv-race. The `postgres` workload needs the server named by
LOOPWRIGHT_TEST_POSTGRES. Every peer runs once. Peers near the best value of any metric are then
repeated, and the best also runs at ten times the size. Values are medians, and lower is better.
Linux only.

`--quick` runs each workload's `leading_peers` once and loopwright three times, unless `--repeat` is
passed. At ten times the size, it runs the peer that leads the first metric, and the loopwright
variant that is worse on it.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path
from urllib.parse import urlsplit

from report import LOOPWRIGHT_VARIANTS, PEERS, TABLE_HEADER, format_rows, save_chart
from workloads import CORE_WORKLOADS, STARTUP_TIME, WORKLOADS, get_workload

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
ROOT = BENCHMARK_DIRECTORY.parent.parent
TRIAL_TIMEOUT_SECONDS = 300
MAX_RATIO_TO_REPEAT = 1.6  # The margin keeps one slow first trial from excluding the best peer.
TRIAL_ENVIRONMENT = {
    "ANTHROPIC_API_KEY": "x",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "AGNO_TELEMETRY": "false",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_PROXY": "127.0.0.1",
    "PYTHONDONTWRITEBYTECODE": "",
}


def restart_in_peer_environment():
    """Install the peers into .venv-race if it is out of date, and re-execute this script there."""
    venv, requirements = ROOT / ".venv-race", BENCHMARK_DIRECTORY / "requirements.txt"
    python, stamp_file = venv / "bin/python", venv / "installed"
    expected_stamp = requirements.read_bytes() + (ROOT / "pyproject.toml").read_bytes()
    if not (stamp_file.exists() and stamp_file.read_bytes() == expected_stamp):
        subprocess.run([sys.executable, "-m", "venv", "--clear", venv], check=True)
        # Two installs, because Strands requires an older mcp. Its MCP client is not used here.
        for arguments in ("-r", requirements), ("-e", f"{ROOT}[mcp,otel,postgres,server]"):
            command = [python, "-m", "pip", "install", "-q", "--no-warn-conflicts", *arguments]
            subprocess.run(command, check=True)
        stamp_file.write_bytes(expected_stamp)
    os.execv(python, [python, *sys.argv])


@contextlib.contextmanager
def create_store(workload):
    """Yield a SQLite path, the URL of a temporary Postgres database, or "" for no store."""
    if workload.store != "postgres":
        yield workload.store and "store.db"
        return
    import psycopg

    server_url, name = os.environ["LOOPWRIGHT_TEST_POSTGRES"], f"benchmark_{uuid.uuid4().hex}"
    with psycopg.connect(server_url, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
        try:
            yield urlsplit(server_url)._replace(path=f"/{name}").geturl()
        finally:
            connection.execute(f"DROP DATABASE {name} WITH (FORCE)")


def prepare_cli_run(workload, port):
    """Write the tool's file to the working directory, and return Python's arguments for the CLI."""
    Path("lookup.py").write_text('def lookup(key: str) -> str:\n    return key + " lorem" * 170\n')
    options = ["-m", "anthropic:claude-sonnet-4-6", "-T", "lookup.py", "--steps", "99", "-q"]
    url = f"http://127.0.0.1:{port}/{workload.step_count}/1/1/0/plain"
    return ["-m", "loopwright", "run", "Task", "--base-url", url, *options]


def run_trial(name, workload_name, size, port):
    """Return one trial's metrics, or None if it fails or `name` does not support the workload."""
    workload = get_workload(workload_name, size)
    uses_cli = "cli" in workload and name in LOOPWRIGHT_VARIANTS
    with (
        tempfile.TemporaryDirectory() as directory,
        contextlib.chdir(directory),
        create_store(workload) as store,
    ):
        arguments = [BENCHMARK_DIRECTORY / "trial.py", name, workload_name, size, port, store]
        command = [sys.executable, *(prepare_cli_run(workload, port) if uses_cli else arguments)]
        start_time = time.perf_counter()
        try:
            process = subprocess.run(
                command,
                input="",
                capture_output=True,
                text=True,
                env=os.environ | TRIAL_ENVIRONMENT | {"XDG_DATA_HOME": directory},
                timeout=TRIAL_TIMEOUT_SECONDS,
            )
        except subprocess.TimeoutExpired as error:
            process = subprocess.CompletedProcess(command, 1, "", str(error))
        elapsed_seconds = time.perf_counter() - start_time
    if process.returncode or (uses_cli and process.stdout.strip() != "done"):
        print(f"{name} failed {workload_name}: {process.stderr.strip()[-300:]!r}", file=sys.stderr)
        return None
    metrics = {} if uses_cli else json.loads(process.stdout.splitlines()[-1])
    return None if metrics is None else metrics | {STARTUP_TIME: elapsed_seconds}


def compute_medians(trials_by_name, metric):
    """Return the median of `metric` for each implementation whose trials all succeeded."""
    return {
        name: statistics.median(trial[metric] for trial in trials)
        for name, trials in trials_by_name.items()
        if all(trials)
    }


def select_peers(trials_by_name, metrics, max_ratio):
    """Return the peers that are within `max_ratio` of the best peer on any of `metrics`."""
    peer_trials = {name: trials for name, trials in trials_by_name.items() if name in PEERS}
    return {
        name
        for medians in (compute_medians(peer_trials, metric) for metric in metrics)
        for name, median in medians.items()
        if median <= max_ratio * min(medians.values())
    }


def run_workload(workload_name, options, port):
    """Return the medians of one workload, keyed by size, metric and implementation name."""
    workload, names = WORKLOADS[workload_name], options.only.split(",")
    metrics = list(workload.targets)
    if options.quick:
        names = [name for name in names if name in (*LOOPWRIGHT_VARIANTS, *workload.leading_peers)]
    trials = {
        name: [trial]
        for name in names
        if (name != "loopwright_chat" or workload_name in CORE_WORKLOADS)
        and (trial := run_trial(name, workload_name, "default", port))
    }

    def select_names(max_ratio):
        peers = select_peers(trials, metrics, max_ratio)
        return [name for name in trials if name in LOOPWRIGHT_VARIANTS or name in peers]

    repeated_names = select_names(MAX_RATIO_TO_REPEAT) * ((options.repeat or 5) - 1)
    if options.quick and not options.repeat:
        repeated_names = [name for name in trials if name in LOOPWRIGHT_VARIANTS] * 2
    for name in repeated_names:
        trials[name].append(run_trial(name, workload_name, "default", port))
    results = {"default": {metric: compute_medians(trials, metric) for metric in metrics}}
    if options.no_large:
        return results
    large_names = select_names(1)
    if options.quick:
        medians, peers = results["default"][metrics[0]], select_peers(trials, metrics[:1], 1)
        variants = sorted(medians.keys() & LOOPWRIGHT_VARIANTS, key=medians.get)
        large_names = [*variants[-1:], *peers]
        metrics = [metric for metric in metrics if select_peers(trials, [metric], 1) == peers]
    trials = {name: [run_trial(name, workload_name, "large", port)] for name in large_names}
    return results | {"large": {metric: compute_medians(trials, metric) for metric in metrics}}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default=",".join(LOOPWRIGHT_VARIANTS + PEERS))
    parser.add_argument("--workloads", default=",".join(WORKLOADS))
    parser.add_argument("--repeat", type=int)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--no-large", action="store_true")
    parser.add_argument("--out", type=Path, default=ROOT / "build/race")
    options = parser.parse_args()
    if not importlib.util.find_spec("agno"):
        restart_in_peer_environment()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    options.out.mkdir(parents=True, exist_ok=True)
    results = {}
    command = [sys.executable, BENCHMARK_DIRECTORY / "provider.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as provider:
        try:
            port = provider.stdout.readline().strip()
            print(TABLE_HEADER)
            for workload_name in options.workloads.split(","):
                if workload_name == "postgres" and "LOOPWRIGHT_TEST_POSTGRES" not in os.environ:
                    continue
                results[workload_name] = run_workload(workload_name, options, port)
                print(*format_rows(workload_name, results[workload_name]), sep="\n", flush=True)
                (options.out / "race.json").write_text(json.dumps(results, indent=1))
        finally:
            provider.terminate()
    save_chart(results, options.out / "race.png")
    print(f"Wrote the results and the chart to {options.out}", file=sys.stderr)


main()
