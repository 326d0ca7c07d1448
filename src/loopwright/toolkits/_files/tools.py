"""The file tools, with paged reads and atomic writes."""

# The tools' docstrings are sent to the model. Changing one makes recorded sessions fail to replay.

import codecs
import io
import os
import re
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, TextIO
from unicodedata import normalize

from loopwright.binary import SAMPLE_SIZE, is_binary
from loopwright.content import MAX_STORED_CHARS
from loopwright.errors import ConfigError, ToolError, check_flags, check_seconds
from loopwright.messages import MAX_MEDIA_BYTES, Media
from loopwright.toolkits._files.diff import MAX_DIFF_BYTES, Revision, format_diff
from loopwright.toolkits._files.path_policy import PathPolicy, open_file
from loopwright.toolkits._files.search import list_directory, search_text
from loopwright.tools import Tool, tool
from loopwright.tools.definition import ContextParameter, is_in_program

_MAX_PAGE_CHARS = 16_000
_MAX_LINE_CHARS = 1_000_000
_MAX_EDIT_BYTES = 20 * 2**20
_MEDIA_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".pdf")
_BOM = "\ufeff"
# A match must not end before a decomposed accent, final Hangul consonant or kana voicing mark.
_CHARACTER_BOUNDARY = r"(?![\u0300-\u036f\u11a8-\u11c2\u3099\u309a])"
_NEWLINE = re.compile("(?>\r\n|\n|\r)")


class ProgramCall(ContextParameter):
    """The `ctx` of a program's call to a file tool that runs in another process."""

    @property
    def is_in_program(self) -> bool:
        return True


