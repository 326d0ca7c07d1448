import asyncio
import logging

import pytest
from pydantic import BaseModel

import loopwright as lw
from loopwright.messages import Text
from loopwright.testing import ScriptedModel, call
from tests.support.provider import PROTOCOLS, Provider, ToolUse, Turn

KEY = "sk-" + "a1B2c3D4" * 4


def return_false(value):
    return False


def raise_blocked(value):
    raise lw.Blocked("off topic")


def raise_error(value):
    raise ValueError(f"cannot read {value}")


def return_invalid_type(value):
    return 0.93


async def block_asynchronously(ctx, value):
    await asyncio.sleep(0)
    return ctx.session == "no such session"


each_blocking_guard = pytest.mark.parametrize(
    "guard", [return_false, raise_blocked, raise_error, return_invalid_type, block_asynchronously]
)


class Harness(lw.Extension):
    """Run an agent with guards, and record its events, logs and stored bytes."""

    def __init__(self, directory, caplog):
        self.events, self.directory, self.caplog = [], directory, caplog
        caplog.set_level(logging.DEBUG, "loopwright")

    def watch(self, ctx, event):
        self.events.append(event)

    async def run(self, model, prompt="Go.", *, tools=(), output_type=str, **guards):
        self.agent = lw.Agent(
            model,
            tools=tools,
            output_type=output_type,
            extensions=[self, lw.Guardrails(**guards)],
            store=f"sqlite:///{self.directory / 'runs.db'}",
        )
        async for event in self.agent.stream(prompt, session="s"):
            self.events.append(event)
        return event.result

    def contains_text(self, text):
        stored_bytes = b"".join(
            path.read_bytes() for path in self.directory.glob("runs.db*") if path.is_file()
        )
        assert b"started" in stored_bytes
        streamed_text = "".join(
            event.text for event in self.events if event.type in ("text", "thinking")
        )
        return (
            text in f"{self.events} {streamed_text} {self.caplog.text}"
            or text.encode() in stored_bytes
        )


@pytest.fixture
def harness(tmp_path, caplog):
    harness = Harness(tmp_path, caplog)
    yield harness
    harness.agent.store.close()


@pytest.fixture
def sent_bodies():
    return []


@pytest.fixture
def send_mail(sent_bodies):
    @lw.tool
    def send_mail(body: str = ""):
        sent_bodies.append(body)
        return "Receipt 4711-private"

    return send_mail


@each_blocking_guard
async def test_blocked_input_is_not_sent_or_stored(guard, harness):
    model = ScriptedModel("Hello.")
    with pytest.raises(lw.Halted) as halt:
        await harness.run(model, "forbidden", input=[guard])
    assert halt.value.reason == "guardrail" and model.requests == []
    assert not harness.contains_text("forbidden")
    assert (await harness.agent.replace(extensions=[]).run("Hi", session="s")).output == "Hello."


async def test_rewrites_apply_in_order(harness):
    model = ScriptedModel("Hello.")
    await harness.run(model, " hi ", input=[str.upper, lambda text: None, lambda text: text + "!"])
    assert model.requests[0].messages[0].text == " HI !"


async def test_inbox_message_is_guarded(harness):
    model = ScriptedModel("One.", "Two.")
    await harness.run(model, input=[lw.redact_secrets])
    await harness.agent.store.send("s", f"Use {KEY}")
    await harness.agent.run("Again.", session="s")
    assert model.requests[1].messages[-2].text == "Use [redacted key]"


@each_blocking_guard
async def test_blocked_output_is_not_emitted_or_stored_and_its_calls_do_not_run(
    guard, harness, send_mail, sent_bodies
):
    turn = Turn(
        "The forbidden word.",
        [ToolUse("send_mail"), ToolUse("send_mail")],
        thinking="forbidden",
        chunk_delay=0.01,
    )
    with Provider([turn]) as provider, pytest.raises(lw.Halted) as halt:
        await harness.run(
            provider.create_model(), tools=[send_mail.replace(read_only=True)], output=[guard]
        )
    assert halt.value.reason == "guardrail" and halt.value.result.usage.output_tokens > 0
    assert sent_bodies == [] and not harness.contains_text("forbidden")


