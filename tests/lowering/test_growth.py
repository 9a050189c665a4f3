"""The programs of the xla engine and of the hierarchy grow no faster than the mesh."""

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import AbstractMesh, NamedSharding

import jaxcoll
from jaxcoll._src.backends.xla import lax_ops
from jaxcoll._src.core.participants import Participants
from jaxcoll._src.lowering import hierarchical


def uneven(n):
    return [list(range(3)), list(range(3, n))]


def halves(n):
    return np.arange(n).reshape(-1, 2).T.tolist()


INT8 = {"compression": "int8"}
CALLS = {
    "product": lambda x, n: jaxcoll.allreduce(x, "i", op="prod", axis_index_groups=uneven(n)),
    "uneven": lambda x, n: jaxcoll.allreduce(x, "i", axis_index_groups=uneven(n), **INT8),
    "allreduce": lambda x, n: jaxcoll.allreduce(x, "i", **INT8),
    "allgather": lambda x, n: jaxcoll.allgather(x, "i", **INT8),
    "reduce_scatter": lambda x, n: jaxcoll.reduce_scatter(x, "i", tiled=True, **INT8),
    "groups": lambda x, n: jaxcoll.allgather(x, "i", axis_index_groups=halves(n), **INT8),
    "alltoall": lambda x, n: jaxcoll.alltoall(x, "i", tiled=True, **INT8),
    "broadcast": lambda x, n: jaxcoll.broadcast(x, "i", root=1),
}


def hosts_of_eight(name, spec, context):
    """Stands for `hierarchical.find`, which needs a job of that many hosts."""
    who = spec.who
    if not spec.encodings or not who.is_even or who.group_size < who.count // 2:
        return None
    grids = np.array(who.partition).reshape(len(who.partition), -1, 8)
    inner, outer = (g.reshape(-1, g.shape[-1]).tolist() for g in (grids, grids.swapaxes(1, 2)))
    return hierarchical.Levels(
        *(Participants(who.axes, who.count, tuple(map(tuple, each))) for each in (inner, outer))
    )


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_the_hlo_is_linear_in_the_devices(call, monkeypatch):
    monkeypatch.setenv("JAXCOLL_ENGINE", "xla")
    monkeypatch.setattr(hierarchical, "find", hosts_of_eight)

    def size(count):
        mesh = AbstractMesh((count,), ("i",))
        specs = {"in_specs": P(), "out_specs": P(), "check_vma": False}
        program = jax.jit(jax.shard_map(lambda x: call(x, count), mesh=mesh, **specs))
        x = jax.ShapeDtypeStruct((1024,), np.float32, sharding=NamedSharding(mesh, P()))
        return len(program.trace(x).lower(lowering_platforms=("cpu",)).as_text())

    assert size(1024) <= 8 * size(128)


def test_each_participant_finds_its_group_and_its_grid():
    who = Participants(("i",), 8, ((6, 0, 3, 5), (1, 7, 2, 4)))
    inner = Participants(("i",), 8, ((6, 3), (0, 5), (1, 7), (2, 4)))
    outer = Participants(("i",), 8, ((6, 0), (3, 5), (1, 2), (7, 4)))

    def look(_):
        grid = hierarchical._members_of_grid(who, hierarchical.Levels(inner, outer))
        return lax_ops.own_group_mask(who), grid

    masks, grids = jax.vmap(look, axis_name="i")(np.arange(8))
    for group, grid in zip(who.partition, ([[0, 1], [2, 3]], [[0, 2], [1, 3]]), strict=True):
        for member in group:
            assert set(np.flatnonzero(masks[member])) == set(group)
            assert grids[member].tolist() == grid
