"""The private parts of `jax.distributed` and of JAX's back-end registry.

The coordinator imports this module too, so jax itself is imported only inside functions.
"""

import contextlib
import ctypes
import dataclasses
import math
import os
import re
import types
from collections.abc import Callable, Iterator
from typing import Any

from jaxlib import _jax

from jaxcoll._src.base import config
from jaxcoll._src.compat import gloo_port

# JAX answers a missed deadline by aborting, so jaxcoll keeps the deadlines and the heartbeats.
_FOREVER_SECONDS = 10**8


def _state() -> Any:
    from jax._src import distributed

    return distributed.global_state


def serve(address: str, size: int) -> object:
    """Runs a coordination service, which one rank's death does not spread through."""
    return _jax.get_distributed_runtime_service(
        address,
        size,
        heartbeat_timeout=_FOREVER_SECONDS,
        cluster_register_timeout=_FOREVER_SECONDS,
        recoverable=True,
    )


def connect(address: str, relay: str, rank: int, size: int, options: dict[str, Any]) -> None:
    """`jax.distributed.initialize`, against a service that another process runs.

    The client reaches it through `relay`, an abstract Unix socket.
    """
    import jax

    jax.config.update("jax_enable_recoverability", True)
    start_service = _jax.get_distributed_runtime_service
    make_client = _jax.get_distributed_runtime_client

    def make_relayed_client(_: str, *args: Any, **kwargs: Any) -> Any:
        with _with_variable("grpc_proxy", ""):  # Or gRPC would go through `http_proxy`.
            return make_client(f"unix-abstract:{relay}", *args, **kwargs)

    # JAX has no switch that keeps rank 0 from starting a service of its own.
    _jax.get_distributed_runtime_service = lambda *args, **kwargs: None
    _jax.get_distributed_runtime_client = make_relayed_client
    try:
        jax.distributed.initialize(
            address,
            size,
            rank,
            cluster_detection_method="deactivate",
            initialization_timeout=_FOREVER_SECONDS,
            heartbeat_timeout_seconds=_FOREVER_SECONDS,
            **options,
        )
    finally:
        _jax.get_distributed_runtime_service = start_service
        _jax.get_distributed_runtime_client = make_client


def skip_shutdown() -> None:
    """JAX's exit handler would wait minutes for a service that is cut off, or fail if it died."""
    state = _state()

    def abandon() -> None:
        _keep_forever((state.client, state.preemption_sync_manager))
        state.client = state.preemption_sync_manager = None

    state.shutdown = abandon


def has_preemption_service() -> bool:
    import jax

    return bool(jax.config.values["jax_enable_preemption_service"])


def before_preemption_checks(callback: Callable[[], None]) -> None:
    """Calls `callback` whenever the program calls `reached_preemption_sync_point`."""
    manager = _state().preemption_sync_manager

    def reached_sync_point(step: int) -> bool:
        callback()
        return bool(manager.reached_sync_point(step))

    _state().preemption_sync_manager = types.SimpleNamespace(
        reached_sync_point=reached_sync_point, shutdown=manager.shutdown
    )


def answer_preemption_checks_alone(answer: Callable[[int], bool]) -> None:
    """Without `jax.distributed`, JAX's `reached_preemption_sync_point` is always false."""
    from jax.experimental import multihost_utils

    ask_service = multihost_utils.reached_preemption_sync_point

    def reached_preemption_sync_point(step_id: int) -> bool:
        return answer(step_id) if _state().client is None else ask_service(step_id)

    multihost_utils.reached_preemption_sync_point = reached_preemption_sync_point


def wants_tls() -> bool:
    import jax

    options = ("jax_mtls_cert_file", "jax_distributed_verify_secure_credentials")
    return any(getattr(jax.config, option, None) for option in options)


def rank_and_size() -> tuple[int, int] | None:
    """Gives None unless `jax.distributed` is initialized."""
    state = _state()
    return None if state.client is None else (state.process_id, state.num_processes)


def coordinator_host() -> str:
    return str(_state().coordinator_address).rpartition(":")[0].strip("[]")


def backends_started() -> bool:
    from jax._src import xla_bridge

    # Not backends_are_initialized(), whose lock is held for as long as a start-up is stuck.
    return xla_bridge._default_backend is not None


def platforms() -> list[str]:
    """The names of JAX's back ends, the default first: 'cuda' where JAX itself says 'gpu'."""
    from jax._src import xla_bridge

    default = xla_bridge.get_backend()
    backends = xla_bridge.backends()
    return sorted(backends, key=lambda name: backends[name] is not default)


