"""Fixtures that run a test once on each kind of store. A test module imports those that it uses:

    from tests.support.stores import durable_url, store_url  # noqa: F401

`store_url` is None for memory, where each `open_store(None)` is a new store. Use `store` instead.
"""

import contextlib
import sqlite3
from functools import partial
from pathlib import Path

import pytest

from loopwright import Store, open_store
from loopwright.store.backends.sqlite import SqliteBackend
from tests.support.postgres import add_url_options, create_database

POSTGRES = pytest.param("postgres", marks=pytest.mark.postgres)


def create_store(url, *, timeout=30, **options):
    """Return an unshared store for `url`, which behaves like that of another process."""
    if url.startswith("sqlite"):
        path = Path(url.removeprefix("sqlite:///"))
        return Store(partial(SqliteBackend, path, timeout=timeout), **options)
    from loopwright.store.backends.postgres import PostgresBackend

    return Store(partial(PostgresBackend, add_url_options(url, f"timeout={timeout}")), **options)


@contextlib.contextmanager
def lock_database(url):
    """Block appends to the store at `url` from another connection."""
    if url.startswith("sqlite"):
        connection = sqlite3.connect(url.removeprefix("sqlite:///"), check_same_thread=False)
        statement = "BEGIN IMMEDIATE"
    else:
        connection, statement = pytest.importorskip("psycopg").connect(url), "LOCK TABLE lw_entries"
    with contextlib.closing(connection):
        connection.execute(statement)
        yield


@contextlib.contextmanager
def create_empty_store(kind, directory):
    with contextlib.ExitStack() as stack:
        if kind == "postgres":
            url = stack.enter_context(create_database())
        else:
            url = f"sqlite:///{directory / 'runs.db'}" if kind == "sqlite" else None
        stack.callback(open_store(url).close)
        yield url


@pytest.fixture(params=["memory", "sqlite", POSTGRES])
def store_url(request, tmp_path):
    with create_empty_store(request.param, tmp_path) as url:
        yield url


@pytest.fixture(params=["sqlite", POSTGRES])
def durable_url(request, tmp_path):
    with create_empty_store(request.param, tmp_path) as url:
        yield url


@pytest.fixture(params=[POSTGRES])
def postgres_url(tmp_path):
    with create_empty_store("postgres", tmp_path) as url:
        yield url


@pytest.fixture(params=["memory", "sqlite", POSTGRES])
def store(request, tmp_path):
    with create_empty_store(request.param, tmp_path) as url:
        yield open_store(url)
