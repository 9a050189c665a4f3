"""Starts the `nccl` engine, for NVIDIA GPUs. If it cannot start on one rank, all say why."""

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxcoll import _native
from jaxcoll._src.backends.gpu import kernels
from jaxcoll._src.base.errors import JobError, tag
from jaxcoll._src.base.naming import name_ranks
from jaxcoll._src.runtime.members import Job

# NCCL has a tree for allreduce only, and nothing like recursive doubling.
_NCCL_ALGORITHMS = {"ring": "allreduce:ring;allgather:ring", "tree": "allreduce:tree"}


def start(job: Job) -> None:
    if algorithm := _NCCL_ALGORITHMS.get(job.settings.algorithm):
        os.environ.setdefault("NCCL_ALGO", algorithm)
    by_rank: list[list[Any]] = [[] for _ in range(job.size)]
    for device in sorted(jax.devices("cuda"), key=lambda device: device.id):
        by_rank[device.process_index].append(device)
    ordinals = [device.local_hardware_id for device in by_rank[job.rank]]
    # In the order of jaxcoll.mesh(), so that the self-test connects the group that it will need.
    ranks = [rank for host in job.topology.ranks_by_host() for rank in host]
    everyone = [(rank, index) for rank in ranks for index in range(len(by_rank[rank]))]

    kernels.preload_nvrtc()
    cache, waits = kernels.cache_directory(job.settings), job.settings.gpu_wait
    monitor = job.monitor.for_engine(job.hosts, job.settings)
    place = (job.rank, list(job.hosts), list(job.topology.locations))
    arguments = (*place, ordinals, cache, job.settings.timeout, waits, monitor)
    timeout = job.settings.start_timeout
    try:
        _on_every_rank(job, "could not start", lambda: _start_native(*arguments))
        _on_every_rank(job, "failed its self-test", lambda: _native.test_nccl(everyone, timeout))
        with_gpus = [rank for rank in ranks if by_rank[rank]]
        _on_every_rank(job, "could not connect", lambda: _native.connect_nccl(with_gpus, timeout))
    except BaseException:
        with contextlib.suppress(RuntimeError):
            _native.stop_nccl()
        raise


def split(parent: Sequence[int], child: Sequence[int]) -> None:
    """Has NCCL split the communicator of the ranks `parent`, all of which call this.

    `child` holds the ranks of this process's part, if it has one.
    """
    if reason := _reason_for_failure(lambda: _native.split_nccl(list(parent), list(child))):
        raise JobError(reason)


def check() -> None:
    """Raises the engine's fault, if it has had one."""
    if reason := _reason_for_failure(_native.check_nccl):
        raise JobError(reason)


def stop() -> None:
    """Raises a fault that came too late for any call to report it."""
    if reason := _reason_for_failure(_native.stop_nccl):
        raise JobError(reason)


def _start_native(*arguments: Any) -> None:
    if os.environ.get("NCCL_COMM_BLOCKING", "0") != "0":
        raise RuntimeError(
            "NCCL_COMM_BLOCKING is set, under which no wait could have a deadline. Unset it."
        )
    _native.start_nccl(*arguments)


def _on_every_rank(job: Job, what: str, step: Callable[[], None]) -> None:
    reasons = job.store.exchange(f"nccl {what}", _reason_for_failure(step).encode())
    if first := next(filter(None, reasons), None):
        ranks = [rank for rank, reason in enumerate(reasons) if reason == first]
        raise JobError(
            f"the nccl engine {what} on {name_ranks(ranks, job.hosts)}: {first.decode()}\n"
            "To use JAX's own collectives instead, set JAXCOLL_ENGINE=xla on every rank."
            + tag("error", ranks)
        )


def _reason_for_failure(step: Callable[[], None]) -> str:
    try:
        step()
    except RuntimeError as error:
        return str(error).removeprefix("jaxcoll: ")
    return ""
