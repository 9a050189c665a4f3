"""The collectives in which each participant gets the value of one other."""

import contextlib
import dataclasses
import operator
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxcoll._src.base.errors import UsageError
from jaxcoll._src.compat import tracing
from jaxcoll._src.core import user_call
from jaxcoll._src.core.call_spec import NO_SOURCE, CallSpec, Leaves
from jaxcoll._src.core.participants import AxisName, Groups, Participants, Slot, resolve
from jaxcoll._src.core.process_group import Group
from jaxcoll._src.ops import models, stacking, trees
from jaxcoll._src.ops.keywords import suggests_keywords
from jaxcoll._src.ops.trees import Tree
from jaxcoll._src.primitives import collectives


@suggests_keywords
def broadcast(
    x: Tree,
    axis_name: AxisName = None,
    *,
    root: int = 0,
    axis_index_groups: Groups = None,
    group: Group | None = None,
) -> Tree:
    """Gives every participant the `x` of `root`, bit for bit.

    Args:
      x: A pytree of arrays, of the same shapes and dtypes on every participant. It may hold Flax
        NNX and Equinox models, of which it gives new ones. Tied weights stay tied, and leaves that
        are not arrays stay as they are, so those must be equal on all ranks.
      axis_name: As in `allreduce`.
      root: The participant whose value all get. With groups, its place in each group.
      axis_index_groups: Lists of participants that broadcast among themselves.
      group: As in `allreduce`.
    """
    who = resolve("broadcast", axis_name, axis_index_groups, group)
    # The engine checks the root of a compiled call in a slot, whose members may change.
    is_open = isinstance(who, Slot) and not tracing.is_eager() and type(root) is int and root >= 0
    root = root if is_open else check_member("broadcast", f"root={root!r}", root, who)
    sources = (root,) if isinstance(who, Slot) else (root,) * who.largest_group

    def run(leaves: Leaves) -> Leaves:
        spec = CallSpec(who, invariant=who.can_be_invariant, sources=sources)
        if who.has_primitive:
            return collectives.broadcast(leaves, spec)
        return [stack[root] for stack in stacking.gather_by_axis(leaves, spec)]

    parts = models.Partition(x)
    arguments = " ".join([f"root {root}", *parts.constants()])
    arrays = trees.map_leaves(
        "broadcast", who, parts.arrays, lambda x: trees.with_keys_as_data(x, run), arguments
    )
    return parts.combine(arrays)[0]


@suggests_keywords
def ppermute(
    x: Tree,
    axis_name: AxisName = None,
    *,
    perm: Iterable[tuple[int, int]],
    axis_index_groups: Groups = None,
    group: Group | None = None,
) -> Tree:
    """Sends `x` from each source to its target. A participant that is no target gets zeros.

    Args:
      x: A pytree of arrays, of the same shapes and dtypes on every participant.
      axis_name: As in `allreduce`. As in `lax.ppermute`, a tuple of the mesh's axes numbers the
        participants in the mesh's order, whatever its own.
      perm: Pairs (source, target), the same on every participant. None may repeat a source or a
        target. With groups, they are places in each group.
      axis_index_groups: Lists of participants that permute among themselves.
      group: As in `allreduce`.
    """
    who = resolve("ppermute", axis_name, axis_index_groups, group)
    if who.axes and not who.spans_vmap:
        who = dataclasses.replace(who, axes=tracing.in_mesh_order(who.axes))
    sources = _find_sources(perm, who)

    def run(leaves: Leaves) -> Leaves:
        spec = CallSpec(who, sources=sources)
        if who.has_primitive:
            return collectives.ppermute(leaves, spec)
        source = who.look_up(spec.sources)
        gotten = [
            lax.dynamic_index_in_dim(stack, source, keepdims=False)
            for stack in stacking.gather_by_axis(leaves, spec)
        ]
        return [jnp.where(source == NO_SOURCE, jnp.zeros_like(each), each) for each in gotten]

    pairs = [f"{source}->{target}" for target, source in enumerate(sources) if source != NO_SOURCE]
    arguments = f"perm {user_call.abridge(pairs)}"
    return trees.map_leaves(
        "ppermute", who, x, lambda x: trees.with_keys_as_data(x, run), arguments
    )


def check_member(caller: str, given: str, member: Any, who: Participants) -> int:
    count = min(map(len, who.partition))
    with contextlib.suppress(TypeError):
        if 0 <= operator.index(member) < count:
            return operator.index(member)
    if who.within:
        raise UsageError(f"{caller} got {given}, but {who.rule_of_places}, as a Python integer.")
    among = "participants" if who.groups is None else "members of a group"
    raise UsageError(
        f"{caller} got {given}, but the {among} are 0 to {count - 1}. Use Python integers in that "
        "range."
    )


def _find_sources(perm: Any, who: Participants) -> tuple[int, ...]:
    try:
        pairs = [(source, target) for source, target in perm]
    except (TypeError, ValueError):
        raise UsageError(
            f"ppermute got perm={perm!r:.80}. Pass a list of pairs (source, target)."
        ) from None
    sources = [NO_SOURCE] * who.largest_group
    senders = set()
    for pair in pairs:
        source, target = (check_member("ppermute", f"{pair!r} in perm", i, who) for i in pair)
        if sources[target] != NO_SOURCE:
            raise UsageError(
                f"ppermute got a perm that repeats the target {target}. Give each target one "
                "source, or make two calls."
            )
        if source in senders:
            raise UsageError(
                f"ppermute got a perm that repeats the source {source}. Give each source one "
                "target, or use broadcast."
            )
        sources[target] = source
        senders.add(source)
    return tuple(sources)
