"""The constraints and descriptions of `msgspec.Meta` in the type hints of a tool."""

from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, NamedTuple, NotRequired, TypedDict

import pytest
from msgspec import Meta
from pydantic import BaseModel

import loopwright as lw
from loopwright.testing import ScriptedModel, call
from tests.support.scripts import run_tool_calls

type Count = Annotated[int, Meta(ge=1, description="At least one.")]
type Code = Annotated[str, Meta(pattern="^[A-Z]+$")]
type Pair[T] = Annotated[list[T], Meta(min_length=2, max_length=2)]
type Tree = Annotated[list[Tree], Meta(max_length=2)]


@dataclass
class Node:
    children: Annotated[list[Node], Meta(max_length=1)]
    count: Count = 1


class Options(TypedDict):
    code: NotRequired[Code]
    start: NotRequired[Annotated[datetime, Meta(tz=True)]]


class Order(BaseModel):
    count: Annotated[int, Meta(lt=5)]


class Point(NamedTuple):
    x: Count


def build_tool(hint):
    def probe(value):
        return "ran"

    probe.__annotations__ = {"value": hint}
    return lw.tool(probe)


@pytest.mark.parametrize(
    ("hint", "valid_value", "invalid_value"),
    [
        (Count, 1, 0),
        (Annotated[int | None, Meta(multiple_of=2)], None, 1),
        (dict[str, tuple[Count, ...]] | None, {"a": [1]}, {"a": [1, 0]}),
        (Pair[Count], [1, 2], [1]),
        (Pair[Count], [1, 2], [1, 0]),
        (Annotated[str, Meta(pattern=r"^(?!x)\w+$")], "café", "x"),
        (Annotated[datetime, Meta(tz=True)], "2026-01-01T10:00:00+01:00", "2026-01-01T10:00:00"),
        (Annotated[datetime, Meta(tz=False)], "2026-01-01T10:00:00", "2026-01-01T10:00:00Z"),
        (Node, {"children": []}, {"children": [], "count": 0}),
        (
            Node,
            {"children": [{"children": []}]},
            {"children": [{"children": [{"children": []}] * 2}]},
        ),
        (Options, {"code": "AB"}, {"code": "ab"}),
        (Options, {"start": "2026-01-01T10:00:00-05:00"}, {"start": "2026-01-01T10:00:00"}),
        (list[Order], [{"count": 4}], [{"count": 5}]),
        (Point, [1], [0]),
    ],
)
async def test_constraint_is_enforced(hint, valid_value, invalid_value):
    calls = [call("probe", value=valid_value), call("probe", value=invalid_value)]
    results = await run_tool_calls(calls, build_tool(hint))
    assert [result.reason for result in results] == ["", "invalid_arguments"]


def test_schema_has_the_constraints_and_the_description():
    meta = Meta(ge=1, description="Guests.", examples=[2], extra_json_schema={"format": "int32"})
    assert build_tool(Annotated[int, meta]).signature.schema["properties"]["value"] == {
        "type": "integer",
        "minimum": 1,
        "description": "Guests.",
        "examples": [2],
        "format": "int32",
    }
    definitions = build_tool(Order).signature.schema["$defs"]
    assert list(definitions) == ["Order"]
    assert definitions["Order"]["properties"] == {
        "count": {"type": "integer", "exclusiveMaximum": 5}
    }


async def test_output_type_is_constrained():
    model = ScriptedModel(call("final_answer", value=[0]), call("final_answer", value=[1]))
    assert (await lw.Agent(model, output_type=list[Count]).run("Go.")).output == [1]


def test_recursive_alias_is_a_config_error():
    with pytest.raises(lw.ConfigError, match=r"'value' of probe.*msgspec\.Meta"):
        lw.Agent(ScriptedModel(), tools=[build_tool(Tree)])
