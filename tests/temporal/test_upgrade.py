"""Workflows and jobs from release 0.1.0 continue after an upgrade.

That release wrote `release_0_1_0.json`, so never regenerate it. It has the history of a paused
workflow, and the rows of five sessions that each call `refund` once and then answer.
"""

import json
from pathlib import Path

import pytest
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer

import loopwright as lw
from loopwright.store import schema
from loopwright.temporal import Fleet
from loopwright.temporal.workflow import SessionWorkflow
from loopwright.testing import ScriptedModel, call
from tests.support.postgres import execute_sql
from tests.support.processes import wait_until
from tests.support.scripts import build_call_script

RECORDING = json.loads(Path(__file__).with_name("release_0_1_0.json").read_text())

RELEASED_TABLE = """
CREATE TABLE lw_jobs (
    session BIGINT PRIMARY KEY REFERENCES lw_sessions (num) ON DELETE CASCADE,
    route TEXT NOT NULL, owner TEXT, key TEXT NOT NULL, fresh BOOLEAN NOT NULL,
    start BIGINT NOT NULL, budget BYTEA NOT NULL, prompt BYTEA, seen BIGINT, at FLOAT8 NOT NULL)
"""


async def test_released_history_replays():
    history = WorkflowHistory.from_json("paused", {"events": RECORDING["events"]})
    replay_result = await Replayer(workflows=[SessionWorkflow]).replay_workflow(history)
    assert replay_result.replay_failure is None


@pytest.mark.temporal
@pytest.mark.postgres
async def test_released_jobs_continue(cluster, refund, refunds, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(schema, "FORMAT", 1)
        patch.setattr(schema, "MIGRATIONS", schema.MIGRATIONS[:1])
        await cluster.store.database.read(lambda tx: None)  # Creates the tables of format 1.
    cluster.store.close()
    execute_sql(cluster.url, RELEASED_TABLE)
    for table in "lw_sessions", "lw_entries", "lw_jobs":
        sql = f"INSERT INTO {table} SELECT * FROM json_populate_recordset(NULL::{table}, %s)"
        rows = [
            {name: value.replace("\\", "\\\\") if name == "data" else value for name, value in row}
            for row in map(dict.items, RECORDING[table])
        ]
        execute_sql(cluster.url, sql, json.dumps(rows))
    # The jobs move to this test's task queue, and are old enough for a worker to signal them.
    execute_sql(cluster.url, "UPDATE lw_jobs SET route = %s, at = 0", f"{cluster.task_queue}/agent")
    model = ScriptedModel(build_call_script(call("refund", usd=5)))
    agent = lw.Agent(model, tools=[refund], store=cluster.url)
    fleet = Fleet(cluster.client, agent, task_queue=cluster.task_queue)

    async with cluster.create_worker(fleet):
        for session in "paused", "limited":
            await cluster.store.decide(session, approve=await cluster.store.pending(session))
        queued_result = await fleet.run("Go", session="queued", user="ua", key="k")
        await fleet.resume("queued", approve=queued_result.pending)
        await wait_until(cluster.has_no_jobs)
    for session in "paused", "decided", "resumed", "queued":
        assert (await fleet.run("Go", session=session, user="ua", key="k")).output == "done"
    with pytest.raises(lw.Halted, match="steps"):
        await fleet.result("limited")
    assert refunds == [5] * 5
