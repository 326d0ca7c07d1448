"""The SQL condition that selects the sessions which match a search."""

import re

from loopwright.journal.database import Transaction
from loopwright.store.search_index import has_index
from loopwright.store.search_terms import extract_query_terms

_MAX_QUERY_TERMS = 256

type Condition = tuple[str, list[str]]
"""SQL over `lw_sessions`, and its parameters."""


def build_search_condition(tx: Transaction, query: str, prefix_length: int) -> Condition:
    """Return the condition for `tx` that a match of `query` meets.

    The first `prefix_length` characters of a session's id and user are not searched.
    """
    substring_sql, patterns = _build_substring_condition(tx, query, prefix_length)
    terms = [term.hex() for term in extract_query_terms(query)[:_MAX_QUERY_TERMS]]
    if not (terms and has_index(tx)):
        return substring_sql, patterns
    if tx.dialect == "sqlite":
        # `+` keeps the scan in `updated` order, so that it stops when the page is full.
        words_sql = "+num IN (SELECT rowid FROM lw_search WHERE lw_search MATCH ?)"
        return f"({words_sql} OR {substring_sql})", [" ".join(terms), *patterns]
    # The matches must come from the index, and be hashed, which requires that they fit `work_mem`.
    tx.execute("SET LOCAL enable_seqscan = off")
    tx.execute("SET LOCAL work_mem = '256MB'")
    words_sql = "num IN (SELECT session FROM lw_search_terms WHERE terms @@ ?::tsquery)"
    return f"({words_sql} OR {substring_sql})", [" & ".join(terms), *patterns]


def _build_substring_condition(tx: Transaction, text: str, prefix_length: int) -> Condition:
    """Match `text` in any case for `tx`, after the first `prefix_length` characters of names."""
    names = ["id", "coalesce(owner, '')"]
    if prefix_length:
        names = [f"substr({name}, {prefix_length + 1})" for name in names]
    columns = " || ' ' || ".join([*names, "title"])
    if text.isascii():  # LIKE folds only ASCII in SQLite and in the C locale, which is fastest.
        operator = "LIKE" if tx.dialect == "sqlite" else 'COLLATE "C" ILIKE'
        pattern = "%" + re.sub(r"[%_!]", r"!\g<0>", text) + "%"
        return f"({columns}) {operator} ? ESCAPE '!'", [pattern]
    cases = [_list_cases(char) for char in text]
    if tx.dialect == "postgres":
        classes = (f"[{chars}]" if len(chars) > 1 else re.escape(chars) for chars in cases)
        # A regular expression is slow, so it is applied only to text that is not ASCII.
        is_multibyte_sql = f"octet_length({columns}) > length({columns})"
        return f"({is_multibyte_sql} AND {columns} ~ ?)", ["".join(classes)]
    # GLOB is several times faster if a literal follows `*`, so each first character has a pattern.
    suffix = "".join(map(_build_glob_class, cases[1:]))
    patterns = [f"*{_build_glob_class(char)}{suffix}*" for char in cases[0]]
    return f"({' OR '.join([f'{columns} GLOB ?'] * len(patterns))})", patterns


def _list_cases(char: str) -> str:
    return "".join({case for case in (char, char.lower(), char.upper()) if len(case) == 1})


def _build_glob_class(chars: str) -> str:
    return f"[{chars}]" if len(chars) > 1 or chars in "*?[" else chars
