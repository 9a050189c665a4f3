"""Makes a rank's Python join the job, if it uses JAX. `jaxcoll run` puts this on PYTHONPATH.

Every Python under the launcher runs it as it starts, whatever its version and its packages.

One that has not, because of -E, -I, -S or another PYTHONPATH, finds a copy that is installed as
jax_plugins/jaxcoll_run.py. JAX calls its `initialize` just before the back ends start.
"""

import contextlib
import importlib
import importlib.util
import os
import sys
from typing import Any

_PROGRAM = "JAXCOLL_PROGRAM_PID"  # The Python that is the rank. The launcher clears it.
_IMPLICIT = "jaxcoll._src.runtime.implicit"


class _ImportHook:
    """Acts when JAX has been imported, since the program may set JAX's variables until then."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._is_finding = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in ("jax", "jaxcoll") or self._is_finding or os.getpid() != self._pid:
            return None
        self._is_finding = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self)
        return spec


class _Loader:
    def __init__(self, loader: Any, hook: _ImportHook) -> None:
        self._loader, self._hook = loader, hook

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        # jaxcoll imports JAX, and must be whole before we use it. So the outermost import counts.
        if self._hook not in sys.meta_path:
            self._loader.exec_module(module)
            return
        sys.meta_path.remove(self._hook)
        try:
            self._loader.exec_module(module)
        except BaseException:
            sys.meta_path.insert(0, self._hook)
            raise
        _enable_joining()


def _enable_joining(from_plugin: bool = False) -> None:
    try:
        implicit = importlib.import_module(_IMPLICIT)
    except ImportError as error:
        if os.environ.get("JAXCOLL_SIZE", "1") != "1":
            # Not an ImportError, which a program may take for a missing JAX, and go on alone.
            raise RuntimeError(
                f"jaxcoll: {sys.executable} cannot join the job ({error}). Install jaxcoll for "
                "that Python, or set JAXCOLL_SIZE=1 for it to run alone."
            ) from error
    else:
        implicit.enable(from_plugin)


def _is_the_rank(outer: "str | None") -> bool:
    """The first Python is, unless it only passes its arguments on, as `conda run` does."""
    if not outer or outer == str(os.getpid()):
        return True
    with contextlib.suppress(OSError):
        ours, theirs = (_read(pid, "cmdline").partition(b"\0")[2] for pid in ("self", outer))
        return theirs.endswith(b"\0" + ours) and b"/jaxlib/" not in _read(outer, "maps")
    return False


def _first_python_above(launcher: str) -> "str | None":
    """Of our ancestors that the launcher has started, the first that is a Python."""
    found, pid, mark = None, str(os.getppid()), os.fsencode(f"JAXCOLL_LAUNCHER={launcher}")
    with contextlib.suppress(OSError):
        while mark in _read(pid, "environ").split(b"\0"):
            if os.path.basename(os.readlink(f"/proc/{pid}/exe")).startswith("python"):
                found = pid
            pid = _read(pid, "stat").rpartition(b")")[2].split()[1].decode()
    return found


def _read(pid: str, name: str) -> bytes:
    with open(f"/proc/{pid}/{name}", "rb") as file:
        return file.read()


def _run_the_users_own() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    ours = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__) is not None:
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, ours)


def initialize() -> None:
    launcher = os.environ.get("JAXCOLL_LAUNCHER")
    if not launcher or _IMPLICIT in sys.modules:
        return
    if _is_the_rank(os.environ.get(_PROGRAM) or _first_python_above(launcher)):
        os.environ[_PROGRAM] = str(os.getpid())
        try:
            _enable_joining(from_plugin=True)
        except Exception as error:  # JAX would only log it, and go on alone.
            print(error, file=sys.stderr, flush=True)
            os._exit(1)


if __name__ == "sitecustomize":
    if _is_the_rank(os.environ.get(_PROGRAM)):
        os.environ[_PROGRAM] = str(os.getpid())
        if "jax" in sys.modules:  # A .pth file has imported it.
            _enable_joining()
        else:
            sys.meta_path.insert(0, _ImportHook())
    _run_the_users_own()
