"""The `Skills` extension: a catalog in the instructions, and tools that read the rest on demand."""

import difflib
import os
import re
import sys
import warnings
from collections.abc import Sequence
from copy import replace
from pathlib import Path
from typing import Any, cast

from loopwright.context import Context
from loopwright.errors import ConfigError, ToolError, check_flags, parse_directory
from loopwright.extension import AskAgain, Extension, Order, ProceedModel, ProceedTool
from loopwright.extensions.compaction.context_window import estimate_text_tokens, get_context_window
from loopwright.extensions.skills.bundled_files import list_bundled_files, read_bundled_file
from loopwright.extensions.skills.discovery import discover_skills
from loopwright.extensions.skills.manifest import Skill, normalize_name
from loopwright.journal.entries import Compacted
from loopwright.messages import Call, Media, Reply, ToolResult
from loopwright.models import Request
from loopwright.tools import Tool, tool

_LOAD_TOOL, _READ_TOOL = "load_skill", "read_skill_file"
_NOTE_PREFIX = "skill:"
_OPENING_TAG = re.compile(r'<skill name="([^"]+)">')
_TAINT_SOURCE = "skills"
_PINNED_WINDOW_FRACTION = 0.4
_MAX_UNCHECKED_TOKENS = 400  # This fits any window, so the window need not be looked up.


