import threading

import pytest

from loopwright.models.local.convert import convert_weights
from tests.models.local.fake_hub import FakeHub, build_source_files


@pytest.fixture(autouse=True)
def isolate_cache(request, monkeypatch, tmp_path):
    """Store the test models' prefixes outside the user's cache directory."""
    if not request.node.get_closest_marker("local_model"):
        monkeypatch.setenv("LOOPWRIGHT_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def create_gguf(tmp_path_factory):
    def create_file(**options):
        directory = tmp_path_factory.mktemp("tiny")
        for name, data in build_source_files(**options).items():
            (directory / name).write_bytes(data)
        convert_weights({path.name: path for path in directory.iterdir()}, directory / "tiny.gguf")
        return directory / "tiny.gguf"

    return create_file


@pytest.fixture(scope="session")
def tiny_gguf(create_gguf):
    """A real GGUF file, of a model that generates only "a"."""
    return create_gguf()


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with FakeHub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name in ("HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        yield hub
        hub.resumed.set()
        hub.shutdown()
