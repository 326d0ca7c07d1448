"""Content that is too large to process on the event loop is sent and stored like any other."""

import base64
import random

import pytest

import loopwright as lw
from loopwright.testing import ScriptedModel, call
from tests.support import provider as scripted_provider
from tests.support.provider import PROTOCOLS, Provider

SECRET = "sk-live-" + "4f9a8b7c6d5e4f3a2b1c0d9e8f7a6b5c"
IMAGES = [
    lw.Media(b"\x89PNG\r\n\x1a\n" + random.Random(seed).randbytes(3_000_000)) for seed in (1, 2)
]


def get_time():
    return "Noon."


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_large_images_are_in_every_request_once_and_in_the_memory_store(protocol):
    with Provider([scripted_provider.call("get_time"), "Done."]) as provider:
        agent = lw.Agent(provider.create_model(protocol), tools=[get_time])
        result = await agent.run(["Compare them.", *IMAGES])
    encoded_images = [base64.b64encode(image.data) for image in IMAGES]
    counts = [[request.raw.count(data) for data in encoded_images] for request in provider.requests]
    assert counts == [[1, 1], [1, 1]]
    history = (await agent.store.state(result.session)).history
    assert [message.text for message in history] == ["Compare them.", "", "Noon.", "Done."]
    assert list(history[0].media) == IMAGES


async def test_large_result_is_stored_in_memory_when_the_run_halts_after_it():
    text = "line\n" * 1_000_000
    read_log = lw.tool(lambda: text, name="read_log", read_only=True)
    agent = lw.Agent(ScriptedModel(call("read_log")), tools=[read_log], budget=lw.Budget(steps=1))
    with pytest.raises(lw.Halted, match="steps"):
        await agent.run("Go.", session="s")
    assert (await agent.store.state("s")).history[2].text == text


async def test_long_exception_message_is_kept_whole_with_its_secret_masked():
    output = "line\n" * 10_000

    @lw.tool(read_only=True, retries=1)
    def run_build():
        raise RuntimeError(f"{output}key {SECRET}")

    agent = lw.Agent(ScriptedModel(call("run_build"), "Done."), tools=[run_build])
    result = await agent.run("Go.")
    stored_result = (await agent.store.state(result.session)).history[2]
    assert stored_result.text.startswith(f"RuntimeError: {output}key [redacted")
    assert stored_result.failed_attempts[0].error.startswith("RuntimeError: line\n")
    assert SECRET not in await agent.store.export(result.session)