def platform_of(device: Any) -> str:
    """Its name among `platforms()`."""
    from jax._src import xla_bridge

    names = (name for name, client in xla_bridge.backends().items() if client is device.client)
    return str(next(names, device.platform))


def start_backends(gloo_host: str) -> None:
    """Starts JAX's back ends. Gloo listens on `gloo_host`, not where the host's name points."""
    import jax
    from jax._src import xla_bridge

    def make_cpu_client() -> Any:
        # A process's own devices use Gloo too, perhaps in an executable that we never see.
        is_alone = _count_cpu_devices() == 1
        with gloo_port.blocking_the_new_one() if is_alone else contextlib.nullcontext():
            gloo = _jax.make_gloo_tcp_collectives(_state().client, hostname=gloo_host)
        return xla_bridge.make_cpu_client(gloo)

    factories = xla_bridge._backend_factories
    if jax.config.values["jax_cpu_collectives_implementation"] == "gloo":
        factories["cpu"] = dataclasses.replace(factories["cpu"], factory=make_cpu_client)
        reserve_cpu_thread()
    # Gloo's sockets must outlast the interpreter, because slower ranks may still read from them.
    _keep_forever(dict(xla_bridge.backends()))


def reserve_cpu_thread() -> None:
    """Gives the CPU back end of a job of several processes a thread more than it has devices.

    XLA runs a program on several devices beside one on a single device, and is sure to have threads
    only for the first. Ranks that gave their last thread to different programs would deadlock. So
    would an elastic worker, whose callback runs a program while its other devices wait.

    The pool's size is fixed when the back end starts. A program that starts `jax.distributed`
    itself may do that before init(), and JAX has no hook there, so this wraps the factory.
    """
    from jax._src import xla_bridge

    registration = xla_bridge._backend_factories["cpu"]
    xla_bridge._backend_factories["cpu"] = dataclasses.replace(
        registration, factory=lambda: _with_a_spare_thread(registration.factory)
    )


def _with_a_spare_thread(make_client: Callable[[], Any]) -> Any:
    devices = _count_cpu_devices()
    asked = os.environ.get("PJRT_NPROC") or os.environ.get("NPROC", "")
    threads = int(asked) if asked.isdecimal() else len(os.sched_getaffinity(0))
    variable = config.variable_of("elastic")
    is_elastic = config.settings({variable: os.environ.get(variable, "0")}).elastic
    if is_elastic and devices > 1:
        _let_devices_wait()
    if (_state().num_processes == 1 and not is_elastic) or devices == 1 or threads > devices:
        return make_client()
    with _with_variable("PJRT_NPROC", str(devices + 1)):
        return make_client()


def _let_devices_wait() -> None:
    """XLA would abort when they have waited a minute for the one that calls the other workers."""
    flag = "--xla_cpu_collective_call_terminate_timeout_seconds"
    flags = os.environ.get("XLA_FLAGS", "")
    if flag not in flags and not os.path.isfile(flags):  # It may name a file of flags instead.
        seconds = int(min(config.settings().timeout, 1e6)) + 60  # After the call's own deadline.
        os.environ["XLA_FLAGS"] = f"{flags} {flag}={2 * seconds}".lstrip()


@contextlib.contextmanager
def _with_variable(name: str, value: str) -> Iterator[None]:
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


def _count_cpu_devices() -> int:
    import jax

    if (count := jax.config.values["jax_num_cpu_devices"]) >= 0:
        return int(count)
    flags = os.environ.get("XLA_FLAGS", "")
    return int([1, *re.findall(r"xla_force_host_platform_device_count=(\d+)", flags)][-1])


def _keep_forever(value: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def put(key: str, value: bytes) -> None:
    _state().client.key_value_set_bytes(key, value)


def get(key: str, seconds: float) -> bytes | None:
    """Gives None if nobody puts `key` in time. With no time, also if the service is gone."""
    client = _state().client
    try:
        if not seconds:
            return client.key_value_try_get_bytes(key)
        return client.blocking_key_value_get_bytes(key, math.ceil(seconds * 1000))
    except _jax.JaxRuntimeError as error:
        if seconds and "DEADLINE_EXCEEDED" not in str(error):
            raise
        return None


def list_directory(directory: str) -> dict[str, bytes]:
    """The values under `directory`, by the last part of their keys."""
    entries = _state().client.key_value_dir_get_bytes(directory)
    return {key.rpartition("/")[2]: value for key, value in entries}
