"""Spend, the run list, sign-in, evaluations and accessibility, in a browser."""

import re

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as LoopbackServer

import loopwright as lw
from loopwright import evals
from loopwright.testing import ScriptedModel
from tests.server.browser import expect, find_accessibility_violations, get_button, open_page
from tests.server.serving import TOKEN

pytestmark = pytest.mark.browser

NARROW_VIEWPORT, WIDE_VIEWPORT = {"width": 375, "height": 700}, {"width": 1280, "height": 800}


async def create_reports(store):
    """Store a baseline in which both cases pass, and then a report in which "jp" fails."""
    cases = [
        evals.Case("France", id="fr", expected="P"),
        evals.Case("Japan", id="jp", expected="T"),
    ]
    for answer in ("Paris or Tokyo", "<b>Paris</b>"):
        await evals.evaluate(
            lw.Agent(ScriptedModel(answer, answer), name="quiz", store=store), cases
        )


async def test_spend_shows_unknown_costs_and_each_day_and_keeps_its_grouping(page, client, shop):
    unpriced_model = ScriptedModel("Hi.", name="unpriced", price=None)
    await shop.agent.replace(model=unpriced_model).run("hi", user="ann")
    await page.set_viewport_size(NARROW_VIEWPORT)
    await open_page(page, client, "spend")
    await expect(page.locator(".metric-cards dd").first).to_have_text("–")
    await shop.agent.run("hi", user="a-user-with-a-long-name@a-long-domain.example")
    await get_button(page, "By model").click()
    await page.reload()
    await expect(get_button(page, "By model")).to_have_attribute("aria-pressed", "true")
    await expect(page.locator(".daily td")).to_contain_text(["unpriced –", "", "≥"])
    await get_button(page, "By user").click()
    await expect(page.locator("tr", has_text="ann").first.locator("td").last).to_have_text("–")
    for cell in await page.locator("tr > :last-child").all():
        assert await cell.evaluate("cell => cell.getBoundingClientRect().right") <= 375


@pytest.mark.parametrize("shop", ["memory"], indirect=True)
async def test_run_list_keeps_its_position_and_focus(page, client, shop):
    for index in range(70):
        await shop.agent.run(f"Prompt {index}", session=f"s{index}", user="long-name" * 9)
    await page.set_viewport_size(NARROW_VIEWPORT)
    await open_page(page, client)
    await get_button(page, "Show older runs").click()
    await expect(page.locator("a.run").nth(50)).to_be_focused()
    row = page.locator("a.run").nth(60)
    await row.scroll_into_view_if_needed()
    await expect(row.locator(".cost")).to_be_in_viewport(ratio=1)
    expected_top = (await row.bounding_box())["y"]
    await row.press("Enter")
    await expect(page.get_by_text("You said: Prompt 9")).to_be_visible()
    await page.go_back()
    await expect(row).to_be_focused()
    assert (await row.bounding_box())["y"] == pytest.approx(expected_top, abs=2)


@pytest.mark.parametrize("route", ["sessions/s", "sessions/s?new"])
async def test_open_session_is_cleared_when_it_is_deleted(page, client, shop, route):
    await shop.agent.run("Private text", session="s")
    await open_page(page, client, route)
    await expect(page.get_by_text("You said: Private text")).to_be_visible()
    await shop.agent.store.delete("s")
    await expect(page.get_by_role("heading", name="Not found")).to_be_visible()
    assert "Private text" not in await page.content()


@pytest.mark.parametrize("shop", ["memory"], indirect=True)
async def test_open_session_is_reloaded_when_another_takes_its_id(page, client, shop):
    for index in range(40):
        await shop.agent.run(f"Prompt {index}", session="s")
    await open_page(page, client, "sessions/s")
    await expect(page.get_by_text("You said: Prompt 39")).to_be_visible()
    await page.evaluate("Object.defineProperty(document, 'hidden', {value: true, writable: true})")
    await shop.agent.store.delete("s")
    await shop.agent.run("Replacement", session="s")
    await page.evaluate("document.hidden = false")  # Polling resumes.
    await expect(page.get_by_text("You said: Replacement")).to_be_visible()


async def test_search_matches_later_messages_late_words_and_any_word_order(page, client, shop):
    await shop.agent.run("Hello", session="a")
    await shop.agent.run("Where is order 48213?", session="a")
    await shop.agent.run(f"Complaint {'filler ' * 40} about the parcel 77190", session="b")
    await open_page(page, client)
    for query, expected in [("48213", "Hello"), ("77190", "Complaint"), ("48213 where", "Hello")]:
        await page.get_by_role("searchbox").fill(query)
        await expect(page.locator("a.run")).to_have_text([re.compile(expected)])


