"""mypy and pyright infer the types that sample programs assert, and report each type error."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.type_checking import run_checker, run_mypy

ROOT = Path(__file__).parents[1]
EXAMPLES = ["support.py", "support_desk.py", "researcher.py", "coder.py", "analyst.py"]
PROGRAMS = [
    ROOT / "tests/support/typed_program.py",
    *(ROOT / "examples" / name for name in EXAMPLES),
]


def run_pyright(directory):
    (directory / "pyrightconfig.json").write_text('{"typeCheckingMode": "strict"}')
    output = run_checker(directory, "pyright", "--outputjson", "--pythonpath", sys.executable)
    return {
        (Path(error["file"]).name, error["range"]["start"]["line"] + 1): error["message"]
        for error in json.loads(output)["generalDiagnostics"]
    }


@pytest.mark.parametrize("check_types", [run_mypy, run_pyright], ids=["mypy", "pyright"])
def test_a_strict_checker_reports_exactly_the_marked_lines(check_types, tmp_path):
    expected = {
        (program.name, line_number): line
        for program in PROGRAMS
        for line_number, line in enumerate(program.read_text("utf-8").splitlines(), 1)
        if line.endswith("# type-error")
    }
    for program in PROGRAMS:
        shutil.copy(program, tmp_path)
    reported_lines = check_types(tmp_path)
    assert {
        location: reported_lines[location] for location in reported_lines.keys() - expected.keys()
    } == {}
    assert {
        location: expected[location] for location in expected.keys() - reported_lines.keys()
    } == {}
