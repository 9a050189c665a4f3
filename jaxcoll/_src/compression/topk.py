"""Sparse compression, which only the optax transformation can apply."""

import dataclasses
import math
import numbers

import jax
import jax.numpy as jnp
from jax import lax

from jaxcoll._src.base.errors import UsageError
from jaxcoll._src.compression.codec import Codec


@dataclasses.dataclass(frozen=True, kw_only=True)
class TopK(Codec):
    """Sends the `fraction` of each leaf's values that are largest in magnitude, with their indices.

    Everyone gathers them, so the traffic grows with the number of participants. Leaves of fewer
    than `1 / fraction` values travel exactly.
    """

    _name = "topk"

    fraction: float = 0.01

    def __post_init__(self) -> None:
        is_number = isinstance(self.fraction, numbers.Real) and not isinstance(self.fraction, bool)
        if not is_number or not 0 < self.fraction <= 1:
            raise UsageError(
                f"topk cannot have fraction={self.fraction!r}. Pass a number above 0, up to 1."
            )

    def _needs_feedback(self) -> bool:
        return True

    def _applies_to(self, shape: tuple[int, ...]) -> bool:
        return math.prod(shape) * self.fraction >= 1

    def _wire_bytes(self, shape: tuple[int, ...]) -> int:
        return 8 * self._kept(math.prod(shape))

    def _round_trip(self, x: jax.Array) -> jax.Array:
        return x - _zero_out(x, _largest(x.ravel(), self._kept(x.size)))

    def _kept(self, size: int) -> int:
        return round(size * self.fraction)


# The two passes over a float32 leaf, whose residual may have a leading axis of one row.
# xla_ffi/cpu/kernels/top_k.h has their native twins.


def select(
    gradient: jax.Array, residual: jax.Array, scale: jax.Array, *, kept: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """What is to be sent, its `kept` largest values in any order, and their flat indices."""
    sent = gradient + residual.reshape(gradient.shape) * scale
    indices = _largest(sent.ravel(), kept)
    return sent, sent.ravel()[indices], indices


def finish(
    sent: jax.Array,
    residual: jax.Array,
    scale: jax.Array,
    advance: jax.Array,
    own_indices: jax.Array,
    start: jax.Array,
    terms: jax.Array,
    indices: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """`start` plus each member's terms, and the next residual if `advance`, or else the old one."""

    def add(member: int | jax.Array, total: jax.Array) -> jax.Array:
        return total.at[indices[member]].add(terms[member], unique_indices=True)

    # One member at a time: a GPU adds at repeated indices in any order, and ranks would differ.
    total = lax.fori_loop(1, len(terms), add, add(0, jnp.full(sent.size, start)))
    dropped = _zero_out(sent, own_indices).reshape(residual.shape) / scale
    return total.reshape(sent.shape), jnp.where(advance, dropped, residual)


def _largest(flat: jax.Array, kept: int) -> jax.Array:
    return lax.top_k(jnp.where(jnp.isnan(flat), jnp.inf, abs(flat)), kept)[1]


def _zero_out(x: jax.Array, indices: jax.Array) -> jax.Array:
    return x.ravel().at[indices].set(0, unique_indices=True).reshape(x.shape)
