"""Compresses only at a group's outermost level, on the engines that know no levels themselves.

The units of that level are racks if the group spans any, or else hosts. The members of a unit share
the work: each takes a part of the unit's exact sum, and exchanges that part, compressed, with its
counterparts in the other units. A value then leaves a unit only once.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxcoll._src.backends.xla import lax_compressed, lax_ops
from jaxcoll._src.core.call_spec import CallSpec, Leaves
from jaxcoll._src.core.participants import Participants
from jaxcoll._src.lowering import device_groups
from jaxcoll._src.runtime import world


class Levels(NamedTuple):
    inner: Participants  # In groups that share a unit.
    # In groups of one member from each unit. If the units are unequal, only their first members
    # have such a group, and the others stand alone.
    outer: Participants


class Primitives(NamedTuple):
    allreduce: Callable[[Leaves, CallSpec], Leaves]
    allgather: Callable[[Leaves, CallSpec], Leaves]
    reduce_scatter: Callable[[Leaves, CallSpec], Leaves]


def find(name: str, spec: CallSpec, context: Any) -> Levels | None:
    """None unless the call is compressed, and its groups have levels, alike along other axes."""
    job = world.current().job_for_lowering
    if not spec.encodings or job is None or not job.has_several_hosts:
        return None
    who, layouts = spec.who, set()
    for number, ranks in enumerate(device_groups.list_ranks(who, context)):
        group = who.partition[number % len(who.partition)]  # The other mesh axes repeat it.
        units = job.topology.outermost_units(ranks)
        layouts.add(tuple(tuple(group[i] for i in unit) for unit in sorted(units)))
    shapes = {(len(layout), len(unit)) for layout in layouts for unit in layout}
    if len(layouts) > len(who.partition) or all(1 in shape for shape in shapes):
        return None
    inner = tuple(unit for layout in sorted(layouts) for unit in layout)
    if len(shapes) == 1:
        outer = tuple(peers for layout in sorted(layouts) for peers in zip(*layout, strict=True))
    elif name == "allgather":  # Levels would change its bytes, but not its values.
        return None
    else:
        outer = tuple(tuple(unit[0] for unit in layout) for layout in sorted(layouts))
        outer += tuple((member,) for unit in inner for member in unit[1:])
    return Levels(dataclasses.replace(who, groups=inner), dataclasses.replace(who, groups=outer))


def run(name: str, calls: Primitives, leaves: Leaves, spec: CallSpec, levels: Levels) -> Leaves:
    """Runs the collective called `name`."""
    spec = dataclasses.replace(spec, invariant=False)
    encoded = [i for i, encoding in enumerate(spec.encodings) if encoding]
    others = [i for i, encoding in enumerate(spec.encodings) if not encoding]
    exact = getattr(calls, name)([leaves[i] for i in others], spec.exact())
    by_name = _ON_GRID if levels.inner.is_even and levels.outer.is_even else _THROUGH_LEADERS
    ours = by_name[name](calls, [leaves[i] for i in encoded], spec.select(encoded), levels)
    results = dict(zip([*others, *encoded], [*exact, *ours], strict=False))
    return [results[i] for i in range(len(leaves))] + list(ours[len(encoded) :])


def _allreduce(calls: Primitives, leaves: Leaves, spec: CallSpec, levels: Levels) -> Leaves:
    inner = dataclasses.replace(spec.exact(), who=levels.inner)
    sharers, units = levels.inner.group_size, levels.outer.group_size
    encodings = [encoding for encoding in spec.encodings if encoding]

    def cut(i: int) -> Any:
        rows = lax_ops.widen(leaves[i]).reshape(-1, encodings[i].row)
        padded = jnp.pad(rows, ((0, 0), (0, -encodings[i].row % sharers)))
        return padded.reshape(len(rows), sharers, -1).swapaxes(0, 1)

    def join(i: int, parts: Any) -> Any:
        rows = parts.swapaxes(0, 1).reshape(parts.shape[1], -1)
        return rows[:, : encodings[i].row].reshape(leaves[i].shape)

    parts = calls.reduce_scatter([cut(i) for i in range(len(leaves))], inner)
    of_parts = [
        dataclasses.replace(e, row=x.shape[1]) for e, x in zip(encodings, parts, strict=True)
    ]
    sums = calls.allreduce(
        parts, dataclasses.replace(spec, who=levels.outer, encodings=tuple(of_parts))
    )
    cast = lax_compressed.cast_like(sums, leaves, spec.encodings)
    stacks = calls.allgather(cast, dataclasses.replace(inner, op="sum"))

    residuals = []
    is_own = (jnp.arange(sharers) == levels.inner.index_in_group())[:, None, None]
    for i, dropped in zip(spec.with_residuals(), sums[len(leaves) :], strict=True):
        dropped += lax_compressed.share_of_cast(sums[i], cast[i], spec.op, units)
        owed = dropped * sharers if spec.op == "mean" else dropped
        residuals.append(join(i, jnp.where(is_own & jnp.isfinite(cast[i]), owed, 0)))
    return [join(i, stack) for i, stack in enumerate(stacks)] + residuals


def _allgather(calls: Primitives, leaves: Leaves, spec: CallSpec, levels: Levels) -> Leaves:
    across = calls.allgather(leaves, dataclasses.replace(spec, who=levels.outer))
    grids = calls.allgather(across, dataclasses.replace(spec.exact(), who=levels.inner))
    order = jnp.argsort(_members_of_grid(spec.who, levels).ravel())
    return [grid.reshape(-1, *grid.shape[2:])[order] for grid in grids]


def _reduce_scatter(calls: Primitives, leaves: Leaves, spec: CallSpec, levels: Levels) -> Leaves:
    members = _members_of_grid(spec.who, levels)
    grids = [lax_ops.widen(leaf)[members] for leaf in leaves]
    parts = calls.reduce_scatter(grids, dataclasses.replace(spec.exact(), who=levels.inner))
    sums = calls.reduce_scatter(parts, dataclasses.replace(spec, who=levels.outer))
    return lax_compressed.cast_like(sums, leaves, spec.encodings)


def _members_of_grid(who: Participants, levels: Levels) -> Any:
    """At [place in a unit, unit], the index in this participant's group of the member there."""
    numbers = who.group_numbers()
    places = {member: place for group in who.partition for place, member in enumerate(group)}
    grids: list[list[list[int]]] = [[] for _ in who.partition]
    for peers in levels.outer.partition:
        grids[numbers[peers[0]]].append([places[peer] for peer in peers])
    return jnp.asarray(grids)[who.look_up(numbers)]


