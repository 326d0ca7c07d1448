"""Think tags and tool calls that an OpenAI-compatible server left in the text."""

import pytest

import loopwright as lw
from loopwright.models import ToolSpec
from tests.models.replay import build_chat_stream, build_stream, replay_response
from tests.support.provider import Provider, call

MODEL = "vllm:qwen3"
TOOLS = (ToolSpec("get_weather", "", {"type": "object", "properties": {"city": {}}}),)
HARMONY_FINAL_HEADER = "<|end|><|start|>assistant<|channel|>final<|message|>"
JSON_CALL = '{"name": "get_weather", "arguments": {"city": "Graz"}}'


def build_responses_deltas(*deltas, finish_reason="stop", usage=None):
    events = [{"type": "response.output_text.delta", "delta": delta} for delta in deltas]
    item = {"type": "message", "id": "msg_1", "content": [{"text": "".join(deltas)}]}
    response = {"output": [item], "usage": usage or {"input_tokens": 20}}
    if finish_reason == "length":
        response["incomplete_details"] = {"reason": "max_output_tokens"}
    return build_stream(
        {"type": "response.output_item.added", "item": {"type": "message", "id": "msg_1"}},
        *events,
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": response},
    )


on_both_protocols = pytest.mark.parametrize(
    ("spec", "build_response"),
    [(MODEL, build_chat_stream), ("openai:qwen3", build_responses_deltas)],
)


@on_both_protocols
@pytest.mark.parametrize("delta_size", [1, 3, 1000])
@pytest.mark.parametrize(
    ("content", "thinking", "text"),
    [
        ("<think>\nIs 1 < 2?</think>\n\nYes.", "Is 1 < 2?", "Yes."),
        ("\n<think> Hm.</think>Use <think>a</think>.", "Hm.", "Use <think>a</think>."),
        ("<think>\n\n</think>\n\nYes.", "", "Yes."),
        ("[THINK]Hm.[/THINK][1]", "Hm.", "[1]"),
        ("<thinking>Hm.</thinking>Yes.", "Hm.", "Yes."),
        ("<mm:think>Hm.</mm:think>Yes.", "Hm.", "Yes."),
        ("<|START_THINKING|>Hm.<|END_THINKING|>Yes.", "Hm.", "Yes."),
        ("<|channel>thought\nHm.<channel|>Yes.", "Hm.", "Yes."),
        (f"<|channel|>analysis<|message|>Hm.{HARMONY_FINAL_HEADER}Yes.", "Hm.", "Yes."),
        ("<THINK>Hm.</THINK>Yes.", "Hm.", "Yes."),
        ("<reasoning>One</reasoning><reasoning> two.</reasoning>Yes.", "One two.", "Yes."),
        ("<|inner_prefix|>Hm.<|inner_suffix|>Yes.", "Hm.", "Yes."),
        (
            "<|begin_of_thought|>\n\nHm.<|end_of_thought|>\n\n"
            "<|begin_of_solution|>\n\n1 < 2.\n\nYes.\n\n<|end_of_solution|>\n",
            "Hm.",
            "1 < 2.\n\nYes.",
        ),
        ("<|START_RESPONSE|>Yes.<|END_RESPONSE|>", "", "Yes."),
        ("<|START_THINKING|>Hm.<|END_THINKING|><|START_RESPONSE|>Yes.", "Hm.", "Yes."),
        ("<reason>Late.</reason><fee>5</fee>", "", "<reason>Late.</reason><fee>5</fee>"),
        ("<table></table>", "", "<table></table>"),
        ("  indented", "", "  indented"),
        ("<thi", "", "<thi"),
    ],
)
async def test_leading_think_block_becomes_thinking(
    spec, build_response, content, thinking, text, delta_size
):
    deltas = [content[index : index + delta_size] for index in range(0, len(content), delta_size)]
    reply, streamed_text = await replay_response(spec, build_response(*deltas))
    assert (reply.thinking, reply.text) == (thinking, text)
    assert streamed_text == {"thinking": thinking, "text": text}


