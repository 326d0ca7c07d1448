"""What a program can do, what it receives from tools, and what the model receives from it."""

import asyncio
import gc
import sys
from dataclasses import dataclass
from datetime import date

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field

import loopwright as lw
from loopwright.testing import ScriptedModel, call
from tests.support.processes import wait_until
from tests.support.programs import Shop, build_model, list_results


async def test_only_the_output_and_the_last_expression_reach_the_model(shop):
    code = """
import asyncio
orders = await asyncio.gather(*[get_order(id=id) for id in range(600)])
print("fetched", len(orders))
{"total": sum(order["usd"] for order in orders), "ids": {3, 1}}
"""
    agent = shop.build_agent(code)
    result = await agent.run("Add them up.")
    assert result.output == 'fetched 600\n{"total":1797000.0,"ids":[1,3]}'
    assert sorted(shop.reads) == list(range(600))
    assert len(result.messages) == 4 and result.steps == 2


async def test_a_finished_program_leaves_no_interpreter_in_memory(shop):
    def count_interpreters():
        gc.collect()
        return sum(type(item).__name__ == "Interpreter" for item in gc.get_objects())

    initial_count = count_interpreters()
    await shop.build_agent("await get_order(id=1)").run("Go.")
    await wait_until(lambda: count_interpreters() <= initial_count)


class Address(BaseModel):
    city: str = Field(description="In English")
    parts: list[Address] = []


@dataclass
class Customer:
    name: str
    address: Address | None


async def test_the_model_sees_typed_signatures_and_excluded_tools(shop):
    def find_customers(name: str, since: date | None = None, limit: int = 5) -> list[Customer]:
        """Search customers.

        Args:
            name: Part of a name.
        """

    schema = {"type": "object", "properties": {"from": {"type": "string"}}, "required": ["from"]}
    tools = [
        find_customers,
        lw.tool(lambda **arguments: arguments, name="list-mail", parameters=schema),
        lw.Agent(ScriptedModel(), name="filter", output_type=list[int]).as_tool(),
    ]
    code = "await list_mail(**{'from': 'a'})"
    code_mode = lw.CodeMode(exclude=["read_*", shop.refund])
    agent = shop.build_agent(code, tools=tools, code_mode=code_mode, extensions=[lw.Planning()])
    assert (await agent.run("Go.")).output == '{"from":"a"}'
    first_request, second_request = agent.models[0].requests
    assert first_request.tools == second_request.tools
    names = [spec.name for spec in first_request.tools]
    assert names == ["run_code", "refund", "read_mail", "update_plan", "read_result"]
    for expected in (
        "class Order(TypedDict):\n    id: int\n    usd: float\n    status: Literal['open', ",
        'async def get_order(*, id: int) -> Order:\n    """Look up an order."""',
        "city: str  # In English",
        "address: Address | None",
        "(*, name: str, since: str | None = ..., limit: int = ...) -> list[Customer]:",
        "name: Part of a name.",
        "limit: (default=5)",
        "async def filter_(*, task: str) -> list[int]:",
    ):
        assert expected in first_request.tools[0].description
    agent = shop.build_agent("await refund(id=1)", code_mode=code_mode)
    assert "`refund` used when not defined" in (await agent.run("Go.")).output
    assert not shop.writes


JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.sampled_from(["", "123", "null", '{"a": 1}', "é\n'\"\\", "(no output) "]),
    lambda children: st.lists(children) | st.dictionaries(st.sampled_from("abc"), children),
    max_leaves=5,
)


@given(JSON_VALUES)
def test_a_json_value_passes_through_a_program_unchanged(value):
    received_values = []
    tools = [
        lw.tool(lambda: value, name="produce"),
        lw.tool(lambda item: received_values.append(item), name="consume"),
    ]
    model = build_model("await consume(item=await produce())")
    lw.Agent(model, tools=tools, extensions=[lw.CodeMode()]).run_sync("Go.")
    assert repr(received_values) == repr([value])


async def test_reads_under_gather_overlap_and_writes_keep_their_order(shop):
    barrier = asyncio.Barrier(3)

    @lw.tool(read_only=True)
    async def wait_for_others(index: int) -> int:
        await barrier.wait()
        return index

    code = """
import asyncio
async def process(index):
    return await refund(id=await wait_for_others(index=index))
await asyncio.gather(*map(process, range(3)))
"""
    result = await shop.build_agent(code, tools=[wait_for_others]).run("Go.")
    assert result.output == '["123","123","123"]' and shop.writes == [(0, 1), (1, 1), (2, 1)]


