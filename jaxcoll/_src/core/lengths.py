"""The lengths that steer an `alltoall_ragged`, as xla_ffi/core/ragged.h reads them.

They are int32[2, 2, N]. The first two rows are this participant's own. The totals are the same on
all of a group, so all come to the same verdict on them.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

SENT = 0, 0  # By receiver: the rows that this participant sends it.
RECEIVED = 0, 1  # By sender: the rows that this participant gets from it.
TOTAL_SENT = 1, 0  # By participant: the `total` of its SENT, or more if some are dropped.
TOTAL_RECEIVED = 1, 1  # Likewise.

TOO_MANY = np.iinfo(np.int32).max


def join(sent: Any, received: Any, total_sent: Any, total_received: Any) -> Any:
    return jnp.concatenate([sent, received, total_sent, total_received]).reshape(2, 2, -1)


def total(lengths: Any, axis: int = 0) -> Any:
    """Their sum, which stops at TOO_MANY. If any is negative, the least."""

    def add(a: Any, b: Any) -> Any:
        least = lax.min(a, b)
        return jnp.where(least < 0, least, a + lax.min(b, TOO_MANY - a))

    return lax.reduce(lengths, np.int32(0), add, (axis,))


def reverse(lengths: Any) -> Any:
    """Those of the exchange that sends every row back."""
    return lengths[:, ::-1]


def from_all_to_each(each: Any, index: Any) -> Any:
    """Those of an exchange in which everyone sends participant `i` `each[i]` rows."""
    own, sent = (jnp.broadcast_to(x, each.shape) for x in (each[index], total(each)))
    return join(each, own, sent, each * len(each))
