"""Loading of documents, and their division into passages."""

import os
import re
import subprocess
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path

from loopwright.binary import is_binary
from loopwright.errors import ConfigError, extra
from loopwright.messages import clean

_SUFFIXES = (".md", ".markdown", ".mdx", ".txt", ".rst", ".adoc", ".org", ".html", ".htm", ".pdf")
_MAX_FILE_BYTES = 50 * 2**20
_MAX_PASSAGE_CHARS = 800
_PDF_SCRIPT = str(Path(__file__).with_name("pdf_text.py"))
# Text documents take up to 0.5 s of CPU time for each MB, and dense vector plots 1 s.
_PDF_FIRST_MB_SECONDS = 1.5
_PDF_FURTHER_MB_SECONDS = 3
_PDF_EXTRA_SECONDS = 30  # For pages that take more time than their compressed size suggests.
_ANSI_COLOR = re.compile(r"\x1b\[[0-9;]*m")  # It would join the word that follows it.
_HEADING = re.compile(r"(#{1,6}) +(\S.{0,120})")
_OPENING_FENCE = re.compile(r"\s*+(?:(?:[-*+]|\d+\.) +)?(`{3,}+(?!.*`)|~{3,})")
# The ends of paragraphs, lines and sentences, in order of preference.
_SEPARATORS = (r"(?<=\n\n)", r"(?<=\n)", r"(?<=[.!?] )|(?<=[。\uff01\uff1f।])")


def find_documents(path: Path) -> list[Path]:
    """Return `path` itself, or the documents in a directory except hidden files and symlinks."""
    if not path.is_dir():
        return [path]
    files = []
    for parent, directories, names in path.walk():
        directories[:] = [name for name in directories if name[0] != "." and name != "node_modules"]
        # Office programs name their lock files ~$name.
        files += [parent / name for name in names if not name.startswith((".", "~$"))]
    files = [file for file in files if file.suffix.lower() in _SUFFIXES and not file.is_symlink()]
    if not files:
        raise ConfigError(f"{path} contains no file with a suffix in {', '.join(_SUFFIXES)}.")
    return sorted(files)


def read_document(file: Path) -> str:
    """Return the text of a PDF, HTML or UTF-8 text `file`, or raise `ConfigError`."""
    try:
        if not file.is_file():
            raise ConfigError(f"There is no file or directory at {file}.")
        if file.stat().st_size > _MAX_FILE_BYTES:
            raise ConfigError(f"{file} exceeds the limit of {_MAX_FILE_BYTES >> 20} MB. Split it.")
        if file.suffix.lower() == ".pdf":
            return _read_pdf(file)
        text = file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(f"{file} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{file} is not UTF-8 text. Save it as UTF-8 or as a PDF.") from None
    if is_binary(text):
        raise ConfigError(
            f"{file} is not UTF-8 text: it contains NUL, as binary and UTF-16 files do."
        )
    return _convert_html(text) if file.suffix.lower() in (".html", ".htm") else text


def _read_pdf(file: Path) -> str:
    with extra("memory"):
        import pypdfium2  # type: ignore[import-untyped]  # noqa: F401 (The script uses it.)
    further_megabytes = max(file.stat().st_size / 2**20 - 1, 0)
    cpu_seconds = _PDF_FIRST_MB_SECONDS + _PDF_FURTHER_MB_SECONDS * further_megabytes
    cpu_limits = str(cpu_seconds), str(_PDF_EXTRA_SECONDS)
    process = subprocess.run(
        [sys.executable, "-P", "-X", "utf8", _PDF_SCRIPT, file, *cpu_limits],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
    )
    if process.returncode:
        reason = process.stderr.decode(errors="replace").strip()[-500:]
        reason = reason or f"Text extraction exited with code {process.returncode}."
        raise ConfigError(f"{file} cannot be read as a PDF: {reason}")
    text = process.stdout.decode()
    if not text.strip():
        raise ConfigError(f"{file} contains no text. If it is a scan, apply OCR first.")
    return text


def _convert_html(html: str) -> str:
    with extra("memory"):
        from html_to_markdown import ConversionOptions, convert
    return convert(html, ConversionOptions(extract_metadata=False, skip_images=True)).content or ""


def split_passages(text: str) -> Iterator[str]:
    """Split `text` into passages, each prefixed with the path of its Markdown headings."""
    for title, section in _split_sections(_ANSI_COLOR.sub("", clean(text))):
        for body in filter(None, map(str.strip, _split_chunks(section, _SEPARATORS))):
            yield f"{title}\n{body}" if title else body


def _split_sections(text: str) -> Iterator[tuple[str, str]]:
    headings: dict[int, str] = {}
    lines: list[str] = []
    fence = ""  # The delimiter of the open code block.
    for line in map(str.rstrip, text.splitlines()):
        if fence:
            is_closing = line.lstrip().startswith(fence) and not line.lstrip().strip(fence[0])
            fence = "" if is_closing else fence
        elif opening_fence_match := _OPENING_FENCE.match(line):
            fence = opening_fence_match[1]
        heading = None if fence else _HEADING.fullmatch(line)
        if heading is None:
            lines.append(line)
            continue
        depth = len(heading[1])
        if any(lines) or depth <= max(headings, default=0):
            yield _build_section(headings, lines)
        headings = {level: title for level, title in headings.items() if level < depth}
        headings[depth], lines = heading[2], []
    yield _build_section(headings, lines)


def _build_section(headings: dict[int, str], lines: list[str]) -> tuple[str, str]:
    """Return `(title, body)` from `headings` and `lines`. A title replaces a blank body."""
    title = " > ".join(headings.values())
    return (title, re.sub(r"\n{3,}", "\n\n", "\n".join(lines))) if any(lines) else ("", title)


def _split_chunks(text: str, separators: tuple[str, ...]) -> Iterator[str]:
    """Split `text` at the first of `separators`, and oversized parts at the remaining ones."""
    if not separators:
        slice_chars = _MAX_PASSAGE_CHARS * 50  # textwrap takes quadratic time on one long word.
        for start in range(0, len(text), slice_chars):
            yield from textwrap.wrap(text[start : start + slice_chars], _MAX_PASSAGE_CHARS)
        return
    chunk = ""
    for part in re.split(separators[0], text):
        if len(chunk) + len(part) > _MAX_PASSAGE_CHARS:
            yield chunk
            chunk = ""
        if len(part) > _MAX_PASSAGE_CHARS:
            yield from _split_chunks(part, separators[1:])
        else:
            chunk += part
    yield chunk
