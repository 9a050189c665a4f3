"""The kinds of leaves that a state may hold."""

import functools
import pathlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcoll._src.base.errors import UsageError
from jaxcoll._src.compat import tracing

_VALUES = frozenset({type(None), bool, int, float, complex, str, bytes, pathlib.PosixPath})


def is_value(leaf: Any) -> bool:
    """Whether it cannot change, and travels as plain data."""
    return type(leaf) in _VALUES or isinstance(leaf, np.number | np.bool_)


def is_numpy(leaf: Any) -> bool:
    is_array = type(leaf) is np.ndarray or isinstance(leaf, np.generic)
    return is_array and not leaf.dtype.hasobject and leaf.dtype.names is None


def can_hold(own: Any, values: np.ndarray) -> bool:
    is_alike = type(own) is np.ndarray and (own.dtype, own.shape) == (values.dtype, values.shape)
    return is_alike and own.flags.writeable


def is_function(leaf: Any) -> bool:
    """As the activation in an Equinox model. Every worker keeps its own."""
    return isinstance(leaf, functools.partial) or (callable(leaf) and hasattr(leaf, "__name__"))


def is_model(node: Any) -> bool:
    """Whether it is an object of NNX, which a step changes in place."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(node, (nnx.Pytree, nnx.Variable))


def model_test() -> Callable[[Any], bool] | None:
    """`is_model`, or None if the program can have no such object, which spares a call a node."""
    return is_model if "flax.nnx" in sys.modules else None


def update_model(model: Any, like: Any, *, in_place: bool = True) -> Any:
    """Gives `model` or a clone the values of `like`, so that tied weights stay tied."""
    structure: Any = jax.tree.structure(model)
    if structure != jax.tree.structure(like):
        return like
    nnx = sys.modules["flax.nnx"]
    model = model if in_place else nnx.clone(model)
    nnx.update(model, like if isinstance(like, nnx.Variable) else nnx.state(like))
    return model


def unsupported(leaf: Any, path: str) -> UsageError:
    return UsageError(
        f"elastic.run got {type(leaf).__name__} {leaf!r:.40} at {path}, and could neither undo a "
        "step on it nor send it to a newcomer. The state must be a pytree of arrays, numbers, "
        "strings and NumPy's Generators. Register the class as a pytree, as with "
        "jax.tree_util.register_dataclass, or keep the object outside the state if no step "
        "changes it."
    )


class Placement(NamedTuple):
    """What makes a JAX array of a NumPy array. Another one would make `jit` compile again."""

    sharding: jax.sharding.Sharding | None  # None if JAX may move it.
    weak_type: bool = False

    @classmethod
    def of(cls, array: jax.Array) -> "Placement":
        return cls(array.sharding if array.committed else None, jax.typeof(array).weak_type)

    def put(self, values: Any) -> jax.Array:
        with tracing.outside_mesh():
            array = jax.device_put(values, self.sharding)
            return tracing.weakly_typed(array) if self.weak_type else array
