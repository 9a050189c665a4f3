"""`jaxcoll plan`: what a gradient's allreduce would cost on a cluster, by the engine's model."""

import argparse
import functools
import math
import re
import timeit
from collections.abc import Callable, Iterator

import numpy as np

from jaxcoll import _native
from jaxcoll._src.base import config
from jaxcoll._src.base.units import show_bytes, show_seconds
from jaxcoll._src.compression.choice import BY_NAME
from jaxcoll._src.compression.formats import BlockCodec
from jaxcoll._src.core import buckets

_ROW = "{:<24}{:>10}{:>13}{:>13}{:>18}   {}"
_EXACT = (1.0, 0.0, 0.0)
# An element's bytes. And how many times as long a sum of several travels: as it is, and packed by
# the hierarchy, as tests/native/packed_sums_test.cc finds for eight Gaussian terms.
_DTYPES = {"float32": (4, 1.0, 1.0), "bfloat16": (2, 2.0, 1.16), "float16": (2, 2.0, 1.44)}
_LEGEND = """
This is a model of CPUs on the net engine, with a core for each rank. It does not describe GPUs,
whose calls NCCL routes.

(auto)       the default. It goes by the sizes, and assumes links of 10gbit and a latency of 20us.
waits        how often a step waits for a message to cross the network, one after another
from a host  what the busiest host sends over its link in a step
from a rack  what the busiest rack sends over its uplink in a step
time         of a step's calls, if nothing else uses the network or the cores
limited by   what takes the longest: latency, a host's link, a rack's uplink, or a core's work"""
_PACKED = """
The exact hierarchical row is an estimate: it packs sums of {} without loss, so its bytes
depend on the values."""
_MAX_RANKS = 10**7
_COUNTS = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}
_RATES = {"kbit": 1e3 / 8, "mbit": 1e6 / 8, "gbit": 1e9 / 8, "tbit": 1e12 / 8}
_TIMES = {"us": 1e-6, "ms": 1e-3, "s": 1}

Costs = tuple[float, float, float]


def main(argv: list[str]) -> int:
    options = _parse(argv)
    in_a_rack = options.ranks_per_host * options.hosts_per_rack
    layout = (options.ranks, options.ranks_per_host, in_a_rack)
    uplink = options.link * options.hosts_per_rack / options.oversubscription
    itemsize, wide, packed = _DTYPES[options.dtype]
    size = itemsize * options.parameters
    bucket = config.settings().bucket_bytes or buckets.BYTES_BETWEEN_HOSTS
    calls = min(options.leaves, math.ceil(size / bucket))

    def row(name: str, scheme: int, size: int, codec: Costs = _EXACT, partial: float = 1) -> str:
        network = (options.link, uplink, options.latency)
        *of_a_call, limit = _native.predict_allreduce(
            scheme, size / calls, layout, network, codec, partial
        )
        steps, host, rack, seconds = (calls * each for each in of_a_call)
        sent = show_bytes(host), show_bytes(rack) if rack else "-"
        return _ROW.format(name, f"{steps:,.0f}", *sent, show_seconds(seconds), limit)

    hosts = options.ranks // options.ranks_per_host
    print(f"{show_bytes(size)} of {options.dtype} gradients in {calls:,} call(s) a step")
    print(f"ranks: {options.ranks:,}, hosts: {hosts:,}, racks: {options.ranks // in_a_rack:,}\n")
    print(_ROW.format("", "waits", "from a host", "from a rack", "time", "limited by"))
    chosen = _native.choose_allreduce(size / calls, layout, (wide - 1) * size / calls)
    hierarchical = _native.schemes.index("hierarchical")
    for scheme, name in enumerate(_native.schemes):
        title = f"{name} (auto)" if scheme == chosen else name
        print(row(title, scheme, size, partial=packed if scheme == hierarchical else wide))
    for name, costs in _measure_codecs():  # Until it is encoded, any dtype travels as float32.
        print(row(f"hierarchical, {name}", hierarchical, 4 * options.parameters, costs))
    print(_LEGEND)
    if packed > 1 and (options.ranks_per_host > 1 or 1 < in_a_rack < options.ranks):
        print(_PACKED.format(options.dtype))
    return 0


def _measure_codecs() -> Iterator[tuple[str, Costs]]:
    """For a byte of float32: the bytes sent, and this core's seconds to encode and to decode."""
    values = np.random.default_rng(0).standard_normal(2**20, np.float32)
    output = values.copy()
    for name, codec in BY_NAME.items():
        if isinstance(codec, BlockCodec):
            wire = np.ones(codec._wire_bytes(values.shape), np.uint8)
            encode, decode = (
                functools.partial(kernel, codec._number, codec.block_size, array, wire)
                for kernel, array in ((_native.encode, values), (_native.decode, output))
            )
            encoding, decoding = (min(timeit.repeat(each, number=1)) for each in (encode, decode))
            size = values.nbytes
            yield name, (wire.nbytes / size, encoding / size, decoding / size)


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "jaxcoll plan",
        description="Predicts the bytes and the time of one step's allreduce between CPUs, for "
        "each exact algorithm and each block codec.",
    )
    count = _quantity(_COUNTS, "a count, such as 64, 124M or 175B", whole=True)
    rate = _quantity(_RATES, "a rate, such as 10gbit")
    add = parser.add_argument
    add("--parameters", type=count, required=True, help="of the model, such as 124M or 175B")
    add("--leaves", type=count, default=1000, help="the arrays that they are in (%(default)s)")
    add("--dtype", choices=_DTYPES, default="float32", help="of the gradients (%(default)s)")
    add("-np", "--ranks", type=count, required=True, help="the participants in all")
    add("--ranks-per-host", type=count, default=1, help="those that share a link (%(default)s)")
    add("--hosts-per-rack", type=count, help="those that share an uplink (all, in one rack)")
    add("--link", type=rate, default="10gbit", help="of each host (%(default)s)")
    add(
        "--oversubscription",
        type=_quantity({"": 1}, "a number, such as 4"),
        default=1,
        help="a rack's hosts' links together, over its uplink (%(default)s)",
    )
    time = _quantity(_TIMES, "a time, such as 50us")
    add("--latency", type=time, default="20us", help="of a message, one way (%(default)s)")
    options = parser.parse_args(argv)

    hosts, spare = divmod(options.ranks, options.ranks_per_host)
    if spare or hosts < 2 or options.ranks > _MAX_RANKS:
        parser.error(
            f"--ranks must fill two or more hosts of {options.ranks_per_host}, and be at most "
            f"{_MAX_RANKS:,}. For one host, run jaxcoll bench."
        )
    options.hosts_per_rack = options.hosts_per_rack or hosts
    if hosts % options.hosts_per_rack:
        parser.error(f"{hosts} hosts do not fill racks of {options.hosts_per_rack}. Round them.")
    return options


def _quantity(units: dict[str, float], what: str, whole: bool = False) -> Callable[[str], float]:
    def parse(text: str) -> float:
        plain = text.lower().replace("_", "").removesuffix("/s")
        match = re.fullmatch(r"(\d{1,18}(?:\.\d*)?(?:e\d\d?)?) ?([a-z]*)", plain)
        value = float(match[1]) * units[match[2]] if match and match[2] in units else 0
        if value <= 0 or (whole and not math.isclose(value, round(value))):
            raise argparse.ArgumentTypeError(f"{text!r} is not {what}")
        return round(value) if whole else value

    return parse
