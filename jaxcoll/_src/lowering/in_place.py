"""Lets a call write its result over its operand, where nothing else needs that memory.

The root of a broadcast then copies nothing, an alltoall leaves its own block where it is, and every
store goes to a line that is in the cache already. XLA keeps the program right whatever is aliased,
but by a copy that costs more than all this gains. Only the whole program shows where it needs none:
the operand has no other use, and is either a temporary or a buffer that the result must end up in.
"""

import collections
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.mlir.dialects import func
from jax.interpreters import mlir
from jax.interpreters.mlir import ir

from jaxcoll._src.backends import custom_call
from jaxcoll._src.compat.lowering import hlo
from jaxcoll._src.compression import encoding
from jaxcoll._src.lowering.linking import CONFIG, is_in_mesh_mode, operations
from jaxcoll._src.runtime import world as worlds

_TARGETS = {custom_call.target(name) for name in ("allreduce", "alltoall", "broadcast", "ppermute")}
_ALLREDUCE = custom_call.target("allreduce")
_MIN_ELEMENTS = 4096  # A smaller leaf stays in the cache anyway.
# XLA may give these the memory of their operand.
_VIEWS = {
    "stablehlo.broadcast_in_dim",
    "stablehlo.optimization_barrier",
    "stablehlo.reshape",
    "stablehlo.transpose",
    "sdy.sharding_constraint",
}
_GATE = "stablehlo.if"  # See backends/cpu/lowering.py. JAX's own conditionals are `case`.
_SHARD_MAP = "sdy.manual_computation"


class _Leaf(NamedTuple):
    call: Any
    position: int


def alias_dead_operands(module: ir.Module, devices: Sequence[Any]) -> ir.Module:
    """Returns an edited copy, or `module` itself if no call could gain."""
    world = worlds.peek()
    if world is None or world.is_elastic or devices[0].platform != "cpu":
        return module
    exact = _exact_targets(world, devices)
    with module.context, ir.Location.unknown():
        if not _large_leaves(module, exact):
            return module
        edited = ir.Module.parse(mlir.module_to_bytecode(module))
        positions = collections.defaultdict(list)
        for call, position in _Buffers(edited, _large_leaves(edited, exact)).free_to_alias():
            positions[call].append(position)
        for call, its_positions in positions.items():
            _alias(call, its_positions)
        return edited


def _exact_targets(world: worlds.World, devices: Sequence[Any]) -> set[str]:
    """The calls whose exact leaves gain. The others read an input while they write the result.

    Another device of the process does that, and so does a socket, except in an allreduce.
    """
    job, processes = world.job_for_lowering, {device.process_index for device in devices}
    if job is None or len(processes) < len(devices):
        return set()
    return {_ALLREDUCE} if job.has_several_hosts else _TARGETS


def _large_leaves(module: ir.Module, exact: set[str]) -> list[_Leaf]:
    return [
        _Leaf(call, position)
        for call in operations(module, hlo.CustomCallOp)
        if _is_one_of(call, _TARGETS) and not _never_runs(call)
        if not call.attributes[CONFIG]["alone"].value
        for position in _staged_leaves(call, exact)
        if math.prod(call.operands[position].type.shape) >= _MIN_ELEMENTS
    ]


def _is_one_of(op: Any, targets: Collection[str]) -> bool:
    """Not if another version has exported it, which is for its handler to say."""
    return (
        op.name == "stablehlo.custom_call"
        and op.attributes["call_target_name"].value in targets
        and CONFIG in op.attributes
        and all(name in op.attributes[CONFIG] for name in ("alone", "leaves", "encodings"))
    )


def _staged_leaves(call: Any, exact: set[str]) -> Sequence[int]:
    """An allreduce encodes a compressed leaf into a buffer of its own, on any engine."""
    config = call.attributes[CONFIG]
    count, encodings = config["leaves"].value, config["encodings"]
    target = call.attributes["call_target_name"].value
    if not len(encodings):
        return range(count) if target in exact else ()
    if target != _ALLREDUCE:
        return ()
    return [position for position in range(count) if encodings[position * encoding.FIELDS]]


def _never_runs(op: Any) -> bool:
    """Whether it is the call in a gate's other branch."""
    is_gated = is_in_mesh_mode(op) and op.parent.name == _GATE
    return is_gated and op.attributes[CONFIG]["site"].value == 0


def _only_holds(use: Any) -> bool:
    """Whether the call does not read this operand, and only keeps XLA from reusing its memory."""
    op = use.owner.operation
    if not _is_one_of(op, [_ALLREDUCE]):
        return _never_runs(op)
    config = op.attributes[CONFIG]
    read, encodings = config["leaves"].value, config["encodings"]
    if len(encodings) > read * encoding.FIELDS:  # With error feedback, it reads up to the scale.
        read = encodings[read * encoding.FIELDS] + 1
    return use.operand_number >= read or _never_runs(op)


