"""The collectives that move a number of rows that is known only at run time."""

import contextlib
import functools
import math
import operator
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
import numpy as np

from jaxcoll._src.base.errors import UsageError
from jaxcoll._src.compat import tracing
from jaxcoll._src.compression import choice
from jaxcoll._src.core import user_call
from jaxcoll._src.core.call_spec import CallSpec, Leaves
from jaxcoll._src.core.lengths import RECEIVED, join, total
from jaxcoll._src.core.participants import AxisName, Groups, Participants, resolve
from jaxcoll._src.core.process_group import Group
from jaxcoll._src.lowering import padding
from jaxcoll._src.ops import dropping, stacking, trees
from jaxcoll._src.ops.dropping import Dropped
from jaxcoll._src.ops.keywords import suggests_keywords
from jaxcoll._src.ops.trees import Tree
from jaxcoll._src.primitives import collectives

_INT32 = np.iinfo(np.int32)
# Up to here one call that gathers all N * N lengths is quicker than two that move N each.
_MOST_FOR_A_TABLE = 16


@suggests_keywords
def allgather_ragged(
    x: Tree,
    length: Any,
    axis_name: AxisName = None,
    *,
    axis_index_groups: Groups = None,
    group: Group | None = None,
) -> tuple[Tree, jax.Array]:
    """Gives every participant the first `length` rows of everyone's `x`.

    Args:
      x: A pytree of arrays that all have the same number of rows, on every participant.
      length: How many of this participant's rows are in use. An integer, traced or not.
      axis_name: As in `allreduce`.
      axis_index_groups: Lists of participants, of one length, that gather among themselves.
      group: As in `allreduce`.

    Returns:
      A pytree with N times the rows of `x`: those in use, packed in the participants' order, and
      then zeros. And everyone's length, as int32[N].
    """
    caller = "allgather_ragged"
    who = resolve(caller, axis_name, axis_index_groups, group)
    stacking.check_even(caller, who)
    move = collectives.allgather_ragged
    if not who.has_primitive:
        move = functools.partial(padding.allgather, stacking.gather_by_axis)
    with trees.scope_of(who):
        length = _as_int32(caller, "length", length, ())
        leaves, structure = trees.flatten(caller, who, x)
        rows = _count_rows(caller, leaves)
        with user_call.describe(caller, who, x):
            lengths = _gather_lengths(caller, who, length)
            spec = CallSpec(who, rows=(rows, rows * who.group_size), uses_rank=True)
            return structure.unflatten(_move_rows(move, leaves, lengths, spec)), lengths


@overload
def alltoall_ragged(
    x: Tree,
    lengths: Any,
    axis_name: AxisName = None,
    *,
    capacity: int,
    compression: Any = None,
    overflow: Literal["error"] = "error",
    axis_index_groups: Groups = None,
    group: Group | None = None,
) -> tuple[Tree, jax.Array]: ...


@overload
def alltoall_ragged(
    x: Tree,
    lengths: Any,
    axis_name: AxisName = None,
    *,
    capacity: int,
    compression: Any = None,
    overflow: Literal["drop"],
    axis_index_groups: Groups = None,
    group: Group | None = None,
) -> tuple[Tree, jax.Array, Dropped]: ...


@suggests_keywords
def alltoall_ragged(
    x: Tree,
    lengths: Any,
    axis_name: AxisName = None,
    *,
    capacity: int,
    compression: Any = None,
    overflow: Literal["error", "drop"] = "error",
    axis_index_groups: Groups = None,
    group: Group | None = None,
) -> tuple[Tree, jax.Array] | tuple[Tree, jax.Array, Dropped]:
    """Sends the first `lengths[0]` rows of `x` to participant 0, the next `lengths[1]` to 1, ...

    Args:
      x: A pytree of arrays that all have the same number of rows, on every participant.
      lengths: N integers, traced or not, whose sum is at most the number of rows.
      axis_name: As in `allreduce`.
      capacity: The number of rows in the result.
      compression: As in `allreduce`. Each row is encoded apart.
      overflow: What happens if a participant is sent more than `capacity` rows. With "error", the
        call fails on all. With "drop", it gets the first `capacity`, in the senders' order.
      axis_index_groups: Lists of participants, of one length, that exchange among themselves.
      group: As in `allreduce`.

    Returns:
      A pytree with `capacity` rows: those received, packed in the senders' order, and then zeros.
      And the number of those from each sender, as int32[N]. With `overflow="drop"`, also a
      `Dropped`, which says what was left out.
    """
    caller = "alltoall_ragged"
    who = resolve(caller, axis_name, axis_index_groups, group)
    stacking.check_even(caller, who)
    capacity = _check_capacity(capacity)
    if not isinstance(overflow, str) or overflow not in ("error", "drop"):
        raise UsageError(f"{caller} got overflow={overflow!r:.60}. Use 'error' or 'drop'.")
    move = collectives.alltoall_ragged
    if not who.has_primitive:
        move = functools.partial(padding.alltoall, stacking.exchange)
    arguments = f"capacity {capacity}{' overflow drop' if overflow == 'drop' else ''}"
    with trees.scope_of(who):
        lengths = _as_int32(caller, "lengths", lengths, (who.group_size,))
        leaves, structure = trees.flatten(caller, who, x)
        rows = _count_rows(caller, leaves)
        widths = [math.prod(jnp.shape(leaf)[1:]) for leaf in leaves]
        encodings = choice.by_row(caller, x, compression, widths)
        with user_call.describe(caller, who, x, arguments):
            lengths = _share_lengths(caller, who, lengths)
            spec = CallSpec(
                who, rows=(rows, capacity), uses_rank=True, encodings=encodings if capacity else ()
            )
            if overflow == "error":
                results = _move_rows(move, leaves, lengths, spec)
                return structure.unflatten(results), lengths[RECEIVED]
            kept = dropping.count_kept(lengths, capacity)
            accepted = _exchange_lengths(caller, who, kept)
            lengths, dropped = dropping.fit(lengths, accepted, kept, rows, capacity)
            results = _move_rows(move, dropping.close_gaps(dropped, leaves), lengths, spec)
            return structure.unflatten(results), kept, dropped


