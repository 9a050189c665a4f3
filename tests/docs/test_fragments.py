"""Runs the fragments of Python in docs/, as they stand there. test_sessions.py runs whole programs.

A fragment may use the names of the fixture `names`.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax.sharding import PartitionSpec as P

import jaxcoll
from pages import ROOT, blocks_of

TESTED_HERE = {
    *("guides/elastic", "guides/mpi", "guides/training"),
    *("reference/calls", "reference/compression", "reference/messages", "reference/optimizer"),
}
TESTED_ELSEWHERE = {
    "reference/faults",  # In faults/test_recovery.py.
    "reference/migrating",  # In conformance/test_recipes.py.
}


@pytest.fixture
def names():
    def loss(params, batch):
        return jnp.mean((batch @ params["body"] + params["head"]) ** 2)

    rng = np.random.default_rng(0)
    shapes = {"body": (8, 64), "head": (64,)}
    params = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    batch = rng.standard_normal((2 * jax.device_count(), 8), np.float32)
    modules = {"jax": jax, "jnp": jnp, "np": np, "optax": optax, "jaxcoll": jaxcoll, "P": P}
    return {**modules, "loss": loss, "params": params, "batch": batch}


def run(block, names, **more):
    names.update(more)
    exec(block, names)
    return names


def on_devices(function, *arguments, specs=P("data")):  # noqa: B008
    mapped = jax.shard_map(function, mesh=jaxcoll.mesh(), in_specs=specs, out_specs=specs)
    return jax.jit(mapped)(*arguments)


def assert_close(actual, expected, fraction):
    """To within a fraction of each leaf's largest value."""
    for ours, theirs in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=fraction * np.abs(theirs).max())


def test_every_page_with_fragments_has_a_test():
    pages = [page.relative_to(ROOT / "docs") for page in ROOT.glob("docs/**/*.md")]
    found = {str(page.with_suffix("")) for page in pages if blocks_of(f"docs/{page}")}
    assert found == TESTED_HERE | TESTED_ELSEWHERE
    assert not blocks_of("README.md")


def test_training(names):
    on_a_mesh, local_steps = blocks_of("docs/guides/training.md")
    params, batch, loss = names["params"], names["batch"], names["loss"]
    run(on_a_mesh, names)
    assert_close((names["value"], names["grads"]), jax.value_and_grad(loss)(params, batch), 0.03)

    optimizer = run(local_steps, names)["optimizer"]

    @jax.jit
    def step(params, state):
        updates, state = optimizer.update(jax.grad(loss)(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    trained, state = params, optimizer.init(params)
    for _ in range(20):
        trained, state = step(trained, state)
    assert loss(trained, batch) < loss(params, batch)


def test_mpi(names):
    (block,) = blocks_of("docs/guides/mpi.md")
    run(block, names)
    assert (names["total"], names["report"]) == (1, {"energy": 0.5})


def test_elastic(names):
    (block,) = blocks_of("docs/guides/elastic.md")
    state, loss, batch = run(block, names)["state"], names["loss"], names["batch"]
    assert state["step"] == 10
    assert loss(state["params"], batch) < loss(names["params"], batch)


def test_calls(names):
    named, experts, reduce = blocks_of("docs/reference/calls.md")
    assert run(named, names)["total"] == 1
    count = jax.device_count()

    def layer(x):
        given = {"x": x, "lengths": jnp.ones(count, int), "capacity": count - 1}
        return run(experts, names, expert=lambda rows: 2 * rows, **given)["y"]

    x = np.random.default_rng(0).standard_normal((count * count, 64), np.float32)
    is_kept = np.arange(count * count)[:, None] < count * (count - 1)
    assert_close(on_devices(layer, x), 2 * x * is_kept, 0.07)

    @jax.jit
    @jax.shard_map(mesh=jaxcoll.mesh(), in_specs=(P(), P("data")), out_specs=P())
    def average(params, batch):
        return run(reduce, dict(names), params=params, batch=batch)["grads"]

    inputs = names["params"], names["batch"]
    assert_close(average(*inputs), jax.grad(names["loss"])(*inputs), 0.02)


def test_messages(names):
    rooted, derivatives = blocks_of("docs/reference/messages.md")
    run(rooted, names)
    assert (names["field"].shape, names["tile"].shape, names["offset"]) == ((1, 4, 8), (4, 8), 0)
    run(derivatives, names)
    assert (names["copies"], names["shared"]) == (2, 2)


def test_compression(names):
    (choose,) = blocks_of("docs/reference/compression.md")
    params = names["params"]

    class Choices(dict):
        def __setitem__(self, name, value):
            chosen.append(value)

    chosen = []
    exec(choose, names, Choices())
    tree = {"body": params["body"], "head": {"bias": params["head"]}}

    def with_each(tree):
        tree = jax.lax.pcast(tree, "data", to="varying")
        return [jaxcoll.allreduce(tree, "data", op="mean", compression=each) for each in chosen]

    assert len(chosen) == 2
    for result in on_devices(with_each, tree, specs=P()):
        assert_close(result["head"], tree["head"], 1e-6)
        assert 1e-3 < np.abs(result["body"] - tree["body"]).max() < 1


def test_optimizer(names, tmp_path):
    scale, gather, resize = blocks_of("docs/reference/optimizer.md")
    params = names["params"]
    with_feedback = jaxcoll.optax.allreduce_gradients("data", compression="sign")
    split_state = with_feedback.init(params)

    def scaled_step(params):
        grads = jax.lax.pcast(jax.tree.map(lambda x: 1024 * x, params), "data", to="varying")
        return run(scale, dict(names), params=params, scale=1024.0, scaled_grads=grads)["updates"]

    updates = on_devices(scaled_step, params, specs=P())
    large = np.abs(params["body"]) > 1  # Adam's first step is the rate, against the gradient.
    assert_close(np.asarray(updates["body"])[large], -3e-3 * np.sign(params["body"])[large], 0.01)

    with ocp.Checkpointer(ocp.StandardCheckpointHandler()) as names["checkpointer"]:
        in_process_mode = jaxcoll.optax.allreduce_gradients(compression="sign")
        state = jax.tree.map(jnp.ones_like, in_process_mode.init(params))
        run(gather, names, optimizer=in_process_mode, state=state, path=tmp_path / "gathered")
        assert_close(names["state"], state, 0)

        old = jaxcoll.optax.resize_state(jax.tree.map(jnp.ones_like, split_state), 3)
        names["checkpointer"].save(tmp_path / "old", old)
        run(resize, names, optimizer=with_feedback, path=tmp_path / "old", old_count=3, new_count=2)
        np.testing.assert_array_equal(names["state"].residuals["head"], np.ones((2, 64)))
