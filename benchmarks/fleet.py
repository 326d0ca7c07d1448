"""Measure a fleet's overhead, then soak-test it while its workers are killed and suspended.

    LOOPWRIGHT_TEST_TEMPORAL=127.0.0.1:7233 LOOPWRIGHT_TEST_POSTGRES=postgresql://... \\
        python benchmarks/fleet.py [--runs 1000] [--seed 1]

Both servers must be on this machine. Three `loopwright worker` processes run this file's agent
against a provider on loopback, with a daily spend limit for each user. The script prints Markdown
tables, and exits with status 1 if an invariant is violated. Linux only.
"""

import argparse
import asyncio
import os
import random
import signal
import sys
import tempfile
import time
import uuid
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import loopwright as lw
from loopwright.journal.entries import Ended, Started

WORKER_COUNT, CONCURRENCY, RUNS_PER_USER, SUSPEND_SECONDS = 3, 60, 20, 25
PRICE, USER_LIMIT_USD = lw.Price(3, 15), 0.10
REPORT_ROWS = [
    ("Worker CPU", "worker", "{:.1f} ms"),
    ("Client CPU, to submit and wait", "client", "{:.1f} ms"),
    ("Postgres CPU, in its backends", "postgres", "{:.1f} ms"),
    ("Postgres storage", "bytes", "{:,.0f} bytes"),
    ("Temporal history events", "events", "{:.0f}"),
]


@lw.tool(read_only=True)
async def read_page(page: int) -> str:
    """Read a page of the order."""
    return "lorem ipsum " * 85


async def charge_order(order: str) -> str:
    """Charge the customer for an order."""
    with open("writes", "a") as write_log:
        print(order, file=write_log)
    await asyncio.sleep(random.uniform(0, 0.3))
    return "paid"


@lw.tool(needs_approval=True)
async def refund_order(order: str) -> str:
    """Refund an order."""
    return await charge_order(order)


agent = lw.Agent(
    lw.model("anthropic:claude-sonnet-5-6", price=PRICE, max_tokens=100),
    name="soak",
    tools=[read_page, charge_order, refund_order],
    budget=lw.Budget(steps=20, user_usd_per_day=USER_LIMIT_USD),
)


def run_provider(pipe):
    """Send the provider's environment on `pipe`, serve until a stop message, then send the spend.

    A prompt has the form "USER ORDER TOOL...", and the provider calls those tools in order.
    """
    from tests.support.provider import Provider, Turn

    usd_by_user = Counter()

    def generate_reply(request):
        user, order, *tools = request.prompts[0].split()
        usage, step = lw.Usage(request.tokens, output=40), len(request.results)
        usd_by_user[user] += PRICE.cost(usage)
        if step >= len(tools):
            return Turn("done", usage=usage)
        arguments = {"page": step} if tools[step] == "read_page" else {"order": order}
        return Turn(calls=[(tools[step], arguments)], usage=usage)

    with Provider(generate_reply) as provider:
        pipe.send(provider.get_environment())
        pipe.recv()
    pipe.send(usd_by_user)


class WorkerPool:
    def __init__(self, directory, environment):
        self.directory, self.environment = directory, os.environ | environment
        self.processes, self.kill_count = [], 0

    async def start_worker(self):
        command = sys.executable, "-m", "loopwright", "worker", f"{Path(__file__).resolve()}:agent"
        with open(Path(self.directory, "log"), "ab") as log:
            process = await asyncio.create_subprocess_exec(
                *command, cwd=self.directory, env=self.environment, stdout=log, stderr=log
            )
        self.processes.append(process)

    async def kill_worker(self, process):
        self.processes.remove(process)
        if process.returncode is None:
            process.kill()
        await process.wait()

    async def wait_until_polling(self, client, task_queue):
        from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest

        request = DescribeTaskQueueRequest(
            namespace=client.namespace, task_queue={"name": task_queue}
        )
        service = client.workflow_service
        while len((await service.describe_task_queue(request)).pollers) < len(self.processes):
            if any(process.returncode is not None for process in self.processes):
                sys.exit(f"A worker exited:\n{Path(self.directory, 'log').read_text()}")
            await asyncio.sleep(0.1)

    async def inject_faults(self, finished_event):
        """Suspend one worker until its leases expire, and kill others until `finished_event`."""
        await asyncio.sleep(4)
        suspended_worker = self.processes[0]
        suspended_worker.send_signal(signal.SIGSTOP)
        loop = asyncio.get_running_loop()
        loop.call_later(SUSPEND_SECONDS, suspended_worker.send_signal, signal.SIGCONT)
        # After it resumes, it runs for at least 5 s, during which it could attempt a stale write.
        protected_until = loop.time() + SUSPEND_SECONDS + 5
        while True:
            await asyncio.sleep(random.uniform(5, 15))
            protected_worker = suspended_worker if loop.time() < protected_until else None
            if not finished_event.is_set():
                candidates = [
                    process for process in self.processes if process is not protected_worker
                ]
                await self.kill_worker(random.choice(candidates))
                await self.start_worker()
                self.kill_count += 1
            elif not protected_worker:
                return