@on_both_protocols
@pytest.mark.parametrize("content", ["<think>\nIt is Oslo.", "<think> It is Oslo."])
async def test_unclosed_block_of_a_finished_reply_is_the_answer(spec, build_response, content):
    reply, streamed_text = await replay_response(spec, build_response(*content))
    assert (reply.thinking, reply.text, streamed_text["text"]) == ("", "It is Oslo.", "It is Oslo.")


@on_both_protocols
@pytest.mark.parametrize(("reason", "max_tokens"), [("length", None), ("stop", 50)])
async def test_unclosed_block_of_a_truncated_reply_is_thinking(
    spec, build_response, reason, max_tokens
):
    response = build_response(
        *"<think>\nUnfinished </th", finish_reason=reason, usage={"completion_tokens": 50}
    )
    reply, streamed_text = await replay_response(spec, response, max_tokens=max_tokens)
    assert (reply.thinking, reply.text, reply.stop) == ("Unfinished </th", "", "length")
    assert streamed_text == {"thinking": "Unfinished </th", "text": ""}


@pytest.mark.parametrize("instructions", ["Use <Reasoning> first.", "Explain in reasoning tags."])
@pytest.mark.parametrize("thinking", ["", "Hm."])
async def test_tag_that_the_instructions_request_stays_in_the_answer(instructions, thinking):
    answer = "<reasoning>It is late.</reasoning><answer>No.</answer>"
    response = build_chat_stream(*(thinking and f"<think>{thinking}</think>"), *answer)
    reply, streamed_text = await replay_response(MODEL, response, instructions=instructions)
    assert (reply.thinking, reply.text) == (thinking, answer)
    assert streamed_text == {"thinking": thinking, "text": answer}


async def test_tag_that_a_prompt_requests_stays_in_the_answer():
    answer = "<thinking>It is late.</thinking>No."
    with Provider([build_chat_stream(answer)]) as provider:
        result = await lw.Agent(provider.create_model(MODEL)).run("Start with <thinking>.")
    assert result.output == answer


async def test_ambiguous_block_that_is_the_whole_reply_is_the_answer():
    answer = "<reasoning>It is late.</reasoning>"
    reply, streamed_text = await replay_response(MODEL, build_chat_stream(*answer))
    assert (reply.thinking, reply.text, streamed_text["text"]) == ("", answer, answer)


@pytest.mark.parametrize("closing_tag", ["</thought>", "<|inner_suffix|>"])
async def test_other_templates_may_supply_the_opening_tag(closing_tag):
    reply, _ = await replay_response(MODEL, build_chat_stream(f"Hm.{closing_tag}\nYes."))
    assert (reply.thinking, reply.text) == ("Hm.", "Yes.")


async def test_thousands_of_blocks_are_one_thinking_part():
    reply, _ = await replay_response(MODEL, build_chat_stream("<think>a</think>" * 6000 + "Yes."))
    assert [part.text for part in reply.parts] == ["a" * 6000, "Yes."]


async def test_each_leading_block_is_thinking():
    reply, _ = await replay_response(MODEL, build_chat_stream("<think>A</think><think>B</think>C"))
    assert (reply.thinking, reply.text) == ("AB", "C")


async def test_unclosed_block_before_a_call_is_thinking():
    calls = [{"index": 0, "id": "c1", "function": {"name": "get_weather", "arguments": "{}"}}]
    reply, _ = await replay_response(MODEL, build_chat_stream("<think>Hm.", {"tool_calls": calls}))
    assert (reply.thinking, reply.text, len(reply.calls)) == ("Hm.", "", 1)


@on_both_protocols
async def test_call_in_an_unclosed_block_is_a_bad_call(spec, build_response):
    with pytest.raises(lw.ModelError, match="written as text"):
        await replay_response(spec, build_response(f"<think>{JSON_CALL}"), tools=TOOLS)


@on_both_protocols
@pytest.mark.parametrize("separator", ["\n</think>\n\n", "</think>", " </think> "])
async def test_text_before_a_closing_tag_is_thinking(spec, build_response, separator):
    reply, _ = await replay_response(spec, build_response(*f"In Norway.{separator}Oslo."))
    assert (reply.thinking.strip(), reply.text) == ("In Norway.", "Oslo.")


