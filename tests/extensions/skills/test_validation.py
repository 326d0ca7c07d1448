"""Discovery and validation of skills, with `skills-ref` as the oracle."""

import os

import pytest
import skills_ref

import loopwright as lw
from loopwright.testing import ScriptedModel

pytestmark = pytest.mark.filterwarnings("ignore:Skipped:RuntimeWarning")


def format_manifest(extra="", name="demo", description="A demo."):
    return f"---\nname: {name}\ndescription: {description}\n{extra}---\nBody.\n"


def write_manifest(directory, content, file_name="SKILL.md"):
    directory.mkdir(parents=True)
    (directory / file_name).write_bytes(content.encode() if isinstance(content, str) else content)
    return directory


NAMES = ["a", "7", "pdf-2", "技能", "café", "cafe\u0301", "ﬁle", "null", "a" * 64, "a" * 65]
NAMES += ["Demo", "a_b", "a b", "-a", "a-", "a--b", "a.b"]
DESCRIPTIONS = ["", "''", "' '", "true", "1.0", "~", "x" * 1024, "x" * 1025, "a: b", "'a: b'"]
DESCRIPTIONS += [">\n  a\n  b", "|\n  a", "\n  - a", "[a]", "{a: b}", "&x a", "*x", "!!str a"]
DESCRIPTIONS += ["a # b", "'a", "@a", "`a`", "a\n  b", "a\u2028b", '"\\q"']
EXTRAS = ["license: MIT\n", "license:\n", "version: 1\n", "Name: demo\n", "name: demo\n", "# a\n"]
EXTRAS += ["metadata:\n  a: 1\n", "metadata:\n  a:\n    b: c\n", "metadata: a\n", "metadata: {}\n"]
EXTRAS += ["metadata:\n  a: 1\n  a: 2\n", "metadata:\n\ta: 1\n", "allowed-tools: Bash(git:*) X\n"]
EXTRAS += ["allowed-tools:\n  - Read\n", "allowed-tools: [Read]\n", "compatibility:\n  - a\n"]
EXTRAS += [f"compatibility: {'x' * length}\n" for length in (0, 500, 501)]
MANIFESTS = ["", "Body.", "---\n---\n", "---\n- a\n---\n", "---\nname: demo\n---\n"]
MANIFESTS += ["---\nname: demo\ndescription: a\n", "---\nname: demo\ndescription: a\n---"]
MANIFESTS += ["\n" + format_manifest(), format_manifest(name="other")]
MANIFESTS += [format_manifest().replace("\n", ending) for ending in ("\r\n", "\r", " \n")]
MANIFESTS += [format_manifest(extra) for extra in EXTRAS]
MANIFESTS += [format_manifest(description=text) for text in DESCRIPTIONS]
MANIFESTS += [format_manifest("  "), format_manifest("license: MIT")]
MANIFESTS += [format_manifest(description=text) for text in ("a --- b", "'a --- b'", "a\x85b: c")]
MANIFESTS += [format_manifest() + "\0", "---\ndescription: a --- b\nname: demo\n---\n"]
MANIFESTS += [
    format_manifest(extra)
    for extra in (
        *("metadata:\n  : a\n", ": a\n", "metadata:\n  <<: a\n", "<<:\n  license: MIT\n"),
        *("metadata:\n  <<:\n    a: b\n", "\x85license: MIT\n", "license: a\u2028b\n"),
        *("metadata:\n  a:\n    b: c\n  d:\n      e: f\n", "license: a --- b\nversion: 1\n"),
    )
]
CASES = [("demo", text) for text in MANIFESTS]
CASES += [(name, format_manifest(name=name)) for name in NAMES]


def test_the_same_skills_are_valid_as_for_the_reference_validator(tmp_path):
    for index, (name, text) in enumerate(CASES):
        directory = write_manifest(tmp_path / str(index) / name, text)
        skills, is_valid = lw.Skills(directory), not skills_ref.validate(directory)
        assert (bool(skills.names), not skills.errors) == (is_valid, is_valid), text


