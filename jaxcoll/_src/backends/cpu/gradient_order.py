"""Makes XLA finish a bucket's last gradient before it goes on with the backward pass.

Each layer takes two products of its cotangent: one gives its weight's gradient, and the other the
cotangent of the layer before. XLA starts the second first. Every bucket then leaves half a layer
late, and the last two leave together, with nothing left to hide behind.
"""

import dataclasses
from typing import Any

import jax
from jax.interpreters import mlir
from jax.interpreters.mlir import ir

from jaxcoll import _native
from jaxcoll._src.backends.custom_call import Bucket, target
from jaxcoll._src.compat import compilation
from jaxcoll._src.compat.lowering import hlo
from jaxcoll._src.core import buckets

_TIE = target("gradient_first")
jax.ffi.register_ffi_target(_TIE, _native.idle_handler(), platform="cpu")
compilation.allow_export(_TIE)

_PRODUCTS = ("stablehlo.dot_general", "stablehlo.convolution")


def put_gradient_first(bucket: Bucket) -> Bucket:
    """Passes the gradient and the next product's cotangent through one call that does nothing."""
    values = list(bucket.values)
    last = buckets.by_readiness(values[: bucket.leaves])[-1]
    gradient = values[last]
    if (use := _next_use_of_cotangent(gradient)) is None:
        return bucket
    product, position = use
    with ir.InsertionPoint(product):
        values[last], product.operands[position] = _tie([gradient, product.operands[position]])
    return dataclasses.replace(bucket, values=values)


def _next_use_of_cotangent(gradient: Any) -> tuple[Any, int] | None:
    """The next product that shares an operand with the gradient's, and its position there."""
    block = ir.InsertionPoint.current.block
    done = maker = _maker(gradient, block)
    while maker is not None and len(maker.operands) == 1:  # A transpose, a reshape or a cast.
        maker = _maker(maker.operands[0], block)
    # XLA would have to copy a gradient that something else reads, or an argument.
    if maker is None or maker.name not in _PRODUCTS or list(gradient.uses):
        return None
    if not all(value.type.has_static_shape for value in (gradient, *maker.operands)):
        return None
    first = None
    for use in (use for x in maker.operands if _maker(x, block) is not None for use in x.uses):
        user = use.owner.operation
        if user.name not in _PRODUCTS or user.block != block or not done.is_before_in_block(user):
            continue
        if first is None or user.is_before_in_block(first[0]):
            first = (user, use.operand_number)
    return first


def _maker(value: Any, block: ir.Block) -> Any:
    """The operation that computes `value`, or None if it comes from outside the block."""
    if isinstance(value.owner, ir.Block) or value.owner.operation.block != block:
        return None
    return value.owner.operation


def _tie(values: list[Any]) -> Any:
    """XLA drops an optimization barrier before it orders anything on the CPU."""
    aliases = [hlo.OutputOperandAlias.get([i], i, []) for i in range(len(values))]
    return hlo.CustomCallOp(
        [value.type for value in values],
        values,
        _TIE,
        api_version=mlir.i32_attr(4),  # The typed FFI.
        backend_config=ir.DictAttr.get({}),
        output_operand_aliases=ir.ArrayAttr.get(aliases),
    ).results
