"""Values to buffers and back."""

from __future__ import annotations

import contextlib
import io
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle

from nbdist.errors import TransferError
from nbdist.values import kinds
from nbdist.values.per_rank import PerRank
from nbdist.wire import definitions, residents
from nbdist.wire.arrays import ArrayReducer
from nbdist.wire.dicts import reduce_attribute_dict
from nbdist.wire.parcel import Buffer, Package
from nbdist.wire.torch_objects import reduce_torch_object

Namespace = dict[str, Any]
_FILES = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO)


class TryAgain(TransferError):
    """What could not be sent has become a resident."""


def main_namespace() -> Namespace:
    return vars(sys.modules["__main__"])


class Encoder(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles with large buffers set aside, and notes the global names that sent code uses."""

    def __init__(self, namespace: Namespace) -> None:
        self.namespace = namespace
        self.reads: set[str] = set()
        self.writes: set[str] = set()
        self.words: set[str] = set()
        self.homes: set[str] = set()  # "module", or "module:name" for a class or function.
        self.named_classes: set[str] = set()
        self.models: list[Any] = []  # With all the layers in them.
        self._arrays = ArrayReducer()
        self._stream = io.BytesIO()
        self._buffers: list[pickle.PickleBuffer] = []
        super().__init__(self._stream, protocol=5, buffer_callback=self._buffers.append)

    def buffers(self) -> list[memoryview]:
        return [memoryview(self._stream.getvalue()), *(buffer.raw() for buffer in self._buffers)]

    def has_random_generator(self) -> bool:
        one_of_each = {type(value): value for _, value in self.memo.copy().values()}
        return any(map(kinds.is_random_generator, one_of_each.values()))

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is FunctionType and value.__globals__ is self.namespace:
            used = definitions.globals_of(value.__code__)
            self.reads |= used.reads
            self.writes |= used.writes
            self.words |= used.words
            return definitions.reduce_main_function(value)
        if kind is FunctionType or issubclass(kind, type) or definitions.is_cached(value):
            self.homes.add(f"{value.__module__}:{getattr(value, '__qualname__', '')}")
        if kind is CodeType:
            return definitions.reduce_code(value)
        if issubclass(kind, type):
            return self._reduce_class(value)
        if resident := residents.reduce(value):
            return resident
        if kind is FunctionType:
            return definitions.reduce_decorated(value) or super().reducer_override(value)
        if issubclass(kind, ModuleType):
            self.homes.add(value.__name__)
        elif kinds.is_module(value):
            self.models.append(value)
        elif kind is PerRank:
            raise pickle.PicklingError(
                "a PerRank can only be sent as a whole name or argument; "
                "list(x) sends all its items to every rank"
            )
        elif kind in _FILES:
            raise pickle.PicklingError("it is an open file; open it on the ranks instead")
        special = (
            self._arrays(value) or reduce_torch_object(value) or definitions.reduce_decorated(value)
        )
        special = special or definitions.reduce_singleton(value) or reduce_attribute_dict(value)
        return special or super().reducer_override(value)

    def goes_by_value(self, cls: type) -> bool:
        reduction = super().reducer_override(cls)
        return reduction is not NotImplemented and len(reduction) == 6

    def _reduce_class(self, cls: type) -> Any:
        reduction = super().reducer_override(cls)
        if reduction is NotImplemented or len(reduction) < 6:
            return reduction
        if self.namespace.get(cls.__name__) is cls:
            self.named_classes.add(cls.__name__)
        return definitions.reduce_class(cls, reduction)


def encode(value: Any, named: Mapping[str, Any], namespace: Namespace) -> Encoder:
    """`named` has the parts of the value, by what an error calls them."""
    while True:
        with contextlib.suppress(TryAgain), explaining_failure(named, namespace):
            (encoder := Encoder(namespace)).dump(value)
            return encoder


def pack(value: Any, name: str, *, lend: bool = False) -> Package:
    return Package(encode(value, {name: value}, main_namespace()).buffers(), lend=lend)


def unpack(buffers: Sequence[Buffer]) -> Any:
    return pickle.loads(buffers[0], buffers=buffers[1:])


def unpack_with_globals(buffers: Sequence[Buffer]) -> Any:
    """Unpack a definition, and put the globals that came with it in the main namespace."""
    value, names = unpack(buffers)
    main_namespace().update(names)
    return value


@contextlib.contextmanager
def explaining_failure(values: Mapping[str, Any], namespace: Namespace) -> Iterator[None]:
    """Turn a failure to pickle `values` into an error that gives the path to the culprit."""
    try:
        yield
    except Exception as error:  # A value's own __reduce__ can raise anything.
        way = _way_to_culprit(list(values.items()), lambda: Encoder(namespace))
        kind = TryAgain if residents.adopt([value for _, value in way]) else TransferError
        raise kind(_cannot_send(error, values, way)) from None


def why_unsendable(
    error: Exception, values: Mapping[str, Any], encoder: Callable[[], Encoder]
) -> str:
    return _cannot_send(error, values, _way_to_culprit(list(values.items()), encoder))


def _cannot_send(error: Exception, values: Mapping[str, Any], way: list[tuple[str, Any]]) -> str:
    what = f"`{way[-1][0]}` ({type(way[-1][1]).__name__})" if way else ", ".join(values)
    return f"{what} cannot be sent: {error}"


def _way_to_culprit(
    candidates: list[tuple[str, Any]], encoder: Callable[[], Encoder]
) -> list[tuple[str, Any]]:
    found: list[tuple[str, Any]] = []
    seen: set[int] = set()
    for _ in range(20):
        failing = (c for c in candidates if id(c[1]) not in seen and _fails(c[1], encoder))
        deeper = next(failing, None)
        if deeper is None:
            break
        found.append(deeper)
        seen.add(id(deeper[1]))
        candidates = _members(*deeper)
    return found


def _fails(value: Any, encoder: Callable[[], Encoder]) -> bool:
    if type(value) in (int, float, str, bytes, bool):
        return False
    try:
        encoder().dump(value)
    except Exception:
        return True
    return False


def _members(path: str, value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, dict):
        return [(f"{path}[{key!r}]", item) for key, item in value.items()]
    if isinstance(value, (list, tuple)):
        return [(f"{path}[{index}]", item) for index, item in enumerate(value)]
    if isinstance(value, MethodType):
        return [(f"{path}.__self__", value.__self__)]
    members = dict(getattr(value, "__dict__", {}))
    if isinstance(value, FunctionType):
        members["__defaults__"] = value.__defaults__
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):
                members[f"<closure>.{name}"] = cell.cell_contents
    return [(f"{path}.{name}", item) for name, item in members.items()]