def files(
    root: str | os.PathLike[str] = ".",
    *,
    read_only: bool = False,
    untrusted: bool = True,
    withhold: Iterable[str] = (),
    search_seconds: float = 20,
) -> list[Tool]:
    """Return tools that list, read, search, write and edit the files under `root`.

    Args:
        root: The directory to which the tools are confined.
        read_only: Omit the tools that write.
        untrusted: Whether reading taints the session.
        withhold: Glob patterns for additional file and directory names to treat as secret.
        search_seconds: The timeout of a listing or search.

    Tools:
        - `list_files(path, glob)` lists recursively, up to the 300 names nearest the top.
        - `read_file(path, line)` returns text in pages of 16,000 characters, or an image or a PDF
          as media. A line is truncated at 1,000,000 characters.
        - `search_files(pattern, path, glob, ignore_case)` matches a regular expression in a
          subprocess. It returns up to 100 lines, from files of up to 50 MB.
        - `write_file(path, text)` creates or replaces a text file.
        - `edit_file(path, old, new, everywhere)` replaces text that occurs once, or everywhere, in
          a file of up to 20 MB.

    Withheld paths:
        Paths that leave `root` by `..` or a link are refused, as are pipes and devices. Files such
        as `.env`, `*.pem`, `id_rsa` and `.netrc`, and directories such as `.ssh` and `.git`, are
        withheld in any letter case. So are links to them, and the target of such a name at the top
        of `root`. `.env.example` is readable.

    Writes and encodings:
        A write is atomic, and keeps the file's mode, line endings and byte order mark. It replaces
        the file, so other hard links keep the old text. Writes to one path are serialized within a
        process.

        Text is UTF-8, and binary and UTF-16 files cannot be read. `write_file` and `edit_file`
        refuse a file with an invalid byte, which `read_file` shows as U+FFFD with a notice. A
        search for non-ASCII text names the files that it could not decode. Searches, edits, globs
        and paths also match decomposed (NFD) accents.

    Ignored files:
        Listing and search skip linked directories, `node_modules`, virtual environments, caches,
        and directories that a `.gitignore` under `root` excludes. Search also skips Git-ignored
        files. The model can include any of these by passing it as `path`. `.git/info/exclude`,
        global rules, and patterns with over three wildcards or 1,000 characters are not applied.

    Globs:
        Globs ignore case and match at any depth. `*` matches within one name, `**` any number of
        directories, and `{ts,tsx}` or `@(ts|tsx)` either alternative. A leading `!` inverts the
        glob, and a trailing `/` matches a directory's contents. `[id]` matches one of those
        letters, or itself. A backslash separates directories.
    """
    check_flags(read_only=read_only, untrusted=untrusted)
    check_seconds("search_seconds", search_seconds)
    policy = PathPolicy(root, withhold)
    read_tool = tool(read_only=True, untrusted=untrusted, timeout=2 * search_seconds + 60)
    write_tool = partial(
        tool, lock=lambda path: ("file", str(policy.resolve_path(path)).casefold())
    )

    def preview_write(path: str, text: str) -> str:
        return _format_preview(policy, path, lambda file: _adapt_text(file, path, text))

    def preview_edit(path: str, old: str, new: str, everywhere: bool) -> str:
        return _format_preview(
            policy, path, lambda file: _replace_text(file, path, old, new, everywhere)[0]
        )

    @read_tool
    def list_files(path: str = ".", glob: str = "", *, ctx: ContextParameter | None = None) -> str:
        """List the files in a folder and its subfolders.

        Args:
            path: The folder. "." is the top.
            glob: Only names like this, such as "*.py".
        """
        with _convert_os_errors(path):
            return list_directory(policy, path, glob, search_seconds, is_in_program(ctx))

    @read_tool
    def read_file(path: str, line: int = 1, *, ctx: ContextParameter | None = None) -> str | Media:
        """Read a text file, an image or a PDF.

        Args:
            path: Relative to the top folder.
            line: Where to go on in a long file.
        """
        with _convert_os_errors(path):
            return _read_content(policy.resolve_file(path), path, max(line, 1), is_in_program(ctx))

    @read_tool
    def search_files(
        pattern: str,
        path: str = ".",
        glob: str = "",
        ignore_case: bool = True,
        *,
        ctx: ContextParameter | None = None,
    ) -> str:
        """Find the lines in files that match a pattern.

        Args:
            pattern: A word or a regular expression.
            path: The folder or file to search.
            glob: Only files with names like this, such as "*.py".
        """
        with _convert_os_errors(path):
            return search_text(
                policy, pattern, path, glob, ignore_case, search_seconds, is_in_program(ctx)
            )

    @write_tool(preview=preview_write)
    def write_file(path: str, text: str) -> str:
        """Create a file, or replace all of its text."""
        with _convert_os_errors(path):
            return _write_text(policy.resolve_file(path), path, text)

    @write_tool(preview=preview_edit)
    def edit_file(path: str, old: str, new: str, everywhere: bool = False) -> str:
        """Replace a piece of text in a file.

        Args:
            old: The exact text to replace. It must occur only once, unless everywhere is true.
            new: What to put in its place.
        """
        with _convert_os_errors(path):
            return _edit_text(policy.resolve_file(path), path, old, new, everywhere)

    read_tools: list[Tool] = [list_files, read_file, search_files]
    return read_tools if read_only else [*read_tools, write_file, edit_file]


@contextmanager
def _convert_os_errors(path: str) -> Iterator[None]:
    """Convert `OSError` to a `ToolError` that names `path` and does not reveal the root."""
    try:
        yield
    except FileNotFoundError:
        raise ToolError(f"{path} does not exist. Use list_files to find the path.") from None
    except OSError as error:
        raise ToolError(f"{path}: {error.strerror}.") from None


def _require_text(file: BinaryIO, name: str) -> None:
    """Raise `ToolError` for the path `name` if `file` is binary, and rewind it."""
    if is_binary(file.read(SAMPLE_SIZE)):
        raise ToolError(
            f"{name} is not UTF-8 text: it contains NUL, as binary and UTF-16 files do."
        )
    file.seek(0)


