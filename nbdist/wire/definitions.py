"""Functions and classes that a notebook or a rank defined, which travel by value.

cloudpickle takes them apart. Three things differ here: a function of the main namespace joins the
receiver's main namespace instead of bringing private globals, source travels with code, and a class
that the receiver already has is left as it is.
"""

from __future__ import annotations

import contextlib
import copyreg
import dataclasses
import dis
import enum
import functools
import importlib
import linecache
import marshal
import operator
import os
import re
import sys
import uuid
import weakref
from collections.abc import Callable, Iterator
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from nbdist.values import kinds

Reduction = tuple[Any, ...]

_FUNCTION_ATTRIBUTES = (
    "__name__",
    "__qualname__",
    "__module__",
    "__doc__",
    "__defaults__",
    "__kwdefaults__",
    "__annotations__",
    "__dict__",
)
_SUBCLASS_HOOK = "__init_subclass__"
_CACHED = type(functools.cache(print))
_DISPATCHER: Any = functools.singledispatch(print)
_token_of: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
_class_of: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
_skeletons: weakref.WeakSet[type] = weakref.WeakSet()
_received: weakref.WeakSet[type] = weakref.WeakSet()
_expected: dict[Any, str] = {}
_sentinel_of: dict[str, object] = {}
_sentinel_token: dict[object, str] = {}


class Globals(NamedTuple):
    reads: frozenset[str]
    writes: frozenset[str]
    words: frozenset[str]  # Also attribute names, and names in strings.


@functools.lru_cache(maxsize=4096)
def globals_of(code: CodeType) -> Globals:
    """The global names that code uses, with the scopes nested in it."""
    reads: set[str] = set()
    writes: set[str] = set()
    words: set[str] = set()
    for scope in _scopes(code):
        words.update(scope.co_names)
        texts = (text for text in scope.co_consts if type(text) is str)
        words.update(word for text in texts for word in words_in(text))
        for instruction in dis.get_instructions(scope):
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
                reads.add(instruction.argval)
            elif instruction.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
                writes.add(instruction.argval)
    return Globals(frozenset(reads), frozenset(writes), frozenset(words))


def words_in(text: str) -> list[str]:
    """Names that `eval` or `getattr` may be given. An "@", as in a pandas query, is kept."""
    return re.findall(r"@?[^\W\d]\w*", text) if len(text) < 500 else []


def _scopes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _scopes(constant)


def remember_source(filename: str, lines: list[str]) -> None:
    """Let tracebacks, `inspect` and compilers such as TorchScript find these lines."""
    if lines and (filename.startswith("<") or not os.path.exists(filename)):
        linecache.cache[filename] = (sum(map(len, lines)), None, lines, filename)


def reduce_code(code: CodeType) -> Reduction:
    return _rebuild_code, (marshal.dumps(code), linecache.getlines(code.co_filename))


def _rebuild_code(data: bytes, lines: list[str]) -> CodeType:
    code: CodeType = marshal.loads(data)
    remember_source(code.co_filename, lines)
    return code


def reduce_main_function(function: FunctionType) -> Reduction:
    attributes = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES}
    cells = tuple(map(_cell_handle, function.__closure__ or ()))
    return _make_function, (function.__code__, cells), attributes, None, None, _fill_function


class _CellHandle:
    """Stands for a closure's cell, so that functions which share one still do afterwards."""

    def __init__(self, cell: CellType) -> None:
        self.cell = cell

    def __reduce__(self) -> Reduction:
        # It is made empty and filled later, since a closure may hold the function itself.
        try:
            return _make_cell, (), (self.cell.cell_contents,), None, None, _fill_cell
        except ValueError:
            return _make_cell, ()


_cell_handles: weakref.WeakValueDictionary[int, _CellHandle] = weakref.WeakValueDictionary()


def _cell_handle(cell: CellType) -> _CellHandle:
    return _cell_handles.setdefault(id(cell), _CellHandle(cell))


def handle_of(value: Any) -> Any:
    """What to pickle for an object, so that a closure's cell arrives as the one in the closure."""
    return _cell_handle(value) if type(value) is CellType else value


