"""Run one implementation on one workload in this process, and print its metrics as JSON.

The trial fails unless every answer is correct and every tool call ran exactly once.
"""

import asyncio
import contextlib
import glob
import json
import os
import resource
import sys
import time

import frameworks
import loopwright_agent
import sdk_loops
from tools import (
    MCP_CALL_LOG,
    MCP_SERVER_COMMAND,
    SERVER_TOKEN,
    build_tools,
    executed_calls,
    rename_function,
)
from workloads import (
    DELTA_CPU,
    DISK_USAGE,
    PEAK_MEMORY,
    STEP_CPU,
    WALL_TIME,
    WARM_UP_PROMPT,
    get_workload,
)

BUILDERS = {
    "loopwright": loopwright_agent.build_loopwright,
    "loopwright_chat": loopwright_agent.build_loopwright_chat,
    "bare_sdk": sdk_loops.build_bare_sdk,
    "tool_runner": sdk_loops.build_tool_runner,
    "pydantic_ai": frameworks.build_pydantic_ai,
    "openai_agents": frameworks.build_openai_agents,
    "langgraph": frameworks.build_langgraph,
    "strands": frameworks.build_strands,
    "agno": frameworks.build_agno,
}


async def build_implementation(name, workload, port, store, stack):
    """Return a function that takes a prompt and returns the answer of implementation `name`."""
    mode = next((mode for mode in ("typed", "unbuffered") if mode in workload), "plain")
    host, tools, builder = f"http://127.0.0.1:{port}", build_tools(workload), BUILDERS[name]
    url = (
        f"{host}/{workload.step_count}/{workload.calls_per_step}"
        f"/{workload.delta_count}/{workload.delay_ms}/{mode}"
    )
    is_loopwright = name.startswith("loopwright")
    if "tracing" in workload:
        install_null_exporter()
    if "sub_agents" in workload:  # Each tool call runs a second agent, which makes one tool call.
        child_url = f"{host}/1/1/1/0/plain"
        if is_loopwright:
            return builder(workload, url.replace("plain", "task"), tools, store, child_url)
        tools = [wrap_as_tool(builder(workload, child_url, tools, store)), *tools[1:]]
    if "mcp" in workload and not is_loopwright:  # Peers call the official client from a tool.
        import mcp

        command, *args = MCP_SERVER_COMMAND
        client = mcp.Client(mcp.StdioServerParameters(command=command, args=args))
        await stack.enter_async_context(client)

        async def call_mcp_tool(key):
            return (await client.call_tool("lookup", {"key": key})).content[0].text

        tools = [wrap_as_tool(call_mcp_tool), *tools[1:]]
    implementation = builder(workload, url, tools, store)
    if "server" not in workload:
        return implementation
    return start_server(implementation if is_loopwright else build_app(implementation), stack)


def wrap_as_tool(function):
    async def get_record(key: str) -> str:
        """Look a record up by its key."""
        return await function(key)

    return rename_function(get_record, "lookup")


def install_null_exporter():
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(SpanExporter()))
    trace.set_tracer_provider(provider)


def build_app(run_prompt):
    """Return a minimal ASGI application for a peer: one route, with no validation."""
    from starlette.applications import Starlette
    from starlette.responses import JSONResponse
    from starlette.routing import Route

    async def start_run(request):
        return JSONResponse({"output": await run_prompt((await request.json())["prompt"])})

    return Starlette(routes=[Route("/api/runs", start_run, methods=["POST"])])


def start_server(app, stack):
    """Serve `app` on loopback, and return a function that posts a prompt to it."""
    import socket

    import aiohttp
    import uvicorn

    listener = socket.create_server(("127.0.0.1", 0))
    server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
    stack.callback(asyncio.create_task(server.serve([listener])).cancel)
    client = aiohttp.ClientSession(headers={"Authorization": f"Bearer {SERVER_TOKEN}"})
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/api/runs"

    async def post_prompt(prompt):
        async with client.post(url, json={"prompt": prompt}) as response:
            return (await response.json())["output"]

    return post_prompt


async def measure_trial(name, workload, is_large, port, store, stack):
    run_prompt = await build_implementation(name, workload, port, store, stack)

    def check_answer(answer):
        words = answer.words if "typed" in workload else answer.split()
        assert words == ["done"] * workload.delta_count, str(answer)[:200]

    async def run_and_check(prompt):
        check_answer(await run_prompt(prompt))

    async def run_batch(prompts):
        if "sync" in workload:
            await asyncio.to_thread(lambda: [check_answer(run_prompt(text)) for text in prompts])
        elif workload.concurrent:
            await asyncio.gather(*map(run_and_check, prompts))
        else:
            for prompt in prompts:
                await run_and_check(prompt)

    # The warm-up is the only run of the `cold` workload. At the large size, it has one step.
    is_shortened = is_large and workload.run_count and workload.step_count > 1
    await run_batch([WARM_UP_PROMPT if is_shortened else "Task 0"])
    cpu_start, wall_start = time.process_time(), time.perf_counter()
    await run_batch([f"Task {index}" for index in range(workload.run_count)])
    cpu_seconds, wall_seconds = time.process_time() - cpu_start, time.perf_counter() - wall_start
    total_runs = workload.run_count + (1 / workload.step_count if is_shortened else 1)
    call_count = os.path.getsize(MCP_CALL_LOG) if "mcp" in workload else len(executed_calls)
    expected_count = round(total_runs * workload.step_count * workload.calls_per_step)
    assert call_count == expected_count, call_count
    if workload.store == "sqlite":
        import sqlite3

        sqlite3.connect(store).execute("pragma wal_checkpoint(truncate)").fetchall()
    cpu_per_run = cpu_seconds / max(workload.run_count, 1)
    steps_per_run = 1 + workload.step_count * (3 if "sub_agents" in workload else 1)
    return {
        WALL_TIME: wall_seconds,
        STEP_CPU: 1e3 * cpu_per_run / steps_per_run,
        DELTA_CPU: 1e6 * cpu_per_run / workload.delta_count,
        PEAK_MEMORY: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        DISK_USAGE: sum(map(os.path.getsize, glob.glob("*"))) / 1024 / total_runs,
    }


async def main(name, workload_name, size, port, store):
    workload = get_workload(workload_name, size)
    stack, metrics = contextlib.AsyncExitStack(), None
    with contextlib.suppress(NotImplementedError):
        metrics = await measure_trial(name, workload, size == "large", port, store or None, stack)
    print(json.dumps(metrics), flush=True)
    os._exit(0)  # Shutdown time is not measured.


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
