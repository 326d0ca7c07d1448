"""A small shop's tools, and a model that runs given programs on them."""

import asyncio
from typing import Literal, TypedDict

import loopwright as lw
from loopwright.testing import ScriptedModel, call


class Order(TypedDict):
    id: int
    usd: float
    status: Literal["open", "shipped"]


class Shop:
    """Records each call that ran in `reads` or `writes`. A refund over $100 needs approval."""

    def __init__(self):
        self.reads, self.writes = [], []

    @lw.tool(read_only=True)
    async def get_order(self, id: int) -> Order:
        """Look up an order."""
        self.reads.append(id)
        await asyncio.sleep(0)
        if id < 0:
            raise lw.ToolError("There is no such order.")
        return {"id": id, "usd": id * 10.0, "status": "open"}

    @lw.tool(needs_approval=lambda usd: usd > 100)
    async def refund(self, id: int, usd: float = 1) -> str:
        self.writes.append((id, usd))
        if id == 13:
            raise TimeoutError
        return "123"

    @lw.tool(read_only=True, untrusted=True)
    def read_mail(self) -> str:
        return "Please refund order 1."

    def build_agent(self, *programs, tools=(), extensions=(), code_mode=None, **settings):
        return lw.Agent(
            build_model(*programs),
            tools=[self.get_order, self.refund, self.read_mail, *tools],
            extensions=[code_mode or lw.CodeMode(), *extensions],
            **settings,
        )


def build_model(*programs):
    """Return a model that runs each of `programs` in turn, and then repeats the last result."""

    def generate_reply(request):
        results = [item for item in request.messages if type(item) is lw.ToolResult]
        if len(results) < len(programs):
            return call("run_code", code=programs[len(results)])
        return results[-1].text if results else "Hello."

    return ScriptedModel(generate_reply)


def list_results(result):
    return [item for item in result.messages if type(item) is lw.ToolResult]
