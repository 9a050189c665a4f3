"""One step of PowerSGD and top-k, with error feedback.

A step has three parts: `start`, `Started.exchange` and `Pending.finish`. Only the last writes the
state, once it is known that no gradient has overflowed. On CPUs, each pass over a leaf is a native
kernel that overwrites the gradient and the residual.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxcoll._src.backends.xla import lax_compressed, lax_feedback
from jaxcoll._src.compression import powersgd, topk
from jaxcoll._src.compression.codec import Codec
from jaxcoll._src.core.call_spec import Op
from jaxcoll._src.core.participants import Participants
from jaxcoll._src.ops.gather import allgather
from jaxcoll._src.ops.permute import broadcast
from jaxcoll._src.ops.reduce import allreduce
from jaxcoll._src.ops.residual import sharers
from jaxcoll._src.primitives.kernels import Kernel

POWERSGD_LEFT = Kernel("powersgd_left", powersgd.left_factor, in_place=1)
POWERSGD_RIGHT = Kernel("powersgd_right", powersgd.right_factor)
POWERSGD_FINISH = Kernel("powersgd_finish", powersgd.finish, in_place=2)
TOPK_SELECT = Kernel("topk_select", topk.select, in_place=1)
TOPK_FINISH = Kernel("topk_finish", topk.finish, in_place=2)

_FLOAT32_MAX = float(jnp.finfo(jnp.float32).max)


class Input(NamedTuple):
    codec: Codec
    gradient: Any
    residual: Any  # Unscaled, with or without its leading axis. None without error feedback.
    factor: Any  # None except for PowerSGD.


class Output(NamedTuple):
    result: Any
    residual: Any
    factor: Any


class _Unfinished(NamedTuple):
    is_finite: Any  # Whether the result will be.
    finish: Callable[[Any], Output]  # Takes whether the state advances.


@dataclasses.dataclass(frozen=True)
class Pending:
    """The leaves after their communication."""

    leaves: Mapping[int, _Unfinished]

    @property
    def is_finite(self) -> jax.Array:
        return jnp.array([leaf.is_finite for leaf in self.leaves.values()]).all()

    def finish(self, advance: Any) -> dict[int, Output]:
        """The results, with the next state if `advance`, and otherwise the old one."""
        return {i: leaf.finish(advance) for i, leaf in self.leaves.items()}


@dataclasses.dataclass(frozen=True)
class Started:
    """The leaves after the first pass over them."""

    inputs: Mapping[int, Input]
    scale: jax.Array
    sent: Mapping[int, jax.Array]  # Each gradient plus its residual.
    terms: Mapping[int, jax.Array]  # The caller reduces these, along with its other leaves.
    selections: Mapping[int, tuple[jax.Array, jax.Array]]

    def exchange(self, sums: Mapping[int, Any], who: Participants, op: Op) -> Pending:
        """PowerSGD takes a broadcast and an allreduce, and top-k an allgather."""
        leaves = self._exchange_factors(sums, who, op) | self._exchange_selections(who, op)
        members = sharers(who, op)
        return Pending({i: self._like_input(i, leaf, op, members) for i, leaf in leaves.items()})

    def _exchange_factors(
        self, sums: Mapping[int, Any], who: Participants, op: Op
    ) -> dict[int, _Unfinished]:
        # LAPACK's QR gives other bits on other processors, so all use participant 0's basis.
        bases = {i: powersgd.orthonormalise(sums[i]) for i in self.terms}
        lefts = broadcast(bases, who.axes, group=who.within)
        own_rights = {i: POWERSGD_RIGHT(self.sent[i], left)[0] for i, left in lefts.items()}
        rights = allreduce(own_rights, who.axes, op=op, group=who.within)

        def unfinished(i: int) -> _Unfinished:
            is_finite = _is_safe_to_add(rights[i], terms=rights[i].shape[1])
            right, old = jnp.where(is_finite, rights[i], jnp.nan), self.inputs[i].factor

            def finish(advance: Any) -> Output:
                result, residual = POWERSGD_FINISH(
                    *self._state(i, advance), lefts[i], own_rights[i], right
                )
                factor = powersgd.warm_start(rights[i], old).astype(old.dtype)
                return Output(result, residual, jnp.where(advance, factor, old))

            return _Unfinished(is_finite, finish)

        return {i: unfinished(i) for i in rights}

    def _exchange_selections(self, who: Participants, op: Op) -> dict[int, _Unfinished]:
        # Senders divide, so that no processor fuses that with the sum and gets other bits.
        own = {
            i: (values / who.count if op == "mean" else values, indices)
            for i, (values, indices) in self.selections.items()
        }

        def unfinished(i: int, terms: jax.Array, indices: jax.Array) -> _Unfinished:
            is_finite = _is_safe_to_add(terms, terms=len(terms))
            start = jnp.where(is_finite, jnp.float32(0), jnp.nan)

            def finish(advance: Any) -> Output:
                result, residual = TOPK_FINISH(
                    *self._state(i, advance), own[i][1], start, terms, indices
                )
                return Output(result, residual, None)

            return _Unfinished(is_finite, finish)

        return {i: unfinished(i, *each) for i, each in allgather_invariant(own, who).items()}

    def _state(self, i: int, advance: Any) -> tuple[Any, ...]:
        """The first operands of a kernel that finishes a leaf."""
        return self.sent[i], _residual_of(self.inputs[i]), self.scale, advance

    def _like_input(
        self, i: int, leaf: _Unfinished, op: Op, members: Callable[[], Any]
    ) -> _Unfinished:
        """Gives the result its gradient's dtype, and keeps what that cast drops."""
        codec, gradient, old_residual, old_factor = self.inputs[i]

        def in_float32(advance: Any) -> Output:
            output = leaf.finish(advance)
            return output._replace(residual=None) if old_residual is None else output

        if jnp.result_type(gradient) == jnp.float32:
            return _Unfinished(leaf.is_finite, in_float32)

        # Only the cast shows whether this result overflows, so the old state is kept until then.
        wide, residual, factor = in_float32(True)
        limit = lax_feedback.float16_limit(codec, op)
        result = lax_compressed.cast(wide, jnp.result_type(gradient), limit)
        if residual is not None:
            residual += lax_compressed.share_of_cast(wide, result, op, members()) / self.scale

        def finish(advance: Any) -> Output:
            choose = functools.partial(jnp.where, advance)
            state = jax.tree.map(choose, (residual, factor), (old_residual, old_factor))
            return Output(result, *state)

        return _Unfinished(jnp.isfinite(result).all(), finish)


