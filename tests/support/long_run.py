"""A long scripted run that reads one log page per step, for tests and benchmarks/long_run.py."""

import gc
import itertools
import random
import time
from typing import NamedTuple

import loopwright as lw
from tests.support.provider import Provider, Turn

VOCABULARY = "order parcel was sent to the depot on time and a driver signed for it after review"
PRICE = lw.Price(input=2, output=10, cache_read=0.2, cache_write=2.5)
PROMPT = "Read every page of the delivery log, and report anything odd."


def generate_text(seed, word_count):
    return " ".join(random.Random(seed).choices(VOCABULARY.split(), k=word_count))


INSTRUCTIONS = generate_text("instructions", 800)


class RunStats(NamedTuple):
    step_count: int
    rejected_count: int
    summary_count: int
    max_request_tokens: int
    cache_read_ratio: float
    """The fraction of all input tokens, summary requests included, that were cache reads."""
    step_cpu_ms: list[float]
    """The mean CPU time of a step, in each fifth of the run."""


def build_script(step_count):
    """Return a script that calls `read_page` on each step, and answers on step `step_count`."""
    page_numbers = itertools.count(1)

    def generate_reply(request):
        if not request.tools:  # A summary request.
            return generate_text(request.index, 400)
        if (page := next(page_numbers)) >= step_count:
            return "Nothing odd."
        calls = [("read_page", {"page": page})]
        return Turn(generate_text(page, 20), calls, thinking=generate_text(-page, 30))

    return generate_reply


def build_agent(model, words_per_page, cpu_times):
    """Return an agent whose tool appends the thread's CPU time to `cpu_times` on each call."""
    page_numbers = [generate_text(page, words_per_page) for page in range(50)]

    @lw.tool(read_only=True)
    async def read_page(page: int) -> str:
        """Read one page of the log."""
        cpu_times.append(time.thread_time())  # This excludes the provider's thread.
        return f"Page {page}: {page_numbers[page % 50]}"

    return lw.Agent(model, instructions=INSTRUCTIONS, tools=[read_page], budget=lw.Budget(None))


async def measure_long_run(protocol, step_count, words_per_page, context_window=16_000):
    cpu_times, request_tokens, generate_reply = [], [], build_script(step_count)

    def handle_request(request):
        request_tokens.append(request.tokens)
        provider.requests[-1] = None  # Retained requests would slow down garbage collection.
        return generate_reply(request)

    gc.collect()
    with Provider(handle_request, window=context_window, cache=True, strict=False) as provider:
        model = provider.create_model(protocol, context_window=context_window, price=PRICE)
        result = await build_agent(model, words_per_page, cpu_times).run(PROMPT)
    steps_per_interval = (len(cpu_times) - 1) // 5
    intervals = itertools.pairwise(cpu_times[::steps_per_interval][:6])
    return RunStats(
        result.steps,
        len(provider.rejected) + provider.overflows,
        len(request_tokens) - result.steps,
        max(request_tokens),
        provider.billed.cache_read / provider.billed.input_tokens,
        [(end - start) / steps_per_interval * 1000 for start, end in intervals],
    )


async def run_sdk_loop(provider, words_per_page):
    """Run a hand-written loop on the official SDK, which sets no cache breakpoints by default."""
    import anthropic

    schema = {"type": "object", "properties": {"page": {"type": "integer"}}, "required": ["page"]}
    tools = [
        {"name": "read_page", "description": "Read a page of the log.", "input_schema": schema}
    ]
    messages = [{"role": "user", "content": PROMPT}]
    async with anthropic.AsyncAnthropic(base_url=provider.url, api_key="none") as client:
        while True:
            reply = await client.messages.create(
                model="claude-sonnet-5-6",
                max_tokens=4096,
                system=INSTRUCTIONS,
                tools=tools,
                messages=messages,
            )
            calls = [block for block in reply.content if block.type == "tool_use"]
            page_numbers = {call.id: call.input["page"] for call in calls}
            if not page_numbers:
                return
            results = [
                {
                    "type": "tool_result",
                    "tool_use_id": call_id,
                    "content": f"Page {page}: {generate_text(page, words_per_page)}",
                }
                for call_id, page in page_numbers.items()
            ]
            messages.append({"role": "assistant", "content": reply.content})
            messages.append({"role": "user", "content": results})


async def compare_costs(step_count, words_per_page):
    """Return the cost in USD of the same run in loopwright and in the hand-written SDK loop."""
    with (
        Provider(build_script(step_count), cache=True) as agent_provider,
        Provider(build_script(step_count), cache=True) as sdk_provider,
    ):
        await build_agent(agent_provider.create_model("anthropic"), words_per_page, []).run(PROMPT)
        await run_sdk_loop(sdk_provider, words_per_page)
    return [
        sum(map(PRICE.cost, provider.usage_records)) for provider in (agent_provider, sdk_provider)
    ]
