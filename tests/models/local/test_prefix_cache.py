"""The on-disk prefix cache, on the real llama.cpp server and a model with one token per byte."""

import asyncio
import os
import shutil
import stat
from array import array

import pytest

import loopwright as lw
from loopwright.models.local.server import get_server

INSTRUCTIONS = "Answer in one word. " * 10


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "cache/prefixes"


@pytest.fixture
def model_path(tiny_gguf, tmp_path):
    """A copy of the model, which therefore has its own server."""
    path = str(shutil.copy(tiny_gguf, tmp_path))
    yield path
    stop_server(path)


def stop_server(model_path):
    process = get_server(model_path).process
    process.kill()
    process.wait()


async def send_prompt(model_path, prompt="Hi", instructions=INSTRUCTIONS, **options):
    model = lw.model(f"local:{model_path}", max_tokens=3, **options)
    reply = await model.reply(lw.Request((lw.Prompt(prompt),), instructions))
    assert reply.text == "aaa"
    return reply


def encode_tokens(text):
    return array("i", list(text.encode())).tobytes()


async def test_new_server_restores_the_prefix_without_rewriting_it(model_path, directory):
    await send_prompt(model_path)
    (path,) = directory.iterdir()
    inode = path.stat().st_ino
    stop_server(model_path)
    reply = await send_prompt(model_path, "Another question")
    assert reply.usage.cache_read > len(INSTRUCTIONS) > reply.usage.input
    assert [path.stat().st_ino for path in directory.iterdir()] == [inode]


async def test_restore_keeps_another_conversation_in_memory(model_path):
    await send_prompt(model_path)
    stop_server(model_path)
    await send_prompt(model_path, "x" * 500, "Other instructions.")
    await send_prompt(model_path)
    reply = await send_prompt(model_path, "x" * 500 + "?", "Other instructions.")
    assert reply.usage.cache_read > 500


async def test_concurrent_requests_store_no_conversation_text(model_path, directory):
    await send_prompt(model_path, "secret")
    await asyncio.gather(
        *(send_prompt(model_path, "secret", f"Rule {index}.") for index in range(8))
    )
    contents = [path.read_bytes() for path in directory.iterdir()]
    assert any(encode_tokens(INSTRUCTIONS) in data for data in contents)
    assert not any(encode_tokens("secret") in data for data in contents)
    assert {path.suffix for path in directory.iterdir()} == {".bin"}


@pytest.mark.skipif(os.name == "nt", reason="Windows has no POSIX file modes")
async def test_cache_is_readable_only_by_its_owner(model_path, directory):
    directory.mkdir(0o755, parents=True)
    await send_prompt(model_path)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (directory, *directory.iterdir())]
    assert modes == [0o700, 0o600]


@pytest.mark.parametrize("corrupt", [lambda data: data[:99], lambda data: data[:-4] + b"\xff" * 4])
async def test_corrupt_file_is_replaced(model_path, directory, corrupt):
    await send_prompt(model_path)
    (path,) = directory.iterdir()
    original_bytes = path.read_bytes()
    path.write_bytes(corrupt(original_bytes))
    stop_server(model_path)
    await send_prompt(model_path)
    assert [path.read_bytes() for path in directory.iterdir()] == [original_bytes]


async def test_changed_model_file_does_not_reuse_the_prefix(model_path, directory):
    await send_prompt(model_path)
    stop_server(model_path)
    os.utime(model_path, (0, 0))
    await send_prompt(model_path)
    assert len(list(directory.iterdir())) == 2


async def test_least_recently_used_file_is_evicted_at_the_size_limit(model_path, directory):
    await send_prompt(model_path, instructions="Rule 1.")
    (oldest_path,) = directory.iterdir()
    os.utime(oldest_path, (0, 0))
    get_server(model_path).prefix_cache.max_bytes = 2 * oldest_path.stat().st_size
    for instructions in ("Rule 2.", "Rule 3.", INSTRUCTIONS):  # The last exceeds the limit alone.
        await send_prompt(model_path, instructions=instructions)
    assert len(list(directory.iterdir())) == 2
    assert not oldest_path.exists()


async def test_cache_option_disables_the_cache(model_path, directory):
    await send_prompt(model_path, cache=False)
    assert list(directory.iterdir()) == []


async def test_request_succeeds_if_the_directory_cannot_be_created(model_path, directory):
    directory.parent.mkdir()
    directory.write_text("A file.")
    await send_prompt(model_path)


async def test_request_succeeds_if_the_directory_is_deleted(model_path, directory):
    await send_prompt(model_path)
    shutil.rmtree(directory)
    await send_prompt(model_path, instructions="Other instructions.")
