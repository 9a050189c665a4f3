"""State that differs between participants: arrays with a leading axis of one row for each."""

import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxcoll._src.base.errors import UsageError
from jaxcoll._src.compat import tracing
from jaxcoll._src.core.call_spec import Leaves
from jaxcoll._src.core.participants import AxisName, Participants, axes_of
from jaxcoll._src.ops import operands, trees


def zeros(param: Any, axis_name: AxisName, dtype: Any = jnp.float32, shape: Any = None) -> Any:
    """This participant's row inside shard_map or in process mode, and otherwise all the rows."""
    axes, shape = axes_of(axis_name), jnp.shape(param) if shape is None else shape
    if set(axes) <= set(tracing.bound_axes()):
        return tracing.vary(jnp.zeros((1, *shape), dtype), axes)
    mesh = _find_mesh(param, axes)
    if mesh is None:
        shape = (jax.device_count(), *shape)  # As for jaxcoll.mesh() and pmap.
        # A NumPy view takes no memory, and jit sends each device only its own rows of it.
        is_eager = tracing.is_eager()
        return np.broadcast_to(np.zeros((), dtype), shape) if is_eager else jnp.zeros(shape, dtype)
    shape = (math.prod(mesh.shape[axis] for axis in axes), *shape)
    if isinstance(mesh, Mesh):
        return jnp.zeros(shape, dtype, device=NamedSharding(mesh, PartitionSpec(axes)))
    is_explicit = set(axes) <= set(jax.sharding.get_abstract_mesh().explicit_axes)
    return jnp.zeros(shape, dtype, out_sharding=PartitionSpec(axes) if is_explicit else None)


def repeat(value: Any, axis_name: AxisName, param: Any) -> jax.Array:
    """As `zeros`, with `value` in each row."""

    def fill(leaves: Leaves) -> Leaves:
        return [jnp.add(zeros(param, axis_name, x.dtype, x.shape), x) for x in leaves]

    return trees.with_keys_as_data([jnp.asarray(value)], fill)[0]


def own(rows: jax.Array, who: Participants) -> jax.Array:
    """This participant's value, of rows that cannot be reduced to one."""
    _check_split(rows, who)
    return rows[0]


def read(rows: jax.Array, gradient: Any, who: Participants, op: str) -> jax.Array:
    """This participant's value. If it holds several rows, they are reduced to one with `op`."""
    if rows.shape[1:] != jnp.shape(gradient) or rows.ndim == 0:
        raise UsageError(
            f"the optimiser's state holds rows of shape {rows.shape[1:]} for a gradient of shape "
            f"{jnp.shape(gradient)}. Pass the state that init made for these parameters."
        )
    _check_split(rows, who)
    if len(rows) == 1:
        return rows[0]
    return rows.sum(0) if op == "sum" else rows.mean(0)


def merge(rows: jax.Array, gradient: Any, who: Participants, op: str) -> jax.Array:
    """As `read`, in one float32 row. If `rows` is that already, a call may update it in place."""
    value = read(rows, gradient, who, op)
    return jnp.asarray(rows if len(rows) == 1 else value[None], jnp.float32)


def _check_split(rows: jax.Array, who: Participants) -> None:
    if len(rows) == 1:
        return
    if who.axes is None:
        raise UsageError(
            f"the optimiser's state holds the rows of {len(rows)} participants, but a process "
            "needs only its own. Pass a restored state through jaxcoll.optax.resize_state."
        )
    if operands.invariant_axes(rows, who):
        raise UsageError(
            "the optimiser's state is replicated, but a part of it differs between participants. "
            "Give shard_map jaxcoll.optax.state_specs(state, axis_name) for it, in both in_specs "
            "and out_specs."
        )


def write(value: jax.Array, old_rows: jax.Array, op: str) -> jax.Array:
    """Undoes `read`."""
    share = value / len(old_rows) if op == "sum" and len(old_rows) > 1 else value
    return jnp.broadcast_to(share, old_rows.shape).astype(old_rows.dtype)


def _find_mesh(param: Any, axes: tuple[Hashable, ...]) -> Any:
    if tracing.is_eager():
        meshes = [getattr(getattr(param, "sharding", None), "mesh", None), jax.sharding.get_mesh()]
    else:
        meshes = [jax.typeof(param).sharding.mesh, jax.sharding.get_abstract_mesh()]
    return next((m for m in meshes if m is not None and set(axes) <= set(m.axis_names)), None)