@pytest.mark.parametrize(
    "text",
    [
        "End the block with `</think>`.",
        "The tag </think> ends the block.",
        "It writes <think>reasoning</think> first.",
        "<think> is the tag that starts the block.",
        "Split at:\n```\n</think>\n```\nThen strip it.",
        '{"template": "a</think>b"}',
        "Split on **</think>** and keep the rest.",
        "Use `re.sub('.+</think>.', '', text)` to strip it.",
        "The block ends with </think>\nThen the answer starts.",
        "The block ends with this tag:\n</think>\nStrip it.",
        "Set this:\n\n    separator=</think>\n\nThen restart.",
    ],
)
async def test_quoted_think_tag_is_text(text):
    reply, _ = await replay_response(MODEL, build_chat_stream(*text))
    assert (reply.thinking, reply.text) == ("", text)


@on_both_protocols
async def test_thinking_is_sent_back_in_its_tags(spec, build_response):
    content = "<think>\nIn Norway.\n</think>\n\nOslo."
    with Provider([build_response(content), "Yes."]) as provider:
        agent = lw.Agent(provider.create_model(spec))
        for prompt in ("Name the capital.", "Are you sure?"):
            await agent.run(prompt, session="quiz")
    body = provider.requests[1].body
    assert len(body.get("messages") or body["input"]) == 3
    assert provider.requests[1].messages[1].text == content


@pytest.mark.parametrize(
    "text",
    [
        JSON_CALL,
        f"[{JSON_CALL}, {JSON_CALL}]",
        f"```json\n{JSON_CALL}\n```",
        f"Let me check the weather.\n\n```json\n{JSON_CALL}\n```",
        f"<think>I need a tool.</think>{JSON_CALL}",
        '{"type": "function", "name": "get_weather", "parameters": {"city": "Graz"}}',
        '{"tool_calls": [{"id": "c1", "type": "function", "function": ' + JSON_CALL + "}]}",
        '{"arguments": {"city": "Graz"}, "name": "get_weather"}',
        "{'action': 'get_weather', 'action_input': 'Graz'}",
        f"<tool_call>\n{JSON_CALL}\n</tool_call>",
        f"<tool_call>{JSON_CALL}</tool_call>\nIt is sunny.",
        f"One moment.\n<tool_call>{JSON_CALL}</tool_call>",
        f"```xml\n<tools>{JSON_CALL}</tools>\n```",
        '<tool_call>{"name": "misspelled", "arguments": {}}</tool_call>',
        "<tool_call>get_weather<arg_key>city</arg_key><arg_value>Graz</arg_value></tool_call>",
        "<function=get_weather>\n<parameter=city>Graz</parameter>\n</function>",
        '<invoke name="get_weather"><parameter name="city">Graz</parameter></invoke>',
        '[TOOL_CALLS]get_weather[ARGS]{"city": "Graz"}',
        f"<|python_tag|>{JSON_CALL}",
        f"<TOOLCALL>[{JSON_CALL}]</TOOLCALL>",
        '<|START_ACTION|>[{"tool_name": "get_weather", "parameters": {}}]<|END_ACTION|>',
        "<start_function_call>call:get_weather{city:<escape>Graz<escape>}<end_function_call>",
        '<|channel|>commentary to=functions.get_weather<|message|>{"city": "Graz"}',
        '<|tool_call_begin|>functions.get_weather:0<|tool_call_argument_begin|>{"city": "Graz"}',
        "<\uff5ctool▁calls▁begin\uff5c>get_weather<\uff5ctool▁sep\uff5c>{}",
        'Action: get_weather\nAction Input: {"city": "Graz"}',
        '[get_weather(city="Graz (AT)"), get_weather(city="Linz")]',
        "```tool_code\nprint(default_api.get_weather(city='Graz'))\n```",
        "get_weather()",
        'get_weather\n{"city": "Graz"}',
        '{"get_weather": {"city": "Graz"}}',
        "<get_weather>\n<city>Graz</city>\n</get_weather>",
        '<get_weather city="Graz"/>',
        "<use_mcp_tool><tool_name>get_weather</tool_name></use_mcp_tool>",
        '{"tool_uses": [{"recipient_name": "functions.get_weather", "parameters": {}}]}',
        f"<longcat_tool_call>{JSON_CALL}</longcat_tool_call>",
        f"<|action_start|><|plugin|>{JSON_CALL}<|action_end|>",
        '<|tools_prefix|>[{"get_weather": {"city": "Graz"}}]<|tools_suffix|>',
    ],
)
async def test_call_as_text_is_a_bad_call(text):
    with pytest.raises(lw.ModelError, match="written as text") as exception_info:
        await replay_response(MODEL, build_chat_stream(text), tools=TOOLS)
    assert exception_info.value.kind == "bad_call"
    assert exception_info.value.usage.output == 5


