"""Low-rank compression, which only the optax transformation can apply."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxcoll._src.compression.codec import Codec, check_integer


@dataclasses.dataclass(frozen=True, kw_only=True)
class PowerSGD(Codec):
    """Sends each matrix as two factors of `rank` columns, from one step of power iteration.

    With M a leaf as a matrix whose columns are its last axis, and Q the last step's factor:
    P = orthonormalise(sum of M Q), then Q = sum of Mᵀ P, and the result is P Qᵀ. `seed` draws the
    first Q. Vectors, and matrices that their factors would not at least halve, travel exactly.
    """

    _name = "powersgd"

    rank: int = 4
    seed: int = 0

    def __post_init__(self) -> None:
        check_integer("rank", self.rank, 1)
        check_integer("seed", self.seed, 0, 2**32 - 1)

    def _needs_feedback(self) -> bool:
        return True

    def _applies_to(self, shape: tuple[int, ...]) -> bool:
        return len(shape) > 1 and 0 < 2 * self._wire_bytes(shape) <= 4 * math.prod(shape)

    def _wire_bytes(self, shape: tuple[int, ...]) -> int:
        return 4 * self.rank * (math.prod(shape[:-1]) + shape[-1])

    def _round_trip(self, x: jax.Array) -> jax.Array:
        """Runs two iterations, to model the warm start that training has."""
        matrix, right = _as_matrix(x), self._first_factor(x.shape)
        for _ in range(2):
            left = orthonormalise(_product(matrix, right))
            (factor,) = right_factor(matrix, left)
            right = warm_start(factor, right)
        return _product(left, factor.T).reshape(x.shape)

    def _first_factor(self, shape: tuple[int, ...]) -> jax.Array:
        # NumPy keeps RandomState's stream fixed, so every rank draws the same.
        draw = np.random.RandomState(self.seed).standard_normal((shape[-1], self.rank))
        return jnp.asarray(draw, jnp.float32)


# The three passes over a float32 leaf, whose residual may have a leading axis of one row.
# xla_ffi/cpu/kernels/low_rank.h has their native twins.


def left_factor(
    gradient: jax.Array, residual: jax.Array, scale: jax.Array, right: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """What is to be sent, and its product with `right`."""
    sent = gradient + residual.reshape(gradient.shape) * scale
    return sent, _product(_as_matrix(sent), right)


def right_factor(sent: jax.Array, left: jax.Array) -> tuple[jax.Array]:
    return (_product(left.T, _as_matrix(sent)).T,)


def finish(
    sent: jax.Array,
    residual: jax.Array,
    scale: jax.Array,
    advance: jax.Array,
    left: jax.Array,
    own_right: jax.Array,
    right: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """The result, and the next residual if `advance`, or else the old one."""
    dropped = (_as_matrix(sent) - _product(left, own_right.T)).reshape(residual.shape) / scale
    result = _expand_reproducibly(left, right).reshape(sent.shape)
    return result, jnp.where(advance, dropped, residual)


def _expand_reproducibly(left: jax.Array, right: jax.Array) -> jax.Array:
    """`left @ right.T`, with the same bits on every processor, so that replicas stay equal.

    Processors differ in the order of a matrix product's additions, and in fusing them with the
    multiplications. Neither matters if nothing is rounded. So each factor is split into two
    matrices of integers, small enough for their products to be exact in float32 (Ozaki et al.).
    """
    bits = (24 - (left.shape[1] - 1).bit_length()) // 2
    left_high, left_low, left_scale = _split(left, bits)
    right_high, right_low, right_scale = _split(right, bits)
    high = _product(left_high, right_high.T)
    low = _product(jnp.hstack([left_high, left_low]), jnp.hstack([right_low, right_high]).T)
    return (high + low * 2.0**-bits) * left_scale * right_scale.T


def _split(factor: jax.Array, bits: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Integers and a power of two for each row: `factor ≈ (high + low / 2**bits) * scale`."""
    _, exponent = jnp.frexp(abs(factor).max(1, keepdims=True))
    exponent = jnp.maximum(exponent - bits, -126)
    scaled = factor * _power_of_two(-exponent)
    high = jnp.rint(scaled)
    return high, jnp.rint((scaled - high) * 2.0**bits), _power_of_two(exponent)


def _power_of_two(exponent: jax.Array) -> jax.Array:
    """Builds the float from its bits, because `exp2` and `ldexp` may be approximated."""
    return jax.lax.bitcast_convert_type((exponent + 127) << 23, jnp.float32)


def orthonormalise(left: jax.Array) -> jax.Array:
    """Uses Householder QR, which gives a basis even if the columns are dependent."""
    basis, _ = jnp.linalg.qr(_normalise_columns(left, 0))
    # Larger values count as an overflow: XLA divides by a reciprocal, which it would flush to zero.
    return jnp.where((abs(left) <= 2.0**126).all(), basis, jnp.nan)


def warm_start(right: jax.Array, previous: jax.Array) -> jax.Array:
    """The next step's starting factor: `right`, normalised so that the loss scale does not matter.

    A column of zeros would stay zero in every later step, so it keeps its previous value.
    """
    return _normalise_columns(right, previous)


def _normalise_columns(columns: jax.Array, if_zero: jax.Array | int) -> jax.Array:
    peaks = abs(columns).max(0)
    return jnp.where(peaks > 0, columns / peaks, if_zero)


def _as_matrix(x: jax.Array) -> jax.Array:
    return x.reshape(-1, x.shape[-1])


def _product(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.matmul(a, b, precision="highest")
