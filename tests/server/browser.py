"""The `page` fixture, and helpers for tests that drive the web page in Chromium and Firefox."""

import asyncio
import contextlib
import functools
import json
import os
import re
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.server.serving import TOKEN

TIMEOUT_SECONDS = 20

try:
    from playwright.async_api import async_playwright, expect
except ImportError:  # Every test that needs it has the `browser` marker, and is skipped.
    if os.environ.get("LOOPWRIGHT_TEST_BROWSER"):
        raise
    async_playwright = expect = None
else:
    expect.set_options(timeout=TIMEOUT_SECONDS * 1000)

CHROMIUM_ARGUMENTS = [
    "--disable-gpu",
    # Chromium would otherwise start a renderer for the address bar of each new context.
    "--disable-features=WebUIOmniboxPopup,WebUIOmniboxAimPopup,InitialWebUI,WebUIReloadButton",
]
FIREFOX_PREFERENCES = {  # Firefox would otherwise start several processes for each new context.
    "fission.autostart": False,
    "dom.ipc.processPrelaunch.enabled": False,
    "dom.ipc.processCount": 1,
    "dom.ipc.keepProcessesAlive.web": 1,
    "browser.newtab.preload": False,
    "browser.pagethumbnails.capturing_disabled": True,
    "extensions.enabledScopes": 0,
}
BROWSERS = {
    "chromium": ("LOOPWRIGHT_TEST_BROWSER", {"args": CHROMIUM_ARGUMENTS}),
    # This channel drives a stock Firefox over WebDriver BiDi.
    "firefox": (
        "LOOPWRIGHT_TEST_FIREFOX",
        {"channel": "moz-firefox", "firefoxUserPrefs": FIREFOX_PREFERENCES},
    ),
}
chromium_only = pytest.mark.parametrize("browser", ["chromium"], indirect=True)
RUN_AXE = """async () => {
  const { violations } = await axe.run({ resultTypes: ["violations"], preload: false });
  return violations
    .filter(({ impact }) => ["serious", "critical"].includes(impact))
    .flatMap(({ id, nodes }) => nodes.map((node) => `${id}: ${node.html} ${node.failureSummary}`));
}"""


@functools.cache
def start_browser(name, directory, pytestconfig):
    """Return the URL of this worker's browser `name`. It stops when `pytestconfig` is closed."""
    (directory / "downloads").mkdir(parents=True, exist_ok=True)
    config_path, log_path = directory / "config.json", directory / "log"
    variable, options = BROWSERS[name]
    paths = {"executablePath": os.environ[variable], "downloadsPath": str(directory / "downloads")}
    config_path.write_text(json.dumps({"host": "127.0.0.1", **paths, **options}))
    command = [sys.executable, "-m", "playwright", "launch-server", "--browser", name]
    with log_path.open("w") as log:
        process = psutil.Popen([*command, "--config", config_path], stdout=log, stderr=log)
    pytestconfig.add_cleanup(functools.partial(stop_browser, process))
    while not (match := re.search(r"^(ws://\S+)\n", log_path.read_text(), re.MULTILINE)):
        assert process.poll() is None, log_path.read_text()
        time.sleep(0.05)
    return match[1]


def stop_browser(process):
    if process.poll() is None:
        for driver in process.children():
            driver.send_signal(signal.SIGINT)  # It closes the browser and deletes its profile.
        process.wait()


@pytest.fixture(params=["chromium", pytest.param("firefox", marks=pytest.mark.firefox)])
async def browser(request, tmp_path_factory):
    """A connection to each browser in turn. A connection cannot outlive its event loop."""
    name = request.param
    url = start_browser(name, tmp_path_factory.getbasetemp() / name, request.config)
    async with async_playwright() as driver:
        yield await driver[name].connect(url)


@contextlib.asynccontextmanager
async def create_page(browser):
    """Yield a page with its own cookies and storage. An uncaught error fails the test."""
    context, errors = await browser.new_context(), []
    context.on("weberror", lambda error: errors.append(error.error))
    yield await context.new_page()
    await context.close()
    assert errors == [], errors


@pytest.fixture
async def page(browser, start_server):  # The page closes before the servers stop.
    async with create_page(browser) as page:
        yield page


@pytest.fixture
def download_file(browser, tmp_path, tmp_path_factory):
    """A function that clicks a button, and returns the name and content of its download."""

    async def download_in_chromium(button):
        async with button.page.expect_download() as event:
            await button.click()
        download = await event.value
        await download.save_as(path := tmp_path / download.suggested_filename)
        return path.name, path.read_bytes()

    async def download_in_firefox(button):  # Playwright emits no event for a blob URL.
        directory = tmp_path_factory.getbasetemp() / "firefox/downloads"
        await button.click()
        async with asyncio.timeout(TIMEOUT_SECONDS):
            while True:  # Firefox creates an empty file, and replaces it with the `.part` file.
                for path in directory.iterdir():
                    if path.suffix != ".part" and path.stat().st_size:
                        return path.name, path.move_into(tmp_path).read_bytes()
                await asyncio.sleep(0.05)

    return download_in_firefox if browser.browser_type.name == "firefox" else download_in_chromium


async def open_page(page, client, route=""):
    """Sign in to the server of `client` with its token, and go to `route`."""
    await page.goto(f"{client.url}/#token={TOKEN}")
    await expect(page.get_by_role("heading", name="Runs", exact=True)).to_be_visible()
    await page.goto(f"{client.url}/#/{route}")


def get_button(page, name):
    return page.get_by_role("button", name=name, exact=True)


async def find_accessibility_violations(page):
    """Return the serious violations that axe-core finds in `page`. It needs the `node` marker."""
    if not await page.evaluate("'axe' in window"):
        path = Path(os.environ["LOOPWRIGHT_TEST_NODE"], "node_modules/axe-core/axe.min.js")
        await page.evaluate(path.read_text() + ";0")  # The CSP would block a script element.
    return await page.evaluate(RUN_AXE)
