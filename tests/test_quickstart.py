"""quickstart.py with real pip and uv, against an HTTPS package index on loopback.

Only pip's configuration file names the index and its certificate. The packages are stubs, whose
commands print their arguments as JSON.
"""

import functools
import http.server
import json
import os
import shutil
import ssl
import subprocess
import sys
import threading
import zipfile
from datetime import date, datetime
from pathlib import Path

import pytest
import trustme
import uv

ROOT = Path(__file__).parents[1]
CURRENT_VERSION = "{}.{}".format(*sys.version_info)

PYPROJECT = """
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]

[project]
name = "stub"
version = "1"
optional-dependencies = { local = ["local_dependency"], web = ["web_dependency"] }

[dependency-groups]
test = ["pytest"]
lint = ["lint_dependency"]
"""
BUILD_BACKEND = """
import os, shutil
def build_editable(directory, *args, **kwargs):
    return os.path.basename(shutil.copy("stub-1-py3-none-any.whl", directory))
"""
STUB_COMMAND = """
import json, os, sys
def main():
    print(json.dumps(sys.argv[1:]))
    sys.exit(int(os.environ.get("STUB_EXIT_STATUS", 0)))
if __name__ == "__main__":
    main()
"""

pytestmark = pytest.mark.skipif(os.name == "nt", reason="The uv stub is a POSIX shell script")


def build_wheel(directory, name, files=(), metadata=""):
    """Write version 1 of package `name` to `directory`. `files` maps archive paths to text."""
    files = dict(files) | {
        f"{name}-1.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n"
        + metadata,
        f"{name}-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any",
        f"{name}-1.dist-info/RECORD": "",
    }
    directory.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(directory / f"{name}-1-py3-none-any.whl", "w") as wheel:
        for path, text in files.items():
            member = zipfile.ZipInfo(path)
            member.external_attr = 0o100755 << 16
            wheel.writestr(member, text)


@pytest.fixture
def package_index(tmp_path):
    """Serve the stub packages, and name the index in `tmp_path / "pip.conf"`."""
    packages = {
        "uv": {"uv-1.data/scripts/uv": f'#!/bin/sh\nexec "{uv.find_uv_bin()}" "$@"\n'},
        "pytest": {"pytest.py": STUB_COMMAND},
        **dict.fromkeys(("pip", "local_dependency", "web_dependency", "lint_dependency"), ()),
    }
    for name, files in packages.items():
        build_wheel(tmp_path / "index" / name.replace("_", "-"), name, files)
    certificate_authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    certificate_authority.issue_cert("127.0.0.1").configure_cert(context)
    certificate_authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "index")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        server.url = f"https://127.0.0.1:{server.server_port}"
        (tmp_path / "pip.conf").write_text(
            f"[global]\nindex-url = {server.url}\nextra-index-url =\nfind-links =\n"
            f"cert = {tmp_path / 'ca.pem'}\nrequire-virtualenv = true\n"
        )
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def checkout(tmp_path):
    """A stub project with the real quickstart.py. Its environment can import loopwright."""
    directory = tmp_path / "a checkout"
    files = {
        "stub.py": STUB_COMMAND,
        "outer.pth": "\n".join(sys.path),
        "stub-1.dist-info/entry_points.txt": "[console_scripts]\nloopwright = stub:main\n",
    }
    metadata = "".join(
        f"Provides-Extra: {extra}\nRequires-Dist: {extra}_dependency; extra == '{extra}'\n"
        for extra in ("local", "web")
    )
    build_wheel(directory, "stub", files, metadata)
    shutil.copy(ROOT / "quickstart.py", directory)
    (directory / "pyproject.toml").write_text(PYPROJECT)
    (directory / "backend.py").write_text(BUILD_BACKEND)
    (directory / ".python-version").write_text(CURRENT_VERSION)
    return directory


