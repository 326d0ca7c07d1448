import pytest

from tests.support.workspace import (
    SECRET,
    WITHOUT_OVERLAY,
    Driver,
    commit_all,
    install_bubblewrap_script,
    write_files,
)


@pytest.fixture(autouse=True)
def data_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("LOOPWRIGHT_HOME", str(tmp_path / "data"))
    return tmp_path / "data"


@pytest.fixture(params=["overlay", "copy"])
def view_kind(request, tmp_path, monkeypatch):
    if request.param == "copy":
        monkeypatch.setenv("PATH", install_bubblewrap_script(tmp_path / "old", WITHOUT_OVERLAY))
    return request.param


@pytest.fixture
def root(tmp_path):
    contents = {
        "app.py": "one\ntwo\n",
        "docs/guide.md": "Guide\n",
        "docs/deep/notes.md": "Notes\n",
        ".gitignore": ".env\nbuild/\n*.log\n",
        ".env": f"TOKEN={SECRET}\n",
    }
    write_files(tmp_path / "project", contents)
    commit_all(tmp_path / "project")
    return tmp_path / "project"


@pytest.fixture
def driver(root):
    return Driver(root)
