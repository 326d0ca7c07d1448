"""The run view and the chat, in a browser."""

import asyncio
import base64
import re

import pytest

import loopwright as lw
from loopwright.journal.entries import Charge, Ended, Started, now
from loopwright.messages import Call, Text, Usage
from loopwright.server import Identity
from loopwright.testing import ScriptedModel, call
from tests.server.browser import expect, find_accessibility_violations, get_button, open_page
from tests.server.serving import RUNS
from tests.support import provider as scripted
from tests.support.provider import ErrorResponse, Provider, Turn

pytestmark = pytest.mark.browser

PRICE = lw.Price(3, 15, cache_read=0.3)
PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)


def get_metric(page, name):
    return page.locator(".metrics div", has=page.get_by_text(name)).locator("dd")


def build_reply(part, **usage):
    return lw.Reply((Text(part) if isinstance(part, str) else part,), usage=Usage(**usage))


async def send_message(page, text):
    await page.get_by_label("Message", exact=True).fill(text)
    await page.keyboard.press("Enter")


@pytest.fixture
async def retried_agent(shop, monkeypatch):
    """An agent whose session "s" has two billed failures, a fallback and a tool's three tries."""
    monkeypatch.setattr("loopwright.runtime.executor.compute_backoff", lambda *_, **__: 0)
    errors = [OSError("First outage"), OSError("Second outage")]

    @lw.tool(read_only=True, retries=2)
    def get_stock() -> str:
        if errors:
            raise errors.pop(0)
        return "7 left"

    failure = Turn("Par", fault="cut", delay=0.1)
    overload = ErrorResponse(529, "Overloaded")
    script = [failure, failure, scripted.call("get_stock"), overload, overload, overload, "Seven."]
    with Provider(script) as provider:
        names = ("anthropic", "openai-chat")
        models = [provider.create_model(name, price=PRICE, retries=2) for name in names]
        agent = lw.Agent(models, tools=[get_stock], store=shop.agent.store)
        await agent.run("How many are in stock?", session="s")
        yield agent


async def test_attempts_fallbacks_and_tries_are_shown_and_add_up(page, start_server, retried_agent):
    await open_page(page, await start_server(retried_agent), "sessions/s")
    attempts = [f"Attempt {number}" for number in (1, 2, 3, 4)]
    await expect(page.locator("button.span .name")).to_have_text(
        ["Step 1", *attempts[:3], "get_stock", "Try 1", "Try 2", "Step 2", *attempts]
    )
    first_step, second_step = await page.locator(".step").all()
    billed_failure = re.compile(r"Attempt \d failed .*\$0\.\d+ · estimated · [\d.]+\sm?s.+")
    await expect(first_step.locator(".attempt.failed")).to_have_text([billed_failure] * 2)
    await expect(second_step.locator(".attempt")).to_contain_text([*["Overloaded"] * 3, "gpt-4o"])
    await page.locator(".call summary").click()
    await expect(page.locator(".call .attempt")).to_contain_text(["First outage", "Second outage"])
    costs = await page.locator("button.span.top-level > :last-child").all_inner_texts()
    total = float((await get_metric(page, "Cost").inner_text())[1:])
    assert sum(float(cost[1:]) for cost in costs) == pytest.approx(total, abs=0.00015)


@pytest.mark.node
async def test_narrow_view_shows_costs_and_is_accessible(page, start_server, retried_agent):
    await page.set_viewport_size({"width": 375, "height": 700})
    await open_page(page, await start_server(retried_agent), "sessions/s")
    await expect(get_metric(page, "Cost")).to_be_in_viewport(ratio=1)
    assert await find_accessibility_violations(page) == []
    await get_button(page, "Input of step 2").click()
    await expect(page.get_by_role("dialog")).to_contain_text("7 left")
    assert await find_accessibility_violations(page) == []
    await page.keyboard.press("Escape")
    await get_button(page, "Timeline").click()
    await expect(page.locator("button.span > :last-child").first).to_be_in_viewport(ratio=1)
    assert await find_accessibility_violations(page) == []


async def test_input_marks_truncation_and_a_refused_image(page, start_server, shop):
    @lw.tool(read_only=True, max_chars=900)
    def read_report() -> list:
        return ["a" * 30_000 + "MIDDLE" + "z" * 30_000, lw.Media(PNG, "chart.png")]

    with Provider([scripted.call("read_report"), ErrorResponse(400, "Bad image"), "Ok."]) as server:
        agent = lw.Agent(server.create_model(), tools=[read_report], instructions="Be brief.")
        await agent.run("Read it", session="s")
    await open_page(page, await start_server(agent), "sessions/s")
    await expect(page.locator(".truncation")).to_contain_text("received 900 of 60,0")
    await expect(page.get_by_text("The provider refused the files of 1 message")).to_be_visible()
    await get_button(page, "Input of step 2").click()
    dialog = page.get_by_role("dialog")
    await expect(dialog.locator(".warning")).to_contain_text(["Truncated", "refused: chart.png"])
    sent_text = await dialog.locator(".sent-message pre").last.text_content()
    assert [sent_text] == server.requests[-1].results
    await expect(dialog).to_contain_text("Be brief.")
    await expect(dialog.locator("img")).to_have_count(0)


