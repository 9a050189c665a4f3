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
    "broadcast": Work(0.5, 1, 1, sent=0.5),  # The same traffic, as if both cores shared it.
}
OUT_OF_PLACE = IN_PLACE | {
    "allgather": Work(0.5, 1, 2, sent=0.5),
    "reduce_scatter": Work(0.5, 2, 1, sent=0.5),
    "alltoall": Work(1, 1, 1, sent=0.5),
    "broadcast": Work(1, 1, 1, sent=0.5),
    "allgather_ragged": Work(0.5, 1, 2, sent=0.5),
    "alltoall_ragged": Work(1, 1, 1, sent=0.5),
}


def empty_call(x: jax.Array) -> Any:
    return jax.ffi.ffi_call("compare_empty", jax.ShapeDtypeStruct(x.shape, x.dtype))(x)


def runners(collective: str, size: int) -> dict[str, Runner]:
    """The parts that need no JAX."""
    work = IN_PLACE.get(collective) or OUT_OF_PLACE[collective]
    block = _whole_lines(work.block * size)
    source = _aligned(np.ones, work.reads * block)
    result = source if collective in IN_PLACE else _aligned(np.ones, work.writes * block)

    def trip(calls: int) -> None:
        sent = ctypes.c_uint64(_whole_lines(work.sent * size))
        if not _library().TradeLines(_shared().ctypes, jaxcoll.rank(), sent, calls):
            raise SystemExit("compare: the other rank has stopped.")

    parts: dict[str, Callable[[int], None]] = {
        "trip": trip,
        "memory": functools.partial(_pass_over, work, source, result, False),
    }
    if result is not source and size >= 4 << 20:
        parts["memory, streamed"] = functools.partial(_pass_over, work, source, result, True)
    return {name: peers.on_own_core(part) for name, part in parts.items()}


def into_fresh_result(collective: str, size: int) -> Runner:
    """The pass for a dispatch, whose result is new. If it is large, the kernel must clear pages."""
    work = OUT_OF_PLACE[collective]
    block = _whole_lines(work.block * size)
    source = _aligned(np.ones, work.reads * block)
    if size < 4 << 20:  # The allocator reuses it, and Python's own time would count.
        result = _aligned(np.ones, work.writes * block)
        return peers.on_own_core(functools.partial(_pass_over, work, source, result, False))

    def call() -> None:
        _pass_over(work, source, _aligned(np.empty, work.writes * block), False, 1)

    return peers.on_own_core(peers.repeat(call))


def _pass_over(
    work: Work, source: np.ndarray, result: np.ndarray, stream: bool, calls: int
) -> None:
    block = ctypes.c_uint64(len(source) // work.reads)
    arguments = (source.ctypes, work.reads, result.ctypes, work.writes, block)
    _library().PassOverMemory(*arguments, stream, calls)


def _whole_lines(size: float) -> int:
    return max(int(size) // LINE, 1) * LINE


def _aligned(allocate: Callable[..., np.ndarray], size: int) -> np.ndarray:
    memory = allocate(size + LINE, np.uint8)  # NumPy asks for huge pages.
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
