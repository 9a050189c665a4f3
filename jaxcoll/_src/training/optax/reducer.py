"""The transformation that reduces gradients, and keeps what compression dropped."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, cast

import jax
import jax.numpy as jnp
import optax

from jaxcoll._src.base.errors import UsageError
from jaxcoll._src.compat import tracing
from jaxcoll._src.compression import choice
from jaxcoll._src.compression.codec import Codec, check_integer
from jaxcoll._src.compression.formats import BlockCodec
from jaxcoll._src.compression.powersgd import PowerSGD
from jaxcoll._src.core.call_spec import BITWISE_OPS, OPS, Leaves, Op
from jaxcoll._src.core.participants import AxisName, Participants, resolve
from jaxcoll._src.core.process_group import Group
from jaxcoll._src.ops import operands, trees
from jaxcoll._src.ops.reduce import allreduce
from jaxcoll._src.training.optax import loss_scale, ownership, rows
from jaxcoll._src.training.optax.adasum import adasum
from jaxcoll._src.training.optax.branch import branch
from jaxcoll._src.training.optax.exchange import Leaf, exchange
from jaxcoll._src.training.optax.state import ReducerState, check_format, current_format
from jaxcoll._src.training.sharded import (
    Placement,
    check_copies,
    placements,
    reduce_shards,
    refuse_unmarked_shards,
)

_CALLER = "allreduce_gradients"
_OPS = (*(op for op in OPS if op not in BITWISE_OPS), "adasum")


def allreduce_gradients(
    axis_name: AxisName = None,
    *,
    op: Op | Literal["adasum"] = "mean",
    compression: Any = None,
    error_feedback: bool | None = None,
    exact_steps: int = 0,
    sharded: Any = None,
    group: Group | None = None,
    name: str | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Replaces each participant's gradients by their mean. Put it first in an `optax.chain`.

    With error feedback, each step sends `gradient + residual`, and keeps what compression dropped
    from that as the next residual. Residuals differ between participants: see `state_specs`.
    On CPUs, a step that is given its state with `donate_argnums` updates them in place.

    If a gradient is not finite on any participant, the result is not finite on all of them and the
    state stays as it was, so an `optax.apply_if_finite` later in the chain skips the step cleanly.

    `update(..., loss_scale=s)` says that the gradients are `s` times the true ones. So is the
    result (see `unscale`), but the residuals are not, so `s` may change at any step.

    Args:
      axis_name: As in `jaxcoll.allreduce`.
      op: As in `jaxcoll.allreduce`, or "adasum", which adds gradients where they are orthogonal
        and averages them where they are parallel.
      compression: As in `jaxcoll.allreduce`, and also "powersgd" and "topk".
      error_feedback: None turns it on for the leaves whose codec needs it: "int4" unless it rounds
        stochastically, "sign", "powersgd" and "topk".
      exact_steps: How many steps are not compressed at the start.
      sharded: As in `jaxcoll.value_and_grad`. Shards are not compressed. An unmarked one is an
        error, which `update` can see only if it is given the parameters.
      group: As in `jaxcoll.allreduce`.
      name: As in `jaxcoll.allreduce`. Without it, the line that counts is the one that updates.
    """
    if not isinstance(op, str) or op not in _OPS:
        raise UsageError(f"{_CALLER} got the unknown op {op!r}. Use one of {', '.join(_OPS)}.")
    if error_feedback is not None and not isinstance(error_feedback, bool):
        raise UsageError(f"{_CALLER} got error_feedback={error_feedback!r}. Pass a bool or None.")
    check_integer("exact_steps", exact_steps, 0)
    choice.check(_CALLER, compression)
    reducer = _Reducer(
        axis_name, op, compression, error_feedback, exact_steps, sharded, group, name
    )
    return optax.GradientTransformationExtraArgs(reducer.init, reducer.update)


