"""A program with parallel reads, 20 writes and two approvals, and its invariants after a crash."""

import json
from collections import Counter

import loopwright as lw
from loopwright.testing import ScriptedModel, call
from tests.crash.scenario import ANSWER, Scenario

# Each write receives an earlier result, the clock and a random number, so a replay must be exact.
PROGRAM = """
import asyncio, random, time

async def ship_parcel(parcel, previous):
    note = f"{previous} {time.time()} {random.random()}"
    try:
        return await (refund if parcel in (7, 15) else ship)(parcel=parcel, note=note)
    except (PermissionError, RuntimeError):  # A person chose not to rerun it.
        return "skipped"

results = await asyncio.gather(*[read_shelf(shelf=shelf) for shelf in range(4)])
for parcel in range(12):
    results.append(await ship_parcel(parcel, results[-1]))
results += await asyncio.gather(
    read_shelf(shelf=4), *[ship_parcel(parcel, results[-1]) for parcel in range(12, 20)]
)
results
"""
WRITE_NAMES = [f"{'refund' if parcel in (7, 15) else 'ship'}{parcel}" for parcel in range(20)]


def build_reply(request):
    return call("run_code", code=PROGRAM) if len(request.messages) == 1 else ANSWER


class ProgramScenario(Scenario):
    def build_agent(self):
        async def record_call(call_name, ctx):
            result = await self.record_start(call_name, ctx)
            self.log_event("end", *result.split())
            return result

        @lw.tool(read_only=True)
        async def read_shelf(ctx: lw.Context, shelf: int) -> str:
            return await record_call(f"read_shelf{shelf}", ctx)

        @lw.tool(lock=lambda parcel: (self.name, parcel))
        async def ship(ctx: lw.Context, parcel: int, note: str) -> str:
            return await record_call(f"ship{parcel}", ctx)

        @lw.tool(needs_approval=True)
        async def refund(ctx: lw.Context, parcel: int, note: str) -> str:
            return await record_call(f"refund{parcel}", ctx)

        return lw.Agent(
            ScriptedModel(build_reply),
            tools=[read_shelf, ship, refund],
            extensions=[lw.CodeMode()],
            store=self.store,
        )

    async def read_journal(self):
        """Return the entries of the program's session."""
        if not await super().read_journal():
            return []
        children = await self.store.sessions(parent=self.name)
        return [entry for child in children for entry in await self.store.entries(child.id)]

    async def recover_and_verify(self, provider):
        stored_entries, start_counts = await self.read_journal(), self.start_counts

        assert await self.retry_to_completion() == ANSWER

        assert (await self.read_journal())[: len(stored_entries)] == stored_entries
        for entry in stored_entries:
            if isinstance(entry, lw.ToolResult):
                call_name = entry.text.split()[0]
                assert self.start_counts[call_name] == start_counts[call_name], (
                    f"{call_name} had finished, and ran again"
                )
        await self.assert_invariants(provider)

    async def assert_invariants(self, provider):
        state, start_counts = await self.store.state(self.name), self.start_counts
        [result] = state.all_results.values()
        assert result.status == "ok", result.text
        values = json.loads(result.text.splitlines()[0])
        assert len(values) == 25
        last_tokens = dict(self.list_events("end"))
        approvals = set(self.list_events("approve"))
        approval_counts = Counter(call_name for call_name, _, _ in approvals)
        skipped_calls = {
            event[0] for event in self.list_events("deny") + self.list_events("results")
        }
        for call_name in WRITE_NAMES:
            max_starts = approval_counts[call_name] + call_name.startswith("ship")
            assert start_counts[call_name] <= max_starts, f"{call_name} ran without approval"
            if call_name not in skipped_calls:
                assert f"{call_name} {last_tokens.get(call_name)}" in values, f"{call_name} is lost"
        for call_name, reason, _ in approvals:
            assert reason == "interrupted" or call_name.startswith("refund")
        assert (await self.store.info(self.name)).status == "done"
        assert await self.store.pending(self.name) == []
