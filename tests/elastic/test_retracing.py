"""What is compiled once for any members, and what is traced again.

This process poses as each worker in turn. Real peers are in test_calls.py.
"""

import collections
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcoll
from jaxcoll._src.compat import donation
from jaxcoll._src.lowering import host_memory
from jaxcoll._src.runtime import pending, world
from jaxcoll._src.training.elastic_state import Snapshot, warming_up

X = np.arange(64, dtype=np.float32)


@pytest.fixture
def become():
    """Installs the world of a rank. Only one of size 1 has an engine."""
    generations = iter(range(world.latest().generation + 1, 1 << 30))

    def install(rank, size, on_host=None):
        pending.finish()
        alone = world.alone(next(generations), {})
        local_ranks = tuple(on_host or range(size))
        job = dataclasses.replace(alone.job, rank=rank, size=size, local_ranks=local_ranks)
        changes = {"rank": rank, "size": size, "is_warm_up": size > 1, "meet": lambda _: job}
        world.install(dataclasses.replace(alone, is_elastic=True, is_initialized=True, **changes))

    jax.clear_caches()
    yield install
    pending.finish()
    world.install(world.alone(next(generations), {}))
    jax.clear_caches()


def training_step(x):
    """Every call that needs no recompiling."""
    reducer = jaxcoll.optax.accumulate(
        optax.chain(
            jaxcoll.optax.allreduce_gradients(op="sum", compression=["int4", "sign", "powersgd"]),
            optax.sgd(0.1),
        ),
        every=2,
    )
    params = [x, x.astype(jnp.bfloat16), jnp.outer(x, x)]
    jaxcoll.barrier()
    return (
        jaxcoll.allreduce((x, 1, {}), compression="int8"),
        jaxcoll.allreduce((x, x > 3), op="mean"),
        jaxcoll.allreduce_with_residual(x.astype(jnp.float16), compression=None),
        jaxcoll.broadcast(x, root=1),
        jax.grad(lambda x: jaxcoll.allreduce(x**2, op="mean", compression="bf16").sum())(x),
        jax.grad(lambda x: jaxcoll.allreduce(x**2, op="mean", invariant=True).sum())(x),
        jaxcoll.value_and_grad(lambda p: (p[0] * p[1]).sum(), sharded=[True, False])([x, x]),
        jax.lax.cond(x[0] > 0, jaxcoll.allreduce, jnp.sin, x),
        reducer.update(params, reducer.init(params), params),
    )


def test_a_program_of_sums_and_broadcasts_holds_nothing_of_the_members(become):
    texts = set()
    for place in [(0, 1), (2, 3, [2])]:
        become(*place)
        jax.clear_caches()
        traced = jax.jit(training_step).trace(X)
        assert "only while" not in str(traced.jaxpr.effects)
        texts.add(traced.lower().as_text())
    assert len(texts) == 1


def test_only_the_functions_that_read_what_changed_are_traced_again(become):
    traces = collections.Counter()

    def counted(name, function):
        return jax.jit(lambda: traces.update([name]) or function())

    facts = ["rank", "size", "local_rank", "local_size"]
    readers = [counted(name, getattr(jaxcoll, name)) for name in facts]
    total = counted("sum", lambda: jaxcoll.allreduce(X))
    gather = counted("gather", lambda: jaxcoll.allgather(X))
    for rank, size, on_host in [(2, 3, [1, 2]), (1, 3, [0, 1]), (1, 2, [1]), (2, 3, [1, 2])]:
        become(rank, size, on_host)
        assert [int(read()) for read in readers] == [rank, size, on_host.index(rank), len(on_host)]
        with warming_up():
            assert gather().shape == jaxcoll.allgather(X).shape == (size, len(X))
            total()
    assert traces == dict.fromkeys([*facts, "gather"], 2) | {"sum": 1}


def test_only_a_kept_array_is_not_donated(become):
    become(0, 1)
    add = jax.jit(lambda x, y: (jaxcoll.allreduce(x) + y, y * 2), donate_argnums=(0, 1))
    for _ in range(3):
        add(jnp.array(X), jnp.array(X))
    donation.decide_again()
    kept = jnp.array(X)
    snapshot = Snapshot(kept)
    assert [each.donated for each in add.lower(kept, X).args_info[0]] == [False, True]
    for _ in range(3):  # The later calls take the fast dispatch.
        np.testing.assert_array_equal(add(kept, other := jnp.array(X))[0], 2 * X)
        assert other.is_deleted() and snapshot.restore() is kept
    np.testing.assert_array_equal(kept, X)
    add(in_its_place := jnp.array(X), jnp.array(X))
    assert not in_its_place.is_deleted()


def times_size(x):
    return x * jaxcoll.size()


def scan_body(x, _):
    return times_size(x), None


@jax.custom_vjp
def scales_its_gradient(x):
    return x


