"""Measure the quality and the latency of memory search.

    python benchmarks/recall.py quality DIRECTORY [--split tuning]
    python benchmarks/recall.py speed [memory] [sqlite] [POSTGRES_URL] [--size 100000]

Both need the `memory` extra, and Python 3.14 for local embeddings.

`quality` uses the memory cases of the Berkeley Function Calling Leaderboard. DIRECTORY is the
`data` directory of the bfcl-eval package. Each sentence from a scenario's user is one memory. A
question is a hit if the search returns BFCL's source sentence. Two scenarios are the tuning split,
and three are held out. False positives are measured with BFCL's `simple_python` prompts.

`speed` fills stores with sentences of random words whose frequencies follow Zipf's law. Their
vectors are sums of random word vectors, because the model would take minutes to embed them. Each
query's time does include one call to the real model. POSTGRES_URL must name an empty database.
"""

import argparse
import asyncio
import itertools
import json
import random
import re
import statistics
import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np

import loopwright as lw

TUNING_SCENARIOS = ("customer", "notetaker")
VOCABULARY = [f"w{index}x" for index in range(30_000)]
# Stop words are not indexed, so the distribution starts at rank 30.
CUMULATIVE_WEIGHTS = list(itertools.accumulate(1 / (rank + 30) for rank in range(len(VOCABULARY))))


def read_jsonl(directory, pattern):
    (file,) = Path(directory).glob(pattern)
    return [json.loads(line) for line in file.read_text(encoding="utf-8").splitlines()]


def get_user_messages(case):
    messages = itertools.chain.from_iterable(case["question"])
    return [message["content"] for message in messages if message["role"] == "user"]


def find_source_sentences(source_text, sentences):
    """Return the `sentences` that share the most bigrams with the inexact `source_text`."""

    def extract_bigrams(text):
        return set(itertools.pairwise(re.findall(r"\w+", text.lower())))

    source_bigrams = extract_bigrams(source_text)
    overlaps = {text: len(source_bigrams & extract_bigrams(text)) for text in sentences}
    max_overlap = max(overlaps.values())
    return {text for text, overlap in overlaps.items() if overlap == max_overlap}


def load_sentences(directory, scenario):
    """Return the distinct sentences from the user of `scenario`, in order."""
    cases = read_jsonl(directory, f"memory_prereq_conversation/memory_{scenario}.json")
    text = "\n".join(message for case in cases for message in get_user_messages(case))
    return list(dict.fromkeys(filter(None, map(str.strip, re.split(r"(?<=[.!?]) |\n", text)))))


async def measure_quality(options):
    directory, is_tuning = options.directory, options.split == "tuning"
    questions_by_user = defaultdict(list)
    answers = read_jsonl(directory, "possible_answer/BFCL_v?_memory.json")
    for case, answer in zip(read_jsonl(directory, "BFCL_v?_memory.json"), answers, strict=True):
        if (case["scenario"] in TUNING_SCENARIOS) == is_tuning:
            question = get_user_messages(case)[0]
            questions_by_user[case["scenario"]].append((question, answer["source"]))
    unrelated_cases = read_jsonl(directory, "BFCL_v?_simple_python.json")[is_tuning::8]

    for embeddings in (None, "local"):
        store, hits_by_metric, memory_count = lw.open_store(), defaultdict(list), 0
        for user, questions in questions_by_user.items():
            memories = lw.Memories(store, user=user, embeddings=embeddings)
            sentences = load_sentences(directory, user)
            memory_count += len(sentences)
            for sentence in sentences:
                await memories.add(sentence)
            for question, source_text in questions:
                expected = find_source_sentences(source_text, sentences)
                for metric, strict in (("recall@5", False), ("automatic recall@5", True)):
                    matches = await memories.search(question, strict=strict)
                    hits_by_metric[metric].append(any(match.text in expected for match in matches))
            for case in unrelated_cases:
                matches = await memories.search(get_user_messages(case)[0], strict=True)
                hits_by_metric["unrelated prompts with any match"].append(bool(matches))
        method = "Hybrid" if embeddings else "Keyword"
        print(f"{method}, {memory_count} memories of {len(questions_by_user)} users")
        for metric, hits in hits_by_metric.items():
            print(f"  {metric}: {statistics.mean(hits):.1%} of {len(hits)}")


