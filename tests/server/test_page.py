import copy
import re

import fastapi
import pytest

import loopwright as lw
from loopwright import toolkits
from loopwright.journal.entries import Decision, Ended, Started
from loopwright.messages import Text
from loopwright.server import app
from loopwright.testing import ScriptedModel, call
from tests.server.browser import chromium_only, expect, get_button, open_page
from tests.server.conftest import create_paused_session
from tests.server.serving import (
    RUNS,
    TOKEN,
    serve_app,
)

pytestmark = pytest.mark.browser
playwright = pytest.importorskip("playwright.async_api")


async def send_message(page, text):
    await page.get_by_label("Message").fill(text)
    await page.keyboard.press("Enter")


async def test_chat_pause_approve_finish_and_fork(page, client, shop):
    await open_page(page, client)
    await expect(page.get_by_text("No runs yet")).to_be_visible()
    assert TOKEN not in page.url
    await page.keyboard.press("n")
    await send_message(page, "slow")
    await expect(page.locator(".partial-reply")).to_have_text("One")
    shop.reply_released.set()
    status = page.locator(".session-summary .badge")
    await expect(status).to_have_text("done")

    await send_message(page, "refund")
    await expect(status).to_have_text("paused")
    await expect(page.get_by_role("link", name="Inbox 1")).to_be_visible()
    assert shop.refunds == []
    await get_button(page, "Approve").click()
    await expect(page.get_by_text("Done: Refunded $20.")).to_be_visible()
    await expect(page.get_by_text("Approved by operator")).to_be_visible()
    await expect(page.locator("button.span .name")).to_have_text(
        ["Step 1", "Step 2", "refund", "Step 3"]
    )

    await get_button(page, "Fork from step 1").click()
    await expect(page.get_by_text("Forked from step 1")).to_be_visible()
    await send_message(page, "another way")
    await expect(page.locator(".step .markdown")).to_have_text(
        ["One two.", "You said: another way"]
    )
    assert shop.refunds == [(17, 20)]


async def test_inbox_records_edits_and_denials_without_agent(page, start_server, shop):
    await shop.agent.run("refund both", session="s")
    await open_page(page, await start_server(shop.agent.store), "inbox")
    await expect(page.get_by_role("link", name="New chat")).to_be_hidden()
    await expect(get_button(page, "Edit")).to_have_count(2)  # The cards load in either order.
    await get_button(page, "Edit").first.click()
    await get_button(page, "Edit as JSON").click()
    await page.get_by_label("Arguments").fill("{")
    await get_button(page, "Approve with changes").click()
    await expect(page.locator(".field-error")).to_contain_text("not valid JSON")
    await page.get_by_label("Arguments").fill('{"order": 9007199254740993, "usd": 3}')
    await get_button(page, "Approve with changes").click()
    await expect(page.locator(".approval[data-status=pending]")).to_have_count(1)
    await get_button(page, "Deny").click()
    await page.keyboard.type("Too late\n")
    await expect(page.get_by_text("No pending calls")).to_be_visible()
    assert "Too late" in (await shop.agent.resume("s")).output
    assert shop.refunds == [(9007199254740993, 3)]


async def test_html_and_images_are_not_executed_or_loaded(browser, page, start_server):
    markup = (
        '<script>window.ran = 1</script><img src="/loaded" onerror="window.ran = 1">\n\n'
        "![chart](/loaded.png) [click](javascript:window.ran=1) **bold** \u202e"
    )

    def echo_text(text: str) -> str:
        return text

    model = ScriptedModel([markup, call("echo_text", text=markup)], call("gated", text=markup))
    approval_tool = lw.tool(lambda text: "", name="gated", needs_approval=True)
    agent = lw.Agent(model, tools=[echo_text, approval_tool])
    await agent.run(markup, session="s", user="<img src=/loaded>")
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    client = await start_server(agent)
    await open_page(page, client)
    for route in ("inbox", "spend", "sessions/s"):
        await page.goto(f"{client.url}/#/{route}")
        await expect(page).to_have_title(re.compile(route if "/" not in route else "script", re.I))
        await expect(page.locator("main")).to_contain_text("<img src=")
        await expect(page.locator("main :is(img, script, [href^=javascript])")).to_have_count(0)
    await page.locator(".call summary").first.click()
    await expect(page.locator(".call pre")).to_contain_text("<script>window.ran = 1</script>")
    await expect(page.get_by_text("Image not loaded: chart")).to_be_visible()
    await expect(page.locator(".markdown strong")).to_have_text("bold")
    await expect(page.locator(".approval")).to_contain_text("\\u{202e}")
    assert await page.evaluate("window.ran") is None
    assert all(url.startswith(client.url) and "loaded" not in url for url in requested_urls)
    other_page = await browser.new_page()  # Firefox reports a CSP violation as an uncaught error.
    await other_page.goto(client.url)
    with pytest.raises(playwright.Error, match=r"TrustedHTML|blocked by CSP"):
        await other_page.evaluate("document.body.innerHTML = '<b>'")
    await other_page.close()


