"""Checks that every host can connect to every other, at the address that each advertises."""

import concurrent.futures
from collections.abc import Sequence
from typing import Any

from jaxcoll._src.base.config import Settings
from jaxcoll._src.base.errors import JobError, tag
from jaxcoll._src.base.naming import name_ranks
from jaxcoll._src.runtime.network import auth
from jaxcoll._src.runtime.network.interfaces import Interface
from jaxcoll._src.runtime.store import SharedStore

_PROBE_SECONDS = 15.0
_PROBES_AT_ONCE = 32
_MAX_SHOWN = 8


def check(
    rank: int,
    own: Interface,
    networks: Sequence[str],
    store: SharedStore,
    settings: Settings,
    key: bytes,
) -> None:
    """Every rank calls it, and all raise if a pair fails. `networks` tells the hosts, by rank."""
    try:
        listening = auth.listen(own.address, settings.port_range)
    except OSError as error:
        raise JobError(
            f"rank {rank} cannot listen on {own}: {error.strerror}. Check JAXCOLL_PORT_RANGE."
            + tag("error", [rank])
        ) from None
    # The handshake shows that the address leads to this rank, and not to a namesake.
    with auth.Listener(listening, key, rank, lambda caller, _: caller.close()) as listener:
        offer = {"interface": str(own), "address": own.address, "port": listener.port}
        offers = store.exchange_json("addresses", offer)
        # One rank speaks for all that share its host and address.
        speakers: dict[tuple[str, str], int] = {}
        for peer, theirs in enumerate(offers):
            speakers.setdefault((networks[peer], theirs["address"]), peer)
        targets = [peer for peer in speakers.values() if networks[peer] != networks[rank]]
        if rank not in speakers.values():
            targets = []
        # Half, so that the others are still waiting when we report.
        failures = _probe_all(targets, offers, key, min(_PROBE_SECONDS, settings.start_timeout / 2))
        by_rank = store.exchange_json("reachability", failures)
    pairs = [
        f"  {name_ranks([source], store.hosts)} cannot reach {name_ranks([target], store.hosts)} "
        f"on {offers[target]['interface']}: {reason}\n"
        for source, theirs in enumerate(by_rank)
        for target, reason in theirs
    ]
    if pairs:
        unreached = [target for theirs in by_rank for target, _ in theirs]
        raise JobError(
            f"the hosts cannot all reach each other.\n{''.join(pairs[:_MAX_SHOWN])}"
            "Set JAXCOLL_INTERFACE to an interface that they share, and let the firewall pass "
            "every TCP port between them, or those of JAXCOLL_PORT_RANGE." + tag("error", unreached)
        )


def _probe_all(
    targets: list[int], offers: list[Any], key: bytes, seconds: float
) -> list[tuple[int, str]]:
    failures: list[tuple[int, str]] = []

    def probe(target: int) -> None:
        if failures:  # One is enough, and each could take its full time.
            return
        address = offers[target]["address"], offers[target]["port"]
        try:
            auth.connect(address, key, auth.Route(target=target), seconds).close()
        except OSError as error:
            failures.append((target, error.strerror or str(error)))

    with concurrent.futures.ThreadPoolExecutor(_PROBES_AT_ONCE) as pool:
        list(pool.map(probe, targets))
    return sorted(failures)
