"""Hooks into the two ways in which a program starts JAX's runtime."""

import inspect
from collections.abc import Callable
from typing import Any

from jax._src import distributed, xla_bridge


def before_backends(callback: Callable[[], None]) -> None:
    """Calls `callback` whenever JAX looks up its back ends, and so before it starts them."""
    # `backends()` begins with this. It cannot be wrapped itself: modules have imported it by name.
    discover = xla_bridge._discover_and_register_pjrt_plugins

    def call_back_and_discover() -> None:
        callback()
        discover()

    xla_bridge._discover_and_register_pjrt_plugins = call_back_and_discover


def before_backends_from_plugin(callback: Callable[[], None]) -> None:
    """As `before_backends`, for a plugin: JAX is discovering it, so its look-up has begun.

    The next thing that the look-up does is to take this lock.
    """
    lock = xla_bridge._backend_lock

    class CallBackAndLock:
        def __enter__(self) -> None:
            if xla_bridge._plugins_registered:  # Until then, other plugins take it.
                callback()
            lock.acquire()

        def __exit__(self, *_: object) -> None:
            lock.release()

    bridge: Any = xla_bridge
    bridge._backend_lock = CallBackAndLock()


def forget_lookups() -> None:
    """From JAX 0.12, a cached call waits for an equal one that another thread is making.

    A thread that joins the job, or waits for that, is in the middle of such a call.
    """
    for function in vars(xla_bridge).values():
        if callable(clear := getattr(function, "cache_clear", None)):
            clear()


def instead_of_initialize(handle: Callable[[dict[str, Any]], bool]) -> None:
    """`handle` gets the arguments of `jax.distributed.initialize`. At False, JAX goes on."""
    state: Any = distributed.global_state
    initialize = state.initialize

    def handle_or_initialize(*args: Any, **kwargs: Any) -> None:
        if not handle(inspect.signature(initialize).bind(*args, **kwargs).arguments):
            initialize(*args, **kwargs)

    state.initialize = handle_or_initialize
