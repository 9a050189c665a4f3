"""The transformations' states, which checkpoints store, and how they are split and restored."""

import itertools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jaxcoll._src.base.errors import UsageError
from jaxcoll._src.compression.codec import check_integer
from jaxcoll._src.core import user_call
from jaxcoll._src.core.participants import AxisName, resolve
from jaxcoll._src.core.process_group import Group
from jaxcoll._src.ops import trees
from jaxcoll._src.ops.gather import allgather
from jaxcoll._src.ops.trees import Tree
from jaxcoll._src.runtime import world
from jaxcoll._src.training.optax import ownership
from jaxcoll._src.training.optax.spread import spread, take_row

# The version is a key and not a value, so that it can be checked under jit, and so that a
# checkpoint library refuses to restore one format into another.
_FORMAT_PREFIX = "jaxcoll_format_"
_FORMAT = f"{_FORMAT_PREFIX}1"

# The leaves of these fields have a row for each participant.
_OWED_FIELDS = ("residuals", "sums")  # Gradients that have yet to reach the model.
_LOCAL_FIELD = "local_state"
_VALUES = jax.Array | jax.ShapeDtypeStruct | np.ndarray | np.generic | int | float


class ReducerState(NamedTuple):
    format: dict[str, jax.Array]  # Its one value is the state's tag: see ownership.py.
    steps: jax.Array  # Steps that overflowed do not count.
    # Both are like the parameters, with None for a leaf that has none.
    residuals: Any  # float32[participants, ...], without the loss scale.
    factors: Any  # PowerSGD's float32[columns, rank], the same everywhere.


class AccumulatorState(NamedTuple):
    format: dict[str, jax.Array]
    micro_step: jax.Array  # How many gradients `sums` holds.
    sums: Any  # [participants, ...] for each parameter, without the loss scale.
    inner_state: Any


class LocalStepsState(NamedTuple):
    format: dict[str, jax.Array]
    steps: jax.Array
    local_state: Any  # The inner optimiser's, [participants, ...] for each leaf.
    shared: Any  # [fragments, ...] for each parameter, in float32 at least: see fragments.py.
    outer_state: Any  # [fragments, ...] for each leaf.
    reducer_state: Any  # Its residuals are [participants, fragments, ...].


def current_format(op: str = "mean") -> dict[str, jax.Array]:
    return {_FORMAT: jnp.asarray(ownership.new_tag(op))}


def check_format(caller: str, state: Any, expected: type) -> None:
    if not isinstance(state, expected):
        raise UsageError(
            f"{caller} got a state of type {type(state).__name__}, which its init did not make. "
            "If the settings have changed, call init again. To restore a checkpoint, pass the "
            "result of init as the target."
        )
    _check_version(caller, list(state.format))  # type: ignore[attr-defined]


def _check_version(caller: str, found: list[str]) -> None:
    if found != [_FORMAT]:
        raise UsageError(
            f"{caller} got a state in the format {found}, but this version reads {_FORMAT!r}. Use "
            "the version of jaxcoll that saved it, or start this state afresh with init."
        )


def state_specs(state: Any, axis_name: AxisName) -> Any:
    """The PartitionSpecs of an optimiser's `state`, or of any pytree that holds one.

    Residuals, accumulated gradients and the inner state of `local_steps` are split over `axis_name`
    along their leading axis. All else is replicated. Use it in both `in_specs` and `out_specs` of
    `shard_map`.
    """
    if axis_name is None:
        raise UsageError(
            "state_specs got axis_name=None, but in process mode each process keeps its own state "
            "and needs no specs. Pass the axis that allreduce_gradients reduces over."
        )
    split = PartitionSpec(tuple(axis_name) if isinstance(axis_name, list) else axis_name)
    leaves, structure, states = _find_states("state_specs", state)
    rows = {index for each in states for index in each.rows}
    return structure.unflatten(split if i in rows else PartitionSpec() for i in range(len(leaves)))


