"""Each program in docs/recipes.md runs in its real framework, against the scripted provider."""

import contextlib
import os
import re
import signal
import socket
import sqlite3
import subprocess
import sys
from pathlib import Path

import httpx2
import kombu
import pytest
from jupyter_client.manager import start_new_kernel

from tests.support.provider import ErrorResponse, Provider, Turn, call

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="The servers need fork.")

PAGE = (Path(__file__).parent.parent / "docs/recipes.md").read_text("utf-8")
PROGRAMS = dict(re.findall(r'^```python title="(.+?)"\n(.*?)^```', PAGE, re.DOTALL | re.MULTILINE))
ANSWER = "Order 17 of ann has shipped."


def build_script(tool, **arguments):
    return lambda request: request.results[-1] if request.results else call(tool, **arguments)


@pytest.fixture
def provider(tmp_path, monkeypatch):
    """Write the programs to the working directory, and direct their model to a provider."""
    monkeypatch.chdir(tmp_path)
    for name, program in PROGRAMS.items():
        Path(name).write_text(program, "utf-8")
    with Provider(build_script("lookup", order="17")) as provider:
        for name, value in provider.get_environment().items():
            monkeypatch.setenv(name, value)
        yield provider


def run_python(*arguments):
    subprocess.run([sys.executable, *arguments], check=True, timeout=60)


@contextlib.contextmanager
def start_module(command, **options):
    arguments = [sys.executable, "-m", *command.split()]
    with subprocess.Popen(arguments, process_group=0, **options) as process:
        try:
            yield
        finally:
            os.killpg(process.pid, signal.SIGKILL)  # A graceful shutdown takes seconds.


@contextlib.contextmanager
def start_server(command):
    """Yield a client of the server `command`. Its socket listens before the server has started."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fd, url = listener.fileno(), f"http://127.0.0.1:{listener.getsockname()[1]}"
        is_gunicorn = command.startswith("gunicorn")
        options = f"--bind fd://{fd} --no-control-socket" if is_gunicorn else f"--fd {fd}"
        with (
            start_module(f"{command} {options}", pass_fds=[fd]),
            httpx2.Client(base_url=url, headers={"X-User": "ann"}, timeout=60) as client,
        ):
            yield client


def assert_answers_and_streams(client):
    assert client.post("/ask", json={"prompt": "Where is 17?"}).json() == {"answer": ANSWER}
    with client.stream("POST", "/stream", json={"prompt": "Where is 17?"}) as response:
        assert response.headers["Transfer-Encoding"] == "chunked"
        assert "".join(response.iter_text()) == ANSWER


def test_fastapi(provider):
    with start_server("uvicorn fastapi_app:app") as client:
        assert_answers_and_streams(client)


def test_flask_under_gunicorn_after_a_run_in_the_master_process(provider):
    Path("warm.py").write_text("from flask_app import agent, app\nagent.run_sync('Go.')")
    with start_server("gunicorn --preload --workers 2 --threads 8 warm:app") as client:
        assert_answers_and_streams(client)
        assert client.get("/sessions").json() == ["done", "done"]


DJANGO_SETUP = """
from django_app import *
execute_from_command_line(["", "migrate", "--verbosity=0"])
bob = User(username="bob", is_staff=True, is_superuser=True)
User.objects.bulk_create([User(username="ann"), bob])
"""


def test_a_django_async_view_under_wsgi_and_asgi(provider):
    run_python("-c", DJANGO_SETUP)
    with (
        start_server("gunicorn django_app:wsgi") as wsgi_client,
        start_server("uvicorn django_app:asgi") as asgi_client,
        contextlib.closing(sqlite3.connect("site.db")) as database,
    ):
        for client in (wsgi_client, asgi_client):
            email, data = f"{os.urandom(4).hex()}@example.test", {"prompt": "Change it."}
            provider.script = build_script("change_email", email=email)
            assert client.post("/ask", data=data).json() == {"answer": "Changed."}
            response = client.post("/ask", data=data, headers={"X-User": "bob"})
            assert response.json() == {"pending": ["change_email"]}
            rows = database.execute("SELECT email FROM auth_user ORDER BY username").fetchall()
            assert rows == [(email,), ("",)]


@pytest.mark.parametrize("command", ["gunicorn django_app:wsgi", "uvicorn django_app:asgi"])
@pytest.mark.parametrize(("decision", "expected_email"), [("approve", "b@x.test"), ("deny", "")])
def test_django_chat_keeps_a_call_pending_until_its_review(
    provider, command, decision, expected_email
):
    run_python("-c", DJANGO_SETUP)
    provider.script = [call("change_email", email="b@x.test"), "In review.", "Decided."]
    with start_server(command) as client:
        assert client.get("/review").status_code == 403
        client.headers["X-User"] = "bob"
        assert client.get("/chat").status_code == 404
        assert client.post("/chat", data={"prompt": "Go."}).json() == {"pending": ["change_email"]}
        assert client.post("/chat", data={"prompt": "News?"}).json() == {"answer": "In review."}
        [pending] = client.get("/review").json()["pending"]
        data = {"session": pending["session"], "id": pending["id"], "decision": decision}
        assert client.post("/review", data=data).json() == {"answer": "Decided."}
        assert client.post("/review", data=data).status_code == 409
        assert client.get("/chat").json()["messages"] == ["Go.", "News?", "In review.", "Decided."]
    with contextlib.closing(sqlite3.connect("site.db")) as database:
        rows = database.execute("SELECT email FROM auth_user ORDER BY username").fetchall()
    assert rows == [("",), (expected_email,)]


DJANGO_THREAD_CHECK = """
from django.db import connections
from django.utils import timezone
from loopwright.testing import ScriptedModel, call