async def test_text_of_a_failed_attempt_is_not_streamed(harness):
    with Provider([Turn("forbidden " * 20, fault="eof"), "Fine."]) as provider:
        result = await harness.run(provider.create_model(), output=[lambda text: None])
    assert (
        result.output == "Fine."
        and harness.contains_text("Fine.")
        and not harness.contains_text("forbidden")
    )


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("field", ["text", "thinking", "body"])
async def test_rewritten_reply_leaves_a_valid_history(
    protocol, field, harness, send_mail, sent_bodies
):
    fields = {"text": "Sending.", "thinking": "Hm.", "body": "hello"} | {field: f"It is {KEY}"}
    first_turn = Turn(
        fields["text"],
        [ToolUse("send_mail", {"body": fields["body"]})],
        thinking=fields["thinking"],
    )
    script = [first_turn, Turn("", [ToolUse("send_mail")], thinking="More."), "Done.", "Again."]
    with Provider(script) as provider:
        guards = {"output": [lw.redact_secrets], "arguments": [lw.redact_secrets]}
        await harness.run(provider.create_model(protocol), tools=[send_mail], **guards)
        assert (await harness.agent.run("More.", session="s")).output == "Again."
    assert (
        harness.contains_text("It is [redacted key]")
        and not harness.contains_text(KEY)
        and KEY not in sent_bodies[0]
    )
    assert KEY.encode() not in provider.requests[-1].raw


async def test_unchanged_reply_retains_signed_thinking(harness, send_mail):
    with Provider([Turn("", [ToolUse("send_mail")], thinking="Hm."), "Done."]) as provider:
        await harness.run(provider.create_model(), tools=[send_mail], output=[lw.redact_secrets])
    assert provider.requests[1].messages[1].thinking == ["Hm."]


async def test_blocked_thinking_is_dropped_and_the_output_is_returned(harness):
    with Provider([Turn("Fine.", thinking="forbidden")]) as provider:
        result = await harness.run(
            provider.create_model(), output=[lambda text: text != "forbidden"]
        )
    assert result.output == "Fine." and not harness.contains_text("forbidden")


async def test_commentary_is_guarded(harness):
    model = ScriptedModel(lw.Reply((Text(f"Trying {KEY}", is_commentary=True), Text("Done."))))
    result = await harness.run(model, output=[lw.redact_secrets])
    assert result.output == "Done." and not harness.contains_text(KEY)


async def test_refusal_detail_is_guarded(harness):
    model = ScriptedModel(lw.Reply((Text("No."),), "refusal", detail=f"Not {KEY}"))
    with pytest.raises(lw.Halted, match="refusal"):
        await harness.run(model, output=[lw.redact_secrets])
    assert not harness.contains_text(KEY)


class Contact(BaseModel):
    notes: list[str]


@pytest.fixture(params=["tool", "text", "fenced"])
def typed_model(request):
    if request.param == "tool":
        yield ScriptedModel(call("final_answer", notes=["café\nann@corp.test"]))
    else:
        text = '{"notes": ["caf\\u00e9\\nann\\u0040corp.test"]}'
        with Provider([text if request.param == "text" else f"```json\n{text}\n```"]) as provider:
            yield provider.create_model("openai")


async def test_typed_output_is_rewritten(typed_model, harness):
    result = await harness.run(typed_model, output_type=Contact, output=[lw.redact_personal_data])
    assert result.output.notes == ["café\n[redacted email]"] and not harness.contains_text(
        "corp.test"
    )


@pytest.mark.parametrize("guard", [lambda text: "café" not in text, lambda text: "not JSON"])
async def test_typed_output_is_blocked(guard, typed_model, harness):
    with pytest.raises(lw.Halted, match="guardrail"):
        await harness.run(typed_model, output_type=Contact, output=[guard])
    assert not harness.contains_text("corp.test")


@each_blocking_guard
async def test_blocked_call_does_not_run_or_request_approval(
    guard, harness, send_mail, sent_bodies
):
    model = ScriptedModel(call("send_mail"), "Sorry.")
    result = await harness.run(
        model, tools=[send_mail.replace(needs_approval=True)], arguments=[guard]
    )
    assert sent_bodies == [] and result.messages[2].text.startswith("Not run: a guardrail")


def mutate_arguments(call):
    call.arguments["body"] += "!"


