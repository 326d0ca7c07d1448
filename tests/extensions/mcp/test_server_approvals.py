import pytest
from mcp import Client, types

import loopwright as lw
from loopwright.extensions.mcp.server import mcp_server
from loopwright.testing import ScriptedModel, call
from tests.extensions.mcp.test_elicitation import SEATS, STATELESS, build_servers

each_protocol = pytest.mark.parametrize("mode", ["legacy", "auto"])
APPROVAL = types.ElicitResult(action="accept", content={"approve": True})


def build_agent(refunds):
    @lw.tool(needs_approval=True)
    def refund(order: str) -> None:
        refunds.append(order)

    model = ScriptedModel(call("refund", order="1"), call("refund", order="2"), "Done.")
    return lw.Agent(model, name="desk", tools=[refund])


def build_client(agent, response, messages, mode="auto", **options):
    async def respond(context, params):
        messages.append(params.message)
        return response

    callback = respond if response else None
    return Client(mcp_server(agent, **options), mode=mode, elicitation_callback=callback)


@each_protocol
@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (APPROVAL, ("done", ["1", "2"], 2)),
        (types.ElicitResult(action="accept", content={"approve": False}), ("done", [], 2)),
        (types.ElicitResult(action="decline"), ("done", [], 2)),
        (types.ElicitResult(action="cancel"), ("paused", [], 1)),
        (types.ElicitResult(action="accept", content={"approve": "yes"}), ("paused", [], 1)),
        (None, ("paused", [], 0)),
    ],
)
async def test_only_an_explicit_approval_runs_the_call(mode, response, expected):
    refunds, messages = [], []
    agent = build_agent(refunds)
    async with build_client(agent, response, messages, mode, approvals=True) as client:
        result = await client.call_tool("desk", {"task": "Refund"})
    assert (result.structured_content["status"], refunds, len(messages)) == expected
    assert messages[:1] in ([], ['Run refund with {"order": "1"}?'])
    assert len(await agent.store.sessions()) == 1


@each_protocol
async def test_client_is_not_asked_by_default(mode):
    refunds, messages = [], []
    async with build_client(build_agent(refunds), APPROVAL, messages, mode) as client:
        result = await client.call_tool("desk", {"task": "Refund"})
    assert (result.structured_content["status"], refunds, messages) == ("paused", [], [])


async def test_repeated_retry_does_not_repeat_the_write():
    refunds, arguments = [], {"task": "Refund"}
    async with build_client(build_agent(refunds), APPROVAL, [], approvals=True) as client:
        request = await client.session.call_tool("desk", arguments, allow_input_required=True)
        for _ in range(2):
            result = await client.session.call_tool(
                "desk",
                arguments,
                input_responses=dict.fromkeys(request.input_requests, APPROVAL),
                request_state=request.request_state,
                allow_input_required=True,
            )
    assert (refunds, "is not pending" in result.content[0].text) == (["1"], True)


async def test_client_cannot_answer_the_question_of_another_server(server):
    async with build_servers(server, STATELESS) as servers:
        model = ScriptedModel(call("a__book", forms=[SEATS]))
        agent = lw.Agent(model, name="desk", extensions=[servers])
        async with Client(mcp_server(agent)) as client:
            data = (await client.call_tool("desk", {"task": "Book"})).structured_content
            arguments = {"session": data["session"], "answers": {data["pending"][0]["id"]: "2"}}
            result = await client.call_tool("desk_resume", arguments)
    assert "not a pending question of the agent" in result.content[0].text
    assert server.read_log() == ["start"]
