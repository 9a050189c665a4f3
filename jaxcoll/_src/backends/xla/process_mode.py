"""Process mode on the `xla` engine, where only a mesh can reach another process."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxcoll._src.backends.xla import lax_rooted
from jaxcoll._src.base.differences import dissenters
from jaxcoll._src.base.errors import JobError, UsageError, tag
from jaxcoll._src.base.naming import name_ranks
from jaxcoll._src.core import source_lines
from jaxcoll._src.core.call_spec import CallSpec, Collective, Leaves
from jaxcoll._src.core.participants import Participants
from jaxcoll._src.core.user_call import UserCall, digest_of

_AXIS = "process"
_TEXT_BYTES = 4096


def platform_of(leaves: Leaves) -> str:
    """Where JAX runs an operation on these values, as lowering rules name it."""
    placed = [leaf for leaf in leaves if isinstance(leaf, jax.Array) and leaf.committed]
    device = next(iter(placed[0].devices())) if placed else jax.default_device.value
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    if device.platform != "gpu":
        return str(device.platform)
    return "cuda" if "cuda" in device.client.platform_version.lower() else "rocm"


def run_traced(collective: Collective, leaves: Leaves, spec: CallSpec) -> Leaves:
    if spec.who.count > 1:
        fix = "inside jax.shard_map over jaxcoll.mesh() and pass axis_name, or call it "
        if spec.who.within or collective.only_root or collective.name == "scan":
            fix = ""
        raise UsageError(
            f"{collective.name} has no axis_name and is under jit, but the xla engine can reach "
            f"other processes only through a mesh. Call it {fix}outside jit."
        )
    return _run(collective, leaves, spec, functools.partial(_run_alone, collective))


def _run(collective: Collective, leaves: Leaves, spec: CallSpec, run: lax_rooted.Run) -> Leaves:
    if collective.only_root:
        return lax_rooted.run_by_blocks(collective, leaves, spec, run)
    return run(leaves, spec)


def _run_alone(collective: Collective, leaves: Leaves, spec: CallSpec) -> Leaves:
    alone = _on_axis(dataclasses.replace(spec, who=dataclasses.replace(spec.who, groups=None)))
    run = jax.vmap(lambda some: collective.lax_equivalent(some, alone), axis_name=_AXIS)
    return [result[0] for result in run([leaf[None] for leaf in leaves])]


def rows_by_process(who: Participants) -> NamedSharding:
    """Splits the leading axis over the first device of each process."""
    first = {device.process_index: device for device in reversed(jax.devices())}
    devices = [first[who.rank_of(index)] for index in range(who.count)]
    return NamedSharding(Mesh(np.array(devices), (_AXIS,)), PartitionSpec(_AXIS))


def run_eagerly(collective: Collective, leaves: Leaves, spec: CallSpec) -> Leaves:
    sharding = rows_by_process(spec.who)

    def join(leaf: Any) -> jax.Array:
        shard = jax.device_put(leaf, jax.local_devices()[0])[None]
        shape = (spec.who.count, *shard.shape[1:])
        return jax.make_array_from_single_device_arrays(shape, sharding, [shard])

    def gather(array: np.ndarray) -> np.ndarray:
        return np.asarray(_gatherer(sharding.mesh)(join(array)).addressable_data(0))

    def run(leaves: Leaves, spec: CallSpec) -> Leaves:
        results = _compile(collective, spec, sharding)([join(leaf) for leaf in leaves])
        return [result.addressable_data(0)[0] for result in results]

    _check_agreement(collective, leaves, spec, gather)
    anonymous = dataclasses.replace(spec, call=UserCall())  # One program serves every line.
    return _run(collective, leaves, anonymous, run)


def _check_agreement(
    collective: Collective,
    leaves: Leaves,
    spec: CallSpec,
    gather: Callable[[np.ndarray], np.ndarray],
) -> None:
    """XLA's collectives carry no signature, so the ranks wait to compare theirs first."""
    call = spec.call
    types = [(x.dtype.name, collective.common_shape(x)) for x in map(jax.typeof, leaves)]
    what = (collective.name, types, spec.selection, spec.sources, spec.encodings)
    signature = digest_of(call.digest, sorted(map(tuple, spec.who.partition)), what).to_bytes(8)
    parties: dict[bytes, list[int]] = {}
    for index, theirs in enumerate(gather(np.frombuffer(signature, np.uint8))):
        parties.setdefault(theirs.tobytes(), []).append(spec.who.rank_of(index))
    if len(parties) == 1:
        return
    text = f"{call.function}: {call.arguments} at {source_lines.text_of(call.line)}"
    texts = gather(np.frombuffer(text.encode().ljust(_TEXT_BYTES)[:_TEXT_BYTES], np.uint8))
    by_rank = {spec.who.rank_of(i): text.tobytes().rstrip() for i, text in enumerate(texts)}
    rows = (
        f"  {name_ranks(ranks)}: {by_rank[ranks[0]].decode(errors='replace')}\n"
        for ranks in parties.values()
    )
    raise JobError(
        f"{call.function} {spec.who.place} differs between ranks.\n{''.join(rows)}Every rank must "
        "make the same calls in the same order, with the same arguments, and each reduction from "
        "the same line or with the same name=." + tag("mismatch", dissenters(parties.values()))
    )


@functools.lru_cache(maxsize=16)
def _gatherer(mesh: Mesh) -> Callable[[jax.Array], jax.Array]:
    return jax.jit(lambda rows: rows, out_shardings=NamedSharding(mesh, PartitionSpec()))


def _on_axis(spec: CallSpec) -> CallSpec:
    return dataclasses.replace(spec, who=dataclasses.replace(spec.who, axes=(_AXIS,), within=None))


@functools.lru_cache(maxsize=256)
def _compile(
    collective: Collective, spec: CallSpec, sharding: NamedSharding
) -> Callable[[Leaves], Leaves]:
    def on_each(leaves: Leaves) -> Leaves:
        results = collective.lax_equivalent([leaf[0] for leaf in leaves], _on_axis(spec))
        return [result[None] for result in results]

    split = sharding.spec
    return jax.jit(
        jax.shard_map(on_each, mesh=sharding.mesh, in_specs=split, out_specs=split, check_vma=False)
    )
