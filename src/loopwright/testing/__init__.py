"""Helpers for testing an agent with no provider, key or network.

Forbidden requests:
    `forbid_model_requests` covers every model from `lw.model`, including local and loopback ones,
    and hosted and local embeddings. It therefore covers summaries, guardrails and sub-agents, but
    not a request that a custom `Model` subclass sends with another client. A server reports the run
    as `failed`. The unsent request is still charged as an estimate, so do not use a production
    store.
"""

from loopwright.models.request_guard import (
    ModelRequestForbidden,
    allow_model_requests,
    forbid_model_requests,
)
from loopwright.testing.assertions import assert_replays
from loopwright.testing.overrides import override_agent
from loopwright.testing.scripted_model import ScriptedModel, call
from loopwright.testing.tool_context import RecordingContext, build_context

__all__ = [
    "ModelRequestForbidden",
    "RecordingContext",
    "ScriptedModel",
    "allow_model_requests",
    "assert_replays",
    "build_context",
    "call",
    "forbid_model_requests",
    "override_agent",
]
