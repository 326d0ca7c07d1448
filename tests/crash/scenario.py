"""A run with parallel reads, writes and an approval, and its invariants after a crash.

The evidence is independent of the store: the tools log each start to a file, and the provider
records every request.
"""

import asyncio
import os
import signal
import uuid
from collections import Counter
from functools import cached_property

import loopwright as lw
from loopwright.journal import entries
from tests.support.provider import Turn

STEPS = [
    [("read_shelf", {"shelf": shelf}) for shelf in (1, 2, 3)],
    [("read_shelf", {"shelf": 4}), ("charge", {}), ("index", {}), ("refund", {})],
    [("ship", {"parcel": 1}), ("ship", {"parcel": 2})],
]
WRITE_NAMES = ["charge", "refund", "ship1", "ship2"]
ANSWER = "All done."
PRICE = lw.Price(3, 15)


def build_turn(request):
    step = get_step_index(request)
    if step == len(STEPS):
        return Turn(ANSWER, usage=compute_usage(request))
    return Turn(calls=STEPS[step], thinking=f"Step {step}.", usage=compute_usage(request))


def compute_usage(request):
    return lw.Usage(input=request.tokens, output=50)


def get_step_index(request):
    return sum(message.role == "assistant" for message in request.messages)


class Scenario:
    """A picklable run. `name` is its session id, its user and its prompt."""

    def __init__(self, url, provider, directory, name="scenario", *, on_interrupted="approve"):
        self.url, self.name, self.on_interrupted = url, name, on_interrupted
        self.base_url = provider.get_base_url("anthropic")
        self.log_path = directory / f"{name}.log"
        self.log_path.touch()

    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "store"}

    @cached_property
    def store(self):
        return lw.open_store(self.url)

    def log_event(self, *fields):
        file = os.open(self.log_path, os.O_WRONLY | os.O_APPEND)
        os.write(file, f"{' '.join(fields)}\n".encode())
        os.close(file)

    def suspend_process(self):
        self.log_event("suspended")
        signal.raise_signal(signal.SIGSTOP)

    def list_events(self, kind):
        lines = [line.split() for line in self.log_path.read_text().splitlines()]
        return [tuple(other_fields) for line_kind, *other_fields in lines if line_kind == kind]

    @property
    def start_counts(self):
        return Counter(call_name for call_name, _ in self.list_events("start"))

    async def record_start(self, call_name, ctx):
        self.log_event("start", call_name, ctx.idempotency_key)
        await asyncio.sleep(0.002)
        return f"{call_name} {uuid.uuid4().hex}"

    def build_agent(self, **settings):
        @lw.tool(read_only=True)
        async def read_shelf(ctx: lw.Context, shelf: int) -> str:
            return await self.record_start(f"read_shelf{shelf}", ctx)

        async def charge(ctx: lw.Context) -> str:
            return await self.record_start("charge", ctx)

        @lw.tool(idempotent=True)
        async def index(ctx: lw.Context) -> str:
            return await self.record_start("index", ctx)

        @lw.tool(needs_approval=True)
        async def refund(ctx: lw.Context) -> str:
            return await self.record_start("refund", ctx)

        @lw.tool(lock=lambda parcel: (self.name, parcel))
        async def ship(ctx: lw.Context, parcel: int) -> str:
            return await self.record_start(f"ship{parcel}", ctx)

        return lw.Agent(
            lw.model("anthropic:scenario", base_url=self.base_url, api_key="test", price=PRICE),
            tools=[read_shelf, charge, index, refund, ship],
            budget=lw.Budget(usd=50, user_usd_per_day=50),
            store=self.store,
            **settings,
        )

    async def run_to_completion(self, agent=None):
        """Start or resume the run, decide each pending call, and return the output."""
        agent = agent or self.build_agent()
        result = await agent.run(self.name, session=self.name, user=self.name, key="once")
        while result.pending:
            pending = result.pending[0]
            decision_kind = self.on_interrupted if pending.reason == "interrupted" else "approve"
            self.log_event(
                decision_kind,
                f"{pending.tool}{pending.arguments.get('parcel', '')}",
                pending.reason,
                pending.id,
            )
            decision = {
                decision_kind: {
                    pending.id: "It went through." if decision_kind == "results" else None
                }
            }
            result = await agent.resume(self.name, **decision)
        return result.output

    async def retry_to_completion(self):
        while True:
            try:
                return await self.run_to_completion()
            except lw.SessionBusy:
                await asyncio.sleep(0.02)

    def list_requests(self, provider):
        return [request for request in provider.requests if request.prompts[0] == self.name]

    async def read_journal(self):
        try:
            return await self.store.entries(self.name)
        except lw.UnknownSession:
            return []

    async def recover_and_verify(self, provider):
        """Complete the run and assert the guarantees. No other process may be running it."""
        sent_requests = self.list_requests(provider)
        stored_entries, start_counts = await self.read_journal(), self.start_counts
        results = [entry.text for entry in stored_entries if isinstance(entry, lw.ToolResult)]
        reply_count = sum(isinstance(entry, lw.Reply) for entry in stored_entries)
        assert {text for request in sent_requests for text in request.results} <= set(results), (
            "result lost"
        )
        assert all(get_step_index(request) <= reply_count for request in sent_requests), (
            "reply lost"
        )

        # On SQLite, the lease of a dead process is released immediately.
        must_wait = self.url.startswith("postgres")
        assert (
            await (self.retry_to_completion() if must_wait else self.run_to_completion()) == ANSWER
        )

        assert provider.rejected == []
        assert (await self.read_journal())[: len(stored_entries)] == stored_entries
        steps = Counter(map(get_step_index, self.list_requests(provider)[len(sent_requests) :]))
        assert min(steps, default=reply_count) >= reply_count, "a stored reply was requested again"
        for call_name in {text.split()[0] for text in results}:
            assert self.start_counts[call_name] == start_counts[call_name], (
                f"{call_name} had finished, and ran again"
            )
        await self.assert_invariants(provider)

    async def assert_invariants(self, provider):
        start_counts, journal = self.start_counts, await self.read_journal()
        approval_counts = Counter(call_name for call_name, _, _ in set(self.list_events("approve")))
        skipped_calls = {
            call_name for call_name, _, _ in self.list_events("deny") + self.list_events("results")
        }
        for call_name in WRITE_NAMES:
            assert start_counts[call_name] <= approval_counts[call_name] + (
                call_name != "refund"
            ), f"{call_name} ran without approval"
            assert start_counts[call_name] or call_name in skipped_calls, f"{call_name} never ran"
        assert (
            len({key for call_name, key in self.list_events("start") if call_name == "index"}) == 1
        )
        assert len(self.list_requests(provider)[-1].results) == sum(map(len, STEPS))

        billed_usd = sum(
            PRICE.cost(compute_usage(request)) for request in self.list_requests(provider)
        )
        (spend,) = await self.store.usage(by=["user"], user=self.name)
        charges = [entry for entry in journal if isinstance(entry, entries.Charge)]
        assert billed_usd <= spend.usd + 1e-9, "a request was not charged"
        assert spend.usd - spend.estimated <= billed_usd + 1e-9, "a request was charged twice"
        assert len(charges) >= len(self.list_requests(provider))
        info = await self.store.info(self.name)
        assert (info.status, info.length) == ("done", len(journal))
        assert await self.store.pending(self.name) == []
