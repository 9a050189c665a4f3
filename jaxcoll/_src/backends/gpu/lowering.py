"""Puts custom calls on XLA's stream for collectives, one after another, and waits for the last.

On that stream a call overlaps the computation that does not need its result.
tests/gpu/test_schedule.py checks the order and the overlap in what XLA compiles for eight H100s.
"""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir
from jax.interpreters.mlir import ir

from jaxcoll import _native
from jaxcoll._src.backends.custom_call import (
    PROCESS_ORDER,
    Bucket,
    pass_token_on,
    register_handler,
    target,
)
from jaxcoll._src.compat import callbacks, compilation, distributed, lowering, tracing
from jaxcoll._src.compat.lowering import func, hlo
from jaxcoll._src.compression import encoding
from jaxcoll._src.core.call_spec import OPS, CallSpec, Leaves
from jaxcoll._src.core.group import ReplicaGroup
from jaxcoll._src.runtime import world

# XLA may start one of its own collectives while a call of ours is in flight, and kernels of two
# communicators deadlock if GPUs begin them in different orders. With this, NCCL keeps the host's
# order. It reads the variable once, at the first launch in the process, which may be XLA's.
os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")

register_handler(_native.cuda_handler(), "CUDA")
HINT = target("scheduling_hint")
jax.ffi.register_ffi_target(HINT, _native.idle_handler(), platform="CUDA")
WAIT = target("wait")
jax.ffi.register_ffi_target(WAIT, _native.wait_handler(), platform="CUDA")
compilation.allow_export(HINT)
compilation.allow_export(WAIT)

