"""Who takes part in a call, checked while it is traced."""

import dataclasses
import math
import operator
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcoll._src.base.errors import UsageError
from jaxcoll._src.compat import tracing
from jaxcoll._src.core.process_group import Group
from jaxcoll._src.runtime import world

AxisName = Hashable | Sequence[Hashable] | None
Groups = Sequence[Sequence[int]] | None

_UNDER_SHARDED_JIT = (
    "On sharded arrays, as under a sharded jit, leave the call out: they are global, so plain "
    "jnp.sum, jnp.mean and jax.value_and_grad already cover all devices, and "
    "`jaxcoll run --compression` compresses the gradients."
)
_OUTSIDE = (
    "In an elastic job, an axis holds only this worker's devices. Make the call between the "
    "workers outside, on the result."
)


@dataclasses.dataclass(frozen=True)
class Participants:
    """The devices on `axes`, or with no axes the processes: `count` in all, split into groups.

    With `within`, the processes are only its members, and an index is a place in it.
    """

    axes: tuple[Hashable, ...] | None
    count: int
    groups: tuple[tuple[int, ...], ...] | None = None
    within: Group | None = None

    @property
    def job_size(self) -> int:
        """That a compiled call is for, or 0 in mesh mode."""
        if self.axes is not None:
            return 0
        return self.within.job_size if self.within else self.count

    def rank_of(self, index: int) -> int:
        """In process mode, a participant's rank in the job."""
        return self.within.ranks[index] if self.within else index

    @property
    def partition(self) -> Sequence[Sequence[int]]:
        return self.groups or (range(self.count),)

    @property
    def is_alone(self) -> bool:
        return self.count == 1

    def as_now(self) -> "Participants":
        """For a call that is compiled for just these participants."""
        return self

    @property
    def is_even(self) -> bool:
        return len({len(group) for group in self.partition}) == 1

    @property
    def group_size(self) -> int:
        """Of even groups."""
        return len(self.partition[0])

    @property
    def largest_group(self) -> int:
        return max(map(len, self.partition))

    @property
    def place(self) -> str:
        if self.within:
            ranks = self.within.ranks
            shown = ranks if len(ranks) <= 8 else (*ranks[:6], "...", ranks[-1])
            return f"in group [{', '.join(map(str, shown))}]"
        if self.axes is None:
            return "between processes"
        return f"on axis {self.axes[0]!r}" if len(self.axes) == 1 else f"on axes {self.axes!r}"

    @property
    def rule_of_places(self) -> str:
        """For an error, if they are a `Group`. In torch.distributed, peers stay ranks there."""
        return (
            f"the places {self.place} are 0 to {self.count - 1}. Pass one of those, such as "
            "group.ranks.index(rank)"
        )

    def index(self) -> Any:
        """This participant's index among all."""
        if self.within:
            return self.within.rank
        return world.rank() if self.axes is None else jax.lax.axis_index(self.axes)

    def look_up(self, by_participant: Any) -> Any:
        """This participant's entry of a table."""
        table = np.asarray(by_participant)
        if self.axes is None:
            return table[self.index()]
        return jnp.asarray(table)[self.index()]

    def group_numbers(self) -> np.ndarray:
        """For each participant, its group's index in `partition`."""
        numbers = np.empty(self.count, np.int32)
        for number, group in enumerate(self.partition):
            numbers[list(group)] = number
        return numbers

    def own_group_size(self) -> Any:
        if self.is_even:
            return self.group_size
        sizes = {member: len(group) for group in self.partition for member in group}
        return self.look_up([sizes[member] for member in range(self.count)])

    def index_in_group(self) -> Any:
        if self.groups is None:
            return self.index()
        places = {member: place for group in self.groups for place, member in enumerate(group)}
        return self.look_up([places[member] for member in range(self.count)])

    def split(self) -> tuple["Participants", "Participants"]:
        """Those on the axes of a vmap, and those on the axes of the mesh."""
        assert self.axes is not None
        on_mesh = tuple(axis for axis in self.axes if axis in tracing.mesh_axes())
        on_vmap = tuple(axis for axis in self.axes if axis not in on_mesh)
        return _on_axes(on_vmap), _on_axes(on_mesh)

    def by_axis(self) -> list["Participants"]:
        return [_on_axes((axis,)) for axis in self.axes or ()]

    @property
    def has_primitive(self) -> bool:
        """Whether they are processes, or devices and nothing else."""
        return self.axes != () and not self.spans_vmap

    @property
    def can_be_invariant(self) -> bool:
        """Whether a result that is the same for all of a group can be typed as such."""
        return self.axes is not None and self.groups is None and tracing.checks_vma()

    @property
    def spans_vmap(self) -> bool:
        return self.axes is not None and not set(self.axes) <= set(tracing.mesh_axes())


