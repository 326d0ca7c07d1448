"""The `partial_output` event."""

import asyncio
import json
import threading
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any, TypedDict

import pytest
from hypothesis import given
from hypothesis import strategies as st

import loopwright as lw
from loopwright.events import TextEvent
from loopwright.messages import Text
from loopwright.testing import ScriptedModel, call
from tests.models.replay import build_gemini_stream
from tests.support import provider as wire

ANSWER = {"title": "Mail ann@example.com about the very late order", "count": 125}
ANSWER_JSON = json.dumps(ANSWER)
on_both_output_modes = pytest.mark.parametrize("is_native", [True, False])
on_each_protocol = pytest.mark.parametrize("protocol", wire.PROTOCOLS)


@dataclass
class Note:
    title: str
    count: int


class DeltaModel(lw.Model):
    """Streams `text` in deltas of `delta_size` characters."""

    def __init__(self, text, delta_size=1):
        self.text, self.delta_size = text, delta_size

    async def reply(self, request):
        for index in range(0, len(self.text), self.delta_size):
            request.emit(TextEvent(self.text[index : index + self.delta_size]))
        return lw.Reply((Text(self.text),))


class Recorder(lw.Extension):
    def __init__(self):
        self.events = []

    def watch(self, ctx, event):
        self.events.append(event)


def build_turn(is_native, text=ANSWER_JSON, **options):
    if is_native:
        return wire.Turn(text, **options)
    return wire.Turn(calls=[("final_answer", text)], **options)


def select_outputs(events):
    return [event.output for event in events if event.type == "partial_output"]


async def collect_events(model, output_type=Note, **settings):
    agent = lw.Agent(model, output_type=output_type, **settings)
    return [event async for event in agent.stream("Go.")]


def is_prefix(previous_value, next_value):
    """Return whether `next_value` only adds to the end of `previous_value`."""
    if type(previous_value) is not type(next_value):
        return False
    if isinstance(previous_value, str):
        return next_value.startswith(previous_value)
    if isinstance(previous_value, dict):
        has_same_keys = list(previous_value) == list(next_value)[: len(previous_value)]
        return has_same_keys and is_prefix(list(previous_value.values()), list(next_value.values()))
    if isinstance(previous_value, list) and previous_value:
        index = len(previous_value) - 1
        has_same_items = len(next_value) > index and previous_value[:index] == next_value[:index]
        return has_same_items and is_prefix(previous_value[index], next_value[index])
    return previous_value in ([], next_value)


def assert_grows_to(outputs, expected):
    assert outputs[-1] == expected
    assert all(
        previous_output != next_output and is_prefix(previous_output, next_output)
        for previous_output, next_output in pairwise(outputs)
    ), outputs


@on_each_protocol
@on_both_output_modes
async def test_the_answer_arrives_before_the_reply_ends(protocol, is_native):
    finish_event, events = threading.Event(), []
    is_atomic = protocol == "gemini" and not is_native  # Gemini sends a call in one chunk.
    with wire.Provider(
        [build_turn(is_native, finish_event=None if is_atomic else finish_event)]
    ) as provider:
        model = provider.create_model(protocol, native_output=is_native)
        async with asyncio.timeout(10):
            async for event in lw.Agent(model, output_type=Note).stream("Go."):
                events.append(event)
                if event.type == "partial_output":
                    finish_event.set()
    assert_grows_to(outputs := select_outputs(events), ANSWER)
    assert is_atomic or len(outputs) > 1
    assert any(event.type == "text" for event in events) == is_native
    assert events[-1].result.output == Note(**ANSWER)


@on_each_protocol
@on_both_output_modes
async def test_a_model_without_streaming_gives_the_complete_answer(protocol, is_native):
    with wire.Provider([build_turn(is_native)]) as provider:
        model = provider.create_model(protocol, native_output=is_native, stream=False)
        assert_grows_to(select_outputs(await collect_events(model)), ANSWER)


