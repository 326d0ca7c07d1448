"""`apply_changes` writes exactly the diff that was shown, and nothing that the user has edited."""

import errno
import fcntl
import itertools
import os
import random
import shutil
import stat
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import loopwright as lw
from loopwright.testing import ScriptedModel, call
from loopwright.toolkits import files
from tests.support.processes import Worker
from tests.support.workspace import (
    SECRET,
    Driver,
    get_last_tool_result,
    read_files,
    run_git,
    write_files,
)

pytestmark = pytest.mark.sandbox


def test_every_kind_of_change_is_shown_and_applied(view_kind, driver, root):
    (root / "app.py").chmod(0o640)
    before = read_files(root)
    driver.run_command(
        "echo three >> app.py; chmod +x app.py; mv docs/guide.md manual.md; rm -r docs; "
        "printf '\\0\\1' > logo.bin; mkdir -p a/b; touch a/b/empty; ln -s ../app.py a/link; "
        "echo x > $'line\\nbreak\\xff'"
    )
    pending = driver.request_apply()
    assert read_files(root) == before
    for expected in (
        "old mode 100644\nnew mode 100755\n--- a/app.py\n+++ b/app.py\n@@ -1,2 +1,3 @@\n",
        "rename from docs/guide.md\nrename to manual.md\n",
        "deleted file mode 100644\n--- a/docs/deep/notes.md\n+++ /dev/null\n",
        "Binary files /dev/null and b/logo.bin differ (0 to 2 bytes)\n",
        "new file mode 120000\n",
        '+++ "b/line\\nbreak\\udcff"\n',
    ):
        assert expected in pending.preview
    assert driver.approve(pending).status == "ok"
    assert {path: str(content) for path, content in read_files(root).items()} == {
        **{path: str(before[path]) for path in (".env", ".gitignore")},
        "app.py": str(b"one\ntwo\nthree\n"),
        "manual.md": str(b"Guide\n"),
        "logo.bin": str(b"\0\1"),
        "a/b/empty": str(b""),
        "a/link": "../app.py",
        "line\nbreak\udcff": str(b"x\n"),
    }
    assert stat.S_IMODE((root / "app.py").stat().st_mode) == 0o750
    assert not (root / "docs").exists()
    assert "no changes" in driver.call_tool("apply_changes").text


def test_the_preview_includes_the_earlier_calls_of_its_reply(driver, root):
    edit = call("edit_file", path="app.py", old="two", new="2")
    [pending] = driver.run([edit, call("apply_changes")]).pending
    assert "-two\n+2\n" in pending.preview
    driver.approve(pending)
    assert (root / "app.py").read_text() == "one\n2\n"


def test_ignored_and_withheld_files_and_unsafe_links_stay_out(view_kind, driver, root):
    write_files(root, {"build/tracked.txt": "old\n", ".git/info/exclude": "scratch.txt\n"})
    run_git(root, "add", "-f", "build/tracked.txt")
    before, git_files = read_files(root), sorted((root / ".git").rglob("*"))
    driver.run_command(
        "echo x | tee run.log build/out.o scratch.txt .env docs/id_rsa;"
        "echo new > build/tracked.txt; git commit -qam Second; rm .git;"
        "mkdir -p .git/hooks __pycache__; touch .git/hooks/pre-push __pycache__/a.pyc; mkfifo pipe;"
        "ln -s /etc absolute; ln -s ../.. docs/parent; ln -s .env alias; ln -s docs/../../x inner"
    )
    preview = driver.apply()
    assert read_files(root) == before | {"build/tracked.txt": b"new\n"}
    assert sorted((root / ".git").rglob("*")) == git_files
    assert "Not applied (ignored): build/out.o, run.log, scratch.txt\n" in preview
    assert "Not applied (unsafe link): absolute, alias, docs/parent, inner\n" in preview
    assert SECRET not in preview


def test_deleting_a_directory_keeps_its_withheld_and_ignored_files(view_kind, driver, root):
    write_files(root, {"docs/.env": SECRET, "docs/old.log": "log"})
    driver.run_command("rm -r docs")
    driver.apply()
    assert sorted(os.listdir(root / "docs")) == [".env", "old.log"]


