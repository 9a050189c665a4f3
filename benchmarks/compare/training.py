"""Trains the example's transformer with lax.pmean, exactly, and with each codec, in turns.

It reports the time of a step, and the time until the held-out loss is as low as lax.pmean's last.

    jaxcoll run -np 2 benchmarks/compare/training.py --reducer exact int4 --steps 20 --no-lax
    python benchmarks/cluster.py --rate 1gbit -- \\
        python benchmarks/compare/training.py --link 1gbit --reducer int4 --steps 100
"""

import dataclasses
import pathlib
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jaxcoll
import job

sys.path.insert(0, str(pathlib.Path(__file__).resolve().parents[2] / "examples"))
import train_lm

REDUCERS = ("jax.lax", "exact", "bf16", "fp16", "int8", "fp8", "int4", "sign", "powersgd", "topk")
EVALUATE_EVERY = 5
REPORT_EVERY = 25
LEARNING_RATE = 1e-3
MAX_EXTRA_STEPS = 0.5  # The share by which a codec may run longer than lax.pmean.


@dataclasses.dataclass
class Run:
    step: Callable[..., Any]
    state: Any  # The parameters, and the optimiser's state.
    seconds: list[float] = dataclasses.field(default_factory=list)
    losses: dict[int, float] = dataclasses.field(default_factory=dict)  # Held out, by steps done.

    def advance(self, batch: jax.Array) -> None:
        jaxcoll.barrier()
        start = time.perf_counter()
        self.state = jax.block_until_ready(self.step(self.state, batch))
        self.seconds.append(time.perf_counter() - start)

    def steps_to(self, loss: float) -> int | None:
        return next((steps for steps, each in self.losses.items() if each <= loss), None)


def start(reducer: str, mesh: Mesh, batch: jax.Array) -> Run:
    if reducer == "jax.lax":
        reduce = optax.stateless(lambda grads, _: jax.lax.pmean(grads, "data"))
    else:
        codec = None if reducer == "exact" else reducer
        reduce = jaxcoll.optax.allreduce_gradients("data", compression=codec)
    # The rate stays constant, so that a run can stop at any step.
    rate = optax.linear_schedule(0, LEARNING_RATE, 20)
    optimizer = optax.chain(reduce, optax.adam(rate, b2=0.95))
    params = jaxcoll.replicate(train_lm.init_params(np.random.default_rng(0)), mesh)
    specs = jaxcoll.optax.state_specs(jax.eval_shape(optimizer.init, params), "data")
    state = jax.jit(jax.shard_map(optimizer.init, mesh=mesh, in_specs=P(), out_specs=specs))(params)

    @jax.shard_map(mesh=mesh, in_specs=((P(), specs), P("data")), out_specs=(P(), specs))
    def step(both: Any, windows: jax.Array) -> Any:
        params, state = both
        grads = jax.grad(train_lm.loss_of)(jax.lax.pcast(params, "data", to="varying"), windows)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    both = (params, state)
    return Run(jax.jit(step, donate_argnums=0).lower(both, batch).compile(), both)


def train_to_loss(
    runs: dict[str, Run], steps: int, draw: Callable[[], jax.Array], evaluate: Callable[..., Any]
) -> dict[str, Any]:
    """Goes on until each run's loss is as low as lax.pmean's after so many steps, or gives up."""
    going, goal = list(runs.values()), 0.0
    for done in range(1, round(steps * (1 + MAX_EXTRA_STEPS)) + 1):
        batch = draw()
        for run in going:
            run.advance(batch)
            if done % EVALUATE_EVERY == 0 or done == steps:
                run.losses[done] = float(evaluate(run.state[0]))
        if done >= steps:
            goal = runs["jax.lax"].losses[steps]
            going = [run for run in going if run.steps_to(goal) is None]
        if going and done % REPORT_EVERY == 0:
            train_lm.say(f"step {done}")

    needed = {name: run.steps_to(goal) for name, run in runs.items()}
    seconds = {name: n and sum(runs[name].seconds[:n]) for name, n in needed.items()}
    sooner = {name: each and seconds["jax.lax"] / each for name, each in seconds.items()}
    return {"loss": goal, "steps_to_loss": needed, "seconds_to_loss": seconds, "sooner": sooner}


def main() -> None:
    parser = job.make_parser(__doc__)
    parser.add_argument("--link", default="one host", help="what to call the link in the results")
    parser.add_argument("--reducer", nargs="+", choices=REDUCERS[1:], default=REDUCERS[1:])
    parser.add_argument("--steps", type=int, default=200, help="of lax.pmean")
    parser.add_argument("--no-lax", action="store_true", help="only time the reducers' steps")
    parser.add_argument("--width", type=int, default=384)
    parser.add_argument("--batch", type=int, default=1, help="rows on each rank")
    options = parser.parse_args()
    train_lm.WIDTH = options.width

    jaxcoll.init(intercept=False, compression="none")  # jax.lax stays XLA's own.
    mesh = jaxcoll.mesh("data")
    text, held_out = train_lm.read_text(None)
    rng = np.random.default_rng(1)
    unseen = train_lm.draw_batch(held_out, rng, 16, mesh)

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
    def evaluate(params: Any, windows: jax.Array) -> jax.Array:
        return jaxcoll.allreduce(train_lm.loss_of(params, windows), "data", op="mean")

    def draw() -> jax.Array:
        return train_lm.draw_batch(text, rng, options.batch, mesh)

    batch = draw()
    names = options.reducer if options.no_lax else ("jax.lax", *options.reducer)
    runs = {name: start(name, mesh, batch) for name in names}
    if options.no_lax:
        row = {}
        for batch in (draw() for _ in range(options.steps)):
            for run in runs.values():
                run.advance(batch)
    else:
        row = train_to_loss(runs, options.steps, draw, lambda params: evaluate(params, unseen))

    step = {name: 1e3 * statistics.median(run.seconds) for name, run in runs.items()}
    if "exact" in step:
        row["step_against_exact"] = {name: each / step["exact"] for name, each in step.items()}
    parameters = sum(leaf.size for leaf in jax.tree.leaves(runs[names[0]].state[0]))
    job.report(options, link=options.link, parameters=parameters, step_milliseconds=step, **row)


if __name__ == "__main__":
    main()
