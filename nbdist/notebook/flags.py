"""Reads the magics' command lines. Every mistake is a one-line UsageError."""

from __future__ import annotations

import argparse
import difflib
import functools
import keyword
import re
import shlex
from collections.abc import Iterable
from typing import Any, NoReturn

from IPython.core.error import UsageError

from nbdist.errors import SpecError
from nbdist.values.durations import UNITS, to_seconds

# What word processors and chat programs make of hyphens.
_LONG_DASH = "[\u2010-\u2015\u2212]"
# The nearest spelling of these is `restart` or `resume`, which do something else.
_SYNONYMS = dict.fromkeys(("restore", "revert", "recover", "undo"), "rollback")


def suggestion(word: str, known: Iterable[str]) -> str:
    choices = list(known)
    meant = _SYNONYMS.get(word)
    near = [meant] if meant in choices else difflib.get_close_matches(word, choices, 1)
    return f"Did you mean {near[0]}?" if near else f"Choose from {', '.join(choices)}."


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str) -> None:
        super().__init__(prog, add_help=False, allow_abbrev=False)

    @property
    def flags(self) -> list[str]:
        return list(self._option_string_actions)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{self.prog}: {message}")

    def read(self, words: list[str]) -> argparse.Namespace:
        has_operands = any(not action.option_strings for action in self._actions)
        parse = self.parse_known_intermixed_args if has_operands else self.parse_known_args
        options, extra = parse(words)
        if extra and extra[0].startswith("-"):
            flag = extra[0].partition("=")[0]
            self.error(f"unknown flag {flag}. {suggestion(flag, self.flags)}")
        if extra and f"--{extra[0]}" in self.flags:
            self.error(f"unexpected {extra[0]!r}. Did you mean --{extra[0]}?")
        if extra and extra[0].lower() in UNITS:
            self.error(f"unexpected {extra[0]!r}. Write a time without a space, as in 5m.")
        if extra:
            self.error(f"unexpected {extra[0]!r}. Separate the items of a list with commas.")
        return options


@functools.lru_cache(maxsize=32)
def read_for_cell(words: tuple[str, ...]) -> argparse.Namespace:
    """Cells repeat their flags, and argparse is slow. Nobody may change the answer."""
    return CELL.read(list(words))


def split_line(line: str, shell: Any) -> list[str]:
    """Words, after `{x}` and `$x` are filled in and a comment is dropped."""
    line = re.sub(r"""("[^"]*"|'[^']*')|(?:^|\s)#.*""", lambda match: match[1] or "", line)
    line = plain_dashes(line)

    def fill(match: re.Match[str]) -> str:
        if match[1]:  # Single quotes keep their text, as in a shell.
            return match[1]
        try:
            value = eval(match[2] or match[3], shell.user_ns)
        except Exception as error:
            raise UsageError(
                f"cannot fill in {match[0]}: {type(error).__name__}: {error}"
            ) from None
        if isinstance(value, (list, tuple, range)):  # A list of one id is not a count.
            return "".join(f"{item}," for item in value)
        return str(value)

    line = re.sub(r"('[^']*')|\$?\{([^{}]+)\}|\$([^\W\d]\w*)", fill, line)
    try:
        words = shlex.split(line)
    except ValueError as error:
        raise UsageError(f"cannot read the flags: {error}") from None
    joined: list[str] = []
    for word in words:
        if joined and not word.startswith("-") and (joined[-1].endswith(",") or word[:1] == ","):
            joined[-1] += word
        else:
            joined.append(word)
    return joined


def plain_dashes(line: str) -> str:
    def mend(match: re.Match[str]) -> str:
        return match["quoted"] or ("--" if match["long"] else "-")

    dashes = rf"-?{_LONG_DASH}+-?"
    places = (
        r"""(?P<quoted>"[^"]*"|'[^']*')""",
        rf"(?P<long>(?<!\S){dashes}(?=[a-z]{{2}}))",
        rf"(?<!\S){dashes}|(?<=\d){_LONG_DASH}(?=\d)",
    )
    return re.sub("|".join(places), mend, line.replace("\N{NO-BREAK SPACE}", " "))


