"""All the items of a map see the values that it began with, whatever later calls bring."""

from __future__ import annotations

import contextlib
import copy
import os
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from nbdist.wire import objects, scopes, switches
from nbdist.wire.codec import main_namespace
from nbdist.wire.messages import Surroundings


@dataclass
class _Place:
    read: Callable[[], Any]
    write: Callable[[Any], Any]
    other: Any  # The map's value, but during its batches the newer one.

    def swap(self) -> None:
        value, self.other = self.other, self.read()
        self.write(value)


class Earlier:
    """Each `keep` comes just before the change."""

    def __init__(self) -> None:
        self.names: frozenset[str] = frozenset()  # The notebook's that the map may reach.
        self._places: dict[Hashable, _Place] = {}

    def keep_names(self, replaced: set[str], edited: set[str]) -> None:
        namespace = main_namespace()
        for name in self.names & (replaced | edited):
            read = partial(scopes.look_up, name, namespace)
            if read() is not objects.GONE:
                write = partial(scopes.bind, name, namespace=namespace)
                self._keep(name, read, write, _copy if name in edited else None)

    def keep_definitions(self, definitions: Iterable[Any]) -> None:
        """A class or a function is its own copy, so its attributes are kept."""
        for owner in definitions:
            write = partial(objects.overwrite, owner, objects.Form.CODE)
            self._keep(owner, partial(objects.contents, owner), write, _copy_each)

    def keep_surroundings(self, changes: Surroundings) -> None:
        for name in changes.env:
            self._keep(f"${name}", partial(os.environ.get, name), partial(_set_variable, name))
        if changes.cwd is not None:
            self._keep(os.getcwd, os.getcwd, os.chdir)
        if changes.switches.keys() - {switches.LOGGERS}:
            self._keep(switches.read, _read_switches, _write_switches)

    def _keep(self, key: Hashable, read: Any, write: Any, copied: Any = None) -> None:
        with contextlib.suppress(FileNotFoundError):  # The working folder is gone.
            if key not in self._places:
                self._places[key] = _Place(read, write, copied(read()) if copied else read())

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as afterwards:
            for place in self._places.values():
                place.swap()
                afterwards.callback(place.swap)
            yield


def _copy(value: Any) -> Any:
    with contextlib.suppress(Exception):  # The rank has put something in it that cannot be copied.
        return copy.deepcopy(value)
    with contextlib.suppress(Exception):
        return copy.copy(value)
    return value


def _copy_each(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: _copy(value) for name, value in attributes.items()}


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _read_switches() -> dict[str, Any]:
    return {name: value for name, value in switches.read().items() if name != switches.LOGGERS}


def _write_switches(values: dict[str, Any]) -> None:
    now = _read_switches()
    switches.apply({name: value for name, value in values.items() if value != now[name]})