async def test_a_failed_call_raises_and_is_reported_even_if_caught(shop):
    code = "try:\n    await get_order(id=-1)\nexcept RuntimeError as error:\n    print(error)"
    assert (await shop.build_agent(code).run("Go.")).output == (
        "get_order: There is no such order.\n[Calls of get_order that failed: 1.]"
    )


async def test_empty_code_is_an_error(shop):
    assert "code is empty" in (await shop.build_agent(" \n").run("Go.")).output


async def test_a_program_may_repeat_a_call(shop):
    code = "[(await get_order(id=1))['id'] for _ in range(9)]"
    assert (await shop.build_agent(code).run("Go.")).output == "[1,1,1,1,1,1,1,1,1]"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("x = (", "SyntaxError"),
        ("async def get_order(id): return {}", "already provided"),
        ("await get_order(id='1')", "Expected `int`"),
        ("await get_order(1)", "Pass keyword arguments"),
        ("get_order(id=1)", "Put `await`"),
        ("(await get_order(id=1))['price']", 'Unknown key "price"'),
        ("await get_ordr(id=1)", "`get_ordr` used when not defined"),
        ("import pandas", "Use only asyncio"),
        ("def f(): yield 1", "Build a list"),
        ("del refund", "Use `.pop(key)`"),
        ("class E(Exception): ...", "raise a built-in exception"),
        ("import io", "text.splitlines()"),
        ("import re; re.sub('a', lambda match: 'b', 'a')", "finditer"),
        ("def __bool__(self): return False", "ordinary method"),
        ("open('/etc/passwd')", "listed functions"),
    ],
)
async def test_an_error_is_reported_with_its_line_before_any_call(shop, line, expected):
    result = await shop.build_agent(f"await refund(id=1)\n{line}").run("Go.")
    assert "Line 2: " in result.output and expected in result.output and line in result.output
    assert not shop.writes


@pytest.mark.parametrize(
    "code",
    [
        "totals = {'a': 1}\nlen(max(totals, key=totals.get))",
        "import re\nint(re.match('1', '1').group(0))",
        "import asyncio\nasync def f(): return (await get_order(id=1))['id']\nasyncio.run(f())",
        "sum(id for id in [id for id, max in [(1, 'é')]] if (lambda id: id)(id))",
        "next(x for x in [0, 1] if x) * next((x for x in []), 1)",
        "int(sorted(map(str.strip, [' 1', '2 ']), key=str.lower)[0])",
        "import re\nint(re.match('(1)', '1')[1])",
        "order: Order = await get_order(id=1)\nOrder(id=1, usd=0, status='open')['id']",
        "order = await get_order(id=1)\norder['rank'] = 1\norder['rank']",
        "from __future__ import annotations\nnext(filter(None, [0, 1])) * next(zip([1], [2]))[0]",
        "```python\n(await get_order(id=1))['id']\n```",
        "function = get_order\n(await function(id=1))['id']",
        "row = {'id': 1, 'name': 'a'}\n(await get_order(id=row['id']))['id']",
    ],
)
async def test_ordinary_code_is_not_rejected(shop, code):
    assert (await shop.build_agent(code).run("Go.")).output == "1"


@pytest.mark.parametrize(
    ("limits", "code", "expected"),
    [
        ({"max_cpu_seconds": 0.1}, "while True: pass", "0.1 s of CPU time"),
        ({"max_memory_mb": 10}, "x = ['a' * 10**6 + str(i) for i in range(99)]", "limit of 10 MB"),
        ({"max_calls": 5}, "while True:\n try: await get_order(id=1)\n except: pass", "of 5 calls"),
        ({"max_output_chars": 20}, "for i in range(99): print(i)", "characters omitted"),
        ({}, "import time; time.sleep(10**6)", "sleeping over 600 s"),
        ({}, "import os; os.getenv('HOME')", "not supported"),
    ],
    ids=["cpu", "memory", "calls", "output", "sleep", "environment"],
)
async def test_a_limit_ends_or_truncates_the_program(shop, limits, code, expected):
    agent = shop.build_agent(code, "1 + 1", code_mode=lw.CodeMode(**limits))
    first_result, second_result = list_results(await agent.run("Go."))
    assert expected in first_result.text and second_result.text == "2"
    assert len(shop.reads) <= 5


async def test_a_call_runs_only_when_it_is_awaited(shop):
    code = "calls = [refund(id=id) for id in range(3)]\nawait calls[2]\nawait calls[1]"
    result = await shop.build_agent(code).run("Go.")
    assert shop.writes == [(2, 1), (1, 1)]
    assert "never awaited: calls of refund" in result.output


