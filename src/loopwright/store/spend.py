"""Spend and reservations of each user and pool, across runs and processes.

An attempt has one row in `lw_holds`, and then counts once in `lw_spend`, with its first pool.
`lw_pool_holds` and `lw_pool_spend` record its other pools, which only a report by pool reads.
"""

import time
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Literal, NamedTuple

from msgspec import Struct

from loopwright.errors import ConfigError
from loopwright.journal.database import Transaction
from loopwright.journal.entries import Charge, Reservation, generate_id
from loopwright.journal.names import get_tenant, qualify_name, split_name
from loopwright.messages import Usage
from loopwright.store.schema import HAS_TENANT_SQL, build_tenant_prefix_sql

Grouping = Literal["user", "day", "model", "pool", "tenant"]

_GROUP_COLUMNS = {
    "user": "owner",
    "day": "day",
    "model": "model",
    "pool": "pool",
    "tenant": "tenant",
}
_KEY_COLUMNS = "owner, day, model, pool, shard"
_TOKEN_COLUMNS = ["input", "cache_read", "cache_write", "output", "reasoning"]
_SUM_COLUMNS = ["usd", "estimated", "requests", "unpriced", *_TOKEN_COLUMNS]
_ADD_SPEND, _ADD_POOL_SPEND = (
    f"INSERT INTO {table} ({_KEY_COLUMNS}, {', '.join(_SUM_COLUMNS)})"
    f" VALUES (?, ?, ?, ?, ?{', ?' * len(_SUM_COLUMNS)}) ON CONFLICT ({_KEY_COLUMNS}) DO UPDATE"
    f" SET {', '.join(f'{name} = {table}.{name} + excluded.{name}' for name in _SUM_COLUMNS)}"
    for table in ("lw_spend", "lw_pool_spend")
)
_get_token_counts = attrgetter(*_TOKEN_COLUMNS)
_SECONDS_PER_DAY = 86_400
_SHARD_COUNTS = {"sqlite": 1, "postgres": 16}
"""Rows per total. With a single row, concurrent sessions would wait for each other's commits."""


class Spend(Struct, frozen=True):
    """The `requests`, token `usage` and cost in `usd` of one group.

    Each of `user`, `day`, `model`, `pool` and `tenant` is "" if the report is not grouped by it.
    `estimated` is the part of `usd` for attempts that are in progress or reported no usage.
    `unpriced` counts the requests that have no known price, which `usd` omits.
    """

    usd: float
    estimated: float
    requests: int
    unpriced: int
    usage: Usage
    user: str = ""
    day: str = ""
    model: str = ""
    pool: str = ""
    tenant: str = ""


class RemainingBudget(NamedTuple):
    """The `usd` that remains under a shared limit. `reason` and `limit` name it in errors.

    If `has_live_reservations` is true, attempts in progress may still release part of theirs.
    """

    usd: float
    has_live_reservations: bool
    reason: Literal["user_usd", "pool_usd"]
    limit: str


def lock_remaining_budget(
    tx: Transaction,
    user: str | None,
    timestamp: float,
    user_usd_per_day: float | None,
    pool_limits: Mapping[str, float],
) -> RemainingBudget | None:
    """Lock `user_usd_per_day` at `timestamp` and `pool_limits` in `tx`, and return the tightest.

    The lock order, which prevents deadlocks, is `user` and then the pools by name.
    """
    budgets = []
    if user_usd_per_day is not None:
        key, condition = (user, _format_day(timestamp)), "owner = ? AND day = ?"
        tx.lock(repr(key))
        usd, is_live = _sum_usd(tx, f"SELECT usd FROM lw_spend WHERE {condition}", condition, key)
        limit = f"Budget(user_usd_per_day={user_usd_per_day})"
        budgets.append(RemainingBudget(user_usd_per_day - usd, is_live, "user_usd", limit))
    for pool, pool_usd in sorted(pool_limits.items()):
        tx.lock(repr((pool,)))
        usd, is_live = _sum_usd(
            tx,
            "SELECT usd FROM lw_spend WHERE pool = ? AND pool <> ''"  # Matches the partial index.
            " UNION ALL SELECT usd FROM lw_pool_spend WHERE pool = ?",
            "pool = ? OR id IN (SELECT id FROM lw_pool_holds WHERE pool = ?)",
            (pool, pool),
        )
        limit = f"Pool({split_name(pool)[1]!r}, {pool_usd})"
        budgets.append(RemainingBudget(pool_usd - usd, is_live, "pool_usd", limit))
    return min(budgets, default=None)