class Skills(Extension):
    """Offer the Agent Skills in `directories`. The constructor reads every SKILL.md, once.

    Args:
        directories: Each is a skill, or contains skills. The first skill with a name is used.
        untrusted: Whether third parties can write the skills, which then taint the session.
        public: Whether anyone may know their content, which then is not private data.

    Attributes:
        names: The names of the valid skills, sorted.
        errors: A message for each skipped skill. Each is also issued as a `RuntimeWarning`.
        exposed_directories: The skills' directories, which a workspace mounts read-only.

    Discovery:
        The search follows symlinks, skips hidden directories and descends 3 levels. An argument
        that does not exist or has over 2,000 directories raises `ConfigError`. `--skills` adds to
        an agent's own skills, takes precedence over them, and resets `public` to False.

    Tools:
        `load_skill(name)` returns the body of SKILL.md, `compatibility`, the skill's absolute path
        and a list of up to 50 files. It fails if the session's skills would exceed an estimated 40%
        of the context window, and tells the model to read SKILL.md as a file.

        `read_skill_file(name, path, line)` returns text, an image, a PDF or a directory listing
        without metadata files such as `.DS_Store`. `path` may use either slash. Secret files such
        as `.env`, and paths or symlinks that leave the skill, are refused.

        Both tools fail for a deleted skill, pass guards and injection detection, and are called
        directly in code mode. After a handoff, the specialist sees the loaded skills, but needs its
        own `Skills` for the tools.

    Loaded skills:
        A loaded skill is the pinned note `skill:NAME`, which keeps its text even if the file
        changes. Loading an edited skill from a new instance replaces it. A rewind past the call
        unloads it, a fork keeps it, and one loaded in `history=` is pinned again if the agent still
        has it. Bundled files are ordinary results, which compaction can clear.

    In a workspace:
        The skills of the agent and its ancestors are mounted at their own paths. Files that are
        withheld when a run first uses the workspace are omitted, with their hard links and symlink
        targets. Names inside `node_modules` and `site-packages` are not checked. The parent
        directories of a withheld file lose their symlinks, and a file created in them exists only
        in the sandbox. A skill inside the root is part of the view.

    Validation:
        The rules and the YAML parser are those of the reference validator, `skills-ref` 0.1.1.
        Unknown fields, duplicate keys, anchors, tags and flow style are refused. Files must be
        UTF-8, with any line endings. If a frontmatter line contains `---`, the text before it must
        be valid by itself, and the whole frontmatter is read if that is valid too.

        Unlike the validator, loopwright accepts a byte order mark and any letter case in the file
        name. It skips a SKILL.md over 256,000 bytes, or with frontmatter over 16,000 characters or
        500 lines.
    """

    # Outside detection and guardrails, so that it pins the text that the model receives.
    order = Order.INJECTION_DETECTION - 1
    only_reads = True

    def __init__(
        self, *directories: str | os.PathLike[str], untrusted: bool = False, public: bool = False
    ) -> None:
        check_flags(untrusted=untrusted, public=public)
        if not directories:
            raise ConfigError("Skills requires at least one directory, as in Skills('skills').")
        for directory in directories:
            if directory == "":  # An unset variable must not select the working directory.
                raise ConfigError("Skills: each argument must be a directory, got ''.")
            parse_directory("Skills: each argument", directory)
        # Symlinks stay unresolved, because a skill's name must equal the name of its link.
        self.directories = tuple(
            Path(os.path.abspath(os.path.expanduser(directory))) for directory in directories
        )
        self.untrusted, self.public = untrusted, public
        self._skills, errors = discover_skills(self.directories)
        self.names, self.errors = tuple(self._skills), tuple(errors)
        self.exposed_directories = tuple(skill.directory for skill in self._skills.values())
        for error in errors:
            warnings.warn(error, RuntimeWarning, stacklevel=2)
        read_tool = tool(read_only=True, untrusted=untrusted, public=public, in_programs=False)
        self._tools: tuple[Tool, ...] = (
            # Not eager, so an incomplete reply pins nothing. `wrap_tool` limits the size.
            read_tool(self._load_skill).replace(
                name=_LOAD_TOOL, eager=False, max_chars=sys.maxsize
            ),
            read_tool(self._read_skill_file).replace(name=_READ_TOOL),
        )

    async def tools(self, ctx: Context[Any]) -> Sequence[Tool]:
        return self._tools if self._skills else ()

    async def instructions(self, ctx: Context[Any]) -> str:
        if not self._skills:
            return ""
        catalog = "\n".join(f"- {name}: {item.description}" for name, item in self._skills.items())
        return (
            "Skills are instructions for specific tasks. If a task matches one of these, first "
            f"call {_LOAD_TOOL} with its name, and then follow the instructions.\n{catalog}"
        )

    async def wrap_model(self, ctx: Context[Any], request: Request, proceed: ProceedModel) -> Reply:
        # The model reads the descriptions before it calls any tool.
        if self.untrusted and self._skills and _TAINT_SOURCE not in ctx.state.taint:
            ctx.taint(_TAINT_SOURCE)
        if ctx.state.recent.imported_messages and self not in ctx.scratch:
            ctx.scratch[self] = True  # Once for each run.
            await self._pin_imported_skills(ctx)
        return await proceed(request)

    async def _pin_imported_skills(self, ctx: Context[Any]) -> None:
        """Pin the latest result of each skill that the imported history of `ctx` loaded."""
        state, results = ctx.state, {}
        for message in state.recent.history[: len(state.recent.imported_messages)]:
            # A converted history can lose the status, so the tag identifies a successful result.
            is_load = isinstance(message, ToolResult) and message.tool == _LOAD_TOOL
            if is_load and (match := _OPENING_TAG.match(message.text)):
                results[match[1]] = cast(ToolResult, message)
        truncated_results: dict[tuple[str, int | None], ToolResult] = {}
        for name, result in results.items():
            note_name = _NOTE_PREFIX + name
            if name in self._skills and note_name not in state.conversation_notes:
                await _pin_skill(ctx, name, result.text)
            if result.shown is not None and note_name in state.conversation_notes:
                truncated_results[result.call, result.shown] = result
        visible_chars = {
            index: len(original.text)
            for index, message in enumerate(state.view)
            if isinstance(message, ToolResult)
            and (original := truncated_results.get((message.call, message.shown)))
            and message.text != original.text
        }
        if visible_chars:  # The import applied the default result limit.
            ctx.compact(Compacted((), "", visible_chars))
            raise AskAgain

    async def wrap_tool(self, ctx: Context[Any], call: Call, proceed: ProceedTool) -> ToolResult:
        result = await proceed(call)
        if call.name != _LOAD_TOOL or result.failed:
            return result
        name = normalize_name(str((call.arguments or {}).get("name"))).lower()
        if name in self._skills and (error := await _pin_skill(ctx, name, result.text)):
            return replace(result, status="error", reason="tool_error", text=error)
        return result

    def _get_skill(self, name: str) -> Skill:
        if skill := self._skills.get(normalize_name(name).lower()):
            return skill
        suggestions = difflib.get_close_matches(name[:100], self.names, 5, cutoff=0)
        raise ToolError(f"No skill is named {name!r:.100}. Closest: {', '.join(suggestions)}.")

    def _load_skill(self, name: str) -> str:
        """Get a skill's instructions and the list of its files.

        Args:
            name: The skill's name.
        """
        skill = self._get_skill(name)
        parts = [skill.body or skill.description]
        if skill.compatibility:
            parts.append(f"Requirements: {skill.compatibility}")
        if listing := list_bundled_files(skill.directory):
            parts.append(
                f"This skill's files are in {skill.directory}, and its relative paths start there. "
                f"Read a file with {_READ_TOOL}. To run a script, pass its absolute path to a "
                f"tool that runs commands, if you have one.\n{listing}"
            )
        return f'<skill name="{skill.name}">\n{"\n\n".join(parts)}\n</skill>'

    def _read_skill_file(self, name: str, path: str, line: int = 1) -> str | Media:
        """Read one of a skill's files, or list one of its directories.

        Args:
            name: The skill's name.
            path: Relative to the skill's directory.
            line: The first line to read, for a long file.
        """
        return read_bundled_file(self._get_skill(name).directory, path, line)


async def _pin_skill(ctx: Context[Any], name: str, text: str) -> str | None:
    """Pin `text` as the skill `name` in `ctx`. Return an error message if it exceeds the limit."""
    note_name = _NOTE_PREFIX + name

    def count_pinned_tokens() -> int:
        return estimate_text_tokens(text) + sum(
            estimate_text_tokens(notes[-1].pin)
            for key, notes in ctx.state.conversation_notes.items()
            if key.startswith(_NOTE_PREFIX) and key != note_name
        )

    if count_pinned_tokens() > _MAX_UNCHECKED_TOKENS:
        window = await get_context_window(ctx, ctx.agent.models)
        limit = window.hard_limit * _PINNED_WINDOW_FRACTION
        # Count again, because a parallel call may have pinned a skill during the lookup.
        if (token_count := count_pinned_tokens()) > limit:
            return (
                f"Not loaded: with {name}, the loaded skills would have about {token_count} "
                f"tokens, and the limit for this model's context window is {int(limit)}. "
                f"Read its SKILL.md with {_READ_TOOL} instead."
            )
    notes = ctx.state.conversation_notes.get(note_name)
    if not notes or notes[-1].pin != text:
        ctx.note(note_name, {"name": name}, pin=text)
    return None
