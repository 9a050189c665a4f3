"""The order between the programs that one thread starts in process mode.

Before it starts a program with an ordered effect, JAX makes Python wait for the one before, and
raises that one's error again for ever after. A device runs a thread's programs in order anyway. So
each takes a token that is ready, and we wait only when the thread moves to another device.
"""

import contextlib
import threading
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax._src import config, dispatch, pjit

from jaxcoll._src.compat.effects import ProgramOrder


class _Place(NamedTuple):
    """The devices of a program."""

    number: int
    ready_token: Any


class _Thread(threading.local):
    stayed_at: _Place | None = None  # That of its last program, unless it moved there for that one.


_NOWHERE = -1

calling_threads: set[int] = set()  # Those that have started a program in process mode.

_places: dict[tuple[Any, ...], _Place] = {}
_places_lock = threading.Lock()
_thread = _Thread()

# The number of the place of the thread's last program. It is in the key of jit's C++ cache, and of
# no other. So a thread's first program, and one on another device, always comes through Python.
_place_number = config.config_ext.Config[int]("jaxcoll_place", _NOWHERE, include_in_jit_key=True)


def install() -> None:
    jax_token_input = dispatch.RuntimeTokenSet.get_token_input

    def token_input(tokens: Any, effect: Any, devices: Sequence[Any]) -> Any:
        if not isinstance(effect, ProgramOrder):
            return jax_token_input(tokens, effect, list(devices))
        key = tuple(devices)
        if key not in _places:
            token = jax_token_input(dispatch.RuntimeTokenSet(), effect, list(devices))
            # Some programs free memory by deleting all live arrays. This one has no bytes.
            token._buf.delete = lambda: None  # type: ignore[method-assign]
            with _places_lock:
                _places.setdefault(key, _Place(len(_places), token))
        _go_to(_places[key], tokens.current_tokens.get(effect))
        return _places[key].ready_token

    dispatch.RuntimeTokenSet.get_token_input = token_input  # type: ignore[method-assign, assignment]
    if threading.current_thread() is threading.main_thread():
        _place_number.set_local(0)  # Or its first call would make every jitted function miss once.


def token_to_repeat() -> Any | None:
    """The token that the program which has just started may take again, unseen by Python.

    None if the thread moved to start it: whenever JAX's cache has that key again, it must wait.
    """
    return _thread.stayed_at.ready_token if _thread.stayed_at else None


def _go_to(place: _Place, previous: Any) -> None:
    calling_threads.add(threading.get_ident())
    is_alive = previous is not None and not previous._buf.is_deleted()
    if is_alive and previous._buf.devices() != place.ready_token._buf.devices():
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # Its results carry its error.
            previous.block_until_ready()
    _thread.stayed_at = place if _place_number.value == place.number else None
    if _thread.stayed_at is None:
        # A function that is being traced has its key already, and must not seem to have stayed.
        _place_number.set_local(_NOWHERE if _is_tracing() else place.number)


def _is_tracing() -> bool:
    """Also within `jax.ensure_compile_time_eval`, where JAX's own state says that it is not."""
    return any(
        frame.f_code.co_name == "_infer_params" and frame.f_globals is vars(pjit)
        for frame, _ in traceback.walk_stack(None)
    )
