"""Adaptive summation (Maleki et al. 2021), as Horovod offers it. For each leaf,

    adasum(a, b) = (1 - a·b / 2|a|²) a + (1 - a·b / 2|b|²) b

is applied to neighbouring participants, then to neighbouring pairs, and so on. One that has no
neighbour goes on to the next round as it is. Each participant does all rounds for one slice of
every leaf, so the traffic is an allreduce's, and only the dot products cross in each round.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxcoll._src.backends.xla import lax_ops
from jaxcoll._src.base.errors import UsageError
from jaxcoll._src.core.call_spec import Leaves
from jaxcoll._src.core.participants import Participants
from jaxcoll._src.ops.gather import alltoall
from jaxcoll._src.ops.reduce import allreduce
from jaxcoll._src.training.optax.stateful import allgather_invariant


def adasum(leaves: Leaves, who: Participants) -> Leaves:
    leaves = [jnp.asarray(leaf) for leaf in leaves]
    received = alltoall(
        [_split_evenly(leaf, who.count) for leaf in leaves], who.axes, group=who.within
    )
    terms = [lax_ops.widen(slices) for slices in received]
    for _ in range((who.count - 1).bit_length()):
        products = allreduce([_dot_products(each) for each in terms], who.axes, group=who.within)
        terms = list(map(_combine_pairs, terms, products))
    own = [each[0].astype(leaf.dtype) for each, leaf in zip(terms, leaves, strict=True)]
    whole = allgather_invariant(own, who)
    return [
        x.ravel()[: leaf.size].reshape(leaf.shape) for x, leaf in zip(whole, leaves, strict=True)
    ]


def _split_evenly(leaf: jax.Array, parts: int) -> jax.Array:
    if not jnp.issubdtype(leaf.dtype, jnp.floating):
        raise UsageError(
            f"allreduce_gradients got {leaf.dtype} with op='adasum', which takes only real "
            "floating-point gradients. Use op='mean'."
        )
    return jnp.pad(leaf.ravel(), (0, -leaf.size % parts)).reshape(parts, -(-leaf.size // parts))


def _dot_products(terms: jax.Array) -> jax.Array:
    a, b = terms[:-1:2], terms[1::2]
    return jnp.stack([(a * b).sum(1), (a * a).sum(1), (b * b).sum(1)])


def _combine_pairs(terms: jax.Array, products: Any) -> jax.Array:
    dots, squares = products[0], products[1:]
    weights = (1 - dots / (2 * jnp.where(squares == 0, 1, squares)))[..., None]
    pairs = weights[0] * terms[:-1:2] + weights[1] * terms[1::2]
    return jnp.concatenate([pairs, terms[2 * len(pairs) :]])