async def call_local_model():
    await lw.embeddings("local").embed([" dog" * 12], query=True, ctx=None)


class WordSumEmbeddings(lw.Embeddings):
    """Embed a text as the sum of random word vectors. A query also calls the real model."""

    def __init__(self):
        self.word_vectors = np.random.default_rng(0).standard_normal(
            (len(VOCABULARY), 384), np.float32
        )

    async def embed(self, texts, *, query, ctx):
        if query:
            await call_local_model()
        word_ids = [list(map(int, re.findall(r"w(\d+)x", text))) or [len(text)] for text in texts]
        return [self.word_vectors[ids].sum(axis=0) for ids in word_ids]


async def measure_store(url, memory_count, user_count):
    store, model, rng = lw.open_store(url), WordSumEmbeddings(), random.Random(0)
    sample_words = partial(rng.choices, VOCABULARY, cum_weights=CUMULATIVE_WEIGHTS)
    facts_by_user = {
        f"user-{index}": [
            f"The user {' '.join(sample_words(k=8))}." for _ in range(memory_count // user_count)
        ]
        for index in range(user_count)
    }
    for user, facts in facts_by_user.items():
        memories = lw.Memories(store, user=user, embeddings=None)
        for fact in facts:
            await memories.add(fact)
        await lw.Memories(store, user=user, embeddings=model).reindex()

    for embeddings, word_count in itertools.product((None, model), (6, 40)):
        wall_ms, cpu_ms, hits = [], [], []
        for user in rng.choices(list(facts_by_user), k=100):
            fact = rng.choice(facts_by_user[user])
            fact_words = rng.sample(re.findall(r"w\d+x", fact), 4)
            query = " ".join(["user", *fact_words, *sample_words(k=word_count - 5)])
            wall_start, cpu_start = time.perf_counter(), time.process_time()
            matches = await lw.Memories(store, user=user, embeddings=embeddings).search(query)
            wall_ms.append((time.perf_counter() - wall_start) * 1000)
            cpu_ms.append((time.process_time() - cpu_start) * 1000)
            hits.append(any(match.text == fact for match in matches))
        print(
            f"{str(url or 'memory').partition(':')[0]:10} {user_count:5} users  "
            f"{'hybrid' if embeddings else 'keyword':7} {word_count:2} words  "
            f"median {statistics.median(wall_ms):5.1f} ms  p95 {sorted(wall_ms)[94]:5.1f} ms  "
            f"client CPU {statistics.median(cpu_ms):5.1f} ms  "
            f"first {wall_ms[0]:4.0f} ms  recall {statistics.mean(hits):.0%}",
            flush=True,
        )
    for user in facts_by_user:
        await store.delete_user(user)
    store.close()


async def measure_speed(options):
    await call_local_model()  # A warm-up, so that loading the model is not timed.
    with tempfile.TemporaryDirectory() as directory:
        urls = {"memory": None, "sqlite": f"sqlite:///{directory}/runs.db"}
        for name, user_count in itertools.product(options.stores or urls, options.users):
            await measure_store(urls.get(name, name), options.size, user_count)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    subparsers = parser.add_subparsers(required=True)
    command = subparsers.add_parser("quality")
    command.set_defaults(measure=measure_quality)
    command.add_argument("directory")
    command.add_argument("--split", choices=["tuning", "held-out"], default="held-out")
    command = subparsers.add_parser("speed")
    command.set_defaults(measure=measure_speed)
    command.add_argument("stores", nargs="*")
    command.add_argument("--size", type=int, default=100_000)
    command.add_argument("--users", type=int, nargs="+", default=[1, 1000])
    options = parser.parse_args()
    asyncio.run(options.measure(options))
