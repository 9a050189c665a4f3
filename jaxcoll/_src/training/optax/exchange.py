"""One step's communication, for leaves of any mix of codecs."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxcoll._src.compression.codec import Codec
from jaxcoll._src.compression.encoding import Encoding
from jaxcoll._src.compression.formats import BlockCodec
from jaxcoll._src.core.call_spec import Leaves, Op
from jaxcoll._src.core.participants import Participants
from jaxcoll._src.ops.feedback import reduce_with_feedback
from jaxcoll._src.training.optax import stateful


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Leaf:
    """A gradient and its compression state, before or after the exchange."""

    value: Any  # None for a shard, which takes no part.
    residual: Any  # One row, without the loss scale, or None without error feedback.
    factor: Any  # None except for PowerSGD.


def exchange(
    leaves: Sequence[Leaf],
    codecs: Sequence[Codec | None],
    who: Participants,
    op: Op,
    scale: Any,
    decide: Callable[[Leaves], Any],
) -> tuple[list[Leaf], Any]:
    """Takes one allreduce. PowerSGD adds a broadcast and an allreduce, and TopK an allgather.

    `decide` takes flags that say whether the results are finite, and says whether the step counts.
    If it does not, the leaves keep their state. Returns the leaves, and that verdict.
    """
    others = {
        i: (codec, leaf.value, leaf.residual, leaf.factor)
        for i, (leaf, codec) in enumerate(zip(leaves, codecs, strict=True))
        if codec is not None and not isinstance(codec, BlockCodec)
    }
    dense = {i: x.value for i, x in enumerate(leaves) if i not in others and x.value is not None}
    carried = {i: leaves[i].residual for i in dense if leaves[i].residual is not None}
    started = stateful.start(others, scale)
    terms = {**dense, **started.terms}
    encodings = [_encoding(codecs[i], leaves[i]) for i in terms]
    reduced, residuals = reduce_with_feedback(
        "allreduce_gradients", [*terms.values()], who, op, encodings, [*carried.values()], scale
    )
    sums = dict(zip(terms, reduced, strict=True))
    pending = started.exchange(sums, who, op)

    unchecked = [jnp.isfinite(sums[i]).all() for i in dense if i not in carried]
    is_finite = decide([residuals.is_finite, pending.is_finite, *unchecked])
    settled = dict(zip(carried, residuals.settle(is_finite), strict=True))
    done = {i: Leaf(sums[i], settled.get(i), None) for i in dense}
    done |= {i: Leaf(*output) for i, output in pending.finish(is_finite).items()}
    return [done.get(i, leaf) for i, leaf in enumerate(leaves)], is_finite


def _encoding(codec: Codec | None, leaf: Leaf) -> Encoding | None:
    if not isinstance(codec, BlockCodec):
        return None
    return Encoding(codec, leaf.value.size, residual=leaf.residual is not None)