@pytest.fixture
def run_quickstart(checkout, package_index, tmp_path):
    """Return a function that runs the script with no API key, and with no uv on PATH."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / f"python{CURRENT_VERSION}").symlink_to(Path(sys.executable).resolve())
    environment = {
        "HOME": str(tmp_path),
        "PATH": f"{tmp_path / 'bin'}{os.pathsep}{os.defpath}",
        "PIP_CONFIG_FILE": str(tmp_path / "pip.conf"),
        "UV_PYTHON_DOWNLOADS": "never",
    }

    def run_script(*arguments, status=0, directory=checkout, **variables):
        process = subprocess.run(
            [sys.executable, directory / "quickstart.py", *arguments],
            env=environment | variables,
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert process.returncode == status and "Traceback" not in process.stderr, process.stderr
        return process

    return run_script


def list_dependencies(checkout):
    paths = checkout.glob(".venv/lib/*/site-packages/*_dependency-1.dist-info")
    return sorted(path.name.partition("_")[0] for path in paths)


def test_without_a_key_it_installs_the_local_extra_and_asks_about_a_future_date(
    run_quickstart, checkout
):
    process = run_quickstart()
    command, question = json.loads(process.stdout)
    assert (command, list_dependencies(checkout)) == ("run", ["local"])
    template = "What's the current time in Sydney, and how many hours until %B %d, %Y in Tokyo?"
    assert datetime.strptime(question, template).date() > date.today()
    assert "could not be downloaded" not in process.stderr


def test_with_a_key_it_installs_the_local_extra_only_on_request(run_quickstart, checkout):
    assert json.loads(run_quickstart("Why?", OPENAI_API_KEY="k").stdout) == ["run", "Why?"]
    assert list_dependencies(checkout) == []
    run_quickstart("-m", "auto", "--model=local", "Why?", OPENAI_API_KEY="k")
    assert list_dependencies(checkout) == ["local"]


def test_the_test_command_installs_every_extra_and_returns_the_pytest_status(
    run_quickstart, checkout
):
    process = run_quickstart("test", "-k", "a or b", status=3, STUB_EXIT_STATUS="3")
    assert json.loads(process.stdout) == ["-n", "auto", "-k", "a or b"]
    assert list_dependencies(checkout) == ["local", "web"]
    assert not list(checkout.glob("*.lock"))


def test_an_unavailable_python_version_falls_back_to_the_running_one(run_quickstart, checkout):
    (checkout / ".python-version").write_text("3.99")
    process = run_quickstart("test")
    assert "Python 3.99 is not installed and could not be downloaded" in process.stderr
    assert (checkout / ".venv/bin/python").resolve() == Path(sys.executable).resolve()


def test_an_installed_project_runs_without_the_index(run_quickstart, package_index):
    run_quickstart("test")
    package_index.shutdown()
    package_index.server_close()
    assert run_quickstart("test").stderr == run_quickstart("Why?").stderr == ""


def test_a_changed_pyproject_is_installed(run_quickstart, checkout):
    run_quickstart("test")
    (checkout / "pyproject.toml").write_text(
        PYPROJECT.replace('["pytest"]', '["pytest", "lint_dependency"]')
    )
    run_quickstart("test")
    assert list_dependencies(checkout) == ["lint", "local", "web"]


def test_a_moved_checkout_still_runs(run_quickstart, checkout, tmp_path):
    run_quickstart("Why?")
    process = run_quickstart("Why?", directory=checkout.rename(tmp_path / "moved"))
    assert json.loads(process.stdout) == ["run", "Why?"]


def test_an_environment_whose_python_was_removed_is_recreated(run_quickstart, checkout):
    run_quickstart("test")
    (checkout / ".venv/bin/python").unlink()
    (checkout / ".venv/bin/python").symlink_to(checkout / "removed")
    assert json.loads(run_quickstart("test").stdout) == ["-n", "auto"]


def test_the_no_index_option_of_pip_applies_to_uv(run_quickstart):
    run_quickstart("Why?")
    process = run_quickstart("test", status=1, PIP_NO_INDEX="1")
    assert "index lookups were disabled" in process.stderr


@pytest.mark.parametrize("package", ["uv", "pytest"])
def test_a_failed_install_runs_nothing_and_is_retried(run_quickstart, tmp_path, package):
    removed_directory = (tmp_path / "index" / package).rename(tmp_path / "removed")
    process = run_quickstart("test", status=1)
    assert process.stdout == "" and "could not install" in process.stderr
    removed_directory.rename(tmp_path / "index" / package)
    assert json.loads(run_quickstart("test").stdout) == ["-n", "auto"]
