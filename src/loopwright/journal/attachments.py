"""Text that is inlined in a prompt or an answer, and that the user did not type."""

CONTEXT_PREFIX = "[Context: "
STATE_PREFIX = "[Shared state]\n"
LATE_ANSWER_PREFIX = "[Answer to a closed question"  # It quotes the model's question.

# The AG-UI endpoint adds these sections to a prompt. Nothing marks where one ends.
_SECTION_PREFIXES = (CONTEXT_PREFIX, STATE_PREFIX, LATE_ANSWER_PREFIX)
_FILE_START, _FILE_END = "<file name=", "\n</file>"


def remove_attachments(text: str) -> str:
    """Return `text` without its inlined files and AG-UI sections.

    Their content can imitate any delimiter, so only the outermost delimiters count.
    """
    offsets = [text.find(prefix) for prefix in _SECTION_PREFIXES]
    end = min((offset for offset in offsets if offset >= 0), default=len(text))
    if (file_start := text.find(_FILE_START, 0, end)) < 0:
        return text[:end]
    file_end = text.rfind(_FILE_END, file_start)
    suffix = "" if file_end < 0 else text[file_end + len(_FILE_END) : end]
    return f"{text[:file_start]}\n{suffix}"


def has_attachment(text: str) -> bool:
    """Return whether `text` has an inlined file or an AG-UI section."""
    return _FILE_START in text or any(prefix in text for prefix in _SECTION_PREFIXES)
