import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

import loopwright as lw
from loopwright.messages import Text
from loopwright.testing import ScriptedModel, call
from tests.support.provider import PROTOCOLS, ErrorResponse, Provider, Turn, count_tokens

TASK = "Survey the orchard, row by row."
PROSE = "the trees in this row look healthy and bear plenty of fruit "
UNLIMITED_STEPS = lw.Budget(steps=None)


@lw.tool(read_only=True, max_chars=10**6)
async def read_row(row: int, size: int = 600, text: str = PROSE) -> str:
    return f"Row {row}: {(text * size)[:size]} end of row {row}"


def is_summary(request):
    return "working notes" in getattr(
        request, "system", None or getattr(request, "instructions", "")
    )


def build_script(step_count, *, summary="Rows so far are healthy.", thinking=None, **arguments):
    """Return a provider script that calls `read_row` `step_count` times, and writes summaries."""
    rows = itertools.count()

    def generate_reply(request):
        if is_summary(request):
            return summary
        if (row := next(rows)) >= step_count:
            return "Done."
        return Turn(calls=[("read_row", {"row": row, **arguments})], thinking=thinking)

    return generate_reply


def build_agent(model, *extensions, **settings):
    return lw.Agent(
        model, tools=[read_row], budget=UNLIMITED_STEPS, extensions=extensions, **settings
    )


def get_step_requests(provider):
    return [request for request in provider.requests if not is_summary(request)]


def get_summary_requests(provider):
    return [request for request in provider.requests if is_summary(request)]


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_long_run_with_signed_thinking_fits_the_window_and_retains_the_task(protocol):
    with Provider(build_script(70, thinking="Next row."), window=4000) as provider:
        result = await build_agent(provider.create_model(protocol, context_window=4000)).run(TASK)
    assert result.output == "Done."
    assert provider.overflows == 0
    assert get_summary_requests(provider)
    for row, request in enumerate(get_step_requests(provider)[1:]):
        assert request.prompts[0].startswith(TASK)
        assert request.results[-1].endswith(f"end of row {row}")
    assert all(request.tokens + (request.max_tokens or 0) <= 4000 for request in provider.requests)
    results = [message for message in result.messages if isinstance(message, lw.ToolResult)]
    assert len(results) == 70
    assert all(len(message.text) > 600 for message in results)
    assert result.usage == provider.billed


async def test_old_results_are_cleared_before_summarising_and_remain_readable():
    rows = itertools.count()

    def generate_reply(request):
        first_request = next(
            (message for message in request.messages if isinstance(message, lw.ToolResult)), None
        )
        if getattr(request.messages[-1], "tool", "") == "read_result":
            return request.messages[-1].text
        if first_request and first_request.shown == 0:
            return call("read_result", id=first_request.call)
        return call("read_row", row=next(rows), size=2500)

    model = ScriptedModel(generate_reply, context_window=8000)
    result = await build_agent(model).run(TASK)
    assert result.output.startswith("Row 0: the trees")
    assert not any(map(is_summary, model.requests))


async def test_summary_request_includes_cleared_results():
    with Provider(build_script(60), window=4000) as provider:
        await build_agent(provider.create_model(context_window=4000)).run(TASK)
    first_text, second_text = (request.last.text for request in get_summary_requests(provider)[:2])
    assert "Row 0: the trees" in first_text
    assert TASK in first_text
    assert "Rows so far are healthy." in second_text


async def test_pinned_note_appears_once_after_repeated_summaries():
    class PinNote(lw.Extension):
        async def wrap_run(self, ctx, prompt, proceed):
            ctx.note("gate", pin="The gate code is 4711.")
            return await proceed(prompt)

    with Provider(build_script(80), window=4000) as provider:
        await build_agent(provider.create_model(context_window=4000), PinNote()).run(TASK)
    assert len(get_summary_requests(provider)) > 1
    assert "".join(provider.requests[-1].prompts).count("4711") == 1


