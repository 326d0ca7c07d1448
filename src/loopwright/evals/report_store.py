"""The reports of the latest evaluations, in the store that holds their trials."""

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from loopwright.evals.report import CaseResult, Report
from loopwright.journal.database import Transaction, register_user_table
from loopwright.journal.entries import generate_id, now
from loopwright.store import Store

MAX_STORED_REPORTS = 200


class StoredReport(Struct, frozen=True):
    """The `report` on `case_count` cases of the evaluation `name`, stored under `id` at `created`.

    In a list, `report` has no `cases`.
    """

    id: str
    name: str | None
    created: float
    case_count: int
    report: Report


def _create_tables(tx: Transaction) -> None:
    tx.lock("lw_eval_reports")
    tx.execute(
        "CREATE TABLE IF NOT EXISTS lw_eval_reports"
        " (id TEXT PRIMARY KEY, serial BIGINT NOT NULL, data TEXT NOT NULL)"
    )
    # A trial has its own row, so that its answer is deleted with its session or its user.
    tx.execute(
        "CREATE TABLE IF NOT EXISTS lw_eval_trials (report TEXT, position BIGINT, owner TEXT,"
        " session TEXT, data TEXT NOT NULL, PRIMARY KEY (report, position))"
    )
    tx.execute("CREATE INDEX IF NOT EXISTS lw_eval_trials_session ON lw_eval_trials (session)")
    register_user_table(tx, "lw_eval_trials", "owner", "session")


async def save_report(
    store: Store, report: Report, name: str | None, users: list[str | None]
) -> None:
    """Write the `report` of the evaluation `name` to `store`. `users` has each case's user."""
    id, totals = generate_id("report"), replace(report, cases=[])
    summary = StoredReport(id, name, now(), len(report.cases), totals)

    def insert_rows(tx: Transaction) -> None:
        tx.lock("lw_eval_reports")
        serial = tx.execute("SELECT coalesce(max(serial), 0) FROM lw_eval_reports").fetchone()[0]
        row = id, serial + 1, msgspec.json.encode(summary).decode()
        tx.execute("INSERT INTO lw_eval_reports VALUES (?, ?, ?)", row)
        trials = (
            (user, trial.session, msgspec.json.encode(replace(case, trials=[trial])).decode())
            for case, user in zip(report.cases, users, strict=True)
            for trial in case.trials
        )
        trial_rows = [(id, index, *trial) for index, trial in enumerate(trials)]
        tx.executemany("INSERT INTO lw_eval_trials VALUES (?, ?, ?, ?, ?)", trial_rows)
        expired_sql = "FROM lw_eval_reports WHERE serial <= ?"
        cutoff = (serial + 1 - MAX_STORED_REPORTS,)
        tx.execute(f"DELETE FROM lw_eval_trials WHERE report IN (SELECT id {expired_sql})", cutoff)
        tx.execute(f"DELETE {expired_sql}", cutoff)

    await (await store.prepare_database(_create_tables)).write(insert_rows, sync=True)


async def list_reports(store: Store) -> list[StoredReport]:
    """Return the reports in `store` without their cases, latest first."""

    def select_rows(tx: Transaction) -> list[StoredReport]:
        if not tx.has_table("lw_eval_reports"):
            return []
        rows = tx.execute("SELECT data FROM lw_eval_reports ORDER BY serial DESC").fetchall()
        return [msgspec.json.decode(data, type=StoredReport) for (data,) in rows]

    return await store.database.read(select_rows)


async def load_report(store: Store, id: str) -> StoredReport | None:
    """Return the report `id` in `store`, without the trials that were deleted, or None."""

    def select_rows(tx: Transaction) -> StoredReport | None:
        sql = "SELECT data FROM lw_eval_reports WHERE id = ?"
        if not (tx.has_table("lw_eval_reports") and (row := tx.execute(sql, (id,)).fetchone())):
            return None
        summary = msgspec.json.decode(row[0], type=StoredReport)
        rows = tx.execute(
            "SELECT data FROM lw_eval_trials WHERE report = ? ORDER BY position", (id,)
        )
        cases: dict[str, CaseResult] = {}
        for (data,) in rows.fetchall():
            case = msgspec.json.decode(data, type=CaseResult)
            cases.setdefault(case.key, replace(case, trials=[])).trials.extend(case.trials)
        report = replace(summary.report, cases=list(cases.values()))
        return replace(summary, report=report)

    return await store.database.read(select_rows)
