"""Conversion of journal entries and queries to the terms of the full-text index.

Both databases receive finished terms, so they match alike in any locale, and no input is ever
query syntax. A change to these rules needs a migration that rebuilds the index.
"""

import contextlib
import hashlib
import re
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import chain, islice, pairwise

import msgspec

from loopwright.journal.entries import Decision, Entry, Imported
from loopwright.messages import Prompt, Reply

TERM_BYTES = 6
"""A term is a word's hash. FTS5 can keep a deleted term as a page's key, so it must not be text."""

MAX_TEXT_CHARS = 1_000_000
MAX_TEXT_WORDS = 20_000
"""The number of distinct words taken from one text, so that later messages fit in the index."""

# Accents, Hebrew and Arabic vowel points, soft hyphens, joiners and variation selectors.
_IGNORED_MARKS = (
    "[\u00ad\u0300-\u036f\u0591-\u05bd\u05bf-\u05c7\u064b-\u065f\u200c\u200d\ufe00-\ufe0f]"
)
_LETTER_FOLDING = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "ı": "i", "æ": "ae", "œ": "oe"})
# Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han have no spaces; Korean attaches its particles.
_UNSPACED_RUN = (
    "[\u0e00-\u109f\u1780-\u17ff\u3005\u3041-\u30fa\u30fc-\u30ff\u3400-\u9fff\uac00-\ud7a3"
    "\U00020000-\U000323af]+"
)
_WORD = re.compile(r"[\w\u0900-\u0963\u0966-\u0dff]+")  # `\w` omits the Indic vowel signs.
_LONG_NUMBER = re.compile(r"\d{4,}")
_EMAIL_ADDRESS = re.compile(r"(?<![\w.+-])[.+-]*+([\w.+-]++@[\w-]++(?:\.[\w-]++)+)")


def extract_entry_terms(entries: Iterable[Entry]) -> list[bytes]:
    """Return the distinct terms of the prompts, answers and tool arguments in `entries`."""
    texts = dict.fromkeys(_iter_searchable_texts(entries))
    return list(map(_hash_word, dict.fromkeys(chain.from_iterable(map(_split_words, texts)))))


def extract_query_terms(query: str) -> list[bytes]:
    """Return the distinct terms that a session must have to match `query`."""
    return list(map(_hash_word, _split_words(query, is_query=True)))


def _iter_searchable_texts(entries: Iterable[Entry]) -> Iterator[str]:
    """Yield only text of `entries` that the API shows to every reader, as a match reveals it."""
    for entry in entries:
        match entry:
            case Reply():
                yield _decode_answer(entry.text)
                for call in entry.calls:
                    yield call.raw if call.arguments is None else _join_values(call.arguments)
            case Prompt(source="user"):
                yield entry.text
            case Decision():
                yield _join_values(entry.arguments)
            case Imported():
                yield from _iter_searchable_texts(entry.messages)


def _decode_answer(text: str) -> str:
    """Return `text`, or its values if it is JSON, whose escapes would hide words."""
    if text.startswith(("{", "[")) and "\\" in text:
        with contextlib.suppress(msgspec.DecodeError, RecursionError):
            return _join_values(msgspec.json.decode(text))
    return text


def _join_values(data: object) -> str:
    """Return the strings and numbers in the JSON `data`, at any depth."""
    values, texts = [data], []
    for value in values:
        if isinstance(value, dict | list):
            values += value.values() if isinstance(value, dict) else value
        elif type(value) in (str, int, float):
            texts.append(str(value))
    return " ".join(texts)


def _split_words(text: str, *, is_query: bool = False) -> Iterable[str]:
    """Return the distinct words of `text`, without case or accents.

    Unless it `is_query`, the numbers inside words count too, so that "48213" finds "ORD48213".
    """
    text = text[:MAX_TEXT_CHARS]
    unspaced_runs = []
    if text.isascii():
        text = text.lower()
    else:
        text = unicodedata.normalize("NFKD", text.replace("™", " ")).casefold()
        text = unicodedata.normalize("NFC", re.sub(_IGNORED_MARKS, "", text))
        unspaced_runs = re.findall(_UNSPACED_RUN, text)
        text = re.sub(_UNSPACED_RUN, " ", text).translate(_LETTER_FOLDING)
    words = chain(
        _EMAIL_ADDRESS.findall(text) if "@" in text else (),
        _WORD.findall(text.replace("_", " ")),
        () if is_query else _LONG_NUMBER.findall(text),
        chain.from_iterable(unspaced_runs),
        (first + second for run in unspaced_runs for first, second in pairwise(run)),
    )
    return islice(dict.fromkeys(words), MAX_TEXT_WORDS)


def _hash_word(word: str) -> bytes:
    return hashlib.blake2s(word.encode(), digest_size=TERM_BYTES).digest()
