"""Lets a program with process-mode calls take jit's C++ dispatch.

JAX keeps every program with an effect in Python, to pass its tokens. Ours takes the same token each
time, so the C++ cache can hold that as a constant argument. The token that it gives is the first
leaf of its results, whose root node hands it to `jax.effects_barrier`.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src import core, dispatch, pjit, tree_util
from jax._src.interpreters import pxla
from jax._src.lib import _jax

from jaxcoll._src.compat import program_order
from jaxcoll._src.compat.effects import Communication, ProgramOrder
from jaxcoll._src.compat.message_effect import Messaging

_ORDER = ProgramOrder()


class _TokenAndResults:
    """A pytree node that is never made: unflattening it gives only the results."""


def _keep_token(device: Any, children: Sequence[Any]) -> Any:
    tokens = dispatch.runtime_tokens
    tokens.current_tokens[_ORDER] = tokens.output_runtime_tokens[device] = core.Token(children[0])
    return children[1]


def install() -> None:
    program_order.install()
    jax.tree_util.register_pytree_node(_TokenAndResults, lambda _: ((), None), _keep_token)
    pjit._get_fastpath_data = functools.partial(_entry_for_jit, pjit._get_fastpath_data)
    create_cpp_call = pxla.MeshExecutable.create_cpp_call
    pxla.MeshExecutable.create_cpp_call = lambda self, params: _call_for_compiled(  # type: ignore[method-assign]
        create_cpp_call, self, params
    )


def _entry_for_jit(make: Callable[..., Any], executable: Any, *args: Any, **kwargs: Any) -> Any:
    if not _needs_only_our_token(executable):
        return make(executable, *args, **kwargs)
    return _with_token(make(_without_effects(executable), *args, **kwargs))


def _call_for_compiled(create: Callable[..., Any], executable: Any, params: Any) -> Any:
    """For `jit(f).lower(x).compile()`."""
    if not _needs_only_our_token(executable):
        return create(executable, params)
    run_in_python = create(_without_effects(executable), params)._cache_miss

    def cache_miss(*args: Any, **kwargs: Any) -> Any:
        results, entry, *rest = run_in_python(*args, **kwargs)
        return results, _with_token(entry), *rest

    name, keys = executable.unsafe_call.name, pxla.JitGlobalCppCacheKeys()
    return _jax.pjit(
        name, None, cache_miss, [], [], keys, tree_util.dispatch_registry, pxla.cc_shard_arg
    )


def _needs_only_our_token(executable: Any) -> bool:
    program = getattr(executable, "_unloaded_executable", None)
    return (
        program is not None
        and list(program.ordered_effects) == [_ORDER]
        and set(program.unordered_effects) <= {Communication(), Messaging()}
        and not program.host_callbacks
        and len(program.device_list) == 1
    )


def _without_effects(executable: Any) -> Any:
    """A copy for JAX to describe, and never to run."""
    call, executable = copy.copy(executable.unsafe_call), copy.copy(executable)
    call.ordered_effects, call.has_unordered_effects = [], False
    executable._unsafe_call = call
    return executable


def _with_token(entry: Any) -> Any:
    """Completes the cache's entry for the program that has just started. None stays in Python."""
    given = program_order.token_to_repeat()
    if entry is None or given is None:
        return None
    result = dispatch.runtime_tokens.current_tokens[_ORDER]._buf
    registry = tree_util.dispatch_registry
    trees = [registry.flatten(0)[1], entry.out_pytree_def]
    node = (_TokenAndResults, entry.xla_executable.local_devices()[0])
    return entry._replace(
        const_args=[given._buf, *entry.const_args],
        kept_var_bitvec=[True, *entry.kept_var_bitvec],
        in_shardings=[given._buf.sharding, *entry.in_shardings],
        in_device_local_layouts=[None, *entry.in_device_local_layouts],
        out_pytree_def=entry.out_pytree_def.from_node_data_and_children(registry, node, trees),
        out_avals=[result.aval, *entry.out_avals],
        out_shardings=[result.sharding, *entry.out_shardings],
        out_committed=[result.committed, *entry.out_committed],
    )
