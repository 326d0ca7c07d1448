"""A report as JUnit XML."""

import re
from xml.etree import ElementTree

from loopwright.evals.report import Report

# The characters that XML 1.0 forbids, and those that control a terminal or reorder text.
_UNSAFE_CHARACTER = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def format_junit(report: Report) -> str:
    """Return `report` as JUnit XML. Each case is a test, which passes if every repeat passed."""
    root, agent = ElementTree.Element("testsuites"), _escape_text(report.agent)
    suite = ElementTree.SubElement(root, "testsuite", name=agent, tests=str(len(report.cases)))
    counts, total_seconds = {"failure": 0, "error": 0}, 0.0
    for case in report.cases:
        total_seconds += (seconds := sum(trial.seconds for trial in case.trials))
        attributes = {"name": _escape_text(case.id), "classname": agent, "time": f"{seconds:.3f}"}
        test = ElementTree.SubElement(suite, "testcase", attributes)
        if failure := case.first_failure:
            tag = "failure" if failure.status == "failed" else "error"
            counts[tag] += 1
            message = _escape_text(failure.cause)
            element = ElementTree.SubElement(test, tag, message=message, type=failure.status)
            lines = (f"{item.session} {item.status} {item.cause}".strip() for item in case.trials)
            element.text = _escape_text("\n".join(lines))
    suite.attrib.update(
        failures=str(counts["failure"]), errors=str(counts["error"]), time=f"{total_seconds:.3f}"
    )
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def _escape_text(text: str) -> str:
    return _UNSAFE_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)
