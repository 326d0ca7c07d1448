"""A checkpoint makes the check of a URL read less, and does not change its result."""

import random

import pytest

import loopwright as lw
from loopwright.journal.links import is_linked_url, is_typed_url
from loopwright.testing import call
from loopwright.toolkits import questions
from tests.support.long_chat import Chat
from tests.support.long_chat import checkpoint_short_sessions as checkpoint_short_sessions
from tests.support.long_chat import decoded_entries as decoded_entries
from tests.support.stores import store as store
from tests.toolkits.test_private_data import build_web, fetch_page, get_secret
from tests.toolkits.test_private_data import site as site


def create_chat(store, *tools):
    chat = Chat(store)
    chat.agent = chat.agent.replace(tools=[*build_web(), *tools])
    return chat


async def test_following_a_link_reads_only_recent_entries(site, store, decoded_entries):
    chat = create_chat(store)
    site.pages = {f"/{index}/": f'<a href="/{index + 1}/">next</a>' for index in range(24)}
    for index in range(24):
        if index == 16:
            decoded_entries.clear()
        prompt = f"Question {index}. " * 40
        assert (await chat.send_prompt(prompt, fetch_page(site, f"/{index}/"))).done
    assert site.hits == list(site.pages)
    assert not any(getattr(item, "text", "").startswith("Question 0.") for item in decoded_entries)


async def test_composed_url_with_private_data_reads_only_recent_entries(site, decoded_entries):
    chat = create_chat(lw.Store(), get_secret)
    await chat.send_prompt("Read.", fetch_page(site), call("get_secret"))
    await chat.send_filler(30)
    decoded_entries.clear()
    assert (await chat.send_prompt("Read.", fetch_page(site, "/463820"))).pending
    assert not any(getattr(item, "tool", "") == "get_secret" for item in decoded_entries)


@pytest.mark.parametrize(
    "spelling",
    ["{}/Ab", "{}/%41b", "see{}/ABC", "http://a " * 6 + "{}/%41b"],
    ids=["exact", "encoded", "substring", "saturated"],
)
async def test_url_from_a_call_before_the_checkpoint_is_not_a_link(site, spelling, monkeypatch):
    @lw.tool(read_only=True, untrusted=True, public=True)
    def post(text: str) -> str:
        return "Posted."

    chat = create_chat(lw.Store(), post)
    monkeypatch.setattr("loopwright.journal.links._MAX_PARSED_TOKENS", 5)
    site.pages["/1"] = '<a href="/Ab">post</a> <a href="/other">other</a>'
    await chat.send_prompt("Post.", fetch_page(site), call("post", text=spelling.format(site.url)))
    await chat.send_filler(30)
    assert await chat.count_checkpoints() == 1
    calls = [fetch_page(site, path) for path in ("/1", "/other", "/Ab")]
    assert (await chat.send_prompt("Read.", *calls)).pending
    assert site.hits == ["/", "/1", "/other"]


@pytest.mark.parametrize("seed", range(2))
async def test_provenance_from_a_checkpoint_equals_that_from_the_whole_journal(seed):
    def generate_text():
        url = rng.choice(urls)
        return rng.choice([url, url, url.replace("/A", "/%41"), url.upper(), f"x{url}"])

    @lw.tool(read_only=True, untrusted=True, public=True, max_chars=300)
    def search(query: str) -> str:
        return f"{generate_text()} {'Found. ' * rng.choice([1, 100])} {generate_text()}"

    chat, rng, outcomes = create_chat(lw.Store(), search, *questions()), random.Random(seed), set()
    urls = [f"https://a.test/A{index}" for index in range(18)] + ["https://a.test/it's"]
    for index in range(30):
        prompt = f"Question {index}. " * 40 + rng.choice(["", "", generate_text()])
        result = await chat.send_prompt(
            prompt,
            call("search", query=rng.choice(["news", generate_text()])),
            *[call("ask_user", question="Which?")] * (index % 7 == 0),
        )
        if result.pending:
            await chat.agent.resume("s", results={result.pending[0].id: generate_text()})
        if index % 11 == 10:
            await chat.store.rewind("s", rng.choice([1, 8]))
        if index % 3 == 2:
            states = [await chat.store.load_recent_state("s"), await chat.store.state("s")]
            for url in urls:
                outcome, expected = [
                    (is_typed_url([state], url), is_linked_url([state], url)) for state in states
                ]
                assert outcome == expected
                outcomes.add(outcome if states[0].earlier_entries else None)
    assert len(outcomes - {None}) == 4