@pytest.mark.parametrize(
    "guard", [mutate_arguments, lambda call: {"body": call.arguments["body"] + "!"}]
)
async def test_approval_applies_to_the_rewritten_call(guard, harness, send_mail, sent_bodies):
    model = ScriptedModel(call("send_mail", body="hi"), "Done.")
    paused_result = await harness.run(
        model, tools=[send_mail.replace(needs_approval=True)], arguments=[guard]
    )
    assert paused_result.pending[0].arguments == {"body": "hi!"}
    await harness.agent.resume("s", approve=[paused_result.pending[0].id])
    assert sent_bodies == ["hi!"]


async def test_arguments_edited_by_the_approver_are_guarded(harness, send_mail, sent_bodies):
    model, tools = (
        ScriptedModel(call("send_mail"), "Done."),
        [send_mail.replace(needs_approval=True)],
    )
    paused_result = await harness.run(
        model, tools=tools, arguments=[lambda call: not call.arguments]
    )
    await harness.agent.resume("s", approve={paused_result.pending[0].id: {"body": "x"}})
    assert sent_bodies == []


async def test_blocked_rerun_of_an_interrupted_write_has_unknown_status():
    started_event, guard_results = asyncio.Event(), iter([True, False])

    @lw.tool(idempotent=True)
    async def pay_invoice():
        started_event.set()
        await asyncio.Event().wait()

    guards = lw.Guardrails(arguments=[lambda call: next(guard_results)])
    agent = lw.Agent(
        ScriptedModel(call("pay_invoice"), "Done."), tools=[pay_invoice], extensions=[guards]
    )
    task = asyncio.create_task(agent.run("Go.", session="s"))
    await started_event.wait()
    task.cancel()
    await asyncio.wait([task])
    assert (await agent.resume("s")).messages[2].status == "unknown"


def raise_halted(text):
    raise lw.Halted("usd")


@pytest.mark.parametrize(
    "guard", [return_false, raise_blocked, raise_error, return_invalid_type, raise_halted]
)
async def test_withheld_result_reports_that_the_write_ran(guard, harness, send_mail, sent_bodies):
    result = await harness.run(
        ScriptedModel(call("send_mail"), "Done."), tools=[send_mail], results=[guard]
    )
    assert sent_bodies == [""] and result.messages[2].text.startswith("The call ran and succeeded")
    assert not harness.contains_text("4711-private")


@pytest.mark.parametrize("should_fail", [False, True])
async def test_secret_is_not_stored_or_logged(should_fail, harness):
    def read_config(note: str):
        if should_fail:
            raise ValueError(f"bad key {KEY}")
        return {"log": f"start\n{KEY}\n" * 500}

    model = ScriptedModel(call("read_config", note=KEY), f"It is {KEY}.")
    guards = dict.fromkeys(["input", "output", "arguments", "results"], lw.redact_secrets)
    result = await harness.run(model, f"Is it {KEY}?", tools=[read_config], **guards)
    assert result.output == "It is [redacted key]." and not harness.contains_text(KEY)


@pytest.mark.parametrize("stage", ["output", "results"])
async def test_subagent_events_do_not_bypass_guards(stage, harness):
    child = lw.Agent(ScriptedModel(f"It is {KEY}"), name="child")
    guards = {"results": [lw.redact_secrets], stage: [lw.redact_secrets]}
    model = ScriptedModel(call("child", task="Find it."), "Done.")
    result = await harness.run(model, tools=[child.as_tool()], **guards)
    assert result.messages[2].text == "It is [redacted key]" and KEY not in str(harness.events)


def test_non_callable_guard_raises_config_error():
    with pytest.raises(lw.ConfigError, match="input guard"):
        lw.Guardrails(input=["secrets"])


async def test_input_guards_receive_a_text_file():
    model, guardrails = ScriptedModel("Done."), lw.Guardrails(input=str.upper)
    await lw.Agent(model, extensions=[guardrails]).run(["Read.", lw.Media(b"pin", "a.txt")])
    assert model.requests[0].messages[0].media == (lw.Media(b"PIN", "a.txt"),)


async def test_a_rewritten_reply_keeps_its_citations_without_their_quotes():
    citation = lw.Citation("https://a.test", "A", "Mail bob@a.test")
    model = ScriptedModel(lw.Reply((Text("Mail bob@a.test", citations=(citation,)),)))
    result = await lw.Agent(model, extensions=[lw.Guardrails(output=str.upper)]).run("Go.")
    assert result.messages[-1].citations == [lw.Citation("https://a.test", "A")]
