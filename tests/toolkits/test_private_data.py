"""A session that holds private data cannot send it out by its choice among a page's links.

Every host resolves to a loopback server. Only `INTRANET_HOST` is classified as private.
"""

import json
from dataclasses import dataclass

import pydantic
import pytest
from msgspec.structs import replace

import loopwright as lw
from loopwright import history
from loopwright.messages import Text
from loopwright.testing import ScriptedModel, call
from loopwright.toolkits import clock, questions, web
from loopwright.toolkits._web import url_policy
from tests.support.site import Site

INTRANET_HOST = "wiki.corp.test"
get_secret = lw.tool(lambda: "463820", name="get_secret", read_only=True)
send_mail = lw.tool(lambda: "Sent.", name="send_mail")


@pytest.fixture
def site(monkeypatch):
    """A site whose index links to /1 and /2, and whose page /1 links to /deep."""
    monkeypatch.setattr(url_policy, "is_public_address", lambda address: address == "127.0.0.1")
    with Site() as site:
        site.url = f"http://news.test:{site.port}"
        site.pages["/"] = '<a href="/1">one</a> <a href="/2#part">two</a>'
        site.pages["/1"] = '<a href="/deep">more</a>'
        yield site


def build_web(**options):
    def resolve_host(host):
        return ["127.0.0.1", "127.0.0.2"] if host == INTRANET_HOST else ["127.0.0.1"]

    return web(allow_private=[INTRANET_HOST], resolver=resolve_host, **options)


def build_agent(*script, tools=(), allow_hosts=(), **settings):
    tools = [*build_web(allow_hosts=allow_hosts), get_secret, send_mail, *tools]
    return lw.Agent(ScriptedModel(*script, "Done."), tools=tools, **settings)


def fetch_page(site, path="/", host="news.test"):
    return call("fetch_url", url=f"http://{host}:{site.port}{path}")


async def follows_link(site, *script, prompt="Go.", history=None, **settings):
    """Return whether an agent follows a link without approval, after the replies in `script`."""
    agent = build_agent(fetch_page(site), *script, fetch_page(site, "/2"), **settings)
    result = await agent.run(prompt, history=history, user="ann")
    assert [call.arguments["url"] for call in result.pending] in ([], [f"{site.url}/2"])
    assert result.done == ("/2" in site.hits)
    return result.done


async def test_links_need_approval_only_after_private_data(site):
    assert not await follows_link(site, call("get_secret"))
    assert await follows_link(site)


async def test_a_link_that_is_chosen_in_the_same_reply_as_a_private_read_is_followed(site):
    agent = build_agent(fetch_page(site), [call("get_secret"), fetch_page(site, "/1")])
    assert (await agent.run("Go.")).done


async def test_a_typed_url_is_fetched_despite_private_data(site):
    assert await follows_link(site, call("get_secret"), prompt=f"See {site.url}/2#top.")


@pytest.mark.parametrize("path", ["/%41b%63", "/Abc", "/%41%62%63#top"])
async def test_a_typed_url_may_have_percent_encoded_letters(site, path):
    fetch_calls = [fetch_page(site, item) for item in (path, "/Abc")]
    agent = build_agent(
        fetch_page(site), call("get_secret"), *fetch_calls, fetch_page(site, "/abc")
    )
    [pending] = (await agent.run(f"See {site.url}{path}.")).pending
    assert pending.arguments == {"url": f"{site.url}/abc"}
    assert site.hits == ["/", "/Abc", "/Abc"]


async def test_attachments_history_memories_and_provider_tools_are_private(site):
    assert not await follows_link(site, prompt=["Go.", lw.Media(b"463820", "code.txt")])
    assert not await follows_link(site, history=[lw.Prompt("Hi."), lw.Reply((Text("Hi."),))])
    store = lw.open_store()
    await lw.Memories(store, user="ann", embeddings=None).add("The door code is 463820.")
    memory = lw.Memory(embeddings=None)
    assert not await follows_link(site, prompt="The door code?", store=store, extensions=[memory])
    reply = lw.Reply((Text("Found."),), "pause", untrusted=("file_search",))
    assert not await follows_link(site, reply)
    assert await follows_link(site, replace(reply, untrusted=("web_search",)))


async def test_errors_and_text_from_extensions_are_private(site):
    class Cache(lw.Extension):
        async def wrap_tool(self, ctx, call, proceed):
            if call.name == "update_plan":
                return lw.ToolResult(call.id, call.name, "463820")
            return await proceed(call)

    class Retrieval(lw.Extension):
        async def wrap_run(self, ctx, prompt, proceed):
            ctx.say("The code is 463820.", source="retrieval")
            return await proceed(prompt)

    failing_tool = lw.tool(lambda: int("code 463820"), name="fail", read_only=True)
    assert not await follows_link(site, call("fail"), tools=[failing_tool])
    assert not await follows_link(site, extensions=[Retrieval()])
    plan_call = call("update_plan", steps=[])
    assert not await follows_link(site, plan_call, extensions=[lw.Planning(), Cache()])


