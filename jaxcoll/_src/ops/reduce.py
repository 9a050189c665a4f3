"""The collectives that combine values."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxcoll._src.backends.xla import lax_compressed, lax_ops
from jaxcoll._src.base.errors import UsageError
from jaxcoll._src.compat import tracing
from jaxcoll._src.compression import choice
from jaxcoll._src.compression.encoding import Encoding
from jaxcoll._src.core.call_spec import BITWISE_OPS, OPS, CallSpec, Leaves, Op
from jaxcoll._src.core.participants import AxisName, Groups, Participants, resolve
from jaxcoll._src.core.process_group import Group
from jaxcoll._src.ops import operands, stacking, trees
from jaxcoll._src.ops.keywords import suggests_keywords
from jaxcoll._src.ops.trees import Tree
from jaxcoll._src.primitives import collectives


@suggests_keywords
def allreduce(
    x: Tree,
    axis_name: AxisName = None,
    *,
    op: Op = "sum",
    invariant: bool = False,
    compression: Any = None,
    axis_index_groups: Groups = None,
    group: Group | None = None,
    name: str | None = None,
) -> Tree:
    """Combines `x` over the participants, element by element. All get the same bits.

    Args:
      x: A pytree of arrays. Its leaves travel together, whatever their shapes and dtypes.
      axis_name: An axis of an enclosing `shard_map`, `pmap` or `vmap`, or a tuple of them. With
        None, each process is one participant.
      op: "sum", "mean", "min", "max" or "prod", or for booleans and integers the bitwise "and",
        "or" or "xor". Only the first two have derivatives.
      invariant: Whether derivatives count the result as one value that all share, as mpi4jax's do.
        Its cotangent then passes through, so all must use it alike. Otherwise, in process mode,
        each process has a copy, and their cotangents are summed.
      compression: A codec's name, such as "int8", or a codec from `jaxcoll.compression`. A pytree
        prefix of those and None, or a function of a leaf's key path and shape, chooses for each
        leaf. Derivatives are those of the exact call.
      axis_index_groups: Lists of participants that reduce among themselves, as in `jax.lax`.
      group: In process mode, the processes that take part. Only they make the call.
      name: What pairs this call with the other participants'. Without it, all must make the call
        from the same line of the program.

    Returns:
      A pytree like `x`. As in `jax.lax`, booleans are summed as int32, and the mean of integers is
      a float.
    """
    who = resolve("allreduce", axis_name, axis_index_groups, group)
    check_op("allreduce", op)
    _check_invariant(invariant, who)

    def with_engine(leaves: Leaves, spec: CallSpec) -> Leaves:
        return allreduce_leaves(leaves, dataclasses.replace(spec, invariant=invariant))

    def run(leaves: Leaves) -> Leaves:
        encodings = choice.encodings("allreduce", x, compression, op)
        check_operands("allreduce", x, who, op, encodings)
        ours = _engine_encodings(encodings, leaves, who, op)
        reducer = jax.lax.psum if op == "sum" else jax.lax.pmean
        return trees.map_partitioned(
            leaves,
            lambda leaf: _is_for_lax(leaf, who, op),
            lambda some: reducer(some, who.axes, axis_index_groups=who.groups),
            lambda some: reduce_leaves("allreduce", some, who, op, with_engine, ours),
        )

    arguments = f"{op} invariant" if invariant and who.axes is None else op
    return trees.map_leaves("allreduce", who, x, run, arguments, reduces=True, name=name)


@suggests_keywords
def reduce_scatter(
    x: Tree,
    axis_name: AxisName = None,
    *,
    op: Op = "sum",
    axis: int = 0,
    tiled: bool = False,
    compression: Any = None,
    axis_index_groups: Groups = None,
    group: Group | None = None,
    name: str | None = None,
) -> Tree:
    """Combines `x` as `allreduce` does, and gives each participant its own part of the result.

    Args:
      x: A pytree of arrays.
      axis_name: As in `allreduce`.
      op: As in `allreduce`.
      axis: The axis of each leaf that is split.
      tiled: If true, `axis` is a multiple of N long. If not, it is N long and disappears.
      compression: As in `allreduce`. A value is rounded once, on its way to the sum.
      axis_index_groups: Lists of participants, of one length, that reduce among themselves.
      group: As in `allreduce`.
      name: As in `allreduce`.
    """
    caller = "reduce_scatter"
    who = resolve(caller, axis_name, axis_index_groups, group)
    check_op(caller, op)
    stacking.check_even(caller, who)

    def with_lax(leaf: Any) -> Any:
        dimension = trees.check_axis(caller, "axis", axis, leaf)
        total = jax.lax.psum_scatter(
            leaf, who.axes, scatter_dimension=dimension, axis_index_groups=who.groups, tiled=tiled
        )
        return total if op == "sum" else total / who.group_size

    def run(leaves: Leaves) -> Leaves:
        encodings = choice.encodings(caller, x, compression, op, blocks=who.group_size)
        check_operands(caller, x, who, op, encodings)
        ours = _engine_encodings(encodings, leaves, who, op)

        def with_engine(some: Leaves) -> Leaves:
            stacks = [stacking.stack(caller, "axis", axis, leaf, who, tiled) for leaf in some]
            return reduce_leaves(caller, stacks, who, op, _scatter_leaves, ours)

        return trees.map_partitioned(
            leaves,
            lambda leaf: _is_for_lax(leaf, who, op),
            lambda some: list(map(with_lax, some)),
            with_engine,
        )

    arguments = f"{op} axis {axis}{' tiled' if tiled else ''}"
    return trees.map_leaves(caller, who, x, run, arguments, reduces=True, name=name)


def check_op(caller: str, op: Any) -> None:
    if not isinstance(op, str) or op not in OPS:
        raise UsageError(f"{caller} got the unknown op {op!r}. Use one of {', '.join(OPS)}.")


def _check_invariant(invariant: Any, who: Participants) -> None:
    if not isinstance(invariant, bool):
        raise UsageError(f"allreduce got invariant={invariant!r:.60}. Pass True or False.")
    if invariant and who.axes and (who.spans_vmap or not who.can_be_invariant):
        # JAX would still scale the cotangents as if each participant had a copy.
        raise UsageError(
            "allreduce got invariant=True, but JAX cannot type its result so in vmap or pmap, with "
            "check_vma=False, or with axis_index_groups. Use shard_map with check_vma=True, where "
            "the result is always invariant."
        )


def check_operands(
    caller: str, tree: Any, who: Participants, op: str, encodings: Sequence[Encoding | None]
) -> None:
    operands.check_total(caller, tree, who, op)
    operands.check_not_yet_summed(caller, tree, who, encodings)


def reduce_leaves(
    caller: str,
    leaves: Leaves,
    who: Participants,
    op: str,
    run: Callable[[Leaves, CallSpec], Leaves],
    encodings: Sequence[Encoding | None] = (),
    addends: int | None = None,
) -> Leaves:
    """Promotes booleans and takes the means of integers, since engines never change a dtype.

    A mean has so many `addends`, or by default one from each member.
    """
    leaves = [_as_operand(caller, leaf, op) for leaf in leaves]
    spec = CallSpec(who, op, encodings=tuple(encodings)).select(range(len(leaves)))
    if op != "mean":
        return run(leaves, spec)

    def divide_sums(integers: Leaves) -> Leaves:
        as_floats = [jnp.asarray(leaf) / 1 for leaf in integers]
        sums = run([*integers, *as_floats], dataclasses.replace(spec.exact(), op="sum"))
        totals = map(_unwrapped, sums[: len(integers)], sums[len(integers) :])
        count = addends or collectives.count_members(who)
        return [total / _count_like(count, total) for total in totals]

    def is_integer(leaf: Any) -> bool:
        return jnp.issubdtype(jnp.result_type(leaf), jnp.integer)

    of_floats = spec.select([i for i, leaf in enumerate(leaves) if not is_integer(leaf)])
    return trees.map_partitioned(
        leaves, is_integer, divide_sums, lambda floats: run(floats, of_floats)
    )


def _unwrapped(exact: Any, rounded: Any) -> Any:
    """As a float, the exact sum of integers, or where that has wrapped, their sum as floats."""
    has_wrapped = abs(exact / 1 - rounded) > 2.0 ** (jnp.iinfo(exact.dtype).bits - 1)
    return jnp.where(has_wrapped, rounded, exact / 1)


def _count_like(count: Any, total: Any) -> Any:
    """A divisor that leaves the quotient's dtype to `total`, as a Python integer does."""
    return count if isinstance(count, int) else jnp.asarray(count, total.dtype)


