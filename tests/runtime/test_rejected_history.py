"""Recovery from thinking and media in the history that a provider rejects."""

import pytest

import loopwright as lw
from loopwright.journal.entries import Compacted
from loopwright.testing import ScriptedModel, call
from tests.support.provider import ErrorResponse, Provider, Turn

PNG = b"\x89PNG\r\n\x1a\n"
THINKING_ERRORS = {
    "anthropic": ErrorResponse(400, "The block is bound to a different conversation."),
    "openai": ErrorResponse(400, "Rejected.", "invalid_encrypted_content"),
    "gemini": ErrorResponse(400, "Corrupted thought signature."),
}


@pytest.mark.parametrize("protocol", THINKING_ERRORS)
async def test_rejected_thinking_is_omitted_from_all_later_requests(protocol):
    def generate_reply(request):
        if b"first thought" in request.raw:
            return THINKING_ERRORS[protocol]
        return Turn("Done.", thinking="later thought" if request.index else "first thought")

    with Provider(generate_reply) as provider:
        agent = lw.Agent(provider.create_model(protocol), budget=lw.Budget(usd=5))
        results = [await agent.run("Go", session="s1") for _ in range(3)]
    assert len(provider.requests) == 4
    assert b"later thought" in provider.requests[-1].raw
    assert results[-1].messages[1].thinking == "first thought"
    assert not results[1].estimated


async def test_persistent_thinking_error_falls_back_and_changes_nothing():
    with Provider([*[THINKING_ERRORS["anthropic"]] * 2, "Done."]) as provider:
        agent = lw.Agent([provider.create_model("anthropic"), provider.create_model("openai")])
        assert (await agent.run("Go", session="s1")).output == "Done."
    assert not any(isinstance(entry, Compacted) for entry in await agent.store.entries("s1"))


@pytest.mark.parametrize(
    ("origin", "is_sent"),
    [("", True), ("azure:gpt-6.2-sol", True), ("azure:gpt-6.2-sol@other.test", False)],
    ids=["same resource", "stored without a host", "other resource"],
)
async def test_azure_reasoning_is_sent_only_to_its_resource(origin, is_sent):
    with Provider([Turn("One", thinking="first thought"), "Two"]) as provider:
        first_model, second_model = (provider.create_model("azure:gpt-6.2-sol") for _ in range(2))
        assert first_model.origin == "azure:gpt-6.2-sol@127.0.0.1"
        first_model.origin = origin or first_model.origin
        agent = lw.Agent(first_model)
        await agent.run("Go", session="s1")
        await agent.replace(model=second_model).run("Go", session="s1")
    assert (b"first thought" in provider.requests[1].raw) == is_sent


@lw.tool(read_only=True)
def take_screenshot(name: str) -> lw.Media:
    """Return a screenshot."""
    return lw.Media(PNG, name)


def list_file_names(request):
    return [item.name for message in request.messages for item in getattr(message, "media", ())]


async def run_with_screenshots(is_rejected):
    """Take the screenshots a to d, and return the files of the last accepted request."""
    script = [*(call("take_screenshot", name=name) for name in "abcd"), "Done."]

    def generate_reply(request):
        if is_rejected(list_file_names(request)):
            return lw.ModelError("Invalid image.", status=400)
        return script.pop(0)

    model = ScriptedModel(generate_reply)
    await lw.Agent(model, tools=[take_screenshot]).run(["Compare.", lw.Media(PNG, "user")])
    return list_file_names(model.requests[-1])


async def test_limit_on_the_number_of_files_omits_the_oldest_results():
    assert await run_with_screenshots(lambda names: len(names) > 4) == ["user", "c", "d"]


async def test_corrupt_new_file_is_omitted_alone():
    assert await run_with_screenshots(lambda names: "c" in names) == ["user", "a", "b", "d"]


@pytest.mark.parametrize("status", [400, 404, 500])
async def test_session_with_images_continues_on_a_text_only_model(status):
    def generate_reply(request):
        error = lw.ModelError("Image input is not supported.", status=status)
        return error if list_file_names(request) else "Done."

    agent = lw.Agent(ScriptedModel("Seen.", "Seen."))
    for _ in range(2):
        await agent.run(["Look.", lw.Media(PNG)], session="s1")
    text_only_agent = agent.replace(model=(model := ScriptedModel(generate_reply)))
    for _ in range(2):
        assert (await text_only_agent.run("Summarize.", session="s1")).output == "Done."
    assert len(model.requests) == 4
    with pytest.raises(lw.ModelError, match="Image input"):
        await text_only_agent.run(["Look.", lw.Media(PNG)], session="s1")
    assert (await text_only_agent.run("Never mind.", session="s1")).output == "Done."


async def test_unrelated_error_keeps_the_files():
    model = ScriptedModel("Seen.", *[lw.ModelError("Bad field.", status=400)] * 2, "Done.")
    agent = lw.Agent(model)
    await agent.run(["Look.", lw.Media(PNG, "user")], session="s1")
    with pytest.raises(lw.ModelError, match="Bad field"):
        await agent.run("Go", session="s1")
    await agent.run("Go", session="s1")
    assert list_file_names(model.requests[-1]) == ["user"]


async def test_outage_with_a_text_only_fallback_keeps_the_files():
    def generate_reply(request):
        error = lw.ModelError("Image input is not supported.", status=400)
        return error if list_file_names(request) else "No image."

    unavailable_error = lw.ModelError("Overloaded.", status=503, retryable=True)
    model = ScriptedModel("Seen.", unavailable_error, "Red.")
    model.retries = 0
    agent = lw.Agent([model, ScriptedModel(generate_reply)])
    await agent.run(["Look.", lw.Media(PNG, "user")], session="s1")
    with pytest.raises(lw.ModelError, match="Image input"):
        await agent.run("Name its color.", session="s1")
    assert (await agent.resume("s1")).output == "Red."
    assert list_file_names(model.requests[-1]) == ["user"]


@pytest.mark.parametrize("provider_tools", [[], [{"type": "web_search_20250305", "name": "web"}]])
async def test_a_change_of_provider_tools_omits_bound_thinking(provider_tools):
    with Provider([Turn("One", thinking="first thought"), "Two"]) as provider:
        agent = lw.Agent(provider.create_model("anthropic:claude-sonnet-5-6"))
        await agent.run("Go", session="s1")
        model = provider.create_model("anthropic:claude-sonnet-5-6", provider_tools=provider_tools)
        await agent.replace(model=model).run("Go", session="s1")
    assert (b"first thought" in provider.requests[1].raw) == (not provider_tools)