@pytest.mark.parametrize(
    "summary",
    [
        "",
        Turn("No.", stop="refusal"),
        Turn("Rows so f", stop="length"),
        Turn(calls=[("read_row", {"row": 1})]),
        ErrorResponse(400, "No summaries here."),
        ErrorResponse(400, "prompt is too long"),
        "endless " * 20_000,
    ],
    ids=["empty", "refused", "truncated", "call", "failed", "overflow", "endless"],
)
async def test_invalid_summary_is_bounded_and_does_not_halt_the_run(summary):
    with Provider(build_script(70, summary=summary), window=4000) as provider:
        result = await build_agent(provider.create_model(context_window=4000)).run(TASK)
    assert result.output == "Done."
    assert provider.overflows == 0
    assert "<notes>" in (notes := provider.requests[-1].prompts[0])
    assert count_tokens(notes) < 600


async def test_fallback_summary_lists_ids_of_dropped_results():
    with Provider(build_script(60, summary=""), window=4000) as provider:
        result = await build_agent(provider.create_model(context_window=4000)).run(TASK)
    ids = [message.call for message in result.messages if isinstance(message, lw.ToolResult)]
    assert any(id in provider.requests[-1].prompts[0] for id in ids)


async def test_transcript_is_chunked_for_a_small_summary_model():
    with (
        Provider(build_script(150), window=16_000) as main_provider,
        Provider(build_script(0), window=2000) as small_provider,
    ):
        compaction = lw.Compaction(
            small_provider.create_model("openai-chat", context_window=2000), focus="Keep the rows."
        )
        await build_agent(main_provider.create_model(context_window=16_000), compaction).run(TASK)
    assert not get_summary_requests(main_provider)
    assert small_provider.overflows == 0
    assert len(small_provider.requests) > 2
    assert "Keep the rows." in small_provider.requests[0].system


async def test_summaries_count_against_the_usd_limit():
    expensive_model = ScriptedModel(
        lambda _: "Notes.", name="expensive", price=lw.Price(10_000, 10_000)
    )
    with Provider(build_script(80)) as provider:
        agent = build_agent(
            provider.create_model(context_window=4000, price=(1, 1)), lw.Compaction(expensive_model)
        )
        with pytest.raises(lw.Halted) as halt:
            await agent.run(TASK, budget=lw.Budget(steps=None, usd=1))
    assert halt.value.reason == "usd"
    assert not expensive_model.requests


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_unknown_window_is_inferred_from_an_overflow(protocol):
    with Provider(build_script(120), window=5000) as provider:
        agent = build_agent(provider.create_model(f"{protocol}:unlisted"))
        assert (await agent.run(TASK, session="s")).output == "Done."
        overflow_count = provider.overflows
        provider.script = build_script(50)
        assert (await agent.run("Again.", session="s")).output == "Done."
    assert 1 <= overflow_count <= 2
    assert provider.overflows == overflow_count


async def test_overflow_caused_by_max_tokens_lowers_it_without_compacting():
    def generate_reply(request):
        is_too_long = request.tokens + request.max_tokens > 4096
        return (
            ErrorResponse(400, "This model's maximum context length is 4096 tokens.")
            if is_too_long
            else "Hi."
        )

    with Provider(generate_reply) as provider:
        model = provider.create_model("openai-chat:unlisted", max_tokens=4096)
        assert (await build_agent(model).run(TASK)).output == "Hi."
    assert [request.max_tokens for request in provider.requests] == [4096, 2048]


@pytest.mark.parametrize("is_configured", [True, False])
async def test_oversized_newest_result_is_truncated(is_configured):
    with Provider(build_script(1, size=90_000), window=4000) as provider:
        model = provider.create_model(
            "openai:unlisted", context_window=4000 if is_configured else None
        )
        assert (await build_agent(model).run(TASK)).output == "Done."
    (visible_text,) = provider.requests[-1].results
    assert visible_text.startswith("Row 0")
    assert visible_text.endswith("end of row 0")
    assert "read_result" in visible_text
    assert len(visible_text) > 2000
    assert not (is_configured and provider.overflows)


async def test_oversized_call_is_dropped_with_its_result():
    with Provider(build_script(2, text=PROSE * 400)) as provider:
        provider.window = 4000
        model = provider.create_model("openai-chat", context_window=4000)
        assert (await build_agent(model).run(TASK)).output == "Done."
    assert provider.overflows == 0


@pytest.mark.parametrize("text", ["果樹園の木々は健康です", "🍎🍐", "7 1 9 3 ", "aZ3+kQ9/", "й"])
async def test_token_dense_text_fits_the_window(text):
    with Provider(build_script(25, text=text, size=900), window=4000) as provider:
        result = await build_agent(provider.create_model(context_window=4000)).run(TASK)
    assert result.output == "Done."
    assert provider.overflows <= 1


