"""Finds copies of a value that have drifted apart."""

import collections
import hashlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcoll._src.base.differences import dissenters
from jaxcoll._src.base.errors import JobError, tag
from jaxcoll._src.base.naming import name_ranks
from jaxcoll._src.compat import tracing
from jaxcoll._src.core import user_call
from jaxcoll._src.core.participants import resolve
from jaxcoll._src.core.process_group import Group
from jaxcoll._src.ops import trees
from jaxcoll._src.ops.keywords import suggests_keywords
from jaxcoll._src.ops.objects import allgather_object, check_eager
from jaxcoll._src.runtime import world

_WHOLE = ""


class _Copy(NamedTuple):
    part: str  # Which slice of the leaf this is.
    digest: str
    device: int | None  # Its id, if the process has several copies to tell apart.


@suggests_keywords
def check_replicas(tree: Any, *, group: Group | None = None) -> None:
    """Checks that all copies of each leaf have the same bits. Every process calls it, outside jit.

    It compares the processes with each other, and the devices that hold the same part of an array.
    Only digests travel, but every array is read on the host, so call it now and then, as before a
    checkpoint.

    Args:
      tree: A pytree, without what is meant to differ, such as residuals. A leaf that is no array,
        number or string is compared by its type.
      group: Only its members call it, and are compared.

    Raises:
      RuntimeError: On every process, naming each leaf and rank that differs from the majority.
    """
    check_eager("check_replicas")
    who = resolve("check_replicas", None, group=group)
    with tracing.outside_mesh():
        own = {
            f"tree{jax.tree_util.keystr(path)}": _summarise(leaf)
            for path, leaf in jax.tree.leaves_with_path(tree)
        }
    with user_call.describe("check_replicas"):
        reports = {who.rank_of(i): r for i, r in enumerate(allgather_object(own, group=group))}
    paths = dict.fromkeys(path for report in reports.values() for path in report)
    found = {
        path: _compare({rank: r.get(path, ("missing", [])) for rank, r in reports.items()})
        for path in paths
    }
    lines = [f"  {path}: {difference}\n" for path, (difference, _) in found.items() if difference]
    if lines:
        raise JobError(
            f"check_replicas found that {len(lines)} of {len(paths)} leaves differ.\n"
            f"{''.join(lines)}Start from one rank's values with broadcast or replicate, and "
            "update them only with values that have been reduced over all ranks."
            + tag("mismatch", (rank for _, ranks in found.values() for rank in ranks))
        )


def _summarise(leaf: Any) -> tuple[str, list[tuple[Any, ...]]]:
    """The leaf's type, and this process's copies as plain tuples."""
    if isinstance(leaf, jax.Array):
        data = jax.random.key_data(leaf) if trees.is_key(leaf) else leaf
        return _describe(leaf), [tuple(copy) for copy in _copies(data)]
    if isinstance(leaf, np.ndarray | np.generic) and not leaf.dtype.hasobject:
        return _describe(leaf), [(_WHOLE, _digest(leaf), None)]
    has_value = isinstance(leaf, int | float | complex | str | bytes)
    return type(leaf).__name__, [(_WHOLE, _digest(ascii(leaf)), None)] if has_value else []


def _copies(array: jax.Array) -> Iterator[_Copy]:
    shards = array.addressable_shards
    for shard in shards:
        part = _WHOLE if shard.data.shape == array.shape else str(shard.index)
        yield _Copy(part, _digest(shard.data), shard.device.id if len(shards) > 1 else None)
    if array.is_fully_addressable and not array.is_fully_replicated:
        yield _Copy(_WHOLE, _digest(array), None)  # Another process may have split it otherwise.


def _describe(array: Any) -> str:
    return f"{array.dtype}{list(array.shape)}"


def _digest(array: Any) -> str:
    as_bytes = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return hashlib.sha256(as_bytes.data).hexdigest()[:32]


def _compare(summaries: dict[int, tuple[str, list[tuple[Any, ...]]]]) -> tuple[str, list[int]]:
    """Says how one leaf differs between the ranks, if it does, and who is at fault."""
    hosts = world.job().hosts
    types = [kind for kind, _ in summaries.values()]
    if len(set(types)) > 1:
        holders = {
            kind: [rank for rank, (its, _) in summaries.items() if its == kind]
            for kind, _ in collections.Counter(types).most_common()
        }
        text = "; ".join(f"{kind} on {name_ranks(ranks, hosts)}" for kind, ranks in holders.items())
        return text, dissenters(holders.values())

    copies = [(rank, _Copy(*copy)) for rank, (_, own) in summaries.items() for copy in own]
    votes: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for _, copy in copies:
        votes[copy.part][copy.digest] += 1
    # The first member wins a tie.
    odd = [(r, copy) for r, copy in copies if copy.digest != votes[copy.part].most_common(1)[0][0]]
    if not odd:
        return "", []
    devices = [copy.device for _, copy in odd if copy.device is not None]
    where = f", in the devices with the ids {devices!s:.200}" if devices else ""
    ranks = sorted({rank for rank, _ in odd})
    return f"other values on {name_ranks(ranks, hosts)}{where}", ranks
