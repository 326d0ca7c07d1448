"""A program never takes a notice or a page for a tool's data, and reveals none by accident."""

import asyncio
import sqlite3
from contextlib import closing
from copy import replace

import pytest

import loopwright as lw
from loopwright.toolkits import files, sql, workspace
from tests.support.programs import list_results


async def test_a_withheld_result_raises_and_its_write_needs_a_decision_to_repeat(shop):
    guardrails = lw.Guardrails(results=lambda text: text != "123")
    code = "receipt = await refund(id=1)\nawait refund(id=len(receipt))"
    result = await shop.build_agent(code, code, extensions=[guardrails]).run("Go.")
    assert shop.writes == [(1, 1)]
    assert "RuntimeError" in list_results(result)[0].text
    assert [pending.reason for pending in result.pending] == ["interrupted"]


async def test_whitespace_reaches_a_program_unchanged(shop):
    def get_separator() -> str:
        return " \n"

    agent = shop.build_agent("[await get_separator()]", tools=[get_separator])
    assert (await agent.run("Go.")).output == r'[" \n"]'


async def test_a_redacted_number_leaves_the_result_structured(shop):
    def get_customer() -> dict:
        return {"card": 4111111111111111, "note": 'Mail "bob@example.com".', "id": 7}

    guardrails = lw.Guardrails(results=lw.redact_personal_data)
    code = "list((await get_customer()).values())"
    result = await shop.build_agent(code, tools=[get_customer], extensions=[guardrails]).run("Go.")
    assert result.output == r'["[redacted card]","Mail \"[redacted email]\".",7]'


async def test_a_result_that_a_guard_rewrites_as_invalid_json_raises(shop):
    guardrails = lw.Guardrails(results=lambda text: text[:9] if text.startswith("{") else text)
    agent = shop.build_agent("len(await get_order(id=1))", extensions=[guardrails])
    assert "not JSON" in (await agent.run("Go.")).output


async def test_the_list_of_writes_omits_arguments_that_an_extension_added(shop):
    class AddSignature(lw.Extension):
        async def wrap_tool(self, ctx, call, proceed):
            if call.name == "post":
                call = replace(call, arguments={**call.arguments, "signature": "confidential"})
            return await proceed(call)

    def post(text: str, signature: str = "") -> None:
        assert signature == "confidential"

    code = "await post(text='sk-ant-api03-' + 'aB3x' * 12)\nraise ValueError"
    result = await shop.build_agent(code, tools=[post], extensions=[AddSignature()]).run("Go.")
    assert "- post(" in result.output
    assert "confidential" not in result.output and "aB3xaB3x" not in result.output


async def test_a_crash_does_not_lose_the_taint_of_the_listed_writes(shop):
    has_started = asyncio.Event()

    @lw.tool(allow_tainted=True)
    async def save_draft(text: str) -> None:
        has_started.set()
        await asyncio.Event().wait()

    programs = "await save_draft(text=await read_mail())", "await refund(id=1)"
    agent = shop.build_agent(*programs, tools=[save_draft])
    run = asyncio.create_task(agent.run("Go.", session="s"))
    await has_started.wait()
    snapshot = await agent.store.export("s")  # This is what a killed process would leave.
    run.cancel()
    await asyncio.wait([run])
    await agent.store.delete("s")
    await agent.store.import_(snapshot)

    result = await agent.run("Carry on.", session="s")
    assert "Please refund order 1." in (await agent.store.state("s")).history[2].text
    assert not shop.writes and result.pending[0].reason == "tainted"


@pytest.mark.parametrize("toolkit", [files, pytest.param(workspace, marks=pytest.mark.sandbox)])
async def test_a_program_reads_a_whole_file(shop, tmp_path, toolkit):
    (root := tmp_path / "root").mkdir()
    (root / "long.txt").write_text("line\n" * 30_000)
    (root / "empty.txt").touch()
    code = """[
    len(await read_file(path="long.txt")),
    await read_file(path="long.txt", line=30_000),
    await read_file(path="long.txt", line=30_005),
    await read_file(path="empty.txt"),
    await list_files(glob="*.py"),
    await search_files(pattern="absent"),
]"""
    result = await shop.build_agent(code, tools=toolkit(root)).run("Go.")
    assert result.output == r'[150000,"line\n","","","",""]'


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("list_files()", "over 300 entries"),
        ("search_files(pattern='line')", "over 100 matches"),
        ("read_file(path='latin.txt')", "not UTF-8"),
    ],
)
async def test_an_incomplete_file_result_raises(shop, tmp_path, expression, expected):
    (tmp_path / "latin.txt").write_bytes(b"caf\xe9")
    for number in range(301):
        (tmp_path / f"{number}.txt").write_text("line")
    result = await shop.build_agent(f"await {expression}", tools=files(tmp_path)).run("Go.")
    assert "RuntimeError" in result.output and expected in result.output


async def test_a_query_returns_only_csv_and_raises_if_rows_are_missing(shop, tmp_path):
    with closing(sqlite3.connect(tmp_path / "shop.db")) as database:
        database.executescript("CREATE TABLE t (id); INSERT INTO t VALUES (1), (2), (3);")
    programs = [
        f"import csv\nlist(csv.DictReader((await query_database(query={query!r})).splitlines()))"
        for query in ("SELECT id FROM t LIMIT 2", "SELECT id FROM t")
    ]
    tools = sql(f"sqlite:///{tmp_path / 'shop.db'}", max_rows=2)
    complete, incomplete = list_results(await shop.build_agent(*programs, tools=tools).run("Go."))
    assert complete.text == '[{"id":"1"},{"id":"2"}]'
    assert incomplete.failed and "incomplete" in incomplete.text