async def test_the_answer_grows_after_anthropic_rejects_the_schema():
    script = [wire.ErrorResponse(400, "The schema is too complex."), build_turn(False)]
    with wire.Provider(script) as provider:
        model = provider.create_model("anthropic", native_output=True)
        outputs = select_outputs(await collect_events(model))
    assert len(outputs) == 2
    assert_grows_to(outputs, ANSWER)


async def test_the_answer_grows_across_gemini_continuations():
    script = [
        build_gemini_stream('{"value": [', "CONTINUATION", continuationToken="first"),
        build_gemini_stream("[1], ", "CONTINUATION", continuationToken="second"),
        build_gemini_stream("[2]]}"),
    ]
    with wire.Provider(script) as provider:
        events = await collect_events(provider.create_model("gemini"), list[list[int]])
    assert select_outputs(events) == [[], [[1]], [[1], [2]]]


async def test_interleaved_calls_and_a_placeholder_do_not_corrupt_the_answer():
    def lookup(title: str) -> int:
        return 5

    deltas = [
        (0, {"name": "final_answer", "arguments": "{}"}),
        (1, {"name": "lookup", "arguments": '{"title": "o'}),
        (0, {"arguments": '{"title": "a'}),
        (1, {"arguments": 'ther"}'}),
        (0, {"arguments": 'b", "count": 1'}),
        (0, {"arguments": "2}"}),
    ]
    choices = [
        {"delta": {"tool_calls": [{"index": index, "function": function}]}}
        for index, function in deltas
    ]
    choices.append({"finish_reason": "tool_calls"})
    body = "".join(f"data: {json.dumps({'choices': [choice]})}\n\n" for choice in choices)
    with wire.Provider([wire.RawResponse(body.encode())]) as provider:
        model = provider.create_model("openai-chat", native_output=False)
        outputs = select_outputs(await collect_events(model, tools=[lookup]))
    assert outputs == [{}, {"title": "a"}, {"title": "ab"}, {"title": "ab", "count": 12}]


JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(10**12), 10**12)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text('a1 "\\\n`é😀{]'),
    lambda values: st.lists(values) | st.dictionaries(st.text('ab1"'), values),
    max_leaves=12,
)


@given(
    st.lists(JSON_VALUES, max_size=4),
    st.sampled_from(["{}", "```json\n{}\n```", '<think>{{"value": [1]}}</think>\n{}']),
    st.sampled_from([list[Any], list[Any] | str]),
    st.integers(1, 4),
    st.booleans(),
)
def test_each_value_extends_the_last(value, template, output_type, delta_size, is_ascii):
    text = template.format(json.dumps({"value": value}, ensure_ascii=is_ascii))
    events = asyncio.run(collect_events(DeltaModel(text, delta_size), output_type))
    assert_grows_to(select_outputs(events), value)


@pytest.mark.parametrize(
    ("output_type", "text", "expected"),
    [
        (Note, '{"count":12,"title":"4 2"}', [{}, {"count": 12}, "", "4", "4 ", "4 2"]),
        (int, '{"value": 125}', [125]),
        (int, "125", [125]),
        (int | None, '{"value": null}', [None]),
        (list[int], "[10, 20]", [[], [10], [10, 20]]),
        (int | str, "125", [125]),
        (Note | str, "125", ["125"]),
        (Note | str, "Hi 5", ["H", "Hi", "Hi 5"]),
        (Note | str, "[1] ok", ["[1] o", "[1] ok"]),
        (Note | str, '"Hi"', ["Hi"]),
        (Note | str, '{"value": "Hi"}', ["", "H", "Hi"]),
    ],
)
async def test_single_character_deltas_produce_the_expected_values(output_type, text, expected):
    if output_type is Note:
        expected = [*expected[:2], *({"count": 12, "title": title} for title in expected[2:])]
    assert select_outputs(await collect_events(DeltaModel(text), output_type)) == expected


