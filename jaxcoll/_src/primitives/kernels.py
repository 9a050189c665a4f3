"""Functions in jax.numpy that have a native twin for the CPU, with the same meaning."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxcoll import _native
from jaxcoll._src.backends.custom_call import target
from jaxcoll._src.compat import compilation, tracing
from jaxcoll._src.core.call_spec import Leaves
from jaxcoll._src.lowering import device_groups, engine_calls

for _name, _handler in _native.kernel_handlers().items():
    jax.ffi.register_ffi_target(target(_name), _handler, platform="cpu")
    compilation.allow_export(target(_name))


@dataclasses.dataclass(frozen=True)
class Kernel:
    """Calling it calls `function`, which takes arrays and static keywords, and returns arrays.

    Other platforms, `vmap` and derivatives use `function` itself, as do arrays that XLA may split.
    """

    name: str  # In xla_ffi/bindings/xla/kernel_handlers.cc.
    function: Callable[..., Sequence[jax.Array]]
    in_place: int = 0  # So many of the first results overwrite the first operands.

    def __call__(self, *operands: Any, **static: Any) -> Leaves:
        return _call(self, tuple(static.items()), *operands)


@jax.jit(static_argnums=(0, 1), inline=True)  # Traces once for all the leaves of one shape.
def _call(kernel: Kernel, static: tuple[tuple[str, Any], ...], *operands: Any) -> Leaves:
    function = functools.partial(kernel.function, **dict(static))
    avals = tuple(jax.make_jaxpr(function)(*operands).out_avals)
    return _kernel.bind(*operands, kernel=kernel, static=static, avals=avals)


def _evaluate(*operands: Any, kernel: Kernel, static: Any, **_: Any) -> Leaves:
    return list(kernel.function(*operands, **dict(static)))


def _lower_function(ctx: mlir.LoweringRuleContext, *values: Any, **params: Any) -> Leaves:
    return engine_calls.lower_as(ctx, values, lambda operands: _evaluate(*operands, **params))


def _lower_on_cpu(
    ctx: mlir.LoweringRuleContext, *values: Any, kernel: Kernel, **params: Any
) -> Any:
    if _may_be_split(ctx.module_context.axis_context):
        return _lower_function(ctx, *values, kernel=kernel, **params)
    aliases = {i: i for i in range(kernel.in_place)}
    return jax.ffi.ffi_lowering(target(kernel.name), operand_output_aliases=aliases)(ctx, *values)


def _may_be_split(context: Any) -> bool:
    """XLA cannot partition a custom call, and would gather its operands on every device."""
    if isinstance(context, mlir.SPMDAxisContext):
        return any(context.mesh.shape[axis] > 1 for axis in device_groups.automatic_axes(context))
    return device_groups.count_devices(context) > 1


def _jvp(primals: Leaves, tangents: Leaves, **params: Any) -> Any:
    tangents = [ad.instantiate_zeros(tangent) for tangent in tangents]
    return jax.jvp(functools.partial(_evaluate, **params), list(primals), tangents)


def _batch(axis_data: Any, operands: Leaves, dims: Any, **params: Any) -> Any:
    if all(dim is None for dim in dims):
        return _kernel.bind(*operands, **params), [None] * len(params["avals"])
    return tracing.batch(functools.partial(_evaluate, **params), operands, dims, axis_data)


_kernel = Primitive("jaxcoll_kernel")
_kernel.multiple_results = True
_kernel.def_impl(functools.partial(tracing.apply_primitive, _kernel))
_kernel.def_abstract_eval(lambda *_, avals, **params: avals)
mlir.register_lowering(_kernel, _lower_function)
mlir.register_lowering(_kernel, _lower_on_cpu, platform="cpu")
ad.primitive_jvps[_kernel] = _jvp
batching.fancy_primitive_batchers[_kernel] = _batch
