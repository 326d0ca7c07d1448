"""Read input: files, standard input, attachments and terminal lines."""

import contextlib
import io
import os
import sys
from pathlib import Path
from typing import Any

import click

from loopwright.errors import ConfigError
from loopwright.messages import MAX_MEDIA_BYTES, Media

MAX_JSONL_BYTES = 2**30


def read_text(path: str, max_bytes: int = MAX_MEDIA_BYTES, errors: str = "strict") -> str:
    """Decode `path` ("-" for stdin), of at most `max_bytes`, as UTF-8 with the mode `errors`."""
    try:
        return _decode_text(_read_bytes(path, max_bytes), errors)
    except UnicodeDecodeError:
        raise ConfigError(f"{_describe_path(path)} is not UTF-8 text. Save it as UTF-8.") from None


def read_attachment(path: str) -> str | Media:
    """Return `path` as `Media` if it is a media file, or else its text in a `<file>` element."""
    data, name = _read_bytes(path, MAX_MEDIA_BYTES), "" if path == "-" else Path(path).name
    with contextlib.suppress(ConfigError):
        if (media := Media(data, name)).kind != "text":
            return media
    try:
        return _format_file(name, _decode_text(data))
    except UnicodeDecodeError:
        expected = "an image, PDF, audio, video or UTF-8 text file"
        message = f"{_describe_path(path)} cannot be attached: expected {expected}."
        raise ConfigError(message) from None


def read_prompt(argument: str | None, attachments: tuple[str, ...] = ()) -> list[str | Media]:
    """Return the non-blank parts of a prompt: `attachments`, piped input, then `argument`."""
    parts = [read_attachment(path) for path in attachments]
    text = argument if argument and argument != "-" else ""
    if sys.stdin and not sys.stdin.isatty() and "-" not in attachments:
        piped_text = read_text("-").rstrip()
        # Beside an argument, piped input is an attachment, whose URLs the user did not type.
        parts.append(_format_file("", piped_text) if piped_text and text.strip() else piped_text)
    return [part for part in [*parts, text] if not isinstance(part, str) or part.strip()]


def _format_file(name: str, text: str) -> str:
    return f'<file name="{name}">\n{text.rstrip()}\n</file>'


def _read_bytes(path: str, max_bytes: int) -> bytes:
    with click.open_file(path, "rb") as file:
        data: bytes = file.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise ConfigError(f"{_describe_path(path)} exceeds the limit of {max_bytes >> 20} MB.")
    return data


def _decode_text(data: bytes, errors: str = "strict") -> str:
    return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig", errors).read()


def _describe_path(path: str) -> str:
    return "Standard input" if path == "-" else path


def attach_terminal() -> bool:
    """Return whether a terminal is available. If stdin is a pipe, reopen it on the terminal."""
    if not sys.stderr.isatty():
        return False
    if not os.isatty(0):
        try:
            with open("CONIN$" if os.name == "nt" else "/dev/tty", "r+b", buffering=0) as terminal:
                os.dup2(terminal.fileno(), 0)
        except OSError:
            return False
        sys.stdin = os.fdopen(0, closefd=False)
    return True


def read_line(prompt: str, initial_text: str = "") -> str:
    """Read a terminal line after `prompt`. readline adds editing, history and `initial_text`."""
    if readline := _import_readline():
        readline.set_startup_hook(lambda: readline.insert_text(initial_text))
    # input() uses readline only with the original stdout, whose descriptor now points to stderr.
    with contextlib.redirect_stdout(sys.__stdout__ if os.isatty(1) else sys.stderr):
        return input(prompt)


def can_prefill_line() -> bool:
    """Return whether `read_line` can insert its initial text, which editline cannot."""
    readline = _import_readline()
    return readline is not None and "libedit" not in (readline.__doc__ or "")


def _import_readline() -> Any:
    try:
        import readline
    except ImportError:
        return None
    return readline
