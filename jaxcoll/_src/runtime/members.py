"""Who is in the job, and whether they agree with each other."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

from jaxcoll._src.base import differences
from jaxcoll._src.base.config import Settings
from jaxcoll._src.base.errors import JobError, UsageError, tag
from jaxcoll._src.base.naming import name_ranks
from jaxcoll._src.runtime import reachability
from jaxcoll._src.runtime.faults.monitor import FaultMonitor
from jaxcoll._src.runtime.network import identity, interfaces, secret
from jaxcoll._src.runtime.store import SharedStore, Store
from jaxcoll._src.runtime.topology import Topology


@dataclasses.dataclass(frozen=True)
class Job:
    """What an engine knows of its world, once the ranks have met."""

    generation: int
    rank: int
    size: int
    hosts: tuple[str, ...]  # By rank, the name to show in messages.
    host_ids: tuple[str, ...]  # By rank, equal where ranks share a host.
    local_ranks: tuple[int, ...]  # The ranks on this host, in order.
    racks: tuple[str, ...]  # By rank. All are "" if JAXCOLL_RACK is unset.
    interface: str  # The name of the interface on which other hosts reach this process.
    address: str  # Its address there.
    settings: Settings
    store: Store
    monitor: FaultMonitor
    root_key: bytes = dataclasses.field(repr=False)

    def key(self, purpose: str) -> bytes:
        """32 bytes that all ranks know, and nobody else. No other job or generation has them."""
        return secret.derive(self.root_key, purpose)

    @functools.cached_property
    def topology(self) -> Topology:
        return Topology.from_names(self.racks, self.host_ids)

    @property
    def has_several_hosts(self) -> bool:
        return len(self.local_ranks) < self.size


def alone(generation: int, settings: Settings, store: Store, monitor: FaultMonitor) -> Job:
    """The job of one process."""
    host, host_id = identity.host(settings)
    racks, lo = (settings.rack or "",), interfaces.LO
    place = ((host,), (host_id,), (0,), racks, lo.name, lo.address)
    settings = dataclasses.replace(settings, elastic=False)  # Nobody can join it.
    return Job(generation, 0, 1, *place, settings, store, monitor, os.urandom(32))


def introduce(
    generation: int,
    rank: int,
    settings: Settings,
    store: SharedStore,
    monitor: FaultMonitor,
    route: tuple[str, str] | None,
    gather_facts: Callable[[], dict[str, str]] | None,
) -> Job:
    """Meets the other ranks. All of them raise if they cannot work together.

    `route` is our address and the coordinator's. `gather_facts` is None if the facts have been
    compared already.
    """
    key = store.agree_on_key(settings)
    host, host_id = identity.host(settings)
    record = [host, host_id, settings.rack or "", identity.network(), route]
    hosts, host_ids, racks, networks, routes = zip(
        *store.exchange_json("members", record), strict=True
    )
    store.hosts = hosts
    if gather_facts is not None:
        own = gather_facts()
        if table := differences.table(store.exchange_json("versions", own), hosts):
            raise JobError(table)
    _check_racks(racks, host_ids, hosts)

    elsewhere = [routes[peer] for peer, theirs in enumerate(networks) if theirs != networks[rank]]
    chosen = _choose_interface(settings, route, elsewhere, store)
    if elsewhere and not settings.elastic:  # That goes on without those who cannot be reached.
        reachability.check(rank, chosen, networks, store, settings, secret.derive(key, "probes"))
    local_ranks = tuple(peer for peer, theirs in enumerate(host_ids) if theirs == host_id)
    place = (hosts, host_ids, local_ranks, racks, chosen.name, chosen.address)
    return Job(generation, rank, len(hosts), *place, settings, store, monitor, key)


def _choose_interface(
    settings: Settings, route: tuple[str, str] | None, elsewhere: list[Any], store: SharedStore
) -> interfaces.Interface:
    chosen, problem = interfaces.LO, ""
    try:
        chosen = interfaces.choose(settings.interface, route, elsewhere)
    except UsageError as error:
        problem = error.args[0]
    problems = store.exchange_json("interfaces", problem)
    if first := next(filter(None, problems), None):
        ranks = [rank for rank, theirs in enumerate(problems) if theirs == first]
        raise JobError(f"on {name_ranks(ranks, store.hosts)}, {first}{tag('usage', ranks)}")
    return chosen


def _check_racks(racks: Sequence[str], host_ids: Sequence[str], hosts: Sequence[str]) -> None:
    first_on_host: dict[str, int] = {}
    for rank, host_id in enumerate(host_ids):
        first = first_on_host.setdefault(host_id, rank)
        if racks[rank] != racks[first]:
            raise JobError(
                f"{name_ranks([first, rank], hosts)} share a host, but have JAXCOLL_RACK "
                f"{racks[first]!r} and {racks[rank]!r}. Give the ranks of a host one rack."
                + tag("mismatch", [first, rank])
            )
    if any(racks) and (unset := [rank for rank, rack in enumerate(racks) if not rack]):
        raise JobError(
            f"JAXCOLL_RACK is set on some hosts, but not for {name_ranks(unset, hosts)}. "
            "Set it on every host, or on none." + tag("mismatch", unset)
        )
