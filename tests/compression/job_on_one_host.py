"""A rank of two, with two devices each. Its argument is a directory for checkpoints."""

import pathlib
import sys

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp

import jaxcoll
from jaxcoll.compression import Int8
from jaxcoll.optax import accumulate, allreduce_gradients, gather_state, local_steps, resize_state
from participants import assert_same_bits, gaussian, relative_error
from training import MIXED, PARAMS, gradients, stepper

jaxcoll.init()
rank, mesh = jaxcoll.rank(), jaxcoll.mesh()


def through_orbax(name, state, target):
    path = pathlib.Path(sys.argv[1], name)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, state)
        checkpointer.wait_until_finished()
        return checkpointer.restore(path, target)


def check_a_call_of_many_chunks():
    x = gaussian(2, 3_000_001)  # Long enough for the progress thread.
    before = jaxcoll.bytes_sent()
    result, residual = jax.device_get(jaxcoll.allreduce_with_residual(x[rank], compression="int8"))
    assert 3.8 < x[rank].nbytes / (jaxcoll.bytes_sent() - before) < 4
    assert relative_error(result, x.sum(0)) < 0.012
    assert_same_bits(*jaxcoll.allgather(result))
    np.testing.assert_allclose(result + jaxcoll.allreduce(residual), x.sum(0), atol=2e-6)


def check_process_mode_resumes():
    reducer = allreduce_gradients(compression=MIXED, exact_steps=1)
    optimizer = accumulate(optax.chain(reducer, optax.sgd(1)), every=2)
    update = jax.jit(optimizer.update)

    def run(seeds, state):
        for seed in seeds:
            updates, state = update({k: x[rank] for k, x in gradients(2, seed).items()}, state)
        return updates, state

    _, state = run(range(5), optimizer.init(PARAMS))
    target = gather_state(optimizer.init(PARAMS))
    restored = resize_state(through_orbax("processes", gather_state(state), target))
    assert_same_bits(restored, state)
    updates, _ = run([5], restored)
    assert_same_bits(updates, run([5], state)[0])
    for stack in jaxcoll.allgather(updates).values():
        assert stack.any()
        assert_same_bits(*stack)


def check_sharded_rows_are_not_copied_to_all():
    reducer = allreduce_gradients(compression="sign")
    local = local_steps(optax.adam(1.0), optax.sgd(1.0), every=2, compression="sign")
    params = np.zeros(300, np.float32)
    first = reducer.init(params), local.init(params)
    gradient = gaussian(300, seed=rank)
    state = reducer.update(gradient, first[0])[1], local.update(gradient, first[1], params)[1]
    before = jaxcoll.bytes_sent()
    spread = gather_state(state, sharded=True)
    assert jaxcoll.bytes_sent() - before < 300
    copied = gather_state(state)
    assert [shard.data.shape for shard in spread[0].residuals.addressable_shards] == [(1, 300)]
    assert all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(copied))

    for name, saved in [("spread", spread), ("copied", copied)]:
        for sharded in (False, True):
            found = through_orbax(f"{name} {sharded}", saved, gather_state(first, sharded=sharded))
            assert_same_bits(resize_state(found), resize_state(copied))
            assert_same_bits(resize_state(found)[0], state[0])
            assert sharded or jax.tree.all(jax.tree.map(np.array_equal, found, copied))
    # As a job of another size restores it.
    found = through_orbax("old shape", spread, resize_state(first, 2))
    assert_same_bits(resize_state(found), resize_state(copied))
    mean = resize_state(spread[0], 1).residuals.addressable_data(0)
    np.testing.assert_allclose(mean[0], copied[0].residuals.mean(0), atol=1e-6)


def check_mesh_mode_resumes():
    params = np.zeros(300, np.float32)
    step, first = stepper(allreduce_gradients("data", compression="sign"), 4, params)
    grads = jaxcoll.shard_batch(gaussian(2, 300, seed=rank), mesh)
    _, state = step(grads, first)
    restored = through_orbax("mesh", state, first)
    assert_same_bits(step(grads, restored)[0], step(grads, state)[0])
    assert resize_state(restored, 2).residuals.shape == (2, 300)


def print_the_error_of_differing_codecs():
    try:
        codec = Int8(block_size=128 >> rank)
        jaxcoll.allreduce(gaussian(300), compression=codec).block_until_ready()
    except Exception as error:
        print(error)


check_a_call_of_many_chunks()
check_process_mode_resumes()
check_sharded_rows_are_not_copied_to_all()
check_mesh_mode_resumes()
print_the_error_of_differing_codecs()
