import string

import pytest

import loopwright as lw
from loopwright.changes.fingerprint import compute_fingerprint


def build_agent(text="a", temperature=0, specialist_text="a", searched_text="a"):
    template = string.Template(text)
    model = lw.model("openai:gpt-4o", api_key="unused", temperature=temperature)
    specialist = lw.Agent(model, name="billing", instructions=specialist_text)
    search = lw.ToolSearch([lw.tool(lambda: searched_text, name="lookup")])
    return lw.Agent(
        model,
        instructions=lambda ctx: template.substitute(),
        extensions=[lw.Handoff([specialist]), search],
    )


@pytest.mark.parametrize(
    "change", [{"text": "b"}, {"temperature": 1}, {"specialist_text": "b"}, {"searched_text": "b"}]
)
def test_fingerprint_changes_only_with_the_agent(change):
    fingerprint = compute_fingerprint(build_agent())
    assert compute_fingerprint(build_agent()) == fingerprint
    assert compute_fingerprint(build_agent(**change)) != fingerprint
