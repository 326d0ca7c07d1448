import asyncio
import contextlib

import pytest
from msgspec.structs import replace

import loopwright as lw
from loopwright.events import TextEvent
from loopwright.journal.entries import Ended, Started
from loopwright.messages import Call, Text
from loopwright.server import Identity, app
from loopwright.testing import ScriptedModel, call
from tests.server.browser import browser as browser
from tests.server.browser import download_file as download_file
from tests.server.browser import page as page
from tests.server.serving import TOKEN, serve_app
from tests.support.postgres import create_database

parametrize_stores = pytest.mark.parametrize(
    "shop",
    ["memory", "sqlite", pytest.param("postgres", marks=pytest.mark.postgres)],
    indirect=True,
)


class StreamingModel(ScriptedModel):
    """A scripted model whose callbacks can emit text deltas before they return."""

    async def reply(self, request):
        deltas = []

        def record_delta(event):
            deltas.append(event.text)
            if request.emit:
                request.emit(event)

        reply = await super().reply(replace(request, emit=record_delta))
        return replace(reply, parts=(Text("".join(deltas)), *reply.calls)) if deltas else reply


class Shop:
    """A test agent whose prompt selects its reply. `refunds` records its side effects."""

    def __init__(self, store):
        self.url, self.refunds = store, []
        self.reply_released = asyncio.Event()

        @lw.tool(read_only=True)
        def lookup(ctx: lw.Context, order: int) -> str:
            return f"Order {order} cost $20. {ctx.deps or ''}".strip()

        @lw.tool(needs_approval=True)
        def refund(order: int, usd: float) -> str:
            self.refunds.append((order, usd))
            return f"Refunded ${usd:g}."

        self.model = StreamingModel(self.generate_reply, price=lw.Price(3, 15))
        self.agent = lw.Agent(
            self.model, name="shop", instructions="Be brief.", tools=[lookup, refund], store=store
        )

    async def generate_reply(self, request):
        last_message = request.messages[-1]
        if isinstance(last_message, lw.ToolResult):
            return f"Done: {last_message.text}"
        if last_message.text == "slow":
            request.emit(TextEvent("One "))
            await self.reply_released.wait()
            return "two."
        if last_message.text == "slow refund":
            await self.reply_released.wait()
            return call("refund", order=17, usd=20)
        return {
            "look": ["Looking. ", call("lookup", order=17)],
            "refund": call("refund", order=17, usd=20),
            "refund both": [call("refund", order=1, usd=1), call("refund", order=2, usd=2)],
            "fail": lw.ModelError("Overloaded."),
        }.get(last_message.text, f"You said: {last_message.text}")


def authenticate_by_header(request):
    name = request.headers.get("x-user")
    identities = {
        "admin": Identity("admin", operator=True),
        "approver": Identity("approver", decides=True),
    }
    return identities.get(name, name)


@pytest.fixture
def shop(request, tmp_path):
    urls = {"sqlite": f"sqlite:///{tmp_path}/runs.db", "memory": None}
    backend = getattr(request, "param", "sqlite")
    with contextlib.nullcontext(urls[backend]) if backend in urls else create_database() as url:
        shop = Shop(url)
        yield shop
        shop.agent.store.close()


@pytest.fixture
async def start_server(shop):  # Depends on `shop`, so servers stop before its store closes.
    async with contextlib.AsyncExitStack() as stack:

        async def start_app(served, **options):
            options = {
                "grace": 0,
                "token": None if "authenticate" in options else TOKEN,
            } | options
            return await stack.enter_async_context(serve_app(app(served, **options)))

        yield start_app


@pytest.fixture
async def client(start_server, shop):
    return await start_server(shop.agent)


@pytest.fixture
async def guarded_client(start_server, shop):
    """A client of a server whose agent rejects the prompt "forbidden"."""
    guardrails = lw.Guardrails(input=[lambda text: text != "forbidden"])
    return await start_server(shop.agent.replace(extensions=[guardrails]))


@pytest.fixture
async def multi_user_client(start_server, shop):
    """A client of a server that authenticates users by the X-User header."""
    return await start_server(shop.agent, authenticate=authenticate_by_header)


async def create_paused_session(store, **fields):
    """Store session "s" with one pending refund that has `fields`, and return that call."""
    arguments = {"order": 17}
    fields = {"reason": "approval", "at": 1} | fields
    pending = lw.Pending(
        id="ask_1", tool="refund", arguments=arguments, session="s", call="c", **fields
    )
    reply = lw.Reply((Call("c", "refund", arguments),))
    journal = [Started("shop", at=1), lw.Prompt("refund"), reply, pending, Ended("paused")]
    await store.create("s", journal, user=None)
    return pending
