"""Messages of the Responses API whose phase is `commentary`."""

import json

import pydantic

import loopwright as lw
from tests.models.replay import build_message_item, build_responses_stream, replay_response
from tests.support.provider import Provider, RawResponse

COMMENTARY = build_message_item("I will check.", "commentary")
ANSWER = build_message_item("Paris.", "final_answer")
CALL = {"type": "function_call", "call_id": "call_1", "name": "find_city", "arguments": "{}"}


async def test_commentary_before_an_answer_is_streamed_as_thinking(stream):
    response = build_responses_stream(COMMENTARY, ANSWER)
    if not stream:
        response = RawResponse(json.dumps({"output": [COMMENTARY, ANSWER]}).encode())
    reply, streamed_text = await replay_response("openai", response)
    assert reply.text == "Paris."
    assert streamed_text == {"text": "Paris.", "thinking": "I will check."}


async def test_commentary_without_an_answer_is_the_text():
    for following_items in [(), (CALL,)]:
        response = build_responses_stream(COMMENTARY, *following_items)
        reply, streamed_text = await replay_response("openai", response)
        assert reply.text == "I will check."
        assert streamed_text == {"text": "I will check.", "thinking": ""}


async def test_typed_output_ignores_commentary_which_is_still_sent_back():
    class Verdict(pydantic.BaseModel):
        approved: bool

    answer = build_message_item('{"approved": true}', "final_answer")
    with Provider([build_responses_stream(COMMENTARY, answer)] * 2) as provider:
        model = provider.create_model("openai", native_output=True)
        agent = lw.Agent(model, output_type=Verdict)
        for _ in range(2):
            assert (await agent.run("Decide.", session="review")).output.approved
    phases = [item.get("phase") for item in provider.requests[1].body["input"]]
    assert list(filter(None, phases)) == ["commentary", "final_answer"]


async def test_message_with_an_unknown_phase_is_part_of_the_answer():
    response = build_responses_stream(build_message_item("It is ", "introduction"), ANSWER)
    reply, _ = await replay_response("openai", response)
    assert reply.text == "It is Paris."