@chromium_only
async def test_timeline_shows_parallel_tools_and_sub_agents_on_narrow_screen(
    page, start_server, shop
):
    model = ScriptedModel([call("shop", task="look"), call("shop", task="hi")], "Done.")
    agent = lw.Agent(model, tools=[shop.agent.as_tool(read_only=True)])
    await agent.run("go", session="s")
    await page.set_viewport_size({"width": 375, "height": 700})
    await open_page(page, await start_server(agent), "sessions/s")
    await get_button(page, "Timeline").click()
    rows = ["Step 1", "shop", "Step 1", "lookup", "Step 2", "shop", "Step 1", "Step 2"]
    await expect(page.locator("button.span .name")).to_have_text(rows)
    await page.locator("button.span.tool").click()
    await expect(page.locator(".call pre")).to_have_text("Done: Order 17 cost $20.")
    assert await page.locator("main").evaluate("main => main.scrollWidth") == 375


async def test_sign_in_search_and_error_states(page, client, shop):
    for prompt in ("apples", "pears"):
        await shop.agent.run(prompt)
    await page.goto(client.url)
    await page.get_by_label("Token").fill("wrong")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("alert")).to_contain_text("not accepted")
    await page.keyboard.type(f"{TOKEN}\n")
    await expect(page.locator("a.run")).to_have_count(2)
    await page.keyboard.type("/app")
    await expect(page.locator("a.run")).to_have_count(1)
    for key in ("Escape", "j", "Enter"):
        await page.keyboard.press(key)
    await expect(page.get_by_text("You said: apples")).to_be_visible()
    await page.goto(f"{client.url}/#/sessions/missing")
    await expect(page.get_by_role("alert")).to_contain_text("no session 'missing'")


@chromium_only
async def test_mounted_page_with_cookie_paginates_long_run_and_follows_store(page, shop):
    def read_page(number: int) -> str:
        return "x" * 5000 + "the end"

    script = [call("read_page", number=number) for number in range(120)]
    agent = lw.Agent(
        ScriptedModel(*script, "Read.", "Again."), tools=[read_page], store=shop.agent.store
    )
    await agent.run("go", session="a/b", user="u1", budget=lw.Budget(steps=None))
    parent_app = fastapi.FastAPI()
    parent_app.mount(
        "/agent", app(agent.store, authenticate=lambda request: request.cookies.get("user"))
    )
    async with serve_app(parent_app, "/agent") as client:
        await page.context.add_cookies([{"name": "user", "value": "u1", "url": client.url}])
        await page.goto(client.url)
        await page.locator("a.run").click()
        await get_button(page, "Show earlier (22 steps)").click()
        await expect(page.locator(".step")).to_have_count(121)
        await page.locator(".call summary").first.click()
        await get_button(page, "Show 1k more characters").click()
        await expect(page.locator(".call pre")).to_contain_text("the end")
        await agent.run("more", session="a/b")
        await expect(page.get_by_text("Again.")).to_be_visible()
        await page.close()


@chromium_only
async def test_markdown_links_show_their_host(page, start_server):
    text = "_See_ https://a.example/x_y_z.\n\n---\n\nhttps://a.example@b.example [c](http://c.test)"
    client = await start_server(lw.Agent(ScriptedModel(text)))
    await client.post(RUNS, prompt="hi", session="s")
    await open_page(page, client, "sessions/s")
    await expect(page.locator(".markdown > *")).to_have_text(
        [
            "See https://a.example/x_y_z.",
            "",
            "https://a.example@b.example (b.example) c (c.test)",
        ]
    )
    await expect(page.locator(".markdown a").first).to_have_attribute(
        "href", "https://a.example/x_y_z"
    )


@chromium_only
async def test_inbox_shows_user_and_prompt(page, client):
    await client.post(RUNS, prompt="refund", user="u42")
    await open_page(page, client, "inbox")
    await expect(page.locator(".approval")).to_contain_text(
        re.compile("For u42 in .*Prompt.*refund")
    )