async def run_concurrently(count, function):
    """Await `function(index)` for `count` indexes. Return the results and the rate per second."""
    semaphore, start_time = asyncio.Semaphore(CONCURRENCY), time.monotonic()

    async def run_with_limit(index):
        async with semaphore:
            return await function(index)

    results = await asyncio.gather(*map(run_with_limit, range(count)))
    return results, count / (time.monotonic() - start_time)


def read_cpu_ms(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK") * 1000


async def measure_overhead(fleet, workers, url, step_count, run_count):
    """Return the mean resource usage of a run of `step_count` steps, with no faults."""
    from tests.support.postgres import execute_sql

    def read_counters():
        backend_query = "SELECT pid FROM pg_stat_activity WHERE application_name = 'loopwright'"
        pids = execute_sql(url, f"{backend_query} AND datname = current_database()")
        return Counter(
            {("worker", process.pid): read_cpu_ms(process.pid) for process in workers.processes}
            | {("postgres", pid): read_cpu_ms(pid) for (pid,) in pids}
            | {("client", 0): time.process_time() * 1000}
            | {("bytes", 0): execute_sql(url, "SELECT pg_database_size(current_database())")[0][0]}
        )

    def start_run(index):
        user = uuid.uuid4().hex
        return fleet.run(f"{user} order {'read_page ' * (step_count - 1)}", user=user)

    initial_counters = read_counters()
    results, rate = await run_concurrently(run_count, start_run)
    assert all(result.steps == step_count and result.output == "done" for result in results)
    handle = fleet.client.get_workflow_handle(fleet.workflow_id(results[0].session))
    await handle.result()
    usage = Counter(rate=rate, events=(await handle.describe()).history_length)
    for (metric, _), amount in (read_counters() - initial_counters).items():
        usage[metric] += amount / run_count
    return usage


async def run_soak_test(fleet, workers, run_count):
    """Return the outcome of each run under injected faults, and the runs per second."""

    async def process_order(index):
        user, session = f"user-{index // RUNS_PER_USER}", f"order-{index}"
        write_tool = "refund_order" if index % 10 == 0 else "charge_order"
        prompt = f"{user} {session} read_page {write_tool}"
        try:
            result = await fleet.run(prompt, session=session, user=user, key="soak")
            if [pending.reason for pending in result.pending] == ["approval"]:
                await fleet.resume(session, approve=[result.pending[0].id])
                result = await fleet.result(session)
        except lw.Error as error:
            return error.reason if isinstance(error, lw.Halted) else repr(error)
        return "done" if result.done else "+".join(pending.reason for pending in result.pending)

    finished_event = asyncio.Event()
    fault_task = asyncio.create_task(workers.inject_faults(finished_event))
    try:
        return await run_concurrently(run_count, process_order)
    finally:
        finished_event.set()
        await fault_task


def print_capacity_estimate(run_usage):
    """Extrapolate `run_usage` to a million 30 s runs per day, with a peak of 5 times the mean."""
    rates = 1e6 / 86400, 5e6 / 86400
    print("\n| Estimate | Mean | Peak |\n|---|---|---|")
    for label, amount, format_spec in [
        ("Runs per second", 1, ".0f"),
        ("Concurrent runs", 30, ",.0f"),
        ("Worker cores", run_usage["worker"] / 1000, ".1f"),
        ("Client cores", run_usage["client"] / 1000, ".2f"),
        ("Postgres cores", run_usage["postgres"] / 1000, ".1f"),
        ("Temporal history events per second", run_usage["events"], ",.0f"),
    ]:
        print(f"| {label} | {' | '.join(format(amount * rate, format_spec) for rate in rates)} |")
    print(f"| Postgres storage per day | {run_usage['bytes'] / 1000:.0f} GB | |")


def count_entries(journal, entry_type):
    return sum(isinstance(entry, entry_type) for entry in journal)


async def main(run_count, directory, url, pipe):
    """Run the benchmark. Return the violated invariants as text, or None."""
    from loopwright.temporal import Fleet

    address, queue = os.environ["LOOPWRIGHT_TEST_TEMPORAL"], f"soak-{uuid.uuid4().hex}"
    client_agent = agent.replace(store=url)
    fleet = await Fleet.connect(client_agent, target_host=address, task_queue=queue)
    settings = {"TEMPORAL_ADDRESS": address, "LOOPWRIGHT_TASK_QUEUE": queue}
    workers = WorkerPool(directory, pipe.recv() | settings | {"LOOPWRIGHT_STORE": url})
    try:
        for _ in range(WORKER_COUNT):
            await workers.start_worker()
        await workers.wait_until_polling(fleet.client, queue)
        await measure_overhead(fleet, workers, url, 2, 60)  # A warm-up.
        short_run = await measure_overhead(fleet, workers, url, 1, run_count // 4)
        long_run = await measure_overhead(fleet, workers, url, 11, run_count // 4)
        outcomes, rate = await run_soak_test(fleet, workers, run_count)
    finally:
        for process in workers.processes[:]:
            await workers.kill_worker(process)

    pipe.send(None)
    max_user_usd = max(usd for user, usd in pipe.recv().items() if user.startswith("user-"))
    write_counts = Counter(Path(directory, "writes").read_text().split())
    outcome_counts = Counter(outcomes)
    journals = [await client_agent.store.entries(f"order-{index}") for index in range(run_count)]
    takeover_count = sum(
        count_entries(journal, Started) > count_entries(journal, Ended) for journal in journals
    )

    per_step = {metric: (long_run[metric] - short_run[metric]) / 10 for metric in short_run}
    print("| Metric | Per run | Per step |\n|---|---|---|")
    for label, metric, template in REPORT_ROWS:
        values = short_run[metric] - per_step[metric], per_step[metric]
        print(f"| {label} | {' | '.join(template.format(max(value, 0)) for value in values)} |")
    summary = {
        "Runs per second: 1 step, 11 steps": f"{short_run['rate']:.0f}, {long_run['rate']:.0f}",
        "Soak: runs, runs per second": f"{run_count:,}, {rate:.0f}",
        "Soak: workers killed, suspended; takeovers": f"{workers.kill_count}, 1; {takeover_count}",
        "Soak: outcomes": ", ".join(
            f"{count} `{outcome}`" for outcome, count in outcome_counts.most_common()
        ),
        "Soak: maximum executions of one write": max(write_counts.values()),
        f"Soak: maximum spend of one user, of ${USER_LIMIT_USD:.2f}": f"${max_user_usd:.4f}",
    }
    for label, value in summary.items():
        print(f"| {label} | {value} | |")
    print_capacity_estimate({name: short_run[name] + 9 * per_step[name] for name in short_run})

    violations = {
        "A run had an unexpected outcome.": set(outcomes) - {"done", "user_usd", "interrupted"},
        "A write was executed more than once.": max(write_counts.values()) > 1,
        "A run finished without executing its write.": any(
            outcome == "done" and not write_counts[f"order-{index}"]
            for index, outcome in enumerate(outcomes)
        ),
        f"A user spent more than ${USER_LIMIT_USD:.2f}.": max_user_usd > USER_LIMIT_USD,
        "No run was taken over. Increase --runs.": not takeover_count,
        "No run reached the spend limit. Increase --runs.": not outcome_counts["user_usd"],
    }
    return "\n".join(message for message, is_violated in violations.items() if is_violated) or None


if __name__ == "__main__":
    import multiprocessing

    from tests.support.postgres import create_database

    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    random.seed(options.seed)
    parent_pipe, child_pipe = multiprocessing.Pipe()
    # The provider is a separate process, so that its CPU time is not counted as the client's.
    multiprocessing.Process(target=run_provider, args=(child_pipe,), daemon=True).start()
    with tempfile.TemporaryDirectory() as directory, create_database() as url:
        sys.exit(asyncio.run(main(options.runs, directory, url, parent_pipe)))
