"""The notebook's set-up of `logging`, as plain data, and the same set-up on a rank.

A logger travels as its name only. Those of installed libraries are left out, since each process's
import sets them up.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import logging
import os
import pickle
import re
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import cloudpickle

from nbdist.wire import residents, scopes

# These are libraries' too, though no package has their names.
_OTHERS = re.compile(r"IPKernelApp|Comm|nbdist|LoggingTensor|strobelight_.*|c10d-.*")


class Outlet(NamedTuple):
    """One handler."""

    target: str  # "stdout", "stderr", or a file's absolute path.
    level: int
    formatter: bytes
    filters: tuple[bytes, ...]


class Setup(NamedTuple):
    level: int = logging.NOTSET
    propagate: bool = True
    outlets: tuple[Outlet, ...] = ()
    filters: tuple[bytes, ...] = ()


def read() -> dict[str, Setup]:
    """By name. The root's is "", and its level is a switch of its own."""
    found = {"": Setup(outlets=_outlets(logging.root))} if logging.root.handlers else {}
    known = logging.root.manager.loggerDict
    for name in _users_names(len(known), len(sys.modules)):
        logger = known.get(name)
        if isinstance(logger, logging.Logger) and (logger.level or logger.handlers):
            filters = tuple(map(_packed, logger.filters))
            found[name] = Setup(logger.level, logger.propagate, _outlets(logger), filters)
    return {name: setup for name, setup in found.items() if setup != Setup()}


@functools.lru_cache(maxsize=1)
def _users_names(loggers: int, modules: int) -> list[str]:
    """This is asked before every call, and changes only with these two counts."""
    names = list(logging.root.manager.loggerDict)
    return [name for name in names if not _is_a_librarys(name.partition(".")[0])]


def _is_a_librarys(package: str) -> bool:
    is_module = package in sys.modules and package != "__main__"
    return bool(_OTHERS.fullmatch(package)) or (is_module and not scopes.is_users_module(package))


def _outlets(logger: logging.Logger) -> tuple[Outlet, ...]:
    """A handler of another kind, such as rich's, is shown on stderr if no other is shown."""
    targets = [(_target(handler), handler) for handler in logger.handlers]
    for handler in logger.handlers:
        if isinstance(handler, logging.FileHandler) and "a" not in handler.mode:
            _append_from_now_on(handler.stream)
    if not any(target in ("stdout", "stderr") for target, _ in targets):
        known = (logging.StreamHandler, logging.NullHandler)
        targets += [("stderr", h) for h in logger.handlers if not isinstance(h, known)][:1]
    return tuple(
        Outlet(target, h.level, _packed(h.formatter), tuple(map(_packed, h.filters)))
        for target, h in targets
        if target and target != os.devnull
    )


def _append_from_now_on(file: Any) -> None:
    """With mode "w" it would go on at its own offset, and write over the ranks' lines."""
    with contextlib.suppress(OSError, TypeError, ValueError):  # It is not open.
        fcntl.fcntl(file, fcntl.F_SETFL, fcntl.fcntl(file, fcntl.F_GETFL) | os.O_APPEND)


def _target(handler: logging.Handler) -> str | None:
    if isinstance(handler, logging.FileHandler):
        return handler.baseFilename
    return residents.stream_name(stream) if (stream := getattr(handler, "stream", None)) else None


def _packed(part: Any) -> bytes:
    """Empty for one that cannot be sent."""
    try:
        return _pickled(part)
    except Exception:
        return b""


@functools.lru_cache(maxsize=64)
def _pickled(part: Any) -> bytes:
    return bytes(cloudpickle.dumps(part))


# On a rank

_applied: dict[str, tuple[Setup, list[logging.Handler], list[Any]]] = {}


def apply(setups: dict[str, Setup]) -> None:
    for name in setups.keys() | _applied.keys():
        old, handlers, filters = _applied.get(name, (Setup(), [], []))
        if (new := setups.get(name, Setup())) == old:
            continue
        logger = logging.getLogger(name)
        _remove(logger, handlers)
        logger.filters = [own for own in logger.filters if own not in filters]
        if name:
            logger.setLevel(new.level)
            logger.propagate = new.propagate
        handlers = [_handler(logger, outlet) for outlet in new.outlets]
        logger.handlers += handlers
        logger.filters += (filters := _unpacked(new.filters))
        _applied[name] = new, handlers, filters


def clear_root() -> None:
    """Before the rank's own `basicConfig`, which would do nothing beside a handler."""
    _remove(logging.root, _applied[""][1] if "" in _applied else [])


def _remove(logger: logging.Logger, handlers: list[logging.Handler]) -> None:
    for handler in handlers:
        logger.removeHandler(handler)
        handler.close()


def _handler(logger: logging.Logger, outlet: Outlet) -> logging.Handler:
    handler = _Appender(outlet.target) if os.path.isabs(outlet.target) else None
    made: logging.Handler = handler or logging.StreamHandler(getattr(sys, outlet.target))

    def is_needed(_: object) -> bool:
        """A module that sets its logger up as it is imported does so on the rank too."""
        same = (other for other in logger.handlers if _target(other) == outlet.target)
        return all(other in _applied[logger.name if logger.parent else ""][1] for other in same)

    made.setLevel(outlet.level)
    made.setFormatter(next(iter(_unpacked([outlet.formatter])), None))
    made.filters = [is_needed, *_unpacked(outlet.filters)]
    return made


class _Appender(logging.FileHandler):
    def __init__(self, path: str) -> None:
        super().__init__(path, encoding="utf-8", delay=True)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            super().emit(record)
        except OSError:  # Another host may have no such folder.
            print(self.format(record), file=sys.stderr)


def _unpacked(parts: Iterable[bytes]) -> list[Any]:
    found = []
    for part in parts:
        with contextlib.suppress(Exception):  # Its lines then show without it.
            found.append(pickle.loads(part))
    return found
