import loopwright as lw
from loopwright.journal.entries import Charge

SECONDS_PER_DAY = 86_400


async def test_charges_saved_together_are_summed_by_day_model_and_pool(store):
    usage = lw.Usage(10, output=2)
    writer = await store.open_writer("s", create=True)
    writer.extend(
        [
            Charge("a", usage, 1.0, at=1),
            Charge("b", usage, 2.0, at=2),
            Charge("a", usage, 4.0, at=SECONDS_PER_DAY - 0.001, estimated=True),
            Charge("a", usage, None, at=3),
            Charge("a", usage, 8.0, at=SECONDS_PER_DAY),
            *[Charge("a", usage, 16.0, at=4, pool="inner", other_pools=("outer",))] * 2,
        ]
    )
    await writer.close()
    rows = await store.usage(by=["day", "model", "pool"])
    assert [(row.day, row.model, row.pool, row.usd, row.requests) for row in rows] == [
        ("1970-01-01", "a", "", 5, 3),
        ("1970-01-01", "a", "inner", 32, 2),
        ("1970-01-01", "a", "outer", 32, 2),
        ("1970-01-01", "b", "", 2, 1),
        ("1970-01-02", "a", "", 8, 1),
    ]
    assert (rows[0].estimated, rows[0].unpriced, rows[0].usage) == (4, 1, lw.Usage(30, output=6))
