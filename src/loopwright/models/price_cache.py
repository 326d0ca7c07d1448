"""A model's current published values, and a file that caches them between commands.

Importing genai-prices takes over a quarter of a short command's time. Like bytecode, the file is
valid only for the source files that produced it, and is rebuilt if it is missing or damaged.
"""

import contextlib
import os
import re
import sys
import time
import zlib
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path

import msgspec

from loopwright.errors import ConfigError
from loopwright.models import pricing
from loopwright.models.pricing import CatalogEntry, CatalogKey, Price

type _Conditions = Sequence[Mapping[str, str]]

_cache_path: Path | None = None


class CatalogValues(msgspec.Struct, frozen=True):
    """A model's `context_window`, its `prices` under some conditions, and its `base_rates`."""

    context_window: int | None
    prices: list[Price | None]
    base_rates: dict[str, float]  # By their names in the catalog.


class _CacheItem(msgspec.Struct):
    """The `values` that apply from the Unix time `start` until `end`."""

    values: CatalogValues
    start: float
    end: float


class _Cache(msgspec.Struct):
    """The `items` and each provider's URL pattern, from the source files with `signature`."""

    signature: str
    providers: list[tuple[str, str]]
    items: dict[str, _CacheItem]

    def build_name(self, key: CatalogKey, conditions: _Conditions) -> str:
        """Return the name for `key` and `conditions`. It omits the URL, which may be private."""
        ids = (id for id, pattern in self.providers if re.match(pattern, key.url))
        return msgspec.json.encode((next(ids, key.provider_id), key.model_id, conditions)).decode()


class _CacheFile(msgspec.Struct):
    """An encoded `cache` and its CRC-32 `checksum`, which detects damage that leaves valid JSON."""

    checksum: int
    cache: msgspec.Raw


def enable_cache(path: Path) -> None:
    """Cache catalog values at `path`. Other catalog lookups may then block the event loop once."""
    global _cache_path
    _cache_path = path


def find_catalog_values(key: CatalogKey | None, conditions: _Conditions) -> CatalogValues:
    """Return the current catalog values of `key`, with one price for each of `conditions`."""
    timestamp = time.time()
    # A process that has imported the catalog may also have updated it.
    if key and _cache_path and "genai_prices" not in sys.modules:
        with contextlib.suppress(OSError):
            return _find_cached_values(_cache_path, key, conditions, timestamp)
    return _build_values(key and pricing.find_catalog_entry(*key), conditions, timestamp)


def _build_values(
    entry: CatalogEntry | None, conditions: _Conditions, timestamp: float
) -> CatalogValues:
    if not entry:
        return CatalogValues(None, [None] * len(conditions), {})
    prices = [pricing.get_published_price(entry, timestamp, item) for item in conditions]
    rates = vars(entry.get_prices(datetime.fromtimestamp(timestamp, UTC), {}))
    base_rates = {name: float(getattr(rate, "base", rate)) for name, rate in rates.items() if rate}
    return CatalogValues(entry.context_window, prices, base_rates)


def _find_cached_values(
    path: Path, key: CatalogKey, conditions: _Conditions, timestamp: float
) -> CatalogValues:
    cache = _load_cache(path)
    name = cache.build_name(key, conditions)
    if (item := cache.items.get(name)) and item.start <= timestamp < item.end:
        return item.values
    entry = pricing.find_catalog_entry(*key)
    values = _build_values(entry, conditions, timestamp)
    if (end := _find_next_change(entry, timestamp)) > timestamp:
        cache.items[name] = _CacheItem(values, timestamp, end)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        temporary_path = path.with_suffix(f".{os.getpid()}.tmp")
        try:
            temporary_path.write_bytes(_encode_cache(cache))
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
    return values


def _encode_cache(cache: _Cache) -> bytes:
    data = msgspec.json.encode(cache)
    return msgspec.json.encode(_CacheFile(zlib.crc32(data), msgspec.Raw(data)))


def _load_cache(path: Path) -> _Cache:
    """Return the cache at `path` if it is valid, or else an empty one."""
    signature = _compute_signature()
    with contextlib.suppress(OSError, ValueError, RecursionError, ConfigError):
        file = msgspec.json.decode(path.read_bytes(), type=_CacheFile)
        cache = msgspec.json.decode(file.cache, type=_Cache)
        if cache.signature == signature and zlib.crc32(file.cache) == file.checksum:
            return cache
    from genai_prices.data_snapshot import get_snapshot

    return _Cache(signature, [(item.id, item.api_pattern) for item in get_snapshot().providers], {})


def _compute_signature() -> str:
    """Return the sizes and timestamps of the files that determine the cached values."""
    spec = find_spec("genai_prices")
    data_path = Path((spec and spec.origin) or "").parent / "data.py"
    stats = [os.stat(path) for path in (str(data_path), pricing.__file__, __file__)]
    return str([(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats])


def _find_next_change(entry: CatalogEntry | None, timestamp: float) -> float:
    """Return the earliest Unix time from `timestamp` on at which a price of `entry` may change."""
    prices = entry.prices if entry and isinstance(entry.prices, list) else []
    variants = (entry and entry.price_variants) or []
    changes = [sys.float_info.max]
    constraints = [item.constraint for item in prices] + [item.constraint for item in variants]
    for constraint in filter(None, constraints):
        if not (date := getattr(constraint, "start_date", None)):
            return timestamp  # It depends on the time of day.
        changes.append(datetime(date.year, date.month, date.day, tzinfo=UTC).timestamp())
    return min(change for change in changes if change > timestamp)
