"""Has XLA pass the programs of several processes through the rewrite.

XLA tells a transformation nothing but the module, and may call it on any thread. So a program that
is to be rewritten is marked first, with all that the rewrite depends on. JAX makes the key of its
persistent cache from the marked program, so the cache never mixes rewritten and plain ones.
"""

import collections
import contextlib
import contextvars
import gc
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir
from jax.interpreters.mlir import ir
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxcoll._src.base.errors import JaxcollError, JobError, UsageError
from jaxcoll._src.compat import compilation, distributed, gloo_port
from jaxcoll._src.core import buckets, source_lines
from jaxcoll._src.lowering import device_groups
from jaxcoll._src.lowering.intercept import explanation, gpu, hlo, rewrite
from jaxcoll._src.lowering.intercept.description import Options
from jaxcoll._src.runtime import backend
from jaxcoll._src.runtime import world as worlds
from jaxcoll._version import __version__

_MARK = "jaxcoll_intercept"
_ATTRIBUTES = "mhlo.frontend_attributes"
_CPU_COLLECTIVES = "jax_cpu_collectives_implementation"
_COMPILED_ELSEWHERE = ("jax_compilation_cache_dir", "jax_share_binary_between_hosts")
_FIX = "Set JAXCOLL_INTERCEPT=0 to leave XLA's own collectives to XLA"

_is_suspended = contextvars.ContextVar("jaxcoll_is_suspended", default=False)
_lock = threading.Lock()
_compiling: collections.Counter[str] = collections.Counter()  # By platform.
_rewritten: collections.Counter[str] = collections.Counter()  # By mark.


def install() -> None:
    compilation.before_compiling(_mark_or_leave_to_gloo)
    compilation.around_compiler(_compile)
    backend.start_checks.append(_check)


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """What is compiled meanwhile keeps XLA's collectives, as a reference for tests on one host."""
    token = _is_suspended.set(True)
    try:
        yield
    finally:
        _is_suspended.reset(token)