def _share_lengths(caller: str, who: Participants, sent: Any) -> Any:
    """From what this participant sends, the lengths of core/lengths.py."""
    if who.group_size <= _MOST_FOR_A_TABLE:
        return _read_table(_gather_lengths(caller, who, sent), who.index_in_group())
    sent_and_total = jnp.stack(jnp.broadcast_arrays(sent, total(sent)), axis=1)
    received, totals_sent = _exchange_lengths(caller, who, sent_and_total).T
    return join(sent, received, totals_sent, _gather_lengths(caller, who, total(received)))


@jax.jit
def _read_table(table: Any, index: Any) -> Any:
    return join(table[index], table[:, index], total(table, 1), total(table, 0))


def _exchange_lengths(caller: str, who: Participants, lengths: Any) -> Any:
    return stacking.exchange(trees.flatten(caller, who, lengths)[0], CallSpec(who))[0]


def _gather_lengths(caller: str, who: Participants, lengths: Any) -> Any:
    """Everyone's lengths come first, so that a bad one is an error on every participant."""
    gather = collectives.allgather if who.has_primitive else stacking.gather_by_axis
    return gather(trees.flatten(caller, who, lengths)[0], CallSpec(who))[0]


def _move_rows(move: padding.Move, leaves: Leaves, lengths: Any, spec: CallSpec) -> Leaves:
    leaves = [tracing.vary(leaf, tracing.varying_axes(lengths)) for leaf in leaves]
    return trees.with_keys_as_data(leaves, lambda data: move([*data, lengths], spec))


def _count_rows(caller: str, leaves: Leaves) -> int:
    shapes = list(dict.fromkeys(jnp.shape(leaf) for leaf in leaves))
    if not all(shapes) or len({shape[0] for shape in shapes}) != 1:
        raise UsageError(
            f"{caller} got leaves of the shapes {shapes!s:.200}. Pass one or more arrays whose "
            "first axes, the rows, have one length."
        )
    return int(shapes[0][0])


def _as_int32(caller: str, name: str, lengths: Any, shape: tuple[int, ...]) -> Any:
    """A length that int32 cannot hold is clipped, so that it stays too large."""
    module: Any = jnp if any(isinstance(x, jax.Array) for x in jax.tree.leaves(lengths)) else np
    array = None
    with contextlib.suppress(TypeError, ValueError):
        array = module.asarray(lengths)
    if array is None or array.shape != shape or not jnp.issubdtype(array.dtype, jnp.integer):
        got = f"{lengths!r:.80}" if array is None else f"{array.dtype}{list(array.shape)}"
        wanted = f"{shape[0]} integers, one for each participant" if shape else "one integer"
        raise UsageError(f"{caller} got {got} as its {name}. Pass {wanted}.")
    limits = jnp.iinfo(array.dtype)
    if limits.max > _INT32.max:
        array = module.clip(array, max(limits.min, _INT32.min), _INT32.max)
    return module.asarray(array, np.int32)


def _check_capacity(capacity: Any) -> int:
    with contextlib.suppress(TypeError):
        if operator.index(capacity) >= 0:
            return operator.index(capacity)
    raise UsageError(
        f"alltoall_ragged got capacity={capacity!r}. Pass a Python integer, 0 or more: it is the "
        "number of rows in the result."
    )