@pytest.mark.parametrize(
    ("text", "selector", "expected"),
    [
        ("*.py or *.txt", "p", ["*.py or *.txt"]),
        ("| a | b |\n|---|---|\n| x \\| y | - |\n| - | - |", "td", ["x | y", "-", "-", "-"]),
        ("1. a\n   1. b\n      1. c", "ol ol ol li", ["c"]),
        ("````\n```\nx\n```\n````\n\n~~~\ny\n~~~", "pre", ["```\nx\n```", "y"]),
        (
            "[a](https://a.example/b_(c)) (https://a.example/b_(c))",
            "a[href$='b_(c)']",
            ["a", "https://a.example/b_(c)"],
        ),
        pytest.param(">" * 200 + "a", "pre", [">" * 200 + "a"], id="deep_quote"),
        pytest.param("*a " * 50 + "b" + " a*" * 50, "pre", [re.compile("a b a")], id="deep_em"),
        ("a&#x202e;b", "p", ["a\\u{202e}b"]),
        (
            "[a](/api/about) [b](ftp://b.example)",
            "p:not(:has(a))",
            ["a (/api/about) b (ftp://b.example)"],
        ),
    ],
)
async def test_markdown_is_rendered_as_commonmark(page, start_server, text, selector, expected):
    agent = lw.Agent(ScriptedModel(text))
    await agent.run("hi", session="s")
    await open_page(page, await start_server(agent), "sessions/s")
    await expect(page.locator(f".markdown {selector}")).to_have_text(expected)


@chromium_only
async def test_unknown_row_kinds_and_pending_reasons_are_tolerated(page, client, shop):
    async def add_unknown_rows(route):
        account = await (await route.fetch()).json()
        account["root"]["children"] += [
            {"kind": kind, "title": "A new row"} for kind in ("new", "constructor")
        ]
        account["pending"][0]["reason"] = "new"
        await route.fulfill(json=account)

    await shop.agent.run("refund", session="s")
    await page.route(re.compile(r"/api/account\?session=s$"), add_unknown_rows)
    await open_page(page, client, "sessions/s")
    await expect(page.locator(".prompt")).to_have_text("refund")
    await expect(get_button(page, "Approve")).to_be_visible()
    await expect(page.get_by_text("Show earlier")).to_be_hidden()
    await page.unroute_all(behavior="ignoreErrors")


async def test_queued_messages_are_shown_in_session_and_approval_card(page, client, shop):
    await client.post(RUNS, prompt="slow refund", session="s", mode="background")
    await open_page(page, client, "sessions/s")
    await send_message(page, "Do not refund")
    await expect(page.locator(".queued-message p")).to_have_text(["Do not refund"])
    shop.reply_released.set()
    expected = ["Do not refund"]
    for route in ("sessions/s", "inbox"):
        await page.goto(f"{client.url}/#/{route}")
        await expect(page).to_have_title(re.compile("Inbox" if route == "inbox" else "refund"))
        if route != "inbox":  # The inbox restores the draft.
            await get_button(page, "Deny").click()
            await page.get_by_label("Reason").fill("A draft")
        expected.append(f"Sent to {route}")
        await shop.agent.store.send("s", expected[-1], by="u42")
        await expect(page.locator(".approval .queued-message p")).to_have_text(expected)
        await expect(page.locator(".queued-message").last).to_contain_text("from u42")
        await expect(page.get_by_label("Reason")).to_have_value("A draft")
    await get_button(page, "Back").click()
    await page.goto(f"{client.url}/#/sessions/s")
    await get_button(page, "Approve").click()
    await expect(page.locator(".prompt")).to_have_text(["slow refund", *expected])
    await expect(page.locator(".queued-message")).to_have_count(0)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"defaults": {"usd": 5000}}, r"order17Default values:usd5000"),
        ({"reason": "interrupted"}, r"This call was interrupted .* running it again"),
        ({"reason": "interrupted", "unknown_writes": ("c0",)}, r"has not run, .* outcome \(c0\)"),
    ],
)
@chromium_only
async def test_approval_card_shows_defaults_and_reason(page, client, shop, fields, expected):
    await create_paused_session(shop.agent.store, **fields)
    await open_page(page, client, "inbox")
    await expect(page.locator(".approval")).to_contain_text(re.compile(expected))


@pytest.mark.parametrize("route", ["inbox", "sessions/s"])
@chromium_only
async def test_rejected_edit_shows_error_and_preserves_form(page, client, shop, route):
    pending = await create_paused_session(shop.agent.store)
    await open_page(page, client, route)
    await get_button(page, "Edit").click()
    await get_button(page, "Edit as JSON").click()
    await page.get_by_label("Arguments").fill('{"order": "x"}')
    async with shop.agent.store.edit("s") as writer:
        writer.add(Decision(pending.id, True, "operator", arguments={"order": "x"}))
        writer.add(Started("shop", resumed=True, at=2))
        writer.add(copy.replace(pending, error="order must be an integer"))
        writer.add(Ended("paused"))
    await expect(page.locator(".approval [role=alert]")).to_contain_text("order must be an integer")
    await expect(page.get_by_label("Arguments")).to_have_value('{"order": "x"}')
    await expect(page.get_by_text("Edited and approved")).to_have_count(0)