def test_a_link_in_the_root_is_replaced_and_never_followed(view_kind, driver, root, tmp_path):
    write_files(tmp_path, {"outside/file": SECRET})
    (root / "directory").symlink_to(tmp_path / "outside")
    (root / "file").symlink_to(tmp_path / "outside/file")
    driver.run_command("rm directory file; mkdir directory; echo new | tee directory/file file")
    assert SECRET not in driver.apply()
    assert read_files(tmp_path / "outside") == {"file": SECRET.encode()}
    assert (root / "directory/file").read_text() == (root / "file").read_text() == "new\n"


def test_a_directory_that_became_a_link_after_the_preview_is_refused(driver, root, tmp_path):
    driver.call_tool("write_file", path="docs/new.md", text="new")
    pending = driver.request_apply()
    (root / "docs").rename(tmp_path / "moved")
    (root / "docs").symlink_to(tmp_path / "moved")
    assert "Nothing was applied" in driver.approve(pending).text
    assert not (tmp_path / "moved/new.md").exists()


USER_EDITS = {
    "overwritten": lambda path: path.write_text("user\n"),
    "replaced": lambda path: (path.unlink(), path.write_text("user\n")),
    "deleted": lambda path: path.unlink(),
}


@pytest.mark.parametrize("is_before_preview", [True, False])
@pytest.mark.parametrize("edit", USER_EDITS)
def test_a_users_edit_is_never_overwritten(view_kind, driver, root, edit, is_before_preview):
    driver.run_command("echo agent | tee app.py other.txt")
    pending = None if is_before_preview else driver.request_apply()
    USER_EDITS[edit](root / "app.py")
    edited_files = read_files(root)
    result = driver.approve(pending) if pending else driver.call_tool("apply_changes")
    assert result.failed and "edits outside the workspace to: app.py" in result.text
    assert read_files(root) == edited_files

    assert driver.run_command("cat app.py.loopwright-conflict") == "agent\n"
    driver.run_command("echo redone >> app.py")
    driver.apply()
    expected = edited_files.get("app.py", b"") + b"redone\n"
    assert read_files(root) == edited_files | {"app.py": expected, "other.txt": b"agent\n"}


def test_a_file_that_the_user_adds_to_a_deleted_directory_is_kept(view_kind, driver, root):
    driver.run_command("rm -r docs")
    write_files(root, {"docs/deep/mine.md": "mine"})
    assert "mine.md" not in driver.apply()
    assert read_files(root / "docs") == {"deep/mine.md": b"mine"}
    assert driver.run_command("cat docs/deep/mine.md") == "mine"


def test_write_file_refuses_a_file_that_changed_since_it_was_read(driver, root):
    driver.call_tool("read_file", path="app.py")
    (root / "app.py").write_text("user\n")
    assert "Read it again" in driver.call_tool("write_file", path="./app.py", text="stale").text
    assert driver.call_tool("read_file", path="app.py").text == "user\n"
    assert driver.call_tool("write_file", path="app.py", text="fresh").status == "ok"


def test_changes_made_after_the_preview_are_not_applied(driver, root):
    def run_while_pending(command):
        driver.agent.replace(
            model=ScriptedModel(call("run_command", command=command), "Done.")
        ).run_sync("One more thing.", session="s", keep_pending=True)

    driver.run_command("echo shown > app.py")
    pending = driver.request_apply()
    run_while_pending("echo later > later.txt")
    driver.approve(pending)
    assert (root / "app.py").read_text() == "shown\n" and not (root / "later.txt").exists()

    pending = driver.request_apply()
    run_while_pending("echo other > later.txt")
    assert "since the diff was shown" in driver.approve(pending).text
    assert not (root / "later.txt").exists()


def test_a_denial_changes_nothing_and_keeps_the_work(driver, root):
    driver.run_command("echo new > app.py")
    driver.agent.resume_sync("s", deny=[driver.request_apply()])
    assert (root / "app.py").read_text() == "one\ntwo\n"
    assert "+new\n" in driver.request_apply().preview


def test_a_large_file_is_summarized_and_applied(driver, root):
    driver.run_command("seq 400000 > rows.csv")
    assert "(0 to 2,688,895 bytes), but the changes are too large to show" in driver.apply()
    assert (root / "rows.csv").stat().st_size == 2_688_895