async def test_summary_request_is_on_the_timeline_and_in_the_input(page, start_server):
    model = ScriptedModel(lambda request: "word " * 150, price=PRICE)
    summarizer = ScriptedModel(lambda request: "The gist.", name="summarizer", price=PRICE)
    agent = lw.Agent(model, extensions=[lw.Compaction(summarizer, at=800)])
    step_count = 0
    while not summarizer.requests:
        step_count += (await agent.run(f"Turn {step_count}", session="s")).steps
    await open_page(page, await start_server(agent), "sessions/s")
    await expect(page.locator("button.span[title*=summarizer]")).to_contain_text("$")
    await get_button(page, f"Input of step {step_count}").click()
    summary = page.locator(".sent-message", has_text="The gist.")
    await expect(summary).to_contain_text("Compacted: this summary replaces earlier messages.")


async def test_halt_on_a_hanging_model_is_on_the_timeline(page, start_server):
    with Provider([Turn("Hi", fault="silent")]) as provider:
        agent = lw.Agent(provider.create_model(price=PRICE, context_window=100_000))
        await agent.models[0].get_info()
        with pytest.raises(lw.Halted):
            await agent.run("hi", session="s", budget=lw.Budget(seconds=0.5))
    await open_page(page, await start_server(agent), "sessions/s")
    await expect(page.locator("button.span.failed")).to_contain_text(re.compile(r"Attempt 1\d+ ms"))
    await expect(page.locator(".attempt")).to_contain_text("cancelled before it finished")
    await expect(page.locator(".transcript .danger")).to_contain_text("Halted (seconds)")
    await get_button(page, "Input of step 1, attempt 1").click()
    await expect(page.locator(".sent-message pre")).to_have_text("hi")


async def test_paused_run_opens_with_its_decision_in_view(page, client, shop):
    await page.set_viewport_size({"width": 375, "height": 700})
    await shop.agent.run("refund", session="s", user="u1")
    await open_page(page, client, "sessions/s")
    await expect(page.locator(".session .stack").get_by_text("u1")).to_be_attached()
    await expect(get_button(page, "Approve")).to_be_in_viewport(ratio=1)


async def test_idle_days_are_not_in_the_duration_of_a_fork_or_a_crash(page, client, shop):
    start_time, store = now() - 3 * 86_400, shop.agent.store
    reply = lw.Reply((Call("c", "lookup", {"order": 1}),), at=start_time, ms=1000)
    journal = [Started("shop", at=start_time), lw.Prompt("look", at=start_time), reply]
    await store.create("s", journal, user=None)
    await open_page(page, client, "sessions/s")
    await get_button(page, "Cancel run").click()
    await expect(page.locator(".call .badge")).to_have_text("stopped")
    await expect(get_metric(page, "Time")).to_have_text("1.0 s")
    await get_button(page, "Fork from step 1").click()
    await expect(page.locator(".session-summary .badge")).to_have_text("forked")
    await expect(get_metric(page, "Time")).to_have_text("1.0 s")


async def test_sub_agents_are_summed_and_survive_a_fork(page, start_server, shop):
    cached_reply = build_reply("Found.", input=100, cache_read=900, output=100)
    helper = lw.Agent(ScriptedModel(lambda request: cached_reply, price=PRICE), name="helper")

    @lw.tool(read_only=True)
    async def fan_out(ctx: lw.Context) -> list:
        return await asyncio.gather(*(ctx.run_child(helper, task) for task in "abc"))

    script = [build_reply(part, input=1000) for part in (call("fan_out"), "Done.")]
    agent = lw.Agent(ScriptedModel(*script, price=PRICE), tools=[fan_out], store=shop.agent.store)
    await agent.run("go", session="s")
    await open_page(page, await start_server(agent), "sessions/s")
    links = page.get_by_role("link", name="Open the session of helper")
    await expect(links).to_have_count(3)
    await expect(page.locator(".call .footer strong")).to_contain_text("$0.0062")
    await expect(page.locator(".metrics dd")).to_contain_text(["5.3k", "54%", "$0.0122"])
    await get_button(page, "Fork from step 1").click()
    await expect(page.get_by_text("This session is a fork. Resume it or")).to_be_visible()
    await expect(links).to_have_count(3)
    await expect(page.locator("button.span > :last-child").first).to_have_text("–")
    await expect(get_button(page, "Resume")).to_be_visible()


