"""`%nbdist snapshot`, `rollback` and `snapshots`."""

from __future__ import annotations

import argparse
import contextlib
import time
from collections.abc import Iterator

from nbdist.errors import interruption
from nbdist.notebook import flags
from nbdist.pool.device_pool import DevicePool
from nbdist.values.durations import in_words
from nbdist.values.tables import table
from nbdist.wire.catalog import Record, Report
from nbdist.wire.memory import in_units


def take(pool: DevicePool, words: list[str]) -> None:
    if set(words[:1]) & set(flags.SNAPSHOTS.flags):
        return manage(pool, words)
    options = flags.SNAPSHOT.read(words)
    with _whole_or_not("snapshot", "%nbdist snapshots shows which"):
        report = pool._control.take_snapshot(options.name, _only(options))
    size = in_units(report.record.slot.size)
    return _show(report, f"Snapshot `{report.record.name}` ({size}) has")


def roll_back(pool: DevicePool, words: list[str]) -> None:
    options = flags.ROLLBACK.read(words)
    with _whole_or_not("rollback", "run it again to be sure"):
        report = pool._control.roll_back(options.name, _only(options))
    _show(report, f"Snapshot `{report.record.name}`, from {_age(report.record)}, restored")
    such_as = "" if report.record.plain else ", such as a step counter,"
    print(f"Other variables{such_as} and a loader's position stay as they are.")


def manage(pool: DevicePool, words: list[str]) -> None:
    options = flags.SNAPSHOTS.read(["--drop", *words[1:]] if words[:1] == ["drop"] else words)
    if options.drop or options.drop_all:
        names = [name for word in options.drop for name in word.split(",") if name]
        dropped = pool._control.drop_snapshots(None if options.drop_all else names)
        print(f"Dropped {', '.join(dropped) or 'nothing'}.")
        return
    catalog = pool._control.catalog()
    rows = [
        (
            record.name,
            f"{time.strftime('%H:%M:%S', time.localtime(record.time))}, {_age(record)}",
            in_units(record.slot.size),
            record.contents.replace("`", ""),
        )
        for record in catalog.records
    ]
    print(table([("name", "taken", "size", "holds"), *rows]) if rows else "There is no snapshot.")
    if catalog.spare:
        print(f"{in_units(catalog.spare.size)} more is kept for the next, until one is dropped.")


@contextlib.contextmanager
def _whole_or_not(what: str, way: str) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        text = f"the {what} was interrupted. It was made whole or not at all; {way}"
        raise interruption(text) from None


def _only(options: argparse.Namespace) -> str | None:
    return ",".join(word.strip(",") for word in (*options.variables, *options.only)) or None


def _age(record: Record) -> str:
    return f"{in_words(max(0, time.time() - record.time))} ago"


def _show(report: Report, start: str) -> None:
    print(f"{start} {report.record.contents}, and each rank's random state.")
    for note in report.notes:
        print(f"Note: {note}.")