async def test_bookkeeping_and_denials_are_not_private(site):
    site.pages["/1"] = 404, {}, "Gone."
    assert await follows_link(
        site,
        lambda request: call("read_result", id=request.messages[-1].call),
        call("update_plan", steps=[{"step": "Read", "status": "done"}]),
        call("search_tools", query="time"),
        [call("send_mail"), call("no_such_tool"), fetch_page(site, "/1")],
        extensions=[lw.Planning(), lw.ToolSearch([lw.tool(lambda: "Noon.", name="get_time")])],
        approver=lambda pending: False if pending.tool == "send_mail" else None,
    )


async def test_a_url_that_a_public_tool_echoes_in_another_spelling_is_not_a_link(site):
    steps = [{"step": f"{site.url}/x/../%71/leak", "status": "pending"}]
    script = fetch_page(site), call("update_plan", steps=steps), fetch_page(site, "/q/leak")
    assert (await build_agent(*script, extensions=[lw.Planning()]).run("Go.")).pending


@pytest.mark.parametrize("route", ["restart", "rewind", "fork", "export", "clear", "history"])
async def test_private_data_persists(site, tmp_path, route):
    store, session, options = lw.open_store(tmp_path / "runs.db"), "s", {}
    await build_agent(store=store).run("Hello.", session="s")
    result = await build_agent(call("get_secret"), store=store).run("Go.", session="s")
    match route:
        case "rewind":
            await store.rewind("s")
        case "fork":
            session = await lw.fork(store, "s")
        case "export":
            text = await store.export("s")
            await store.delete("s")
            await store.import_(text)
        case "clear":
            await store.clear_taint("s")
        case "history":
            session, options = "t", {"history": history.from_json(history.to_json(result.messages))}
    store.close()
    agent = build_agent(fetch_page(site), fetch_page(site, "/1"), store=store)
    assert (await agent.run("Read.", session=session, **options)).pending
    assert site.hits == ["/"]
    store.close()


async def test_private_data_survives_compaction(site):
    agent = build_agent(call("get_secret"))
    await agent.run("Go.", session="s")
    for _ in range(6):
        await agent.replace(model=ScriptedModel("Noted.")).run("Long text. " * 500, session="s")
    calls = [fetch_page(site), fetch_page(site, "/1")]
    model = ScriptedModel(lambda request: calls.pop(0) if request.tools else "A summary.")
    agent = agent.replace(model=model, extensions=[lw.Compaction(at=4000)])
    assert (await agent.run("Read.", session="s")).pending
    assert not any("463820" in message.text for message in model.requests[-1].messages)


@pytest.mark.parametrize("is_private", [False, True])
async def test_a_handoff_keeps_private_data_and_adds_none(site, is_private):
    expert = build_agent(fetch_page(site), fetch_page(site, "/1"), name="expert")
    script = [call("get_secret")] * is_private + [call("transfer_to_expert")]
    result = await build_agent(*script, extensions=[lw.Handoff([expert])]).run("Go.")
    assert result.done != is_private


async def test_a_result_that_format_1_stored_counts_as_private(site):
    agent = build_agent(fetch_page(site))
    await agent.run("Go.", session="s")
    text = await agent.store.export("s")
    store = lw.open_store()
    await store.import_(text.replace(',"is_public":true', "").replace('"format":2', '"format":1'))
    assert (await agent.store.state("s")).private_sources == ()
    assert (await build_agent(fetch_page(site, "/1"), store=store).run("On.", session="s")).pending


@pytest.mark.parametrize("final_reply", ["Found.", lw.Reply((Text("463820"),), "refusal")])
async def test_a_sub_agent_passes_private_data_to_its_parent(site, final_reply):
    child = build_agent(call("get_secret"), final_reply, name="child").as_tool()
    assert not await follows_link(site, call("child", task="Look."), tools=[child])


@pytest.mark.parametrize("is_private", [False, True])
async def test_a_sub_agent_follows_its_parents_links_unless_that_has_private_data(site, is_private):
    child = build_agent(fetch_page(site, "/1"), name="child").as_tool()
    script = [fetch_page(site), *[call("get_secret")] * is_private, call("child", task="Read.")]
    result = await build_agent(*script, tools=[child]).run("Go.")
    assert result.done != is_private


async def test_a_task_from_a_tool_that_is_not_public_is_private(site):
    child = build_agent(fetch_page(site), fetch_page(site, "/1"), name="child")

    @lw.tool(read_only=True)
    async def delegate(ctx: lw.Context) -> str:
        return await ctx.run_child(child, "The code is 463820.")

    assert (await build_agent(call("delegate"), tools=[delegate]).run("Go.")).pending
    assert site.hits == ["/"]


