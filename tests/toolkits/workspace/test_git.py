"""Git in a view: submodules, a root inside a repository, and work that is only in Git."""

import pytest

from tests.support.workspace import SECRET, Driver, commit_all, read_files, run_git, write_files

pytestmark = pytest.mark.sandbox


def test_a_submodule_has_its_own_status_and_tracked_files(view_kind, driver, root, tmp_path):
    write_files(tmp_path / "library", {"expected.log": "one\n"})
    commit_all(tmp_path / "library")
    run_git(root, "-c", "protocol.file.allow=always", "submodule", "add", tmp_path / "library")
    run_git(root / "library", "remote", "set-url", "origin", f"https://u:{SECRET}@example.test")
    run_git(root, "commit", "-qm", "Add a submodule")
    assert driver.run_command("git status -s; echo two >> library/expected.log") == "(no output)"
    assert driver.run_command("git status --porcelain") == " M library\n"
    assert driver.run_command("git -C library diff").endswith(" one\n+two\n")
    assert SECRET not in driver.run_command("git -C library config --list")
    assert "Not applied" not in driver.apply()
    assert (root / "library/expected.log").read_text() == "one\ntwo\n"


def test_a_secret_in_a_nested_repositorys_history_is_withheld(driver, root):
    write_files(root / "nested", {"id_rsa": f"{SECRET}!", "readme": "Public"})
    commit_all(root / "nested")
    output = driver.run_command("git -C nested cat-file --batch-all-objects --batch | strings")
    assert "Public" in output and SECRET not in output


def test_the_ignore_rules_above_the_root_apply(tmp_path):
    rules = "dist/\n/packages/*/generated\n/kept\n**/api/cache\n*.tmp\n"
    contents = {".gitignore": rules, "packages/.gitignore": "!api/kept.tmp\n"}
    write_files(tmp_path / "all", contents | {"packages/api/venv/a.py": ""})
    commit_all(tmp_path / "all")
    driver = Driver(root := tmp_path / "all/packages/api")
    status = driver.run_command(
        "mkdir dist; touch dist/a generated cache a.tmp kept kept.tmp venv/b.py; git status -s"
    )
    driver.apply()
    assert status == run_git(root, "status", "-s") == "?? kept\n?? kept.tmp\n?? venv/b.py\n"
    assert len(read_files(root)) == 4


@pytest.mark.parametrize("has_tracked_secret", [False, True])
def test_a_stash_and_a_branch_survive_the_users_commit(driver, root, has_tracked_secret):
    if has_tracked_secret:
        run_git(root, "add", "-f", ".env")
        run_git(root, "commit", "-qm", "Add a secret")
    driver.run_command(
        "git checkout -qb trial; echo trial > app.py; git commit -qam Trial; git checkout -q -;"
        "echo stashed > app.py; git stash"
    )
    write_files(root, {"mine.txt": "mine"})
    commit_all(root)
    output = driver.run_command(
        "git stash pop -q; git status -s; cat app.py; git show trial:app.py"
    )
    assert output == " M app.py\nstashed\ntrial\n"


def test_the_view_follows_the_user_to_a_new_branch(driver, root):
    driver.run_command("true")
    run_git(root, "checkout", "-qb", "topic")
    assert driver.run_command("git status -sb") == "## topic\n"


@pytest.mark.parametrize("is_deleted", [False, True])
@pytest.mark.parametrize("is_open", [False, True])
def test_a_secret_that_is_staged_but_not_committed_is_withheld(driver, root, is_deleted, is_open):
    if is_open:
        driver.run_command("git status")
    run_git(root, "add", "-f", ".env")
    if is_deleted:
        (root / ".env").unlink()
    output = driver.run_command(
        "git show :.env; git cat-file --batch-all-objects --batch | strings"
    )
    assert "Guide" in output and SECRET not in output
