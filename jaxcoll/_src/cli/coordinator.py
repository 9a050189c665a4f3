"""`jaxcoll coordinator`: the coordinator of one job, as a command of its own."""

import argparse
import asyncio
import contextlib
import dataclasses
import os
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from jaxcoll._src.base import config
from jaxcoll._src.base.config import Address
from jaxcoll._src.base.errors import JobError, UsageError, tag
from jaxcoll._src.runtime.coordinator import connection, hosting
from jaxcoll._src.runtime.coordinator.coordinator import Coordinator
from jaxcoll._src.runtime.elastic import messages
from jaxcoll._src.runtime.elastic.service import Service
from jaxcoll._src.runtime.network import protocol


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. For example: jaxcoll coordinator -np 4 node-a:29500")


def main(argv: list[str]) -> NoReturn:
    settings = config.settings()
    address, size, settings = _parse(argv, settings)
    connection.allow_many_files()
    listener = hosting.listen(address, "the coordinator")
    if settings.elastic:
        os._exit(_serve_elastic(Service(listener, settings, report=_say), address, size))
    coordinator = Coordinator(listener, size, settings, report=_say)
    _say(f"waiting at {address} for {size} workers")
    # The service's destructor would wait for clients that are gone.
    os._exit(asyncio.run(_serve(coordinator, address)))


async def _serve(coordinator: Coordinator, address: Address) -> int:
    """Gives the exit status."""
    signals: list[int] = []

    def stop(number: int) -> None:
        signals.append(number)
        stopped = f"the coordinator at {address} was stopped. Start the job again."
        coordinator.stop(stopped + tag("coordinator"))

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop, number)
    try:
        await coordinator.run()
        fault = coordinator.first_fault
    except JobError as error:
        fault = error.args[0]
    if signals:
        return 128 + signals[0]
    _say(fault or "all done")
    return int(bool(fault))


def _serve_elastic(service: Service, address: Address, size: int) -> int:
    """Gives the exit status."""
    signals: list[int] = []

    def stop(number: int, frame: object) -> None:
        signals.append(number)
        service.stop(f"the coordinator at {address} was stopped. Start the job again.")

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    _say(f"waiting at {address} for {size} workers. More may come and go later")
    end = service.run()
    if signals:
        return 128 + signals[0]
    _say(end.text if end.is_failure else "all done")
    return int(end.is_failure)


def _parse(argv: list[str], settings: config.Settings) -> tuple[Address, int, config.Settings]:
    parser = _Parser(
        prog="jaxcoll coordinator",
        description="Serves one job, whose workers have this address in JAXCOLL_COORDINATOR. "
        "They need no rank and no size.",
        epilog="It must run until the job ends, and its status is 0 if every rank finished. Start "
        "it before any worker on this host that has JAXCOLL_RANK=0, which would take the port.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "-np",
        "--np",
        type=_argument(config.parse_count),
        default=settings.size,
        metavar="N",
        help="how many workers (default: JAXCOLL_SIZE)",
    )
    parser.add_argument(
        "--elastic",
        action="store_true",
        default=settings.elastic,
        help="let workers leave and join, once N have begun the job (default: JAXCOLL_ELASTIC)",
    )
    parser.add_argument(
        "--min-np",
        type=_argument(config.parse_count),
        metavar="M",
        help="with fewer workers, an elastic job waits (default: JAXCOLL_MIN_SIZE, or 1)",
    )
    parser.add_argument(
        "address",
        type=_argument(config.parse_address),
        default=settings.coordinator,
        nargs="?",
        metavar="HOST:PORT",
        help="where to listen (default: JAXCOLL_COORDINATOR)",
    )
    options = parser.parse_args(argv)
    address, size = options.address, options.np
    if not isinstance(address, Address):
        parser.error("the coordinator needs a host:port to listen on")
    least, most = (1, messages.MAX_WORKERS) if options.elastic else (2, protocol.MAX_RANKS)
    if size is None or not least <= size <= most:
        parser.error(f"the coordinator needs -np, from {least} to {most}")
    if options.min_np and not options.elastic:
        parser.error("--min-np needs --elastic")
    min_size = options.min_np or settings.min_size
    if options.elastic and min_size > size:
        parser.error(f"the minimum of {min_size} workers is above -np {size}")
    settings = dataclasses.replace(settings, size=size, elastic=options.elastic, min_size=min_size)
    return address, size, settings


def _argument(parse: Callable[[str], object]) -> Callable[[str], object]:
    def convert(text: str) -> object:
        try:
            return parse(text)
        except ValueError as expected:
            raise argparse.ArgumentTypeError(f"{text!r} is not {expected}") from None

    return convert


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # A closed terminal or pipe is no reason to end the job.
        print(f"jaxcoll: {text}", file=sys.stderr, flush=True)
