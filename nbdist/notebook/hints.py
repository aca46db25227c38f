"""Tab completion, and hints after a NameError or a misplaced `%%prun`."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from IPython.core.completer import Completion

from nbdist.notebook import flags
from nbdist.notebook.auto import Auto
from nbdist.notebook.magics import Commands
from nbdist.pool.current import current_pool

if TYPE_CHECKING:
    from nbdist.pool.device_pool import DevicePool

Completions = Callable[[str, int], Iterable[Completion]]
_ANSWER_SECONDS = 1  # A rank that holds the GIL must not hold up the keyboard.


def completing(original: Completions, auto: Auto, namespace: dict[str, Any]) -> Completions:
    """Wraps the completer's entry point: in IPython 7, matchers see only the cursor's line."""

    def completions(text: str, offset: int) -> Iterator[Completion]:
        before = text[:offset].lstrip()
        line = before.rpartition("\n")[2]
        if magic := re.fullmatch(r"\s*(%%prun|%nbdist)(\s(?:.*[\s,=])?)([^\s,=]*)", line):
            word, choices = magic[3], _arguments(magic[1], magic[2], namespace)
        else:
            yield from original(text, offset)
            goes = before.startswith("%%prun") or (auto.on and not before.startswith("%%local"))
            name = re.search(r"(?<![\w.%])[^\W\d]\w*$", line)
            if not (goes and name and (pool := current_pool())):
                return
            word, choices = name[0], _names_on_ranks(pool) - namespace.keys()
        for choice in sorted(choices):
            if choice.startswith(word):
                yield Completion(offset - len(word), offset, choice, type="instance")

    return completions


def _arguments(magic: str, typed: str, namespace: dict[str, Any]) -> set[str]:
    words = typed.replace("=", " ").split()
    if magic == "%nbdist" and words[:1] == ["fetch"] and (pool := current_pool()):
        return {*flags.FETCH.flags, *pool._control.names_on_ranks(_ANSWER_SECONDS)}
    if magic == "%nbdist" and words[:1] in (["rollback"], ["snapshots"]):
        parser, pool = flags.ROLLBACK if words[0] == "rollback" else flags.SNAPSHOTS, current_pool()
        records = pool._control.catalog().records if pool else ()
        return {*parser.flags, *(record.name for record in records)}
    if magic == "%nbdist":
        if words[:1] in (["attach"], ["stop"]):
            from nbdist.pool.named import registry

            return {entry.name for entry in registry.entries()}
        choices = {(): Commands.names(), ("auto",): ["on", "off"], ("start",): flags.START.flags}
        return set(choices.get(tuple(words[:1]), ()))
    variables = {name for name in namespace if not name.startswith("_")}
    if words[-1:] == ["--reduce"]:
        from nbdist.values.fold import OPERATIONS

        return {*OPERATIONS, *(name for name in variables if callable(namespace[name]))}
    if words[-1:] in (["--push"], ["--scatter"]) or typed.rstrip().endswith(","):
        return variables
    return set(flags.CELL.flags)


def _names_on_ranks(pool: DevicePool) -> set[str]:
    from nbdist.wire.messages import INJECTED

    return pool._control.names_on_ranks(_ANSWER_SECONDS).union(INJECTED)


def refuse_misplaced_magic(lines: list[str]) -> list[str]:
    """IPython would run the lines above it, then say that it knows no such magic."""
    for line in lines:
        if found := re.match(r"get_ipython\(\)\.run_line_magic\('%(prun|local)'", line):
            text = (
                f"%%{found[1]} must be the first line of its cell. Move the comment or code that "
                "is above it below it"
            )
            return [f"raise __import__('IPython').core.error.UsageError({text!r})\n"]
    return lines


def explain_name_error(result: Any) -> None:
    error, pool = getattr(result, "error_in_exec", None), current_pool()
    if not isinstance(error, NameError) or pool is None:
        return
    from nbdist.wire.messages import INJECTED

    name = error.name
    if name in INJECTED or pool._names.is_assigned_on_ranks(name or ""):
        way = "" if name in INJECTED else f", or bring it here with %nbdist fetch {name} or --out"
        print(
            f"nbdist: `{name}` lives on the ranks. Use it in a %%prun cell{way}",
            file=sys.stderr,
        )
