"""Turns the command line of `jaxcoll run` into the plan of a job."""

import argparse
import os
import shlex
import shutil
import sys
from collections.abc import Callable
from typing import NoReturn, TypeVar

from jaxcoll._src.base import config
from jaxcoll._src.base.errors import UsageError
from jaxcoll._src.cli.run import environment, fleet, hosts, job

_Value = TypeVar("_Value")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. For example: jaxcoll run -np 2 train.py --lr 3e-4")


def main(argv: list[str]) -> int:
    parser = _make_parser()
    options = parser.parse_args(argv)
    words = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not words:
        parser.error("there is no script or command to run")
    if options.min_np is not None and options.min_np > options.np:
        raise UsageError(f"--min-np {options.min_np} is more than -np {options.np}. Lower it.")
    exports = environment.parse_exports(options.exports)
    if options.compression is not None:
        exports[config.variable_of("compression")] = options.compression
    if options.elastic:
        exports[config.variable_of("elastic")] = "1"
    if options.min_np is not None and environment.settings(exports).elastic:
        exports[config.variable_of("min_size")] = str(options.min_np)
    environment.settings(exports).check_compression()
    listed = fleet.listed_hosts(options)
    is_script = words[0].endswith(".py")
    plan = job.Plan(
        command=[sys.executable, *words] if is_script else words,
        script=words[0] if is_script else None,
        size=options.np,
        hosts=listed or [hosts.Host("localhost", options.np)],
        ssh=fleet.parse_ssh(options.ssh),
        exports=exports,
        # A bad variable is then one error, and not one from each rank.
        settings=environment.settings(exports),
        port=options.port,
        max_restarts=options.max_restarts,
        min_size=options.min_np,
        grace=options.grace,
    )
    placement = hosts.place(plan.hosts, plan.size)
    if listed is None:  # Other hosts may have what this one lacks, and each checks for itself.
        _check_command(words[0], exports.get("PATH"))
    if options.dry_run:
        print(_describe(plan, placement))
        return 0
    return job.run(plan)


def _make_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="jaxcoll run",
        usage="%(prog)s -np N [-H HOSTS | --hostfile FILE] [options] COMMAND [arguments]",
        description="Starts N processes, here or over ssh, as the ranks of one JAX job.",
        allow_abbrev=False,
    )
    count = _argument(config.parse_count)
    parser.add_argument(
        "-np",
        "--np",
        type=count,
        required=True,
        metavar="N",
        help="how many processes; they fill the hosts' slots in order",
    )
    fleet.add_arguments(parser)
    parser.add_argument(
        "--port",
        type=_argument(_parse_port),
        default=0,
        help="the coordinator's port on the first host (default: a free one)",
    )
    parser.add_argument(
        "--elastic",
        action="store_true",
        help="go on when workers leave and join; the program must use jaxcoll.elastic.run",
    )
    parser.add_argument(
        "--max-restarts",
        type=_argument(config.parse_rank),
        default=0,
        metavar="N",
        help="how often to start the job again after a failure, or with --elastic only the worker "
        "(default: 0)",
    )
    parser.add_argument(
        "--min-np",
        type=count,
        metavar="N",
        help="leave out hosts that cannot be used, while there are slots for N processes; with "
        "--elastic, the job waits while it has fewer",
    )
    parser.add_argument(
        "--grace",
        type=_argument(config.parse_seconds),
        default=30.0,
        metavar="SECONDS",
        help="how long ranks may take to save after SIGTERM or Ctrl-C (default: %(default)g)",
    )
    parser.add_argument(
        "--compression",
        choices=[*config.STATELESS_CODECS, "none"],
        help="the codec for the sums of the parameters' gradients in a sharded jit",
    )
    parser.add_argument("--dry-run", action="store_true", help="print the plan, and start nothing")
    parser.add_argument(
        "command",
        nargs=argparse.REMAINDER,
        metavar="COMMAND",
        help="a .py file, which this Python runs, or any program; what follows is passed on",
    )
    return parser


def _argument(parse: Callable[[str], _Value]) -> Callable[[str], _Value]:
    def convert(text: str) -> _Value:
        try:
            return parse(text)
        except ValueError as expected:
            raise argparse.ArgumentTypeError(f"{text!r} is not {expected}") from None

    return convert


def _parse_port(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 65536:
        raise ValueError("a port from 1 to 65535")
    return int(text)


def _check_command(program: str, path: str | None) -> None:
    if program.endswith(".py"):
        if not os.path.isfile(program):
            raise UsageError(f"there is no script {program!r}. Give its path from {os.getcwd()}.")
    elif shutil.which(program, path=path) is None:
        if os.path.isfile(program):
            raise UsageError(
                f"{program!r} cannot be run. Make it executable and give it as a path, such as "
                "./name, or put its interpreter before it."
            )
        raise UsageError(f"there is no command {program!r}. Check the spelling and PATH.")


def _describe(plan: job.Plan, placement: dict[hosts.Host, range]) -> str:
    """Variables appear without their values, which may be secret."""
    local = {host for host in placement if fleet.is_this_host(host)}
    rows = {
        "command": shlex.join(plan.command),
        "directory": environment.directory(),
        "coordinator": f"{f'port {plan.port}' if plan.port else 'a free port'} of {plan.hosts[0]}",
    }
    if len(local) < len(placement):
        rows["carried"] = " ".join(sorted(environment.variables(plan.exports, remote=True)))
    for host, ranks in placement.items():
        label = f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {ranks[0]}-{ranks[-1]}"
        rack = f", rack {host.rack}" if host.rack else ""
        way = "this host" if host in local else f"through {shlex.join(plan.ssh)}"
        rows[label] = f"{host}{rack}, {way}"
    width = max(map(len, rows)) + 2
    text = "\n".join(f"{label:{width}}{value}" for label, value in rows.items())
    return text.encode(errors="backslashreplace").decode()