def gather_state(state: Tree, *, group: Group | None = None, sharded: bool = False) -> Tree:
    """For a checkpoint in process mode: the state with every process's rows.

    Every process calls it outside `jit`, and all get the same. `resize_state` undoes it. Orbax
    stores both forms of the result alike, and restores a checkpoint into either.

    Args:
      state: Any pytree that holds an optimiser's state.
      group: That of `allreduce_gradients`, whose members are then the processes.
      sharded: By default the result is in NumPy arrays, which any library can save, so each process
        holds a model's worth of rows for every process. With True, the rows are in `jax.Array`s of
        which each process holds only its own. Use that with Orbax, which writes them from all
        processes. `np.savez` and pickle cannot save them, and an elastic job cannot make them.
    """
    leaves, structure, states = _find_states("gather_state", state)
    for each in states:
        tag = np.asarray(leaves[each.tag])
        if ownership.is_foreign(tag) and _is_in_use(each, leaves):
            raise UsageError(ownership.explain("gather_state"))
        leaves[each.tag] = ownership.with_owner(tag, ownership.NO_OWNER)
        for index in each.rows:
            if len(leaves[index]) != 1:
                raise UsageError(
                    f"gather_state got a state that holds the rows of {len(leaves[index])} "
                    "participants already. Save it as it is."
                )
    indices = [index for each in states for index in each.rows]
    with user_call.describe("gather_state"):
        gathered = _gather_rows([leaves[index] for index in indices], group, sharded)
    whole = dict(zip(indices, gathered, strict=True))
    return structure.unflatten(
        whole[index] if index in whole else _to_numpy(leaf) for index, leaf in enumerate(leaves)
    )


def _gather_rows(own_rows: list[Any], group: Group | None, sharded: bool) -> list[Any]:
    if not sharded or not own_rows:
        return [_to_numpy(allgather(row, tiled=True, group=group)) for row in own_rows]
    if world.latest().is_elastic:
        raise UsageError(
            "gather_state got sharded=True, but in an elastic job no array spans the workers. "
            "Leave it out."
        )
    # It carries no data, but fails if the processes' shapes differ.
    jax.block_until_ready(allgather([row[:0] for row in own_rows], group=group))
    return spread(own_rows, resolve("gather_state", None, group=group))


def resize_state(
    state: Tree,
    participants: int | None = None,
    *,
    op: Literal["mean", "sum", "adasum"] | None = None,
    drop_missing: bool = False,
    group: Group | None = None,
) -> Tree:
    """Fits a restored state, which holds the rows of a whole job, to this job.

    If the number of participants is the same, no bit changes. Otherwise all get the same row, such
    that reducing the rows gives what it gave before: the old rows' mean, or with `op="sum"` an
    equal share of their sum. So no gradient that is still owed to the model is lost. The inner
    states of `local_steps` are not mixed: the participants take the old ones in turn.

    Args:
      state: Any pytree that holds an optimiser's state. Call this outside `shard_map`.
      participants: The size of the axis. With None, for process mode, it is the number of
        processes, and each keeps only its own row.
      op: That of `allreduce_gradients`. By default, the one that its residuals record.
      drop_missing: Accepts one process's state that was saved without `gather_state`. That process
        keeps its rows, and every other participant starts with zeros.
      group: That of `allreduce_gradients`, whose members are then the processes.
    """
    if participants is not None and group is not None:
        raise UsageError("resize_state got both participants and group. Leave out one of them.")
    who = resolve("resize_state", None, group=group) if participants is None else None
    count: Any = who.count if who else participants
    check_integer("participants", count, 1)
    if op not in (None, "sum", "mean", "adasum"):
        raise UsageError(f"resize_state got op={op!r}. Use 'mean', 'sum' or 'adasum'.")

    def resize(rows: Any, is_summed: bool) -> Any:
        if len(rows) == count:
            return take_row(rows, who.index()) if who else rows
        share = rows.sum(0, keepdims=True) / (count if is_summed else len(rows))
        return share.repeat(participants, 0) if participants else take_row(share, 0)

    def take_in_turn(rows: Any) -> Any:
        return (
            take_row(rows, who.index() % len(rows)) if who else rows[np.arange(count) % len(rows)]
        )

    new_owner = ownership.NO_OWNER if participants else ownership.this_process()
    leaves, structure, states = _find_states("resize_state", state)
    for each in states:
        tag = np.asarray(leaves[each.tag])
        owner = ownership.owner_of(tag)
        is_whole = owner == ownership.NO_OWNER
        if not is_whole and owner == new_owner:
            continue
        if not is_whole and not drop_missing and _is_in_use(each, leaves):
            raise UsageError(ownership.explain("resize_state"))
        # An accumulator's sums go on to the reducer within it.
        tags = [leaves[s.tag] for s in states if s.path[: len(each.path)] == each.path]
        is_summed = op == "sum" if op else any(map(ownership.is_summed, tags))
        for index in each.rows:
            if each.is_local:
                leaves[index] = take_in_turn(leaves[index])
                continue
            rows = leaves[index] if is_whole else np.zeros_like(leaves[index])
            leaves[index] = resize(rows, is_summed)
        if owner != new_owner:
            leaves[each.tag] = np.asarray(ownership.with_owner(tag, new_owner))
    return structure.unflatten(leaves)


