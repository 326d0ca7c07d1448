"""A tool with only scalar parameters does not need pydantic, and behaves as if it used it."""

import subprocess
import sys
from inspect import Parameter

import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st

import loopwright as lw
from loopwright.tools.introspection import collect_scalar_hints
from loopwright.tools.parameter_types import collect_hints, compile_hints
from loopwright.tools.signature import compile_scalar_hints

NAMES = st.sampled_from(["title", "type", "default", "_private", "größe"])
HINTS = st.sampled_from([str, int, float, bool, "str", str | None, None | int, float | None])
VALUES = st.one_of(
    st.sampled_from([None, True, 0, 2.0, 2.5, -0.0, 1e30, 10**30, 10**400, "1", [1.0], {}]),
    st.integers(),
    st.floats(),
    st.text(),
)


def describe_outcome(validate, arguments):
    try:
        values = validate(arguments)
    except lw.ToolError as error:
        return str(error)
    # Adding 0 makes -0.0 positive, as converting the integral floats for pydantic may.
    return repr({name: item + 0 if type(item) is float else item for name, item in values.items()})


@settings(max_examples=300)
@given(
    st.dictionaries(NAMES, st.tuples(HINTS, st.sampled_from([Parameter.empty, None])), max_size=3),
    st.lists(st.dictionaries(NAMES, VALUES), min_size=5, max_size=10),
)
def test_schema_values_and_errors_equal_those_of_pydantic(declarations, argument_sets):
    parameters = [
        Parameter(name, Parameter.KEYWORD_ONLY, annotation=hint, default=default)
        for name, (hint, default) in declarations.items()
    ]
    schema, validate = compile_scalar_hints(collect_scalar_hints(parameters, {}), parameters)
    expected_schema, reference, _ = compile_hints("tool", collect_hints("tool", parameters, {}))
    assert msgspec.json.encode(schema) == msgspec.json.encode(expected_schema)
    for arguments in argument_sets:
        declared_arguments = {name: arguments[name] for name in arguments if name in declarations}
        for item in arguments, declared_arguments:
            assert describe_outcome(validate, item) == describe_outcome(reference, item)


def test_a_run_with_scalar_tools_does_not_import_pydantic():
    program = """
import sys
import loopwright as lw
from loopwright.testing import ScriptedModel, call

def save(key: str, limit: int | None = 3) -> str:
    return key

model = ScriptedModel(call("save", key=1), call("save", key="a"), "Done.")
lw.Agent(model, tools=[save]).run_sync("Go.")
assert not [name for name in sys.modules if name.startswith("pydantic")]
"""
    subprocess.run([sys.executable, "-c", program], check=True)