observations = []

def count_users():
    observations.append((connections["default"], timezone.get_current_timezone_name()))
    return User.objects.count() - 2

async def get_zone():
    return timezone.get_current_timezone_name()

tool = lw.tool(count_users, needs_approval=count_users)
model = ScriptedModel(call(tool), call(get_zone), lambda request: request.messages[-1].text)
with timezone.override("Asia/Tokyo"):
    assert lw.Agent(model, tools=[tool, get_zone]).run_sync("Go.").output == "Asia/Tokyo"
assert [(wrapper.connection, zone) for wrapper, zone in observations] == [(None, "Asia/Tokyo")] * 2
"""


def test_worker_threads_keep_djangos_context_and_close_its_connections(provider):
    run_python("-c", DJANGO_SETUP + DJANGO_THREAD_CHECK)


CELERY_CLIENT = """
from celery_app import answer_ticket
for _ in range(2):  # The second message is a duplicate delivery.
    result = answer_ticket.apply_async(["Refund 17."], task_id="t1")
    assert result.get(timeout=50, interval=0.05) == {"answer": "Refunded."}
    result.forget()
"""


def test_a_celery_retry_does_not_repeat_a_write(provider, monkeypatch, tmp_path):
    # The filesystem broker can read a message before it is written.
    monkeypatch.setenv("CELERY_BROKER_URL", broker_url := f"sqla+sqlite:///{tmp_path}/broker.db")
    with kombu.Connection(broker_url) as connection:  # Two processes would race to create it.
        connection.default_channel.queue_declare("celery")
    monkeypatch.setenv("CELERY_RESULT_BACKEND", f"file://{tmp_path}")
    provider.script = [call("refund", order="17"), ErrorResponse(503), "Refunded."]
    with start_module(
        "celery -A celery_app worker --pool prefork --concurrency 2 --without-mingle"
    ):
        run_python("-c", CELERY_CLIENT)
    assert (Path("refunds.txt").read_text(), len(provider.requests)) == ("17\n", 3)


def test_jupyter_cells_and_an_interrupt(provider, monkeypatch, tmp_path):
    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    await_cell, blocking_cell = PROGRAMS["notebook.py"].split("# %%\n")
    manager, client = start_new_kernel()

    def execute_cell(code):
        contents = []
        reply = client.execute_interactive(
            code, timeout=60, output_hook=lambda message: contents.append(message["content"])
        )
        return reply["content"].get("ename") or "".join(item.get("text", "") for item in contents)

    def interrupt_kernel(request):
        os.kill(manager.provisioner.pid, signal.SIGINT)
        return Turn("Deep", fault="silent")

    try:
        for cell in (await_cell, blocking_cell):
            provider.script = interrupt_kernel
            assert execute_cell(cell) in ("KeyboardInterrupt", "CancelledError")
            provider.script = lambda _: "Deep blue."
            assert execute_cell(cell).strip() == "Deep blue."
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
