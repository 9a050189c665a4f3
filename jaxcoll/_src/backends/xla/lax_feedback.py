"""Error feedback around any allreduce, in `jax.numpy`. It defines what the engines do in one call.

Its operands are the leaves, the carried residual of each leaf whose encoding asks for one, and the
scale. Residuals are stored without the scale, in any shape of their leaf's size.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxcoll._src.backends.xla import lax_compressed
from jaxcoll._src.compression.codec import Codec
from jaxcoll._src.core.call_spec import CallSpec, Leaves


class Results(NamedTuple):
    sums: Leaves
    residuals: Leaves
    overflowed: Any  # A float32 that is 0 if every sum with a residual is finite.
    # The carried residuals, for a step that overflows. An engine that overwrites those saves them.
    previous: Leaves

    @classmethod
    def of(cls, flat: Leaves, spec: CallSpec) -> "Results":
        leaves = len(spec.encodings)
        end = leaves + len(spec.with_residuals())
        return cls(flat[:leaves], flat[leaves:end], flat[end], flat[end + 1 :])

    def flat(self) -> list[Any]:
        return [*self.sums, *self.residuals, self.overflowed, *self.previous]


def split(operands: Leaves, spec: CallSpec) -> tuple[Leaves, dict[int, Any], Any]:
    """The leaves, the carried residuals by their leaves' indices, and the scale."""
    count = len(spec.encodings)
    carried = dict(zip(spec.with_residuals(), operands[count:-1], strict=True))
    return operands[:count], carried, operands[-1]


def allreduce(
    reduce: Callable[[Leaves, CallSpec], Leaves],
    operands: Leaves,
    spec: CallSpec,
    count_members: Callable[[], Any] | None = None,
) -> Leaves:
    """`reduce` is an allreduce that returns residuals."""
    leaves, carried, scale = split(operands, spec)
    sent = [
        leaf + carried[i].reshape(jnp.shape(leaf)) * scale if i in carried else leaf
        for i, leaf in enumerate(leaves)
    ]
    wide = reduce(sent, spec)
    sums, residuals = list(wide[: len(leaves)]), []
    for (i, old), dropped in zip(carried.items(), wide[len(leaves) :], strict=True):
        codec = spec.encodings[i].codec  # type: ignore[union-attr]
        sums[i] = lax_compressed.cast(
            wide[i], jnp.result_type(leaves[i]), float16_limit(codec, spec.op)
        )
        if sums[i].dtype != wide[i].dtype:
            members = 1 if spec.op == "mean" else (count_members or spec.who.own_group_size)()
            dropped += lax_compressed.share_of_cast(wide[i], sums[i], spec.op, members)
        residuals.append(lax.stop_gradient(dropped / scale).reshape(old.shape))
    overflowed = ~jnp.array([jnp.isfinite(sums[i]).all() for i in carried]).all()
    return Results(sums, residuals, overflowed.astype(jnp.float32), list(carried.values())).flat()


def float16_limit(codec: Codec, op: str) -> float:
    """A mean of finite gradients never overflows, however large the residuals that were added."""
    return float(jnp.finfo(jnp.float32).max) if op == "mean" else codec._float16_limit()