@chromium_only
async def test_session_stays_paused_after_a_rejected_prompt(page, guarded_client, shop):
    await guarded_client.post(RUNS, prompt="refund", session="s")
    await open_page(page, guarded_client, "sessions/s")
    await send_message(page, "forbidden")
    await expect(page.locator(".conversation").get_by_text("guardrail").first).to_be_visible()
    await expect(page.locator(".session-summary .badge")).to_have_text("paused")
    await get_button(page, "Approve").click()
    await expect(page.get_by_text("Done: Refunded $20.")).to_be_visible()


@chromium_only
async def test_question_and_external_call_take_a_result_and_no_approval(page, start_server):
    @lw.tool(external=True)
    def print_label(order: int) -> None: ...

    question = call("ask_user", question="Which size?", choices=["S", "M"])
    model = ScriptedModel(question, call("print_label", order=17), "Done.")
    agent = lw.Agent(model, tools=[print_label, *toolkits.questions()])
    await agent.run("hi", session="s", user="u1")
    client = await start_server(agent, authenticate=lambda request: "u1")
    await open_page(page, client, "sessions/s")
    await expect(page.locator(".approval")).to_contain_text("Which size?")
    await expect(get_button(page, "Approve")).to_have_count(0)
    await get_button(page, "M").click()
    await page.get_by_label("Result", exact=True).fill("Printed.")
    await get_button(page, "Send result").click()
    await expect(page.get_by_text("Done.")).to_be_visible()
    await expect(page.get_by_text("Answered by u1")).to_have_count(2)
    assert [message.text for message in model.requests[-1].messages[2::2]] == ["M", "Printed."]


@chromium_only
async def test_imported_kept_restored_and_rewound_entries_are_shown(page, client, shop):
    history = [lw.Prompt("An earlier prompt"), lw.Reply((Text("An earlier reply"),))]
    await shop.agent.run("refund", session="s", history=history)
    await shop.agent.run("any update?", session="s", keep_pending=True)
    await shop.agent.run("a typo", session="s", keep_pending=True)
    await shop.agent.store.rewind("s", by="ann")
    await shop.agent.run("corrected", session="s", keep_pending=True)
    await open_page(page, client, "sessions/s")
    await page.get_by_text("Imported history: 2 messages").click()
    await expect(page.get_by_text("Model: An earlier reply")).to_be_visible()
    await expect(page.get_by_text("ann rewound the conversation.")).to_be_visible()
    await expect(page.locator(".turn", has_text="Rewound")).to_contain_text("a typo")
    await expect(page.locator(".call .badge")).to_have_text("kept")
    await get_button(page, "Approve").click()
    await expect(page.get_by_text("Done: Refunded $20.")).to_be_visible()
    await expect(page.get_by_text("Approved by operator")).to_be_visible()
    await expect(page.locator(".notice.danger:visible")).to_have_count(0)


@chromium_only
async def test_preview_is_text_and_always_covers_the_other_call(page, start_server, shop):
    preview = "-old\n+<b>new</b>\u202e"
    agent = shop.agent.replace(tools=[shop.agent.tools[1].replace(preview=lambda: preview)])
    await agent.run("refund both", session="s")
    await open_page(page, await start_server(agent), "sessions/s")
    await expect(page.get_by_label("Preview")).to_have_text(["-old +<b>new</b>\\u{202e}"] * 2)
    await get_button(page, "Always allow this tool").first.click()
    await expect(page.get_by_text("Done: Refunded $2.")).to_be_visible()
    assert shop.refunds == [(1, 1), (2, 2)]


@chromium_only
async def test_a_program_shows_its_calls_and_no_model_steps(page, start_server, shop):
    program = (
        "# <b>x</b>\nfor id in range(60):\n    await lookup(order=id)\nawait refund(order=1, usd=2)"
    )
    model = ScriptedModel(call("run_code", code=program), "Done.")
    agent = shop.agent.replace(model=model, extensions=[lw.CodeMode()])
    await agent.run("Go", session="s")
    client = await start_server(agent)
    await open_page(page, client)
    await page.get_by_role("link", name="Go").click()
    await expect(page.locator(".approval")).to_contain_text("from a program")
    await get_button(page, "Approve").click()
    await expect(page.get_by_text("Done.")).to_be_visible()
    await expect(page.locator("button.span .name")).to_have_text(
        ["Step 1", "run_code", *["lookup"] * 50, "Step 2"]
    )
    await page.locator(".call summary").click()
    await expect(page.locator(".call .call")).to_have_count(50)
    await expect(page.get_by_text("11 more calls")).to_be_visible()
    await page.get_by_role("link", name="Open the program (61 calls)").click()
    await expect(page.get_by_text("Approved by operator")).to_be_visible()
    await expect(page.locator(".transcript pre").first).to_have_text(program)
    assert shop.refunds == [(1, 2)]
