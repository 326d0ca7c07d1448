import pytest

import loopwright as lw
from loopwright.extensions.mcp import MCPServerError
from loopwright.testing import ScriptedModel, call
from tests.extensions.mcp.test_elicitation import build_servers, each_protocol
from tests.support.scripts import get_tool_results


@each_protocol
async def test_model_reads_offered_uris_and_needs_approval_for_a_composed_one(server, env):
    reads = [call("a__read_resource", uri=f"note://{number}") for number in (1, 2, 3)]
    model = ScriptedModel([call("a__list_resources"), call("a__link")], *reads)
    async with build_servers(server, env, resources=True) as servers:
        result = await lw.Agent(model, extensions=[servers]).run("go")
    listing, link, first, second = (item.text for item in get_tool_results(result))
    assert ("note://1" in listing, link) == (True, "[second](note://2)")
    assert (first, second) == ("Text of note://1", "Text of note://2")
    [pending] = result.pending
    assert (pending.reason, "a__read_resource" in pending.sources) == ("tainted", True)


async def test_application_reads_resources_and_prompts_without_giving_the_model_tools(server):
    async with build_servers(server, {}) as servers:
        assert [item.uri for item in await servers.list_resources("a")] == ["note://1"]
        assert await servers.read_resource("a", "note://1") == ["Text of note://1"]
        assert [item.name for item in await servers.list_prompts("a")] == ["review"]
        with pytest.raises(MCPServerError, match="did not return the resource 'x:y': Not found"):
            await servers.read_resource("a", "x:y")
        with pytest.raises(lw.ConfigError, match=r"one of \['a'\], got 'b'"):
            await servers.list_prompts("b")
        with pytest.raises(lw.ConfigError, match="allow_untrusted"):
            await servers.get_prompt("a", "review", {"topic": "tea"})
        prompt = await servers.get_prompt("a", "review", {"topic": "tea"}, allow_untrusted=True)
        model = ScriptedModel("Done.")
        result = await lw.Agent(model, extensions=[servers]).run(prompt)
    assert result.messages[0].text == "Review tea."
    assert not any("resource" in tool.name for tool in model.requests[0].tools)
