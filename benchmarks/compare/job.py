"""What every benchmark's job shares: its options, and where its rows go."""

import argparse
import json
from typing import Any

import jaxcoll

PEERS = ("Open MPI", "MPICH", "mpi4jax", "XLA's MPI", "Gloo", "torch")
STYLES = {
    "loop": "in a jitted loop",
    "dispatch": "one call in each dispatch",
    "donated": "one call in each dispatch, with a donated input",
}


def make_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=[])
    parser.add_argument("--trials", type=int, default=5, help="of which the median counts")
    parser.add_argument("--rows", help="a file to which each result is added, as a line of JSON")
    return parser


def report(
    options: argparse.Namespace,
    progress: str = "",
    details: dict[str, Any] | None = None,
    /,
    **row: Any,
) -> None:
    """Prints the row after `progress`, and saves it with the `details`."""
    if jaxcoll.rank() != 0:
        return
    row = {"ranks": jaxcoll.size(), **row}
    fields = (f"{name}={_short(value)}" for name, value in row.items())
    print("  ".join([progress, *fields]).lstrip(), flush=True)
    if options.rows:
        with open(options.rows, "a") as file:
            print(json.dumps(row | (details or {})), file=file)


def _short(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}: {_short(each)}" for name, each in value.items()) + "}"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def check(who: str, is_right: bool) -> None:
    if not jaxcoll.allreduce(bool(is_right), op="min"):
        raise SystemExit(f"compare: {who} gave a wrong result.")