scales_its_gradient.defvjp(lambda x: (x, None), lambda _, g: (times_size(g),))


def folded(x):
    with jax.ensure_compile_time_eval():
        size = jnp.asarray(jaxcoll.size())
    return x * size


def sized(x):
    return jnp.zeros(jaxcoll.size())


def on_devices(x):
    mesh = jax.make_mesh((2,), ("local",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(times_size, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())(x)


def loop(x):
    return jax.lax.while_loop(lambda y: y < times_size(x), lambda y: y + 1, x)


inner, remat, custom = jax.jit(times_size), jax.checkpoint(times_size), jax.jit(scales_its_gradient)
PLACES = {
    "jit": inner,
    "grad of jit": jax.grad(inner),
    "scan": lambda x: jax.lax.scan(scan_body, x, length=1)[0],
    "grad of scan": jax.grad(lambda x: jax.lax.scan(scan_body, x, length=1)[0]),
    "cond": lambda x: jax.lax.cond(x > 0, times_size, jnp.sin, x),
    "batched while": lambda x: jax.vmap(loop)(x[None])[0],
    "remat": jax.grad(remat),
    "custom_vjp": jax.grad(custom),
    "constant": jax.jit(folded),
    "eval_shape": lambda x: x * jax.eval_shape(sized, x).size,
    "shard_map": on_devices,
}


@pytest.mark.parametrize("outer", [jax.jit, lambda function: function], ids=["jit", "eager"])
@pytest.mark.parametrize("place", PLACES)
def test_no_cache_keeps_an_old_size(become, place, outer):
    function = outer(PLACES[place])
    for size in (2, 3):
        become(0, size)
        assert function(jnp.float32(1)) == size


def test_a_program_compiled_ahead_of_time_is_refused_before_it_runs(become):
    become(0, 2)
    compiled = jax.jit(times_size, donate_argnums=0).lower(X).compile()
    exported = jax.export.export(jax.jit(times_size))(X)
    total = jax.jit(jaxcoll.allreduce).lower(X).compile()
    assert compiled(X)[1] == exported.call(X)[1] == 2
    become(0, 1)
    x = jnp.array(X)
    for program in (compiled, exported.call):
        with pytest.raises(jaxcoll.UsageError, match=r"when size\(\) was 2.* it is 1 now"):
            program(x)
    np.testing.assert_array_equal(total(x), X)


def test_a_group_lasts_until_the_members_change(become):
    become(0, 3)
    group = jaxcoll.Group([0, 2])
    kept = jax.jit(lambda x: jaxcoll.allreduce(x, group=group))
    fresh = jax.jit(lambda x: jaxcoll.allgather(x, group=jaxcoll.Group([0, jaxcoll.size() - 1])))
    with warming_up():
        kept(X), fresh(X)
    become(0, 3)  # Rank 2 is another worker now.
    with warming_up():
        assert len(fresh(X)) == 2
        for call in (kept, lambda x: jaxcoll.allreduce(x, group=group)):
            with pytest.raises(jaxcoll.UsageError, match="before the members of the job changed"):
                call(X)


def test_a_root_that_has_gone_is_an_error(become):
    become(0, 1)
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"root=1, but the job has 1 members"):
        jax.jit(lambda x: jaxcoll.broadcast(x, root=1))(X).block_until_ready()


def test_an_axis_holds_only_the_workers_own_devices(become):
    become(1, 2)
    mesh = jax.make_mesh((4,), ("local",))
    split = jax.device_put(X, jax.NamedSharding(mesh, jax.P("local")))
    over_devices = jax.shard_map(mesh=mesh, in_specs=jax.P("local"), out_specs=jax.P())
    total = jax.jit(over_devices(lambda x: jaxcoll.allreduce(x, "local")))(split)
    np.testing.assert_array_equal(total, X.reshape(4, -1).sum(0))
    with pytest.raises(jaxcoll.UsageError, match="only this worker's devices"):
        over_devices(lambda x: jaxcoll.allreduce(x))(split)
    with pytest.raises(jaxcoll.UsageError, match="an elastic job cannot have"):
        jaxcoll.mesh()


@pytest.mark.parametrize("devices", [1, 4])
def test_a_failed_call_through_host_memory_fails_its_program(become, devices, monkeypatch):
    """With one device, the CPU stands in for a GPU."""
    is_needed = host_memory.is_needed
    program = iter([True])
    monkeypatch.setattr(host_memory, "is_needed", lambda ctx: next(program, is_needed(ctx)))
    mesh = jax.make_mesh((devices,), ("local",))
    split = jax.device_put(X, jax.NamedSharding(mesh, jax.P("local")))
    function = jax.jit(lambda x: jaxcoll.allreduce(x * 2).sum())
    become(1, 2)
    with pytest.raises(jax.errors.JaxRuntimeError, match="joins an elastic job that is running"):
        function(split)
    become(0, 1)
    assert function(split) == 2 * X.sum()