def _allreduce_through_leaders(
    calls: Primitives, leaves: Leaves, spec: CallSpec, levels: Levels
) -> Leaves:
    inner = dataclasses.replace(spec.exact(), who=levels.inner, op="sum")
    leads, members = levels.inner.index_in_group() == 0, spec.who.own_group_size()
    of_unit = calls.allreduce([lax_ops.widen(leaf) for leaf in leaves], inner)
    across = calls.allreduce(of_unit, dataclasses.replace(spec, who=levels.outer, op="sum"))
    across = [jnp.where(leads, each, 0) for each in across]
    sums = calls.allreduce(across[: len(leaves)], inner)
    wide = [each / members if spec.op == "mean" else each for each in sums]
    cast = lax_compressed.cast_like(wide, leaves, spec.encodings)
    residuals = []
    for i, dropped in zip(spec.with_residuals(), across[len(leaves) :], strict=True):
        dropped += lax_compressed.share_of_cast(wide[i], cast[i], spec.op, members)
        residuals.append(jnp.where(jnp.isfinite(cast[i]), dropped, 0))
    return cast + residuals


def _reduce_scatter_through_leaders(
    calls: Primitives, leaves: Leaves, spec: CallSpec, levels: Levels
) -> Leaves:
    own = spec.who.index_in_group()
    return [stack[own] for stack in _allreduce_through_leaders(calls, leaves, spec, levels)]


_ON_GRID = {"allreduce": _allreduce, "allgather": _allgather, "reduce_scatter": _reduce_scatter}
_THROUGH_LEADERS = {
    "allreduce": _allreduce_through_leaders,
    "reduce_scatter": _reduce_scatter_through_leaders,
}
