"""A compressed allreduce that also returns what it dropped, for error feedback."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp

from jaxcoll._src.backends.xla import lax_compressed, lax_ops
from jaxcoll._src.base.errors import UsageError
from jaxcoll._src.compat import tracing
from jaxcoll._src.compression import choice
from jaxcoll._src.compression.encoding import Encoding
from jaxcoll._src.core.call_spec import CallSpec, Leaves
from jaxcoll._src.core.participants import AxisName, Groups, Participants, resolve
from jaxcoll._src.core.process_group import Group
from jaxcoll._src.ops import trees
from jaxcoll._src.ops.keywords import suggests_keywords
from jaxcoll._src.ops.reduce import allreduce_leaves, check_op, check_operands, reduce_leaves
from jaxcoll._src.ops.trees import Tree
from jaxcoll._src.primitives import collectives

_CALLER = "allreduce_with_residual"


@suggests_keywords
def allreduce_with_residual(
    x: Tree,
    axis_name: AxisName = None,
    *,
    op: Literal["sum", "mean"] = "sum",
    compression: Any,
    axis_index_groups: Groups = None,
    group: Group | None = None,
    name: str | None = None,
) -> tuple[Tree, Tree]:
    """Like a compressed `allreduce`, and also returns this participant's part of what it dropped.

    For "sum", the result plus everyone's residuals is the exact sum, to float32 rounding. For
    "mean", N times the result plus everyone's residuals is. Error feedback adds the residual to
    the next step's input.

    Args:
      x: A pytree of arrays.
      axis_name: As in `allreduce`.
      op: "sum" or "mean".
      compression: As in `allreduce`.
      axis_index_groups: As in `allreduce`.
      group: As in `allreduce`.
      name: As in `allreduce`.

    Returns:
      The result and the residual, both pytrees like `x`. Residuals are float32, and are zero where
      the result is not finite. They have no derivative.
    """
    who = resolve(_CALLER, axis_name, axis_index_groups, group)
    check_op(_CALLER, op)
    if op not in ("sum", "mean"):
        raise UsageError(
            f"{_CALLER} got op={op!r}, but only 'sum' and 'mean' can be compressed. Use allreduce."
        )
    residuals: list[Any] = []

    def run(leaves: Leaves) -> Leaves:
        encodings = choice.encodings(_CALLER, x, compression, op) or [None] * len(leaves)
        check_operands(_CALLER, x, who, op, encodings)
        # Sum exact half-precision leaves in float32, so that the residual gets the cast's error.
        wide = [
            leaf if e else lax_ops.widen(leaf) for leaf, e in zip(leaves, encodings, strict=True)
        ]
        keeping = [e and dataclasses.replace(e, residual=True) for e in encodings]
        sums, dropped = reduce_with_residuals(_CALLER, wide, who, op, keeping)
        results, members = list(sums), sharers(who, op)
        for i, leaf in enumerate(leaves):
            if wide[i] is not leaf:
                results[i] = lax_compressed.cast(sums[i], jnp.result_type(leaf))
                dropped[i] = lax_compressed.share_of_cast(sums[i], results[i], op, members())
            elif i not in dropped:
                dropped[i] = jnp.zeros_like(leaf, jnp.float32)
            residuals.append(tracing.vary(dropped[i], who.axes or ()))
        return results

    result = trees.map_leaves(_CALLER, who, x, run, op, reduces=True, name=name)
    return result, jax.tree.unflatten(jax.tree.structure(x), residuals)


def sharers(who: Participants, op: str) -> Callable[[], Any]:
    """How many share what a cast of the result drops. In a slot, counting them takes a call."""
    return functools.cache(lambda: 1 if op == "mean" else collectives.count_members(who))


def reduce_with_residuals(
    caller: str, leaves: Leaves, who: Participants, op: str, encodings: Sequence[Encoding | None]
) -> tuple[Leaves, dict[int, Any]]:
    """The results, and by index the residuals of the leaves whose encodings ask for them."""
    residuals: list[Any] = []

    def run(some: Leaves, spec: CallSpec) -> Leaves:
        results = allreduce_leaves(some, spec)
        residuals.extend(results[len(some) :])
        return results[: len(some)]

    results = reduce_leaves(caller, leaves, who, op, run, encodings)
    asked = [i for i, encoding in enumerate(encodings) if encoding and encoding.residual]
    return results, dict(zip(asked, residuals, strict=True))
