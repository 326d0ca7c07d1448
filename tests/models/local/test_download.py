"""Model downloads from a fake hub. Each run of the program is a real process."""

import os
import signal
import subprocess
import sys
import time

import pytest

import loopwright as lw
from tests.models.local.fake_hub import build_source_files
from tests.support.processes import filter_dev_mode_output

GGUF_REPOSITORY, SOURCE_REPOSITORY = "ggml-org/SmolLM3-3B-GGUF", "HuggingFaceTB/SmolLM3-3B"
FILENAME = "SmolLM3-Q4_K_M.gguf"
CHUNK_BYTES = 10 * 2**20  # The size of huggingface_hub's writes.
PROGRAM = """
import asyncio, sys, loopwright as lw
try:
    print(asyncio.run(lw.model(sys.argv[1], max_tokens=3).ask("Hi")).text)
except KeyboardInterrupt:
    sys.exit(130)
"""


def start_program(spec="local"):
    command = [sys.executable, "-X", "dev", "-c", PROGRAM, spec]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def wait_for_output(process):
    output, stderr = process.communicate()
    assert process.returncode == 0, stderr
    return output.strip(), filter_dev_mode_output(stderr)


def list_cached_files(tmp_path):
    files = (tmp_path / "cache/models").rglob("*")
    return [path.name for path in files if path.is_file() and path.suffix != ".lock"]


async def get_error_message(spec="local"):
    with pytest.raises(lw.ModelError) as exc_info:
        await lw.model(spec, context_window=999).ask("Hi")  # No other test loads this window.
    return str(exc_info.value)


def test_gguf_file_is_downloaded_once_with_progress_output(hub, tiny_gguf, tmp_path):
    hub.repositories[GGUF_REPOSITORY] = {
        FILENAME: tiny_gguf.read_bytes(),
        "SmolLM3-f16.gguf": b"large",
    }
    output, stderr = wait_for_output(start_program())
    assert output == "aaa"
    assert stderr.startswith(
        f"Downloading {tiny_gguf.stat().st_size / 1e6:.1f} MB from {GGUF_REPOSITORY}"
    )
    assert "100%" in stderr
    assert hub.downloads == [(FILENAME, 0)]

    hub.request_count = 0
    assert wait_for_output(start_program()) == ("aaa", "")
    assert hub.request_count == 0
    assert list_cached_files(tmp_path) == ["SmolLM3-3B.gguf"]


def test_two_processes_build_from_the_original_weights_only_once(hub, tmp_path):
    hub.repositories[SOURCE_REPOSITORY] = build_source_files("b") | {"README.md": b"Not needed."}
    hub.pause_offset = 1
    first_process = start_program()
    assert hub.paused.wait(60)
    second_process = start_program()
    assert any("Waiting for another process" in line for line in second_process.stderr)
    hub.resumed.set()
    assert wait_for_output(first_process)[0] == wait_for_output(second_process)[0] == "bbb"
    assert sorted(name for name, _ in hub.downloads) == sorted(build_source_files())
    assert list_cached_files(tmp_path) == ["SmolLM3-3B.gguf"]


def test_build_uses_the_hub_cache_and_replaces_a_partial_file(hub, tmp_path):
    files = hub.repositories[SOURCE_REPOSITORY] = build_source_files()
    hub_cache = tmp_path / "hf/hub/models--HuggingFaceTB--SmolLM3-3B"
    work_directory = tmp_path / "cache/models/SmolLM3-3B.work"
    for path, data in {
        hub_cache / "refs/main": b"abc",
        hub_cache / "snapshots/abc/model-1.safetensors": files["model-1.safetensors"],
        work_directory / "model-2.safetensors": files["model-2.safetensors"],
        work_directory / "built.gguf": b"GGUF, truncated",
    }.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    assert wait_for_output(start_program())[0] == "aaa"
    assert not [name for name, _ in hub.downloads if name.endswith(".safetensors")]
    assert (hub_cache / "snapshots/abc/model-1.safetensors").exists()