def _require_utf8(file: BinaryIO, name: str) -> None:
    """Raise `ToolError` for the path `name` unless all of `file` is UTF-8 text, and rewind it."""
    _require_text(file, name)
    try:
        for _ in codecs.iterdecode(iter(partial(file.read, 2**20), b""), "utf-8"):
            pass
    except UnicodeDecodeError as error:
        raise ToolError(
            f"{name} was not changed: it is not UTF-8 (byte 0x{error.object[error.start]:02x}), "
            "so writing could corrupt its text. Ask the user to convert it to UTF-8."
        ) from None
    file.seek(0)


def _read_content(path: Path, name: str, first_line: int, is_exact: bool) -> str | Media:
    with open_file(path) as file:
        if path.suffix.lower() in _MEDIA_SUFFIXES:
            try:
                return Media(file.read(MAX_MEDIA_BYTES + 1), path.name)
            except ConfigError as error:
                raise ToolError(str(error)) from None
        _require_text(file, name)
        if is_exact:
            return _read_whole_text(file, name, first_line)
        with io.TextIOWrapper(file, "utf-8-sig", "replace") as text_file:
            page = _read_page(text_file, name, first_line)
    return f"{page}\n[\ufffd marks bytes that are not UTF-8.]" if "\ufffd" in page else page


def _read_whole_text(file: BinaryIO, name: str, first_line: int) -> str:
    """Return `file` from `first_line` for a program, which would take a page to be all of it."""
    try:
        with io.TextIOWrapper(file, "utf-8-sig") as text_file:
            text = text_file.read(MAX_STORED_CHARS + 1)
    except UnicodeDecodeError:
        raise ToolError(f"{name} is not UTF-8 text.") from None
    if len(text) > MAX_STORED_CHARS:
        raise ToolError(f"{name} exceeds the limit of {MAX_STORED_CHARS:,} characters.")
    return "".join(text.split("\n", min(first_line - 1, len(text)))[first_line - 1 :])


def _read_page(file: TextIO, name: str, first_line: int) -> str:
    lines: list[str] = []
    line_number = char_count = 0
    for line_number, line in enumerate(_read_truncated_lines(file), 1):
        if line_number < first_line:
            continue
        char_count += len(line)
        if lines and char_count > _MAX_PAGE_CHARS:
            footer = f"[Lines {first_line} to {line_number - 1}. Continue with line={line_number}.]"
            return "".join(lines) + footer
        lines.append(line)
    if line_number and not lines:
        raise ToolError(f"{name} has only {line_number} lines.")
    return "".join(lines) or "(empty file)"


def _read_truncated_lines(file: TextIO) -> Iterator[str]:
    while line := file.readline(_MAX_LINE_CHARS):
        chunk, omitted_chars = line, 0
        while chunk and not chunk.endswith("\n"):
            chunk = file.readline(_MAX_LINE_CHARS)
            omitted_chars += len(chunk.rstrip("\n"))
        yield f"{line}[{omitted_chars} more characters on this line]\n" if omitted_chars else line


def _format_preview(policy: PathPolicy, name: str, build_text: Callable[[Path], str]) -> str:
    """Return the diff of the path `name` under `policy`, to the result of `build_text`.

    An earlier call that also waits may yet change the file, so an error does not refuse the call.
    """
    try:
        with _convert_os_errors(name):
            path = policy.resolve_file(name)
            data, old = build_text(path).encode(), None
            relative_path = policy.get_relative_path(path)
            with suppress(FileNotFoundError), open_file(path) as file:
                old = Revision(relative_path, file.read(MAX_DIFF_BYTES), path.stat().st_size)
    except ToolError as error:
        return f"There is no diff for the file as it is now: {error}"
    return format_diff(old, Revision(relative_path, data, len(data)))


def _write_text(path: Path, name: str, text: str) -> str:
    """Write `text` to `path`, which errors and the returned summary call `name`."""
    text, is_new = _adapt_text(path, name, text), not path.exists()
    path.parent.mkdir(parents=True, exist_ok=True)
    _write_atomically(path, name, text)
    return f"Created {name}." if is_new else f"Replaced {name}."