def _alias(call: Any, positions: Sequence[int]) -> None:
    aliases = [
        hlo.OutputOperandAlias.get([position] if len(call.results) > 1 else [], position, [])
        for position in positions
    ]
    if "output_operand_aliases" in call.attributes:  # Of residuals.
        aliases += call.attributes["output_operand_aliases"]
    call.attributes["output_operand_aliases"] = ir.ArrayAttr.get(aliases)
    # XLA would copy an operand that the other branch of a gate reads, or a later call holds.
    unread = collections.defaultdict(list)
    for position in positions:
        for use in call.operands[position].uses:
            if _only_holds(use):
                unread[use.owner.operation].append(use.operand_number)
    for other, numbers in unread.items():
        with ir.InsertionPoint(other):
            scalar = mlir.ir_constant(np.int32(0))
        layouts = list(other.attributes["operand_layouts"])
        no_axes: Any = np.zeros(0, np.int64)
        for number in numbers:
            other.operands[number] = scalar
            layouts[number] = ir.DenseIntElementsAttr.get(no_axes, type=ir.IndexType.get())
        other.attributes["operand_layouts"] = ir.ArrayAttr.get(layouts)


class _Buffers:
    """Follows values back to where their memory comes from."""

    def __init__(self, module: ir.Module, leaves: Sequence[_Leaf]) -> None:
        self._module = module
        self._functions = ir.SymbolTable(module.operation)
        self._leaves = {leaf.call.results[leaf.position]: leaf for leaf in leaves}
        self._callers = collections.defaultdict(list)
        for call in operations(module, func.CallOp):
            self._callers[call.attributes["callee"].value].append(call)

    def free_to_alias(self) -> list[_Leaf]:
        verdicts: dict[_Leaf, bool] = {}
        for value, starts in self._results_with_fixed_memory():
            path = self._path(value, through_calls=True)
            is_free = path[-1] in starts and all(map(_has_one_use, path))
            for leaf in filter(None, map(self._leaves.get, path)):
                verdicts[leaf] = verdicts.get(leaf, True) and is_free
        return [
            leaf
            for leaf in self._leaves.values()
            if (verdicts[leaf] if leaf in verdicts else self._takes_a_temporary(leaf))
        ]

    def _results_with_fixed_memory(self) -> Iterator[tuple[Any, Sequence[Any]]]:
        """Those that must end up in an argument's buffer, each with the arguments that will do."""
        for loop in operations(self._module, hlo.WhileOp):
            carries = loop.regions[1].blocks[0].arguments
            for result, carry in zip(_returned(loop, 1), carries, strict=True):
                yield result, [carry]
        main: Any = self._functions["main"]
        named = main.arg_attrs if "arg_attrs" in main.attributes else []
        donated = [
            argument
            for argument, its in zip(main.arguments, named, strict=False)
            if "jax.buffer_donor" in its or "tf.aliasing_output" in its
        ]
        for result in _returned(main) if donated else ():
            yield result, donated

    def _takes_a_temporary(self, leaf: _Leaf) -> bool:
        path = self._path(leaf.call.operands[leaf.position], through_calls=False)
        maker = path[-1].owner
        is_computed = not isinstance(maker, ir.Block) and maker.name != "stablehlo.constant"
        return is_computed and all(map(_has_one_use, path))

    def _path(self, value: Any, through_calls: bool) -> list[Any]:
        """`value`, and then the earlier values that may be the same memory."""
        path = []
        while value is not None:
            path.append(value)
            if through_calls and (leaf := self._leaves.get(value)):
                value = leaf.call.operands[leaf.position]
            else:
                value = self._source(value)
        return path

    def _source(self, value: Any) -> Any:
        if isinstance(value.owner, ir.Block):
            op, number = value.owner.owner.operation, ir.BlockArgument(value).arg_number
            if op.name == "func.func":
                callers = self._callers[ir.StringAttr(op.attributes["sym_name"]).value]
                return callers[0].operands[number] if len(callers) == 1 else None
            return op.operands[number] if op.name == _SHARD_MAP else None
        op, number = value.owner.operation, ir.OpResult(value).result_number
        if op.name == "func.call":
            return _returned(self._functions[op.attributes["callee"].value])[number]
        if op.name in (_GATE, _SHARD_MAP):
            return _returned(op)[number]
        return op.operands[number] if op.name in _VIEWS else None


def _returned(op: Any, region: int = 0) -> Sequence[Any]:
    body = op.regions[region].blocks[0].operations
    return body[len(body) - 1].operands


def _has_one_use(value: Any) -> bool:
    """Not one in a loop or a branch, for which XLA may have to keep the value."""
    users = (use.owner.operation for use in value.uses if not _only_holds(use))
    first_two = list(itertools.islice(users, 2))
    if len(first_two) != 1:
        return False
    (user,) = first_two
    home = value.owner if isinstance(value.owner, ir.Block) else value.owner.operation.block
    return user.block == home or (user.parent.name == _GATE and user.parent.block == home)
