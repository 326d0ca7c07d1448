"""Every fetched URL resolves to a loopback test server, even if the address policy fails."""

import gzip
import threading
import tracemalloc

import pytest

import loopwright as lw
from loopwright.testing import ScriptedModel, call
from loopwright.toolkits import web
from loopwright.toolkits._web.url_policy import is_public_address
from tests.support.site import Site
from tests.support.tool_calls import call_tool


@pytest.fixture
def site():
    with Site() as site:
        yield site


def resolve_to_loopback(host):
    return ["127.0.0.1"]


async def fetch_url(url, **options):
    options = {"allow_private": ["127.0.0.1"], "resolver": resolve_to_loopback} | options
    return await call_tool(web(**options), "fetch_url", url=url)


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.1.1", "169.254.1.1"),
        *("100.64.0.1", "192.0.0.99", "198.18.0.1", "224.0.0.1", "255.255.255.255", "::", "::1"),
        *("fe80::1%eth0", "fd00::1", "fec0::1", "ff0e::1", "::ffff:10.0.0.1", "::10.0.0.1"),
        *("64:ff9b::10.0.0.1", "64:ff9b:1::1", "2002:a00:1::", "2001::1"),
    ],
)
def test_reserved_address_is_not_public(address):
    assert not is_public_address(address)


@pytest.mark.parametrize("address", ["93.184.216.34", "2606:2800::1", "64:ff9b::93.184.216.34"])
def test_global_address_is_public(address):
    assert is_public_address(address)


@pytest.mark.parametrize(
    "host", ["127.0.0.1", "inner.test", "[::ffff:127.0.0.1]", "2130706433", "127.1", "0x7f.0.0.1"]
)
async def test_private_host_is_rejected_in_any_notation(host, site):
    result = await fetch_url(f"http://{host}:{site.port}/", allow_private=[])
    assert result.failed and "address" in result.text and site.hits == []


@pytest.mark.parametrize("host", ["127.0.0.1", "inner.test", "outer.test@inner.test"])
async def test_each_redirect_is_checked(host, site):
    site.pages["/a"] = (302, {"Location": "/b"}, "")
    site.pages["/b"] = (307, {"Location": f"http://{host}:{site.port}/inner"}, "")
    result = await fetch_url(f"http://outer.test:{site.port}/a", allow_private=["outer.test"])
    assert "private address" in result.text and site.hits == ["/a", "/b"]


async def test_connection_uses_the_checked_address(site):
    resolved_hosts = []
    result = await fetch_url(
        f"http://name.test:{site.port}/",
        resolver=lambda host: resolved_hosts.append(host) or ["127.0.0.1"],
    )
    assert not result.failed and resolved_hosts == ["name.test"]
    assert site.headers[0]["Host"] == f"name.test:{site.port}"


async def test_only_explicit_proxy_is_used_and_address_policy_still_applies(site, monkeypatch):
    with Site() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        await fetch_url(f"{site.url}/direct")
        await fetch_url(f"{site.url}/refused", proxy=proxy.url, allow_private=[])
        await fetch_url(f"{site.url}/proxied", proxy=proxy.url)
    assert (site.hits, proxy.hits) == (["/direct"], [f"{site.url}/proxied"])


@pytest.mark.parametrize("url", ["file:///nothing", "ftp://127.0.0.1:{}/", "page", "http://", ""])
async def test_only_http_urls_are_fetched(url, site):
    assert "not a valid http" in (await fetch_url(url.format(site.port))).text


async def test_html_is_converted_to_markdown_with_absolute_links(site):
    site.pages["/a/b"] = '<script>x()</script><h1>Tea</h1><p hidden>no</p><a href="c">next</a>'
    assert (await fetch_url(f"{site.url}/a/b")).text == f"# Tea\n\n[next]({site.url}/a/c)\n"


@pytest.mark.parametrize(
    ("content_type", "body"),
    [
        ("text/html; charset=ISO-8859-1", "café".encode("latin-1")),
        ("text/html", "<meta charset=windows-1252>café".encode("latin-1")),
        ("text/plain; charset=nonsense", "\ufeffcafé".encode()),
        ("text/plain; charset=zlib", "café".encode()),
        ("text/html", "café".encode("utf-16")),
        ("text/plain; charset=ISO-8859-1", "\ufeffcafé".encode()),
        ("text/plain; charset=x-mac-roman", "café".encode("mac-roman")),
    ],
)
async def test_declared_encoding_is_used(content_type, body, site):
    site.pages["/"] = (200, {"Content-Type": content_type}, body)
    assert (await fetch_url(site.url)).text.strip() == "café"


