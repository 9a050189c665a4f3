"""Meshes over the job's devices, and ways to put arrays on them."""

import collections
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxcoll._src.base.errors import UsageError
from jaxcoll._src.compat import tracing
from jaxcoll._src.core import user_call
from jaxcoll._src.core.call_spec import Leaves
from jaxcoll._src.core.participants import resolve
from jaxcoll._src.core.process_group import Group
from jaxcoll._src.ops import models, trees
from jaxcoll._src.ops.keywords import suggests_keywords
from jaxcoll._src.ops.reduce import allreduce
from jaxcoll._src.runtime import world


def mesh(axis_name: Hashable = "data") -> Mesh:
    """A mesh of every device of the job on one axis, `axis_name`.

    The devices of each host are adjacent, and so are the hosts of each rack.
    """
    _check_not_elastic("mesh")
    devices = [device for of_host in _devices_by_host() for device in of_host]
    return Mesh(np.array(devices), (axis_name,), axis_types=(AxisType.Auto,))


def host_mesh(axis_names: tuple[Hashable, Hashable] = ("hosts", "local")) -> Mesh:
    """The devices of `mesh()` on the two `axis_names`: the hosts, and the devices of each.

    Every host must have as many devices.
    """
    if not isinstance(axis_names, tuple | list) or len(set(axis_names)) != 2:
        raise UsageError(f"host_mesh got the axis names {axis_names!r}. Pass two different ones.")
    _check_not_elastic("host_mesh")
    by_host = _devices_by_host()
    examples = {len(of_host): of_host[0].process_index for of_host in by_host}
    if len(examples) > 1:
        hosts = world.job().hosts
        counts = ", ".join(f"{hosts[rank]} has {count}" for count, rank in examples.items())
        raise UsageError(
            f"host_mesh needs the same number of devices on every host, but {counts}. Use "
            "jaxcoll.mesh(), whose collectives go by host all the same."
        )
    return Mesh(np.array(by_host), tuple(axis_names), axis_types=(AxisType.Auto,) * 2)


def _devices_by_host() -> list[list[Any]]:
    by_rank = collections.defaultdict(list)
    for device in sorted(jax.devices(), key=lambda each: each.id):
        by_rank[device.process_index].append(device)
    hosts = world.job().topology.ranks_by_host()
    by_host = ([device for rank in ranks for device in by_rank[rank]] for ranks in hosts)
    return list(filter(None, by_host))


def shard_batch(tree: Any, mesh: Mesh) -> Any:
    """Joins each process's own rows of `tree` into global arrays, split by rows over `mesh`.

    No data leaves its process. Every process must pass the same number of rows, or the
    collectives of a program that takes the result fail. NumPy arrays are copied, so the caller may
    refill them at once.
    """
    _check_placement("shard_batch", tree, mesh)
    axes = mesh.axis_names
    sharding = NamedSharding(mesh, PartitionSpec(axes[0] if len(axes) == 1 else axes))
    devices = mesh.local_devices
    if not devices:
        raise UsageError(
            f"shard_batch got a mesh with no device of rank {world.rank()}. Pass a mesh over "
            "every process, such as jaxcoll.mesh()."
        )

    def shard(path: Any, rows: Any) -> jax.Array:
        if isinstance(rows, jax.Array) and not rows.is_fully_addressable:
            raise UsageError(
                f"shard_batch got an array that already spans processes at {_name(path)}. Pass "
                "this process's own rows, or use that array as it is."
            )
        if rows.ndim == 0 or len(rows) % len(devices):
            raise UsageError(
                f"shard_batch got shape {rows.shape} at {_name(path)}, and cannot split its rows "
                f"evenly over this process's {len(devices)} devices. Pass a multiple of "
                f"{len(devices)} rows."
            )
        each = len(rows) // len(devices)
        shards = [rows[i * each : (i + 1) * each] for i in range(len(devices))]
        shape = (each * mesh.size, *rows.shape[1:])
        return jax.make_array_from_single_device_arrays(
            shape, sharding, jax.device_put(shards, devices)
        )

    arrays = jax.tree.map(lambda x: x if isinstance(x, jax.Array) else np.array(x), tree)
    trees.flatten_arrays("shard_batch", "tree", arrays)
    with tracing.outside_mesh():
        return jax.tree.map_with_path(shard, arrays)


def replicate(tree: Any, mesh: Mesh) -> Any:
    """Puts rank 0's `tree` on every device of `mesh`. Every process must call it.

    It may hold Flax NNX and Equinox models, as in `broadcast`.
    """
    parts = models.Partition(tree)
    tree, constants = parts.arrays, " ".join(parts.constants())
    _check_placement("replicate", tree, mesh)
    leaves, structure = trees.flatten_arrays("replicate", "tree", tree)
    for path, leaf in jax.tree.leaves_with_path(tree):
        if isinstance(leaf, jax.Array) and not (
            leaf.is_fully_addressable or leaf.is_fully_replicated
        ):
            raise UsageError(
                f"replicate got an array that is split between processes at {_name(path)}. Gather "
                "it with jax.device_put(x, jax.NamedSharding(mesh, jax.P())) instead."
            )
    sharding = NamedSharding(mesh, PartitionSpec())

    def from_rank_0(leaves: Leaves) -> Leaves:
        arrays = [np.array(x, jax.typeof(x).dtype, order="C") for x in leaves]
        if world.size() > 1:
            # A sum of rank 0's bytes and zeros keeps every bit, whatever the dtype.
            own = [array[..., None].view(np.uint8) for array in arrays]
            sent = own if world.rank() == 0 else [np.zeros_like(each) for each in own]
            arrays = [
                np.asarray(received).view(array.dtype)[..., 0]
                for array, received in zip(arrays, allreduce(sent), strict=True)
            ]
            world.check_engines()
        return [jax.make_array_from_callback(x.shape, sharding, x.__getitem__) for x in arrays]

    with tracing.outside_mesh(), user_call.describe("replicate", None, tree, constants):
        arrays = structure.unflatten(trees.with_keys_as_data(leaves, from_rank_0))
    return parts.combine(arrays)[0]


@suggests_keywords
def barrier(*, group: Group | None = None) -> None:
    """Returns once every process, or every member of `group`, has called it.

    Under `jit`, the running program waits instead.
    """
    if tracing.mesh_axes():
        raise UsageError(
            "barrier is between processes, but is inside shard_map or pmap, where devices take "
            "part. Call it outside."
        )
    resolve("barrier", None, group=group)
    with user_call.describe("barrier"):
        arrived: Any = allreduce(np.int32(0), group=group)
    if not isinstance(arrived, jax.core.Tracer):
        arrived.block_until_ready()
        world.check_engines()


def _check_not_elastic(caller: str) -> None:
    """Each worker would train alone, in silence."""
    if world.latest().is_elastic:  # An error if a job of several processes forgot init().
        raise UsageError(
            f"{caller} is for a mesh over all processes, which an elastic job cannot have. Join "
            "the workers by calls without axis_name. For a worker's own devices, use "
            "jax.make_mesh and jax.device_put."
        )


def _check_placement(caller: str, tree: Any, mesh: Any) -> None:
    _check_not_elastic(caller)
    if not isinstance(mesh, Mesh):
        raise UsageError(
            f"{caller} got {mesh!r:.60} as its mesh. Pass a jax.sharding.Mesh, such as "
            "jaxcoll.mesh()."
        )
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree)):
        raise UsageError(
            f"{caller} places values, but is under jit or another of JAX's transformations. Call "
            "it outside, and pass its result in."
        )


def _name(path: Any) -> str:
    return f"tree{jax.tree_util.keystr(path)}"
