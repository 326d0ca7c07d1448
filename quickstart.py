"""Install loopwright into .venv with uv, then ask it a question or run its tests.

python quickstart.py                   Ask about Sydney and Tokyo.
python quickstart.py "a question"      Ask your own. Options go to `loopwright run`.
python quickstart.py test [ARGS]       Run the tests. ARGS go to pytest.
"""

# A pyenv shim may start an older Python than the project requires, so this file supports 3.10.

import ast
import datetime
import functools
import importlib.util
import itertools
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

MIN_PYTHON_VERSION = (3, 14)
ROOT = Path(__file__).resolve().parent
UV_DIRECTORY = ROOT / ".venv-uv"
VENV = ROOT / ".venv"
SCRIPTS = VENV / ("Scripts" if os.name == "nt" else "bin")
PYTHON = SCRIPTS / ("python.exe" if os.name == "nt" else "python")

# uv does not read pip's configuration. For each pip option: the environment variable that passes
# it to uv, and the separator if it is a list.
PIP_OPTION_VARIABLES = {
    "index-url": ("UV_INDEX_URL", None),
    "extra-index-url": ("UV_EXTRA_INDEX_URL", " "),
    "find-links": ("UV_FIND_LINKS", ","),
    "trusted-host": ("UV_INSECURE_HOST", " "),
    "cert": ("SSL_CERT_FILE", None),
    "client-cert": ("SSL_CLIENT_CERT", None),
    "proxy": ("ALL_PROXY", None),
}


def main(arguments):
    if arguments[:1] in (["-h"], ["--help"]):
        print(__doc__)
        return 0
    if not has_supported_environment():
        create_environment()
    if arguments[:1] == ["test"]:
        install_project(".", "-r", "pyproject.toml", "--all-extras", "--group", "test")
        return run_in_environment([PYTHON, "-m", "pytest", "-n", "auto", *arguments[1:]], ROOT)

    install_project(".")
    if uses_local_model(arguments):
        install_project(".[local]")
    if not arguments:
        date = datetime.date.today() + datetime.timedelta(days=30)
        arguments = [
            "What's the current time in Sydney, and how many hours until "
            f"{date:%B} {date.day}, {date.year} in Tokyo?"
        ]
        print(arguments[0], file=sys.stderr)
    return run_in_environment([SCRIPTS / "loopwright", "run", *arguments])


def has_supported_environment():
    version_check_code = f"import sys; sys.exit(sys.version_info < {MIN_PYTHON_VERSION})"
    return PYTHON.exists() and subprocess.run([PYTHON, "-c", version_check_code]).returncode == 0


def create_environment():
    """Create .venv on the Python that .python-version names, or else on any supported one."""
    version = (ROOT / ".python-version").read_text("utf-8").strip()
    command = ["venv", "--quiet", "--clear", "--relocatable", "--no-project", VENV, "--python"]
    print(f"Installing loopwright into {VENV}", file=sys.stderr)
    # Without retries, a blocked download of the interpreter fails within seconds.
    network_settings = {
        "UV_HTTP_RETRIES": "0",
        "UV_HTTP_CONNECT_TIMEOUT": "5",
        "UV_HTTP_TIMEOUT": "10",
    }
    if run_uv(*command, version, variables=network_settings, stderr=subprocess.DEVNULL):
        return
    requirement = ">={}.{}".format(*MIN_PYTHON_VERSION)
    fallback = sys.executable if sys.version_info >= MIN_PYTHON_VERSION else requirement
    print(
        f"Python {version} is not installed and could not be downloaded. Using Python {fallback}. "
        "Local embeddings are unavailable on Python 3.15 and later.",
        file=sys.stderr,
    )
    if not run_uv(*command, fallback, "--no-python-downloads"):
        sys.exit(f"Could not create {VENV}, which requires Python {requirement}. See above.")


