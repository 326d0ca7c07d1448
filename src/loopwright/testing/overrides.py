"""Temporary changes to an agent that other code has already imported."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Unpack

from loopwright.agent import Agent, Models, Settings
from loopwright.config import SETTING_NAMES, AgentConfig, list_copies
from loopwright.errors import check_options, check_type


class _Overrides(Settings, total=False):
    model: Models
    output_type: Any


@contextmanager
def override_agent[A: Agent[Any]](agent: A, **settings: Unpack[_Overrides]) -> Iterator[A]:
    """Override the `settings` of `agent`, as `replace` does, in all threads until the block exits.

    Copies of `agent`, such as those in a server or a handoff, inherit each setting that they
    have not replaced.

    Blocks can nest, but tests that override one agent cannot run concurrently in one process. A
    server app keeps the store and output type that the agent had when the app was created, so
    create it inside the block to override those. `as_tool` likewise keeps the options that it
    derived, such as `read_only`.
    """
    check_type("agent", agent, Agent, "an Agent")
    check_options("override_agent", settings, ("model", *SETTING_NAMES))
    original_settings, copies = _get_settings(agent), list_copies(agent)
    snapshots = {config: dict(vars(config)) for config in copies} | {agent: dict(vars(agent))}
    _set_settings(agent, {**original_settings, **settings})
    new_settings = _get_settings(agent)
    try:
        for config in copies:
            _rebase_copy(config, original_settings, new_settings)
        yield agent
    finally:
        for config, snapshot in snapshots.items():
            vars(config).update(snapshot)
        for config in list_copies(agent):
            if config not in snapshots:  # The copy was created inside the block.
                _rebase_copy(config, new_settings, original_settings)


def _get_settings(config: AgentConfig[Any]) -> dict[str, Any]:
    return {"model": config.models} | {name: getattr(config, name) for name in SETTING_NAMES}


def _set_settings(config: AgentConfig[Any], settings: dict[str, Any]) -> None:
    vars(config).update(vars(Agent(**settings)), middleware_cache={})


def _rebase_copy(
    config: AgentConfig[Any], old_base: dict[str, Any], new_base: dict[str, Any]
) -> None:
    """Replace the settings that `config` inherited from `old_base` with those of `new_base`."""
    settings = _get_settings(config)
    for name, value in settings.items():
        if name in ("tools", "extensions") and all(item in value for item in old_base[name]):
            own_items = [item for item in value if item not in old_base[name] + new_base[name]]
            settings[name] = (*new_base[name], *own_items)
        elif value == old_base[name]:
            settings[name] = new_base[name]
    _set_settings(config, settings)
