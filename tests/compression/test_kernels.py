"""The native passes of PowerSGD and top-k against their jax.numpy forms."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from jaxcoll._src.training.optax import stateful
from jaxcoll.compression import PowerSGD, TopK
from jaxcoll.optax import allreduce_gradients
from participants import assert_same_bits, gaussian, mesh_of, relative_error, wide

SCALE = np.float32(4)


def both(kernel, *operands, **static):
    """The native results, and the reference's."""
    reference = jax.jit(functools.partial(kernel.function, **static))
    return kernel(*operands, **static), list(reference(*operands))


@pytest.mark.parametrize(("rows", "columns", "rank"), [(37, 53, 4), (9, 7, 1), (70, 131, 19)])
def test_powersgd(rows, columns, rank):
    gradient, residual = gaussian(2, rows, columns)
    # Rows of very different sizes, and one of zeros, for the split into integers.
    left = gaussian(rows, rank, seed=1) * np.geomspace(1e-9, 1, rows, dtype=np.float32)[:, None]
    right, own_right = gaussian(2, columns, rank, seed=2)
    right[1] = 0

    found, expected = both(stateful.POWERSGD_LEFT, gradient, residual, SCALE, right)
    assert_same_bits(found[0], expected[0])
    assert relative_error(found[1], wide(expected[1])) < 1e-6
    found, expected = both(stateful.POWERSGD_RIGHT, gradient, left)
    assert relative_error(found[0], wide(expected[0])) < 1e-6

    for advance in (np.True_, np.False_):
        operands = (gradient, residual, SCALE, advance, left, own_right, right)
        found, expected = both(stateful.POWERSGD_FINISH, *operands)
        # Replicas stay equal even if only some of them run the native kernel.
        np.testing.assert_array_equal(found[0], expected[0])
        assert relative_error(found[1], wide(expected[1])) < 1e-6
    assert_same_bits(found[1], residual)


def awkward_values(size):
    values, places = gaussian(size), np.arange(size, dtype=np.float32)
    sampled = np.arange(size // 256, dtype=np.uint32)
    sampled = sampled * 256 + (sampled * np.uint32(0x9E3779B9) >> 24)
    misleading = values.copy()
    misleading[sampled] = 100 + sampled  # The guess from the sample is far too high.
    yield from (values, misleading, np.rint(values), values * (values > 3), places, -places[::-1])
    yield from (np.zeros_like(values), np.where(places == size - 1, np.nan, values))


@pytest.mark.parametrize(("size", "kept"), [(20_001, 200), (45, 1), (3000, 3000)])
def test_topk_selects_the_same_values(size, kept):
    select = jax.jit(functools.partial(stateful.TOPK_SELECT.function, kept=kept))
    for values in awkward_values(size):
        operands = (values / 2, values / 2 / SCALE, SCALE)
        sent, largest, indices = map(np.asarray, stateful.TOPK_SELECT(*operands, kept=kept))
        np.testing.assert_array_equal(sent, values)
        np.testing.assert_array_equal(indices, np.sort(select(*operands)[2]))
        np.testing.assert_array_equal(largest, values[indices])


def test_topk_adds_in_the_members_order():
    sent, residual = gaussian(2, 301)
    rng = np.random.default_rng(0)
    indices = np.int32([rng.permutation(301)[:200] for _ in range(5)])
    indices[3, 0] = 2**31 - 1  # As a faulty peer might send.
    terms = gaussian(5, 200, seed=1)
    for advance, start in ((np.True_, np.float32(0)), (np.False_, np.float32(np.nan))):
        operands = (sent, residual, SCALE, advance, indices[1], start, terms, indices)
        for found, expected in zip(*both(stateful.TOPK_FINISH, *operands), strict=True):
            np.testing.assert_array_equal(found, expected)


REDUCER = allreduce_gradients(compression=[PowerSGD(rank=2), TopK(fraction=0.1)])
GRADIENTS = list(gaussian(2, 256, 512))


def test_a_step_on_the_cpu_makes_no_copy_of_a_leaf():
    state = REDUCER.init(GRADIENTS)
    program = jax.jit(REDUCER.update, donate_argnums=(0, 1)).lower(GRADIENTS, state).compile()
    assert program.as_text().count('custom_call_target="jaxcoll_powersgd_') == 3
    assert program.as_text().count('custom_call_target="jaxcoll_topk_') == 2
    assert program.memory_analysis().temp_size_in_bytes < GRADIENTS[0].nbytes


def test_other_platforms_and_arrays_that_xla_splits_take_the_jax_numpy_form():
    function = jax.jit(stateful.POWERSGD_RIGHT)
    matrix, left = gaussian(8, 6), gaussian(8, 2)
    split = jax.device_put(matrix, jax.NamedSharding(mesh_of(2), P("data")))
    assert "jaxcoll_" in jax.export.export(function)(matrix, left).mlir_module()
    assert "jaxcoll_p" not in function.lower(split, left).as_text()
    on_gpu = function.trace(matrix, left).lower(lowering_platforms=("cuda",))
    assert "jaxcoll_p" not in on_gpu.as_text()


def test_a_step_has_a_derivative():
    reducer, x = allreduce_gradients(compression=TopK(fraction=0.25)), jnp.float32([1, -4, 3, 2])
    gradient = jax.jit(jax.grad(lambda x: reducer.update(x, reducer.init(x))[0].sum()))(x)
    assert gradient.tolist() == [0, 1, 0, 0]


@pytest.mark.parametrize("huge", [np.inf, np.nan, 3.4e38])
def test_an_overflow_shows_in_the_result_and_leaves_the_state(huge):
    _, state = update()(GRADIENTS, REDUCER.init(GRADIENTS))
    for leaf in range(2):
        gradients = [each.copy() for each in GRADIENTS]
        gradients[leaf][-1, -3:] = huge
        results, after = update()(gradients, state)
        assert np.isnan(results[leaf]).all() and np.isfinite(results[1 - leaf]).all()
        assert_same_bits(after, state)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float64])
def test_a_state_that_was_cast_steps_and_keeps_its_dtype(dtype):
    def cast(tree, dtype):
        return jax.tree.map(lambda x: x.astype(dtype) if x.ndim > 1 else x, tree)

    _, state = update()(GRADIENTS, REDUCER.init(GRADIENTS))
    state = cast(cast(state, jnp.bfloat16), jnp.float32)
    expected, advanced = update()(GRADIENTS, state)
    with jax.enable_x64(dtype == jnp.float64):
        assert_same_bits(update()(GRADIENTS, cast(state, dtype)), (expected, cast(advanced, dtype)))


@functools.cache
def update():
    return jax.jit(REDUCER.update)
