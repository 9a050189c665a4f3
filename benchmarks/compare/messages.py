"""Times a ping-pong and the example's heat solver in jitted loops, in turns with mpi4jax."""

import argparse
import functools
import pathlib
import runpy
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxcoll
import job
import peers
from jaxcoll._src.cli.bench import timing

HEAT = runpy.run_path(str(pathlib.Path(__file__).resolve().parents[2] / "examples/heat.py"))
SIZES = {"1 KiB": 1 << 10, "64 KiB": 1 << 16, "1 MiB": 1 << 20, "16 MiB": 1 << 24}
PLATES = [(31, 45), (255, 256), (1023, 1024)]


def ping_pong(library: Any, x: jax.Array) -> jax.Array:
    """One round trip. Both libraries take these arguments."""
    if jaxcoll.rank() == 0:
        library.send(x, 1)
        return library.recv(x, 1)
    x = library.recv(x, 0)
    library.send(x, 0)
    return x


def shift_with_mpi4jax(edge: jax.Array, dest: int | None, source: int | None) -> jax.Array:
    import mpi4jax

    if dest is not None and source is not None:
        return mpi4jax.sendrecv(edge, edge, source, dest)
    if dest is not None:
        mpi4jax.send(edge, dest)
    return jnp.zeros_like(edge) if source is None else mpi4jax.recv(edge, source)


def measure(
    task: str, runners: dict[str, Callable[[int], Any]], expected: Any, options: argparse.Namespace
) -> None:
    for who, runner in runners.items():
        job.check(who, np.allclose(runner(2), expected, atol=1e-5))
    if "mpi4jax" in runners:
        runners["mpi4jax"] = peers.on_own_core(runners["mpi4jax"], in_xla=True)
    seconds = timing.time_interleaved([*runners.values()], options.trials)
    micros = {who: 1e6 * each for who, each in zip(runners, seconds, strict=True)}
    job.report(options, task=task, loop_microseconds=micros)


def solver(halo: Any, tile: jax.Array) -> timing.Runner:
    program = jax.jit(functools.partial(HEAT["simulate"], halo=halo))
    return lambda steps: program(tile, np.int32(steps)).block_until_ready()


def diffuse(plate: np.ndarray) -> np.ndarray:
    u = np.pad(plate, 1)
    around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
    return plate + HEAT["RATE"] * (around - 4 * plate)


def main() -> None:
    options = job.make_parser(__doc__).parse_args()
    jaxcoll.init()
    libraries, halos = {"jaxcoll": jaxcoll}, {"jaxcoll": HEAT["shift"]}
    if "mpi4jax" in options.peers:
        import mpi4jax

        libraries["mpi4jax"], halos["mpi4jax"] = mpi4jax, shift_with_mpi4jax

    for name, size in SIZES.items():
        ball = np.random.default_rng(0).random(size // 4, np.float32)
        x = jnp.asarray(ball * (jaxcoll.rank() == 0))
        runners = {
            who: timing.looped(None, functools.partial(ping_pong, library), x)
            for who, library in libraries.items()
        }
        measure(f"round trip of {name}", runners, ball, options)
    for shape in PLATES:
        plate = np.random.default_rng(0).random(shape, np.float32)
        tile = jnp.asarray(HEAT["tile_of"](plate))
        runners = {who: solver(halo, tile) for who, halo in halos.items()}
        expected = HEAT["tile_of"](diffuse(diffuse(plate)))
        measure(f"heat step on {shape[0]} x {shape[1]}", runners, expected, options)


if __name__ == "__main__":
    main()
