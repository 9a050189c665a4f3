"""A state as a description in JSON and a list of arrays, and back. Reading one runs no code.

Lists, tuples and dicts are built as the donor has them, so they may have grown since the start.
The receiver's own state supplies the other nodes, the functions, and the arrays' devices.
"""

import math
import zlib
from collections.abc import Container, Iterator
from typing import Any

import jax
import numpy as np

from jaxcoll._src.base.errors import UsageError
from jaxcoll._src.compat import tracing
from jaxcoll._src.ops import plain_data, trees
from jaxcoll._src.training.elastic_state import leaves

# An optimiser's state is a node with these two fields. It is found by its keys and not by its type,
# because `nnx.state` and checkpoint libraries turn it into a plain mapping.
_FORMAT, _RESIDUALS = "format", "residuals"
_SUMS, _MICRO_STEP = "sums", "micro_step"  # Fields of the state of `accumulate`.
_SHARED, _STEPS = "shared", "steps"  # And of that of `local_steps`.
_ALIGNMENT = 64  # JAX takes such memory without a copy.
_MISSING = object()


def describe(state: Any, originals: Container[int], keep_residuals: bool) -> tuple[Any, list[Any]]:
    """The description, and the arrays that must travel.

    `originals` has the ids of the objects that the state began with. The program may have other
    references to those that it still holds, so the receiver fills its own in place.
    """
    arrays: list[Any] = []

    def visit(node: Any, path: str, is_sent: bool) -> Any:
        if leaves.is_value(node):
            return {"value": plain_data.to_json(node)}
        place = {"in_place": id(node) in originals}
        if (children := _children(node)) is None:
            return place | _describe_leaf(node, arrays, path, is_sent)
        unsent = _RESIDUALS if _is_optimiser(children, _RESIDUALS) else None
        return place | {
            "node": type(node).__name__,
            "keys": plain_data.to_json(list(node)) if _is_plain_dict(node) else None,
            "children": {
                key: visit(child, f"{path}.{key}", is_sent and key != unsent)
                for key, child in children.items()
            },
            "checksum": _checksum_of_residuals(children) if unsent and keep_residuals else None,
            "keeps_sums": keep_residuals and _is_optimiser(children, _SUMS),
        }

    return visit(state, "state", True), arrays


def aligned_bytes(size: int) -> np.ndarray:
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size]


def allocate(description: Any) -> Iterator[np.ndarray]:
    """Empty arrays like those that `describe` has listed."""
    if description.get("is_sent"):
        dtype, shape = np.dtype(description["dtype"]), description["shape"]
        yield aligned_bytes(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)
    for child in description.get("children", {}).values():
        yield from allocate(child)


def build(
    description: Any,
    arrays: Iterator[np.ndarray],
    own: Any,
    path: str = "state",
    is_in_model: bool = False,
) -> Any:
    """The donor's state, from the `arrays` of `allocate`. `own` is the receiver's."""
    if "value" in description:
        return plain_data.from_json(description["value"])
    if "node" not in description:
        return _build_leaf(description, arrays, own, path)
    children, described = _children(own) or {}, description["children"]
    is_model = leaves.is_model(own) and not is_in_model
    built = {
        key: build(
            each, arrays, children.get(key, _MISSING), f"{path}.{key}", is_model or is_in_model
        )
        for key, each in described.items()
    }
    # If all have restored one worker's checkpoint, its residuals must still count only once.
    theirs = description["checksum"]
    if (
        theirs is not None
        and _is_optimiser(children, _RESIDUALS)
        and _checksum_of_residuals(children) != theirs
    ):
        built[_RESIDUALS] = children[_RESIDUALS]
    if (
        description["keeps_sums"]
        and _is_optimiser(children, _SUMS)
        and checksum(children[_MICRO_STEP]) == checksum(built[_MICRO_STEP])
    ):
        built[_SUMS] = children[_SUMS]
    if description["keys"] is not None:
        return dict(zip(plain_data.from_json(description["keys"]), built.values(), strict=True))
    if kind := {"list": list, "tuple": tuple}.get(description["node"]):
        return kind(built.values())
    if type(own).__name__ != description["node"] or list(children) != list(described):
        raise _differs(path, f"a {description['node']} of {', '.join(described):.200}")
    node = _flatten_one_level(own)[1].unflatten(built.values())
    return leaves.update_model(own, node, in_place=description["in_place"]) if is_model else node


def progress(state: Any) -> dict[str, list[int]]:
    """Checksums of the shared models of `local_steps`, and of the residuals, where in use."""
    found: dict[str, list[int]] = {_SHARED: [], _RESIDUALS: []}

    def visit(node: Any) -> None:
        children = _children(node) or {}
        if _is_optimiser(children, _SHARED) and _is_in_use(children[_STEPS]):
            found[_SHARED].append(checksum([children[_STEPS], children[_SHARED]]))
        if _is_optimiser(children, _RESIDUALS) and _is_in_use(children[_RESIDUALS]):
            found[_RESIDUALS].append(_checksum_of_residuals(children))
        for child in children.values():
            visit(child)

    visit(state)
    return found


