"""A table of strings by key, for the state of an evaluation or batch that no session holds."""

from collections.abc import Mapping, Sequence

from loopwright.journal.database import Transaction, batch_parameters
from loopwright.store import Store


def _create_table(tx: Transaction) -> None:
    tx.lock("lw_eval_records")
    tx.execute("CREATE TABLE IF NOT EXISTS lw_eval_records (name TEXT PRIMARY KEY, value TEXT)")


async def load_records(store: Store, keys: Sequence[str]) -> dict[str, str]:
    """Return the value in `store` of each of `keys` that has one."""

    def select_rows(tx: Transaction) -> dict[str, str]:
        sql = "SELECT name, value FROM lw_eval_records WHERE name IN ({})"
        return {
            key: value
            for placeholders, batch in batch_parameters(keys)
            for key, value in tx.execute(sql.format(placeholders), batch).fetchall()
            if value
        }

    return await (await store.prepare_database(_create_table)).read(select_rows)


async def save_records(store: Store, records: Mapping[str, str]) -> None:
    """Write `records` to `store`. An empty value clears its key."""
    sql = (
        "INSERT INTO lw_eval_records (name, value) VALUES (?, ?)"
        " ON CONFLICT (name) DO UPDATE SET value = excluded.value"
    )
    database = await store.prepare_database(_create_table)
    await database.write(lambda tx: tx.executemany(sql, list(records.items())), sync=True)