async def test_long_run_pages_keeps_the_focus_and_scrolls_by_key(page, client, shop):
    step = [Charge("unpriced", Usage(input=5)), lw.Reply((Text("Text."),))]
    journal = [Started("shop", at=1), lw.Prompt("go"), *step * 150, Ended("done")]
    await shop.agent.store.create("s", journal, user=None)
    await open_page(page, client, "sessions/s")
    await expect(get_metric(page, "Cost")).to_have_text("–")
    await expect(page.locator(".timeline .earlier")).to_contain_text("Not shown: 51 steps")
    pane = page.locator(".scroll-container")
    await expect(page.locator(".step").last).to_be_in_viewport()
    await page.keyboard.press("PageUp")
    await expect(page.locator(".step").last).not_to_be_in_viewport()
    await get_button(page, "Show earlier (51 steps)").click()
    await expect(page.locator("button.span")).to_have_count(150)
    await expect(pane).to_be_focused()


async def test_draft_survives_a_reload_and_send_keeps_the_focus(page, client, shop):
    await shop.agent.run("hi", session="s")
    await open_page(page, client, "sessions/s")
    message_input = page.get_by_label("Message", exact=True)
    await message_input.fill("An unsent draft")
    await page.reload()
    await expect(message_input).to_have_value("An unsent draft")
    await get_button(page, "Send").click()
    await expect(page.get_by_text("You said: An unsent draft")).to_be_visible()
    await expect(message_input).to_be_focused()
    await page.reload()
    await expect(message_input).to_have_value("")


async def test_message_is_queued_for_everyone_and_a_resend_is_delivered_once(page, client, shop):
    async def drop_response(route):  # `route.fetch` has no request body in Firefox.
        headers = {"Idempotency-Key": route.request.headers["idempotency-key"]}
        await client.post("/api/sessions/s/messages", headers, text="Do not refund")
        await route.abort()

    await client.post(RUNS, prompt="slow", session="s", mode="background")
    other_page = await page.context.new_page()
    for tab in (page, other_page):
        await open_page(tab, client, "sessions/s")
        await expect(tab.locator(".partial-reply")).to_have_text("One")
    await page.route("**/messages", drop_response, times=1)
    await send_message(page, "Do not refund")
    await expect(other_page.locator(".queued-message")).to_contain_text("Do not refund")
    await other_page.close()
    shop.reply_released.set()
    await expect(page.locator(".session-summary .badge")).to_have_text("done")
    await get_button(page, "Send").click()
    await expect(page.get_by_label("Message", exact=True)).to_have_value("")
    await expect(page.locator(".prompt")).to_have_text(["slow", "Do not refund"])
    assert await shop.agent.store.inbox("s") == []
    assert (await shop.agent.store.state("s")).run_count == 1


async def test_staff_prompt_and_message_show_their_author(page, start_server, shop):
    await shop.agent.run("From the customer", session="s", user="u1")
    await shop.agent.store.send("s", "Queued by staff", by="bo")
    staff = Identity("ann", operator=True)
    await open_page(
        page, await start_server(shop.agent, authenticate=lambda _: staff), "sessions/s"
    )
    await send_message(page, "Typed by staff")
    await expect(page.locator(".turn")).to_have_text(
        ["From the customer", "Sent by boQueued by staff", "Sent by annTyped by staff"]
    )


async def test_stop_keeps_the_streamed_text(page, client):
    await client.post(RUNS, prompt="slow", session="s", mode="background")
    await open_page(page, client, "sessions/s")
    await expect(page.locator(".partial-reply")).to_have_text("One")
    await get_button(page, "Stop").click()
    await expect(page.locator(".stopped-reply .markdown")).to_have_text("One")


async def test_read_that_a_halt_interrupted_is_stopped(page, start_server):
    @lw.tool(read_only=True)
    async def wait_forever() -> None:
        await asyncio.Event().wait()

    agent = lw.Agent(ScriptedModel(call("wait_forever")), tools=[wait_forever])
    client = await start_server(agent)
    await client.post(RUNS, prompt="go", session="s", mode="background")
    await open_page(page, client, "sessions/s")
    await expect(page.locator(".call .badge")).to_have_text("running")
    await get_button(page, "Stop").click()
    await expect(page.locator(".call .badge")).to_have_text("stopped")


async def test_failure_text_images_and_downloads(page, start_server, download_file):
    agent = lw.Agent(ScriptedModel(ValueError("Column 7 is missing")))
    files = [lw.Media(PNG, "chart.png"), lw.Media(b"<script>1</script>", "notes.html")]
    with pytest.raises(ValueError, match="Column 7"):
        await agent.run(["Look", *files], session="s")
    await open_page(page, await start_server(agent), "sessions/s")
    await expect(page.locator(".transcript .danger")).to_have_text(
        "Failed (ValueError) Column 7 is missing"
    )
    await expect(page.get_by_alt_text("chart.png")).to_have_js_property("naturalWidth", 1)
    button = page.get_by_role("button", name="Download notes.html")
    assert await download_file(button) == ("notes.html", files[1].data)