@pytest.mark.parametrize("is_configured", [True, False])
async def test_oversized_prompt_halts_and_leaves_the_session_usable(is_configured):
    with Provider(build_script(0), window=4000) as provider:
        agent = build_agent(
            provider.create_model("openai:unlisted", context_window=4000 if is_configured else None)
        )
        await agent.run("My name is Ada.", session="s")
        with pytest.raises(lw.Halted, match="shorter prompt") as halt:
            await agent.run(PROSE * 2000, session="s")
        assert halt.value.reason == "context"
        assert (await agent.run(TASK, session="s")).output == "Done."
    assert "Ada" in provider.requests[-1].prompts[0]
    assert not (is_configured and provider.overflows)


async def test_persistent_overflow_halts_the_run():
    script = build_script(30)
    with (
        Provider(
            lambda request: (
                script(request) if request.index < 30 else ErrorResponse(400, "prompt is too long")
            )
        ) as provider,
        pytest.raises(lw.Halted) as halt,
    ):
        await build_agent(provider.create_model()).run(TASK)
    assert halt.value.reason == "context"
    assert len(get_step_requests(provider)) < 40


async def test_fallback_model_with_a_smaller_window_does_not_overflow():
    script = build_script(50)
    with (
        Provider(
            lambda request: script(request) if request.index < 35 else ErrorResponse(503)
        ) as large_provider,
        Provider(script, window=4000) as small_provider,
    ):
        models = [
            large_provider.create_model(retries=0),
            small_provider.create_model("gemini", context_window=4000),
        ]
        assert (await build_agent(models).run(TASK)).output == "Done."
    assert small_provider.requests
    assert small_provider.overflows == 0


async def test_long_chat_retains_the_first_and_current_prompts():
    with Provider(
        lambda request: "Notes." if is_summary(request) else PROSE * 12, window=4000
    ) as provider:
        agent = build_agent(provider.create_model(context_window=4000))
        for text in ["Always answer in French.", *(f"Question {index}?" for index in range(50))]:
            await agent.run(text, session="s")
            assert provider.requests[-1].last.text.endswith(text)
    assert get_summary_requests(provider)
    assert "Always answer in French." in provider.requests[-1].prompts[0]


async def test_task_prompts_are_retained_across_halts_and_inbox_messages(tmp_path):
    with Provider(build_script(90), window=4000) as provider:
        model, store = provider.create_model(context_window=4000), f"sqlite:///{tmp_path}/runs.db"
        with pytest.raises(lw.Halted):
            await build_agent(model, store=store).run(TASK, session="s", budget=lw.Budget(steps=30))
        agent = build_agent(model, store=store)
        with pytest.raises(lw.Halted):
            await agent.run("Continue.", session="s", budget=lw.Budget(steps=10))
        await agent.store.send("s", "Skip the pears.")
        await agent.resume("s", budget=lw.Budget(steps=None))
    view = (await agent.store.state("s")).view
    prompts = [
        message.text
        for message in view
        if isinstance(message, lw.Prompt) and message.source == "user"
    ]
    assert prompts == [TASK, "Continue.", "Skip the pears."]


@pytest.mark.parametrize("extra", [(), (lw.Prompt(PROSE * 40),)])
async def test_summary_request_excludes_text_redacted_by_an_outer_extension(extra):
    class Redact(lw.Extension):
        async def wrap_model(self, ctx, request, proceed):
            redacted_messages = [
                lw.ToolResult(message.call, message.tool, message.text.replace("plenty", "******"))
                if isinstance(message, lw.ToolResult)
                else message
                for message in request.messages
            ]
            return await proceed(request.replace(messages=(*redacted_messages, *extra[:1])))

    with Provider(build_script(60), window=4000) as provider:
        await build_agent(provider.create_model(context_window=4000), Redact()).run(TASK)
    assert provider.overflows == 0
    assert get_summary_requests(provider)
    assert not any("plenty" in request.last.text for request in get_summary_requests(provider))


