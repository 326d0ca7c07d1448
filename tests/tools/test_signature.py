"""Schemas and validation derived from tools' signatures."""

import enum
import functools
import typing
from datetime import date
from typing import Annotated

import pytest
from pydantic import BaseModel, Field

import loopwright as lw
from loopwright.testing import ScriptedModel, call
from tests.support.scripts import run_tool_calls


def get_forecast_google_style(city: str, days: int = 1):
    """Get a forecast.

    Args:
        city: The city name.
        days: The number
            of days.
    """


def get_forecast_numpy_style(city: str, days: int = 1):
    """Get a forecast.

    Parameters
    ----------
    city : str
        The city name.
    days : int
        The number of days.
    """


def get_forecast_sphinx_style(city: str, days: int = 1):
    """Get a forecast.

    :param city: The city name.
    :param days: The number of days.
    """


async def get_tool_spec(function):
    model = ScriptedModel("ok")
    await lw.Agent(model, tools=[function]).run("go")
    return model.requests[0].tools[0]


@pytest.mark.parametrize(
    "function", [get_forecast_google_style, get_forecast_numpy_style, get_forecast_sphinx_style]
)
async def test_type_hints_and_the_docstring_become_the_schema(function):
    spec = await get_tool_spec(function)
    assert spec.description == "Get a forecast."
    assert spec.parameters == {
        "type": "object",
        "properties": {
            "city": {"type": "string", "description": "The city name."},
            "days": {"type": "integer", "description": "The number of days.", "default": 1},
        },
        "required": ["city"],
        "additionalProperties": False,
    }


async def test_sections_of_a_docstring_other_than_arguments_reach_the_model():
    def search(query: str):
        """Search.

        Note:
            Never search for card numbers.

        Args:
            query: Words.
        """

    assert "Never search for card numbers." in (await get_tool_spec(search)).description


class Size(enum.Enum):
    SMALL = "small"


class Item(BaseModel):
    title: str
    size: Size
    parts: list[Item] | None = None


class Address(typing.TypedDict):
    street: str


async def test_arguments_are_converted_to_their_annotated_types():
    received_values = []

    def order(items: list[Item], on: date, to: Address, pair: tuple[int, float], json: "int" = 0):  # noqa: UP037
        received_values.extend([items[0].parts[0].size, on, to, pair, json])

    items = [{"title": "a", "size": "small", "parts": [{"title": "b", "size": "small"}]}]
    tool_call = call(
        "order", items=items, on="2027-03-01", to={"street": "x"}, pair=[1, 2], json=2.0
    )
    await run_tool_calls(tool_call, order)
    assert received_values == [Size.SMALL, date(2027, 3, 1), {"street": "x"}, (1, 2.0), 2]
    assert "title" in (await get_tool_spec(order)).parameters["$defs"]["Item"]["properties"]


async def test_field_constraints_are_enforced():
    def get_page(size: Annotated[int, Field(le=50)], start: int = Field(3, ge=0)):
        return start

    invalid_result, valid_result = await run_tool_calls(
        [call("get_page", size=51), call("get_page", size=5)], get_page
    )
    assert (invalid_result.status, valid_result.text) == ("error", "3")


class Shop:
    """Count the stock."""

    stock = 4

    @lw.tool(read_only=True)
    def count(self, extra: int) -> int:
        return self.stock + extra

    def subtract_stock(self, extra: int, /) -> int:
        return self.stock - extra

    async def __call__(self, extra: int) -> int:
        return self.stock * extra


def scale_value(factor: int, extra: int) -> int:
    return factor * extra


async def test_methods_callables_and_partials_are_tools():
    shop = Shop()
    tools = shop.count, shop.subtract_stock, shop, functools.partial(scale_value, factor=10)
    calls = [call(name, extra=2) for name in ("count", "subtract_stock", "Shop", "scale_value")]
    assert [result.text for result in await run_tool_calls(calls, *tools)] == ["6", "2", "8", "20"]
    assert shop.count(1) == 5
    assert (await get_tool_spec(shop)).description == "Count the stock."


async def test_a_raw_schema_is_sent_unchanged_and_enforced():
    schema = {"type": "object", "properties": {"value": {"type": "integer", "minimum": 1}}}
    echo = lw.tool(lambda **arguments: arguments, name="echo", parameters=schema)
    assert (await get_tool_spec(echo)).parameters == schema
    calls = [call("echo", value=1), call("echo", value=0), call("echo", unknown=1)]
    assert [result.status for result in await run_tool_calls(calls, echo)] == [
        "ok",
        "error",
        "error",
    ]


async def test_invalid_and_long_names_are_sanitized_distinct_and_routed():
    names = ["math.add", "math add", "9" + "x" * 80, "9" + "x" * 81]
    tools = [lw.tool(functools.partial(lambda value: value, name), name=name) for name in names]
    sanitized_names = [(await get_tool_spec(tool)).name for tool in tools]
    assert all(name.replace("-", "").isidentifier() and len(name) <= 64 for name in sanitized_names)
    assert [
        result.text
        for result in await run_tool_calls([call(name) for name in sanitized_names], *tools)
    ] == names


def use_unsupported_type(shop: Shop): ...
def use_undefined_type(value: Undefined): ...  # noqa: F821
def generate_values():
    yield


@pytest.mark.parametrize(
    ("build_tool", "message"),
    [
        (lambda: use_unsupported_type, "use_unsupported_type"),
        (lambda: use_undefined_type, "'value'.*use_undefined_type"),
        (lambda: generate_values, "generator"),
        (lambda: Shop.count, "unbound method"),
        (lambda: lambda: 1, "requires name="),
        (lambda: lw.tool(get_forecast_google_style, retries=2), "retries.*idempotent"),
        (lambda: lw.tool(get_forecast_google_style, needs_approval=lambda town: True), "'town'"),
        (lambda: lw.tool(get_forecast_google_style, parameters={"type": "string"}), "object"),
    ],
)
def test_an_invalid_tool_raises_when_the_agent_is_built(build_tool, message):
    with pytest.raises(lw.ConfigError, match=message):
        lw.Agent(ScriptedModel(), tools=[build_tool()])


class ExtraAllowed(BaseModel, extra="allow"):
    note: str = ""


class Money(BaseModel):
    amount: int = 100


async def test_an_unknown_nested_field_is_rejected_in_raw_schemas_and_beside_open_types():
    def pay(money: Money, more: ExtraAllowed): ...

    money = {"type": "object", "properties": {"amount": {"type": "integer"}}}
    schema = {"properties": {"money": money, "more": {}}, "anyOf": [{"required": ["money"]}]}
    raw = lw.tool(lambda **_: None, name="raw", parameters=schema)
    calls = [
        call(name, money={key: 5}, more={"x": 1})
        for name in ("pay", "raw")
        for key in ("amt", "amount")
    ]
    assert [result.status for result in await run_tool_calls(calls, pay, raw)] == [
        "error",
        "ok",
    ] * 2


def test_extra_argument_cannot_replace_the_instance_of_a_method():
    class Catalog:
        def search(self, **filters: str): ...

    with pytest.raises(lw.ToolError, match="self: this name is reserved"):
        lw.tool(Catalog().search).signature.validate({"self": "other"})


def test_parameter_description_includes_the_names_that_kwargs_accepts():
    def filter_rows(**filters: str): ...

    def filter_table(table: str, **filters: str): ...

    def count_rows(): ...

    signatures = [lw.tool(item).signature for item in (filter_rows, filter_table, count_rows)]
    descriptions = [signature.describe_parameters() for signature in signatures]
    assert descriptions == ["any name", "table, any other name", "none"]
