"""`%%prun --profile`: the ranks' profiles as one table, under each rank's total."""

from __future__ import annotations

import io
import marshal
import os
import pstats
import re
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nbdist.errors import SpecError
from nbdist.notebook.flags import suggestion
from nbdist.values.tables import table
from nbdist.wire.messages import Done

_ROWS = 25  # Unless -l says otherwise. A training step calls thousands of functions.


class _Profile:
    """One rank's profile, in the shape that pstats reads."""

    def __init__(self, data: bytes) -> None:
        self.stats: dict[tuple[str, int, str], Any] = marshal.loads(data)

    def create_stats(self) -> None:
        """The rank has done so."""

    def summary(self) -> tuple[str, str, str]:
        own = {function: row[2] for function, row in self.stats.items()}
        # A straggler's peers take as long as it does, but spend the time waiting.
        waiting = sum(t for function, t in own.items() if "distributed_c10d" in str(function))
        path, line, name = max(own, key=own.__getitem__)
        busiest = f"{os.path.basename(path)}:{line}({name})" if line else name
        return f"{sum(own.values()):.3f} s", f"{waiting:.3f} s", busiest


def check(options: Namespace) -> None:
    """Before the cell runs, so that a typo does not cost its profile."""
    if not options.profile and (options.s or options.l or options.D or options.T or options.q):
        raise SpecError("-s, -l, -D, -T and -q are the profiler's flags; add --profile")
    if options.profile and options.trace is not None:
        raise SpecError("--profile would distort what --trace measures; use one at a time")
    for key in options.s:
        if key not in pstats.Stats().get_sort_arg_defs():
            hint = suggestion(key, pstats.Stats.sort_arg_dict_default)
            raise SpecError(f"-s {key}: no such order. {hint}")
    for limit in options.l:
        try:
            re.compile(limit)
        except re.error as error:
            raise SpecError(f"-l {limit}: not a count, a fraction or a pattern: {error}") from None
    for path in map(Path, filter(None, (options.D, options.T))):
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            raise SpecError(f"cannot write the profile to {path}; name a file in a writable folder")


def report(results: Mapping[int, Done], options: Namespace) -> str:
    """Writes the files that were asked for, and returns what to show."""
    profiles = {r: _Profile(done.profile) for r, done in sorted(results.items()) if done.profile}
    if not profiles:
        return ""
    totals = [(rank, *profile.summary()) for rank, profile in profiles.items()]
    text = io.StringIO()
    print(table([("rank", "total", "in collectives", "most time in"), *totals]), file=text)
    print("\nSummed over the ranks:", file=text)
    merged = pstats.Stats(*profiles.values(), stream=text)  # type: ignore[arg-type]
    if options.D:
        merged.dump_stats(options.D)
    merged.strip_dirs().sort_stats(*options.s or ["time"])
    merged.print_stats(*map(_limit, options.l or [str(_ROWS)]))
    if options.T:
        Path(options.T).write_text(text.getvalue(), encoding="utf-8")
    saved = [f"The profile is saved in {path}" for path in (options.D, options.T) if path]
    return "\n".join(saved if options.q else [text.getvalue().rstrip(), *saved])


def _limit(text: str) -> int | float | str:
    if text.isdecimal():
        return int(text)
    return float(text) if re.fullmatch(r"\d*\.\d+", text) else text
