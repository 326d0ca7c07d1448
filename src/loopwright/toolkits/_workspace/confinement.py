"""The command lines of bubblewrap on Linux and of sandbox-exec on macOS."""

import json
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from loopwright.errors import ConfigError
from loopwright.toolkits._workspace.settings import Settings
from loopwright.toolkits._workspace.tree import PrivateTree, Tree
from loopwright.toolkits._workspace.views import OverlayView, View

SETUP_HINT = (
    "On Linux, install bubblewrap (apt install bubblewrap), and allow it to create user "
    "namespaces: Ubuntu needs an AppArmor profile for it, and Docker needs --security-opt with "
    "seccomp=unconfined, apparmor=unconfined and systempaths=unconfined. On Windows, use WSL 2."
)
_SHARED_MEMORY_BYTES = 2**28
_SEATBELT_RULES = """\
(version 1)
(deny default)
(allow process-exec process-fork ipc-posix-sem)
(allow signal process-info* (target same-sandbox))
(allow sysctl-read (sysctl-name-prefix "hw.") (sysctl-name-prefix "machdep.cpu.")
  (sysctl-name-prefix "kern.os") (sysctl-name-prefix "kern.max") (sysctl-name "kern.argmax")
  (sysctl-name "kern.hostname") (sysctl-name "kern.version") (sysctl-name "kern.usrstack64"))
(allow mach-lookup (global-name "com.apple.system.opendirectoryd.libinfo"))
(allow file-read-metadata)
(allow file-read* file-map-executable (literal "/") (subpath "/System/Library")
  (subpath "/System/Cryptexes") (subpath "/System/Volumes/Preboot/Cryptexes")
  (subpath "/Library/Apple") (subpath "/Library/Developer") (subpath "/Applications/Xcode.app")
  (subpath "/private/var/db/timezone") (subpath "/private/var/select")
  (literal "/dev/random") (literal "/dev/urandom"))
(allow file-read* file-write-data (literal "/dev/null") (literal "/dev/zero") (subpath "/dev/fd"))
"""
_SEATBELT_NETWORK_RULES = """\
(allow network-outbound (remote ip) (literal "/private/var/run/mDNSResponder"))
(allow network-bind network-inbound (local ip))
(allow system-socket)
(allow mach-lookup (global-name "com.apple.trustd.agent")
  (global-name "com.apple.SystemConfiguration.DNSConfiguration"))
"""


@dataclass(frozen=True)
class Layout:
    """Where a sandbox sees the view, the temporary directory, and the runtime's own files."""

    view_path: Path
    temp_path: Path
    runtime_path: Path


@dataclass(frozen=True)
class Mount:
    """Makes `source` available at `target` in the sandbox, read-only unless `is_writable`."""

    source: Path
    target: Path
    is_writable: bool = False


def find_executable() -> str:
    """Return the path of this platform's sandbox program, or raise `ConfigError`."""
    name = {"linux": "bwrap", "darwin": "/usr/bin/sandbox-exec"}.get(sys.platform)
    if path := name and shutil.which(name):
        return path
    raise ConfigError(f"A workspace requires a sandbox, and none is installed. {SETUP_HINT}")


def get_layout(view: View) -> Layout:
    """Return the layout for `view`. Only Linux can mount it at the path of the root."""
    if sys.platform == "darwin":
        return Layout(view.tree.directory, view.directory / "tmp", view.directory)
    return Layout(view.root.directory, Path("/tmp"), Path("/run/loopwright"))


def has_bubblewrap_option(settings: Settings, option: str) -> bool:
    return sys.platform == "linux" and f"{option} " in _read_help(settings.executable)


@cache
def _read_help(executable: str) -> str:
    command = [executable, "--help"]
    process = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env={})
    return process.stdout.decode(errors="replace")


