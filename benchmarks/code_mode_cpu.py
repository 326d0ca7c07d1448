"""Measure the CPU time of a program's inner call, workers included, beside Pydantic AI's.

    pip install "pydantic-ai-harness[code-mode]==1.1.0"
    python benchmarks/code_mode_cpu.py

Each measurement has its own process, a scripted model in it, and an async tool with a 1 kB result.
It divides the CPU time of whole runs, 10,000 calls in all, by the number of calls.

The time includes each program's type check.
"""

import asyncio
import statistics
import subprocess
import sys
import tempfile
import time

import psutil

import loopwright as lw
from loopwright.testing import ScriptedModel, call

TOTAL_CALL_COUNT = 10_000
REPEAT_COUNT = 3
PROGRAMS = {
    "sequential": "total = 0\nfor n in range({count}):\n"
    "    total += (await get_row(n=n))['n']\ntotal",
    "gather": "import asyncio\n"
    "rows = await asyncio.gather(*[get_row(n=n) for n in range({count})])\n"
    "sum(row['n'] for row in rows)",
}
TEXT = "The parcel left the depot on time, and a driver signed for it. " * 16


async def get_row(n: int) -> dict:
    """Return one row."""
    return {"n": n, "text": TEXT}


def build_loopwright_agent(code, tools=(), **settings):
    def generate_reply(request):
        last_message = request.messages[-1]
        is_result = type(last_message) is lw.ToolResult
        return last_message.text if is_result else call("run_code", code=code)

    tools = [lw.tool(get_row, read_only=True), *tools]
    model = ScriptedModel(generate_reply)
    return lw.Agent(model, tools=tools, extensions=[lw.CodeMode()], **settings)


def build_pydantic_agent(code):
    from pydantic_ai import Agent
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel
    from pydantic_ai_harness import CodeMode

    async def generate_reply(messages, _):
        if len(messages) == 1:
            return ModelResponse([ToolCallPart("run_code", {"code": code})])
        return ModelResponse([TextPart(str(messages[-1].parts[0].content))])

    code_mode = CodeMode(max_tool_calls=10**5, resource_limits={"max_suspensions": 10**6})
    return Agent(FunctionModel(generate_reply), tools=[get_row], capabilities=[code_mode])


def read_cpu_seconds():
    """Return the CPU time of this process and of its workers, running or ended."""
    process = psutil.Process()
    times = [item.cpu_times() for item in process.children(recursive=True)]
    own_times = process.cpu_times()
    ended_seconds = own_times.children_user + own_times.children_system
    return time.process_time() + ended_seconds + sum(item.user + item.system for item in times)


async def measure_call_ms(runtime, shape, count):
    build_agent = build_loopwright_agent if runtime == "loopwright" else build_pydantic_agent
    await build_agent(PROGRAMS[shape].format(count=10)).run("Warm up.")
    agent = build_agent(PROGRAMS[shape].format(count=count))
    start_seconds = read_cpu_seconds()
    for _ in range(TOTAL_CALL_COUNT // count):
        result = await agent.run("Add them up.")
        assert result.output == str(sum(range(count))), result.output
    return (read_cpu_seconds() - start_seconds) / TOTAL_CALL_COUNT * 1000


async def measure_concurrent_seconds(program_count):
    barrier = asyncio.Barrier(program_count)

    @lw.tool(read_only=True)
    async def wait_for_others() -> None:
        await barrier.wait()

    code = "await wait_for_others()\n" + PROGRAMS["sequential"].format(count=10)
    agent, start_time = build_loopwright_agent(code, [wait_for_others]), time.perf_counter()
    results = await asyncio.gather(*(agent.run("Go.") for _ in range(program_count)))
    assert {result.output for result in results} == {"45"}
    return time.perf_counter() - start_time


async def measure_resume_seconds(store_url, count):
    confirm = lw.tool(lambda: "Confirmed.", name="confirm", needs_approval=True)
    code = PROGRAMS["sequential"].format(count=count) + "\nawait confirm()"
    agent = build_loopwright_agent(code, [confirm], store=store_url)
    result = await agent.run("Go.")
    start_time = time.perf_counter()
    assert (await agent.resume(result.session, approve=result.pending)).output == "Confirmed."
    return time.perf_counter() - start_time


def main():
    print("CPU ms per call   calls  loopwright  pydantic_ai  ratio")
    for shape in PROGRAMS:
        for count in (100, 1000, 10_000):
            samples = {"loopwright": [], "pydantic_ai": []}
            for _ in range(REPEAT_COUNT):
                for runtime, values in samples.items():
                    command = [sys.executable, __file__, runtime, shape, str(count)]
                    values.append(float(subprocess.check_output(command)))
            ours, theirs = map(statistics.median, samples.values())
            print(f"{shape:15}{count:8,}{ours:12.3f}{theirs:13.3f}{ours / theirs:7.2f}", flush=True)
    print(f"200 programs at once: {asyncio.run(measure_concurrent_seconds(200)):.2f} s")
    with tempfile.TemporaryDirectory() as directory:
        for count in (1000, 10_000):
            seconds = asyncio.run(measure_resume_seconds(f"{directory}/runs.db", count))
            print(f"Resuming after {count:,} calls, on SQLite: {seconds:.2f} s")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(asyncio.run(measure_call_ms(*sys.argv[1:3], int(sys.argv[3]))))
    else:
        main()
