"""Measure a 1,000-step run in a 16,000-token context window, and the cost of a 50-step run.

    python benchmarks/long_run.py [--steps 1000]

The model is the tests' scripted provider, on loopback. It validates requests as real providers do,
counts tokens approximately, and reports any prefix that it has already received as a cache read.

Its cache never expires, so this measures the mechanism and not the quality of summaries. A run has
800 words of instructions, and a step has 50 words of thinking and text and one call. The cached
share is of all input, summaries included. CPU time is the agent's thread's, with compaction and
HTTP.

The 50-step runs do not compact. A million tokens cost $2 as input, $2.50 written to the cache,
$0.20 read from it and $10 as output. The hand-written loop uses Anthropic's SDK without
`cache_control`.
"""

import argparse
import asyncio
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.support.long_run import compare_costs, measure_long_run
from tests.support.provider import PROTOCOLS


async def main(step_count):
    print("protocol     words  rejected  summaries  largest  cached  CPU ms per step, by fifths")
    cases = [(protocol, 200) for protocol in PROTOCOLS] + [("anthropic", 20), ("anthropic", 1000)]
    for protocol, words_per_page in cases:
        stats = await measure_long_run(protocol, step_count, words_per_page)
        assert stats.step_count == step_count
        cpu_ms = " ".join(f"{value:.2f}" for value in stats.step_cpu_ms)
        count_columns = (
            f"{stats.rejected_count:10}{stats.summary_count:11}{stats.max_request_tokens:9}"
        )
        print(
            f"{protocol:12}{words_per_page:6}{count_columns}{stats.cache_read_ratio:8.1%}  {cpu_ms}"
        )
    print("\n50 steps: words per result, loopwright, SDK loop, ratio")
    for words_per_page in (20, 200, 1000):
        agent_usd, sdk_usd = await compare_costs(50, words_per_page)
        print(f"{words_per_page:6}  ${agent_usd:.3f}  ${sdk_usd:.3f}  {agent_usd / sdk_usd:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000, help="at least 7")
    asyncio.run(main(parser.parse_args().steps))
