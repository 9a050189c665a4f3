"""What may differ between two jobs that have one command and directory: their files and variables.

Nobody can tell two runs with LR=1 and LR=2 from one job with SHARD=1 and SHARD=2. So workers that
meet through ZooKeeper with no name for their job must agree in both, or get an error.
"""

import contextlib
import functools
import inspect
import os
import pathlib
import re
import sys
import sysconfig
import traceback
import types
from collections.abc import Iterator

from jaxcoll._src.base import differences
from jaxcoll._src.base.config import Settings, ZooKeeperPath
from jaxcoll._src.runtime.network import secret
from jaxcoll._src.runtime.rendezvous import launchers

_MENTION = re.compile(r"""(?:["'$]|\$\{|env:)(\w+)""")  # In Python, or in a file of settings.
_SETTINGS_SUFFIXES = (".yaml", ".yml", ".toml", ".gin", ".ini", ".cfg")
# These say where a worker runs, and not what.
_PLACE = re.compile(
    r"JAXCOLL_\w+|\w+_VISIBLE_DEVICES|LOCAL_RANK|HOSTNAME|HOME|USER|PATH|TMPDIR|TERM|_"
    + "".join(f"|{launcher.rank}" for launcher in launchers.ALL)
)
_MAX_LISTED = 200  # Characters.


def is_unnamed(settings: Settings, job: str | None) -> bool:
    """Whether only its program tells this job from the user's others on its ZooKeeper path."""
    return isinstance(settings.coordinator, ZooKeeperPath) and not (job or settings.secret)


def facts(settings: Settings, job: str | None) -> dict[str, str]:
    """What the workers must agree on, if their job has no name."""
    return _read(secret.load(settings)) if is_unnamed(settings, job) else {}


@functools.cache  # A worker that connects again must give the same.
def _read(key: str) -> dict[str, str]:
    def digest(*texts: str) -> str:  # A value may be a password.
        return secret.derive(key, "program", *texts).hex()[:8]

    texts = sorted(_texts())
    names = {name for text in texts for name in _MENTION.findall(text)} & os.environ.keys()
    names = {name for name in names if not _PLACE.fullmatch(name)}
    listed = " ".join(f"{name}#{digest(os.environ[name])}" for name in sorted(names))
    if len(listed) > _MAX_LISTED:
        listed = f"{listed[:_MAX_LISTED]}...#{digest(listed)}"
    return {differences.FILES: digest(*texts), differences.VARIABLES: listed or "none"}


def _texts() -> Iterator[str]:
    """The user's code that is loaded, and the files of settings that the command line names."""
    frames = [frame for frame, _ in traceback.walk_stack(None)]
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames)
    caller = next((x for x in packages if x != "jaxcoll" and x not in sys.stdlib_module_names), "")
    words = (word.rpartition("=")[2] for word in sys.argv[1:])
    paths = {word for word in words if word.endswith(_SETTINGS_SUFFIXES)}
    for name, module in sys.modules.copy().items():
        path, package = inspect.getattr_static(module, "__file__", None), name.partition(".")[0]
        is_source = isinstance(path, str) and path.endswith(".py") and package != "jaxcoll"
        if is_source and (package == caller or not _is_installed(path)):
            paths.add(path)
    for path in filter(os.path.isfile, paths):
        with contextlib.suppress(OSError):
            yield pathlib.Path(path).read_text("utf-8-sig", "replace")
    if frames[-1].f_code.co_filename in ("<string>", "<stdin>"):  # The script has no file.
        yield _describe(frames[-1].f_code)


def _is_installed(path: str) -> bool:
    return "-packages/" in path or path.startswith(_standard_library())


@functools.cache
def _standard_library() -> str:
    return os.path.join(sysconfig.get_path("stdlib"), "")


def _describe(constant: object) -> str:
    if isinstance(constant, types.CodeType):
        inner = map(_describe, constant.co_consts)
        return " ".join([constant.co_code.hex(), *constant.co_names, *inner])
    if isinstance(constant, frozenset):  # Its order differs between processes.
        return " ".join(sorted(map(repr, constant)))
    return repr(constant)