def has_own_model(state: Any, theirs: dict[str, list[int]]) -> bool:
    """Whether it is another worker's part of the run of `local_steps` whose `progress` is given."""
    if not theirs[_SHARED]:
        return False
    own = progress(state)
    return own[_SHARED] == theirs[_SHARED] and set(own[_RESIDUALS]).isdisjoint(theirs[_RESIDUALS])


def on_host(array: Any) -> np.ndarray:
    """The bytes of an array that `describe` has listed."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def checksum(tree: Any) -> int:
    crc = 0
    for leaf in jax.tree.leaves(tree):
        crc = zlib.crc32(on_host(leaf).data, crc)
    return crc


def _describe_leaf(leaf: Any, arrays: list[Any], path: str, is_sent: bool) -> Any:
    if leaves.is_function(leaf):
        return {"function": True}
    if isinstance(leaf, np.random.Generator):
        return {"generator": plain_data.to_json(leaf.bit_generator.state)}
    description: dict[str, Any] = {"is_sent": is_sent}
    if isinstance(leaf, jax.Ref):
        description["is_ref"], leaf = True, leaf[...]
    if isinstance(leaf, jax.Array):
        description["weak_type"] = jax.typeof(leaf).weak_type
        if trees.is_key(leaf):
            description["key"], leaf = str(jax.random.key_impl(leaf)), jax.random.key_data(leaf)
    elif not leaves.is_numpy(leaf):
        raise leaves.unsupported(leaf, path)
    if is_sent:
        arrays.append(leaf)
    # Only a name tells bfloat16 and its kind, and only `str` the length of a string.
    dtype = leaf.dtype.str if leaf.dtype.type.__module__ == "numpy" else leaf.dtype.name
    is_scalar = isinstance(leaf, np.generic)
    return description | {"dtype": dtype, "shape": leaf.shape, "is_scalar": is_scalar}


def _build_leaf(description: Any, arrays: Iterator[np.ndarray], own: Any, path: str) -> Any:
    if "function" in description:
        if not leaves.is_function(own):
            raise _differs(path, "a function")
        return own
    if "generator" in description:
        if not isinstance(own, np.random.Generator):
            raise _differs(path, "a Generator")
        own.bit_generator.state = plain_data.from_json(description["generator"])
        return own
    is_sent = description["is_sent"]
    values: Any = next(arrays) if is_sent else np.zeros(description["shape"], description["dtype"])
    if "weak_type" not in description:
        if description["in_place"] and leaves.can_hold(own, values):
            own[...] = values
            return own
        return values[()] if description["is_scalar"] else values
    if "key" in description:
        with tracing.outside_mesh():
            values = jax.random.wrap_key_data(values, impl=description["key"])
    is_placed = isinstance(own, jax.Array) and own.committed and own.shape == values.shape
    placement = leaves.Placement(own.sharding if is_placed else None, description["weak_type"])
    if "is_ref" not in description:
        return placement.put(values)
    if not isinstance(own, jax.Ref):
        return jax.new_ref(placement.put(values))
    own[...] = placement.put(values)
    return own


def _flatten_one_level(node: Any) -> Any:
    return jax.tree.flatten_with_path(node, lambda each: each is not node)


def _is_plain_dict(node: Any) -> bool:
    return type(node) is dict and all(map(leaves.is_value, node))


def _children(node: Any) -> dict[str, Any] | None:
    """By key, or None for a leaf."""
    if _is_plain_dict(node):  # JAX would sort it, and a step may depend on its order.
        return {key if isinstance(key, str) else f"[{key!r}]": x for key, x in node.items()}
    pairs = _flatten_one_level(node)[0]
    if pairs and not pairs[0][0]:
        return None
    return {jax.tree_util.keystr(path, simple=True): child for path, child in pairs}


def _is_optimiser(children: dict[str, Any], field: str) -> bool:
    versions = _children(children.get(_FORMAT)) or ()
    return field in children and any(key.startswith("jaxcoll_") for key in versions)


def _checksum_of_residuals(children: dict[str, Any]) -> int:
    """And of the tag that says whose they are."""
    return checksum([children[_FORMAT], children[_RESIDUALS]])


def _is_in_use(tree: Any) -> bool:
    return any(np.any(np.asarray(leaf)) for leaf in jax.tree.leaves(tree))


def _differs(path: str, theirs: str) -> UsageError:
    return UsageError(
        f"the job's state has {theirs} at {path}, which this worker's lacks. A step may add only "
        "arrays, numbers, strings, lists, tuples and dicts. Put the rest in the first state."
    )