def refuse_reduced(caller: str, gradients: Any, who: Participants) -> None:
    for path, leaf in jax.tree.leaves_with_path(gradients):
        if axes := operands.invariant_axes(leaf, who):
            name = axes[0] if len(axes) == 1 else axes
            raise UsageError(
                f"{caller} got gradients{jax.tree_util.keystr(path)}, which is already reduced "
                f"over {name!r}: inside shard_map, jax.grad sums the gradients of replicated "
                f"parameters itself. Differentiate with respect to jax.lax.pcast(params, {name!r}, "
                "to='varying'). With jaxcoll.value_and_grad, leave allreduce_gradients out."
            )


@dataclasses.dataclass(frozen=True, eq=False)
class _Reducer:
    axis_name: AxisName
    op: Op | Literal["adasum"]
    compression: Any
    error_feedback: bool | None
    exact_steps: int
    sharded: Any
    group: Group | None
    name: str | None

    def init(self, params: Any) -> Any:
        refuse_unmarked_shards(_CALLER, params, self.sharded, self.axis_name)
        codecs = self._codecs(params)
        if not self._needs_state(codecs):
            return optax.EmptyState()
        leaves, structure = jax.tree.flatten(params)
        pairs = list(zip(codecs, leaves, strict=True))
        residuals = [
            rows.zeros(x, self.axis_name) if self._has_feedback(c) else None for c, x in pairs
        ]
        factors = [c._first_factor(x.shape) if isinstance(c, PowerSGD) else None for c, x in pairs]
        return ReducerState(
            current_format(self.op),
            jnp.zeros((), jnp.int32),
            jax.tree.unflatten(structure, residuals),
            jax.tree.unflatten(structure, factors),
        )

    def update(self, updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        who = resolve(_CALLER, self.axis_name, group=self.group)
        refuse_reduced(_CALLER, updates, who)
        scale = loss_scale.check(extra.get("loss_scale"))
        refuse_unmarked_shards(_CALLER, params, self.sharded, self.axis_name)
        codecs = self._codecs(updates)

        def run(gradients: Leaves) -> Leaves:
            nonlocal state
            results, state = self._reduce(gradients, updates, codecs, state, who, scale)
            return check_copies(_CALLER, params, self.sharded, who, results)

        # The engines compare block codecs themselves, but never see the others.
        stateful = [repr(c) for c in codecs if c is not None and not isinstance(c, BlockCodec)]
        arguments = " ".join([self.op, *stateful])
        reduced = trees.map_leaves(
            _CALLER, who, updates, run, arguments, reduces=True, name=self.name
        )
        return reduced, state

    def _reduce(
        self,
        gradients: Leaves,
        tree: Any,
        codecs: Sequence[Codec | None],
        state: Any,
        who: Participants,
        scale: Any,
    ) -> tuple[Leaves, Any]:
        """The results and the next state. `gradients` are the leaves of `tree`."""
        if self.op == "adasum":
            return adasum(gradients, who), state
        shards = reduce_shards(gradients, self._placements(tree), who, self.op)
        shards = _share_overflow(shards, who)
        copies = [None if i in shards else x for i, x in enumerate(gradients)]

        def with_shards(reduced: Leaves) -> Leaves:
            return [shards.get(i, x) for i, x in enumerate(reduced)]

        if not self._needs_state(codecs):
            whole = allreduce(copies, who.axes, op=self.op, compression=codecs, group=who.within)
            return with_shards(whole), state
        check_format(_CALLER, state, ReducerState)
        structure = jax.tree.structure(tree)
        reduced, state = self._step(copies, shards, codecs, structure, state, who, scale)
        return with_shards(reduced), state

    def _step(
        self,
        gradients: Leaves,
        shards: dict[int, Any],
        codecs: Sequence[Codec | None],
        structure: Any,
        state: ReducerState,
        who: Participants,
        scale: Any,
    ) -> tuple[Leaves, ReducerState]:
        """The results and the next state. `shards` has the results of gradients that are None."""
        op = cast(Op, self.op)  # Adasum has no state.
        stored = _match(structure, state.residuals, [self._has_feedback(c) for c in codecs])
        factors = _match(structure, state.factors, [isinstance(c, PowerSGD) for c in codecs])
        before = [
            Leaf(x, None if old is None else rows.merge(old, x, who, op), factor)
            for x, old, factor in zip(gradients, stored, factors, strict=True)
        ]

        format = state.format
        if any(old is not None for old in stored):
            format = ownership.claim(_CALLER, format, state.steps > self.exact_steps, who)

        def decide(flags: Leaves) -> jax.Array:
            return _all([*flags, *(jnp.isfinite(x).all() for x in shards.values())])

        def compressed() -> tuple[list[Leaf], Any]:
            return exchange(before, codecs, who, op, scale, decide)

        def exact() -> tuple[list[Leaf], Any]:
            results = allreduce(gradients, who.axes, op=op, group=who.within)
            after = [Leaf(x, b.residual, b.factor) for x, b in zip(results, before, strict=True)]
            return after, decide([jnp.isfinite(x).all() for x in results if x is not None])

        is_exact = self.exact_steps > 0 and state.steps < self.exact_steps
        after, is_finite = branch(is_exact, exact, compressed)

        def unless_skipped(new: Any, old: Any) -> Any:
            return jax.tree.map(lambda a, b: jnp.where(is_finite, a, b), new, old)

        residuals = [
            leaf.residual
            if old is None or (len(old) == 1 and old.dtype == jnp.float32)
            else unless_skipped(rows.write(leaf.residual, old, op), old)
            for leaf, old in zip(after, stored, strict=True)
        ]
        return [leaf.value for leaf in after], ReducerState(
            unless_skipped(format, state.format),
            unless_skipped(optax.safe_increment(state.steps), state.steps),
            structure.unflatten(residuals),
            structure.unflatten([leaf.factor for leaf in after]),
        )

    def _codecs(self, tree: Any) -> list[Codec | None]:
        codecs = choice.codecs(_CALLER, tree, self.compression, self.op, stateful=True)
        pairs = zip(codecs, self._placements(tree), strict=True)
        return [None if placement.is_shard else codec for codec, placement in pairs]

    def _placements(self, tree: Any) -> list[Placement]:
        placed = placements(_CALLER, tree, self.sharded, self.axis_name)
        if self.op not in ("sum", "mean") and any(each.is_shard for each in placed):
            raise UsageError(
                f"{_CALLER} got shards with op={self.op!r}, but a shard's gradient is already a "
                "sum over the participants. Use 'mean' or 'sum'."
            )
        return placed

    def _has_feedback(self, codec: Codec | None) -> bool:
        if codec is None:
            return False
        return codec._needs_feedback() if self.error_feedback is None else self.error_feedback

    def _needs_state(self, codecs: Sequence[Codec | None]) -> bool:
        return any(
            self.exact_steps > 0 or self._has_feedback(codec) or not isinstance(codec, BlockCodec)
            for codec in codecs
            if codec is not None
        )


def _share_overflow(shards: dict[int, Any], who: Participants) -> dict[int, Any]:
    """Makes the shards NaN on every participant if one is not finite, so that all skip the step."""
    if not shards:
        return shards
    is_finite = jnp.array([jnp.isfinite(x).all() for x in shards.values()]).all()
    is_finite = allreduce(is_finite, who.axes, op="min", group=who.within)
    return {index: jnp.where(is_finite, x, jnp.nan) for index, x in shards.items()}


def _all(flags: Leaves) -> jax.Array:
    """Whether all are true, also on the devices along the mesh's other axes."""
    is_finite = jnp.array(flags).all()
    other_axes = tracing.in_mesh_order(tracing.varying_axes(is_finite))
    return allreduce(is_finite, other_axes, op="min") if other_axes else is_finite


def _match(structure: Any, tree: Any, wanted: list[bool]) -> list[Any]:
    """The entry of `tree` for each gradient, which must be None unless it is `wanted`."""
    with contextlib.suppress(TypeError, ValueError):
        entries = structure.flatten_up_to(tree)
        if [entry is not None for entry in entries] == wanted:
            return entries
    raise UsageError(
        f"{_CALLER} got a state that was made for other parameters or another compression. Call "
        "init again."
    )
