"""Arrays of every process's row, of which each process holds only its own."""

from typing import Any

import jax
import numpy as np

from jaxcoll._src.backends.xla.process_mode import rows_by_process
from jaxcoll._src.base.errors import UsageError
from jaxcoll._src.core.participants import Participants


def spread(own_rows: list[Any], who: Participants) -> list[jax.Array]:
    """Nothing is sent. The rows are copied, since the next step may donate them."""
    sharding = rows_by_process(who)
    return [
        jax.make_array_from_single_device_arrays(
            (who.count, *row.shape[1:]),
            sharding,
            [jax.device_put(row, jax.local_devices()[0], may_alias=False)],
        )
        for row in own_rows
    ]


def take_row(rows: Any, index: int) -> Any:
    """`rows[index][None]`, where each process may want another row of one array."""
    if not isinstance(rows, jax.Array) or rows.is_fully_addressable:
        return rows[np.array([index])]  # A copy: a view would keep all the rows in memory.
    for shard in rows.addressable_shards:
        held = range(len(rows))[shard.index[0]]
        if index in held and shard.data.shape[1:] == rows.shape[1:]:
            return shard.data[index - held.start][None]
    raise UsageError(
        f"resize_state got rows that are sharded so that this process does not hold row {index}. "
        "Restore them with the result of gather_state as the target, or into NumPy arrays."
    )