def _sum_usd(
    tx: Transaction, spend_query: str, reservation_condition: str, parameters: Sequence[object]
) -> tuple[float, bool]:
    """Sum `spend_query` and `reservation_condition`, both with `parameters`, in `tx`.

    Return the USD spent and reserved, and whether a reservation's session is still leased.
    """
    # One statement reads one snapshot, so an attempt that is being charged counts exactly once.
    spent_usd, reserved_usd, live_count = tx.execute(
        f"SELECT (SELECT coalesce(sum(usd), 0) FROM ({spend_query}) AS spend),"
        " coalesce(sum(usd), 0), count((SELECT 1 FROM lw_sessions s WHERE s.num = h.session"
        f" AND s.fence = h.fence AND s.lease > {tx.now}))"
        f" FROM lw_holds h WHERE {reservation_condition}",
        (*parameters, *parameters),
    ).fetchone()
    return spent_usd + reserved_usd, live_count > 0


def insert_reservation(
    tx: Transaction,
    user: str | None,
    reservation: Reservation,
    session_number: int,
    fencing_token: str,
) -> None:
    """Store `reservation` for `user` in `tx`, if `session_number` still has `fencing_token`."""
    values = (user or "", _format_day(reservation.at), reservation.model, reservation.pool)
    tx.execute(
        "INSERT INTO lw_holds (id, session, fence, owner, day, model, pool, usd)"
        " SELECT ?, num, fence, ?, ?, ?, ?, ? FROM lw_sessions WHERE num = ? AND fence = ?",
        (reservation.id, *values, reservation.usd, session_number, fencing_token),
    )
    for pool in reservation.other_pools:
        tx.execute(
            "INSERT INTO lw_pool_holds (id, pool) SELECT id, ? FROM lw_holds WHERE id = ?",
            (pool, reservation.id),
        )


def record_charges(
    tx: Transaction, user: str | None, charges: Iterable[Charge], session_number: int
) -> None:
    """In `tx`, replace `session_number`'s reservations with `charges`, for `user` and its pools."""
    shard = session_number % _SHARD_COUNTS[tx.dialect]
    rows_by_key: dict[tuple[str, ...], list[tuple[float, ...]]] = {}
    for charge in charges:
        if charge.reservation:
            tx.execute("DELETE FROM lw_holds WHERE id = ?", (charge.reservation,))
        if charge.other_pools:
            tx.execute("DELETE FROM lw_pool_holds WHERE id = ?", (charge.reservation,))
        usd, usage = charge.cost or 0.0, charge.usage
        if usd or usage.total_tokens:
            totals = usd, usd if charge.estimated else 0.0, 1, int(charge.cost is None)
            key = _format_day(charge.at), charge.model, charge.pool, *charge.other_pools
            rows_by_key.setdefault(key, []).append(totals + _get_token_counts(usage))
    for (day, model, *pools), rows in rows_by_key.items():
        sums = rows[0] if len(rows) == 1 else [sum(column) for column in zip(*rows, strict=True)]
        for index, pool in enumerate(pools):
            sql = _ADD_POOL_SPEND if index else _ADD_SPEND
            tx.execute(sql, (user or "", day, model, pool, shard, *sums))


