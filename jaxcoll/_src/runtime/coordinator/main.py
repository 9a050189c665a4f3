"""The script that a worker runs to start the coordinator."""

import importlib
import json
import os
import signal
import socket
import sys
import types
from typing import Any


def main(
    entry: str,
    listener_fd: int,
    parent_fd: int,
    settings: dict[str, Any],
    arguments: dict[str, Any],
    path: list[str],
    package_path: list[str],
) -> None:
    if os.fork():  # The worker is left with no child to reap, or to kill along with its own.
        os._exit(0)
    # A scheduler signals every process at once, and the ranks need us until they have saved.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)

    # An empty stand-in for the package, whose __init__ would spend a second importing JAX.
    package = sys.modules["jaxcoll"] = types.ModuleType("jaxcoll")
    package.__path__ = package_path
    sys.path[:] = path
    from jaxcoll._src.base.errors import JobError
    from jaxcoll._src.runtime.network import protocol

    parent = socket.socket(fileno=parent_fd)
    try:
        from jaxcoll._src.base.config import Settings
        from jaxcoll._src.runtime.coordinator import connection

        connection.allow_many_files()
        listener = socket.socket(fileno=listener_fd)
        importlib.import_module(entry).serve(listener, parent, Settings(**settings), **arguments)
    except Exception as error:  # We have no stderr, so the worker reports it.
        text = f"the coordinator, which this process starts, failed: {error!r}. Check its jaxlib."
        text = error.args[0] if isinstance(error, JobError) else text
        parent.sendall(protocol.encode_error(text) + b"\n")  # Unread after an earlier error.
    finally:
        os._exit(0)  # The service's destructor would wait for clients that are gone.


if __name__ == "__main__":
    main(**json.load(sys.stdin))  # Not in the command line, which would show the secret.
