"""Times the optax reducer with error feedback and without, in turns.

jaxcoll run -np 2 benchmarks/error_feedback.py
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jaxcoll


def make_step(codec: str, feedback: bool, donate: bool, x: jax.Array, mesh: Mesh) -> Callable:
    """A function that reduces `x`, and carries the state on to its next call."""
    reducer = jaxcoll.optax.allreduce_gradients("data", compression=codec, error_feedback=feedback)
    like = jax.ShapeDtypeStruct((len(x) // mesh.size,), x.dtype)
    specs = jaxcoll.optax.state_specs(jax.eval_shape(reducer.init, like), "data")
    init = jax.shard_map(lambda: reducer.init(like), mesh=mesh, in_specs=(), out_specs=specs)

    # The state comes first, since XLA gives donated memory to the first result of its size.
    @jax.shard_map(mesh=mesh, in_specs=(specs, P("data")), out_specs=(specs, P()))
    def update(state: Any, x: jax.Array) -> Any:
        return reducer.update(x, state)[::-1]

    program, state = jax.jit(update, donate_argnums=0 if donate else ()), jax.jit(init)()

    def step() -> Any:
        nonlocal state
        state, result = program(state, x)
        return state, result

    return step


def seconds(step: Callable) -> float:
    jaxcoll.barrier()
    start = time.perf_counter()
    jax.block_until_ready(step())
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--codec", nargs="+", default=["int4", "sign"], help="(int4 sign)")
    parser.add_argument("--mebibytes", type=int, default=16, help="of float32 on each device")
    parser.add_argument("--trials", type=int, default=60, help="of which the median is shown")
    options = parser.parse_args()
    if options.mebibytes < 1 or options.trials < 1:
        parser.error("--mebibytes and --trials must be above 0")

    jaxcoll.init()
    mesh = jaxcoll.mesh("data")
    count = options.mebibytes * 2**18 * len(mesh.local_devices)
    x = np.random.default_rng(jaxcoll.rank()).standard_normal(count, np.float32)
    x = jaxcoll.shard_batch(x, mesh)
    if jaxcoll.rank() == 0:
        print(f"{options.mebibytes} MiB on {mesh.size} devices, {jaxcoll.engine()} engine, ms")
        print(f"{'':>6} {'without':>8} {'with, state donated':>20} {'with, state kept':>20}")
    for codec in options.codec:
        kinds = ((False, False), (True, True), (True, False))
        steps = [make_step(codec, feedback, donate, x, mesh) for feedback, donate in kinds]
        trials = [[seconds(step) for step in steps] for _ in range(options.trials + 2)][2:]
        without, *others = (1e3 * statistics.median(each) for each in zip(*trials, strict=True))
        if jaxcoll.rank() == 0:
            cells = "".join(f"{each:13.1f} ({each / without:.2f}x)" for each in others)
            print(f"{codec:>6} {without:8.1f}{cells}", flush=True)


if __name__ == "__main__":
    main()
