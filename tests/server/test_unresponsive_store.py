"""A run's time limit also ends its request when the store has stopped responding."""

import asyncio

import pytest

import loopwright as lw
from loopwright.server import app
from loopwright.testing import ScriptedModel
from tests.crash.test_unresponsive import UNREACHED_TIMEOUT_SECONDS, start_proxy
from tests.server.serving import RUNS, TOKEN, serve_app
from tests.support.stores import create_store, postgres_url  # noqa: F401


@pytest.mark.parametrize("phase", ["open", "close"])
async def test_request_gets_503_after_the_time_limit(postgres_url, phase):  # noqa: F811
    async with start_proxy(postgres_url) as (url, is_forwarding):

        async def build_reply(request):
            is_forwarding.clear()
            return "Done."

        store = create_store(url, timeout=UNREACHED_TIMEOUT_SECONDS, abort_timeout=0.05)
        agent = lw.Agent(ScriptedModel(build_reply), store=store, budget=lw.Budget(seconds=1))
        await store.sessions()
        if phase == "open":
            is_forwarding.clear()
        async with serve_app(app(agent, token=TOKEN)) as client:
            response = await client.post(RUNS, prompt="Go")
        is_forwarding.set()
        await store.database.write(lambda tx: None)  # Drains queued writes.
        await asyncio.to_thread(store.close)
    assert (response.status, response.body["code"]) == (503, "unavailable")
