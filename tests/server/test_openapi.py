import asyncio
import os
import subprocess
import sys

from loopwright.server.routes import OPERATIONS
from tests.server.serving import (
    TOKEN,
)

# Most generated requests use an existing session id, so that they do not all return 404.
SCHEMATHESIS_CONFIG = """
[dictionaries.sessions]
values = ["paused", "done"]
[parameters]
"path.session" = { dictionary = "sessions", probability = 0.8 }
"""


async def test_generated_requests_cause_no_server_error_or_schema_violation(
    start_server, shop, tmp_path
):
    client = await start_server(shop.agent, heartbeat_interval=0.01)
    await shop.agent.run("refund", session="paused")
    await shop.agent.run("look", session="done")
    (tmp_path / "schemathesis.toml").write_text(SCHEMATHESIS_CONFIG)
    example_count = os.environ.get("LOOPWRIGHT_TEST_EXAMPLES", "10")
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-c", "from schemathesis.cli import schemathesis; schemathesis()"),
        *("run", f"{client.url}/openapi.json", "-H", f"Authorization: Bearer {TOKEN}"),
        *("--checks", "not_a_server_error,response_schema_conformance", "--phases", "fuzzing"),
        *("--max-examples", example_count, "--seed", "1", "--suppress-health-check", "all"),
        cwd=tmp_path,
        env=os.environ | {"PYTHONUTF8": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    report = (await process.communicate())[0].decode()
    print(report)
    assert process.returncode == 0 and f"Tested: {len(OPERATIONS) + 1}" in report
