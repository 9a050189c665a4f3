"""The collectives as primitives. Each states its shapes, its lax equivalent and its transpose."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from jaxcoll._src.backends.xla import lax_compressed, lax_ops
from jaxcoll._src.compat import tracing
from jaxcoll._src.core import lengths
from jaxcoll._src.core.call_spec import CallSpec, Collective, Leaves
from jaxcoll._src.core.participants import Participants, Slot
from jaxcoll._src.lowering import hierarchical, padding
from jaxcoll._src.primitives import markers, skipped_calls
from jaxcoll._src.primitives.rules import Apply, define


def count_members(who: Participants) -> Any:
    """The size of this participant's group. A program in a slot asks, so that it serves any."""
    if not isinstance(who, Slot) or tracing.is_eager():
        return who.own_group_size()
    return allreduce([np.int32(1)], CallSpec(who))[0]


def transpose_allreduce(cotangents: Leaves, spec: CallSpec) -> Leaves:
    if not spec.invariant:
        return allreduce(cotangents, spec)
    if spec.op == "mean":
        count = count_members(spec.who)
        cotangents = [lax_ops.divide(each, count) for each in cotangents]
    if spec.who.axes is None:
        return markers.share(cotangents, dataclasses.replace(spec, op="sum"), allreduce)
    return [tracing.vary(each, spec.who.axes) for each in cotangents]


def _transpose_allgather(cotangents: Leaves, spec: CallSpec) -> Leaves:
    if not spec.invariant:
        return reduce_scatter(cotangents, spec)
    if any(tracing.unreduced_axes(x) or tracing.reduced_axes(x) for x in cotangents):
        # JAX cannot index such a value. All hold the same stack, so a mean picks the block too.
        return reduce_scatter(cotangents, dataclasses.replace(spec, op="mean", invariant=False))
    index = spec.who.index()
    return [jax.lax.dynamic_index_in_dim(each, index, keepdims=False) for each in cotangents]


def _transpose_reduce_scatter(cotangents: Leaves, spec: CallSpec) -> Leaves:
    if spec.op == "mean":
        cotangents = [lax_ops.divide(each, spec.who.group_size) for each in cotangents]
    return allgather(cotangents, dataclasses.replace(spec, op="sum"))


def _transpose_broadcast(cotangents: Leaves, spec: CallSpec) -> Leaves:
    totals = transpose_allreduce(cotangents, dataclasses.replace(spec, sources=(), uses_rank=True))
    return [lax_ops.only_at_root(total, spec) for total in totals]


def _transpose_ppermute(cotangents: Leaves, spec: CallSpec) -> Leaves:
    return ppermute(cotangents, spec.reversed())


def _transpose_alltoall_ragged(operands: Leaves, spec: CallSpec) -> Leaves:
    *cotangents, forth = operands
    back = dataclasses.replace(spec, rows=spec.rows[::-1])
    return alltoall_ragged([*cotangents, lengths.reverse(forth)], back)


def _transpose_allgather_ragged(operands: Leaves, spec: CallSpec) -> Leaves:
    """Everyone sends each member the cotangents of that member's rows, and it adds them up."""
    *cotangents, each = operands
    rows, all_rows = spec.rows
    back = lengths.from_all_to_each(each, spec.who.index_in_group())
    parts = alltoall_ragged([*cotangents, back], dataclasses.replace(spec, rows=(all_rows,) * 2))
    own = back[lengths.RECEIVED]
    return [padding.unpack(part, own, rows).sum(0, dtype=part.dtype) for part in parts]


def run_hierarchical(
    name: str, leaves: Leaves, spec: CallSpec, levels: hierarchical.Levels
) -> Leaves:
    calls = hierarchical.Primitives(allreduce, allgather, reduce_scatter)
    return hierarchical.run(name, calls, leaves, spec, levels)


allreduce = define(
    Collective(
        "allreduce",
        reduces=True,
        any_size=True,
        lax_equivalent=lax_compressed.allreduce,
        transpose=transpose_allreduce,
        hierarchical=functools.partial(run_hierarchical, "allreduce"),
    )
)
allgather = define(
    Collective(
        "allgather",
        stacked_output=True,
        lax_equivalent=lax_compressed.allgather,
        transpose=_transpose_allgather,
        hierarchical=functools.partial(run_hierarchical, "allgather"),
    )
)
reduce_scatter = define(
    Collective(
        "reduce_scatter",
        reduces=True,
        stacked_input=True,
        lax_equivalent=lax_compressed.reduce_scatter,
        transpose=_transpose_reduce_scatter,
        hierarchical=functools.partial(run_hierarchical, "reduce_scatter"),
    )
)
alltoall: Apply = define(
    Collective(
        "alltoall",
        stacked_input=True,
        stacked_output=True,
        lax_equivalent=lax_compressed.alltoall,
        transpose=lambda cotangents, spec: alltoall(cotangents, spec),
    )
)
broadcast = define(
    Collective(
        "broadcast", any_size=True, lax_equivalent=lax_ops.broadcast, transpose=_transpose_broadcast
    )
)
ppermute = define(
    Collective("ppermute", lax_equivalent=lax_ops.ppermute, transpose=_transpose_ppermute)
)
allgather_ragged = define(
    Collective(
        "allgather_ragged",
        lax_equivalent=functools.partial(padding.allgather, lax_ops.allgather),
        transpose=_transpose_allgather_ragged,
        ragged=True,
    )
)
alltoall_ragged = define(
    Collective(
        "alltoall_ragged",
        lax_equivalent=functools.partial(padding.alltoall, lax_compressed.alltoall),
        transpose=_transpose_alltoall_ragged,
        ragged=True,
    )
)

skipped_calls.install(allreduce)