def install_project(requirement, *options):
    """Install `requirement` as editable. uv does nothing if .venv already satisfies it."""
    if read_pip_options().get("no-index", "").lower() in ("1", "true", "yes", "on"):
        options += ("--no-index",)
    # With pip in .venv, the `pip install` command in a MissingExtra error works there.
    command = ["pip", "install", "--quiet", "--python", PYTHON, "pip", "-e", requirement]
    # uv queries the index even for installed packages, so try offline first.
    if run_uv(*command, *options, "--offline", stderr=subprocess.DEVNULL):
        return
    if not run_uv(*command, *options):
        sys.exit("uv could not install loopwright. Fix the error above, then run this again.")


def run_uv(*arguments, variables=None, stderr=None):
    """Run uv with `arguments` and defaults for environment `variables`. Return True on success."""
    environment = {**(variables or {}), **build_uv_environment()}
    process = subprocess.run([install_uv(), *arguments], cwd=ROOT, env=environment, stderr=stderr)
    return process.returncode == 0


def install_uv():
    """Return the path of uv, installing it into UV_DIRECTORY with pip on first use."""
    if path := shutil.which("uv", path=UV_DIRECTORY / "bin"):
        return path
    if not importlib.util.find_spec("pip"):
        return shutil.which("uv") or sys.exit(f"Install pip for {sys.executable}, or install uv.")
    # --target leaves the interpreter unchanged, so pip allows it on an externally managed one.
    options = ["--quiet", "--no-user", "--upgrade", "--target", UV_DIRECTORY]
    variables = {"PIP_REQUIRE_VIRTUALENV": "0", "PIP_ROOT_USER_ACTION": "ignore"}
    command = [sys.executable, "-m", "pip", "install", *options, "uv"]
    if subprocess.run(command, env={**os.environ, **variables}, stdout=sys.stderr).returncode:
        sys.exit("pip could not install uv. Fix the error above, then run this again.")
    return shutil.which("uv", path=UV_DIRECTORY / "bin")


@functools.cache
def read_pip_options():
    """Return the options that `pip install` takes from configuration files and PIP_* variables."""
    command = [sys.executable, "-m", "pip", "config", "list"]
    lines = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
    return {
        key.removeprefix(section): ast.literal_eval(value)
        for section in ("global.", "install.", ":env:.")
        for key, _, value in (line.partition("=") for line in lines)
        if key.startswith(section)
    }


def build_uv_environment():
    """Return os.environ, with unset UV_* variables set to pip's indexes and certificates."""
    options = read_pip_options()
    # Like pip, trust the system's certificates and choose the best version among all indexes.
    variables = {"UV_SYSTEM_CERTS": "1", "UV_INDEX_STRATEGY": "unsafe-best-match"}
    for option, (name, separator) in PIP_OPTION_VARIABLES.items():
        if value := options.get(option):
            variables[name] = separator.join(value.split()) if separator else value
    overrides = {name: value for name, value in os.environ.items() if name.startswith("UV_")}
    return {**os.environ, **variables, **overrides}


def uses_local_model(arguments):
    """Return True if `loopwright run` may use the embedded model, given its `arguments`."""
    tokens = [token for argument in arguments for token in argument.split("=", 1)]
    specs = [value for flag, value in itertools.pairwise(tokens) if flag in ("--model", "-m")]
    specs = specs or [os.environ.get("LOOPWRIGHT_MODEL") or "auto"]
    program = "import sys, loopwright\nfor spec in sys.argv[1:]: print(loopwright.model(spec).name)"
    names = subprocess.run([PYTHON, "-c", program, *specs], capture_output=True).stdout
    return any(name.startswith(b"local") for name in names.splitlines())


def run_in_environment(command, directory=None):
    """Run `command` with .venv on PATH and return its exit status. It handles Ctrl-C itself."""
    signal.signal(signal.SIGINT, lambda *_: None)
    path = os.pathsep.join([str(SCRIPTS), os.environ.get("PATH", os.defpath)])
    status = subprocess.run(command, cwd=directory, env={**os.environ, "PATH": path}).returncode
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
