"""Keeps a state through a step that may donate it or change it in place."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxcoll._src.compat import donation, tracing
from jaxcoll._src.training.elastic_state import leaves

_Restore = Callable[[], Any]


class Snapshot:
    """Waits for the state's arrays, so it raises the error of a program that failed."""

    def __init__(self, state: Any) -> None:
        self._viewed: set[int] = set()  # The ids of the arrays that are kept without a copy.
        try:
            self._restore = _keep_tree(state, leaves.model_test(), self._viewed)
        except _Unsupported as error:
            (leaf,) = error.args
            path = next(path for path, x in jax.tree.leaves_with_path(state) if x is leaf)
            raise leaves.unsupported(leaf, f"state{jax.tree_util.keystr(path)}") from None
        _live_snapshots().add(self)

    @property
    def has_views(self) -> bool:
        """Whether a step must then write its results to new memory of the host."""
        return bool(self._viewed)

    def restore(self) -> Any:
        """The state as it was. What a step can change in place is also put back in place."""
        return self._restore()


class _Unsupported(Exception):
    """Its argument is a leaf that cannot be kept."""


@functools.cache
def _live_snapshots() -> weakref.WeakSet[Snapshot]:
    """XLA would copy their arrays if they were donated. Not to donate them is faster."""
    live: weakref.WeakSet[Snapshot] = weakref.WeakSet()
    donation.spare(lambda: set().union(*(snapshot._viewed for snapshot in live)))
    return live


def _keep_tree(tree: Any, is_leaf: Callable[[Any], bool] | None, viewed: set[int]) -> _Restore:
    structure: Any
    nodes, structure = jax.tree.flatten(tree, is_leaf)
    kept = [(_keep_model if is_leaf and is_leaf(x) else _keep_leaf)(x, viewed) for x in nodes]
    return lambda: structure.unflatten(restore() for restore in kept)


def _keep_model(model: Any, viewed: set[int]) -> _Restore:
    restore = _keep_tree(model, None, viewed)
    return lambda: leaves.update_model(model, restore())


def _keep_leaf(leaf: Any, viewed: set[int]) -> _Restore:
    if isinstance(leaf, jax.Array):
        if not (isinstance(leaf.dtype, np.dtype) and _is_one_cpu(leaf.sharding)):
            return _keep_by_copy(leaf)
        # XLA never writes to memory that NumPy can see, nor frees it.
        view = np.asarray(leaf)
        viewed.add(id(leaf))
        return lambda: leaves.Placement.of(leaf).put(view) if leaf.is_deleted() else leaf
    if leaves.is_numpy(leaf) and _can_change(leaf):
        return functools.partial(_put_back, leaf, leaf.copy())
    if leaves.is_value(leaf) or leaves.is_numpy(leaf) or leaves.is_function(leaf):
        return lambda: leaf
    if isinstance(leaf, jax.Ref):
        return functools.partial(_put_back, leaf, leaf[...].block_until_ready())
    if isinstance(leaf, np.random.Generator):
        return functools.partial(_rewind, leaf, leaf.bit_generator.state)
    raise _Unsupported(leaf)


@functools.lru_cache(maxsize=64)
def _is_one_cpu(sharding: Any) -> bool:
    return [device.platform for device in sharding.device_set] == ["cpu"]


def _keep_by_copy(array: jax.Array) -> _Restore:
    """The copy stays on the devices, whose memory is much faster than their link to the host."""
    copy = _copy(array.block_until_ready())
    return lambda: _copy(copy)


def _copy(array: jax.Array) -> jax.Array:
    with tracing.outside_mesh():
        return jax.device_put(array, may_alias=False)


def _can_change(array: Any) -> bool:
    """A read-only view may be of an array that a step writes to."""
    return isinstance(array, np.ndarray) and (array.flags.writeable or array.base is not None)


def _put_back(target: Any, values: Any) -> Any:
    if isinstance(target, np.ndarray) and not leaves.can_hold(target, values):
        return values.copy()
    target[...] = values
    return target


def _rewind(generator: np.random.Generator, position: Any) -> np.random.Generator:
    generator.bit_generator.state = position
    return generator
