"""Collectives of small Python values between processes."""

import json
from typing import Any

import numpy as np

from jaxcoll._src.base.errors import UsageError
from jaxcoll._src.compat import tracing
from jaxcoll._src.core import user_call
from jaxcoll._src.core.participants import Groups, resolve
from jaxcoll._src.core.process_group import Group
from jaxcoll._src.ops import plain_data
from jaxcoll._src.ops.gather import allgather
from jaxcoll._src.ops.keywords import suggests_keywords
from jaxcoll._src.ops.permute import broadcast
from jaxcoll._src.ops.reduce import allreduce
from jaxcoll._src.ops.trees import Tree
from jaxcoll._src.runtime import world

_MIN_MESSAGE_BYTES, _MAX_MESSAGE_BYTES = 1 << 10, 1 << 30


@suggests_keywords
def broadcast_object(
    value: Tree, *, root: int = 0, axis_index_groups: Groups = None, group: Group | None = None
) -> Tree:
    """Gives every process a copy of the `value` of `root`. Every process calls it, outside `jit`.

    Nothing is pickled, so a message cannot make its reader run code. Any type that is not listed,
    even a subclass, is an error: send `vars(options)` or `dataclasses.asdict(config)`.

    Args:
      value: None, a number, a string, bytes, a path, an array of numbers, or a list, tuple, set or
        dict of those. Arrays arrive as NumPy arrays. Only the root's is looked at.
      root: The process whose value all get. With groups, its place in each group.
      axis_index_groups: Lists of ranks that broadcast among themselves.
      group: As in `allreduce`.
    """
    caller = "broadcast_object"
    check_eager(caller)
    who = resolve(caller, None, axis_index_groups, group)
    with user_call.describe(caller, who, arguments=f"root {root}"):
        message = _write(value if who.index_in_group() == root else None, group)
        return _read(
            caller, broadcast(message, root=root, axis_index_groups=axis_index_groups, group=group)
        )


@suggests_keywords
def allgather_object(
    value: Tree, *, axis_index_groups: Groups = None, group: Group | None = None
) -> list[Tree]:
    """Gives every process a list of everyone's `value`. Every process calls it, outside `jit`.

    Args:
      value: As in `broadcast_object`.
      axis_index_groups: Lists of ranks that gather among themselves.
      group: As in `allreduce`.
    """
    caller = "allgather_object"
    check_eager(caller)
    with user_call.describe(caller, resolve(caller, None, axis_index_groups, group)):
        messages = allgather(_write(value, group), axis_index_groups=axis_index_groups, group=group)
    return [_read(caller, message) for message in np.asarray(messages)]


def check_eager(caller: str) -> None:
    if not tracing.is_eager():
        raise UsageError(
            f"{caller} works on values, but is under jit or another of JAX's transformations, "
            "which have none yet. Call it outside."
        )


def _write(value: Any, group: Group | None) -> np.ndarray:
    """Serialises `value`. If it cannot, it sends the error instead, so that no rank hangs."""
    try:
        text = json.dumps({"value": plain_data.to_json(value)})
        if len(text) > _MAX_MESSAGE_BYTES:
            raise TypeError("more than 1 GiB")
    except (TypeError, ValueError, RecursionError) as error:
        what = "a value that holds itself" if isinstance(error, RecursionError) else error
        text = json.dumps({"refused": f"{what} on rank {world.rank()}"})
    # Pad to a power of two, because each new length compiles a program. JSON ignores the spaces.
    length = max(_MIN_MESSAGE_BYTES, 1 << (len(text) - 1).bit_length())
    longest = int(allreduce(np.int32(length), op="max", group=group))
    world.check_engines()
    return np.frombuffer(text.encode().ljust(longest), np.uint8)


def _read(caller: str, message: Any) -> Any:
    text = np.asarray(message).tobytes()
    world.check_engines()
    content = json.loads(text)
    if "refused" in content:
        raise UsageError(
            f"{caller} got {content['refused']}. It carries only {plain_data.SUPPORTED}. Convert "
            "others first, as with vars() or dataclasses.asdict()."
        )
    return plain_data.from_json(content["value"])
