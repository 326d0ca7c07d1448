"""Compare the CPU time of an evaluation with that of pydantic-evals driving Pydantic AI.

    python benchmarks/evaluations.py [--cases 1000]

Both score the same cases against one scripted provider on loopback, each in a process of its own.
A case makes one tool call and then answers. The peer is installed in a temporary environment.

Eight cases run at once, and imports are excluded. The peer stores no sessions, and its time
includes that of the Anthropic SDK, through which it sends requests.
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

PEER_PACKAGES = ["pydantic-evals", "pydantic-ai-slim[anthropic]"]
MODEL = "claude-sonnet-4-6"
INSTRUCTIONS = "Look up the key, and then answer."
CONCURRENCY = 8
WARM_UP_CASE_COUNT = 8


async def lookup(key: str) -> str:
    """Return the value of a key."""
    return f"value of {key}"


def build_loopwright(url, store):
    import loopwright as lw
    from loopwright import evals

    model = lw.model(f"anthropic:{MODEL}", base_url=url, api_key="x")
    tools = [lw.tool(lookup, read_only=True)]
    agent = lw.Agent(model, instructions=INSTRUCTIONS, tools=tools, store=store)

    async def count_passes(prompts):
        cases = [evals.Case(prompt, expected="done") for prompt in prompts]
        report = await evals.evaluate(agent, cases, concurrency=CONCURRENCY)
        return sum(case.pass_count for case in report.cases)

    return f"loopwright, {'SQLite' if store else 'memory'} store", count_passes


def build_peer(url):
    from pydantic_ai import Agent
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_evals import Case, Dataset
    from pydantic_evals.evaluators import Contains

    model = AnthropicModel(MODEL, provider=AnthropicProvider(base_url=url, api_key="x"))
    agent = Agent(model, instructions=INSTRUCTIONS, tools=[lookup])

    async def run_prompt(prompt):
        return (await agent.run(prompt)).output

    async def count_passes(prompts):
        cases = [Case(name=prompt, inputs=prompt) for prompt in prompts]
        dataset = Dataset(name="benchmark", cases=cases, evaluators=[Contains("done")])
        report = await dataset.evaluate(run_prompt, max_concurrency=CONCURRENCY, progress=False)
        return sum(case.assertions["Contains"].value for case in report.cases)

    versions = version("pydantic-evals"), version("pydantic-ai-slim")
    return "pydantic-evals {}, Pydantic AI {}".format(*versions), count_passes


async def measure_cpu(target, url, case_count):
    """Print the CPU seconds of `case_count` cases on `target`, without imports and warm-up."""
    if target == "peer":
        name, count_passes = build_peer(url)
    else:
        store = "sqlite:///evaluations.db" if target == "sqlite" else None
        name, count_passes = build_loopwright(url, store)
    await count_passes([f"Warm-up {index}" for index in range(WARM_UP_CASE_COUNT)])
    start_time = time.process_time()
    pass_count = await count_passes([f"Question {index}" for index in range(case_count)])
    cpu_seconds = time.process_time() - start_time
    if pass_count != case_count:
        raise SystemExit(f"{name} passed {pass_count} of {case_count} cases.")
    print(json.dumps([name, cpu_seconds]))


def compare_targets(case_count, directory):
    script = Path(__file__).resolve()
    subprocess.run([sys.executable, "-m", "venv", directory / "peer"], check=True)
    peer_python = directory / "peer" / ("Scripts" if os.name == "nt" else "bin") / "python"
    subprocess.run([peer_python, "-m", "pip", "install", "-q", *PEER_PACKAGES], check=True)
    provider_command = [sys.executable, script.parent / "race" / "provider.py"]
    with subprocess.Popen(provider_command, stdout=subprocess.PIPE, text=True) as provider:
        try:
            url = f"http://127.0.0.1:{int(provider.stdout.readline())}/1/1/1/0/plain"
            peer_seconds = None
            for target in ("peer", "memory", "sqlite"):
                python = peer_python if target == "peer" else sys.executable
                options = ["--target", target, "--url", url, "--cases", str(case_count)]
                output = subprocess.check_output([python, script, *options], cwd=directory)
                name, seconds = json.loads(output.splitlines()[-1])
                peer_seconds = peer_seconds or seconds
                print(f"{name}: {seconds:.2f} s of CPU, {seconds / peer_seconds:.0%}", flush=True)
        finally:
            provider.terminate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", type=int, default=1000)
    parser.add_argument("--target", help=argparse.SUPPRESS)
    parser.add_argument("--url", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.target:
        asyncio.run(measure_cpu(options.target, options.url, options.cases))
    else:
        with tempfile.TemporaryDirectory() as temporary_directory:
            compare_targets(options.cases, Path(temporary_directory))
