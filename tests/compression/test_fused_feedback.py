"""Error feedback as one call: its values, and the passes over memory that it saves."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from feedback_checks import Trial, check_feedback
from jaxcoll.compression import Int4, Sign
from jaxcoll.optax import allreduce_gradients, state_specs
from participants import assert_same_bits, gaussian, mesh_of, wide
from training import stepper


@pytest.mark.parametrize(
    ("count", "op", "donate"), [(1, "sum", True), (2, "sum", False), (3, "mean", True)]
)
def test_nothing_is_lost_and_an_overflow_leaves_no_trace(count, op, donate):
    check_feedback(mesh_of(count), op, seed=count, donate=donate)


def test_the_xla_engine_keeps_the_same(monkeypatch):
    monkeypatch.setenv("JAXCOLL_ENGINE", "xla")
    check_feedback(mesh_of(3), "sum", seed=0, codecs=(Sign, Int4, Int4))


@pytest.mark.parametrize(("donate", "longest"), [(False, 2**19 + 5), (True, 2**19 + 37)])
def test_the_bits_are_those_of_the_codecs_in_jax_numpy(donate, longest):
    """The longest leaf takes several chunks, and its residual bypasses the cache."""
    trial = Trial(mesh_of(2), "mean", 1, donate=donate, codecs=(Int4, Sign, Int4), longest=longest)
    overwritten = re.findall(r"\{(\d)\}: \(\1, \{\}\)", trial.program.as_text())
    assert ("1" if donate else "0") in overwritten  # That leaf's residual, or its gradient.
    trial.check_the_bits_of_a_mean_of_two()
    trial.check_that_an_overflow_leaves_no_trace()


@pytest.mark.parametrize(("op", "overflows"), [("mean", False), ("sum", True)])
def test_only_a_sum_of_finite_float16_overflows(op, overflows):
    step, state = stepper(
        allreduce_gradients("data", op=op, compression="sign"), 2, np.zeros(4, np.float16)
    )
    state = state._replace(residuals=state.residuals + 1e5)
    result, after = step(np.full((2, 4), 6e4, np.float16), state)
    assert (wide(result) == (np.inf if overflows else 65504)).all()
    assert after.steps == (not overflows)
    assert (np.asarray(after.residuals) == (1e5 if overflows else 16e4 - 65504)).all()


@pytest.mark.parametrize("mode", ["mesh", "process"])
@pytest.mark.parametrize("donate", [False, True])
def test_only_the_call_passes_over_the_leaves(mode, donate):
    reducer = allreduce_gradients("data" if mode == "mesh" else None, compression="int4")

    def update(state, grads):
        return reducer.update(grads, state, loss_scale=state.steps + 1)[::-1]

    grads = [np.zeros(6006, np.float32), np.zeros(6006, jnp.bfloat16)]
    if mode == "mesh":
        state = reducer.init(jax.device_put(grads, jax.NamedSharding(mesh_of(2), P())))
        specs = state_specs(state, "data")
        update = jax.shard_map(
            update, mesh=mesh_of(2), in_specs=(specs, P("data")), out_specs=(specs, P())
        )
        grads = [np.tile(x, 2) for x in grads]
    else:
        state = reducer.init(grads)
    text = jax.jit(update, donate_argnums=0 if donate else ()).lower(state, grads).compile()
    text = text.as_text()
    (restoring,) = set(re.findall(r" while\(.* body=(%[\w.]+)", text))
    usual = "".join(each for each in text.split("\n\n") if each.split()[:1] != [restoring])
    assert not re.findall(r".*6006\]\S* (?:copy|fusion)\(.*", usual)
    assert ("output_to_operand_aliasing" in text) == donate


def test_derivatives_pass_through_and_a_batch_has_a_state_for_each_element():
    reducer, x = allreduce_gradients(compression="sign"), gaussian(3, 200)
    state = reducer.update(x[0], reducer.init(x[0]))[1]
    x[1, 7] = np.nan
    batched = jax.jit(jax.vmap(reducer.update, (0, None)))(x, state)
    for i, each in enumerate(x):
        assert_same_bits(jax.tree.map(lambda y, i=i: y[i], batched), reducer.update(each, state))
    assert list(batched[1].steps) == [2, 1, 2]

    def weighted(x, residuals):
        result, after = reducer.update(x, state._replace(residuals=residuals), loss_scale=4)
        return 3 * result.sum() + after.residuals.sum()

    of_x, of_residuals = jax.jit(jax.grad(weighted, (0, 1)))(x[0], state.residuals)
    assert (of_x == 3).all() and (of_residuals == 12).all()
