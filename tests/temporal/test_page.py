"""The web page in front of a fleet."""

import pytest

from loopwright.server import app
from loopwright.testing import call
from tests.server.browser import browser as browser
from tests.server.browser import create_page, expect, get_button, open_page
from tests.server.serving import RUNS, TOKEN, serve_app

pytestmark = [pytest.mark.postgres, pytest.mark.temporal, pytest.mark.browser]


async def test_card_follows_a_decision_until_a_worker_applies_it(browser, cluster, refund, refunds):
    fleet = cluster.create_fleet(call("refund", usd=20), "Done.", tools=[refund])
    async with (
        serve_app(app(fleet.agent, fleet=fleet, token=TOKEN)) as client,
        create_page(browser) as page,
    ):
        async with cluster.create_worker(fleet):
            await client.post(RUNS, prompt="Refund it", session="s")
        await open_page(page, client, "inbox")
        await get_button(page, "Approve").click()
        await expect(page.locator(".outcome")).to_be_visible()
        assert refunds == []
        async with cluster.create_worker(fleet):
            await expect(page.locator(".outcome")).to_have_text(
                "Approved by operator.Resultrefunded"
            )
    assert refunds == [20]