@pytest.mark.parametrize(
    ("content", "file_name"),
    [
        ("\ufeff" + format_manifest().replace("\n", "\r\n"), "SKILL.md"),
        (format_manifest(), "Skill.MD"),
    ],
)
def test_the_documented_differences_are_accepted(tmp_path, content, file_name):
    assert lw.Skills(write_manifest(tmp_path / "demo", content, file_name)).names == ("demo",)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (format_manifest().encode("utf-16"), "as UTF-8"),
        (format_manifest().encode("utf-16-le"), "as UTF-8"),
        (format_manifest(description="é").encode("cp1252"), "Line 3 is not UTF-8"),
        (format_manifest("License: MIT\n"), "Write it as 'license'"),
        (format_manifest(description="Use when: x"), "line 3.*in quotes"),
        (format_manifest(description='"\\UFFFFFFFF"'), "Invalid YAML"),
        (format_manifest(description="\x07"), "Invalid YAML.*#x0007"),
        (format_manifest("name: demo\n"), "line 4.*Duplicate key 'name'"),
        (format_manifest(description="'a --- b'"), "'---' inside line 3"),
        (format_manifest("license:\xa0MIT\nmetadata: a\n"), "no-break spaces"),
        (format_manifest("#\n" * 500), "exceeds 500 lines"),
        (format_manifest(description="`git` commands"), "line 3.*in quotes"),
        (format_manifest(description="[TODO]"), r"flow style.*in quotes\.$"),
        (format_manifest("metadata:\n\ta: b\n"), "line 5.*Replace the tab"),
        (format_manifest() + "x" * 256_000, "exceeds 256000 bytes"),
        (format_manifest("# a\n" * 5000), "exceeds 16000 characters"),
        (format_manifest(f"metadata:\n  {'- ' * 5000}a\n"), "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_an_invalid_skill_is_reported_and_the_rest_load(tmp_path, content, expected):
    write_manifest(tmp_path / "demo", content)
    write_manifest(tmp_path / "valid", format_manifest(name="valid"))
    with pytest.warns(RuntimeWarning, match=f"demo.SKILL.md: .*{expected}"):
        skills = lw.Skills(tmp_path)
    assert skills.names == ("valid",) and len(skills.errors) == 1


async def test_a_delimiter_inside_a_description_does_not_truncate_it(tmp_path):
    directory = write_manifest(tmp_path / "demo", format_manifest(description="before --- after"))
    model = ScriptedModel(lambda request: request.instructions)
    result = await lw.Agent(model, extensions=[lw.Skills(directory)]).run("Go")
    assert "before --- after" in result.output


def test_discovery_reports_duplicates_and_directories_without_a_manifest(tmp_path):
    first = write_manifest(tmp_path / "a/group/demo", format_manifest())
    write_manifest(tmp_path / "b/demo", format_manifest())
    write_manifest(tmp_path / "b/typo", format_manifest(), "SKILL.md.txt")
    write_manifest(tmp_path / "b/.hidden", "")
    write_manifest(tmp_path / "b/__MACOSX/demo", "", "._SKILL.md")
    skills = lw.Skills(tmp_path / "a", first, tmp_path / "b")
    assert skills.exposed_directories == (first,)
    missing_error, duplicate_error = skills.errors
    assert "SKILL.md.txt" in missing_error and "same name" in duplicate_error


@pytest.mark.skipif(os.name == "nt", reason="needs FIFOs and symlinks")
def test_special_files_are_reported_and_symlinks_are_followed(tmp_path):
    (tmp_path / "skills/fifo").mkdir(parents=True)
    os.mkfifo(tmp_path / "skills/fifo/SKILL.md")
    (tmp_path / "skills/dangling").symlink_to("missing")
    (tmp_path / "skills/demo").symlink_to(write_manifest(tmp_path / "v2", format_manifest()))
    skills = lw.Skills(tmp_path / "skills")
    assert skills.names == ("demo",) and len(skills.errors) == 2


def test_invalid_arguments_raise(tmp_path, monkeypatch):
    for arguments in [(), (tmp_path / "missing",), ([tmp_path],)]:
        with pytest.raises(lw.ConfigError, match=r"^Skills"):
            lw.Skills(*arguments)
    monkeypatch.setattr("loopwright.extensions.skills.discovery.MAX_SEARCHED_DIRECTORIES", 2)
    (tmp_path / "a/b").mkdir(parents=True)
    with pytest.raises(lw.ConfigError, match="exceeded 2 directories"):
        lw.Skills(tmp_path)


def test_an_empty_argument_does_not_load_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(write_manifest(tmp_path / "demo", format_manifest()))
    with pytest.raises(lw.ConfigError, match="got ''"):
        lw.Skills("")
