"""Shows how much of a gradient's transfer hides behind the backward pass of an MLP.

It sizes the batch so that the two take about as long, and times the steps in turns.

python benchmarks/cluster.py --rate 1gbit -- python benchmarks/overlap.py
"""

import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

import jaxcoll

LAYERS, WIDTH, TURNS = 12, 1024, 21
Step = Callable[[Sequence[jax.Array], jax.Array], Any]


def loss(weights: Sequence[jax.Array], x: jax.Array) -> jax.Array:
    for weight in weights:
        x = jnp.tanh(x @ weight)
    return jnp.mean(x * x)


STEPS: dict[str, Step] = {
    "forward": loss,
    "gradient": jax.grad(loss),
    "transfer": lambda weights, _: jaxcoll.allreduce(weights, "data", op="mean"),
    "together": jaxcoll.value_and_grad(loss, "data"),
}


def take_own_cores() -> None:
    """As on a real host. On shared cores, one rank's backward pass runs far ahead."""
    cores, rank = sorted(os.sched_getaffinity(0)), int(os.environ["JAXCOLL_RANK"])
    os.sched_setaffinity(0, cores[rank :: int(os.environ["JAXCOLL_SIZE"])] or cores)


def main() -> None:
    take_own_cores()
    jaxcoll.init()
    mesh = jaxcoll.mesh("data")
    rng = np.random.default_rng(0)
    shape = (LAYERS, WIDTH, WIDTH)
    weights = jaxcoll.replicate(list(rng.standard_normal(shape, np.float32) / 32), mesh)
    specs = {"in_specs": (P(), P("data")), "out_specs": P(), "check_vma": False}
    steps = {name: jax.jit(jax.shard_map(each, mesh=mesh, **specs)) for name, each in STEPS.items()}

    def measure(rows: int, turns: int) -> tuple[dict[str, np.ndarray], float]:
        """Each step's seconds in each turn, and the seconds of CPU that a transfer takes."""
        say(f"timing {turns} turns with {rows} rows on each rank")
        batch = jaxcoll.shard_batch(rng.standard_normal((rows, WIDTH), np.float32), mesh)

        def seconds(step: Step) -> tuple[float, float]:
            jaxcoll.barrier()
            start, start_cpu = time.perf_counter(), time.process_time()
            jax.block_until_ready(step(weights, batch))
            return time.perf_counter() - start, time.process_time() - start_cpu

        own = [[seconds(step) for step in steps.values()] for _ in range(1 + turns)][1:]
        wall, cpu = np.asarray(jaxcoll.allreduce(np.float32(own), op="max")).T
        found = dict(zip(steps, wall, strict=True))
        found["backward"] = found["gradient"] - found["forward"]
        return found, np.median(cpu[list(steps).index("transfer")])

    rows = 256
    for turns in (2, 3, TURNS):
        found, cpu = measure(rows, turns)
        transfer, backward = np.median(found["transfer"]), np.median(found["backward"])
        rows = 16 * max(1, round(rows * transfer / backward / 16))
    # Within a turn, so that a slow spell of the machine cancels.
    hidden = (found["gradient"] + found["transfer"] - found["together"]) / found["transfer"]
    low, middle, high = np.percentile(hidden, [25, 50, 75])
    say(f"{LAYERS} layers of {WIDTH} x {WIDTH}")
    for name, seconds in found.items():
        say(f"{name:>9} {np.median(seconds) * 1e3:7.1f} ms")
    say(f"   hidden {middle:7.0%} of the transfer (quartiles {low:.0%} and {high:.0%})")
    say(f"The last gradient is {1 / LAYERS:.0%} of it, and has nothing to hide behind.")
    say(f"Alone, it keeps a core busy for {cpu / transfer:.0%} of its time, which XLA could use.")


def say(text: str) -> None:
    if jaxcoll.rank() == 0:
        print(text, flush=True)


if __name__ == "__main__":
    main()
