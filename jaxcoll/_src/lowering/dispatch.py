"""Chooses how a primitive is lowered: to custom calls where we have an engine, or else in JAX."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxcoll._src.backends.cpu import lowering as cpu_lowering
from jaxcoll._src.backends.custom_call import Emitter
from jaxcoll._src.backends.gpu import lowering as gpu_lowering
from jaxcoll._src.backends.xla import process_mode
from jaxcoll._src.compat import lowering
from jaxcoll._src.core import buckets
from jaxcoll._src.core.call_spec import CallSpec, Collective, Leaves
from jaxcoll._src.core.participants import spans_devices_error
from jaxcoll._src.lowering import device_groups, engine_calls, hierarchical, host_memory
from jaxcoll._src.runtime import world

# By platform. A program can be lowered for one that is not here, so these need no World.
_EMITTERS = {
    "cpu": Emitter(
        cpu_lowering.emit_buckets,
        runs_hierarchical=True,
        updates_in_place=True,
        max_leaves=buckets.MAX_LEAVES_ON_CPU,
        bytes_between_hosts=buckets.BYTES_BETWEEN_HOSTS,
    ),
    "cuda": Emitter(gpu_lowering.emit_buckets),
}


def find_emitter(platform: str, spec: CallSpec) -> Emitter | None:
    """None stands for the xla engine, which also joins the devices of an elastic worker."""
    is_within_worker = spec.who.axes is not None and world.latest().is_elastic
    return None if spec.engine == "xla" or is_within_worker else _EMITTERS.get(platform)


def register(primitive: Primitive, collective: Collective) -> None:
    lowering.lowers_by_device(primitive)
    # A cached rule would see its operands as arguments, and not when each is computed.
    rule = functools.partial(_lower, primitive, collective)
    mlir.register_lowering(primitive, rule, cacheable=False)


def _lower(
    primitive: Primitive,
    collective: Collective,
    ctx: mlir.LoweringRuleContext,
    *values: Any,
    spec: CallSpec,
) -> Leaves:
    context = ctx.module_context.axis_context
    if spec.who.axes is None and host_memory.is_needed(ctx):
        return host_memory.lower(ctx, values, lambda leaves: primitive.bind(*leaves, spec=spec))
    if spec.who.axes is None and (devices := device_groups.count_devices(context)) > 1:
        raise spans_devices_error(collective.name, devices)
    if collective.ragged:
        spec = dataclasses.replace(spec, can_call_host=lowering.can_call_host(ctx))
    platform, *other_platforms = ctx.platforms or ctx.module_context.platforms
    emitter = None if other_platforms else find_emitter(platform, spec)

    function = _decompose(collective, spec, emitter, context)
    if function is None and emitter is not None:
        return engine_calls.lower(ctx, values, primitive, collective, spec, emitter)
    return engine_calls.lower_as(ctx, values, function or _with_lax(collective, spec))


def _decompose(
    collective: Collective, spec: CallSpec, emitter: Emitter | None, context: Any
) -> Callable[[Leaves], Leaves] | None:
    """The call in terms of calls on one level, if the engine needs that."""
    split = collective.hierarchical
    needs_levels = emitter is None or not emitter.runs_hierarchical
    if split and needs_levels and (levels := hierarchical.find(collective.name, spec, context)):
        return lambda leaves: split(leaves, spec, levels)
    return None


def _with_lax(collective: Collective, spec: CallSpec) -> Callable[[Leaves], Leaves]:
    if spec.who.axes is None:
        return lambda leaves: process_mode.run_traced(collective, leaves, spec)
    return lambda leaves: collective.lax_equivalent(leaves, spec)
