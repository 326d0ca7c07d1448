"""The agent loop, with budgets, approvals and crash recovery."""

import importlib
import logging
from typing import TYPE_CHECKING

from loopwright.agent import Agent
from loopwright.budget import Budget, Pool
from loopwright.context import Context
from loopwright.errors import (
    ConfigError,
    Error,
    MissingExtra,
    NoOutput,
    NotPending,
    OutcomeUnknown,
    SessionBusy,
    StoreError,
    Suspended,
    ToolError,
    UnknownSession,
)
from loopwright.events import Event
from loopwright.extension import AskAgain, Extension
from loopwright.extensions.check import Check
from loopwright.extensions.compaction import Compaction
from loopwright.extensions.injection import InjectionDetection
from loopwright.journal.decisions import Remember
from loopwright.journal.entries import RememberedApproval
from loopwright.messages import (
    Call,
    Citation,
    Media,
    Message,
    Pending,
    Prompt,
    Reply,
    ToolResult,
    Usage,
)
from loopwright.models import Model, Price, Request, model
from loopwright.models.errors import ModelError
from loopwright.result import Halted, Result
from loopwright.store import Store, open_store
from loopwright.tools import Tool, tool

# Imported on first use, to reduce start-up time.
_LAZY_MODULES = {
    "Blocked": "extensions.guardrails",
    "Divergence": "history.diff",
    "Embeddings": "search.embeddings",
    "Guardrails": "extensions.guardrails",
    "Handoff": "extensions.handoff",
    "MCP": "extensions.mcp",
    "Memories": "extensions.memory",
    "Memory": "extensions.memory",
    "Planning": "extensions.planning",
    "CodeMode": "extensions.code_mode",
    "Redactor": "redaction",
    "Reflection": "extensions.reflection",
    "Skills": "extensions.skills",
    "ToolSearch": "extensions.tool_search",
    "Tracing": "extensions.tracing",
    "UnknownMemory": "extensions.memory",
    "embeddings": "search.embeddings",
    "fork": "history.fork",
    "redact_personal_data": "redaction",
    "redact_secrets": "redaction",
    "replay": "history.replay",
}

if TYPE_CHECKING:
    from loopwright.extensions.code_mode import CodeMode
    from loopwright.extensions.guardrails import Blocked, Guardrails
    from loopwright.extensions.handoff import Handoff
    from loopwright.extensions.mcp import MCP
    from loopwright.extensions.memory import Memories, Memory, UnknownMemory
    from loopwright.extensions.planning import Planning
    from loopwright.extensions.reflection import Reflection
    from loopwright.extensions.skills import Skills
    from loopwright.extensions.tool_search import ToolSearch
    from loopwright.extensions.tracing import Tracing
    from loopwright.history.diff import Divergence
    from loopwright.history.fork import fork
    from loopwright.history.replay import replay
    from loopwright.redaction import Redactor, redact_personal_data, redact_secrets
    from loopwright.search.embeddings import Embeddings, embeddings
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY_MODULES:
            raise AttributeError(f"module 'loopwright' has no attribute {name!r}")
        return getattr(importlib.import_module(f"loopwright.{_LAZY_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "MCP",
    "Agent",
    "AskAgain",
    "Blocked",
    "Budget",
    "Call",
    "Check",
    "Citation",
    "CodeMode",
    "Compaction",
    "ConfigError",
    "Context",
    "Divergence",
    "Embeddings",
    "Error",
    "Event",
    "Extension",
    "Guardrails",
    "Halted",
    "Handoff",
    "InjectionDetection",
    "Media",
    "Memories",
    "Memory",
    "Message",
    "MissingExtra",
    "Model",
    "ModelError",
    "NoOutput",
    "NotPending",
    "OutcomeUnknown",
    "Pending",
    "Planning",
    "Pool",
    "Price",
    "Prompt",
    "Redactor",
    "Reflection",
    "Remember",
    "RememberedApproval",
    "Reply",
    "Request",
    "Result",
    "SessionBusy",
    "Skills",
    "Store",
    "StoreError",
    "Suspended",
    "Tool",
    "ToolError",
    "ToolResult",
    "ToolSearch",
    "Tracing",
    "UnknownMemory",
    "UnknownSession",
    "Usage",
    "embeddings",
    "fork",
    "model",
    "open_store",
    "redact_personal_data",
    "redact_secrets",
    "replay",
    "tool",
]

logging.getLogger("loopwright").addHandler(logging.NullHandler())
