"""The system and toolchain paths that a sandbox can read, and the environment of its commands."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from loopwright.toolkits._workspace.confinement import Layout
from loopwright.toolkits._workspace.scan import Scan
from loopwright.toolkits._workspace.settings import Settings
from loopwright.toolkits._workspace.tree import Tree

# A prefix is never exposed whole: /usr/src often holds an application, and a home directory keys.
_PREFIX_ENTRIES = ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "share", "ssl")
_SYSTEM_PREFIXES = ("/", "/usr", "/usr/local")
_SYSTEM_PATTERNS = (
    *("etc/alternatives", "etc/ld.so.cache", "etc/localtime", "etc/os-release", "etc/mime.types"),
    *("etc/passwd", "etc/group", "etc/nsswitch.conf", "etc/hosts", "etc/protocols", "etc/services"),
    *("etc/ssl/certs", "etc/ssl/cert.pem", "etc/ssl/openssl.cnf", "etc/ca-certificates"),
    *("etc/pki/ca-trust", "etc/pki/tls/certs", "etc/crypto-policies", "etc/fonts", "etc/perl"),
    *("etc/python3*", "etc/java*", "etc/matplotlibrc", "usr/local/go", "nix/store"),
    *("opt/homebrew/Cellar", "opt/homebrew/opt", "usr/local/Cellar", "usr/local/opt"),
)
_INHERITED_VARIABLES = ("LANG", "LC_ALL", "LC_CTYPE", "TZ")
_MAX_SYMLINKS = 20
_PREFIX_LINK = ".loopwright-python"


class Toolchain(NamedTuple):
    """The read-only `paths` outside the root, and the `environment` and `python` of commands."""

    paths: list[Path]
    environment: dict[str, str]
    python: Path


def find_toolchain(settings: Settings, scan: Scan, layout: Layout, temp_tree: Tree) -> Toolchain:
    """Return the toolchain for `settings` and the root in `scan`, in a sandbox with `layout`.

    It may add a symlink to `temp_tree`, which is the sandbox's temporary directory.
    """
    root, view_path, venv = scan.root, layout.view_path, _find_virtual_environment(scan)
    python = venv / "bin/python" if venv else Path(sys.executable)
    path_entries = [python.parent, *(Path(os.path.normpath(item)) for item in os.get_exec_path())]
    bin_directories = [
        entry for entry in path_entries if entry.is_absolute() and entry.name in ("bin", "sbin")
    ]
    prefixes = [*map(Path, _SYSTEM_PREFIXES), *(entry.parent for entry in bin_directories)]
    for interpreter in (python, Path(sys.executable)):
        prefixes += _list_python_prefixes(interpreter)
    paths = [path for prefix in prefixes for path in _list_prefix_entries(prefix)]
    paths += [path for pattern in _SYSTEM_PATTERNS for path in Path("/").glob(pattern)]
    paths += [*settings.expose, *[Path("/etc/resolv.conf")] * settings.network]

    outer_paths: list[Path] = []
    for path in sorted({*paths, *map(Path.resolve, paths)}):
        is_covered = outer_paths and path.is_relative_to(outer_paths[-1])
        is_in_root = path.is_relative_to(root) or path.resolve().is_relative_to(root)
        if not (is_covered or is_in_root) and path.exists():
            outer_paths.append(path)

    def relocate_path(path: Path) -> Path:
        return view_path / path.relative_to(root) if path.is_relative_to(root) else path

    environment = {name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ}
    search_path = [*map(relocate_path, bin_directories), Path("/usr/bin"), Path("/bin")]
    if os.pathsep in str(search_path[0]):  # PATH has no way to escape its separator.
        temp_tree.remove_entry(_PREFIX_LINK)
        (temp_tree.directory / _PREFIX_LINK).symlink_to(search_path[0].parent)
        search_path[0] = layout.temp_path / _PREFIX_LINK / search_path[0].name
    environment |= {
        "PATH": os.pathsep.join(dict.fromkeys(map(str, search_path))),
        "MPLBACKEND": "Agg",
        # Python would reuse cached bytecode after an edit that keeps the size and the second.
        "PYTHONDONTWRITEBYTECODE": "1",
    }
    if venv:
        environment["VIRTUAL_ENV"] = str(relocate_path(venv))
    if view_path != root:  # An editable install refers to the root itself.
        environment["PYTHONPATH"] = f"{view_path / 'src'}{os.pathsep}{view_path}"
    return Toolchain(outer_paths, environment | settings.env, relocate_path(python))


def _find_virtual_environment(scan: Scan) -> Path | None:
    """Return the virtual environment in the root of `scan`, or else the one that is activated."""
    candidates = [scan.root / name for name in (".venv", "venv", "env")]
    candidates += sorted(path.parent for path in scan.root.glob("*/pyvenv.cfg"))
    if activated_path := os.environ.get("VIRTUAL_ENV"):
        candidates.append(Path(activated_path))
    for path in candidates:
        if os.path.isfile(path / "pyvenv.cfg") and os.path.isfile(path / "bin/python"):
            return path
    return None


def _list_python_prefixes(interpreter: Path) -> Iterator[Path]:
    """Yield each installation and virtual environment that `interpreter` needs."""
    for _ in range(_MAX_SYMLINKS):
        prefix, config_path = interpreter.parent.parent, interpreter.parent.parent / "pyvenv.cfg"
        # The repository chooses these links, so they may lead to any directory.
        if os.path.isfile(config_path) or any(prefix.glob("lib*/python3*/os.py")):
            yield from (prefix, prefix.resolve())
        if interpreter.is_symlink():
            interpreter = Path(os.path.normpath(interpreter.parent / interpreter.readlink()))
        elif os.path.isfile(config_path):  # The interpreter is a copy of the one in `home`.
            lines = (line.partition("=") for line in config_path.read_text().splitlines())
            options = {name.strip(): value.strip() for name, _, value in lines}
            interpreter = Path(options.get("home", "/usr/bin"), "python3")
        else:
            return


def _list_prefix_entries(prefix: Path) -> list[Path]:
    """Return the paths in `prefix` that hold programs and libraries."""
    resolved_prefix, home = prefix.resolve(), Path.home().resolve()
    if resolved_prefix == home != Path("/"):
        return []
    # Its other directories hold applications' data.
    if (
        ".local" in (prefix.name, resolved_prefix.name)
        or resolved_prefix == (home / ".local").resolve()
    ):
        return [prefix / "bin", *prefix.glob("lib/python3*")]
    return [prefix / name for name in (*_PREFIX_ENTRIES, "pyvenv.cfg", "Python")]