# In the order of DType in xla_ffi/core/dtype.h.
_DTYPES = (
    *("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
)
# What jax.experimental.compute_on("gpu_stream:collective") puts on a call.
ON_COLLECTIVE_STREAM = {"_xla_stream_annotation": "collective", "inlineable": "false"}


def emit_buckets(ctx: mlir.LoweringRuleContext, buckets: Sequence[Bucket]) -> Sequence[Leaves]:
    who = buckets[0].spec.who
    calls = [functools.partial(_call_on_collective_stream, ctx, bucket) for bucket in buckets]
    avals = [bucket.avals_out for bucket in buckets]
    return emit_in_order(ctx, calls, avals, of_process=who.axes is None, can_fail=who.count > 1)


def emit_in_order(
    ctx: mlir.LoweringRuleContext,
    calls: Sequence[Callable[[Any], Leaves]],
    avals: Sequence[Sequence[Any]],
    *,
    of_process: bool,
    can_fail: bool = True,
) -> Sequence[Leaves]:
    """Each of `calls` takes a token, and returns results of its `avals` and the next token."""
    if "cuda" in distributed.platforms():  # Lowering ahead of time needs no GPU.
        world.prepare_to_run("cuda")
    # In mesh mode an ordered effect would slow every dispatch, so the calls of a block pass a token
    # among themselves. They then run in the program's order however each rank's compiler schedules.
    blocks = lowering.module_state(ctx, "jaxcoll: blocks")
    block = blocks.setdefault(ir.InsertionPoint.current.block, _Block())
    if of_process:
        block.token = _invite_scheduler(ctx, ctx.tokens_in.get(PROCESS_ORDER))
    elif block.token is None:
        block.token = _invite_scheduler(ctx, hlo.create_token())
    results = []
    for call in calls:
        *of_call, block.token = call(block.token)
        results.append(of_call)
    if of_process:
        pass_token_on(ctx, block.token)
    if not can_fail:
        return results
    if callbacks.program_calls_back():  # A callback must not be given a failed call's results.
        return [
            list(_wait(ctx, of_call, its_avals, block.token).results)[:-1]
            for of_call, its_avals in zip(results, avals, strict=True)
        ]
    if block.wait is not None:
        block.wait.erase()
    block.wait = _wait(ctx, [], [], block.token)
    # XLA schedules from the end, so "early" puts the wait behind the launches of all other work.
    _annotate(block.wait, {"scheduler_hint": "force_early"})
    return results


@dataclasses.dataclass
class _Block:
    """A function, loop body or branch: its last call's token, and the wait that takes it."""

    token: Any = None
    wait: Any = None


def _wait(ctx: mlir.LoweringRuleContext, values: Leaves, avals: Sequence[Any], token: Any) -> Any:
    """Makes the host wait until the GPU has checked the calls so far, and passes `values` on.

    A handler can fail its program only while it runs on the host, and a call's own handler returns
    before the GPU has begun. A rule cannot see where the program ends, so each block has a wait.
    """
    avals = [*avals, tracing.abstract_token]
    in_place = {index: index for index in range(len(values))}
    rule: Any = jax.ffi.ffi_lowering(WAIT, has_side_effect=True, operand_output_aliases=in_place)
    return rule(ctx.replace(avals_in=avals, avals_out=avals), *values, token)[-1].owner


def _call_on_collective_stream(ctx: mlir.LoweringRuleContext, bucket: Bucket, token: Any) -> Leaves:
    def custom_call(leaves: Leaves, token: Any) -> Leaves:
        return dataclasses.replace(bucket, values=leaves).emit(
            ctx,
            [(token, tracing.abstract_token)],
            [tracing.abstract_token, _scratch(bucket)],
            has_side_effect=True,
        )

    name = bucket.collective.name
    return on_collective_stream(ctx, name, custom_call, bucket.values, bucket.avals_out, token)


def on_collective_stream(
    ctx: mlir.LoweringRuleContext,
    name: str,
    custom_call: Callable[[Leaves, Any], Leaves],
    values: Leaves,
    avals_out: Sequence[Any],
    token: Any,
) -> Leaves:
    """Returns the results, then the token that the next call must take.

    `custom_call(values, token)` gives the same, and then its scratch memory.
    """
    module = ctx.module_context
    operands = [*values, token]
    types = [mlir.aval_to_ir_type(module, aval) for aval in (*avals_out, tracing.abstract_token)]
    signature = ir.FunctionType.get([operand.type for operand in operands], types)
    with module.ip:
        function = func.FuncOp(target(name), signature, visibility="private")
    module.symbol_table.insert(function)
    with ir.InsertionPoint(function.add_entry_block()):
        *arguments, before = function.arguments
        func.ReturnOp(custom_call(arguments, before)[:-1])

    call = func.CallOp(function, operands)
    _annotate(call, ON_COLLECTIVE_STREAM)
    # XLA copies the annotation to each use of a call's several results. It then overlaps those
    # empty operations with the computation, and waits for the call itself at once. A barrier takes
    # the results as a whole, so long as all are used: that is why the scratch stays inside.
    return list(hlo.OptimizationBarrierOp(list(call.results)).results)


def _invite_scheduler(ctx: mlir.LoweringRuleContext, token: Any) -> Any:
    """Passes the token through a call that does nothing.

    XLA's latency-hiding scheduler skips a computation unless it holds one of XLA's own collectives
    or a custom call with this hint. Each of our calls would then be waited for as it starts.
    """
    avals = [tracing.abstract_token]
    [token] = jax.ffi.ffi_lowering(HINT)(ctx.replace(avals_in=avals, avals_out=avals), token)
    _annotate(token.owner, {"scheduler_hint": "force_delay"})
    return token


def _annotate(operation: Any, attributes: dict[str, str]) -> None:
    operation.attributes["mhlo.frontend_attributes"] = ir.DictAttr.get(
        {name: ir.StringAttr.get(value) for name, value in attributes.items()}
    )


def _scratch(bucket: Bucket) -> Any:
    leaves = bucket.avals_in[: bucket.leaves]
    size = scratch_bytes(bucket.collective.name, bucket.spec, leaves, bucket.groups)
    return jax.core.ShapedArray((size,), np.uint8)


def scratch_bytes(
    name: str, spec: CallSpec, avals: Sequence[Any], groups: Sequence[ReplicaGroup]
) -> int:
    """The size of a call's last result, which is its working memory."""
    encodings = encoding.attribute(spec.encodings or [None] * len(avals))
    kind, op = _native.kinds[name], OPS.index(spec.op)

    def block_size(x: Any, members: int) -> int:
        if spec.rows:
            return max(spec.rows) * math.prod(x.shape[1:])
        if name == "scatter":  # Only the root's stack has blocks.
            return math.prod(x.shape[1:])
        return math.prod(x.shape) // (members if name in ("reduce_scatter", "alltoall") else 1)

    def bytes_for(members: int) -> int:
        leaves = [
            (_DTYPES.index(x.dtype.name), block_size(x, members) * x.dtype.itemsize, *how[:3])
            for x, how in zip(avals, encodings.reshape(-1, 5).tolist(), strict=True)
        ]
        return _native.nccl_scratch_bytes(kind, op, members, spec.is_root, leaves)

    return max(map(bytes_for, {len(group) for group in groups}))
