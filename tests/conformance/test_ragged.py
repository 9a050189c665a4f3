"""The ragged collectives with lengths that are known only at run time, against NumPy."""

import jax
import numpy as np
import pytest

import jaxcoll
from jaxcoll._src.core import lengths as lengths_of_call
from jaxcoll._src.ops import ragged
from meshes import AXES, assert_same, whole_numbers


@pytest.fixture(params=["in a table", "in two calls"])
def sharing(request, monkeypatch):
    """How the lengths travel. The second is the way of a large group."""
    if request.param == "in two calls":
        monkeypatch.setattr(ragged, "_MOST_FOR_A_TABLE", 0)


def packed(parts, rows):
    result = np.zeros((rows, *parts[0].shape[1:]), parts[0].dtype)
    result[: sum(map(len, parts))] = np.concatenate(parts)
    return result


def gathered(x, lengths):
    return np.stack([packed([x[i, :k] for i, k in enumerate(lengths)], x[..., 0].size)] * len(x))


def exchanged(x, table, capacity):
    parts = [np.split(rows, np.cumsum(lengths)) for rows, lengths in zip(x, table, strict=True)]
    return np.stack([packed([each[to] for each in parts], capacity) for to in range(len(x))])


def both(x, lengths, capacity, **groups):
    return (
        jaxcoll.allgather_ragged(x, lengths.sum(), AXES, **groups),
        jaxcoll.alltoall_ragged(x, lengths, AXES, capacity=capacity, **groups),
    )


def expected_of_both(tree, table, capacity):
    totals = table.sum(1, np.int32)
    return (
        ([gathered(x, totals) for x in tree], np.stack([totals] * len(table))),
        ([exchanged(x, table, capacity) for x in tree], table.T),
    )


@pytest.mark.core
def test_random_lengths(grid, sharing):
    random, n, most = np.random.default_rng(0), grid.size, 40
    tree = [whole_numbers((n, n * most, 1001)), whole_numbers((n, n * most, 3), np.int8)]
    program = grid.program(lambda x, lengths: both(x, lengths, n * most))
    tables = [np.zeros((n, n)), np.full((n, n), most), np.eye(n)[::-1] * most * n]
    for table in [*tables, *random.integers(0, most, (3, n, n))]:
        table = table.astype(np.int32)
        tree[0][np.arange(n * most) >= table.sum(1)[:, None]] = np.nan  # Must not get through.
        expected = jax.tree.map(lambda x: x[grid.local], expected_of_both(tree, table, n * most))
        assert_same(grid.fetch(program(*grid.shard((tree, table)))), expected)
        tree[0] = whole_numbers(tree[0].shape, seed=random)


def test_a_batch_of_lengths(grid):
    n = grid.size
    x = whole_numbers((n, 2, 2 * n, 3))
    tables = np.random.default_rng(0).integers(0, 3, (n, 2, n), np.int32)
    each = [expected_of_both([x[:, i]], tables[:, i], 2 * n) for i in range(2)]
    expected = jax.tree.map(lambda *batch: np.stack(batch, 1), *each)
    grid.expect(jax.vmap(lambda x, lengths: both([x], lengths, 2 * n)), [x, tables], expected)


def test_groups(grid, sharing):
    groups = np.arange(grid.size).reshape(2 if grid.size % 2 == 0 else 1, -1)
    n = groups.shape[1]
    x = whole_numbers((grid.size, 2 * n, 3))
    table = np.random.default_rng(0).integers(0, 3, (grid.size, n), np.int32)
    each = [expected_of_both([x[group]], table[group], 2 * n) for group in groups]
    expected = jax.tree.map(lambda *parts: np.concatenate(parts), *each)
    grid.expect(lambda x, k: both([x], k, 2 * n, axis_index_groups=groups), [x, table], expected)


def test_a_total_neither_wraps_round_nor_hides_a_negative_length():
    most = 2**31 - 1
    table = [[1, 2, 3], [most, most, 2], [most - 2, 1, 0], [most, -3, most], [-1, 9, -most - 1]]
    totals = lengths_of_call.total(np.array(table, np.int32), 1)
    assert totals.tolist() == [6, most, most - 1, -3, -most - 1]


def dropping(x, lengths):
    return jaxcoll.alltoall_ragged(x, lengths, "i", capacity=40, overflow="drop")[0]


