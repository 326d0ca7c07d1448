"""A chat that compacts often, for tests of long sessions. Import the fixtures that a test uses."""

import contextlib
from functools import partial

import pytest

import loopwright as lw
from loopwright.journal import entries
from loopwright.testing import ScriptedModel, call


@pytest.fixture(autouse=True)
def checkpoint_short_sessions(monkeypatch):
    monkeypatch.setattr("loopwright.store.checkpoints._MIN_JOURNAL_BYTES", 0)


class Chat:
    """An agent with a small window, whose model makes the calls that `send_prompt` receives."""

    def __init__(self, store):
        self.store, self.calls, self.paid_orders = store, [], []

        @lw.tool(read_only=True, max_chars=1500)
        def search(ctx: lw.Context, query: str, repeat: int = 40) -> str:
            ctx.note("queries", query, pin=f"Last query: {query}")
            ctx.note("plan", query, pin=f"Plan: {query}")
            return f"{query} found. " * repeat

        @lw.tool(read_only=True, untrusted=True)
        def read_mail() -> str:
            return "Mail"

        @lw.tool
        def pay(order: int, fail: bool = False) -> str:
            self.paid_orders.append(order)
            if fail:
                raise TimeoutError
            return "Paid"

        self.model = ScriptedModel(self.generate_reply, context_window=4000)
        self.agent = lw.Agent(self.model, tools=[search, read_mail, pay], store=store)

    def generate_reply(self, request):
        return self.calls.pop(0) if request.tools and self.calls else "An answer. " * 30

    async def send_prompt(self, prompt, *calls, **options):
        self.calls = list(calls)
        return await self.agent.run(prompt, session="s", **options)

    async def send_filler(self, count=50, **options):
        for index in range(count):
            result = await self.send_prompt(f"Question {index}. " * 10, **options)
        return result

    async def execute_sql(self, sql, *parameters):
        await self.store.database.write(lambda tx: tx.execute(sql, parameters).rowcount)

    async def count_checkpoints(self):
        sql = "SELECT count(*) FROM lw_checkpoints"
        return await self.store.database.read(lambda tx: tx.execute(sql).fetchone()[0])


@pytest.fixture
def chat(store):
    return Chat(store)


@pytest.fixture
def decoded_entries(monkeypatch):
    """Return a list that receives each entry that is read from a store."""
    items, decode = [], entries.decode_entries
    monkeypatch.setattr(entries, "decode_entries", lambda rows: record(decode(rows)))

    def record(new_items):
        items.extend(new_items)
        return new_items

    return items


async def apply_random_operation(chat, rng, index, keep_pending):
    send_prompt = partial(chat.send_prompt, keep_pending=keep_pending)
    choice, prompt = rng.random(), f"Question {index}. " * rng.randint(1, 30)
    with contextlib.suppress(lw.Halted, lw.ConfigError):
        if choice < 0.05 or choice > 0.92:
            await chat.store.rewind("s", rng.choice([1, 2, 15]))
        elif choice < 0.1 and (pending := await chat.store.pending("s")):
            await chat.agent.resume("s", approve=pending)
        elif choice < 0.15:
            await chat.send_prompt(prompt, call("read_mail"), keep_pending=True)
        elif choice < 0.2:
            await chat.store.clear_taint("s")
        elif choice < 0.3:
            await send_prompt(prompt, call("pay", order=index % 3, fail=rng.random() < 0.3))
        elif choice < 0.35:
            await send_prompt(prompt, call("search", query="x"), budget=lw.Budget(steps=1))
        else:
            search = call("search", query=f"q{index}", repeat=rng.choice([5, 60, 400]))
            await send_prompt(prompt, search, key=f"key{index}")
