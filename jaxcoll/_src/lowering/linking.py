"""Completes the mesh-mode calls of a lowered program, just before it is compiled.

Lowering cannot know two things. One is the devices: a lowering may be reused or exported, and then
run on others. The other is a call's site, its place in the program: JAX lowers a jitted helper
once, however often the program calls it. If calls cross, or meet from two branches of a `cond`,
their sites differ and so do their signatures.

The signatures also get the global number of rows of the program's sharded arguments. Each process
works that out from its own rows, so with unequal batches they would disagree about the arrays.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jax.extend.mlir.dialects import sdy
from jax.interpreters import mlir
from jax.interpreters.mlir import ir

from jaxcoll._src.backends import attributes
from jaxcoll._src.compat.lowering import hlo
from jaxcoll._src.core.user_call import digest_of
from jaxcoll._src.lowering import device_groups

CONFIG = "mhlo.backend_config"
# The operations that call a function, and the attribute that names it.
_CALLERS = {"func.call": "callee", "stablehlo.composite": "decomposition"}


def link(module: ir.Module, devices: Sequence[Any]) -> ir.Module:
    """Returns a completed copy, or `module` itself if it has no mesh-mode call."""
    with module.context, ir.Location.unknown():
        if not any(map(is_in_mesh_mode, operations(module, hlo.CustomCallOp))):
            return module
        linked = ir.Module.parse(mlir.module_to_bytecode(module))
        located = device_groups.locate(devices)
        sites, rows = itertools.count(1), _sharded_rows(linked)
        for call in _unshare_calls(linked):
            config = _as_dict(call.attributes[CONFIG])
            config |= attributes.of_devices(
                config["group_key"].value, _as_dict(config["group"]), located
            )
            config["digest"] = np.int64(digest_of(config["digest"].value, rows))
            if config["site"].value == attributes.UNNUMBERED:
                config["site"] = mlir.i32_attr(next(sites))
            call.attributes[CONFIG] = mlir.ir_attribute(config)
        return linked


def _sharded_rows(module: ir.Module) -> list[int]:
    """The lengths of the program's arguments that are split along their first axis."""
    main: Any = ir.SymbolTable(module.operation)["main"]
    if "arg_attrs" not in main.attributes:
        return []
    rows = set()
    for argument, named in zip(main.arguments, main.arg_attrs, strict=True):
        if "sdy.sharding" in named:
            dimensions = sdy.TensorShardingAttr(named["sdy.sharding"]).dimension_shardings
            if dimensions and sdy.DimensionShardingAttr(dimensions[0]).axes:
                rows.add(argument.type.shape[0])
    return sorted(rows)


def _unshare_calls(module: ir.Module) -> list[Any]:
    """Lists the calls in the program's order. A function that it comes to again is copied."""
    symbols = ir.SymbolTable(module.operation)
    visited: set[str] = set()

    @functools.cache
    def steps_of(name: str) -> list[Any]:
        """A function's own calls, and its calls of functions that lead to one."""
        return [
            op
            for op in operations(symbols[name])
            if is_in_mesh_mode(op) or (op.name in _CALLERS and steps_of(_callee(op)))
        ]

    def visit(name: str) -> Iterator[Any]:
        visited.add(name)
        for op in steps_of(name):
            if op.name not in _CALLERS:
                yield op
                continue
            if _callee(op) in visited:
                copy = symbols[_callee(op)].operation.clone(ip=ir.InsertionPoint(module.body))
                op.attributes[_CALLERS[op.name]] = ir.FlatSymbolRefAttr.get(
                    symbols.insert(copy).value
                )
            yield from visit(_callee(op))

    return list(visit("main"))


def _callee(op: Any) -> str:
    return str(op.attributes[_CALLERS[op.name]].value)


def is_in_mesh_mode(op: Any) -> bool:
    if op.name != "stablehlo.custom_call" or CONFIG not in op.attributes:
        return False
    config = op.attributes[CONFIG]
    is_ours = op.attributes["call_target_name"].value.startswith("jaxcoll_") and "group" in config
    return is_ours and config["group"]["job_size"].value == 0


def operations(parent: Any, kind: Any = None) -> list[Any]:
    found = []

    def collect(op: Any) -> Any:
        found.append(op.operation)
        return ir.WalkResult.ADVANCE

    parent.operation.walk(collect, op_class=kind)
    return found


def _as_dict(dictionary: Any) -> dict[str, Any]:
    return {entry.name: entry.attr for entry in dictionary}
