"""Converters for an application's own history, and the readers of stored sessions.

Imported content:
    - Messages may be dicts or SDK objects, also nested. Extra keys, such as database ids, are
      ignored. A malformed message raises `ConfigError` with its index.
    - A `system` or `developer` message becomes `Prompt(source="system")`, which the model receives
      as user text. An agent's `instructions` replace the leading ones.
    - Images, files and audio, as data or URLs, become `Media`. An unsupported file type is an
      error.
    - A provider's file id, `search_result` or `tool_reference` becomes a JSON text file that holds
      the block. The file behind an id is not fetched.
    - A call with no result has an unknown outcome. A legacy `function_call` gets a generated id. If
      the arguments are not a JSON object, `arguments` is None and `raw` has the text.
    - Anthropic's thinking and provider-side tool blocks are kept for `to_anthropic`. They are sent
      to the model only after `from_json`.

Safeguards in all formats:
    - A result of a tool that is `untrusted` or unknown to the agent taints the session, also
      through `call_tool`. So does earlier taint from a sub-agent, a memory, a suspected injection
      or a provider-side search.
    - Repeating a write with an unknown outcome, also a sub-agent's, or a kept call needs a
      decision. So does repeating a rewound write with the same arguments.
    - The web toolkit counts a URL as given by the user only if the user typed it, and not if it is
      in a result, an attachment or a recalled memory.
    - The model receives an excerpt of a very long result, and `read_result` reads the rest.
    - A user message that the application built or converted passes the input guardrails in every
      run. A note replaces a blocked one.

Markers in the OpenAI and Anthropic formats:
    - A result that starts with `Outcome unknown`, `Still pending`, `Not run` or the injection
      warning regains its status or taint.
    - A user-role message that loopwright wrote starts with `[Not from the user:`. An export adds
      one for any taint or unknown write that the calls do not show. A marker only adds a
      restriction, so imitating one grants nothing.
    - The name of a tool decides whether its result taints. A sub-agent that can read untrusted text
      always taints, as do a specialist's tools that the router lacks. Set `forwards_untrusted=True`
      on a tool that calls `ctx.taint` with its own name.
"""

import importlib
from typing import TYPE_CHECKING

__all__ = ["from_anthropic", "from_json", "from_openai", "to_anthropic", "to_json", "to_openai"]

if TYPE_CHECKING:
    from loopwright.history.anthropic_format import from_anthropic, to_anthropic
    from loopwright.history.json_format import from_json, to_json
    from loopwright.history.openai_format import from_openai, to_openai
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{name.partition('_')[2]}_format"), name)

    def __dir__() -> list[str]:
        return __all__
