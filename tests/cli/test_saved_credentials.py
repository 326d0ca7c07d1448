"""Saved options contain no credentials, and a command that needs one names its option."""

import json
import os
import sqlite3
from contextlib import closing

import pytest

SECRET = "hunter2-credential"
MODEL = ("-m", "openai-chat:mine", "-o", "price", "[0, 0]")


def get_database_path(cli):
    return cli.directory.parent / "home" / "recipes.db"


def build_options(kind):
    """Return the name and the value of an option that has `SECRET`."""
    url = os.environ["OPENAI_BASE_URL"]
    return {
        "header": ("-o", "headers", json.dumps({"x-team": SECRET})),
        "extra": ("-o", "extra", json.dumps({"metadata": {"access_token": SECRET}})),
        "query": ("--base-url", f"{url}?api-key={SECRET}"),
        "user": ("--base-url", " " + url.replace("//", f"//{SECRET}:x@")),
        "list": ("-o", "extra", json.dumps({"api_keys": [SECRET], "db_pass": SECRET})),
        "setting": ("-o", "base_url", f"{url}?key={SECRET}"),
        "password": ("--sql", f"postgresql://ann:{SECRET}@/shop?host=/nonexistent"),
        "parameter": ("--sql", f"postgresql:///shop?host=/nonexistent&password={SECRET}"),
    }[kind]


@pytest.mark.parametrize(
    "kind", ["header", "extra", "query", "user", "list", "setting", "password", "parameter"]
)
def test_a_credential_is_not_saved_and_must_be_passed_again(cli, kind):
    options = build_options(kind)
    pending = cli.start_paused_run(*MODEL, *options, "--session", "s")
    cli("fork", "s", *options)
    assert SECRET.encode() not in get_database_path(cli).read_bytes()

    error = cli("approve", pending["id"], exit_code=2).stderr
    assert f"Pass {' '.join(options[:-1])} again" in error and SECRET not in error
    assert len(cli.provider.requests) == 1 and cli.ledger == []
    cli("approve", pending["id"], *options)
    assert cli.ledger == ["refund 7 1"]
    cli("replay", "s")
    cli("run", "-c", "hi", exit_code=2)


def test_options_without_credentials_are_restored(cli):
    headers = json.dumps({"Anthropic-Beta": "a-feature", "x-api-key": ""})
    url = os.environ["OPENAI_BASE_URL"] + "?api-version=1"
    cli("run", "hi", *MODEL, "--base-url", url, "-o", "headers", headers)
    cli("run", "-c", "again")
    assert "a-feature" in cli.provider.requests[-1].headers.values()


def test_another_model_needs_no_credential_of_the_saved_one(cli):
    cli("run", "hi", *MODEL, *build_options("header"))
    cli("run", "-c", "again", "-m", "anthropic:claude-sonnet-5-6")
    cli("run", "-c", "once more")


def test_a_credential_that_version_0_1_0_saved_is_used_once_and_erased(cli):
    cli("run", "hi", *MODEL)
    options = {"models": [MODEL[1]], "settings": [MODEL[3:], build_options("header")[1:]]}
    with closing(sqlite3.connect(get_database_path(cli))) as connection, connection:
        connection.execute("UPDATE recipes SET recipe = ?", (json.dumps(options).encode(),))
    cli("run", "-c", "again")
    assert SECRET in cli.provider.requests[-1].headers.values()
    assert SECRET.encode() not in get_database_path(cli).read_bytes()
