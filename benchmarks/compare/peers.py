"""The collectives of mpi4jax, torch.distributed, Open MPI and MPICH."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

import jaxcoll

# Takes an input, and the buffer for the result. Returns what makes one call, blocking.
Prepare = Callable[[np.ndarray, np.ndarray], Callable[[], Any]]


def start_xla_over_mpi() -> None:
    """Before `jaxcoll.init`. This back end works only on the thread that has started it."""
    jax.config.update("jax_cpu_collectives_implementation", "mpi")
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    prefix = "OMPI_COMM_WORLD" if "OMPI_COMM_WORLD_RANK" in os.environ else "PMI"
    size, rank = (int(os.environ[f"{prefix}_{name}"]) for name in ("SIZE", "RANK"))
    address = os.environ.pop("JAXCOLL_COORDINATOR")
    jax.distributed.initialize(
        address, size, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    # At exit, JAX would free its communicators after MPI_Finalize, which aborts.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(jax.devices()[0].client))


def _neighbours() -> tuple[int, int]:
    rank, size = jaxcoll.rank(), jaxcoll.size()
    return (rank - 1) % size, (rank + 1) % size


def _in_place(call: Callable[[Any], Any], wrap: Callable[[np.ndarray], Any]) -> Prepare:
    def prepare(x: np.ndarray, result: np.ndarray) -> Callable[[], Any]:
        result[...] = x
        return functools.partial(call, wrap(result))

    return prepare


def _out_of_place(call: Callable[[Any, Any], Any], wrap: Callable[[np.ndarray], Any]) -> Prepare:
    return lambda x, result: functools.partial(call, wrap(x), wrap(result))


def _typed(array: np.ndarray) -> Any:
    from mpi4py import MPI

    return [MPI.buffer(array), MPI.FLOAT]  # NumPy would describe its buffer anew for each call.


@functools.cache
def mpi() -> dict[str, Prepare]:
    """That of the job's launcher."""
    from mpi4py import MPI

    world, (before, after) = MPI.COMM_WORLD, _neighbours()
    calls = {
        "allreduce": world.Allreduce,
        "allgather": world.Allgather,
        "reduce_scatter": world.Reduce_scatter_block,
        "alltoall": world.Alltoall,
        "ppermute": lambda x, result: world.Sendrecv(x, after, 0, result, before),
    }

    prepared = {name: _out_of_place(call, _typed) for name, call in calls.items()}
    return prepared | {"broadcast": _in_place(world.Bcast, _typed)}


def mpi_in_place() -> dict[str, Prepare]:
    """Those whose result can take the place of the input."""
    from mpi4py import MPI

    world, (before, after) = MPI.COMM_WORLD, _neighbours()
    calls = {
        "allreduce": functools.partial(world.Allreduce, MPI.IN_PLACE),
        "alltoall": functools.partial(world.Alltoall, MPI.IN_PLACE),
        "ppermute": lambda x: world.Sendrecv_replace(x, after, 0, before),
    }
    return {name: _in_place(call, _typed) for name, call in calls.items()}


@functools.cache
def torch() -> dict[str, Prepare]:
    import torch
    import torch.distributed as dist

    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    rank, size, (before, after) = jaxcoll.rank(), jaxcoll.size(), _neighbours()
    store = dist.TCPStore("127.0.0.1", 0, is_master=True) if rank == 0 else None
    port = jaxcoll.broadcast_object(store and store.port)
    store = store or dist.TCPStore("127.0.0.1", port)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)

    def pass_on(x: Any, result: Any) -> None:
        for request in (dist.irecv(result, before), dist.isend(x, after)):
            request.wait()

    calls = {
        "allgather": lambda x, result: dist.all_gather_single(result, x),
        "reduce_scatter": lambda x, result: dist.reduce_scatter_single(result, x),
        "alltoall": lambda x, result: dist.all_to_all_single(result, x),
        "ppermute": pass_on,
    }
    return {
        "allreduce": _in_place(dist.all_reduce, torch.from_numpy),
        "broadcast": _in_place(lambda x: dist.broadcast(x, 0), torch.from_numpy),
        **{name: _out_of_place(call, torch.from_numpy) for name, call in calls.items()},
    }


@functools.cache
def mpi4jax() -> dict[str, Callable[[Any], Any]]:
    """Functions of one process's array, for `jit`. It has no reduce-scatter."""
    import mpi4jax
    from mpi4py import MPI

    before, after = _neighbours()
    return {
        "allreduce": lambda x: mpi4jax.allreduce(x, MPI.SUM),
        "allgather": lambda x: mpi4jax.allgather(x).ravel(),
        "alltoall": lambda x: mpi4jax.alltoall(x.reshape(jaxcoll.size(), -1)).ravel(),
        "broadcast": lambda x: mpi4jax.bcast(x, 0),
        "ppermute": lambda x: mpi4jax.sendrecv(x, x, before, after),
    }


def on_buffers(collective: str, chosen: Sequence[str]) -> dict[str, Prepare]:
    """Those of the `chosen` peers that work outside JAX, in each way that they offer."""
    ways = {"torch": torch}
    for name in ("Open MPI", "MPICH"):
        ways |= {name: mpi, f"{name}, in place": mpi_in_place}
    return {
        who: library()[collective]
        for who, library in ways.items()
        if who.partition(",")[0] in chosen and collective in library()
    }


def repeat(call: Callable[[], Any]) -> Callable[[int], None]:
    def run(calls: int) -> None:
        for _ in range(calls):
            call()

    return run


def on_own_core(runner: Callable[[int], None], *, in_xla: bool = False) -> Callable[[int], None]:
    """Binds the thread while it runs, as MPI's launchers would, if each rank can have a core.

    With `in_xla` it binds every thread. Two ranks that spin on one core would lose time slices.
    """
    cores = sorted(os.sched_getaffinity(0))
    if jaxcoll.size() > len(cores):
        return runner

    def bind(allowed: Sequence[int]) -> None:
        for thread in os.listdir("/proc/self/task") if in_xla else [0]:
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), allowed)

    def run(calls: int) -> None:
        bind([cores[jaxcoll.rank()]])
        runner(calls)
        bind(cores)

    return run
