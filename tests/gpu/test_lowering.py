"""Lowering ahead of time needs neither a GPU nor any of NVIDIA's packages."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxcoll

X = np.zeros((8, 8, 5), np.float32)
KINDS = {"allreduce", "allgather", "reduce_scatter", "alltoall", "broadcast", "ppermute"}


def every_collective(x, axis_name=None):
    tree = [x, x.astype(jnp.bfloat16)]
    return [
        jaxcoll.allreduce(tree, axis_name),
        jaxcoll.allreduce_with_residual(tree, axis_name, compression="int8"),
        jaxcoll.allgather(tree, axis_name),
        jaxcoll.reduce_scatter(tree, axis_name, axis=1, tiled=True),
        jaxcoll.alltoall(tree, axis_name, split_axis=1, tiled=True),
        jaxcoll.broadcast(tree, axis_name),
        jaxcoll.ppermute(tree, axis_name, perm=[(0, 0)]),
        jaxcoll.allgather_ragged(x, 1, axis_name),
    ]


def lower(mode, platform):
    function = every_collective
    if mode == "mesh":
        specs = {"in_specs": P("data"), "out_specs": P("data"), "check_vma": False}
        function = jax.shard_map(
            lambda x: every_collective(x, "data"), mesh=jaxcoll.mesh(), **specs
        )
    return jax.jit(function).trace(X).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize("mode", ["mesh", "process"])
def test_cuda_gets_custom_calls_and_tpu_none(mode):
    text = lower(mode, "cuda")
    targets = re.findall(r"custom_call @jaxcoll_(\w+)", text)
    assert set(targets) - {"wait"} == KINDS | {"allgather_ragged", "scheduling_hint"}
    assert targets.count("wait") == (mode == "mesh")  # A group of one has nothing to wait for.
    assert not re.search(r"stablehlo\.(all_|reduce_scatter|collective)", text)
    assert "custom_call @jaxcoll" not in lower(mode, "tpu")


def test_the_xla_engine_turns_them_off(monkeypatch):
    monkeypatch.setenv("JAXCOLL_ENGINE", "xla")
    assert "custom_call @jaxcoll" not in lower("mesh", "cuda")