def build_command(settings: Settings, view: View, mounts: list[Mount]) -> list[str]:
    """Return the arguments that confine a program to `view` and `mounts`, under `settings`."""
    if sys.platform == "darwin":
        return _build_seatbelt_command(settings, view, mounts)
    return _build_bubblewrap_command(settings, view, mounts)


def _build_bubblewrap_command(settings: Settings, view: View, mounts: list[Mount]) -> list[str]:
    root, temp_tree = settings.root, PrivateTree(view.directory / "tmp")
    arguments: list[object] = [settings.executable, "--unshare-all", "--unshare-user", "--as-pid-1"]
    arguments += ["--die-with-parent", "--new-session", "--cap-drop", "ALL"]
    arguments += ["--share-net"] * settings.network
    arguments += ["--disable-userns"] * has_bubblewrap_option(settings, "--disable-userns")
    arguments += ["--proc", "/proc", "--dev", "/dev", "--bind", temp_tree.directory, "/tmp"]
    if has_bubblewrap_option(settings, "--size"):
        arguments += ["--size", _SHARED_MEMORY_BYTES, "--tmpfs", "/dev/shm"]

    temp_tree.directory.chmod(0o700)  # An earlier sandbox may have made it read-only.
    view_arguments: list[object] = ["--bind", view.tree.directory, root]
    if isinstance(view, OverlayView):
        view_arguments = ["--overlay-src", root, "--overlay-src", view.mask.directory]
        view_arguments += ["--overlay", view.tree.directory, view.work_directory, root]
    arguments_by_target = {root: view_arguments}
    for mount in mounts:
        if mount.source.is_symlink() and mount.target.parent == Path("/"):  # Such as /bin.
            arguments_by_target[mount.target] = ["--symlink", mount.source.readlink(), mount.target]
        else:
            option = "--bind" if mount.is_writable else "--ro-bind"
            arguments_by_target[mount.target] = [option, mount.source, mount.target]
    for target in sorted(arguments_by_target):
        # An earlier sandbox may have left a symlink where bubblewrap creates this mount point.
        tree, base = (view.tree, root) if root in target.parents else (temp_tree, Path("/tmp"))
        if base in target.parents:
            tree.make_directory(relative_path := target.relative_to(base).as_posix())
            tree.remove_entry(relative_path)
        arguments += arguments_by_target[target]
    arguments += ["--remount-ro", "/dev", "--remount-ro", "/", "--chdir", root]
    return list(map(str, arguments))


def _build_seatbelt_command(settings: Settings, view: View, mounts: list[Mount]) -> list[str]:
    def format_rule(operations: str, paths: list[Path]) -> str:
        quoted_paths = (json.dumps(str(path.resolve()), ensure_ascii=False) for path in paths)
        return f"({operations} {' '.join(f'(subpath {path})' for path in quoted_paths)})\n"

    tree = Tree(view.directory)
    for mount in mounts:  # macOS has no bind mounts.
        if mount.target != mount.source:
            link_path = mount.target.relative_to(view.directory).as_posix()
            tree.make_directory(link_path)
            tree.remove_entry(link_path)
            mount.target.symlink_to(mount.source)
    writable_paths = [view.tree.directory, view.directory / "tmp"]
    writable_paths += [mount.source for mount in mounts if mount.is_writable]
    toolchain_paths = [mount.source for mount in mounts if mount.source == mount.target]
    linked_paths = [mount.source for mount in mounts if mount.source != mount.target]
    # A rule for a wildcard operation never overrides one that names the operation.
    read_operations = "allow file-read* file-read-data file-map-executable"
    profile = (  # A later rule overrides an earlier one.
        _SEATBELT_RULES
        + _SEATBELT_NETWORK_RULES * settings.network
        + format_rule(read_operations, toolchain_paths)
        + format_rule("deny file-read-data", [settings.root])
        + format_rule(read_operations, [*linked_paths, view.directory / "packages"])
        + format_rule(f"{read_operations} file-write*", writable_paths)
    )
    return [settings.executable, "-p", profile]
