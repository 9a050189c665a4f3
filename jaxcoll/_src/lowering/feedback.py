"""Lowers an allreduce with error feedback to custom calls, one for each bucket of its leaves."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.interpreters import mlir
from jax.interpreters.mlir import ir

from jaxcoll._src.backends.custom_call import Bucket, Emitter, Operands
from jaxcoll._src.backends.xla import lax_feedback
from jaxcoll._src.compat.lowering import hlo
from jaxcoll._src.core.call_spec import CallSpec, Leaves

_DONATED = ("jax.buffer_donor", "tf.aliasing_output")


@dataclasses.dataclass(frozen=True)
class _FeedbackBucket(Bucket):
    """In the form that DecodeFeedback in xla_ffi/bindings/xla/decode_encoding.cc reads.

    Its results end with a backup of each carried residual that it overwrites.
    """

    overwritten: Sequence[int] = ()  # Leaves, by their indices in the bucket.

    @property
    def leaves(self) -> int:
        return len(self.spec.encodings)

    def attributes(self) -> dict[str, Any]:
        named = super().attributes()
        scale = self.leaves + len(self.spec.with_residuals())
        backups = np.full(self.leaves, -1)
        backups[list(self.overwritten)] = scale + 1 + np.arange(len(self.overwritten))
        return named | {"encodings": np.concatenate([named["encodings"], [scale], backups])}

    def aliases(self) -> dict[int, int]:
        places = enumerate(self.spec.with_residuals(), self.leaves)
        return {place: place for place, leaf in places if leaf in self.overwritten}

    def read_only(self) -> Operands:
        return super().read_only()[: self.leaves]

    def never_run(self) -> Bucket:
        """XLA copies a residual that another branch reads, before one writes over it."""
        values, avals = self.values[: self.leaves], self.avals_in[: self.leaves]
        return Bucket.never_run(
            dataclasses.replace(self, values=values, avals_in=avals, overwritten=())
        )


def emit(
    ctx: mlir.LoweringRuleContext,
    values: Leaves,
    spec: CallSpec,
    emitter: Emitter,
    splits: Sequence[Sequence[int]],
    make_bucket: Callable[[Sequence[int], Sequence[int], Sequence[int]], Bucket],
) -> Leaves:
    """`make_bucket` takes the indices of a bucket's leaves, further operands and results."""
    # A carried residual has the same place among the operands as its new one among the results.
    _, places, scale = lax_feedback.split(range(len(values)), spec)
    previous = dict(zip(places, range(scale + 1, len(ctx.avals_out)), strict=True))
    donated = _donated_rows(ctx) if emitter.updates_in_place else set()
    in_place = {i for i in places if _seems_donated(values[places[i]], donated)}

    buckets, outputs = [], []
    for indices in splits:
        more = [places[i] for i in indices if i in places]
        more += [scale] if more else []
        outputs.append([*indices, *more, *(previous[i] for i in indices if i in in_place)])
        bucket = make_bucket(indices, more, outputs[-1])
        overwritten = [k for k, i in enumerate(indices) if i in in_place]
        buckets.append(_FeedbackBucket(**vars(bucket), overwritten=overwritten) if more else bucket)

    results, flags = {previous[i]: values[places[i]] for i in places}, []
    for indices, of_bucket in zip(outputs, emitter.emit(ctx, buckets), strict=True):
        results.update(zip(indices, of_bucket, strict=True))
        flags += [results[scale]] if scale in indices else []
    results[scale] = functools.reduce(hlo.add, flags)
    return [results[i] for i in range(len(results))]


def _donated_rows(ctx: mlir.LoweringRuleContext) -> set[tuple[int, ...]]:
    """The shape of one row of each argument that the program may overwrite."""
    main: Any = ctx.module_context.symbol_table["main"]
    if "arg_attrs" not in main.attributes:
        return set()
    return {
        tuple(argument.type.shape[1:])
        for argument, named in zip(main.arguments, main.arg_attrs, strict=True)
        if any(name in named for name in _DONATED) and argument.type.rank > 0
    }


def _seems_donated(value: Any, donated_rows: set[tuple[int, ...]]) -> bool:
    """It goes by shape, because JAX lowers a shard_map's body apart from its caller.

    A wrong guess costs a copy, which XLA makes, and changes no value.
    """
    owner, here = value.owner, ir.InsertionPoint.current.block
    is_argument = isinstance(owner, ir.Block) and owner == here
    return is_argument and tuple(value.type.shape[1:]) in donated_rows