def cell_behind(value: Any) -> Any:
    """The cell that a pickled object stands for, or else the object itself."""
    return value.cell if type(value) is _CellHandle else value


def _make_cell() -> CellType:
    return CellType()


def _fill_cell(cell: CellType, contents: tuple[Any]) -> None:
    (cell.cell_contents,) = contents


def _make_function(code: CodeType, cells: tuple[CellType, ...]) -> FunctionType:
    # An empty closure would give it another hash than the notebook's, in caches such as datasets'.
    return FunctionType(code, vars(sys.modules["__main__"]), closure=cells or None)


def _fill_function(function: FunctionType, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(function, name, value)


def has_own_reduction(kind: type) -> bool:
    """Whether we or `copyreg` pickle its instances otherwise than by their attributes."""
    library = str(kind.__module__).partition(".")[0]
    special = kind in (type(os.environ), functools.cached_property, *copyreg.dispatch_table)
    return special or library in ("triton", "cupyx", "jax")


def is_cached(value: Any) -> bool:
    """Whether `functools.lru_cache` made it."""
    return type(value) is _CACHED


def reduce_decorated(value: Any) -> Reduction | None:
    """What these decorators return cannot be pickled by value, so they are applied again."""
    if type(value) is _CACHED and value.__module__ == "__main__":
        return _decorate, (functools.lru_cache, value.cache_parameters(), value.__wrapped__)
    if type(value) is functools.cached_property:  # It holds a lock before Python 3.12.
        return functools.cached_property, (value.func,), {"attrname": value.attrname}
    if is_dispatcher(value) and value.__module__ == "__main__":
        registry = dict(value.registry)
        return functools.singledispatch, (value.__wrapped__,), registry, None, None, register
    if kinds.is_a(value, "triton.runtime.jit", "JITFunction") and value.fn.__module__ == "__main__":
        options = {
            name: getattr(value, name) for name in ("do_not_specialize", "debug", "noinline")
        }
        return _decorate, (sys.modules["triton"].jit, options, value.fn)
    if type(value) is FunctionType and value.__code__.co_name in ("compile_wrapper", "_fn"):
        # torch.compile's settings are only in its wrapper's closure, and they can be pickled.
        closure = dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
        original = getattr(value, "_torchdynamo_orig_callable", None)
        if original is not None and "self" in closure and value.__module__ == "__main__":
            return _apply, (closure["self"].cell_contents, original)
    return None


def is_dispatcher(value: Any) -> bool:
    return type(value) is FunctionType and value.__code__ is _DISPATCHER.__code__


def register(dispatcher: Any, registry: dict[type, Any]) -> None:
    for kind, function in registry.items():
        dispatcher.register(kind, function)


def _apply(decorator: Callable[..., Any], function: Any) -> Any:
    return decorator(function)


def _decorate(decorator: Callable[..., Any], options: dict[str, Any], function: Any) -> Any:
    return decorator(**options)(function)


def reduce_singleton(value: Any) -> Reduction | None:
    """Objects for which a copy will not do."""
    if type(value) is object:  # A sentinel, which code compares with `is`.
        if value not in _sentinel_token:
            _sentinel(uuid.uuid4().hex, value)
        return _sentinel, (_sentinel_token[value],)
    if isinstance(value, dict) and type(value).__dictoffset__ and vars(value) is value:
        return _attribute_dict, (type(value),), None, None, iter(dict.items(value))
    for name in ("MISSING", "KW_ONLY"):
        if value is getattr(dataclasses, name):
            return _module_attribute, ("dataclasses", name)
    if value is os.environ:
        return _module_attribute, ("os", "environ")
    if kinds.is_a(value, "matplotlib", "RcParams") and value is sys.modules["matplotlib"].rcParams:
        return _module_attribute, ("matplotlib", "rcParams")
    # After `from random import shuffle`, that is a method of the module's hidden generator.
    if type(value) in (MethodType, BuiltinMethodType):
        name = getattr(value, "__name__", "")
        for module in ("random", "numpy.random"):
            if getattr(sys.modules.get(module), name, None) is value:
                return _module_attribute, (module, name)
    return None


def _attribute_dict(kind: Any) -> Any:
    """After `self.__dict__ = self`, a plain copy's keys and attributes would part."""
    value = kind.__new__(kind)
    object.__setattr__(value, "__dict__", value)
    return value


def _sentinel(token: str, known: object = None) -> object:
    value = _sentinel_of.setdefault(token, known or object())
    _sentinel_token[value] = token
    return value


def _module_attribute(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def class_token(cls: type) -> str:
    """What identifies this class in every process that has it."""
    if cls not in _token_of:
        _token_of[cls] = token = _expected.pop(_likeness(cls), None) or uuid.uuid4().hex
        _class_of[token] = cls
    return _token_of[cls]


def _likeness(cls: type) -> tuple[Any, ...]:
    """Two classes that agree in this can become one by a change of attributes."""
    own = vars(cls)
    fields = (own.get(name) or () for name in ("__annotations__", "__slots__", "_member_names_"))
    return cls.__qualname__, *(base.__qualname__ for base in cls.__mro__), *map(tuple, fields)


def received_tokens() -> dict[Any, str]:
    """Of the latest class of each likeness."""
    return {_likeness(cls): token for cls, token in list(_token_of.items()) if cls in _received}


def expect(tokens: dict[Any, str]) -> None:
    """The next class of each likeness is the one that an earlier notebook sent to the ranks."""
    known = {token for cls, token in _token_of.items() if cls not in _received}
    _expected.update({like: token for like, token in tokens.items() if token not in known})


def _recognize(token: str) -> None:
    """This class is coming from a rank, and the notebook may have defined it again."""
    for likeness in [likeness for likeness, its in _expected.items() if its == token]:
        with contextlib.suppress(AttributeError):
            cls = operator.attrgetter(likeness[0])(sys.modules["__main__"])
            if isinstance(cls, type) and _likeness(cls) == likeness:
                class_token(cls)


def is_received(cls: type) -> bool:
    """Whether another process defined this class."""
    return cls in _received


def reduce_class(cls: type, by_value: Reduction) -> Reduction:
    """Wrap cloudpickle's reduction, so that a class which is already there is left as it is."""
    make, arguments, state, _, _, fill = by_value
    # Python and pydantic add these on first use, which must not count as a change to the class.
    state[0].pop("__slotnames__", None)
    if "__pydantic_setattr_handlers__" in state[0]:
        state[0]["__pydantic_setattr_handlers__"] = {}
    if state[0].get("__annotations__") == {}:
        del state[0]["__annotations__"]
    if "__slots__" in vars(cls) and not issubclass(cls, enum.Enum):
        # Set afterwards, they would leave a `__dict__`, which the sender's instances cannot take.
        arguments[3]["__slots__"] = state[0].pop("__slots__")
    skeleton = (class_token(cls), cls.__bases__, make, arguments)
    return _find_class, skeleton, (fill, state), None, None, _fill_class


def _find_class(
    token: str, bases: tuple[type, ...], make: Callable[..., type], arguments: tuple[Any, ...]
) -> type:
    _recognize(token)
    cls = _class_of.get(token)
    if cls is None:
        with _without_subclass_hooks(bases):
            cls = _class_of[token] = make(*arguments)
        _token_of[cls] = token
        _skeletons.add(cls)
        _received.add(cls)
    return cls


@contextlib.contextmanager
def _without_subclass_hooks(bases: tuple[type, ...]) -> Iterator[None]:
    """A sent base's hook ran at the sender. Here it would lack its arguments and its globals."""
    sent = {cls for base in bases for cls in base.__mro__ if cls in _token_of}
    hooks = {cls: vars(cls)[_SUBCLASS_HOOK] for cls in sent if _SUBCLASS_HOOK in vars(cls)}
    for cls in hooks:
        delattr(cls, _SUBCLASS_HOOK)
    try:
        yield
    finally:
        for cls, hook in hooks.items():
            setattr(cls, _SUBCLASS_HOOK, hook)


def _fill_class(cls: type, state: tuple[Callable[[type, Any], Any], Any]) -> None:
    fill, attributes = state
    if cls in _skeletons:
        fill(cls, attributes)
        _skeletons.discard(cls)
