"""End-to-end tests of the real embedded model. They check values, not wording."""

import json
import re
import runpy
from datetime import UTC, date, datetime, time, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest

import loopwright as lw
from loopwright.models.local.server import get_server
from loopwright.models.providers import PROVIDERS

# The first test may have to download and build the model.
pytestmark = [pytest.mark.local_model, pytest.mark.timeout(1800)]

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.fixture(autouse=True)
def freeze_time(time_machine):
    """The clock's results are part of the prompt, so a fixed time makes replies repeatable."""
    time_machine.move_to(datetime(2031, 3, 14, 9, 26, 53, tzinfo=UTC), tick=False)


@pytest.fixture
def load_example(monkeypatch):
    for provider in PROVIDERS.values():
        for key in provider.key_variables:
            monkeypatch.delenv(key, raising=False)
    return lambda name: runpy.run_path(str(EXAMPLES / f"{name}.py"))["agent"]


def get_calls(result):
    return [call for reply in result.messages if type(reply) is lw.Reply for call in reply.calls]


def get_tool_results(result):
    return [message.text for message in result.messages if type(message) is lw.ToolResult]


async def test_each_part_of_a_question_gets_its_own_call(load_example):
    day = date.today() + timedelta(30)
    question = (
        f"What's the current time in Sydney, and how many hours until {day:%B %d, %Y} in Tokyo?"
    )
    events = [event async for event in load_example("time_zones").stream(question)]
    result = events[-1].result

    first_call, second_call, *_ = get_calls(result)  # After a retry, it may repeat a call.
    assert (first_call.name, second_call.name) == ("get_current_time", "hours_between")
    assert "Australia/Sydney" in get_tool_results(result)[0]
    now = datetime.fromisoformat(json.loads(get_tool_results(result)[0])["time"])
    hours = (datetime.combine(day, time(), ZoneInfo("Asia/Tokyo")) - now) / timedelta(hours=1)
    assert float(get_tool_results(result)[1]) == pytest.approx(hours, abs=0.03)
    pattern = r"([\d.]+) hours(?: and (\d+) minutes)?"
    stated_hours, stated_minutes = re.findall(pattern, result.output.replace(",", ""))[0]
    assert float(stated_hours) + int(stated_minutes or 0) / 60 == pytest.approx(hours, abs=0.1)
    assert f"{now:%H:%M}" in result.output or f"{now:%I:%M}".lstrip("0") in result.output
    assert "".join(event.text for event in events if event.type == "text").endswith(result.output)
    assert result.cost == 0


async def test_morning_or_evening_is_read_from_the_clock(load_example):
    result = await load_example("time_zones").run("Is it morning or evening in Tokyo?")
    assert [call.name for call in get_calls(result)] == ["get_current_time"]
    assert "Asia/Tokyo" in get_tool_results(result)[0]
    time_text, period = re.search(
        r"(\d+:\d\d [AP]M) on \w+ (\w+)", get_tool_results(result)[0]
    ).groups()
    assert period in result.output.lower() or time_text in result.output


async def test_weather_question_is_answered_from_the_tool_result(load_example):
    result = await load_example("weather").run("Do I need an umbrella in London today?")
    assert [call.name for call in get_calls(result)] == ["get_weather"]
    assert "London: steady rain" in get_tool_results(result)[0]
    assert "umbrella" in result.output and not re.search(r"(not|n't) need", result.output)


@pytest.mark.parametrize(
    ("provider", "path"), [("anthropic", ""), ("openai-chat", "/v1"), ("openai", "/v1")]
)
async def test_a_run_with_a_tool_completes_on_each_protocol_of_llama_cpp(
    provider, path, monkeypatch
):
    def get_door_code(room: str) -> int:
        """Get the door code of a room."""
        return 7319

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server = get_server()
    model = lw.model(
        f"{provider}:smollm3",
        base_url=server.url + path,
        api_key=server.api_key,
        max_tokens=100,
        extra={"temperature": 0},
    )
    agent = lw.Agent(model, instructions="Look things up with the tools.", tools=[get_door_code])
    result = await agent.run("Get the door code of the room named attic.")
    assert [(call.name, call.arguments) for call in get_calls(result)] == [
        ("get_door_code", {"room": "attic"})
    ]
    assert "7319" in result.output
    assert result.usage.input_tokens > result.usage.output_tokens > 0
