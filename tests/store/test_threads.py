"""Thread primitives after a fork, and under gevent."""

import asyncio
import multiprocessing
import os
import subprocess
import sys

import pytest

from loopwright.threads import KeyedSemaphore


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
def test_forked_child_can_acquire_a_key_that_its_parent_holds():
    semaphore = KeyedSemaphore()
    asyncio.run(semaphore.acquire("inherited"))
    asyncio.run(semaphore.acquire("released"))

    def run_in_child():
        semaphore.release("released")
        asyncio.run(asyncio.wait_for(semaphore.acquire("inherited"), 30))

    process = multiprocessing.get_context("fork").Process(target=run_in_child)
    process.start()
    process.join()

    assert process.exitcode == 0
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(semaphore.acquire("inherited"), 0.01))


PATCH_STATEMENT = "from gevent import monkey; monkey.patch_all()"
CREATE_AGENT_STATEMENT = """
import asyncio, loopwright as lw, loopwright.testing as testing
agent = lw.Agent(testing.ScriptedModel(lambda request: "Done."), store="runs.db")
"""


@pytest.mark.parametrize("call", ["agent.run_sync('Hi')", "asyncio.run(agent.run('Hi'))"])
@pytest.mark.parametrize(
    "setup",
    [
        pytest.param([PATCH_STATEMENT, CREATE_AGENT_STATEMENT], id="before import"),
        pytest.param([CREATE_AGENT_STATEMENT, PATCH_STATEMENT], id="after import"),
        pytest.param(
            [CREATE_AGENT_STATEMENT, "agent.run_sync('Hi')", PATCH_STATEMENT], id="after a run"
        ),
        pytest.param(
            [CREATE_AGENT_STATEMENT, PATCH_STATEMENT.replace("()", "(thread=False)")],
            id="except threads",
        ),
    ],
)
def test_gevent_patching_raises_config_error(tmp_path, setup, call):
    command = [sys.executable, "-c", "\n".join([*setup, call])]

    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)

    assert "ConfigError: loopwright needs native threads" in process.stderr
    assert "never awaited" not in process.stderr
