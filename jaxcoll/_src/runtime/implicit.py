"""Under `jaxcoll run`, joins the job for a program that does not call init().

It joins as late as it can, so that the program may set JAX's options, or call init() after all.
"""

import functools
import os
from typing import Any

from jaxcoll._src.base import config
from jaxcoll._src.compat import distributed, first_use
from jaxcoll._src.runtime import lifecycle, startup
from jaxcoll._src.runtime import world as worlds
from jaxcoll._src.runtime.rendezvous import place

# The launcher has settled these, and jaxcoll keeps the deadlines.
_SETTLED = (
    *("coordinator_address", "num_processes", "process_id", "cluster_detection_method"),
    *("coordinator_bind_address", "initialization_timeout", "heartbeat_timeout_seconds"),
)


def enable(from_plugin: bool = False) -> None:
    """For this process, and not for its forks."""
    join = functools.partial(_join, os.getpid())
    (first_use.before_backends_from_plugin if from_plugin else first_use.before_backends)(join)
    worlds.when_not_joined.append(join)
    first_use.instead_of_initialize(functools.partial(_initialize, os.getpid()))


def _join(pid: int) -> None:
    if os.getpid() != pid or distributed.backends_started() or startup.is_starting_thread():
        return
    with worlds.lock:  # Other threads wait here while one joins.
        world = worlds.peek()
        has_joined = lifecycle.is_joining() or (world is not None and world.is_initialized)
        settings = config.settings()
        if not has_joined and (settings.elastic or (settings.size or 1) > 1):
            first_use.forget_lookups()
            lifecycle.init()


def _initialize(pid: int, arguments: dict[str, Any]) -> bool:
    """Gives False if the program describes the whole job itself, which init() then adopts."""
    address, size, rank = (arguments.get(name) for name in _SETTLED[:3])
    settings = config.settings()
    if os.getpid() != pid or None not in (address, size, rank) or settings.size is None:
        return False
    if settings.size == 1:
        return size in (None, 1)
    if distributed.rank_and_size() is None:
        rank = (settings.rank or 0) if rank is None else rank
        place.given_by_jax(settings, rank, settings.size if size is None else size)
        lifecycle.connect({name: x for name, x in arguments.items() if name not in _SETTLED})
    return True
