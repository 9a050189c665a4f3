"""What crosses racks, and how it is rounded. argv[1] is the process that holds the switch."""

import contextlib
import io
import pathlib
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

import jaxcoll
from feedback_checks import check_feedback
from jaxcoll.__main__ import main
from jaxcoll.compression import Int4, Sign
from participants import assert_same_bits, gaussian, relative_error, wide

jaxcoll.init()
mesh = jaxcoll.mesh()
racks = np.array(jaxcoll.allgather_object(jaxcoll._src.base.config.settings().rack))
rack_of = racks[[device.process_index for device in mesh.devices]]
assert list(rack_of) == sorted(rack_of)
in_first = int((rack_of == rack_of[0]).sum())
members = mesh.size


def on_each(function, *stacks):
    def local(*stacks):
        results = function(*(stack[jax.lax.axis_index("data")] for stack in stacks))
        return jaxcoll.allgather(results, "data")

    program = jax.shard_map(local, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False)
    return jax.device_get(jax.jit(program)(*stacks))


def assert_rounded_from(found, exact):
    assert 1e-3 < relative_error(found, exact) < 0.012, relative_error(found, exact)


def check_rounding():
    x = gaussian(members, members, 75)
    # It cancels within the first rack, but any rounding before that would drown the sum.
    signs = np.float32([1, *[0] * (in_first - 2), -1, *[0] * (members - in_first)])
    loud = x + signs[:, None, None] * 1000 * gaussian(members, 75, seed=1)
    half, whole = x[:, 1:].astype(jnp.bfloat16), np.int32(9 * x)
    spoiled = x.copy()
    spoiled[1, 0, 0] = np.inf

    def calls(x, loud, half, whole, spoiled):
        options = {"axis_name": "data", "compression": "int8"}
        return (
            jaxcoll.allreduce_with_residual([whole, loud, spoiled], **options),
            jaxcoll.allreduce_with_residual(half, op="mean", **options),
            jaxcoll.allgather([x, half], **options),
            jaxcoll.reduce_scatter(loud, op="mean", **options),
        )

    found = on_each(calls, x, loud, half, whole, spoiled)
    ((counts, total, bad), (_, residual, of_bad)), (mean, of_mean), gathered, scattered = found
    for stack in (total, mean, *gathered):
        assert (stack == stack[0]).all()
    assert_same_bits(counts[0], whole.sum(0, np.int32))
    assert_rounded_from(total[0], x.sum(0))
    assert_rounded_from(gathered[0][0], x)
    assert_rounded_from(gathered[1][0], wide(half))
    assert_rounded_from(scattered, x.mean(0))
    np.testing.assert_allclose(total[0] + residual.sum(0), wide(loud).sum(0), atol=3e-4)
    owed = wide(half).sum(0) - members * wide(mean[0])
    np.testing.assert_allclose(of_mean.sum(0), owed, atol=1e-5)
    assert not np.isfinite(bad[:, 0, 0]).any() and np.isfinite(of_bad).all()


def uplink_bytes():
    lines = pathlib.Path(f"/proc/{sys.argv[1]}/net/dev").read_text().splitlines()
    counters = dict(line.strip().split(":") for line in lines[2:])
    jaxcoll.barrier()
    return np.array([int(counters[f"up{rack}"].split()[8]) for rack in range(2)])


def planned_uplink_bytes(count, codec):
    cluster = f"-np {members} --ranks-per-host {len(mesh.local_devices)} --hosts-per-rack 2"
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        main(["plan", "--parameters", str(count), *cluster.split()])
    name = f"hierarchical, {codec}" if codec else r"hierarchical(?: \(auto\))?"
    from_a_rack = re.search(rf"^{name} +\d+ +\S+ [kM]B +(\S+) MB", printed.getvalue(), re.M)[1]
    return float(from_a_rack) * 1e6


def check_uplinks():
    count = members * 2**18
    x = jaxcoll.shard_batch(gaussian(len(mesh.local_devices) * count), mesh)
    first = in_first / members
    both_ways = np.array([1, 1])
    cases = [
        (jaxcoll.allreduce, {}, both_ways),
        (jaxcoll.allreduce, {"compression": "int8"}, both_ways * 130 / 512),
        (jaxcoll.allreduce, {"compression": "int4"}, both_ways * 34 / 256),
        (jaxcoll.reduce_scatter, {"tiled": True}, np.array([1 - first, first])),
        (jaxcoll.allgather, {}, np.array([first, 1 - first]) * members),
        (jaxcoll.broadcast, {}, np.array([1, 0])),
    ]
    for collective, options, copies in cases:
        local = jax.tree_util.Partial(collective, axis_name="data", **options)
        program = jax.jit(jax.shard_map(local, mesh=mesh, in_specs=P("data"), out_specs=P("data")))
        before = uplink_bytes()
        program(x).block_until_ready()
        jaxcoll.barrier()
        sent = (uplink_bytes() - before) / (4 * count)
        assert (copies <= sent).all() and (sent < copies * 1.06 + 0.02).all(), (options, sent)
        if collective is jaxcoll.allreduce and first == 0.5:
            planned = planned_uplink_bytes(count, options.get("compression")) / (4 * count)
            assert (planned * 0.99 <= sent).all() and (sent < planned * 1.06 + 0.02).all(), planned


check_rounding()
is_even = 2 * in_first == members
codecs = (Int4, Sign, Int4)[: 3 if jaxcoll.engine() == "net" else 2]  # XLA compiles them slowly.
options = {"donate": is_even, "codecs": codecs, "longest": 70_001}
check_feedback(mesh, "mean" if is_even else "sum", seed=members, **options)
if jaxcoll.engine() == "net":
    check_uplinks()