def approve_until_write(root, url, data_directory, pending, write_index):
    """Approve `pending`, and exit abruptly before the change to `root` with `write_index`."""
    os.environ["LOOPWRIGHT_HOME"] = str(data_directory)
    counter = itertools.count()

    def exit_before(function):
        def call_function(*args, **kwargs):
            descriptor = kwargs.get("dir_fd", kwargs.get("dst_dir_fd"))
            path = os.readlink(f"/proc/self/fd/{descriptor}") if descriptor else ""
            if path.startswith(str(root)) and next(counter) == write_index:
                os._exit(1)
            return function(*args, **kwargs)

        return call_function

    os.replace, os.unlink, os.rmdir = map(exit_before, (os.replace, os.unlink, os.rmdir))
    return Driver(root, store=url).approve(pending).status


def test_a_crash_at_each_write_is_finished_by_a_resume(tmp_path, data_directory):
    for write_index in itertools.count():
        root, url = tmp_path / f"root{write_index}", f"sqlite:///{tmp_path}/{write_index}.db"
        write_files(root, {"a": "old", "b/c": "old"})
        driver = Driver(root, store=url)
        driver.run_command("printf new > a; rm -r b; printf new > b; mkdir d; printf new > d/e")
        arguments = root, url, data_directory, driver.request_apply(), write_index
        with Worker(approve_until_write, *arguments) as worker:
            status = worker.wait_for_result()
        assert set(read_files(root).values()) <= {b"old", b"new"}
        result = driver.agent.resume_sync("s")
        assert result.done and get_last_tool_result(result).status == "ok"
        assert read_files(root) == dict.fromkeys(("a", "b", "d/e"), b"new")
        assert sorted(os.listdir(root)) == ["a", "b", "d"]
        if status is not None:
            break
    assert status == "ok" and write_index >= 5


def generate_command(generator):
    path, target = ("/".join(generator.choices("ab", k=generator.randint(1, 3))) for _ in "12")
    return generator.choice(
        [
            f"mkdir -p $(dirname {path}); echo {generator.randrange(3)} >> {path}",
            f"rm -rf {path}; mkdir -p $(dirname {path}); echo {generator.randrange(3)} > {path}",
            f"rm -rf {path}",
            f"test -f {path} && chmod +x {path}",
            f"test -f {path} && ! test -e {target} && mv {path} {target}",
        ]
    )


def describe_files(root):
    executables = {path for path in read_files(root) if os.access(root / path, os.X_OK)}
    return read_files(root), executables


@pytest.mark.parametrize("seed", range(int(os.environ.get("LOOPWRIGHT_TEST_SEEDS", 3))))
def test_random_commands_have_the_same_effect_as_on_a_plain_copy(view_kind, tmp_path, seed):
    generator, root, oracle = random.Random(seed), tmp_path / "root", tmp_path / "oracle"
    write_files(root, {"a/a": "1\n", "a/b/a": "2\n", "a/b/b": "3\n", "b": "4\n"})
    shutil.copytree(root, oracle)
    driver = Driver(root)
    for round_index in range(8):
        if seed % 2:  # Python's variables keep one mount in use across the applies.
            driver.run_python(f"x = {round_index}")
        commands = [generate_command(generator) for _ in range(generator.randint(1, 4))]
        # Git has no empty directories either.
        script = "; ".join([*commands, "find . -mindepth 1 -type d -empty -delete"])
        subprocess.run(["bash", "-c", script], cwd=oracle, capture_output=True)
        if describe_files(root) == describe_files(oracle) or generator.random() < 0.6:
            before = describe_files(root)
            driver.run_command(script)
            assert describe_files(root) == before
            if before != describe_files(oracle):
                driver.apply()
        else:  # The user makes the changes.
            subprocess.run(["bash", "-c", script], cwd=root, capture_output=True)
        assert describe_files(root) == describe_files(oracle), script
        listing = driver.run_command(f"echo {round_index}; find . -type f | sort | xargs -r cat")
        expected = b"".join(content for _, content in sorted(read_files(oracle).items()))
        assert listing == f"{round_index}\n{expected.decode()}", script


