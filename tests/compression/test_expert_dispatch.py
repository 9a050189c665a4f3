"""`alltoall` and `alltoall_ragged` with compression, and with rows that do not fit."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcoll
from jaxcoll._src.compression import choice, wire
from participants import assert_same_bits, gaussian, on_each, traffic

TABLE = np.int32([[2, 0, 3], [4, 1, 0], [3, 2, 1]])  # By sender and receiver.
ROWS = 7


def rounded(x, codec, row):
    """By the codec in jax.numpy, for each sender."""
    codec = choice.BY_NAME.get(codec, codec)
    each = jax.vmap(lambda x, sender: wire.round_trip(codec, x, row, sender))
    return np.asarray(jax.jit(each)(x, np.arange(len(x)))).astype(x.dtype)


def dispatch(x, lengths, capacity=9, **options):
    return jaxcoll.alltoall_ragged(x, lengths, "data", capacity=capacity, **options)


def exchanges(x, lengths, compression=None):
    """`x` has a multiple of three rows."""
    dense = jaxcoll.alltoall(x, "data", tiled=True, compression=compression)
    return dense, dispatch(x, lengths, compression=compression)[0]


def test_each_codec_gives_its_own_bits_beside_exact_leaves(engine):
    codecs = ["bf16", "sign", jaxcoll.compression.Int8(stochastic=True), "fp8", "int4"]
    dtypes = [np.float32] * 3 + [jnp.bfloat16, jnp.float16]
    leaves = [gaussian(3, 6, 150, dtype=dtype) for dtype in dtypes]
    # Integers, and rows of one value, which int8 would not shrink.
    exact = [np.int32(100 * gaussian(3, 6, 5)), gaussian(3, 6, 1)]
    found = on_each(functools.partial(exchanges, compression=(codecs, "int8")), 3)(
        (leaves, exact), TABLE
    )
    leaves = [rounded(x, codec, 150) for x, codec in zip(leaves, codecs, strict=True)]
    assert_same_bits(found, on_each(exchanges, 3)((leaves, exact), TABLE))


def test_a_bad_row_spoils_no_other(engine):
    clean = gaussian(3, 6, 40)
    x = clean.copy()
    x[0, 0, 3], x[1, 2, 0], x[2, 4, 39] = 1e30, np.nan, np.inf
    x[:2, 5] = np.nan  # The ragged call does not use these.
    run = on_each(functools.partial(exchanges, compression="int8"), 3)
    marks = on_each(exchanges, 3)((x != clean).any(-1), TABLE)
    for found, expected, is_bad in zip(run(x, TABLE), run(clean, TABLE), marks, strict=True):
        assert_same_bits(found[~is_bad], expected[~is_bad])
        assert (found[is_bad] != expected[is_bad]).any(-1).all()
    assert marks[1].sum() == 3


@pytest.mark.parametrize(("split_axis", "row"), [(0, 96), (1, 96), (-1, 32)])
def test_a_row_is_the_part_of_the_last_axis_that_travels_together(split_axis, row):
    def run(x, compression=None):
        axes = {"split_axis": split_axis, "concat_axis": 1, "tiled": True}
        return jaxcoll.alltoall(x, "data", compression=compression, **axes)

    x = gaussian(3, 3, 6, 96)
    found = on_each(functools.partial(run, compression="int8"), 3)(x)
    assert_same_bits(found, on_each(run, 3)(rounded(x, "int8", row)))


def test_the_bytes_shrink_as_the_codec_does():
    x, table_bytes = gaussian(3, 6, 1024), 2 * TABLE.nbytes
    rows = 3 * 4 + TABLE.sum() - TABLE.trace()
    for compression, row_bytes in [(None, 4096), ("int8", 1040), ("int4", 544)]:
        run = on_each(functools.partial(exchanges, compression=compression), 3)
        controls = traffic(lambda: run(x, TABLE)) - rows * row_bytes - table_bytes  # noqa: B023
        assert 0 <= controls < 200


def test_derivatives_batches_and_an_axis_of_vmap(engine):
    def calls(x, tangent, lengths, compression):
        run = functools.partial(exchanges, lengths=lengths, compression=compression)
        results, moved = jax.jvp(run, (x,), (tangent,))
        batch = jax.vmap(run, in_axes=2)(jnp.stack([tangent, x], 2))
        return results, moved, jax.vjp(run, x)[1](moved), jax.tree.map(lambda y: y[1], batch)

    x, tangent = gaussian(3, 6, 50), gaussian(3, 6, 50, seed=1)
    compressed = functools.partial(calls, compression="int8")
    expected = on_each(functools.partial(calls, compression=None), 3)(
        rounded(x, "int8", 50), tangent, TABLE
    )
    assert_same_bits(on_each(compressed, 3)(x, tangent, TABLE), expected)
    if engine == "shm":
        on_vmap = jax.jit(jax.vmap(compressed, axis_name="data"))
        assert_same_bits(on_vmap(x, tangent, TABLE), expected)


def arrivals(table, capacity):
    """By sender and row: its receiver, or -1 if it is not in use, and whether it has room."""
    receivers, fits, load = np.full((3, ROWS), -1), np.zeros((3, ROWS), bool), [0] * 3
    for sender, lengths in enumerate(table):
        for row, receiver in enumerate(np.repeat(range(3), lengths)):
            receivers[sender, row], fits[sender, row] = receiver, load[receiver] < capacity
            load[receiver] += 1
    return receivers, fits


@pytest.mark.parametrize("capacity", [0, 5])
def test_a_layer_of_experts_and_its_gradient_leave_out_just_the_dropped_rows(engine, capacity):
    def layer(x, weight, lengths):
        rows, counts, dropped = dispatch(x, lengths, capacity, overflow="drop")
        y = dropped.restore(dispatch(rows * weight, counts, len(x))[0])
        return (y**2).sum() / 2, (y, dropped)

    run = on_each(jax.grad(layer, (0, 1), has_aux=True), 3)
    random, weights = np.random.default_rng(0), np.float32([2, 3, 5])
    tables = [random.multinomial(ROWS, [0.5, 0.1, 0.3, 0.1], 3)[:, :3] for _ in range(20)]
    for table in np.int32([TABLE, 0 * TABLE, [[0, ROWS, 0]] * 3, *tables]):
        receivers, fits = arrivals(table, capacity)
        x = np.where(fits[..., None], random.integers(-9, 9, (3, ROWS, 2)), np.nan).astype("f4")
        (of_x, of_weights), (y, dropped) = run(x, weights, table)
        x, gains = np.nan_to_num(x), weights[receivers][..., None]
        assert_same_bits((y, of_x), (x * gains, x * gains**2))
        assert list(of_weights) == [(x**2 * gains)[receivers == i].sum() for i in range(3)]
        lost = np.int32([(receivers == i) & ~fits for i in range(3)]).sum(-1, np.int32)
        assert_same_bits(dropped, jaxcoll.Dropped((receivers >= 0) & ~fits, lost.T, lost))


def test_a_process_alone_and_a_batch_of_lengths():
    x, keys = gaussian(4, 64), jax.random.split(jax.random.key(0), 4)
    options = {"capacity": 2, "compression": "int8", "overflow": "drop"}
    (rows, kept), counts, dropped = jaxcoll.alltoall_ragged((x, keys), [3], **options)
    assert_same_bits(rows, rounded(x[None, :2], "int8", 64)[0])
    assert (kept == keys[:2]).all() and list(counts) == [2]
    assert list(dropped.mask) == [False, False, True, False]
    with pytest.raises(jaxcoll.UsageError, match=r"shape \(2, 64\).*capacity=4"):
        dropped.restore(rows)

    batched = jax.vmap(lambda k: jaxcoll.alltoall_ragged(x, k, **options)[2].outgoing)
    assert batched(np.int32([[0], [4], [3]])).tolist() == [[0], [2], [1]]


def test_dropping_hides_no_bad_length(engine):
    run = on_each(functools.partial(dispatch, capacity=2, overflow="drop"), 3)
    most = 2**31 - 1
    for length, cause in [(-1, "the length -1"), (7, "sum to 8"), (most, f"sum to {most} or more")]:
        table = TABLE.copy()
        table[1, 0] = length
        with pytest.raises(Exception, match=f"participant 1 .*{cause}"):
            run(gaussian(3, ROWS, 2), table)


def test_bad_arguments():
    x = gaussian(1, 64)
    with pytest.raises(jaxcoll.UsageError, match=r"overflow='clip'\. Use 'error' or 'drop'"):
        jaxcoll.alltoall_ragged(x, [1], capacity=1, overflow="clip")
    with pytest.raises(jaxcoll.UsageError, match="alltoall_ragged got the unknown codec 'int3'"):
        jaxcoll.alltoall_ragged(x, [1], capacity=1, compression="int3")
    with pytest.raises(jaxcoll.UsageError, match="alltoall cannot use topk"):
        jaxcoll.alltoall(x, compression="topk")