def start(leaves: Mapping[int, tuple[Codec, Any, Any, Any]], scale: Any) -> Started:
    """`leaves` hold the fields of `Input`. The gradients are `scale` times the true ones."""
    inputs = {i: Input(*leaf) for i, leaf in leaves.items()}
    scale = jnp.asarray(scale, jnp.float32)
    sent, terms, selections = {}, {}, {}
    for i, leaf in inputs.items():
        operands = (jnp.asarray(leaf.gradient, jnp.float32), _residual_of(leaf), scale)
        if isinstance(leaf.codec, topk.TopK):
            sent[i], values, indices = TOPK_SELECT(
                *operands, kept=leaf.codec._kept(operands[0].size)
            )
            selections[i] = (values, indices)
        else:
            sent[i], terms[i] = POWERSGD_LEFT(*operands, jnp.asarray(leaf.factor, jnp.float32))
    return Started(inputs, scale, sent, terms, selections)


def allgather_invariant(tree: Any, who: Participants) -> Any:
    """An allgather that is typed as invariant, as an allreduce is."""
    return allgather(
        tree, who.axes, to="invarying" if who.can_be_invariant else "varying", group=who.within
    )


def _residual_of(leaf: Input) -> jax.Array:
    if leaf.residual is None:
        return jnp.zeros_like(leaf.gradient, jnp.float32)
    return jnp.asarray(leaf.residual, jnp.float32)


def _is_safe_to_add(values: jax.Array, terms: int) -> jax.Array:
    """Whether no sum of so many of these can overflow, which spares a pass over the result."""
    return (abs(values) <= _FLOAT32_MAX / (2 * terms)).all()
