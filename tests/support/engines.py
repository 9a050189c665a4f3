"""The engines that a test job can run on: pass one as `engine` to jobs.Job or forks.Job.

With "net" each rank counts as a host. With "nccl" the CPU's devices stand for GPUs, over the
doubles of NVIDIA's libraries in tests/gpu/doubles.
"""

import fcntl
import functools
import os
import pathlib
import shutil
import subprocess
import sys

ALL = ("shm", "net", "nccl")

_ROOT = pathlib.Path(__file__).resolve().parents[2]

# `python on_doubles.py script.py` runs the script over the doubles.
ON_DOUBLES = str(_ROOT / "tests/gpu/on_doubles.py")


def doubles(gpus):
    """The variables that on_doubles.py needs, on a host with this many GPUs."""
    built = _build_doubles()
    variables = {"DOUBLES": built, "DOUBLES_GPUS": gpus, "JAXCOLL_CACHE_DIR": built / "cache"}
    return variables | {"JAXCOLL_INTERCEPT": 0}  # On GPUs, XLA keeps its own collectives.


@functools.cache
def _build_doubles():
    import jax

    import needs

    # This Python's first, as in `make test`. Two versions would each build everything again.
    cmake = shutil.which("cmake", path=os.path.dirname(sys.executable)) or shutil.which("cmake")
    needs.require(None if cmake else "cmake is not installed")
    build = _ROOT / "build" / f"doubles-{jax.__version__}"
    libraries = build / "lib"
    libraries.mkdir(parents=True, exist_ok=True)
    options = ["-DCMAKE_CXX_FLAGS=-O2", f"-DXLA_INCLUDE_DIRECTORY={jax.ffi.include_dir()}"]
    configure = ["-S", _ROOT / "tests/gpu/doubles", "-B", build, *options]
    with open(build / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # pytest's workers share the directory.
        for arguments in (configure, ["--build", build, "-j", "2"]):
            subprocess.run([cmake, *arguments], check=True, timeout=600)
        # The linker writes in place, while another pytest's jobs may be loading them.
        for library in build.glob("lib*.so.*"):
            os.replace(shutil.copy(library, libraries / "draft"), libraries / library.name)
    return libraries
