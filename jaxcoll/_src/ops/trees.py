"""Converts between the user's pytree and the list of arrays that a primitive takes."""

import contextlib
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxcoll._src.base.errors import UsageError
from jaxcoll._src.compat import tracing
from jaxcoll._src.core import user_call
from jaxcoll._src.core.call_spec import CallSpec, Leaves
from jaxcoll._src.core.participants import Participants, check_on_one_device
from jaxcoll._src.ops import operands
from jaxcoll._src.primitives import collectives
from jaxcoll._src.runtime import world

# For type checkers, a result is like its input. Its leaves are JAX arrays, whatever they were.
Tree = TypeVar("Tree")


def map_leaves(
    caller: str,
    who: Participants,
    tree: Any,
    run: Callable[[Leaves], Leaves],
    arguments: str = "",
    *,
    reduces: bool = False,
    name: str | None = None,
) -> Any:
    """Checks the leaves, passes them all to `run`, and returns its results in the same tree.

    The ranks must agree on the tree and on the rest, which is as in `user_call.describe`.
    """
    leaves, structure = flatten(caller, who, tree)
    is_outermost = not user_call.current().function
    with (
        scope_of(who),
        user_call.describe(caller, who, tree, arguments, reduces=reduces, name=name),
    ):
        if not leaves and is_outermost:
            _call_with_nothing(who)
        return structure.unflatten(run(leaves))


def _call_with_nothing(who: Participants) -> None:
    """Another rank's tree may have leaves. Its call must not pair with this rank's next one."""
    if who.spans_vmap:
        _, who = who.split()
    if not who.is_alone and (who.axes is None or world.latest().size > 1):
        # A NumPy array becomes an operand of the enclosing shard_map. One with no operands or
        # results would not run on its mesh, and XLA cannot partition one with only empty ones.
        collectives.allreduce([np.zeros(1, np.int32)], CallSpec(who, has_side_effect=True))


def flatten(caller: str, who: Participants, tree: Any) -> tuple[Leaves, Any]:
    leaves, structure = flatten_arrays(caller, "x", tree)
    if who.axes is not None:
        return leaves, structure
    for leaf in leaves:
        check_on_one_device(caller, leaf)
    # Copy NumPy arrays: the call is asynchronous, and the caller may refill them before it runs.
    return [leaf.copy() if isinstance(leaf, np.ndarray) else leaf for leaf in leaves], structure


def flatten_arrays(caller: str, name: str, tree: Any) -> tuple[Leaves, Any]:
    leaves, structure = jax.tree.flatten(tree)
    operands.check_narrowing(caller, name, tree, leaves)
    for index, leaf in enumerate(leaves):
        if not is_array(leaf):
            path = operands.path_of(name, tree, index)
            raise UsageError(
                f"{caller} got {type(leaf).__name__} {leaf!r:.40} at {path}. Pass a pytree "
                "of arrays and numbers that JAX can hold."
            )
    return leaves, structure


def scope_of(who: Participants) -> contextlib.AbstractContextManager[Any]:
    """Suspends `jax.set_mesh` for an eager call in process mode, whose arrays are local."""
    on_its_own = who.axes is None and tracing.is_eager()
    return tracing.outside_mesh() if on_its_own else contextlib.nullcontext()


def map_partitioned(
    leaves: Leaves,
    is_special: Callable[[Any], bool],
    special: Callable[[Leaves], Leaves],
    usual: Callable[[Leaves], Leaves],
) -> Leaves:
    """Passes each leaf to one of two functions, and returns the results in the leaves' order."""
    marks = [is_special(leaf) for leaf in leaves]
    results = {
        mark: iter(run([leaf for leaf, its in zip(leaves, marks, strict=True) if its == mark]))
        for mark, run in ((False, usual), (True, special))
        if mark in marks
    }
    return [next(results[mark]) for mark in marks]


def is_key(leaf: Any) -> bool:
    return jnp.issubdtype(tracing.shaped(leaf).dtype, jax.dtypes.prng_key)


def with_keys_as_data(leaves: Leaves, run: Callable[[Leaves], Leaves]) -> Leaves:
    """Runs a collective that only moves data, with each PRNG key replaced by its raw bits."""
    results = run([jax.random.key_data(leaf) if is_key(leaf) else leaf for leaf in leaves])
    return [
        jax.random.wrap_key_data(result, impl=jax.random.key_impl(leaf)) if is_key(leaf) else result
        for leaf, result in zip(leaves, results, strict=True)
    ]


def check_axis(caller: str, name: str, axis: Any, leaf: Any, *, new: bool = False) -> int:
    """The non-negative form of an axis of `leaf`, or of a `new` one."""
    count = jnp.ndim(leaf) + new
    with contextlib.suppress(TypeError):
        if -count <= operator.index(axis) < count:
            return operator.index(axis) % count
    fix = f"Pass an integer from {-count} to {count - 1}." if count else "Give it an axis first."
    raise UsageError(f"{caller} got {name}={axis!r} for a leaf of shape {jnp.shape(leaf)}. {fix}")


def is_array(leaf: Any) -> bool:
    try:
        return hasattr(tracing.shaped(leaf), "dtype") and not isinstance(leaf, jax.ShapeDtypeStruct)
    except (TypeError, OverflowError):
        return False
