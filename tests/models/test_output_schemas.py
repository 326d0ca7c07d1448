"""The output schema that each protocol sends."""

import enum

import pydantic

import loopwright as lw
from tests.support.provider import Provider


class Priority(enum.Enum):
    """How urgent a ticket is."""

    LOW = "low"
    HIGH = "high"


class Ticket(pydantic.BaseModel):
    priority: Priority = pydantic.Field(description="high only if money was lost")
    previous_priority: Priority


class Node(pydantic.BaseModel):
    children: list[Node]


class Tree(pydantic.BaseModel):
    root: Node = pydantic.Field(description="the top node")


async def capture_schema(protocol, output_type, answer):
    with Provider([answer]) as provider:
        client = provider.create_model(protocol, native_output=True)
        await lw.Agent(client, output_type=output_type).run("Go")
    return provider.requests[0].output


async def test_sibling_description_of_a_reference_is_kept(protocol):
    answer = '{"priority": "low", "previous_priority": "high"}'
    schema = await capture_schema(protocol, Ticket, answer)
    reference = {"$ref": "#/$defs/Priority"}
    target = reference if protocol == "anthropic" else {"anyOf": [reference]}
    assert schema["properties"] == {
        "priority": {**target, "description": "high only if money was lost"},
        "previous_priority": reference,
    }
    assert schema["$defs"]["Priority"]["description"] == "How urgent a ticket is."


async def test_sibling_description_of_a_recursive_reference_is_kept():
    schema = await capture_schema("openai", Tree, '{"root": {"children": []}}')
    assert schema["properties"]["root"]["description"] == "the top node"