def _adapt_text(path: Path, name: str, text: str) -> str:
    """Return `text` with the line endings and byte order mark of `path` (`name` in errors)."""
    try:
        with open_file(path) as file:
            _require_utf8(file, name)  # Never overwrite text that the model cannot read.
            sample = file.read(2**16)
    except FileNotFoundError:
        return text
    old_text = sample.decode(errors="ignore")  # The sample may end inside a character.
    if newline := _NEWLINE.search(old_text):
        text = _NEWLINE.sub(newline[0], text)
    return _BOM + text.removeprefix(_BOM) if old_text.startswith(_BOM) else text


def _edit_text(path: Path, name: str, old: str, new: str, everywhere: bool) -> str:
    text, edit_count = _replace_text(path, name, old, new, everywhere)
    _write_atomically(path, name, text)
    return f"Edited {name}: {edit_count} replacement{'s' * (edit_count > 1)}."


def _replace_text(path: Path, name: str, old: str, new: str, everywhere: bool) -> tuple[str, int]:
    """Return the text of `path` (`name` in errors) after the edit, and the replacement count."""
    if not old:
        raise ToolError("old is empty. Pass the text to replace, or use write_file.")
    with open_file(path) as file:
        if os.fstat(file.fileno()).st_size > _MAX_EDIT_BYTES:
            raise ToolError(f"{name} exceeds the {_MAX_EDIT_BYTES >> 20} MB limit for an edit.")
        _require_utf8(file, name)
        text = file.read().decode()

    pattern = _compile_literal(old)
    if not (match := pattern.search(text)):
        raise ToolError(f"old does not occur in {name}. Read the file, and copy the text exactly.")
    next_offset = match.start() + (2 if match[0].startswith("\r\n") else 1)
    if not everywhere and pattern.search(text, next_offset):
        raise ToolError(
            f"old occurs more than once in {name}. Include more context, or set everywhere=true."
        )
    newline = _NEWLINE.search(text, match.start()) or _NEWLINE.search(text)
    new = _NEWLINE.sub(newline[0], new) if newline else new
    return pattern.subn(lambda _: new, text)


def _compile_literal(text: str) -> re.Pattern[str]:
    """Return a pattern for `text` with any line endings, since read_file shows them all as LF."""
    lines = ("".join(map(_escape_character, line)) for line in _NEWLINE.split(text))
    return re.compile(_NEWLINE.pattern.join(lines) + _CHARACTER_BOUNDARY)


def _escape_character(character: str) -> str:
    """Return a pattern for `character` in NFC, which models write, or NFD, which files may use."""
    decomposed = normalize("NFD", character)
    if decomposed == character:
        return re.escape(character)
    return f"(?:{character}|{re.escape(decomposed)})"


def _write_atomically(path: Path, name: str, text: str) -> None:
    """Atomically replace `path` (`name` in errors) with `text`, preserving its mode and owner."""
    file_stat = path.stat() if path.exists() else None
    if file_stat and not (file_stat.st_mode & 0o222 and os.access(path, os.W_OK)):
        raise ToolError(f"{name} is read-only.")  # A rename ignores the file's permissions.
    temp_path = path.with_name(f".{os.urandom(8).hex()}.tmp")
    mode = 0o600 if file_stat else 0o666
    try:
        with open(temp_path, "xb", opener=lambda path, flags: os.open(path, flags, mode)) as file:
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())
        if file_stat:
            if sys.platform != "win32":
                with suppress(PermissionError):
                    os.chown(temp_path, -1, file_stat.st_gid)
                    os.chown(temp_path, file_stat.st_uid, -1)
            temp_path.chmod(stat.S_IMODE(file_stat.st_mode))
        temp_path.replace(path)
    finally:
        temp_path.unlink(missing_ok=True)