def test_a_large_group_holds_no_table_of_all_lengths():
    def loss(x, lengths):
        return dropping(x, lengths).sum() + jaxcoll.allgather_ragged(x, lengths[0], "i")[0].sum()

    specs = {"in_specs": jax.P("i"), "out_specs": jax.P("i")}
    mesh = jax.sharding.AbstractMesh((999,), ("i",), (jax.sharding.AxisType.Auto,))
    program = jax.shard_map(jax.grad(loss), mesh=mesh, **specs)
    text = str(jax.make_jaxpr(program)(np.ones(2 * 999, np.float32), np.ones(999**2, np.int32)))
    assert "i32[2,2,999]" in text and "999,999]" not in text


def test_many_participants_of_a_vmap():
    x, table = whole_numbers((40, 80, 3)), np.random.default_rng(0).integers(0, 3, (40, 40))
    found = jax.jit(jax.vmap(dropping, axis_name="i"))(x, table)
    assert_same(np.asarray(found), exchanged(x, table, 80)[:, :40])


def test_no_rows(grid):
    x, table = np.zeros((grid.size, 0, 2), np.float32), np.zeros((grid.size,) * 2, np.int32)
    grid.expect(lambda x, k: both([x], k, 3), [x, table], expected_of_both([x], table, 3))


@pytest.mark.cpu_only  # With xla on a GPU, a failed callback may leave the stream unusable.
def test_a_bad_length_is_an_error_and_the_job_goes_on(grid, sharing):
    n = grid.size
    x, good = whole_numbers((n, 2 * n, 3)), np.ones((n, n), np.int32)
    gather = grid.program(lambda x, lengths: jaxcoll.allgather_ragged(x, lengths[0], AXES))
    exchange = grid.program(lambda x, k: jaxcoll.alltoall_ragged(x, k, AXES, capacity=n))
    for program, length, cause in [
        (gather, -1, "gave the length -1"),
        (gather, 2 * n + 1, f"gave the length {2 * n + 1}, but x has {2 * n} rows"),
        (exchange, -5, "gave the length -5"),
        (exchange, 2**31 - 1, f"gave lengths that sum to {2**31 - 1} or more"),
        (exchange, 2, f"is sent {n + 1} rows, but the capacity is {n}"),
    ]:
        table = good.copy()
        table[-1, 0] = length
        culprit = 0 if "capacity" in cause else n - 1
        with pytest.raises(Exception, match=f"jaxcoll: .*participant {culprit} .*{cause}"):
            grid.fetch(program(*grid.shard((x, table))))
    result = grid.fetch(exchange(*grid.shard((x, good))))[0]
    assert_same(result, exchanged(x, good, n)[grid.local])


@pytest.mark.core
def test_compressed_dispatch_that_drops_rows(grid):
    """Rows of very different sizes each keep their own precision, in several chunks."""
    random, n, most, width = np.random.default_rng(0), grid.size, 150, 1001
    x = random.standard_normal((n, n * most, width), np.float32)
    x *= 10.0 ** random.integers(-20, 20, (n, n * most, 1))
    names = np.arange(1, 1 + n * n * most, dtype=np.int32).reshape(n, -1)
    table = random.integers(most // 2, most, (n, n), np.int32)
    table[:, -1] //= 8
    capacity = n * most // 2

    def calls(x, names, lengths):
        rows = jax.numpy.where(np.arange(n * most)[:, None] < lengths.sum(), x, np.nan)
        options = {"capacity": capacity, "compression": "int8", "overflow": "drop"}
        dense = jaxcoll.alltoall([x, names], AXES, tiled=True, compression="int8")
        return dense, jaxcoll.alltoall_ragged([rows, names], lengths, AXES, **options)

    dense, (packed_rows, counts, dropped) = grid.run(calls, x, names, table)
    arrived = exchanged(names, table, n * n * most)[:, :capacity]
    in_blocks = exchanged(names, np.full((n, n), most), n * most)
    for (rows, their_names), expected in [(dense, in_blocks), (packed_rows, arrived)]:
        assert_same(their_names, expected[grid.local])
        exact = np.where(their_names[..., None], x.reshape(-1, width)[their_names - 1], 0)
        assert (abs(rows - exact) <= abs(exact).max(-1, keepdims=True) / 250).all()
        assert (rows != exact).any()

    kept = np.diff(np.minimum(table.cumsum(0), capacity), axis=0, prepend=0).astype(np.int32)
    lost = (np.arange(n * most) < table.sum(1)[:, None]) & ~np.isin(names, arrived)
    assert lost.any() or n == 1
    expected = kept.T, jaxcoll.Dropped(lost, table - kept, (table - kept).T)
    assert_same((counts, dropped), jax.tree.map(lambda each: each[grid.local], expected))
