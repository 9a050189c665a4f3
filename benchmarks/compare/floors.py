"""Measures what no collective between two processes can avoid, each part alone.

A call in JAX takes at least an empty FFI call, plus the longer of two things. One is a pass over
its input and its result, in place where that is possible. The other is the trip of the lines that
must go from one core to the other.
"""

import ctypes
import functools
import mmap
import os
import pathlib
import subprocess
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxcoll
import peers
from jaxcoll import _native
from jaxcoll._src.cli.bench.timing import Runner

HERE = pathlib.Path(__file__).resolve().parent
LINE = 64
SHARED_BYTES = 1 << 20

jax.ffi.register_ffi_target("compare_empty", _native.idle_handler(), platform="cpu")


class Work(NamedTuple):
    """What each of the two cores does. `block` and `sent` are shares of the call's size."""

    block: float
    reads: int  # Blocks.
    writes: int
    sent: float


IN_PLACE = {
    "allreduce": Work(1, 1, 1, sent=1),
    "alltoall": Work(0.5, 1, 1, sent=0.5),
    "ppermute": Work(1, 1, 1, sent=1),
}
OUT_OF_PLACE = IN_PLACE | {
    "allgather": Work(0.5, 1, 2, sent=0.5),
    "reduce_scatter": Work(0.5, 2, 1, sent=0.5),
    "alltoall": Work(1, 1, 1, sent=0.5),
    "broadcast": Work(0.5, 1, 1, sent=1),  # There is one copy in all, and one core takes it in.
    "allgather_ragged": Work(0.5, 1, 2, sent=0.5),
    "alltoall_ragged": Work(1, 1, 1, sent=0.5),
}


def empty_call(x: jax.Array) -> Any:
    return jax.ffi.ffi_call("compare_empty", jax.ShapeDtypeStruct(x.shape, x.dtype))(x)


def runners(collective: str, size: int) -> dict[str, Runner]:
    """The parts that need no JAX."""
    work = IN_PLACE.get(collective) or OUT_OF_PLACE[collective]
    block = _whole_lines(work.block * size)
    source = _aligned(work.reads * block)
    result = source if collective in IN_PLACE else _aligned(work.writes * block)

    def memory(stream: bool, calls: int) -> None:
        arguments = (source.ctypes, work.reads, result.ctypes, work.writes, ctypes.c_uint64(block))
        _library().PassOverMemory(*arguments, stream, calls)

    def trip(calls: int) -> None:
        sent = ctypes.c_uint64(_whole_lines(work.sent * size))
        if not _library().TradeLines(_shared().ctypes, jaxcoll.rank(), sent, calls):
            raise SystemExit("compare: the other rank has stopped.")

    parts: dict[str, Callable[[int], None]] = {"memory": functools.partial(memory, False)}
    if result is not source and size >= 4 << 20:
        parts["memory, streamed"] = functools.partial(memory, True)
    return {name: peers.on_own_core(part) for name, part in (parts | {"trip": trip}).items()}


def _whole_lines(size: float) -> int:
    return max(int(size) // LINE, 1) * LINE


def _aligned(size: int) -> np.ndarray:
    memory = np.ones(size + LINE, np.uint8)  # NumPy asks for huge pages.
    return memory[-memory.ctypes.data % LINE :][:size]


@functools.cache
def _library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as directory:
        flags = ["-std=c++20", "-O2", "-march=native", "-fPIC", "-shared", "-Wno-psabi"]
        files = [f"-I{HERE.parents[1]}/xla_ffi", f"{HERE}/floors.cc", f"-o{directory}/floors.so"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, *files], check=True)
        library = ctypes.CDLL(f"{directory}/floors.so")
    library.TradeLines.restype = ctypes.c_bool
    return library


@functools.cache
def _shared() -> np.ndarray:
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as own:
        own.truncate(SHARED_BYTES)
        with open(jaxcoll.broadcast_object(own.name), "r+b") as file:
            memory = mmap.mmap(file.fileno(), SHARED_BYTES)
        jaxcoll.barrier()
    return np.frombuffer(memory, np.uint8)