class Slot(Participants):
    """Whoever the members of an elastic job are when the call runs.

    Reading `count` or `index()` while tracing makes JAX trace again when the members change.
    Lowering must read neither.
    """

    axes = None
    job_size = -1  # As kAnySize in xla_ffi/bindings/xla/decode_group.cc.
    is_alone = False
    is_even = True

    def __init__(self) -> None:
        pass

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Slot)

    def __hash__(self) -> int:
        return hash(Slot)

    def __repr__(self) -> str:
        return "Slot()"

    @property
    def count(self) -> int:
        return world.size()

    def as_now(self) -> Participants:
        return Participants(None, self.count)


def axes_of(axis_name: AxisName) -> tuple[Hashable, ...]:
    if axis_name is None:
        return ()
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)


def resolve(
    caller: str, axis_name: AxisName, groups: Groups = None, group: Group | None = None
) -> Participants:
    current = world.latest()  # An error if a job of several processes forgot init().
    if group is not None:
        return _within(caller, group, axis_name, groups)
    if axis_name is None:
        who = Slot() if current.is_elastic else Participants(None, current.size)
        if axes := tracing.mesh_axes():
            fix = f"Pass axis_name={axes[0] if len(axes) == 1 else axes!r}."
            raise UsageError(
                f"{caller} has no axis_name, but is inside shard_map or pmap, where devices take "
                f"part and not processes. {_OUTSIDE if current.is_elastic else fix}"
            )
    else:
        who = _on_axes(_check_axes(caller, axis_name))
    if groups is None:
        return who
    if who.spans_vmap:
        raise UsageError(
            f"{caller} cannot take axis_index_groups on an axis of vmap, as in jax.lax. Reshape "
            "that axis into groups and members, and vmap twice."
        )
    return dataclasses.replace(who.as_now(), groups=_check_groups(caller, groups, who.count))


def spans_devices_error(caller: str, devices: int) -> UsageError:
    return UsageError(
        f"{caller} has no axis_name, so each process gives a value of its own, but this one is "
        f"spread over {devices} devices. {_UNDER_SHARDED_JIT} For one value from each device, call "
        "it inside jax.shard_map and pass axis_name."
    )


def check_on_one_device(caller: str, leaf: Any) -> None:
    if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer):
        devices = leaf.sharding.num_devices
    else:
        devices = jax.typeof(leaf).sharding.mesh.size
    if devices > 1 and not world.latest().is_elastic:
        raise spans_devices_error(caller, devices)


def _within(caller: str, group: Any, axis_name: AxisName, groups: Groups) -> Participants:
    if not isinstance(group, Group):
        raise UsageError(
            f"{caller} got group={group!r:.80}. Pass a jaxcoll.Group, such as Group([0, 2])."
        )
    if axis_name is not None:
        _check_axes(caller, axis_name)
    if axis_name is not None or tracing.mesh_axes():
        raise UsageError(
            f"{caller} got a group, which is of processes, but has an axis_name or is inside "
            "shard_map or pmap. For groups of devices, pass axis_name and axis_index_groups."
        )
    if groups is not None:
        raise UsageError(f"{caller} got both group and axis_index_groups. Leave out one of them.")
    if world.latest().is_elastic and group.generation != world.read("the generation"):
        raise UsageError(
            f"{caller} got {group!r:.200}, which was made before the members of the job changed, "
            "so its ranks may now be other workers'. Make the group inside the step."
        )
    if group.job_size != world.size() or group.ranks[group.rank] != world.rank():
        raise UsageError(
            f"{caller} got {group!r:.200}, which was made on rank {group.ranks[group.rank]} of "
            f"{group.job_size}, but this is rank {world.rank()} of {world.size()}. Make the "
            "group again here."
        )
    is_everyone = group.ranks == tuple(range(group.job_size))
    return Participants(None, group.size, within=None if is_everyone else group)


def _on_axes(axes: tuple[Hashable, ...]) -> Participants:
    sizes = tracing.bound_axes()
    return Participants(axes, math.prod(sizes[axis] for axis in axes))


def _check_axes(caller: str, axis_name: Any) -> tuple[Hashable, ...]:
    axes = axes_of(axis_name)
    bound = list(tracing.bound_axes())
    for axis in axes:
        if axis not in bound:
            fix = (
                f"The axes here are {', '.join(map(repr, bound))}."
                if bound
                else "Call it inside a shard_map, pmap or vmap that names this axis: a mesh alone "
                f"does not. {_UNDER_SHARDED_JIT} Only for arrays on one device, one from each "
                "process, leave out axis_name."
            )
            raise UsageError(f"{caller} got the unknown axis name {axis!r}. {fix}")
    if len(set(axes)) < len(axes):
        raise UsageError(f"{caller} got an axis twice in {axes!r}. Name each axis once.")
    return axes


def _check_groups(caller: str, groups: Any, count: int) -> tuple[tuple[int, ...], ...]:
    try:
        checked = tuple(tuple(map(operator.index, group)) for group in groups)
    except TypeError:
        checked = ()
    if not all(checked) or sorted(i for group in checked for i in group) != list(range(count)):
        raise UsageError(
            f"{caller} got axis_index_groups={groups!r}, which does not split the {count} "
            f"participants. Pass lists that together hold each of 0 to {count - 1} once."
        )
    return checked
