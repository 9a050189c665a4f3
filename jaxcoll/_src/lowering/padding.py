"""The ragged collectives as padded ones, in JAX alone.

The last operand is the lengths: everyone's in a gather, else those of core/lengths.py.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxcoll._src.base.errors import UsageError
from jaxcoll._src.compat import tracing
from jaxcoll._src.core.call_spec import CallSpec, Leaves
from jaxcoll._src.core.lengths import RECEIVED, SENT, TOO_MANY, TOTAL_RECEIVED, TOTAL_SENT
from jaxcoll._src.lowering.check import fail_if
from jaxcoll._src.runtime import world

Move = Callable[[Leaves, CallSpec], Leaves]


def allgather(move: Move, operands: Leaves, spec: CallSpec) -> Leaves:
    def gather(lengths: Any) -> Leaves:
        return [
            _pack(stack, lengths, spec.rows[1]) for stack in move(operands[:-1], _of_blocks(spec))
        ]

    return _checked(gather, operands[-1], spec)


def alltoall(move: Move, operands: Leaves, spec: CallSpec) -> Leaves:
    def exchange(lengths: Any) -> Leaves:
        sent = [unpack(leaf, lengths[SENT], min(spec.rows)) for leaf in operands[:-1]]
        return [
            _pack(stack, lengths[RECEIVED], spec.rows[1]) for stack in move(sent, _of_blocks(spec))
        ]

    return _checked(exchange, operands[-1], spec)


def unpack(packed: Any, lengths: Any, rows: int) -> Any:
    """Cuts runs of `lengths` rows from `packed`, and stacks them, each filled to `rows` with 0."""
    row = jnp.arange(rows, dtype=jnp.int32)[None]
    starts = jnp.cumsum(lengths) - lengths
    return take(packed, jnp.where(row < lengths[:, None], starts[:, None] + row, len(packed)))


def find_runs(ends: Any, rows: Any) -> Any:
    """For each of `rows`, which of the runs with these ends it is in. Their count, if none."""
    method = "compare_all" if len(ends) <= 32 else "scan_unrolled"
    return jnp.searchsorted(ends, rows, side="right", method=method)


def _totals(lengths: Any) -> tuple[Any, Any]:
    """What each participant sends, and is sent. A gather's result has room for any good lengths."""
    if lengths.ndim == 1:
        return lengths, np.zeros(len(lengths), np.int32)
    return lengths[TOTAL_SENT], lengths[TOTAL_RECEIVED]


def _of_blocks(spec: CallSpec) -> CallSpec:
    return dataclasses.replace(spec, rows=())


def _pack(stack: Any, lengths: Any, rows: int) -> Any:
    ends, row = jnp.cumsum(lengths), jnp.arange(rows, dtype=jnp.int32)
    member = find_runs(ends, row)
    return take(stack, member, row - (ends - lengths).at[member].get(mode="clip"))


def take(x: Any, *indices: Any) -> Any:
    """`x[indices]`, with zeros where an index is past the end."""
    if x.size == 0:
        return lax.full_like(x, 0, shape=(*indices[0].shape, *x.shape[len(indices) :]))
    return x.at[indices].get(mode="fill", fill_value=0)


def _checked(run: Callable[[Any], Leaves], lengths: Any, spec: CallSpec) -> Leaves:
    """Returns `run(lengths)`, or fails the program. Only a bad length makes a call to the host."""

    def fail(lengths: Any) -> Any:
        explain = functools.partial(_raise_if_bad, spec)
        like = jax.ShapeDtypeStruct(lengths.shape, lengths.dtype)
        same = jax.pure_callback(explain, like, lengths, vmap_method="sequential")
        return tracing.vary(same, tracing.varying_axes(lengths))

    sent, received = _totals(lengths)
    rows, capacity = (min(limit, TOO_MANY - 1) for limit in spec.rows)
    bad = jnp.any((sent < 0) | (sent > rows) | (received > capacity))
    if spec.can_call_host:
        return run(lax.cond(bad, fail, lambda lengths: lengths, lengths))
    message = (
        f"a ragged call {spec.who.place} got a negative length, or more rows than x or the "
        "capacity holds. Correct the lengths, or pass a larger capacity."
    )
    results = run(fail_if(bad, message, spec.who, lengths))
    # Exported for a TPU or the xla engine, a program cannot fail, so its rows must show the error.
    return [jnp.where(bad, _poison(result.dtype), result) for result in results]


def _poison(dtype: Any) -> Any:
    return np.array(np.nan if jnp.issubdtype(dtype, jnp.inexact) else -1).astype(dtype)


def _raise_if_bad(spec: CallSpec, lengths: Any) -> Any:
    """The same errors as xla_ffi/fault/lengths.cc gives. Under vmap, good lengths come here too."""
    world.check_engines()  # If the call that gathered the lengths has failed, they are all -1.
    sent, received = _totals(np.asarray(lengths))
    gathers = np.ndim(lengths) == 1
    call = f"{'allgather' if gathers else 'alltoall'}_ragged {spec.who.place}: participant"
    rows, capacity = spec.rows

    def show(total: int) -> str:
        return f"{total} or more" if total == TOO_MANY else str(total)

    for sender, total in enumerate(sent.tolist()):
        if total < 0:
            raise UsageError(f"{call} {sender} gave the length {total}. Pass 0 or more.")
        if total > rows or total == TOO_MANY:
            raise UsageError(
                f"{call} {sender} gave {'the length' if gathers else 'lengths that sum to'} "
                f"{show(total)}, but x has {rows} rows. Count only the rows of x that are in use."
            )
    for receiver, total in enumerate(received.tolist()):
        if total > capacity or total == TOO_MANY:
            raise UsageError(
                f"{call} {receiver} is sent {show(total)} rows, but the capacity is {capacity}. "
                "Pass a larger capacity."
            )
    return lengths