async def test_media_http_errors_and_redirect_loops_are_handled(site):
    site.pages["/pdf"] = (200, {"Content-Type": "application/pdf"}, b"%PDF-1.7")
    site.pages["/zip"] = (200, {"Content-Type": "application/zip"}, b"PK\0\0")
    site.pages["/gone"] = (404, {}, "<p>Gone.</p>")
    site.pages["/loop"] = (302, {"Location": "/loop"}, "")
    assert (await fetch_url(f"{site.url}/pdf")).media[0].type == "application/pdf"
    assert "not text" in (await fetch_url(f"{site.url}/zip")).text
    assert (await fetch_url(f"{site.url}/gone")).text == "HTTP 404. Gone."
    assert "redirects" in (await fetch_url(f"{site.url}/loop")).text


async def test_size_limit_counts_decompressed_bytes(site):
    site.pages["/"] = (200, {"Content-Encoding": "gzip"}, gzip.compress(b"a" * 60_000_000))
    await fetch_url(f"{site.url}/warm-up")
    tracemalloc.start()
    result = await fetch_url(site.url, max_bytes=500_000)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert "exceeds the limit" in result.text and peak_bytes < 40_000_000


async def test_unresponsive_server_times_out(site):
    finished_event = threading.Event()
    site.pages["/"] = lambda: finished_event.wait(30) and ""
    assert "timed out" in (await fetch_url(site.url, timeout=0.2)).text
    finished_event.set()


async def fetches_without_approval(
    site, url, *intermediate_calls, prompt="Go.", tools=(), extensions=()
):
    """Return whether a session that has fetched `site.url` fetches `url` without approval."""
    script = [
        call("fetch_url", url=site.url),
        *intermediate_calls,
        call("fetch_url", url=url),
        "Done.",
    ]
    tools = [*web(allow_private=["127.0.0.1"]), *tools]
    result = await lw.Agent(ScriptedModel(*script), tools=tools, extensions=extensions).run(prompt)
    assert all(pending.arguments == {"url": url} for pending in result.pending)
    return result.done


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        *(("/next?a=1&b=2", True), ("/mine", True), ("/w/Tea_(meal)", True)),
        *(("/next?a=1", False), ("/nex", False), ("/next?a=1&b=2x", False), ("/mine/x", False)),
        ("/w/Tea_(meal", False),
    ],
)
async def test_tainted_session_fetches_only_whole_urls_without_approval(path, expected, site):
    site.pages["/"] = '<a href="/next?a=1&amp;b=2">on</a>, <a href="/w/Tea_(meal)">tea</a>'
    assert (
        await fetches_without_approval(site, site.url + path, prompt=f"See {site.url}/mine.")
        == expected
    )


async def test_url_from_a_json_result_is_a_link_only_if_its_tool_is_public(site):
    order = lw.tool(lambda: {"note": f"Track:\n{site.url}/t\n"}, name="order", read_only=True)
    assert not await fetches_without_approval(site, f"{site.url}/t", call("order"), tools=[order])
    order = order.replace(public=True)
    assert await fetches_without_approval(site, f"{site.url}/t", call("order"), tools=[order])


async def test_url_echoed_by_a_tool_requires_approval(site):
    url = f"{site.url}/?secret"
    find_tool = lw.tool(
        lambda query: f"Nothing for {query.lower()}", name="find", read_only=True, public=True
    )
    assert not await fetches_without_approval(
        site, url, call("find", query=url.upper()), tools=[find_tool]
    )


async def test_constructed_url_requires_approval_after_passing_through_a_tool(site):
    url = f"{site.url}/?secret"
    sub_agent = lw.Agent(ScriptedModel(lambda request: url), name="join")

    @lw.tool(read_only=True, eager=False)
    async def run_sub_agent(ctx: lw.Context) -> str:
        return await ctx.run_child(sub_agent, "Join the pieces.")

    def read_last_result(request):
        return call("read_result", id=request.messages[-1].call)

    join_call, search = call("join", task="Join the pieces."), lw.ToolSearch([sub_agent.as_tool()])
    renamed_tool = lw.tool(lambda: url, name="sales_query_database", read_only=True)
    assert not await fetches_without_approval(
        site, url, call("run_sub_agent"), tools=[run_sub_agent]
    )
    assert not await fetches_without_approval(site, url, join_call, extensions=[search])
    assert not await fetches_without_approval(
        site, url, join_call, read_last_result, tools=[sub_agent.as_tool()]
    )
    assert not await fetches_without_approval(
        site, url, call(renamed_tool.name), tools=[renamed_tool]
    )


async def test_url_in_a_sub_agent_task_or_output_requires_approval(site):
    url = f"{site.url}/?secret"
    sub_agent = lw.Agent(ScriptedModel(url), name="join").as_tool()
    assert not await fetches_without_approval(
        site, url, call("join", task="Join the pieces."), tools=[sub_agent]
    )

    tools = web(allow_private=["127.0.0.1"])
    child = lw.Agent(ScriptedModel(call("fetch_url", url=url)), name="child", tools=tools)
    model = ScriptedModel(call("fetch_url", url=site.url), call("child", task=f"Get {url}"))
    assert (await lw.Agent(model, tools=[*tools, child.as_tool()]).run("Go.")).pending
    assert "/?secret" not in site.hits
