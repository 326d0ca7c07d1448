"""Measure the CPU time of a turn in a short and in a long session, with the same context window.

    python -m benchmarks.long_session [--postgres URL] [--prompts 5000]

Each turn has a prompt, one tool call and an answer. A figure is the mean of 40 turns, which include
compactions. The new process makes one turn in another session first, to exclude its imports.

The sessions are built through AG-UI, whose client sends only its newest message. `AG-UI history`
resends every user message instead, so its own request grows. `page update` reloads the account
after a turn, and `page load` is the first load in a new server. A stall is the longest delay of the
event loop during that load, in the CPU time of the process.
"""

import argparse
import asyncio
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx2

import loopwright as lw
from loopwright.server import app
from loopwright.testing import ScriptedModel, call

SHORT_PROMPT_COUNT = 100
TURN_COUNT = 40
PROCESS_COUNT = 10
TOKEN = "benchmark-token-0123456789"


def generate_prompt():
    """Return a prompt with one new word, so that the search index grows too."""
    return "A question. " * 10 + os.urandom(4).hex()


@lw.tool(read_only=True)
async def search(query: str) -> str:
    """Search the catalogue."""
    return "A result. " * 40


@lw.tool(needs_approval=True)
async def refund() -> str:
    """Refund the order."""
    return "Refunded."


def build_agent(store):
    def generate_reply(request):
        model.requests.clear()
        if request.tools and isinstance(request.messages[-1], lw.Prompt):
            is_refund = request.messages[-1].text == "Refund."
            return call("refund") if is_refund else call("search", query="item")
        return "An answer. " * 20

    model = ScriptedModel(generate_reply, context_window=4000)
    return lw.Agent(model, tools=[search, refund], store=store)


class Client:
    """A client of `session` on `http`. `messages` are the user messages that it sent to AG-UI."""

    def __init__(self, http, session):
        self.http, self.session, self.messages = http, session, []

    async def post_prompt(self, prompt=None):
        body = {"prompt": prompt or generate_prompt(), "session": self.session}
        headers = {"Idempotency-Key": os.urandom(8).hex()}
        response = await self.http.post("/api/runs", json=body, headers=headers)
        return response.raise_for_status().json()

    async def post_message(self, start=-1):
        """Add a message, and send `messages` from index `start` to AG-UI."""
        id = os.urandom(8).hex()
        self.messages.append({"id": id, "role": "user", "content": generate_prompt()})
        body = {"threadId": self.session, "runId": id, "messages": self.messages[start:]}
        response = await self.http.post("/ag-ui", json=body)
        assert "RUN_FINISHED" in response.text, response.text

    async def get(self, path, **query):
        (await self.http.get(path, params={"session": self.session, **query})).raise_for_status()

    async def approve_call(self, id):
        path = f"/api/sessions/{self.session}/resume"
        (await self.http.post(path, json={"approve": [id]})).raise_for_status()


@contextlib.asynccontextmanager
async def open_client(agent, session):
    """Yield a client of `session` on a new server of `agent`."""
    async with httpx2.AsyncClient(
        transport=httpx2.ASGITransport(app(agent, token=TOKEN)),
        base_url="http://localhost",
        headers={"Authorization": f"Bearer {TOKEN}"},
    ) as http:
        yield Client(http, session)


async def time_operation(operation):
    """Return the CPU milliseconds of awaiting `operation`."""
    start_time = time.process_time()
    await operation
    return (time.process_time() - start_time) * 1000


async def time_turns(run_turn):
    """Return the mean CPU milliseconds of `TURN_COUNT` calls of `run_turn`."""
    return statistics.mean([await time_operation(run_turn()) for _ in range(TURN_COUNT)])


async def measure_page(client):
    """Return the CPU milliseconds of the requests of the web page, through `client`."""
    stalls = []

    async def record_stalls():
        while True:
            stalls.append(await time_operation(asyncio.sleep(0.001)))

    monitor = asyncio.create_task(record_stalls())
    samples = {"page load": [await time_operation(client.get("/api/account"))]}
    monitor.cancel()
    samples["page stall"] = [max(stalls)]
    for _ in range(TURN_COUNT):
        id = (await client.post_prompt("Refund."))["pending"][0]["id"]
        for name, operation in {
            "approval card": client.get("/api/pending/context", id=id),
            "approval": client.approve_call(id),
            "page update": client.get("/api/account"),
        }.items():
            samples.setdefault(name, []).append(await time_operation(operation))
    return {name: statistics.mean(values) for name, values in samples.items()}


async def measure_session(agent, url, client):
    session = client.session
    times = {
        "AG-UI": await time_turns(client.post_message),
        "AG-UI history": await time_turns(lambda: client.post_message(0)),
        "run": await time_turns(lambda: agent.run(generate_prompt(), session=session)),
        "server": await time_turns(client.post_prompt),
    }
    if url:
        command = [sys.executable, "-m", __spec__.name, "--turn", url, session]
        outputs = (subprocess.check_output(command) for _ in range(PROCESS_COUNT))
        times["new process"] = statistics.median(map(float, outputs))
    return times | await measure_page(client)


async def measure_store(name, url, prompt_count):
    agent, clients = build_agent(url), []
    async with contextlib.AsyncExitStack() as stack:
        for count in (SHORT_PROMPT_COUNT, prompt_count):
            client = await stack.enter_async_context(
                open_client(agent, f"chat-{os.urandom(4).hex()}")
            )
            stack.push_async_callback(agent.store.delete, client.session)
            clients.append(client)
            await client.post_prompt()
            for _ in range(count - 1):
                await client.post_message()
        # Both are built first, so that the machine's speed changes little between the measurements.
        rows = [await measure_session(agent, url, client) for client in clients]
    for interface, short_ms in rows[0].items():
        long_ms = rows[1][interface]
        print(
            f"{name:9}{interface:14}{short_ms:6.1f} ms{long_ms:6.1f} ms{long_ms / short_ms:6.2f}x"
        )


async def print_turn_time(url, session):
    agent = build_agent(url)
    result = await agent.run(generate_prompt())
    print(await time_operation(agent.run(generate_prompt(), session=session)))
    await agent.store.delete(result.session)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--postgres", metavar="URL")
    parser.add_argument("--prompts", type=int, default=5000)
    parser.add_argument("--turn", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.turn:
        sys.exit(asyncio.run(print_turn_time(*arguments.turn)))
    with tempfile.TemporaryDirectory() as directory:
        urls = {"memory": None, "SQLite": str(Path(directory, "runs.db"))}
        urls |= {"Postgres": arguments.postgres} if arguments.postgres else {}
        for name, url in urls.items():
            asyncio.run(measure_store(name, url, arguments.prompts))