async def test_the_file_tools_preview_their_writes_and_mask_old_keys(tmp_path):
    key = "sk-ant-api03-" + "a1B2" * 20
    write_files(tmp_path, {"a.txt": "one\r\ntwo\r\n", "config.py": f"KEY = '{key}'\n"})
    calls = [
        call("edit_file", path="a.txt", old="two", new="2"),
        call("write_file", path="config.py", text="KEY = None\n"),
        call("write_file", path="new.txt", text="x\n"),
        call("edit_file", path="new.txt", old="x", new="y"),
    ]
    agent = lw.Agent(ScriptedModel(call("list_files"), calls, "Done."), tools=files(tmp_path))
    result = await agent.run("Edit.")
    previews = [pending.preview for pending in result.pending]
    assert previews[0].endswith("+++ b/a.txt\n@@ -1,2 +1,2 @@\n one\r\n-two\r\n+2\r\n")
    assert "+KEY = None\n" in previews[1] and key not in previews[1]
    assert previews[2].endswith("--- /dev/null\n+++ b/new.txt\n@@ -0,0 +1 @@\n+x\n")
    assert "no diff for the file as it is now" in previews[3]
    assert (await agent.resume(result.session, approve=result.pending)).done
    assert (tmp_path / "new.txt").read_text() == "y\n"


def test_two_sessions_apply_to_one_root_in_turn(root, monkeypatch):
    first, second = Driver(root), Driver(root)
    first.run_command("echo first > first.txt")
    second.run_command("echo second > second.txt")
    first_pending, second_pending = first.request_apply(), second.request_apply()
    replace, flock, is_second_blocked, futures = os.replace, fcntl.flock, threading.Event(), []

    def flock_and_report(descriptor, operation):
        if futures and operation == fcntl.LOCK_EX:
            is_second_blocked.set()
        flock(descriptor, operation)

    def start_second_and_replace(source, target, **options):
        if target == "first.txt":
            futures.append(executor.submit(second.approve, second_pending))
            futures[0].add_done_callback(lambda _: is_second_blocked.set())
            assert is_second_blocked.wait(30)
        replace(source, target, **options)

    monkeypatch.setattr(fcntl, "flock", flock_and_report)
    monkeypatch.setattr(os, "replace", start_second_and_replace)
    with ThreadPoolExecutor() as executor:
        assert first.approve(first_pending).status == futures[0].result().status == "ok"
    assert (root / "first.txt").read_text() + (root / "second.txt").read_text() == "first\nsecond\n"


@pytest.mark.parametrize("edited_path", ["app.py", "docs/mine.md"])
def test_an_edit_between_two_renames_is_kept(driver, root, monkeypatch, edited_path):
    driver.run_command("rm -r docs; echo agent | tee a.txt app.py docs")
    pending, replace = driver.request_apply(), os.replace

    def edit_and_replace(source, target, **options):
        if target == "a.txt":
            write_files(root, {edited_path: "user\n"})
        replace(source, target, **options)

    monkeypatch.setattr(os, "replace", edit_and_replace)
    assert "the others are still staged" in driver.approve(pending).text
    assert (root / edited_path).read_text() == "user\n"


def test_a_file_under_a_mount_point_is_applied(driver, root, monkeypatch):
    (root / "docs/guide.md").chmod(0o600)
    driver.run_command("echo new > docs/guide.md")
    replace = os.replace

    def replace_within_directory(source, target, **options):
        if len({os.fstat(descriptor).st_ino for descriptor in options.values()}) > 1:
            raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))
        replace(source, target, **options)

    monkeypatch.setattr(os, "replace", replace_within_directory)
    driver.apply()
    assert read_files(root / "docs") == {"guide.md": b"new\n", "deep/notes.md": b"Notes\n"}
    assert stat.S_IMODE((root / "docs/guide.md").stat().st_mode) == 0o600


