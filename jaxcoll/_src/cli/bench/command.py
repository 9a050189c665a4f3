"""The command line and the table."""

import argparse
import os
import re
import sys
import time
from typing import Any

import jax
import jax.numpy as jnp

import jaxcoll
from jaxcoll import _native
from jaxcoll._src.base import config
from jaxcoll._src.cli.bench import codecs, rows, tune
from jaxcoll._src.cli.bench.cases import CASES, ROOTED_CASES
from jaxcoll._src.compression.choice import BY_NAME
from jaxcoll._src.compression.formats import BlockCodec
from jaxcoll._src.runtime.rendezvous import launchers

_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30}
_DTYPES = ("float32", "bfloat16", "float16", "int32", "int8")
_ROW = "{:>12} {:>10} {:>8} {:>8} {:>7}   {:>10} {:>8} {:>8}   {:>8}"
_EXACT_COLUMNS = "   {:>10} {:>8}"
_CODECS = [name for name, codec in BY_NAME.items() if isinstance(codec, BlockCodec)]


def main(argv: list[str]) -> int:
    options = _parse(argv)
    if options.np > 1 and launchers.sign_of_several_processes(config.settings()) is None:
        python = [sys.executable, "-m", "jaxcoll"]
        os.execv(sys.executable, [*python, "run", "-np", str(options.np), *python, "bench", *argv])
    if options.devices:
        jax.config.update("jax_num_cpu_devices", options.devices)
    jaxcoll.init(intercept=False, compression="none")  # jax.lax stays XLA's own.
    if options.tune:
        for line in tune.tune(options.sizes, options.trials):
            _print_once(line)
        return 0
    names = [name for name in options.collective if name != "codecs"]
    start, wrong = time.monotonic(), 0
    for done, name in enumerate(names):
        left = (time.monotonic() - start) / max(done, 1) * (len(names) - done)
        _print_once(f"\n[{done + 1} of {len(names)}{f', about {left:.0f} s left' if done else ''}]")
        wrong += _print_table(name, options)
    if "codecs" in options.collective:
        if jaxcoll.rank() == 0:
            _print_once(codecs.table(max(options.sizes), options.trials))
        jaxcoll.barrier()
    if wrong:
        _print_once(f"jaxcoll: {wrong} elements differ from jax.lax's. Please report this.")
    return int(wrong > 0)


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "jaxcoll bench",
        description="Times collectives beside their equivalents in jax.lax, and checks them.",
    )
    cases = CASES | ROOTED_CASES
    tables = [*cases, "codecs"]
    compressed = [name for name, case in cases.items() if case.compresses]
    add = parser.add_argument
    add("-np", type=_positive, default=2, help="processes, unless a launcher started it (2)")
    add("--devices", type=_positive, help="CPU devices in each process (1)")
    add(
        "--collective",
        nargs="+",
        choices=tables,
        metavar="NAME",
        help=f"any of {', '.join(tables)} (all, or all that take --compression)",
    )
    add("--sizes", type=parse_sizes, default="1K,64K,1M,16M", help="in bytes (%(default)s)")
    add("--dtype", choices=_DTYPES, default="float32", help="of the arrays (%(default)s)")
    add(
        "--compression",
        choices=_CODECS,
        help="time the calls with this codec, beside exact ones, and show their relative error on "
        "Gaussian values. Sizes and bandwidths count the arrays' own bytes.",
    )
    add("--per-dispatch", action="store_true", help="one call in each dispatch, not a jitted loop")
    add("--trials", type=_positive, default=7, help="of which the median is shown (%(default)s)")
    add("--tune", action="store_true", help="find the best algorithm and size of bucket instead")
    options = parser.parse_args(argv)

    options.collective = options.collective or (compressed if options.compression else tables)
    if options.compression:
        if options.tune:
            parser.error("--compression does not go with --tune, which tries exact algorithms.")
        if options.dtype.startswith("int"):
            parser.error(f"--compression leaves {options.dtype} exact. Pass a floating --dtype.")
        if others := [name for name in options.collective if name not in (*compressed, "codecs")]:
            parser.error(
                f"{others[0]} takes no --compression. Choose from {', '.join(compressed)}."
            )
    return options


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def parse_sizes(text: str) -> list[int]:
    matches = [
        re.fullmatch(r"([1-9]\d*)([KMG]?)(?:I?B)?", s.strip()) for s in text.upper().split(",")
    ]
    if not all(matches):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of sizes, such as 512,4K,16M")
    return [int(match[1]) * _UNITS[match[2]] for match in matches if match]


def _print_table(name: str, options: argparse.Namespace) -> int:
    """Returns the number of wrong elements."""
    case, codec = (CASES | ROOTED_CASES)[name], options.compression
    setup = rows.Setup(case, jnp.dtype(options.dtype), codec, options.per_dispatch, options.trials)
    style = "one call in each dispatch" if options.per_dispatch else "in a jitted loop"
    _print_once(
        f"{name}, {options.dtype}{f' as {codec}' if codec else ''}, "
        f"{'outside jit' if setup.is_eager else style}; {jaxcoll.size()} processes x "
        f"{len(setup.mesh.local_devices)} devices; {_describe_engine()}"
    )
    line = (_ROW + _EXACT_COLUMNS if codec else _ROW).format
    times, units = ("algbw", "busbw", ""), ("us", "GB/s", "GB/s")
    _print_once(line("", "jaxcoll", *times, "jax.lax", *times, "exact", ""))
    _print_once(
        line("bytes", *units, "error" if codec else "wrong", *units, "speed-up", "us", "speed-up")
    )

    def columns(size: int, seconds: float) -> list[Any]:
        bandwidth = size / seconds / 1e9
        bus = bandwidth * case.bus_factor(setup.mesh.size)
        return [f"{seconds * 1e6:.2f}", f"{bandwidth:.3f}", f"{bus:.3f}"]

    wrong = 0
    for size in options.sizes:
        row = rows.measure(setup, size)
        ours, reference = columns(row.bytes, row.ours), columns(row.bytes, row.reference)
        error = f"{row.error:.1e}" if codec else int(row.error)
        exact = [f"{row.exact * 1e6:.2f}", f"{row.exact / row.ours:.1f}x"] if row.exact else []
        speed_up = f"{row.reference / row.ours:.1f}x"
        _print_once(line(row.bytes, *ours, error, *reference, speed_up, *exact))
        wrong += 0 if codec else int(row.error)
    return wrong


def _describe_engine() -> str:
    name = jaxcoll.engine()
    kernels = f" with {_native.instruction_set}" if name in ("shm", "net") else ""
    return f"the {name} engine{kernels}"


def _print_once(text: str) -> None:
    if jaxcoll.rank() == 0:
        print(text, flush=True)
