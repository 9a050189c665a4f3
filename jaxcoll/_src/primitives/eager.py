"""Runs a primitive outside jit."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive

from jaxcoll._src.backends import attributes, custom_call
from jaxcoll._src.backends.xla import process_mode
from jaxcoll._src.compat import tracing
from jaxcoll._src.core.call_spec import CallSpec, Collective, Leaves
from jaxcoll._src.core.user_call import UserCall
from jaxcoll._src.lowering import dispatch, hierarchical, host_memory
from jaxcoll._src.runtime import world


def run(primitive: Primitive, collective: Collective, *leaves: Any, spec: CallSpec) -> Leaves:
    if spec.who.is_alone:  # With nobody to agree with, one program serves every line and name.
        return tracing.apply_primitive(primitive, *leaves, spec=_anonymous(spec))
    if spec.who.axes is not None:
        return tracing.apply_primitive(primitive, *leaves, spec=spec)
    if world.latest().is_elastic and host_memory.is_elsewhere(leaves):
        return host_memory.run_eagerly(leaves, lambda moved: primitive.bind(*moved, spec=spec))
    platform = process_mode.platform_of(leaves)
    if dispatch.find_emitter(platform, spec) is None:
        if collective.hierarchical and (levels := hierarchical.find(collective.name, spec, None)):
            return collective.hierarchical(leaves, spec, levels)
        return process_mode.run_eagerly(collective, leaves, spec)
    if _label(spec.call).is_deleted():  # Some programs free memory by deleting all live arrays.
        _label.cache_clear()
    on_cpu = platform == "cpu"  # A GPU's handler cannot read an operand.
    with jax.disable_jit(False):
        program = _compile(primitive, _anonymous(spec) if on_cpu else spec, on_cpu, spec.rank)
        return program(leaves, _label(spec.call))[0]


@functools.lru_cache(maxsize=1024)
def _anonymous(spec: CallSpec) -> CallSpec:
    return dataclasses.replace(spec, call=UserCall())


@functools.lru_cache(maxsize=1024)
def _label(call: UserCall) -> jax.Array:
    return jax.device_put(attributes.label_operand(call))


@functools.lru_cache(maxsize=1024)
def _compile(
    primitive: Primitive, spec: CallSpec, reads_label: bool, rank: int | None
) -> Callable[[Leaves, jax.Array], Any]:
    """A program that `reads_label` serves every line, name and tree of the same leaves.

    `rank` is only for the cache: it can change in an elastic job.
    """

    def call(leaves: Leaves, label: jax.Array) -> tuple[Leaves, jax.Array]:
        if reads_label:
            label = custom_call.read_label_from(label)
        # On the CPU, XLA runs a program of under 1,000 operations on the caller's thread, and
        # counts none for a custom call. Python would then wait for the other ranks. JAX has no
        # option for this, so the program also squares the label's 1,024 words.
        return primitive.bind(*leaves, spec=spec), label * label

    call.__name__ = primitive.name
    return jax.jit(call)