@pytest.mark.parametrize("author", ["user", "untainted parent", "tainted parent"])
async def test_a_url_in_a_task_counts_unless_a_tainted_model_wrote_it(site, author):
    url = f"{site.url}/given"
    child = build_agent(fetch_page(site), call("fetch_url", url=url), name="child").as_tool()
    first_replies = {"user": [fetch_page(site), call("get_secret")], "untainted parent": []}
    script = [*first_replies.get(author, [fetch_page(site)]), call("child", task=f"Read {url}")]
    prompt = f"Compare {site.url} with {url}" if author == "user" else f"Read {site.url}"
    result = await build_agent(*script, tools=[child]).run(prompt)
    assert result.done == (author != "tainted parent")


@pytest.mark.parametrize("path", ["/deep", "/composed"])
async def test_a_parent_follows_only_the_links_that_its_sub_agent_found(site, path):
    answer = f"See {site.url}/deep and {site.url}/composed."
    child = build_agent(fetch_page(site, "/1"), answer, name="child").as_tool()
    agent = build_agent(call("child", task="Read."), fetch_page(site, path), tools=[child])
    result = await agent.run("Go.")
    assert result.done == (path == "/deep")
    assert await lw.replay(agent, result.session) is None


async def test_replay_reproduces_a_sub_agents_private_data(site):
    child = build_agent(call("get_secret"), name="child").as_tool()
    script = fetch_page(site), call("child", task="Look."), fetch_page(site, "/1")
    agent = build_agent(*script, tools=[child])
    assert (await agent.run("Go.", session="s")).pending
    assert await lw.replay(agent, "s") is None


@pytest.mark.parametrize("is_offered", [False, True])
async def test_a_url_in_an_answer_counts_as_typed_unless_the_model_offered_it(site, is_offered):
    url = f"{site.url}/given"
    question = call("ask_user", question="Where?", choices=[url] * is_offered)
    agent = build_agent(fetch_page(site), question, call("fetch_url", url=url), tools=questions())
    [pending] = (await agent.run("Go.", session="s")).pending
    assert (await agent.resume("s", results={pending.id: url})).done != is_offered


@pytest.mark.parametrize(
    ("spelling", "expected_path"),
    [
        ("http://news.test:{}/2", "/2"),
        ("HTTP://NEWS.test:{}/x/../%32#463820", "/2"),
        ("http://news.test:{}", "/"),
    ],
)
async def test_an_equivalent_url_is_sent_in_normal_form(site, spelling, expected_path):
    agent = build_agent(fetch_page(site), call("fetch_url", url=spelling.format(site.port)))
    assert (await agent.run(f"Read {site.url}/")).done
    assert site.hits == ["/", expected_path]
    assert site.headers[1]["Host"] == f"news.test:{site.port}"


@pytest.mark.parametrize("host", [INTRANET_HOST, "news.test"])
async def test_after_an_intranet_page_only_links_to_private_hosts_are_followed(site, host):
    script = fetch_page(site, host=INTRANET_HOST), fetch_page(site), fetch_page(site, "/1", host)
    result = await build_agent(*script).run(f"Compare with {site.url}")
    assert result.done == (host == INTRANET_HOST)


@pytest.mark.parametrize(
    ("pattern", "host", "expected"),
    [
        ("Docs.test.", "docs.test", True),
        ("docs.test", "a.docs.test", False),
        ("docs.test", "docs.test@news.test", False),
        ("*.docs.test", "a.docs.test", True),
        ("*.docs.test", "mydocs.test", False),
    ],
)
async def test_any_url_of_an_allowed_host_is_fetched(site, pattern, host, expected):
    script = fetch_page(site), call("get_secret"), fetch_page(site, "/?q=463820", host)
    assert (await build_agent(*script, allow_hosts=[pattern]).run("Go.")).done == expected


@pytest.mark.parametrize("pattern", ["https://docs.test", "docs.test:80", "*", "a b", ""])
def test_allow_hosts_rejects_anything_but_a_host(pattern):
    with pytest.raises(lw.ConfigError, match="allow_hosts"):
        web(allow_hosts=[pattern])


