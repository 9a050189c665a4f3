"""What `alltoall_ragged` does with the rows that a receiver has no room for."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxcoll._src.base.errors import UsageError
from jaxcoll._src.core.call_spec import Leaves
from jaxcoll._src.core.lengths import RECEIVED, SENT, TOO_MANY, TOTAL_RECEIVED, TOTAL_SENT, join
from jaxcoll._src.lowering import padding
from jaxcoll._src.ops import trees
from jaxcoll._src.ops.trees import Tree


class Dropped(NamedTuple):
    """What `alltoall_ragged(..., overflow="drop")` left out.

    Later senders lose their rows first, and each its last ones. A dropped row is never sent, and
    its gradient is zero.

    Attributes:
      mask: For each row of `x`, whether it was dropped.
      outgoing: For each receiver, how many of this participant's rows it dropped.
      incoming: For each sender, how many of its rows did not fit here.
    """

    mask: jax.Array  # bool[rows of x]
    outgoing: jax.Array  # int32[N]
    incoming: jax.Array  # int32[N]

    def restore(self, returned: Tree) -> Tree:
        """Puts rows that have made the return trip where they were in `x`, with zeros if dropped.

        Args:
          returned: The rows of `alltoall_ragged(y, counts, ..., capacity=len(x))`.
        """
        leaves, structure = trees.flatten_arrays("restore", "returned", returned)
        if wrong := [jnp.shape(x) for x in leaves if jnp.shape(x)[:1] != self.mask.shape]:
            rows = self.mask.shape[-1]
            raise UsageError(
                f"restore got a leaf of the shape {wrong[0]}, but {rows} rows were given to "
                f"alltoall_ragged. Send them back with capacity={rows}."
            )
        restored = trees.with_keys_as_data(leaves, functools.partial(_reopen_gaps, self.mask))
        return structure.unflatten(restored)


jax.export.register_namedtuple_serialization(Dropped, serialized_name="jaxcoll.Dropped")


@jax.jit(static_argnums=1)
def count_kept(lengths: Any, capacity: int) -> jax.Array:
    """By sender: how many of its rows are among the first `capacity` that arrive here."""
    limit = np.uint32(min(capacity, TOO_MANY - 1))
    # The sums stop at the limit, so they cannot wrap round.
    ends = lax.associative_scan(
        lambda a, b: jnp.minimum(a + b, limit),
        jnp.minimum(lengths[RECEIVED].astype(np.uint32), limit),
    ).astype(np.int32)
    return jnp.diff(ends, prepend=np.int32(0))


@jax.jit(static_argnums=(3, 4))
def fit(
    lengths: Any, sent: Any, received: Any, rows: int, capacity: int
) -> tuple[jax.Array, Dropped]:
    """Cuts the lengths down to those that `count_kept` has given, here and on the receivers.

    The totals of what was to be sent stay as they are, for the exchange to refuse a bad one.
    """
    row = jnp.arange(rows, dtype=np.int32)
    own_ends = jnp.cumsum(lengths[SENT], dtype=np.int32)
    lost = lengths[SENT] - sent
    first_lost = (own_ends - lost).at[padding.find_runs(own_ends, row)]
    mask = row >= first_lost.get(mode="fill", fill_value=rows)
    arriving = jnp.minimum(lengths[TOTAL_RECEIVED], min(capacity, TOO_MANY - 1))
    kept = join(sent, received, lengths[TOTAL_SENT], arriving)
    return kept, Dropped(mask, lost, lengths[RECEIVED] - received)


def close_gaps(dropped: Dropped, leaves: Leaves) -> Leaves:
    """Packs the rows that are still to be sent."""
    return trees.with_keys_as_data(leaves, functools.partial(_close_gaps, dropped.mask))


@jax.jit
def _close_gaps(mask: jax.Array, leaves: Leaves) -> Leaves:
    (kept,) = jnp.nonzero(~mask, size=len(mask), fill_value=len(mask))
    return [padding.take(leaf, kept) for leaf in leaves]


@jax.jit
def _reopen_gaps(mask: jax.Array, leaves: Leaves) -> Leaves:
    places = jnp.where(mask, len(mask), jnp.cumsum(~mask, dtype=np.int32) - 1)
    return [padding.take(leaf, places) for leaf in leaves]
