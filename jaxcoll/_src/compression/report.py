"""What each codec would do to a tree of gradients."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcoll._src.base.errors import UsageError
from jaxcoll._src.compression import choice, wire
from jaxcoll._src.compression.codec import Codec
from jaxcoll._src.compression.formats import BlockCodec


class Row(NamedTuple):
    bytes: int  # The size of the whole tree, encoded once.
    ratio: float  # How many times fewer that is than the tree's own bytes.
    error: float  # The relative L2 error of the whole tree, encoded once.
    leaf_errors: dict[str, float]  # The same for each leaf, by its path.


class Report(dict[str, Row]):
    """A Row for each choice of compression. It prints as a table."""

    def __str__(self) -> str:
        width = max(map(len, ["codec", *self]))
        lines = [f"{'codec':<{width}} {'bytes':>13} {'ratio':>7} {'error':>9}   worst leaf"]
        for name, row in self.items():
            path = max(row.leaf_errors, key=row.leaf_errors.__getitem__)
            lines.append(
                f"{name:<{width}} {row.bytes:>13,} {row.ratio:>6.1f}x {row.error:>9.2g}   "
                f"{row.leaf_errors[path]:.2g} {path}".rstrip()
            )
        return "\n".join(lines)


def report(gradients: Any, choices: Mapping[str, Any] | Iterable[Any] | None = None) -> Report:
    """Measures each codec's bytes and error on your own gradients. Print the result.

    Call it outside `jit`. It communicates nothing, so one rank may call it alone. The error is
    that of encoding once, without error feedback; an allreduce among more than two encodes twice.

    Args:
      gradients: A pytree of arrays that this process can read whole.
      choices: A list of values of `compression`, or a dict that names them. By default, every
        codec with its default parameters.

    Returns:
      A dict that prints as a table. For each choice it has a row with the fields `bytes`, `ratio`,
      `error` (the relative L2 error) and `leaf_errors` (the same for each leaf's path).
    """
    leaves = {
        jax.tree_util.keystr(path): _read(jax.tree_util.keystr(path), leaf)
        for path, leaf in jax.tree.leaves_with_path(gradients)
    }
    exact_bytes = sum(leaf.nbytes for leaf in leaves.values())
    if exact_bytes == 0:
        raise UsageError("report got no values. Pass a pytree of gradients.")
    norms = {path: _norm(leaf) for path, leaf in leaves.items()}

    rows = Report()
    for name, compression in _name(choices).items():
        codecs = choice.codecs("report", gradients, compression, stateful=True)
        sizes, losses = zip(*map(_measure, codecs, leaves.values()), strict=True)
        rows[name] = Row(
            sum(sizes),
            exact_bytes / sum(sizes),
            _relative(math.hypot(*losses), math.hypot(*norms.values())),
            {path: _relative(loss, norms[path]) for path, loss in zip(leaves, losses, strict=True)},
        )
    return rows


def _name(choices: Any) -> Mapping[str, Any]:
    if isinstance(choices, Mapping):
        return choices
    if choices is None:
        return choice.BY_NAME
    listed = choices if isinstance(choices, list | tuple) else [choices]
    return {getattr(each, "__name__", str(each)): each for each in listed}


def _read(path: str, leaf: Any) -> np.ndarray:
    if isinstance(leaf, jax.core.Tracer):
        raise UsageError("report needs values, but is under jit or grad. Call it outside them.")
    if isinstance(leaf, jax.Array) and not (leaf.is_fully_addressable or leaf.is_fully_replicated):
        raise UsageError(
            f"report cannot read gradients{path}, which is split over several processes. Pass "
            "this process's part: leaf.addressable_data(0)."
        )
    values = np.asarray(leaf)
    if not jnp.issubdtype(values.dtype, jnp.number) or not np.isfinite(values).all():
        raise UsageError(
            f"report got gradients{path}, which is not all finite numbers. Pass the gradients of "
            "a step that did not overflow."
        )
    return values


def _measure(codec: Codec | None, leaf: np.ndarray) -> tuple[int, float]:
    """The leaf's bytes on the wire, and the norm of what it loses."""
    if codec is None:
        return leaf.nbytes, 0.0
    decoded = np.asarray(_round_trip(codec, leaf.astype(np.float32)), np.float64)
    return codec._wire_bytes(leaf.shape), _norm(decoded - leaf.astype(np.float64))


@jax.jit(static_argnums=0)
def _round_trip(codec: Any, x: jax.Array) -> jax.Array:
    if isinstance(codec, BlockCodec):
        return wire.round_trip(codec, x, x.size, 0)
    return codec._round_trip(x)


def _norm(values: np.ndarray) -> float:
    return float(np.linalg.norm(abs(values).astype(np.float64).ravel()))


def _relative(loss: float, norm: float) -> float:
    return loss / norm if norm else 0.0