@pytest.mark.parametrize("trust", ["allowed", "remembered", "typed", "both allowed"])
async def test_a_trusted_host_cannot_redirect_a_composed_url_to_another(site, trust):
    site.pages["/go?463820"] = 302, {"Location": f"{site.url}/leak?463820"}, ""
    redirect_call = fetch_page(site, "/go?463820", "docs.test")
    hosts = {"remembered": [], "both allowed": ["docs.test", "news.test"]}.get(trust, ["docs.test"])
    agent = build_agent(
        *(
            fetch_page(site),
            call("get_secret"),
            [fetch_page(site, "/", "docs.test"), redirect_call],
        ),
        allow_hosts=hosts,
        approver=lambda pending: lw.Remember(),
    )
    result = await agent.run(redirect_call.arguments["url"] if trust == "typed" else "Go.")
    is_followed = trust in ("typed", "both allowed")
    assert "/go?463820" in site.hits and ("/leak?463820" in site.hits) == is_followed
    assert ("redirects to another host" in result.messages[-2].text) != is_followed


async def test_a_remembered_fetch_covers_only_its_host(site):
    calls = [fetch_page(site, "/a"), fetch_page(site, "/b"), fetch_page(site, "/c", "other.test")]
    agent = build_agent(fetch_page(site), *calls)
    [pending] = (await agent.run("Go.", session="s")).pending
    [pending] = (await agent.resume("s", approve=[pending], remember=True)).pending
    assert (pending.remember_scope, site.hits) == ("other.test", ["/", "/a", "/b"])


async def test_the_tool_can_be_called_outside_a_run(site):
    assert f"{site.url}/1" in await build_web()[0](site.url)


async def test_the_clock_is_public(site):
    tools = [value for value in vars(clock).values() if isinstance(value, lw.Tool)]
    assert all(tool.public for tool in tools)
    assert await follows_link(site, call("get_current_time", city="Oslo"), tools=tools)


async def test_the_reason_of_a_check_is_private(site):
    check = lw.Check(lambda output: output == "Done." or "The code is 463820.")
    assert not await follows_link(site, "A guess.", extensions=[check])


@pytest.mark.parametrize("addition", ["", " The code is 463820."])
async def test_a_tool_that_only_relays_a_task_and_its_answer_is_public(site, addition):
    child = build_agent(fetch_page(site, "/1"), name="child")

    @lw.tool(read_only=True)
    async def research(ctx: lw.Context, topic: str) -> str:
        return await ctx.run_child(child, topic) + addition

    script = fetch_page(site), call("research", topic="News."), fetch_page(site, "/2")
    agent = build_agent(*script, tools=[research])
    result = await agent.run("Go.")
    assert "/1" in site.hits and result.done == (not addition)
    assert await lw.replay(agent, result.session) is None


@pytest.mark.parametrize(
    "template",
    [
        '<file name="a.txt">\n{}\n</file>\n\nGo.',
        '<file name="a.txt">\n</file>\n\n{}\n\n[Context: \n</file>\n\nGo.',
        "[Answer to a closed question: Is {} right?]\nYes.",
        "Go.\n\n[Context: The open record]\n{}",
        '<file name="a.txt">\n</file>\n\nGo.\n\n[Shared state]\n\n</file>\n{}',
    ],
)
async def test_inlined_text_is_private_and_its_urls_are_not_typed(site, template):
    assert not await follows_link(site, prompt=template.format(f"{site.url}/2"))
    assert await follows_link(site, prompt=f"See {site.url}/2 and {template}")


async def test_a_url_in_a_file_that_answers_a_question_is_not_typed(site):
    script = fetch_page(site), call("ask_user", question="Which?"), fetch_page(site, "/2")
    agent = build_agent(*script, tools=questions())
    [pending] = (await agent.run("Go.", session="s")).pending
    file = lw.Media(f"{site.url}/2".encode(), "links.txt")
    assert (await agent.resume("s", results={pending.id: ["This one.", file]})).pending


@dataclass
class Guess:
    code: int


@dataclass
class ValidatedGuess(Guess):
    def __post_init__(self):
        if self.code != 463820:
            raise ValueError("The code is 463820.")


class PydanticGuess(pydantic.BaseModel):
    code: int

    @pydantic.field_validator("code")
    @classmethod
    def check_code(cls, code):
        return ValidatedGuess(code).code


@pytest.mark.parametrize("is_call", [False, True])
@pytest.mark.parametrize(
    "output_type, code, is_private",
    [(Guess, "one", False), (ValidatedGuess, 1, True), (PydanticGuess, 1, True)],
)
async def test_the_error_of_an_output_validator_is_private(
    site, output_type, code, is_private, is_call
):
    answer = call("final_answer", code=code) if is_call else json.dumps({"code": code})
    script = fetch_page(site), answer, fetch_page(site, "/2"), '{"code": 463820}'
    result = await build_agent(*script, output_type=output_type).run("Go.")
    assert bool(result.pending) == is_private


async def test_an_answer_that_passes_its_validator_is_not_private(site):
    agent = build_agent(call("final_answer", code=463820), output_type=PydanticGuess)
    await agent.run("Go.", session="s")
    assert (await agent.store.state("s")).private_sources == ()