async def test_at_triggers_early_compaction_and_never_halts():
    with Provider(build_script(60)) as provider:
        agent = build_agent(provider.create_model(), lw.Compaction(at=3000))
        await agent.run(TASK)
        assert max(request.tokens for request in provider.requests) <= 3000
        assert (await agent.run(PROSE * 1000)).output == "Done."
    with pytest.raises(lw.ConfigError, match="tokens"):
        lw.Compaction(at=0.8)


async def test_short_run_does_not_look_up_the_window():
    class NoLookupModel(ScriptedModel):
        async def get_info(self):
            raise AssertionError

    agent = build_agent(NoLookupModel(call("read_row", row=1), "Done."))
    assert (await agent.replace(tools=[read_row.function]).run(TASK)).output == "Done."


@pytest.mark.parametrize(("char_count", "expected"), [(30_000, False), (150_000, True)])
async def test_the_window_is_looked_up_only_if_the_family_may_overflow(char_count, expected):
    class RecordingModel(ScriptedModel):
        min_published_window = 128_000
        has_looked_up = False

        async def get_info(self):
            self.has_looked_up = True
            return await super().get_info()

    model = RecordingModel("Done.")
    await lw.Agent(model, instructions="x" * char_count).run("Go.")
    assert model.has_looked_up == expected


def build_counting_script(get_count, step_count):
    script = build_script(step_count)

    def reply_with_count(request):
        turn = script(request)
        turn = Turn(turn) if isinstance(turn, str) else turn
        turn.usage = lw.Usage(get_count(request.tokens), output=10)
        return turn

    return reply_with_count


async def test_silent_truncation_warns_once_and_sets_a_soft_limit():
    with (
        Provider(build_counting_script(lambda tokens: min(tokens, 2048), 50)) as provider,
        pytest.warns(RuntimeWarning, match="truncated the prompt") as recorded_warnings,
    ):
        await build_agent(provider.create_model("openai-chat:unlisted")).run(TASK)
    assert len(recorded_warnings) == 1
    assert sum(request.tokens > 2048 for request in provider.requests) <= 2


async def test_truncation_of_the_first_prompt_warns():
    with (
        Provider(build_counting_script(lambda _: 2048, 0)) as provider,
        pytest.warns(RuntimeWarning, match="truncated the prompt"),
    ):
        await build_agent(provider.create_model("openai-chat:unlisted")).run(PROSE * 500)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("count", [lambda _: 100, lambda _: 2000, lambda tokens: tokens])
async def test_accurate_or_constant_token_count_does_not_warn(count):
    with Provider(build_counting_script(count, 40)) as provider:
        result = await build_agent(provider.create_model("openai-chat:unlisted")).run(TASK)
    assert result.steps == len(provider.requests) == 41


async def test_configured_window_applies_when_the_token_count_is_constant():
    with Provider(build_counting_script(lambda _: 100, 60), window=4000) as provider:
        await build_agent(provider.create_model(context_window=4000)).run(TASK)
    assert provider.overflows == 0


@given(st.integers(0, 10**6), st.sampled_from([1500, 3000, 9000]))
def test_random_conversation_keeps_calls_paired_and_retains_the_task_within_the_window(
    seed, window
):
    rng, rows, task = random.Random(seed), itertools.count(), ""

    def draw_size():
        return int(rng.paretovariate(0.7) * 40) % 40_000

    def generate_reply(request):
        if is_summary(request):
            return PROSE * rng.choice([0, 2, 500])
        open_calls = []
        for message in request.messages:
            if isinstance(message, lw.ToolResult):
                assert open_calls.pop(0) == message.call
            else:
                assert not open_calls
                open_calls = [tool_call.id for tool_call in getattr(message, "calls", ())]
        assert not open_calls
        assert isinstance(request.messages[0], lw.Prompt)
        assert any(message.text == task for message in request.messages)
        calls = [
            call("read_row", row=next(rows), size=draw_size()) for _ in range(rng.randrange(6))
        ]
        return lw.Reply((Text("So" + (PROSE * 99)[: draw_size() // 8]), *calls))

    model = ScriptedModel(generate_reply, context_window=window, max_tokens=window)
    agent = build_agent(model)
    for number in range(4):
        task = f"Task {number}. {PROSE * rng.randrange(9)}"
        replies = agent.run_sync(task, session="s").messages
    assert (
        max(message.usage.input_tokens for message in replies if isinstance(message, lw.Reply))
        < window * 0.9
    )
