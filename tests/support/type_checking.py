"""Type checks of sample programs. Outside the checkout, they resolve the installed package."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

MYPY_CACHE_DIRECTORY = Path(__file__).parents[2] / ".mypy_cache"


def run_checker(directory, *arguments):
    """Run `python -m` with `arguments`, assert that it reports errors, and return its stdout."""
    command = [sys.executable, "-m", *arguments]
    process = subprocess.run(command, cwd=directory, capture_output=True, encoding="utf-8")
    assert process.returncode == 1 and process.stdout, process.stdout + process.stderr
    return process.stdout


def run_mypy(directory):
    """Return the messages of strict mypy for `directory`, by file name and line number."""
    if MYPY_CACHE_DIRECTORY.exists():  # Otherwise it analyzes every dependency again.
        shutil.copytree(MYPY_CACHE_DIRECTORY, directory / ".mypy_cache")
    lines = run_checker(directory, "mypy", "--strict", "--output", "json", ".").splitlines()
    return {
        (Path(diagnostic["file"]).name, diagnostic["line"]): diagnostic["message"]
        for diagnostic in map(json.loads, lines)
        if diagnostic["severity"] == "error"
    }