async def test_non_ascii_token_is_rejected_and_sign_out_removes_the_token(page, client):
    await page.goto(client.url)
    await page.get_by_label("Token").fill("tok€n")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("alert")).to_contain_text("not accepted")
    await page.keyboard.type(f"{TOKEN}\n")
    await get_button(page, "Sign out").click()
    await expect(page.get_by_label("Token")).to_be_visible()
    await expect(page.get_by_role("alert")).to_have_count(0)
    assert await page.evaluate("localStorage.length") == 0


async def test_evaluation_is_shown_beside_its_baseline(page, client, shop):
    await create_reports(shop.agent.store)
    await open_page(page, client, "evaluations")
    await page.get_by_role("link", name="quiz").first.click()
    await expect(page.locator(".verdict")).to_contain_text("-50.0 points · within noise")
    row = page.locator("tr", has_text="Worse")
    await expect(row.locator("> *")).to_contain_text(["jp", "<b>Paris</b>", "Paris or Tokyo"])
    await page.get_by_label("Baseline").select_option("None")
    await expect(page.locator(".verdict")).to_have_count(0)
    await page.get_by_role("link", name="failed").click()
    await expect(page.locator(".prompt")).to_contain_text("Japan")


async def test_page_works_behind_a_reverse_proxy_with_a_path_prefix(page, client, shop):
    is_upstream_up = True

    async def forward_request(request):
        if not is_upstream_up:
            raise web.HTTPBadGateway
        url = client.url + request.raw_path.removeprefix("/tools/agent")
        options = {"headers": request.headers, "data": await request.read()}
        async with http.request(request.method, url, **options) as upstream:
            body = await upstream.read()
            return web.Response(body=body, status=upstream.status, headers=upstream.headers)

    proxy = web.Application()
    proxy.router.add_route("*", "/tools/agent/{path:.*}", forward_request)
    async with aiohttp.ClientSession() as http, LoopbackServer(proxy) as server:
        await page.goto(f"{server.make_url('/tools/agent/')}#token={TOKEN}")
        await page.get_by_role("link", name="Inbox").click()
        await expect(page.get_by_text("No pending calls")).to_be_visible()
        is_upstream_up = False
        await expect(page.get_by_text("This list may be out of date")).to_be_visible()
        await expect(page.locator("#connection-warning")).to_be_visible()
        await expect(page.get_by_text("No pending calls")).to_be_hidden()
        await shop.agent.run("refund", session="a/b")
        is_upstream_up = True
        await get_button(page, "Approve").click()
        await expect(page.locator(".outcome")).to_contain_text("Refunded $20.")
        await expect(page.locator("#connection-warning")).to_be_hidden()
        await page.close()


@pytest.mark.node
async def test_every_view_is_accessible_and_fits_a_narrow_screen(browser, page, client, shop):
    await create_reports(shop.agent.store)
    await shop.agent.run("look", session="s", user="u42")
    await shop.agent.run("refund both", session="s")
    await shop.agent.store.send("s", "Do not refund", by="u42")
    [report, _] = (await client.get("/api/evaluations")).body
    violations = []

    async def check_view(selector):
        await expect(page.locator(selector).first).to_be_attached()
        for color_scheme, viewport in [("light", NARROW_VIEWPORT), ("dark", WIDE_VIEWPORT)]:
            await page.emulate_media(color_scheme=color_scheme, reduced_motion="reduce")
            if browser.browser_type.name == "firefox":  # It ignores `emulate_media`.
                await page.evaluate(f"document.documentElement.dataset.theme = '{color_scheme}'")
            await page.set_viewport_size(viewport)
            found = await find_accessibility_violations(page)
            violations.extend(f"{selector}, {color_scheme}: {item}" for item in found)
            assert await page.locator("main").evaluate("e => e.scrollWidth") <= viewport["width"]

    await page.goto(client.url)
    await check_view(".sign-in")
    await open_page(page, client, "inbox")
    await get_button(page, "Edit").first.click()
    await page.get_by_label("usd").fill("$50")
    await get_button(page, "Approve with changes").click()
    await check_view("[aria-invalid=true]")
    for route, selector in {
        "": "a.run",
        "sessions/s": ".session .decision",
        "spend": ".daily",
        "approvals/s": ".padded .empty-state",
        "evaluations": "td a",
        f"evaluations/{report['id']}": ".verdict",
        "chat": ".new-chat",
    }.items():
        await page.goto(f"{client.url}/#/{route}")
        await check_view(selector)
    assert not violations, "\n".join(violations)