@pytest.mark.parametrize(
    "text",
    [
        f"A call looks like this:\n```json\n{JSON_CALL}\n```",
        f"I sent this request:\n{JSON_CALL}",
        f"{JSON_CALL} is the request that I sent.",
        f"Qwen writes `<tool_call>{JSON_CALL}</tool_call>`",
        f"The model writes <tool_call>{JSON_CALL}</tool_call> to call a tool.",
        f"For example:\n<tool_call>{JSON_CALL}</tool_call>",
        "<tool_call> tags enclose a call to get_weather.",
        'I called get_weather(city="Graz")',
        "get_weather(city) returns the forecast (in Celsius)",
        "get_weather(city: str)",
        '{"get_weather": {"city": "Graz", "celsius": 4}}',
        "<get_weather>Sunny</get_weather>",
        '{"name": "get_weather", "description": "Weather.", "parameters": {}}',
        '{"name": "Ada", "arguments": ["for", "against"]}',
        "```python\ndef main():\n    get_weather(city='Graz')\n```",
        pytest.param("<tool_call>`{[(\"'\\" * 20_000, id="long markup"),
        pytest.param("{} " + "Action:" * 50_000, id="repeated marker"),
        pytest.param("get_weather(" + "\\'" * 50_000 + ")", id="unterminated string"),
    ],
)
async def test_answer_that_quotes_a_call_is_returned(text):
    reply, _ = await replay_response(MODEL, build_chat_stream(text), tools=TOOLS)
    assert reply.text == text


@pytest.mark.parametrize(
    "request_fields",
    [
        {},
        {"tools": TOOLS, "output": {"type": "object", "properties": {}}},
        {"tools": (*TOOLS, ToolSpec("final_answer", "", {"type": "object"}))},
    ],
    ids=["no tools", "native output", "final_answer"],
)
async def test_json_is_returned_if_it_may_be_the_output(request_fields):
    reply, _ = await replay_response(MODEL, build_chat_stream(JSON_CALL), **request_fields)
    assert reply.text == JSON_CALL


async def test_call_as_text_is_corrected_and_never_executed():
    cities = []

    def get_weather(city: str) -> str:
        cities.append(city)
        return "Sunny."

    script = [JSON_CALL, call("get_weather", city="Linz"), "It is sunny."]
    with Provider(script) as provider:
        result = await lw.Agent(provider.create_model(MODEL), tools=[get_weather]).run("Weather?")
    assert (result.output, cities) == ("It is sunny.", ["Linz"])
    messages = provider.requests[1].messages
    assert [message.role for message in messages] == ["user", "assistant", "user"]
    assert "written as text" in messages[-1].text


@pytest.mark.parametrize("text", ["<thought>Be kind.</thought>", "Example.\n</think>\nStrip it."])
async def test_think_tags_of_a_gpt_model_are_text(text):
    reply, _ = await replay_response("openai-chat:gpt-4o", build_chat_stream(text))
    assert (reply.thinking, reply.text) == ("", text)


async def test_repeated_call_as_text_halts_with_invalid_output():
    def get_weather(city: str) -> str:
        return "Sunny."

    with Provider([*[JSON_CALL] * 4, "It is sunny."]) as provider:
        agent = lw.Agent(provider.create_model(MODEL), tools=[get_weather])
        with pytest.raises(lw.Halted) as exception_info:
            await agent.run("Weather?", session="s1")
        assert exception_info.value.reason == "invalid_output"
        assert (await agent.resume("s1")).output == "It is sunny."