def _as_operand(caller: str, leaf: Any, op: str) -> Any:
    dtype = tracing.shaped(leaf).dtype
    if trees.is_key(leaf) or dtype == jax.dtypes.float0:
        raise UsageError(f"{caller} cannot combine values of type {dtype}. Leave them out of x.")
    if op in BITWISE_OPS:
        if jnp.issubdtype(dtype, jnp.inexact):
            raise UsageError(
                f"{caller} got {dtype} with op={op!r}, which is bitwise. Pass booleans or integers."
            )
        return leaf
    if op not in ("min", "max"):
        return jax.lax.convert_element_type(leaf, jnp.int32) if dtype == jnp.bool_ else leaf
    if jnp.issubdtype(dtype, jnp.complexfloating):
        raise UsageError(
            f"{caller} got {dtype} with op={op!r}, but complex numbers have no order. Pass their "
            "real parts or their absolute values."
        )
    return leaf


def _is_for_lax(leaf: Any, who: Participants, op: str) -> bool:
    """Only `jax.lax` keeps `psum(1, axis)` static, and only it takes unreduced values."""
    if who.axes is None or op not in ("sum", "mean") or not who.is_even:
        return False
    is_number = type(leaf) in (int, float, complex, bool)
    return is_number or not tracing.unreduced_axes(leaf).isdisjoint(who.axes)


def _engine_encodings(
    encodings: Sequence[Encoding | None], leaves: Leaves, who: Participants, op: str
) -> list[Encoding | None]:
    return [e for e, leaf in zip(encodings, leaves, strict=False) if not _is_for_lax(leaf, who, op)]


def allreduce_leaves(leaves: Leaves, spec: CallSpec) -> Leaves:
    who = spec.who
    if spec.encodings and (who.axes == () or who.spans_vmap):
        return lax_compressed.allreduce_on_vmap(leaves, spec, allreduce_leaves)
    if who.axes == ():
        return leaves
    if who.spans_vmap:
        on_vmap, on_mesh = (dataclasses.replace(spec, who=part) for part in who.split())
        wide = lax_ops.allreduce([lax_ops.widen(leaf) for leaf in leaves], on_vmap)
        return list(map(lax_ops.like, allreduce_leaves(wide, on_mesh), leaves))
    invariant = spec.invariant or who.can_be_invariant
    return collectives.allreduce(leaves, dataclasses.replace(spec, invariant=invariant))


def _scatter_leaves(stacks: Leaves, spec: CallSpec) -> Leaves:
    if spec.who.has_primitive:
        return collectives.reduce_scatter(stacks, spec)
    stacks = lax_compressed.round_on_vmap(stacks, spec.encodings, spec.who)
    totals = allreduce_leaves(stacks, spec.exact())
    return [jax.lax.dynamic_index_in_dim(x, spec.who.index(), keepdims=False) for x in totals]
