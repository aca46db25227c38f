"""The `nbdist` command, for named pools. It imports nothing heavy, and never attaches."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import shutil
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from nbdist.errors import NbdistError
from nbdist.pool.named import listing, registry

_FOLLOW_SECONDS = 0.1


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    for number in (signal.SIGPIPE, signal.SIGINT):  # As `| head` and Ctrl-C end other tools.
        signal.signal(number, signal.SIG_DFL)
    try:
        return int(options.run(options) or 0)
    except NbdistError as error:
        print(f"nbdist: {error}", file=sys.stderr)
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "nbdist",
        description="See and stop your named pools on this host. Start one in a notebook, with "
        "%nbdist start --name NAME.",
        epilog="The exit code is 1 if the pool is not running or does not answer, and 2 for a "
        "mistake in the command.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for run, text in (
        (_list, "list the running pools"),
        (_status, "show a pool's ranks and its job"),
        (_logs, "print a pool's output"),
        (_stop, "end a pool, and remove its log"),
    ):
        command = commands.add_parser(run.__name__[1:], help=text, description=text.capitalize())
        command.set_defaults(run=run)
        if run is not _list:
            command.add_argument("name", metavar="NAME")
        if run in (_list, _status):
            command.add_argument("--json", action="store_true", help="print JSON")
        if run is _logs:
            command.add_argument("-f", "--follow", action="store_true", help="until the pool ends")
    return parser


def _list(options: argparse.Namespace) -> None:
    pools = listing.summaries(registry.entries())
    print(json.dumps(pools, indent=2) if options.json else listing.overview(pools))


def _status(options: argparse.Namespace) -> bool:
    (pool,) = listing.summaries([registry.require(options.name)])
    print(json.dumps(pool, indent=2) if options.json else listing.details(pool))
    return not pool["ranks"] and pool["state"] != "starting"


def _stop(options: argparse.Namespace) -> None:
    registry.stop_named(options.name)


def _logs(options: argparse.Namespace) -> None:
    entry, path = registry.find(options.name), registry.folder_of(options.name) / registry.LOG
    if not path.exists():
        entry = registry.require(options.name)
    with contextlib.suppress(FileNotFoundError), open(f"{path}.1", "rb") as older:
        shutil.copyfileobj(older, sys.stdout.buffer)
    while True:
        with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
            while True:  # Each check comes before a read, so that the last lines are not lost.
                goes_on = options.follow and entry and registry.find(entry.name) == entry
                is_current = _is_at(path, file.fileno())
                shutil.copyfileobj(file, sys.stdout.buffer)
                sys.stdout.flush()
                if not (goes_on and is_current):
                    break
                time.sleep(_FOLLOW_SECONDS)
        if not (options.follow and entry and registry.find(entry.name) == entry):
            return


def _is_at(path: Path, fd: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(fd))
    except FileNotFoundError:
        return False
