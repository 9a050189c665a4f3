"""Times one dispatch of a small allreduce in process mode, in turns with mesh mode.

jaxcoll run -np 2 python benchmarks/dispatch.py
"""

import argparse
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxcoll
from jaxcoll._src.cli.bench import timing
from jaxcoll._src.cli.bench.cases import AXIS

FLOATS = 256  # In a leaf of 1 KiB.


def total(x: Any) -> Any:
    return jaxcoll.allreduce(x)


def measure(leaves: int, trials: int) -> dict[str, float]:
    """The seconds from each way of calling until its results are ready."""
    mesh = jaxcoll.mesh()
    host = [np.full(FLOATS, i * (jaxcoll.rank() + 1), np.float32) for i in range(1, leaves + 1)]
    sharded = jaxcoll.shard_batch(host if leaves > 1 else host[0], mesh)
    own = jax.tree.map(lambda x: x.addressable_data(0), sharded)
    ways: dict[str, tuple[Callable[[Any], Any], Any]] = {
        "mesh mode": (timing.on_mesh(mesh, lambda x: jaxcoll.allreduce(x, AXIS)), sharded),
        "process mode": (jax.jit(total), own),
        "process mode, compiled ahead of time": (jax.jit(total).lower(own).compile(), own),
        "process mode, outside jit": (total, own),
    }
    runners = [timing.dispatched(*way) for way in ways.values()]
    seconds = dict(zip(ways, timing.time_interleaved(runners, trials), strict=True))
    for name, (program, x) in ways.items():
        for index, leaf in enumerate(jax.tree.leaves(program(x)), 1):
            if (np.asarray(leaf.addressable_data(0)) != index * sum(range(mesh.size + 1))).any():
                raise SystemExit(f"dispatch: {name} gave a wrong result.")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--leaves", nargs="+", type=int, default=[1, 200], help="of 1 KiB each (1 200)")
    add("--trials", type=int, default=9, help="of which the median counts (%(default)s)")
    options = parser.parse_args()
    jaxcoll.init(compression="none")
    say = print if jaxcoll.rank() == 0 else lambda *_, **__: None
    for leaves in options.leaves:
        say(f"{leaves} x 1 KiB on {jaxcoll.size()} processes", flush=True)
        seconds = measure(leaves, options.trials)
        for name, each in seconds.items():
            say(f"  {name:38}{1e6 * each:9.1f} µs{each / seconds['mesh mode']:7.2f}x", flush=True)


if __name__ == "__main__":
    main()
