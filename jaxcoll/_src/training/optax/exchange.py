"""One step's communication, for leaves of any mix of codecs."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxcoll._src.backends.xla import lax_compressed, lax_feedback
from jaxcoll._src.compression import powersgd, topk
from jaxcoll._src.compression.codec import Codec
from jaxcoll._src.compression.encoding import Encoding
from jaxcoll._src.compression.formats import BlockCodec
from jaxcoll._src.core.call_spec import Leaves, Op
from jaxcoll._src.core.participants import Participants
from jaxcoll._src.ops.feedback import reduce_with_feedback
from jaxcoll._src.ops.gather import allgather
from jaxcoll._src.ops.permute import broadcast
from jaxcoll._src.ops.reduce import allreduce
from jaxcoll._src.ops.residual import sharers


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
    sent = {
        i: leaf.value if leaf.residual is None else leaf.value + leaf.residual[0] * scale
        for i, (leaf, codec) in enumerate(zip(leaves, codecs, strict=True))
        if not isinstance(codec, BlockCodec | None)
    }
    low_rank = [i for i in sent if isinstance(codecs[i], powersgd.PowerSGD)]
    sparse = {i: codec for i in sent if isinstance(codec := codecs[i], topk.TopK)}

    dense = {i: x.value for i, x in enumerate(leaves) if i not in sent and x.value is not None}
    carried = {i: leaves[i].residual for i in dense if leaves[i].residual is not None}
    terms = dense | {i: powersgd.left_factor(sent[i], leaves[i].factor) for i in low_rank}
    encodings = [_encoding(codecs[i], leaves[i]) for i in terms]
    reduced, residuals = reduce_with_feedback(
        "allreduce_gradients", [*terms.values()], who, op, encodings, [*carried.values()], scale
    )
    sums = dict(zip(terms, reduced, strict=True))

    # LAPACK's QR gives other bits on other processors, so all use participant 0's basis.
    bases = {i: powersgd.orthonormalise(sums[i]) for i in low_rank}
    lefts = broadcast(bases, who.axes, group=who.within)
    own_rights = {i: powersgd.right_factor(sent[i], lefts[i]) for i in low_rank}
    done = {}
    for i, right in allreduce(own_rights, who.axes, op=op, group=who.within).items():
        done[i] = Leaf(
            powersgd.expand_reproducibly(lefts[i], right, sent[i].shape),
            sent[i] - powersgd.expand(lefts[i], own_rights[i], sent[i].shape),
            powersgd.warm_start(right, leaves[i].factor),
        )

    selections = {i: codec._select(sent[i]) for i, codec in sparse.items()}
    for i, (values, indices) in allgather_invariant(selections, who).items():
        total = topk.scatter_sum(values, indices, sent[i].shape)
        result = total / who.count if op == "mean" else total
        done[i] = Leaf(result, topk.zero_out(sent[i], selections[i][1]), None)

    members = sharers(who, op)
    done = {i: _cast_back(x, leaves[i], codecs[i], members, op, scale) for i, x in done.items()}
    unchecked = [sums[i] for i in dense if i not in carried] + [x.value for x in done.values()]
    is_finite = decide([residuals.is_finite, *(jnp.isfinite(x).all() for x in unchecked)])

    settled = dict(zip(carried, residuals.settle(is_finite), strict=True))
    for i, x in done.items():
        new, old = (x.residual, x.factor), (leaves[i].residual, leaves[i].factor)
        done[i] = Leaf(x.value, *jax.tree.map(lambda a, b: jnp.where(is_finite, a, b), new, old))
    done |= {i: Leaf(sums[i], settled.get(i), None) for i in dense}
    return [done.get(i, leaf) for i, leaf in enumerate(leaves)], is_finite


def allgather_invariant(tree: Any, who: Participants) -> Any:
    """An allgather that is typed as invariant, as an allreduce is."""
    return allgather(
        tree, who.axes, to="invarying" if who.can_be_invariant else "varying", group=who.within
    )


def _encoding(codec: Codec | None, leaf: Leaf) -> Encoding | None:
    if not isinstance(codec, BlockCodec):
        return None
    return Encoding(codec, leaf.value.size, residual=leaf.residual is not None)


def _cast_back(
    after: Leaf, before: Leaf, codec: Any, members: Callable[[], Any], op: str, scale: Any
) -> Leaf:
    limit = lax_feedback.float16_limit(codec, op)
    result = lax_compressed.cast(after.value, jnp.result_type(before.value), limit)
    if before.residual is None:
        return Leaf(result, None, after.factor)
    residual = after.residual
    if result.dtype != after.value.dtype:
        residual += lax_compressed.share_of_cast(after.value, result, op, members())
    return Leaf(result, residual[None] / scale, after.factor)
