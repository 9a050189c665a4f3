"""The collectives between processes in which only a root holds the whole, and the scan."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxcoll._src.backends.xla import lax_ops
from jaxcoll._src.base.errors import UsageError
from jaxcoll._src.compat import tracing
from jaxcoll._src.core import user_call
from jaxcoll._src.core.call_spec import NO_SOURCE, CallSpec, Leaves, Op
from jaxcoll._src.core.participants import Participants, resolve
from jaxcoll._src.core.process_group import Group
from jaxcoll._src.ops import operands, trees
from jaxcoll._src.ops.keywords import suggests_keywords
from jaxcoll._src.ops.permute import check_member
from jaxcoll._src.ops.reduce import check_op, reduce_leaves
from jaxcoll._src.ops.trees import Tree
from jaxcoll._src.primitives import rooted
from jaxcoll._src.primitives.rules import Apply

_IN_A_MESH = {
    "reduce": "allreduce",
    "gather": "allgather",
    "scatter": "broadcast, and index its result by jax.lax.axis_index,",
    "scan": "allgather and jnp.cumsum",
}


@suggests_keywords
def reduce(
    x: Tree, *, root: int = 0, op: Op = "sum", group: Group | None = None, name: str | None = None
) -> Tree | None:
    """Combines `x` over the processes as `allreduce` does, and gives the result only to `root`.

    Args:
      x: A pytree of arrays, of the same shapes and dtypes on every process.
      root: The process that gets the result. With a group, its place in that.
      op: As in `allreduce`.
      group: As in `allreduce`.
      name: As in `allreduce`.

    Returns:
      A pytree like `x` on the root, and None on the others. Under `jax.grad`, their `x` still gets
      its gradient of the root's loss.
    """
    who = _resolve("reduce", group)
    root = check_member("reduce", f"root={root!r}", root, who)
    check_op("reduce", op)

    def run(leaves: Leaves) -> Leaves:
        operands.check_total("reduce", x, who, op)
        return reduce_leaves("reduce", leaves, who, op, _with_root(rooted.reduce, root))

    result = trees.map_leaves("reduce", who, x, run, f"{op} root {root}", reduces=True, name=name)
    return result if who.index() == root else None


@suggests_keywords
def gather(x: Tree, *, root: int = 0, group: Group | None = None) -> Tree | None:
    """Gives `root` every process's `x`, stacked on a new first axis. The others get None.

    Args:
      x: A pytree of arrays, of the same shapes and dtypes on every process.
      root: As in `reduce`.
      group: As in `allreduce`.
    """
    who = _resolve("gather", group)
    root = check_member("gather", f"root={root!r}", root, who)
    result = trees.map_leaves("gather", who, x, _mover(rooted.gather, who, root), f"root {root}")
    return result if who.index() == root else None


@suggests_keywords
def scatter(x: Tree, *, root: int = 0, group: Group | None = None) -> Tree:
    """Gives process `i` the root's `x[i]`.

    Args:
      x: On the root, a pytree of arrays whose first axis has an entry for each process. On the
        others, a pytree like the result, of arrays or `jax.ShapeDtypeStruct`s, whose values are
        not used. If the root's `x` is differentiated, theirs must be too. Its gradient is zero.
      root: The process that has the whole. With a group, its place in that.
      group: As in `allreduce`.
    """
    who = _resolve("scatter", group)
    root = check_member("scatter", f"root={root!r}", root, who)
    with trees.scope_of(who):
        stacks = _check_stacks(x, who) if who.index() == root else _empty_stacks(x)
    blocks = jax.tree.map(_block_type, stacks)
    leaves, structure = trees.flatten("scatter", who, stacks)
    if not leaves:
        return trees.map_leaves("scatter", who, x, list, f"root {root}")
    arguments = f"for each process, from root {root}"
    with trees.scope_of(who), user_call.describe("scatter", who, blocks, arguments):
        return structure.unflatten(_mover(rooted.scatter, who, root)(leaves))


@suggests_keywords
def scan(x: Tree, *, op: Op = "sum", group: Group | None = None, name: str | None = None) -> Tree:
    """Gives process `i` the reduction of `x` over the processes 0 to `i`, itself included.

    Args:
      x: A pytree of arrays, of the same shapes and dtypes on every process.
      op: As in `allreduce`.
      group: As in `allreduce`. The members count in its order.
      name: As in `allreduce`.
    """
    who = _resolve("scan", group)
    check_op("scan", op)

    def run_chain(leaves: Leaves, spec: CallSpec) -> Leaves:
        sources = (NO_SOURCE, *range(who.count - 1))
        chain = dataclasses.replace(spec, sources=sources, uses_rank=True)  # A mean's divisor does.
        # Partial results travel, and must not be rounded at every process.
        wide = leaves if op in ("min", "max") else list(map(lax_ops.widen, leaves))
        if spec.op != "mean":
            return list(map(lax_ops.like, rooted.scan(wide, chain), leaves))
        sums = rooted.scan(wide, dataclasses.replace(chain, op="sum"))
        return [lax_ops.like(s / (who.index() + 1), x) for s, x in zip(sums, leaves, strict=True)]

    def run(leaves: Leaves) -> Leaves:
        operands.check_total("scan", x, who, op)
        return reduce_leaves("scan", leaves, who, op, run_chain, addends=who.index() + 1)

    return trees.map_leaves("scan", who, x, run, op, reduces=True, name=name)


def _resolve(caller: str, group: Group | None) -> Participants:
    if tracing.mesh_axes():
        raise UsageError(
            f"{caller} is between processes, but is inside shard_map or pmap, where devices take "
            f"part. Use {_IN_A_MESH[caller]} there."
        )
    return resolve(caller, None, group=group).as_now()


def _with_root(apply: Apply, root: int) -> Apply:
    def run(leaves: Leaves, spec: CallSpec) -> Leaves:
        sources, is_root = (root,) * spec.who.count, spec.who.index() == root
        spec = dataclasses.replace(spec, sources=sources, is_root=is_root, uses_rank=True)
        return apply(leaves, spec)

    return run


def _mover(apply: Apply, who: Participants, root: int) -> Callable[[Leaves], Leaves]:
    run = _with_root(apply, root)
    return lambda leaves: trees.with_keys_as_data(leaves, lambda data: run(data, CallSpec(who)))


def _check_stacks(x: Any, who: Participants) -> Any:
    for index, leaf in enumerate(trees.flatten_arrays("scatter", "x", x)[0]):
        if jnp.shape(leaf)[:1] != (who.count,):
            raise UsageError(
                f"scatter got the shape {jnp.shape(leaf)} at {operands.path_of('x', x, index)} on "
                f"its root. Give it a first axis of length {who.count}, with an entry for each "
                "process. A list of parts needs jnp.stack."
            )
    return x


def _empty_stacks(like: Any) -> Any:
    if like is None:
        raise UsageError(
            "scatter got None on a process other than its root, but JAX must know what will "
            "arrive. Pass arrays or jax.ShapeDtypeStructs like one entry of the root's x."
        )

    def empty(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array):  # It keeps the leaf's device, tangent and batch axis.
            return jax.lax.broadcast(leaf, (0,))
        if isinstance(leaf, jax.ShapeDtypeStruct) or trees.is_array(leaf):
            aval = jax.typeof(leaf)
            return jnp.zeros((0, *aval.shape), aval.dtype)
        return leaf  # An error, as in every call.

    return jax.tree.map(empty, like)


def _block_type(stack: Any) -> Any:
    if not trees.is_array(stack):
        return stack
    return jax.ShapeDtypeStruct(jnp.shape(stack)[1:], jax.typeof(stack).dtype)
