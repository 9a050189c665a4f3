"""What lets gradients travel between hosts while the backward pass goes on."""

import forks

SCRIPT = r"""
    import re, jax, jax.numpy as jnp, numpy as np, jaxcoll
    from jax import P

    jaxcoll.init(intercept=False)
    mesh, rank, SIDE = jaxcoll.mesh("data"), jaxcoll.rank(), 384
    rng = np.random.default_rng(0)
    weights = list(rng.standard_normal((3, SIDE, SIDE), np.float32) / 20)
    batches = rng.standard_normal((2, 8, SIDE), np.float32)

    def loss(weights, x):
        for weight in weights:
            x = x + jnp.tanh(x @ weight)
        return jnp.mean(x * x)

    expected = jax.jit(jax.grad(loss))(weights, batches.reshape(-1, SIDE))

    def check(step, *arguments):
        compiled = jax.jit(step).lower(*arguments).compile()
        text = compiled.as_text()
        # Each bucket but the last leaves before the next product, and is summed in its own memory.
        assert text.count('custom_call_target="jaxcoll_gradient_first"') == 2
        assert not re.search(rf"f32\[{SIDE},{SIDE}\]\S* copy\(", text)
        assert compiled.memory_analysis().temp_size_in_bytes < weights[0].nbytes
        for found, wanted in zip(compiled(*arguments)[1], expected, strict=True):
            np.testing.assert_allclose(found.addressable_data(0), wanted, atol=1e-7)

    check(jaxcoll.value_and_grad(loss), weights, batches[rank])
    jax.export.export(jax.jit(jaxcoll.value_and_grad(loss)))(weights, batches[rank]).serialize()
    specs = {"in_specs": (P(), P("data")), "out_specs": P()}
    on_mesh = jax.shard_map(jaxcoll.value_and_grad(loss, "data"), mesh=mesh, **specs)
    check(on_mesh, jaxcoll.replicate(weights, mesh), jaxcoll.shard_batch(batches[rank], mesh))
"""


def test_gradients_leave_early_and_are_summed_in_place():
    with forks.Job(SCRIPT, 2, env={"JAXCOLL_BUCKET_BYTES": "500000"}) as job:
        for rank, host in enumerate("ab"):
            job.start(rank, {"JAXCOLL_HOST_ID": host})
        job.wait().assert_ok()
