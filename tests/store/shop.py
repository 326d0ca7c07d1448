"""A scripted agent whose prompt selects its tool call, for tests of the store."""

import asyncio

import loopwright as lw
from loopwright.testing import ScriptedModel, call

PRICE = lw.Price(1, 2)


class Shop:
    """The model calls the tool that the prompt names, and answers any other message."""

    def __init__(self, store, *, name="shop", price=PRICE, **settings):
        self.refunds = []
        self.tool_started, self.release_tool = asyncio.Event(), asyncio.Event()

        @lw.tool(needs_approval=True)
        async def refund(usd: int) -> str:
            self.refunds.append(usd)
            return "Refunded."

        @lw.tool(read_only=True)
        async def wait() -> str:
            self.tool_started.set()
            await self.release_tool.wait()
            return "Waited."

        sub_agent = lw.Agent(ScriptedModel(lambda _: "Helped.", price=price), name="helper")
        self.model = ScriptedModel(self._build_reply, price=price)
        tools = [refund, wait, sub_agent.as_tool()]
        self.agent = lw.Agent(self.model, name=name, tools=tools, store=store, **settings)
        self.run, self.resume = self.agent.run, self.agent.resume

    @staticmethod
    def _build_reply(request):
        calls = {
            "refund": call("refund", usd=5),
            "two refunds": [call("refund", usd=1), call("refund", usd=2)],
            "wait": call("wait"),
            "helper": call("helper", task="Help."),
            "fail": lw.ModelError("Down."),
        }
        return calls.get(request.messages[-1].text, "Done.")

    async def start_blocked_run(self, session, **options):
        """Return the task of a run that leases `session` until `release_tool` is set."""
        task = asyncio.create_task(self.run("wait", session=session, **options))
        await self.tool_started.wait()
        return task


async def run_until_cancelled(url, session):
    """Keep the lease on `session` until the run is cancelled, and return the halt reason."""
    try:
        await Shop(url).run("wait", session=session)
    except lw.Halted as halt:
        return halt.reason


async def list_session_ids(store, **filters):
    return [info.id for info in await store.sessions(**filters)]
