"""Compare the input tokens and the modelled bill of direct calls and of a program, on 200 records.

    python -m benchmarks.code_mode_tokens [MODEL]

With MODEL, such as `local`, it instead gives that model three tasks, and prints what it does.

The model is the tests' scripted provider, with prompt caching. With direct calls, it makes all that
it can in parallel. Both scripts are ideal, so this measures the mechanism and no model's skill.

A record has about 320 bytes. A million tokens cost $2 as input and $10 as output.
"""

import asyncio
import json
import random
import sys
from typing import TypedDict

import loopwright as lw
from tests.support.long_run import PRICE, generate_text
from tests.support.provider import Provider, Turn, call

RECORD_COUNT = 200
LOAD_ORDERS = """import asyncio
orders = await asyncio.gather(*[get_order(order_id=n) for n in await list_order_ids()])
"""


class Order(TypedDict):
    id: int
    customer_id: int
    status: str
    usd: float
    items: list[str]
    note: str


class Customer(TypedDict):
    id: int
    name: str
    region: str
    note: str


@lw.tool(read_only=True)
async def list_order_ids() -> list[int]:
    """List the ids of all orders."""
    return list(range(RECORD_COUNT))


@lw.tool(read_only=True)
async def get_order(order_id: int) -> Order:
    """Look up an order."""
    generator = random.Random(order_id)
    return {
        "id": order_id,
        "customer_id": generator.randrange(RECORD_COUNT),
        "status": "late" if order_id % 10 == 0 else "delivered",
        "usd": generator.randrange(500, 20_000) / 100,
        "items": [f"SKU-{generator.randrange(10**5)}" for _ in range(3)],
        "note": generate_text(order_id, 40),
    }


@lw.tool(read_only=True)
async def get_customer(customer_id: int) -> Customer:
    """Look up a customer."""
    region, note = ("north", "south", "west")[customer_id % 3], generate_text(-customer_id, 20)
    return {"id": customer_id, "name": f"Company {customer_id}", "region": region, "note": note}


@lw.tool
async def refund_order(order_id: int) -> str:
    """Refund an order."""
    return "Refunded."


def list_customer_calls(orders):
    ids = sorted({order["customer_id"] for order in orders})
    return [("get_customer", {"customer_id": id}) for id in ids]


def list_refund_calls(orders):
    return [
        ("refund_order", {"order_id": item["id"]}) for item in orders if item["status"] == "late"
    ]


# Each task has the rest of its program, and the direct calls that follow from the orders.
TASKS = {
    "aggregate": ("round(sum(order['usd'] for order in orders), 2)", lambda orders: []),
    "join": (
        """ids = sorted({order['customer_id'] for order in orders})
customers = await asyncio.gather(*[get_customer(customer_id=n) for n in ids])
regions = {customer['id']: customer['region'] for customer in customers}
totals = {}
for order in orders:
    region = regions[order['customer_id']]
    totals[region] = round(totals.get(region, 0) + order['usd'], 2)
totals""",
        list_customer_calls,
    ),
    "filter, then write": (
        "len([await refund_order(order_id=o['id']) for o in orders if o['status'] == 'late'])",
        list_refund_calls,
    ),
}


async def run_script(script, extensions):
    with Provider([*script, "Here is the answer."], cache=True) as provider:
        tools = [list_order_ids, get_order, get_customer, refund_order]
        agent = lw.Agent(provider.create_model(price=PRICE), tools=tools, extensions=extensions)
        result = await agent.run("Do the task.")
    assert not any(item.failed for item in result.messages if type(item) is lw.ToolResult)
    return result


async def main():
    order_calls = [("get_order", {"order_id": id}) for id in await list_order_ids()]
    orders = [await get_order(**arguments) for _, arguments in order_calls]
    print(f"An order has {len(json.dumps(orders)) // RECORD_COUNT} bytes on average.")
    print(f"{'':20}{'requests':>10}{'input tokens':>26}{'USD':>26}")
    for name, (code, list_calls) in TASKS.items():
        turns = [Turn(calls=calls) for calls in (order_calls, list_calls(orders)) if calls]
        direct = await run_script([call("list_order_ids"), *turns], [])
        program = await run_script([call("run_code", code=LOAD_ORDERS + code)], [lw.CodeMode()])
        tokens = direct.usage.input_tokens, program.usage.input_tokens
        print(
            f"{name:20}{direct.steps:6} / {program.steps}"
            f"{tokens[0]:12,} / {tokens[1]:,} = {tokens[0] / tokens[1]:3.0f}"
            f"{direct.cost:10.4f} / {program.cost:.4f} = {direct.cost / program.cost:3.0f}"
        )


async def try_model(name):
    tools = [list_order_ids, get_order, get_customer, refund_order]
    model, budget = lw.model(name, max_tokens=250), lw.Budget(steps=3)
    agent = lw.Agent(model, tools=tools, extensions=[lw.CodeMode()], budget=budget)
    for prompt in (
        "What is the usd amount of order 7?",
        "What is the total usd of all orders?",
        "Refund every order whose status is late.",
    ):
        try:
            result = await agent.run(prompt)
        except lw.Halted as halt:
            result = halt.result
        print(*result.messages, sep="\n", end="\n\n", flush=True)


if __name__ == "__main__":
    asyncio.run(try_model(sys.argv[1]) if len(sys.argv) > 1 else main())