@pytest.mark.parametrize("item", [ANSWER_JSON, call("final_answer", **ANSWER)])
async def test_text_before_a_tool_call_is_not_an_answer(item):
    def lookup() -> int:
        return 5

    model = ScriptedModel(["Let me look.", call("lookup")], item)
    assert_grows_to(select_outputs(await collect_events(model, tools=[lookup])), ANSWER)


async def test_an_untyped_agent_has_no_partial_output():
    assert not select_outputs(await collect_events(ScriptedModel(ANSWER_JSON), str))


async def test_mutating_a_value_changes_no_other_value_and_no_message():
    agent = lw.Agent(ScriptedModel(call("final_answer", value=[[1]])), output_type=list[Any])
    async for event in agent.stream("Go."):
        if event.type == "partial_output":
            event.output[0].clear()
    assert event.result.output == [[1]]


async def test_aliased_keys_have_their_declared_names():
    output_type, answer = TypedDict("Row", {"full name": str}), "A name that is long " * 5

    def build_reply(request):
        [alias] = request.body["tools"][0]["input_schema"]["properties"]
        return build_turn(False, json.dumps({alias: answer}))

    with wire.Provider(build_reply) as provider:
        model = provider.create_model("anthropic", native_output=False)
        outputs = select_outputs(await collect_events(model, output_type))
    assert len(outputs) == 2
    assert_grows_to(outputs, {"full name": answer})


@on_both_output_modes
@pytest.mark.parametrize("cause", ["retry", "fallback", "invalid"])
async def test_a_retry_restarts_the_value(cause, is_native):
    fault = "" if cause == "invalid" else "error"
    first_turn = build_turn(is_native, '{"title": "The first attempt", "count": []}', fault=fault)
    with wire.Provider([first_turn, build_turn(is_native)]) as provider:
        options = {"native_output": is_native, "retries": int(cause == "retry")}
        models = [provider.create_model(name, **options) for name in ("anthropic", "openai")]
        events = await collect_events(models)
    [index] = [index for index, event in enumerate(events) if event.type == "retry"]
    assert select_outputs(events[:index])[-1]["title"] == "The first attempt"
    assert_grows_to(outputs := select_outputs(events[index:]), ANSWER)
    assert len(outputs) > 1


async def test_an_answer_with_a_failed_sibling_call_is_discarded_with_a_retry():
    answer = call("final_answer", **ANSWER)
    events = await collect_events(ScriptedModel([call("missing"), answer], answer))
    types = [event.type for event in events if event.type in ("partial_output", "retry")]
    assert [name for name, _ in groupby(types)] == ["partial_output", "retry", "partial_output"]


