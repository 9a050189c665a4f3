"""Runs the code of docs/reference/migrating.md, as it stands there."""

import itertools
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcoll
from meshes import assert_same, whole_numbers
from pages import blocks_of


@pytest.fixture(scope="module")
def recipes():
    names = {"itertools": itertools, "jax": jax, "jnp": jnp, "jaxcoll": jaxcoll}
    for block in blocks_of("docs/reference/migrating.md"):
        exec(block, names)
    return types.SimpleNamespace(**names)


def test_start_from_rank_0():
    def state_of(rank):
        params = {"w": whole_numbers((2, 3), seed=rank)}
        return params, jax.tree.map(lambda x: np.asarray(x) + rank, optax.adam(1).init(params))

    assert_same(jaxcoll.broadcast(state_of(jaxcoll.rank())), state_of(0))


def test_average():
    middle = np.float32(jaxcoll.size() - 1) / 2
    own = {"loss": float(jaxcoll.rank()), "right": 2 * jaxcoll.rank()}
    metrics = jaxcoll.allreduce(own, op="mean")
    assert_same(metrics, {"loss": middle, "right": 2 * middle}, rtol=1e-6)


def test_sum_over_a_subset():
    rank, ranks = jaxcoll.rank(), range(0, jaxcoll.size(), 2)
    if rank in ranks:
        total = jaxcoll.allreduce(np.int32(10**rank), group=jaxcoll.Group(ranks))
        assert total == sum(10**each for each in ranks)


def test_an_epoch_of_uneven_length_equals_one_on_the_joined_rows(recipes):
    rows_of = [whole_numbers((3 + 3 * rank, 2), seed=rank) for rank in range(jaxcoll.size())]
    own, padding = rows_of[jaxcoll.rank()], np.full((4, 2), 9, np.float32)
    batches = [
        (np.concatenate([own[start:], padding])[:4], np.arange(start, start + 4) < len(own))
        for start in range(0, len(own), 4)
    ]
    expected = start = np.zeros(2, np.float32)
    for first in range(0, len(rows_of[-1]), 4):
        joined = np.concatenate([rows[first : first + 4] for rows in rows_of])
        expected = expected - 0.25 * 2 * (expected - joined).mean(0)

    def loss_of_rows(params, rows):
        return ((params - rows) ** 2).sum(1)

    actual = recipes.run_epoch(loss_of_rows, start, batches, padding, lambda p, g: p - 0.25 * g)
    assert_same(actual, expected, rtol=1e-5)


def test_add_sparse_rows(recipes):
    rank, size = jaxcoll.rank(), jaxcoll.size()
    ids, rows = whole_numbers((size, 6), np.int32) % 5, whole_numbers((size, 6, 3), seed=1)
    counts = (4 + 3 * np.arange(size)) % 7
    expected = np.ones((5, 3), np.float32)
    for each, count in enumerate(counts):
        np.add.at(expected, ids[each, :count], rows[each, :count])
    table = recipes.add_sparse_rows(jnp.ones((5, 3)), ids[rank], rows[rank], counts[rank])
    assert_same(table, expected)