def name(text: str) -> str:
    if not text.isidentifier() or keyword.iskeyword(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not the name of a variable")
    return text


def fetched_names(text: str) -> list[str]:
    if part := re.search(r"(\w+)[.\[]", text):
        raise argparse.ArgumentTypeError(
            f"it takes whole variables, as in %nbdist fetch {part[1]}, and takes a model out of "
            "its wrappers. For a part, use %%prun --out"
        )
    return names(text)


def names(text: str) -> list[str]:
    return [name(part.strip()) for part in text.rstrip(",").split(",")]


def seconds(text: str) -> float:
    """The type of every flag that takes a length of time."""
    try:
        return to_seconds(text)
    except SpecError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def assignment(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    return key, value


def _with_devices(prog: str) -> Parser:
    parser = Parser(prog)
    devices = parser.add_mutually_exclusive_group()
    devices.add_argument("--gpus")
    devices.add_argument("--cpus")
    return parser


def cell_parser() -> Parser:
    parser = _with_devices("%%prun")
    parser.add_argument("--restart", action="store_true")
    parser.add_argument("--ranks")
    parser.add_argument("--solo", action="store_true")
    parser.add_argument("--out", type=name)
    parser.add_argument("--reduce")
    parser.add_argument("--push", type=names, action="extend", default=[])
    parser.add_argument("--scatter", type=names, action="extend", default=[])
    parser.add_argument("--show")
    parser.add_argument("--timeout", type=seconds)
    parser.add_argument("--background", action="store_true")
    parser.add_argument("--now", action="store_true")
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--trace", nargs="?", const="")
    parser.add_argument("-s", action="append", default=[])
    parser.add_argument("-l", action="append", default=[])
    parser.add_argument("-D")
    parser.add_argument("-T")
    parser.add_argument("-q", action="store_true")
    return parser


def start_parser() -> Parser:
    parser = _with_devices("%nbdist start")
    parser.add_argument("--env", type=assignment, action="append", default=[])
    parser.add_argument("--backend")
    parser.add_argument("--slurm", action="store_true")
    parser.add_argument("--name")
    parser.add_argument("--idle")
    for flag in ("hosts", "python", "interface", "nodes", "partition", "time", "account", "sbatch"):
        parser.add_argument(f"--{flag}")
    return parser


def fetch_parser() -> Parser:
    parser = Parser("%nbdist fetch")
    parser.add_argument("names", type=fetched_names, nargs="+", metavar="NAMES")
    parser.add_argument("--ranks")
    parser.add_argument("--timeout", type=seconds)
    parser.add_argument("--now", action="store_true")  # It always is.
    return parser


FETCH = fetch_parser()


def snapshot_parser(prog: str) -> Parser:
    parser = Parser(prog)
    parser.add_argument("name", nargs="?")
    parser.add_argument("variables", nargs="*")
    parser.add_argument("--only", nargs="+", action="extend", default=[])
    return parser


def snapshots_parser() -> Parser:
    parser = Parser("%nbdist snapshots")
    parser.add_argument("--drop", nargs="+", action="extend", default=[])
    parser.add_argument("--drop-all", action="store_true")
    return parser


SNAPSHOT = snapshot_parser("%nbdist snapshot")
ROLLBACK = snapshot_parser("%nbdist rollback")
SNAPSHOTS = snapshots_parser()


def attach_parser() -> Parser:
    parser = Parser("%nbdist attach")
    parser.add_argument("name", nargs="?")
    parser.add_argument("--name", dest="named")
    parser.add_argument("--force", "-f", action="store_true")
    return parser


ATTACH = attach_parser()
CELL = cell_parser()
START = start_parser()


def is_for_profiler(line: str) -> bool:
    """Whether a `%%prun` line has something, and nothing that is ours or a typo of ours."""
    words = plain_dashes(line).partition(" #")[0].split()
    ours = (word.startswith("--") or f"-{word.partition('=')[0]}" in CELL.flags for word in words)
    is_bare_flag = len(words) == 1 and f"--{words[0]}" in CELL.flags
    return bool(words) and not (words[0].startswith("#") or is_bare_flag or any(ours))