def delete_user_spend(tx: Transaction, user: str) -> None:
    """Delete the spend of `user` in `tx`. Rows that count against a pool are anonymized instead."""
    pseudonym = qualify_name(get_tenant(user), generate_id("deleted"))
    for table in ("lw_holds", "lw_spend", "lw_pool_spend"):
        sql = f"UPDATE {table} SET owner = ? WHERE owner = ? AND pool <> ''"
        tx.execute(sql, (pseudonym, user))
        tx.execute(f"DELETE FROM {table} WHERE owner = ?", (user,))


def load_hidden_tokens(tx: Transaction, model: str) -> int:
    """Read in `tx` the token count of the prompt that a gateway adds to `model`, or 0."""
    row = tx.execute("SELECT tokens FROM lw_hidden_prompts WHERE model = ?", (model,)).fetchone()
    return row[0] if row else 0


def save_hidden_tokens(tx: Transaction, model: str, tokens: int) -> None:
    """In `tx`, increase the value of `load_hidden_tokens` for `model` to at least `tokens`."""
    tx.execute(
        "INSERT INTO lw_hidden_prompts (model, tokens) VALUES (?, ?) ON CONFLICT (model)"
        " DO UPDATE SET tokens = excluded.tokens WHERE lw_hidden_prompts.tokens < excluded.tokens",
        (model, tokens),
    )


def build_usage_report(
    tx: Transaction, by: Sequence[Grouping], user: str | None, since: str, tenant: str | None
) -> list[Spend]:
    """Read in `tx` the spend from the UTC day `since`, grouped by `by`, of `user` and `tenant`."""
    if not by or not set(by) <= _GROUP_COLUMNS.keys():
        choices = ", ".join(_GROUP_COLUMNS)
        raise ConfigError(f"Group usage by one or more of {choices}, got by={by!r}.")
    columns = ", ".join(_GROUP_COLUMNS[name] for name in by)
    filters = {"day >= ?": since, "owner = ?": user, "tenant = ?": qualify_name(tenant, "") or None}
    filters = {sql: value for sql, value in filters.items() if value is not None}
    totals, reserved_totals = ", ".join(_SUM_COLUMNS), "usd, usd, 1, 0, 0, 0, 0, 0, 0"
    sources = [
        f"SELECT owner, day, model, pool, {totals} FROM lw_spend",
        f"SELECT owner, day, model, pool, {reserved_totals} FROM lw_holds",
    ]
    if "pool" in by:
        sources += [
            f"SELECT owner, day, model, pool, {totals} FROM lw_pool_spend",
            f"SELECT owner, day, model, p.pool, {reserved_totals} FROM lw_holds h"
            " JOIN lw_pool_holds p ON p.id = h.id",
        ]
    rows = tx.execute(
        f"SELECT {', '.join(f'sum({name})' for name in _SUM_COLUMNS)}, {columns} FROM (SELECT *,"
        f" CASE WHEN {HAS_TENANT_SQL} THEN {build_tenant_prefix_sql(tx)} ELSE '' END AS tenant"
        f" FROM ({' UNION ALL '.join(sources)}) AS sources) AS spend"
        f" WHERE {' AND '.join(filters)} GROUP BY {columns}",
        list(filters.values()),
    ).fetchall()
    rows.sort(key=lambda row: row[len(_SUM_COLUMNS) :])  # Independent of the database's collation.
    report = []
    for usd, estimated_usd, requests, unpriced_count, *other_columns in rows:
        usage = Usage(**dict(zip(_TOKEN_COLUMNS, map(int, other_columns), strict=False)))
        group = dict(zip(by, other_columns[len(_TOKEN_COLUMNS) :], strict=True))
        group["tenant"] = get_tenant(group.get("tenant")) or ""
        report.append(Spend(usd, estimated_usd, int(requests), int(unpriced_count), usage, **group))
    return report


def _format_day(timestamp: float) -> str:
    return _format_day_number(timestamp // _SECONDS_PER_DAY)


@lru_cache(maxsize=2)
def _format_day_number(day_number: float) -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(day_number * _SECONDS_PER_DAY))