@pytest.mark.parametrize("item", ['"ab"', "12", "[[[[[[[[]]]]]]]]"])
async def test_the_total_size_of_the_values_is_linear(item):
    total_sizes = []
    for size in (10_000, 40_000):
        text = '{"value":[' + ",".join([item] * (size // (len(item) + 1))) + "]}"
        outputs = select_outputs(await collect_events(DeltaModel(text, 16), list[Any]))
        assert outputs[-1] == json.loads(text)["value"]
        total_sizes.append(sum(len(json.dumps(output)) for output in outputs))
    assert total_sizes[1] < 5 * total_sizes[0]


@on_each_protocol
@on_both_output_modes
async def test_an_output_guard_leaves_only_the_rewritten_answer(protocol, is_native):
    recorder = Recorder()
    extensions = [recorder, lw.Guardrails(output=lw.redact_personal_data)]
    with wire.Provider([build_turn(is_native)]) as provider:
        model = provider.create_model(protocol, native_output=is_native)
        events = await collect_events(model, extensions=extensions)
    expected = [lw.redact_personal_data(ANSWER)]
    assert select_outputs(events) == select_outputs(recorder.events) == expected


@pytest.mark.parametrize(
    "text",
    [
        r'{"value": ["\u0073ecret"]}',
        r'["\u0073ecret"]',
        r'"\u0073ecret"',
        r'```JSON {"value": ["\u0073ecret"]}```',
        r'<think>Hm.</think>{"value": ["\u0073ecret"]}',
        '<think>A secret.</think>{"value": []}',
    ],
)
async def test_an_output_guard_receives_unescaped_text(text):
    guardrails = lw.Guardrails(output=lw.Redactor({"word": "secret"}))
    events = await collect_events(DeltaModel(text), list[str] | str, extensions=[guardrails])
    assert select_outputs(events) == [events[-1].result.output]
    assert "ecret" not in repr(events)

    recorder, guardrails = Recorder(), lw.Guardrails(output=lambda text: "secret" not in text)
    with pytest.raises(lw.Halted, match="blocked"):
        await collect_events(DeltaModel(text), list[str] | str, extensions=[recorder, guardrails])
    assert not select_outputs(recorder.events)


@pytest.mark.parametrize("template", ['{{"value": [{}]}}', "[1, {}, []]"])
async def test_a_duplicate_key_hides_no_text_from_an_output_guard(template):
    model = DeltaModel(template.format('{"a": "secret", "a": ""}'))
    guardrails = lw.Guardrails(output=lambda text: "secret" not in text)
    assert "secret" not in repr(await collect_events(model, list[Any], extensions=[guardrails]))


@on_both_output_modes
async def test_other_guards_and_tracing_do_not_delay_the_answer(is_native):
    guardrails = lw.Guardrails(arguments=lw.redact_secrets, results=lw.redact_secrets)
    with wire.Provider([build_turn(is_native)]) as provider:
        model = provider.create_model(native_output=is_native)
        events = await collect_events(model, extensions=[guardrails, lw.Tracing()])
    assert len(select_outputs(events)) > 1


class TextFilter(lw.Extension):
    async def wrap_model(self, ctx, request, proceed):
        def emit(event):
            if event.type != "text":
                request.emit(event)

        return await proceed(request.replace(emit=emit))


class ContentScreen(lw.Extension):
    screens_content = True


@pytest.mark.parametrize("extension", [TextFilter(), ContentScreen()])
async def test_an_extension_that_filters_text_leaves_only_the_stored_answer(extension):
    with wire.Provider([build_turn(False)]) as provider:
        model = provider.create_model(native_output=False)
        assert select_outputs(await collect_events(model, extensions=[extension])) == [ANSWER]


@pytest.mark.parametrize("guarded_agent", ["router", "specialist"])
async def test_guards_apply_after_a_handoff(guarded_agent):
    extensions = {"router": [], "specialist": []}
    extensions[guarded_agent] = [lw.Guardrails(output=lw.redact_personal_data)]
    specialist = lw.Agent(
        DeltaModel(ANSWER_JSON), name="notes", output_type=Note, extensions=extensions["specialist"]
    )
    events = await collect_events(
        ScriptedModel(call("transfer_to_notes")),
        extensions=[lw.Handoff([specialist]), *extensions["router"]],
    )
    assert select_outputs(events) == [lw.redact_personal_data(ANSWER)]


@pytest.mark.parametrize("is_guarded", [True, False])
async def test_a_sub_agents_values_are_child_events_unless_the_parent_is_guarded(is_guarded):
    child = lw.Agent(DeltaModel(ANSWER_JSON), name="notes", output_type=Note)
    events = await collect_events(
        ScriptedModel(call("notes", task="Write."), "Done."),
        str,
        tools=[child.as_tool()],
        extensions=[lw.Guardrails(output=lw.redact_personal_data)] if is_guarded else [],
    )
    outputs = select_outputs(event.event for event in events if event.type == "child")
    assert outputs[-1:] == ([] if is_guarded else [ANSWER])
    assert not select_outputs(events)