@pytest.mark.parametrize("interruption", ["ctrl-c", "kill"])
def test_interrupted_download_exits_cleanly_and_resumes(hub, tiny_gguf, tmp_path, interruption):
    if interruption == "ctrl-c" and os.name == "nt":
        pytest.skip("Windows cannot send Ctrl-C to one process")
    hub.repositories[GGUF_REPOSITORY] = {
        FILENAME: tiny_gguf.read_bytes() + bytes(CHUNK_BYTES + 2**20)
    }
    hub.pause_offset = CHUNK_BYTES + 1
    process = start_program()
    while not any(path.stat().st_size == CHUNK_BYTES for path in tmp_path.rglob("*.part")):
        assert process.poll() is None
        time.sleep(0.02)
    process.send_signal(signal.SIGINT) if interruption == "ctrl-c" else process.kill()
    _, stderr = process.communicate()  # The worker shares this pipe, so it has exited too.
    assert "Traceback" not in stderr and "Warning" not in stderr
    assert interruption == "kill" or process.returncode == 130

    hub.pause_offset = None
    output, stderr = wait_for_output(start_program())
    assert output == "aaa"
    assert "Downloading the last 1.1 MB of 11.6 MB" in stderr
    assert hub.downloads == [(FILENAME, 0), (FILENAME, CHUNK_BYTES)]


async def test_corrupt_download_is_deleted(hub, tiny_gguf, tmp_path):
    hub.repositories[GGUF_REPOSITORY], hub.metadata_overrides[FILENAME] = (
        {FILENAME: tiny_gguf.read_bytes()},
        {"oid": "0" * 64},
    )
    assert "failed its SHA-256 check" in await get_error_message()
    assert list_cached_files(tmp_path) == []


async def test_insufficient_disk_space_is_reported_before_the_download(hub):
    hub.repositories[GGUF_REPOSITORY], hub.metadata_overrides[FILENAME] = (
        {FILENAME: b""},
        {"size": 10**16},
    )
    assert "LOOPWRIGHT_CACHE" in await get_error_message()
    assert hub.downloads == []


async def test_http_error_does_not_fall_back_to_the_source_weights(hub):
    hub.repositories[SOURCE_REPOSITORY], hub.error_status = build_source_files(), 400
    assert "HTTP 400" in await get_error_message()
    assert hub.downloads == []


def test_selector_resolves_to_a_file_and_is_cached(hub, tiny_gguf, create_gguf):
    hub.repositories["me/tiny"] = {
        "mmproj-Q4_K_M.gguf": b"vision",
        "tiny-Q4_K_M.gguf": tiny_gguf.read_bytes(),
        "big/tiny-Q8_0.gguf": create_gguf(letter="c").read_bytes(),
    }
    specs = ["local:me/tiny", "local:me/tiny:q8_0", "local:me/tiny:big/tiny-Q8_0.gguf"]
    assert [wait_for_output(start_program(spec))[0] for spec in specs] == ["aaa", "ccc", "ccc"]
    assert len(hub.downloads) == 2
    hub.request_count = 0
    assert wait_for_output(start_program("local:me/tiny:Q8_0")) == ("ccc", "")
    assert hub.request_count == 0


async def test_every_shard_of_a_split_model_is_downloaded(hub):
    shards = [f"big-Q4_0-0000{number}-of-00002.gguf" for number in (1, 2)]
    hub.repositories["me/big"] = dict.fromkeys([*shards, "big-Q8_0.gguf"], b"junk")
    assert f"{shards[0]} is not a GGUF model" in await get_error_message("local:me/big")
    assert [name for name, _ in hub.downloads] == shards


@pytest.mark.parametrize(
    ("spec", "expected_message"),
    [
        ("local:me/tiny:Q2_K", "It has tiny-Q8_0.gguf"),
        ("local:me/plain", "has no GGUF file"),
        ("local:me/typo", "does not serve me/typo"),
        ("local:models/absent.gguf", "there is no file"),
    ],
)
async def test_invalid_model_name_raises_an_error_with_the_cause(hub, spec, expected_message):
    hub.repositories = {"me/tiny": {"tiny-Q8_0.gguf": b""}, "me/plain": {"config.json": b"{}"}}
    assert expected_message in await get_error_message(spec)
