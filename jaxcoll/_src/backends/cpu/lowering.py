"""Orders custom calls on the CPU.

XLA runs independent custom calls at once and in any order, side effects or not, so ranks would
pair up different calls. It does start its own collectives in one order, and with them every
operation that contains one. In mesh mode, each call therefore stands in a conditional whose other
branch, which never runs, holds a psum. That also orders it against the program's own collectives,
and unlike a token it keeps jit's fast dispatch.

XLA gives the memory that a call has used to whatever comes next, which must then wait for the call.
So that the backward pass can go on instead, the last bucket holds on to what the earlier ones used.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir
from jax.interpreters.mlir import ir

from jaxcoll import _native
from jaxcoll._src.backends.cpu.gradient_order import put_gradient_first
from jaxcoll._src.backends.custom_call import (
    PROCESS_ORDER,
    Bucket,
    Operands,
    pass_token_on,
    register_handler,
)
from jaxcoll._src.compat import tracing
from jaxcoll._src.compat.lowering import hlo
from jaxcoll._src.core.buckets import MAX_LEAVES_ON_CPU
from jaxcoll._src.core.call_spec import Leaves
from jaxcoll._src.runtime import world

register_handler(_native.cpu_handler(), "cpu")

_SCALAR = jax.core.ShapedArray((), np.int32)


def emit_buckets(ctx: mlir.LoweringRuleContext, buckets: Sequence[Bucket]) -> Sequence[Leaves]:
    who = buckets[0].spec.who
    if not who.is_alone:
        world.prepare_to_run("cpu")
        buckets = [*map(put_gradient_first, buckets[:-1]), buckets[-1]]
    if who.axes is None:
        return _emit_with_tokens(ctx, buckets)
    if who.is_alone:
        return [bucket.emit(ctx) for bucket in buckets]
    return _emit_behind_gates(ctx, buckets)


def _inputs(buckets: Sequence[Bucket]) -> list[tuple[Any, Any]]:
    held = (bucket for bucket in buckets if not _has_many_tiny_leaves(bucket))
    return [each for bucket in held for each in bucket.read_only()]


def _has_many_tiny_leaves(bucket: Bucket) -> bool:
    """Such a bucket is soon sent, and holding its many leaves would slow the compiler down."""
    is_full = bucket.leaves >= MAX_LEAVES_ON_CPU
    return is_full and sum(aval.size * aval.dtype.itemsize for aval in bucket.avals_in) < 1 << 20


def _emit_with_tokens(ctx: mlir.LoweringRuleContext, buckets: Sequence[Bucket]) -> Sequence[Leaves]:
    token = ctx.tokens_in.get(PROCESS_ORDER)
    results = []
    for bucket in buckets:
        held = _inputs(buckets[:-1]) if bucket is buckets[-1] else ()
        *of_bucket, token = bucket.emit_in_program_order(ctx, token, held)
        results.append(of_bucket)
    pass_token_on(ctx, token)
    return results


def _emit_behind_gates(
    ctx: mlir.LoweringRuleContext, buckets: Sequence[Bucket]
) -> Sequence[Leaves]:
    held, results = _inputs(buckets[:-1]), []
    for bucket in buckets[:-1]:
        *of_bucket, total = _emit_behind_gate(ctx, bucket, (), with_total=True)
        held.append((total, _SCALAR))
        results.append(of_bucket)
    return [*results, _emit_behind_gate(ctx, buckets[-1], held, with_total=False)]


def _emit_behind_gate(
    ctx: mlir.LoweringRuleContext, bucket: Bucket, held: Operands, with_total: bool
) -> Leaves:
    """With `with_total`, the results end with the value in which the psum would be."""
    axes = bucket.spec.who.axes

    def lower(function: Any, *values: Any) -> Any:
        inner = ctx.replace(avals_in=[_SCALAR] * len(values))
        with tracing.without_vma_checks():
            return mlir.lower_fun(function, multiple_results=False)(inner, *values)[0]

    index = lower(lambda: jax.lax.axis_index(axes))
    always = lower(lambda index: index >= 0, index)
    avals = [*bucket.avals_out, *[_SCALAR] * with_total]
    gate = hlo.IfOp([mlir.aval_to_ir_type(ctx.module_context, aval) for aval in avals], always)
    with ir.InsertionPoint(gate.true_branch.blocks.append()):
        hlo.return_(bucket.emit(ctx) + [index] * with_total)
    with ir.InsertionPoint(gate.false_branch.blocks.append()):
        total = lower(lambda index: jax.lax.psum(index, axes), index)
        never_run = bucket.never_run()
        hlo.return_(never_run.emit(ctx, [(total, _SCALAR), *held]) + [total] * with_total)
    return list(gate.results)