def test_the_diff_of_random_edits_is_a_patch_that_git_applies(tmp_path):
    generator, root, oracle = random.Random(0), tmp_path / "root", tmp_path / "oracle"

    def generate_lines(count, variety):
        return [f"{generator.randrange(variety)}\n" for _ in range(count)]

    old_texts, new_texts = {}, {}
    for index, (count, variety) in enumerate(itertools.product([0, 1, 9, 60, 900], [2, 9, 999])):
        lines = generate_lines(count, variety)
        old_texts[str(index)] = "".join(lines).removesuffix("\n" * (index % 2))
        for _ in range(1 + count // 9):
            start = generator.randint(0, len(lines))
            lines[start : start + generator.randrange(3)] = generate_lines(index % 3, variety)
        new_texts[str(index)] = "".join(lines)
    write_files(root, old_texts)
    write_files(oracle, old_texts)
    driver = Driver(root)
    driver.run_python(f"for path, text in {new_texts}.items(): open(path, 'w').write(text)")
    (tmp_path / "patch").write_text(driver.apply())
    run_git(oracle, "apply", tmp_path / "patch")
    assert read_files(oracle) == read_files(root) != {}


@pytest.mark.parametrize("variety", [2, 20_000])
def test_the_diff_of_a_long_file_shows_only_the_changed_lines(driver, root, variety):
    write_files(root, {"rows.csv": "".join(f"{index % variety},x\n" for index in range(20_000))})
    driver.run_command("sed -i '1~2s/x/y/' rows.csv")
    assert driver.request_apply().preview.count("\n-") == 10_001


def test_an_unsafe_link_is_not_counted_as_staged(driver):
    driver.run_command("ln -s /etc link")
    driver.run()
    assert driver.model.requests[-1].messages[-1].text == "Go on."


def test_sparse_files_count_in_full_against_the_disk_limit(root):
    driver = Driver(root, max_disk_mb=10)
    driver.run_command("truncate -s 6M first second")
    assert "exceed the disk limit of 10 MB" in driver.call_tool("apply_changes").text


def test_a_root_that_was_removed_is_named_and_not_created(driver, root):
    driver.run_command("echo new > new.txt")
    pending = driver.request_apply()
    shutil.rmtree(root)
    assert f"{root}, is no longer a directory" in driver.approve(pending).text
    assert not root.exists()


@pytest.mark.skipif(os.geteuid() != 0, reason="Changing to any group requires root.")
def test_a_file_of_another_group_can_be_edited(driver, root):
    os.chown(root / "docs/guide.md", -1, 50)
    driver.run_command("echo more >> docs/guide.md")
    assert "+more\n" in driver.apply()
    assert (root / "docs/guide.md").stat().st_gid == 50


@pytest.mark.parametrize("command", ["echo x >> docs/deep/notes.md", "rm -r docs/*; touch docs/a"])
def test_the_view_follows_the_user_who_replaces_a_directory(view_kind, driver, root, command):
    driver.run_command(command)
    driver.apply()
    driver.run_command("true")
    shutil.rmtree(root / "docs")
    assert driver.run_command("ls") == "app.py\n"
    driver.run_command("mkdir docs")
    write_files(root, {"docs": "mine"})
    assert driver.run_command("cat docs") == "mine"
    assert "no changes" in driver.call_tool("apply_changes").text


def test_the_view_follows_edits_in_a_root_with_many_directories(view_kind, driver, root):
    write_files(root, {f"data/{index}/a.txt": "" for index in range(1100)})

    def list_after_edit(edit):
        for _ in range(3):  # The watches start at the first check of an existing view.
            time.sleep(0.2)
            driver.run_command("true")
        edit()
        time.sleep(0.2)  # Checks of the root have a minimum interval.
        return driver.run_command("ls -A data/7").split()

    directory = root / "data/7"
    new_files = {"b.txt": "", ".env": SECRET}
    assert list_after_edit(lambda: write_files(directory, new_files)) == ["a.txt", "b.txt"]
    assert list_after_edit(lambda: (directory / "b.txt").rename(root / "b.txt")) == ["a.txt"]
    assert "a.txt" not in list_after_edit((directory / "a.txt").unlink)


def test_a_change_in_a_directory_that_became_a_file_is_a_conflict(view_kind, driver, root):
    driver.run_command("echo agent > docs/new.md")
    shutil.rmtree(root / "docs")
    write_files(root, {"docs": "mine"})
    assert driver.run_command("cat docs/new.md") == "agent\n"
    assert "edits outside the workspace" in driver.call_tool("apply_changes").text
    assert driver.run_command("cat docs") == "mine"