async def test_stored_calls_keep_their_order_and_survive_a_pause(shop):
    code = """import asyncio
calls = [refund(id=1), refund(id=2, usd=500)]
await asyncio.gather(*calls, refund(id=3))
failing_call = get_order(id=-1)
await failing_call"""
    agent = shop.build_agent(code)
    result = await agent.run("Go.")
    result = await agent.resume(result.session, approve=result.pending)
    assert shop.writes == [(1, 1), (2, 500), (3, 1)]
    assert result.output.startswith("Line 5: RuntimeError: get_order")


async def test_gather_can_return_exceptions(shop):
    code = """import asyncio
orders = await asyncio.gather(*[get_order(id=id) for id in (1, -1, 2)], return_exceptions=True)
[None if isinstance(order, RuntimeError) else order["id"] for order in orders]"""
    assert (await shop.build_agent(code).run("Go.")).output.startswith("[1,null,2]")


async def test_concurrent_sleeps_end_in_the_order_of_their_wake_times(shop):
    code = """import asyncio
async def refund_later(id):
    await asyncio.sleep(id / 100)
    await refund(id=id)
await asyncio.gather(refund_later(2), refund_later(1))"""
    await shop.build_agent(code).run("Go.")
    assert shop.writes == [(1, 1), (2, 1)]


async def test_a_date_and_a_tuple_are_arguments_and_bytes_are_text(shop):
    def join_ids(day: date, ids: list[int]) -> bytes:
        return "".join(map(str, [day.year, *ids])).encode()

    code = "from datetime import date\n[await join_ids(day=date(2026, 1, 1), ids=(1, 2))]"
    assert (await shop.build_agent(code, tools=[join_ids]).run("Go.")).output == '["202612"]'


async def test_a_last_expression_without_a_text_form_does_not_fail_the_run(shop):
    assert "cannot be shown" in (await shop.build_agent("10**5000").run("Go.")).output


async def test_programs_that_wait_do_not_keep_others_from_running():
    barrier = asyncio.Barrier(40)

    @lw.tool(read_only=True)
    async def wait_for_others() -> None:
        await barrier.wait()

    agent = Shop().build_agent("await wait_for_others()\n'done'", tools=[wait_for_others])
    results = await asyncio.gather(*(agent.run("Go.") for _ in range(barrier.parties)))
    assert {result.output for result in results} == {"done"}


async def test_the_runs_time_limit_stops_a_busy_program(shop):
    agent = shop.build_agent("while True: pass", code_mode=lw.CodeMode(max_cpu_seconds=600))
    with pytest.raises(lw.Halted, match="seconds"):
        await agent.run("Go.", budget=lw.Budget(seconds=0.3))


async def test_tool_search_returns_signatures_that_a_program_can_call(shop):
    program = call("run_code", code="(await get_order(id=2))['usd']")
    model = ScriptedModel(call("search_tools", query="look up an order"), program, "Done.")
    extensions = [lw.CodeMode(), lw.ToolSearch([shop.get_order, shop.refund])]
    matches, output = list_results(await lw.Agent(model, extensions=extensions).run("Go."))
    assert "async def get_order(*, id: int) -> Order:" in matches.text and output.text == "20.0"
    assert "get_order" not in str(model.requests[0].tools)


SERVER_SOURCE = """
from mcp.server import MCPServer
server = MCPServer("maths")
@server.tool()
def list_squares(count: int) -> list[int]:
    return [number**2 for number in range(count)]
@server.tool()
def get_digits() -> str:
    return "123"
server.run()
"""


async def test_an_mcp_tool_is_typed_and_returns_its_structured_data(tmp_path):
    (tmp_path / "maths.py").write_text(SERVER_SOURCE)
    settings = {"command": sys.executable, "args": [str(tmp_path / "maths.py")], "trusted": True}
    model = build_model("[await maths__list_squares(count=3), await maths__get_digits()]")
    async with lw.MCP({"maths": settings}) as server:
        result = await lw.Agent(model, extensions=[lw.CodeMode(), server]).run("Go.")
    assert result.output == '[[0,1,4],"123"]'
    assert "(*, count: int" in (description := model.requests[0].tools[0].description)
    assert "-> list[int]:" in description


@pytest.mark.parametrize("options", [{"max_calls": 0}, {"exclude": [1]}, {"exclude": 1}], ids=str)
def test_an_invalid_option_is_named(options):
    with pytest.raises(lw.ConfigError, match=next(iter(options))):
        lw.CodeMode(**options)
