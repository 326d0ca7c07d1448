"""The file that caches published prices between commands."""

import json
import os
import zlib
from datetime import UTC, datetime
from pathlib import Path

import pytest

from loopwright.models import price_cache
from loopwright.models.pricing import CatalogKey, find_catalog_entry


def run_command(cli, model="anthropic:claude-sonnet-4-6"):
    """Return the cost of one run in a new process, and whether it imported the catalog."""
    arguments = "run", "hi", "--no-tools", "-m", model, "--usd", "1", "--json"
    with cli.start_process(
        *arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    ) as process:
        stdout, stderr = process.communicate()
    return json.loads(stdout)["cost"], "genai_prices" in stderr


@pytest.fixture
def cache_path(cli):
    return Path(os.environ["LOOPWRIGHT_CACHE"], "prices.json")


def test_a_later_command_has_the_same_cost_without_the_catalog(cli, cache_path):
    cost, has_imported = run_command(cli)
    assert cost and has_imported
    assert run_command(cli) == (cost, False)
    assert "127.0.0.1" not in cache_path.read_text()
    assert run_command(cli, "anthropic:claude-haiku-4-5")[0] < cost


def test_a_damaged_outdated_or_unwritable_cache_is_ignored(cli, cache_path):
    expected = run_command(cli)
    valid_text = cache_path.read_text()
    outdated_cache = json.loads(valid_text)["cache"] | {"signature": "another release"}
    checksum = zlib.crc32(json.dumps(outdated_cache).encode())
    for text in (
        "{",
        json.dumps({"checksum": checksum, "cache": outdated_cache}),
        valid_text.replace('"input":3.', '"input":1.'),
        valid_text.replace('"https:', '"(ttps:'),  # An invalid URL pattern.
    ):
        cache_path.write_text(text)
        assert run_command(cli) == expected
    cache_path.unlink()
    cache_path.mkdir()
    assert run_command(cli) == expected
    assert list(cache_path.parent.iterdir()) == [cache_path]


def test_an_agent_that_imports_the_catalog_bypasses_the_cache(cli, cache_path):
    cli.write_file("updated.py", "import genai_prices\nfrom shop import agent")
    with cli.start_process("run", "updated.py:agent", "hi") as process:
        assert process.communicate()[0] == "echo: hi\n"
    assert not cache_path.exists()


def test_cached_values_follow_dated_and_time_of_day_prices(tmp_path):
    from genai_prices.data import providers

    keys = [
        CatalogKey(entry.id, provider.id)
        for provider in providers
        for entry in provider.models
        if isinstance(entry.prices, list)
    ]
    dates = [(2025, 1, 1, 2), (2025, 1, 1, 18), (2030, 1, 1, 2), (2030, 1, 1, 12), (2025, 6, 1, 2)]
    for index, key in enumerate(keys):
        entry = find_catalog_entry(*key)
        for timestamp in (datetime(*date, tzinfo=UTC).timestamp() for date in dates):
            values = price_cache._find_cached_values(tmp_path / str(index), key, [{}], timestamp)
            assert values == price_cache._build_values(entry, [{}], timestamp), key
