"""Each collective, its equivalent in jax.lax, and how nccl-tests counts its bandwidth."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxcoll

AXIS = "data"


@dataclasses.dataclass(frozen=True)
class Case:
    ours: Callable[..., Any]  # Of an array, and an `axis` that is None for process mode.
    reference: Callable[[Any], Any]
    # Bus bandwidth over algorithm bandwidth, given the number of participants.
    bus_factor: Callable[[int], float]
    gathers: bool = False  # If so, the size is that of the result.
    compresses: bool = False  # Whether `ours` takes a `compression`.
    between_processes: bool = False  # Whether it has process mode alone. The root is rank 0.
    only_root: bool = False  # Whether the others have no result, and `ours` gives them their input.


def _all_but_own(n: int) -> float:
    return (n - 1) / n


def _count(axis: str | None) -> int:
    return lax.axis_size(axis) if axis else jaxcoll.size()


def _ring(axis: str | None = AXIS) -> list[tuple[int, int]]:
    n = _count(axis)
    return [(i, (i + 1) % n) for i in range(n)]


def _lax_allgather(x: Any) -> Any:
    return lax.all_gather(x, AXIS, tiled=True)


def _lax_alltoall(x: Any) -> Any:
    return lax.all_to_all(x, AXIS, 0, 0, tiled=True)


def _alltoall_every_row(x: Any, axis: str | None = AXIS, **options: Any) -> Any:
    n = _count(axis)
    # A codec encodes each row apart, so with one a row is all that a receiver gets.
    rows = x.reshape(n, -1) if options else x
    lengths = np.full(n, len(rows) // n)
    return jaxcoll.alltoall_ragged(rows, lengths, axis, capacity=len(rows), **options)[0].ravel()


def _lax_broadcast(x: Any) -> Any:
    return lax.psum(jnp.where(lax.axis_index(AXIS) == 0, x, 0), AXIS)


def _on_root(result: Any, x: Any) -> Any:
    return x if result is None else result.ravel()


def _scatter(x: Any) -> Any:
    parts = x.reshape(jaxcoll.size(), -1)
    return jaxcoll.scatter(parts if jaxcoll.rank() == 0 else parts[0])


def _lax_scan(x: Any) -> Any:
    is_earlier = jnp.arange(_count(AXIS))[:, None] <= lax.axis_index(AXIS)
    return jnp.where(is_earlier, lax.all_gather(x, AXIS), 0).sum(0, dtype=x.dtype)


CASES = {
    "allreduce": Case(
        lambda x, axis=AXIS, **options: jaxcoll.allreduce(x, axis, **options),
        lambda x: lax.psum(x, AXIS),
        bus_factor=lambda n: 2 * _all_but_own(n),
        compresses=True,
    ),
    "allgather": Case(
        lambda x, axis=AXIS, **options: jaxcoll.allgather(x, axis, tiled=True, **options),
        _lax_allgather,
        _all_but_own,
        gathers=True,
        compresses=True,
    ),
    "reduce_scatter": Case(
        lambda x, axis=AXIS, **options: jaxcoll.reduce_scatter(x, axis, tiled=True, **options),
        lambda x: lax.psum_scatter(x, AXIS, tiled=True),
        _all_but_own,
        compresses=True,
    ),
    "alltoall": Case(
        lambda x, axis=AXIS, **options: jaxcoll.alltoall(x, axis, tiled=True, **options),
        _lax_alltoall,
        _all_but_own,
        compresses=True,
    ),
    "broadcast": Case(
        lambda x, axis=AXIS: jaxcoll.broadcast(x, axis),
        _lax_broadcast,
        bus_factor=lambda n: 1,
    ),
    "ppermute": Case(
        lambda x, axis=AXIS: jaxcoll.ppermute(x, axis, perm=_ring(axis)),
        lambda x: lax.ppermute(x, AXIS, _ring()),
        bus_factor=lambda n: 1,
    ),
    # Every row is in use, so these save nothing, and their references need not exchange lengths.
    "allgather_ragged": Case(
        lambda x, axis=AXIS: jaxcoll.allgather_ragged(x, len(x), axis)[0],
        _lax_allgather,
        _all_but_own,
        gathers=True,
    ),
    "alltoall_ragged": Case(_alltoall_every_row, _lax_alltoall, _all_but_own, compresses=True),
}

# jax.lax has none of these, so each reference is the nearest collective of a mesh.
ROOTED_CASES = {
    "reduce": Case(
        lambda x: _on_root(jaxcoll.reduce(x), x),
        lambda x: lax.psum(x, AXIS),
        bus_factor=lambda n: 1,
        between_processes=True,
        only_root=True,
    ),
    "gather": Case(
        lambda x: _on_root(jaxcoll.gather(x), x),
        _lax_allgather,
        _all_but_own,
        gathers=True,
        between_processes=True,
        only_root=True,
    ),
    "scatter": Case(
        _scatter,
        lambda x: _lax_alltoall(x)[: len(x) // _count(AXIS)],
        _all_but_own,
        between_processes=True,
    ),
    "scan": Case(jaxcoll.scan, _lax_scan, bus_factor=lambda n: 1, between_processes=True),
}