class _Located(NamedTuple):
    """Where one transformation's state lies among a tree's leaves."""

    path: tuple[str, ...]
    tag: int
    rows: list[int]
    is_local: bool = False  # Whether the rows are whole states of an inner optimiser.


def _find_states(caller: str, tree: Any) -> tuple[list[Any], Any, list[_Located]]:
    """The tree's leaves, its structure, and the states in it that have rows.

    States are found by their keys and not by their types, because `nnx.state` and checkpoint
    libraries turn them into plain mappings.
    """
    pairs, structure = jax.tree.flatten_with_path(tree)
    paths = [tuple(jax.tree_util.keystr((key,), simple=True) for key in path) for path, _ in pairs]
    leaves = [leaf for _, leaf in pairs]

    states: dict[tuple[str, ...], _Located] = {}
    for index, path in enumerate(paths):
        for depth, (field, key) in enumerate(itertools.pairwise(path)):
            if field == "format" and key.startswith(_FORMAT_PREFIX):
                _check_version(caller, [key])
                states[path[:depth]] = _Located(path[:depth], index, [])
    for index, path in enumerate(paths):
        for depth, field in enumerate(path):
            if field in (*_OWED_FIELDS, _LOCAL_FIELD) and (found := states.get(path[:depth])):
                found.rows.append(index)
                states[found.path] = found._replace(is_local=field == _LOCAL_FIELD)
                break  # A state within a row is just a part of that row.

    is_opaque = not all(isinstance(x, _VALUES | str | bytes) or callable(x) for x in leaves)
    if not states and (is_opaque or _FORMAT_PREFIX in str(structure)):
        raise UsageError(
            f"{caller} cannot find the optimiser's state in this {type(tree).__name__}, whose keys "
            "are flattened or whose leaves are not arrays. Pass the nested pytree, such as the "
            "result of init or of nnx.state(optimizer)."
        )
    return leaves, structure, [each for each in states.values() if each.rows]


def _is_in_use(state: _Located, leaves: list[Any]) -> bool:
    return state.is_local or any(leaves[index].any() for index in state.rows)


def _to_numpy(leaf: Any) -> Any:
    """PRNG keys and objects have no NumPy form."""
    is_key = isinstance(leaf, jax.Array) and trees.is_key(leaf)
    return np.asarray(leaf) if isinstance(leaf, _VALUES) and not is_key else leaf
