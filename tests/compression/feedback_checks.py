"""What error feedback keeps on any engine and any hosts, for a seeded random tree of gradients."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

import jaxcoll
from jaxcoll._src.compression import wire
from jaxcoll._src.core import buckets
from jaxcoll.compression import BF16, FP8, FP16, Int4, Int8, Sign
from jaxcoll.optax import allreduce_gradients, state_specs
from participants import assert_same_bits, wide

CODECS = (BF16, FP16, Int8, FP8, Int4, Sign)


class Trial:
    """A reducer for a leaf of each codec, and one that is exact, in several buckets."""

    def __init__(self, mesh, op, seed, *, donate=False, codecs=CODECS, longest=3000):
        self.rng, self.mesh, self.op = np.random.default_rng(seed), mesh, op
        dtypes = self.rng.permutation([np.float32] * len(codecs[2:]) + [np.float16, jnp.bfloat16])
        lengths = [longest, *self.rng.integers(1, 1500, len(codecs) - 1)]
        self.params = [np.zeros(n, t) for n, t in zip(lengths, dtypes, strict=True)]
        self.params.append(np.zeros((2, 3), np.float32))
        self.codecs = [*(each(block_size=32 << self.rng.integers(8)) for each in codecs), None]
        reducer = allreduce_gradients("data", op=op, compression=self.codecs, error_feedback=True)
        specs = state_specs(jax.eval_shape(reducer.init, self.params), "data")
        init = jax.shard_map(reducer.init, mesh=mesh, in_specs=P(), out_specs=specs)
        self.state = jax.jit(init)(self.params)

        @jax.shard_map(mesh=mesh, in_specs=(specs, P(), P()), out_specs=(specs, P(), P()))
        def step(state, stacks, scale):
            own = [stack[jax.lax.axis_index("data")] for stack in stacks]
            results, state = reducer.update(own, state, loss_scale=scale)
            rows = [x[0] for x in state.residuals[:-1]]
            return state, results, jaxcoll.allgather(rows, "data", to="invarying")

        with buckets.on_trial(4000):
            traced = jax.jit(step, donate_argnums=0 if donate else ())
            self.program = traced.lower(self.state, self.draw(1), np.float32(1)).compile()

    def draw(self, scale):
        """Every participant's gradients."""
        normal, count = self.rng.standard_normal, self.mesh.size
        return [(scale * normal((count, *x.shape))).astype(x.dtype) for x in self.params]

    def step(self, stacks, scale):
        """The results, and every participant's residuals."""
        self.state, *found = self.program(self.state, stacks, np.float32(scale))
        return jax.device_get(found)

    def check_that_nothing_is_lost(self):
        copies = self.mesh.size if self.op == "mean" else 1
        owed = [0] * len(self.params)
        for scale in (1, 3.7, 0.3, 512):
            stacks = self.draw(scale)
            results, residuals = self.step(stacks, scale)
            for i, (stack, result) in enumerate(zip(stacks, results, strict=True)):
                assert result.dtype == stack.dtype
                owed[i] += (wide(stack).sum(0) - copies * wide(result)) / np.float32(scale)
            for kept, expected in zip([*residuals, np.zeros(1)], owed, strict=True):
                np.testing.assert_allclose(wide(kept).sum(0), expected, atol=3e-5)
        assert all(each.any() for each in residuals)

    def check_the_bits_of_a_mean_of_two(self):
        round_trip = jax.jit(wire.round_trip, static_argnums=(0, 2))
        carried = [np.zeros((2, *x.shape), np.float32) for x in self.params[:-1]]
        for scale in np.float32([1, 64, 0.25]):
            stacks = self.draw(scale)
            results, residuals = self.step(stacks, scale)
            for i, codec in enumerate(self.codecs[:-1]):
                sent = stacks[i].astype(np.float32) + carried[i] * scale
                decoded = np.stack([round_trip(codec, x, x.size, 0) for x in sent])
                mean = decoded.sum(0) / 2
                result = mean.astype(stacks[i].dtype)
                carried[i] = (sent - decoded + (mean - result.astype(np.float32))) / scale
                assert_same_bits((results[i], residuals[i]), (result, carried[i]))

    def check_that_an_overflow_leaves_no_trace(self):
        _, before = self.step(self.draw(1), 1)
        steps = int(self.state.steps)
        for leaf in range(len(self.params)):
            stacks = self.draw(1)
            place = self.rng.integers(stacks[leaf].size)
            stacks[leaf].flat[place] = [np.inf, np.nan, -np.inf][leaf % 3]
            results, after = self.step(stacks, 2)
            assert not np.isfinite(results[leaf].flat[place % results[leaf].size])
            assert_same_bits(after, before)
        self.step(self.draw(1), 1)
        assert int(self.state.steps) == steps + 1


def check_feedback(mesh, op, seed, **options):
    trial = Trial(mesh, op, seed, **options)
    trial.check_that_nothing_is_lost()
    trial.check_that_an_overflow_leaves_no_trace()
