"""Lowers a call that an engine can run to custom calls, one for each bucket of its leaves."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import PartitionSpec

from jaxcoll._src.backends import attributes
from jaxcoll._src.backends.custom_call import Bucket, Emitter
from jaxcoll._src.compat import tracing
from jaxcoll._src.core import buckets, dtypes
from jaxcoll._src.core.call_spec import CallSpec, Collective, Leaves
from jaxcoll._src.lowering import device_groups, feedback
from jaxcoll._src.runtime import world


def lower(
    ctx: mlir.LoweringRuleContext,
    values: Leaves,
    primitive: Primitive,
    collective: Collective,
    spec: CallSpec,
    emitter: Emitter,
) -> Leaves:
    context = ctx.module_context.axis_context
    automatic = frozenset() if spec.who.axes is None else device_groups.automatic_axes(context)
    params: dict[str, Any] = {"collective": collective, "spec": spec, "emitter": emitter}
    if not automatic and all(dtypes.is_native(aval.dtype) for aval in _input_types(ctx)):
        return _emit(ctx, *values, **params)

    def on_engine(leaves: Leaves) -> Leaves:
        return _custom_calls.bind(*leaves, like=primitive, **params)

    function = functools.partial(dtypes.carry, on_engine, reduces=collective.reduces)
    if not automatic:
        return lower_as(ctx, values, function)
    # XLA cannot partition a custom call, so each device along those axes takes it whole.
    whole = PartitionSpec()
    manual = jax.shard_map(
        function, in_specs=whole, out_specs=whole, axis_names=automatic, check_vma=False
    )
    whole_types = [tracing.unsharded(aval) for aval in ctx.avals_in]
    return lower_as(ctx.replace(avals_in=whole_types), values, manual)


def lower_as(
    ctx: mlir.LoweringRuleContext, values: Leaves, function: Callable[[Leaves], Leaves]
) -> Leaves:
    """The types have been checked by now, so `function` need not keep track of what varies."""
    inner = ctx.replace(avals_in=list(map(tracing.without_manual_axes, ctx.avals_in)))
    with tracing.without_vma_checks():
        results = mlir.lower_fun(lambda *leaves: function(list(leaves)))(inner, *values)
    ctx.set_tokens_out(inner.tokens_out)
    return list(results)


def _emit(
    ctx: mlir.LoweringRuleContext,
    *values: Any,
    collective: Collective,
    spec: CallSpec,
    emitter: Emitter,
) -> Leaves:
    who = spec.who

    def make_bucket(indices: Sequence[int], more: Sequence[int], outputs: Sequence[int]) -> Bucket:
        return Bucket(
            collective,
            spec.select(indices),
            device_groups.list_groups(who, ctx.module_context.axis_context),
            values=[values[i] for i in (*indices, *more)],
            avals_in=[ctx.avals_in[i] for i in (*indices, *more)],
            avals_out=[ctx.avals_out[i] for i in outputs],
            # Processes may run different programs, so only a mesh's calls have sites.
            site=0 if who.axes is None or who.count == 1 else attributes.UNNUMBERED,
        )

    if collective.has_feedback:
        splits = _split(ctx, values[: len(spec.encodings)], collective, spec, emitter)
        return feedback.emit(ctx, values, spec, emitter, splits, make_bucket)
    leaves, steering = collective.split(range(len(values)))
    splits = _split(ctx, [values[i] for i in leaves], collective, spec, emitter)
    residuals = {leaf: len(values) + k for k, leaf in enumerate(spec.with_residuals())}
    outputs = [indices + [residuals[i] for i in indices if i in residuals] for indices in splits]
    calls = [make_bucket(i, steering, its) for i, its in zip(splits, outputs, strict=True)]
    results: dict[int, Any] = {}
    for indices, of_bucket in zip(outputs, emitter.emit(ctx, calls), strict=True):
        results.update(zip(indices, of_bucket, strict=True))
    return [results[i] for i in range(len(results))]


def _split(
    ctx: mlir.LoweringRuleContext,
    values: Leaves,
    collective: Collective,
    spec: CallSpec,
    emitter: Emitter,
) -> list[list[int]]:
    avals = _input_types(ctx)[: len(values)]
    sizes = [math.prod(collective.common_shape(x)) * jnp.dtype(x.dtype).itemsize for x in avals]
    limit = _bucket_bytes(spec, emitter, ctx.module_context.axis_context)
    max_leaves = emitter.max_leaves or len(values)
    if spec.who.axes is None or sum(sizes) <= limit:
        # Processes may run different programs, so only the tree can decide the order.
        return buckets.fill(sizes, range(len(sizes))[::-1], limit, max_leaves)
    return buckets.fill(sizes, buckets.by_readiness(values), limit, max_leaves)


def _bucket_bytes(spec: CallSpec, emitter: Emitter, context: Any) -> int:
    current = world.current()
    if chosen := buckets.bytes_on_trial or current.settings.bucket_bytes:
        return chosen
    if current.is_elastic:  # All must cut a tree alike, whoever was there when they compiled.
        return emitter.bytes_between_hosts
    if (job := current.job_for_lowering) is None or not job.has_several_hosts:
        return buckets.BYTES
    # The lowering for an abstract mesh is reused on other devices, so it must not depend on them.
    crosses_hosts = device_groups.is_abstract(spec.who, context) or any(
        job.topology.spans_hosts(ranks) for ranks in device_groups.list_ranks(spec.who, context)
    )
    return emitter.bytes_between_hosts if crosses_hosts else buckets.BYTES


def _input_types(ctx: mlir.LoweringRuleContext) -> Leaves:
    return ctx.avals_in


# `_emit` as a primitive, for where JAX code must surround it.
_custom_calls = Primitive("jaxcoll_custom_calls")
_custom_calls.multiple_results = True
_custom_calls.def_effectful_abstract_eval(
    lambda *avals, like, spec, **_: like.abstract_eval(*avals, spec=spec)
)
mlir.register_lowering(
    _custom_calls, lambda *arguments, like, **params: _emit(*arguments, **params), cacheable=False
)