def _check() -> None:
    """Compiles a gradient's sum over all processes, which must become a call of the engines."""
    if not worlds.current().settings.intercepts:
        gloo_port.unblock()
    options = _options(jax.devices())
    # With no implementation of its own, JAX compiles no program for the CPUs of several processes.
    if options is None or (options.platform == "cpu" and not jax.config.values[_CPU_COLLECTIVES]):
        return
    mesh, whole = Mesh(np.array(jax.devices()), "all"), PartitionSpec()
    x = jax.ShapeDtypeStruct((1024,), np.float32, sharding=NamedSharding(mesh, whole))

    @jax.shard_map(mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
    def gradient(x: jax.Array) -> Any:
        return jax.linear_transpose(jax.named_call(lambda x: jax.lax.psum(x, "all")), x)(x)

    compilation.keep_mlir_threads()  # This starts them, in a program that may yet fork.
    try:
        with jax.set_mesh(mesh), compilation.without_persistent_cache():
            found = explanation.explain(jax.jit(gradient).lower(x).compile())
    except Exception as error:
        if isinstance(error, JobError) and _FIX in str(error):
            raise
        raise _broken_hook(str(error).removeprefix("jaxcoll: ")) from error
    worlds.current().has_programs_to_recompile = False  # This one never runs.
    if len(found) != 1 or found[0].engine == "xla" or found[0].codec != options.compression:
        raise _broken_hook("a test program was not rewritten")


def _broken_hook(cause: str) -> JaxcollError:
    # The fix comes early, since a slower rank quotes only the start of this.
    return JobError(
        f"XLA's collectives cannot be carried on JAX {jax.__version__}. {_FIX}, or install a JAX "
        "that this version of jaxcoll supports. This one's hook for module transformations does "
        f"not work as expected ({cause})."
    )


def _options(devices: Sequence[Any]) -> Options | None:
    """None if a program on these devices keeps XLA's collectives."""
    world = worlds.peek()
    if world is None or not world.is_initialized or not world.settings.intercepts:
        return None
    ranks = {device.process_index for device in devices}
    if len(ranks) == 1 or world.size == 1:
        return None
    platform = distributed.platform_of(devices[0])
    if platform != "cpu" and world.settings.compression is None:
        return None
    if platform not in world.backends:
        raise UsageError(
            f"a sharded jit cannot be compressed on {platform}, for which jaxcoll has no engine. "
            "Leave the compression out, or pass it to jaxcoll.value_and_grad."
        )
    crosses_hosts = platform == "cpu" and world.job.topology.spans_hosts(list(ranks))
    return Options(
        __version__,
        device_groups.locate(devices),
        buckets.bytes_on_trial
        or world.settings.bucket_bytes
        or (buckets.BYTES_BETWEEN_HOSTS if crosses_hosts else buckets.BYTES),
        world.settings.compression,
        platform,
    )


def _mark_or_leave_to_gloo(module: ir.Module, devices: Sequence[Any]) -> ir.Module:
    marked = _mark(module, devices)
    if marked is module and len(devices) > 1 and devices[0].platform == "cpu":
        gloo_port.unblock()
    return marked


def _mark(module: ir.Module, devices: Sequence[Any]) -> ir.Module:
    """Returns a marked copy, or `module` itself if XLA keeps its collectives."""
    if _is_suspended.get() or (options := _options(devices)) is None:
        return module
    world = worlds.peek()
    if world and world.size > 1 and not world.job.has_several_hosts:  # Gloo could take over.
        world.has_programs_to_recompile = True
        if world.closed_because is not None:
            return module
    with module.context, ir.Location.unknown():
        marked = ir.Module.parse(mlir.module_to_bytecode(module))
        attributes: Any = marked.operation.attributes
        if "mhlo.num_replicas" in attributes and attributes["mhlo.num_replicas"].value > 1:
            raise UsageError(f"cannot carry a program of several replicas. {_FIX}.")
        attributes[_ATTRIBUTES] = mlir.ir_attribute(
            _frontend_attributes(module) | {_MARK: options.to_text()}
        )
    if any(jax.config.values[option] for option in _COMPILED_ELSEWHERE):
        _register_lines(module)
    return marked


def _frontend_attributes(module: ir.Module) -> dict[str, Any]:
    attributes: Any = module.operation.attributes
    entries = attributes[_ATTRIBUTES] if _ATTRIBUTES in attributes else ()  # noqa: SIM401
    return {entry.name: entry.attr for entry in entries}


def _register_lines(module: ir.Module) -> None:
    """A program from the cache is not rewritten here, and holds only keys for the user's lines."""
    text = str(module.operation.get_asm(enable_debug_info=True, large_elements_limit=0))
    for path, number in set(re.findall(r'loc\("([^"]+)":(\d+)', text)):
        if source_lines.is_users(path):
            source_lines.key_of(path, int(number))


def _compile(module: ir.Module, compile: Callable[[], Any]) -> Any:
    if (mark := _frontend_attributes(module).get(_MARK)) is None:
        return compile()
    before = _rewritten[mark.value]
    with _transforming(Options.from_text(mark.value).platform):
        executable = compile()
    if _rewritten[mark.value] == before:
        raise _broken_hook("XLA did not call it")
    return executable


@contextlib.contextmanager
def _transforming(platform: str) -> Iterator[None]:
    """Only for as long as needed: XLA copies every module for it, with all of its constants."""
    with _lock:
        if _compiling[platform] == 0:
            compilation.add_transformation(_MARK, platform, _transform)
        _compiling[platform] += 1
    try:
        yield
    finally:
        with _lock:
            _compiling[platform] -= 1
            if _compiling[platform] == 0:
                compilation.remove_transformation(_MARK, platform)


@contextlib.contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """A large graph sets off Python's collector again and again, which would double the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _transform(data: bytes) -> bytes | None:
    module = hlo.Module(data)
    if (mark := module.frontend_attribute(_MARK)) is None:
        return None
    options = Options.from_text(mark)
    with _pause_garbage_collection():
        changed = (rewrite if options.platform == "cpu" else gpu).rewrite(module, options)
        result = module.serialize() if changed else None
    with _lock:
        _rewritten[mark] += 1
    return result
