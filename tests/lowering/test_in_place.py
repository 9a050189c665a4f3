"""A result takes its operand's memory where XLA needs no copy for that, and only there."""

from forks import run_job

SCRIPT = r"""
    import re, jax, jax.numpy as jnp, numpy as np, jaxcoll
    from jax import P, lax

    jaxcoll.init(intercept=False)
    mesh, rank, SIDE = jaxcoll.mesh("data"), jaxcoll.rank(), 192
    both = np.random.default_rng(0).integers(-2, 3, (2, SIDE, SIDE)).astype("f4")
    shift = np.roll(np.eye(SIDE, dtype="f4"), 1, 0)

    def twice(body, x):
        return lax.fori_loop(0, 2, lambda _, x: body(x), x)

    # Each has a call `f` and an array, and gives whether it donates, and how many leaves alias.
    PROGRAMS = {
        "argument": (lambda f, x: f(x), False, 0),
        "donated": (lambda f, x: f(x), True, 1),
        "temporary": (lambda f, x: f(f(x + 1)) + 1, False, 2),
        "still needed": (lambda f, x: (lambda y: f(y) + y)(x + 1), False, 0),
        "carry": (lambda f, x: twice(f, x), True, 1),
        "carry that is read late": (lambda f, x: twice(lambda x: f(x) @ shift, x), True, 0),
        "product into the carry": (lambda f, x: twice(lambda x: f(x @ shift), x), True, 0),
        "tree": (lambda f, x: sum(f([x + 1, x, x @ shift])), False, 2),
    }

    def check(name, call, expected, axis):
        program, donates, aliases = PROGRAMS[name]
        function = lambda x: program(lambda x: call(x, axis), x)
        x = jaxcoll.shard_batch(both[rank], mesh) if axis else jnp.array(both[rank])
        if axis:
            function = jax.shard_map(
                function, mesh=mesh, in_specs=P(axis), out_specs=P(axis), check_vma=False
            )
        compiled = jax.jit(function, donate_argnums=(0,) * donates).lower(x).compile()
        text = compiled.as_text()
        found = "".join(re.findall(r"output_to_operand_aliasing=\S*(?: \S*)*?\)\}", text))
        assert found.count("(") == aliases, (name, axis, found)
        thunks = re.sub(r"(?s)\n%fused.*?\n}", "", text)  # A copy that ends a fusion is free.
        assert not aliases or not re.search(rf"f32\[{SIDE},{SIDE}\]\S* copy\(", thunks), name
        result = compiled(x).addressable_data(0)
        with jax.disable_jit():
            wanted = program(lambda x: jax.tree.map(expected, x), both)[rank]
        assert np.array_equal(result, wanted), (name, axis)
        assert donates or np.array_equal(x.addressable_data(0), both[rank])

    total = lambda x: np.stack([np.sum(x, 0)] * 2)
    for name in PROGRAMS:
        check(name, jaxcoll.allreduce, total, "data")
    for name in ("argument", "carry", "tree"):
        check(name, jaxcoll.allreduce, total, None)
    blocks = lambda x: x.reshape(2, 2, -1).swapaxes(0, 1).reshape(x.shape)
    check("carry", lambda x, axis: jaxcoll.alltoall(x, axis, tiled=True), blocks, "data")
    check("donated", lambda x, axis: jaxcoll.broadcast(x, axis, root=1), lambda x: x[[1, 1]], None)
    one_way = lambda x, axis: jaxcoll.ppermute(x, axis, perm=[(0, 1)])
    check("donated", one_way, lambda x: np.stack([0 * x[0], x[0]]), "data")
"""


def test_results_reuse_dead_operands_and_xla_copies_nothing():
    run_job(SCRIPT, 2).assert_ok()
