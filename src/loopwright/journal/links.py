"""The provenance of a URL: whether a user typed it, a page links to it, or the model composed it.

A `lineage` is the state of a session, followed by those of its ancestors up to the root.

A checkpoint's `url_index` has the URLs of earlier prompts, answers and arguments. It only rules out
a match. A URL is accepted only on the evidence of a journaled message.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any
from urllib.parse import unquote

from yarl import URL

from loopwright.journal.attachments import remove_attachments
from loopwright.journal.entries import Entry, Imported
from loopwright.journal.excerpt import READER
from loopwright.journal.state import IMPORTED_SOURCE, State
from loopwright.messages import Message, Prompt, Reply, ToolResult

# These limits bound the cost of a hostile page. A URL beyond them needs approval.
_MAX_TOKEN_CHARS = 4096
_MAX_PARSED_TOKENS = 1000
_MAX_URL_ENDS = 8
_MAX_ANSWER_LINKS = 200
_SCHEME_SEPARATOR = re.compile("://")
_SCHEME = re.compile(r"(?:(?<![\w/=%&?+.~-])|(?<=\\[nrt]))(?i:https?)\Z")
_TOKEN = re.compile(rf"\S{{1,{_MAX_TOKEN_CHARS}}}")
_URL_END = re.compile(r"""(?=[.,;:!?*]{0,3}(?:["'`<>)\]|\\。，、）」]|\Z))""")
_ENCODED_ALPHANUMERIC = re.compile("%(?:3[0-9]|[46][1-9A-Fa-f]|[57][0-9Aa])")

_MAX_INDEX_BYTES = 2**19  # Each turn reads the index.
_SATURATED_INDEX = b"*"  # It replaces an index that exceeds a limit, and rules out no URL.
_INDEXED_URL = re.compile(r"https?://[!#-&(-;=?-\[\]-~]*")  # Visible ASCII, except "'<>\.


def normalize_url(text: str) -> str | None:
    """Return the normal form of `text`, or None if it is not an HTTP URL.

    A fetch sends this form, so the choice among equivalent spellings carries no data.
    """
    try:
        url = URL(text)
        if url.scheme not in ("http", "https") or not (url.host and url.port):
            return None
        credentials, _, _ = url.raw_authority.rpartition("@")
        host = url.host_subcomponent if url.is_default_port() else url.raw_authority
        authority = (credentials and f"{credentials}@") + str(host).rpartition("@")[2]
        return f"{url.scheme}://{authority}{url.raw_path_qs}"
    except ValueError:
        return None


def _iter_tokens(text: str, keywords: Sequence[str]) -> Iterator[str]:
    """Yield `text` from each URL's start to the next whitespace, if that has all of `keywords`."""
    for separator in _SCHEME_SEPARATOR.finditer(text):
        offset = separator.start()
        if scheme := _SCHEME.search(text, max(offset - len("https"), 0), offset):
            token = match[0] if (match := _TOKEN.match(text, scheme.start())) else ""
            if _has_keywords(token, keywords):
                yield token


def _has_keywords(text: str, keywords: Sequence[str]) -> bool:
    """Return whether `text` has all of `keywords`, or percent-encoding may hide one of them."""
    return all(map(text.__contains__, keywords)) or bool(_ENCODED_ALPHANUMERIC.search(text))


def _iter_urls(text: str, keywords: Sequence[str] = ()) -> Iterator[str]:
    """Yield the normal form of each whole URL in `text`. Skip those that lack any of `keywords`."""
    for token in islice(_iter_tokens(text, keywords), _MAX_PARSED_TOKENS):
        for end in islice(_URL_END.finditer(token), _MAX_URL_ENDS):
            candidate = token[: end.start()]
            is_whole = candidate.count("(") == candidate.count(")")
            if is_whole and len(candidate) < _MAX_TOKEN_CHARS and (url := normalize_url(candidate)):
                yield url


def _iter_url_texts(value: Any) -> Iterator[str]:
    """Yield each string in the JSON `value` that may have a URL."""
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        for item in value:
            yield from _iter_url_texts(item)
    elif isinstance(value, str) and "://" in value:
        yield value


def _contains_url(value: Any, url: str) -> bool:
    """Return whether a string in the JSON `value` has a URL whose normal form is `url`."""
    return any(_is_in_text(text, url) for text in _iter_url_texts(value))


def _is_in_text(text: str, url: str) -> bool:
    # Parsing is slow, so only the URLs that have the words of the path, or the host, are parsed.
    _, _, authority, path = url.split("/", 3)
    keywords = re.findall("[A-Za-z0-9]+", unquote(path))[-8:]
    if not (path or "@" in authority or "xn--" in authority):  # No part of it is case-sensitive.
        text, keywords = text.lower(), [authority]
    return _has_keywords(text, keywords) and url in _iter_urls(text, keywords)


def _is_in_arguments(reply: Reply, url: str) -> bool:
    """Return whether a call in `reply` has `url`, in which case a later result may only echo it."""
    arguments = [call.arguments for call in reply.calls]
    return url.lower() in str(arguments).lower() or _contains_url(arguments, url)


def build_url_index(state: State, entries: Iterable[Entry]) -> bytes:
    """Return the `url_index` of `state`, which is empty or at a checkpoint, and then `entries`."""
    url_index = state.earlier_entries.url_index if state.earlier_entries else b""
    if url_index == _SATURATED_INDEX:
        return url_index
    urls: set[bytes] = set()
    size = len(url_index)
    for value in _iter_indexed_values(entries):
        if not (texts := list(_iter_url_texts(value))):
            continue
        if any(text.count("://") > _MAX_PARSED_TOKENS for text in texts):
            return _SATURATED_INDEX
        # These are the forms in which `_is_in_arguments` and `_is_in_text` can find a URL.
        normal_urls = (url for text in {*texts, *map(str.lower, texts)} for url in _iter_urls(text))
        spellings = " ".join([str(value), *normal_urls]).lower()
        for url in map(str.encode, _INDEXED_URL.findall(spellings)):
            if url not in urls and url not in url_index:
                urls.add(url)
                size += len(url) + 1
        if size > _MAX_INDEX_BYTES:
            return _SATURATED_INDEX
    return url_index + b"".join(url + b" " for url in sorted(urls))


def _iter_indexed_values(entries: Iterable[Entry]) -> Iterator[Any]:
    """Yield the text of each prompt or answer, and the arguments of each reply, in `entries`."""
    for entry in entries:
        match entry:
            case Reply():
                yield [call.arguments for call in entry.calls]
            case Prompt(source="user") | ToolResult(reason="supplied"):
                yield remove_attachments(entry.text)
            case Imported():
                yield from _iter_indexed_values(entry.messages)


def _may_be_earlier_url(state: State, url: str) -> bool:
    """Return whether a prompt, answer or call before the checkpoint of `state` may have `url`."""
    if (earlier_entries := state.earlier_entries) is None:
        return False
    url, url_index = url.lower(), earlier_entries.url_index
    is_indexed = url_index != _SATURATED_INDEX and _INDEXED_URL.fullmatch(url)
    return not is_indexed or url.encode() in url_index


def is_typed_url(lineage: Sequence[State], url: str) -> bool:
    """Return whether the user of `lineage` typed the normalized `url`, in a prompt or an answer."""
    # Only the root has a user. A sub-agent's prompt was written by a model.
    root = lineage[-1]
    if _is_in_prompts(root.user_prompts, url):  # This needs no entry before the checkpoint.
        return True
    if _may_be_earlier_url(root, url) and _is_in_prompts(root.history, url):
        return True
    return any(_is_in_answer(state, url) for state in lineage if state.answered_call_ids)


def _is_in_prompts(messages: Sequence[Message], url: str) -> bool:
    prompts = (item for item in messages if type(item) is Prompt and item.source == "user")
    return any(_contains_url(remove_attachments(prompt.text), url) for prompt in prompts)


def _is_in_answer(state: State, url: str) -> bool:
    for message in state.history if _may_be_earlier_url(state, url) else state.recent.history:
        if type(message) is Reply and _is_in_arguments(message, url):
            return False  # The model offered it as a choice.
        is_answer = type(message) is ToolResult and message.call in state.answered_call_ids
        if is_answer and _contains_url(remove_attachments(message.text), url):
            return True
    return False


def is_linked_url(lineage: Sequence[State], url: str) -> bool:
    """Return whether the normalized `url` reached `lineage` in text that no tainted model wrote."""
    return (
        any(_is_in_trusted_task(state, url) for state in lineage[:-1])
        or any(_is_in_recent_result(state, url) for state in lineage)
        or any(_is_in_any_result(state, url) for state in lineage)
    )


def _is_in_recent_result(state: State, url: str) -> bool:
    """Return whether `url` is a link in the view of `state`, or after its checkpoint, if any.

    This reads no other entry, so it returns False if one of them could make `url` an echo.
    """
    has_import = IMPORTED_SOURCE in state.private_sources
    if not state.earlier_entries or has_import or _may_be_earlier_url(state, url):
        return False
    recent_ids = {item.call for item in state.recent.history if type(item) is ToolResult}
    earlier_results = (
        state.get_result(item.call)  # The view may have only an excerpt, which can cut a URL.
        for item in state.view[::-1]
        if type(item) is ToolResult and item.is_public and item.call not in recent_ids
    )
    return _is_link(state.recent.history, url) or _is_link(filter(None, earlier_results), url)


def _is_in_any_result(state: State, url: str) -> bool:
    log = state.log  # An imported result cannot be verified.
    return _is_link(log.history[len(log.imported_messages) :], url)


def _is_link(messages: Iterable[Message], url: str) -> bool:
    """Return whether a public result in `messages` has `url`, and does not echo an earlier call."""
    is_echo = False
    for message in messages:
        if type(message) is Reply:
            is_echo = is_echo or _is_in_arguments(message, url)
        elif type(message) is ToolResult and message.is_public and not message.failed:
            if url in message.links:
                return True
            # A model writes a sub-agent's answer, and chooses where `read_result` cuts a URL.
            is_composed = is_echo or message.is_tainted or message.tool == READER
            if not is_composed and _contains_url(message.text, url):
                return True
    return False


def _is_in_trusted_task(state: State, url: str) -> bool:
    """Return whether the sub-agent of `state` got `url` in its task, before it had any taint."""
    first_reply = next((item for item in state.history if type(item) is Reply), None)
    if first_reply is None or first_reply.taint:
        return False
    return _contains_url(state.history[0].text, url)


def find_links(lineage: Sequence[State], answer: str) -> tuple[str, ...]:
    """Return the URLs in `answer` that its author, the sub-agent of `lineage`, did not compose."""
    urls = islice(dict.fromkeys(_iter_urls(answer)), _MAX_ANSWER_LINKS)
    return tuple(url for url in urls if is_linked_url(lineage, url))
