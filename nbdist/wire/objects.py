"""The forms of mutable object: what is directly inside each, and how to change one in place."""

from __future__ import annotations

import contextlib
import copyreg
import enum
import functools
import gc
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, TypeVar

from nbdist.values import kinds
from nbdist.wire import definitions, torch_objects

T = TypeVar("T")
ATOMS = frozenset({int, float, bool, complex, str, bytes, type(None)})
GONE: Any = object()  # Stands for a key that is not there.
REQUIRES_GRAD = "requires_grad"  # The one key of a tensor.
MODULE_TABLES = ("_modules", "_parameters", "_buffers")
_ARRAYS = (("torch", "Tensor"), ("numpy", "ndarray"), ("cupy", "ndarray"))
_DICTS = (dict, OrderedDict, defaultdict, Counter)
_PICKLE_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__")
_PROCESS_BOUND = ("_compiled_call_impl", "_opt_called")
_WRAPPERS = (tuple, ModuleType, MethodType, property, staticmethod, classmethod, enum.Enum)
_SETTINGS = 1024
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9


class Form(enum.Enum):
    VALUE = enum.auto()  # It cannot change, or each process has its own: a tuple, a module.
    ARRAY = enum.auto()
    ITEMS = enum.auto()  # A list, a set or a deque.
    KEYED = enum.auto()  # A dict, or an object that is no more than its attributes.
    CODE = enum.auto()  # A class or function that travels by value. It is keyed too.
    OPAQUE = enum.auto()  # It has its own way of pickling.


def form_of_instances(kind: type) -> Form:
    if kind in _DICTS or kind is CellType:
        return Form.KEYED
    if kind in (list, set, deque):
        return Form.ITEMS
    if kind in ATOMS or kind is object or issubclass(kind, _WRAPPERS):
        return Form.VALUE
    arrays = (getattr(sys.modules.get(module), name, bytearray) for module, name in _ARRAYS)
    if issubclass(kind, (bytearray, *arrays)):
        return Form.ARRAY
    if not definitions.has_own_reduction(kind) and _is_only_attributes(kind):
        return Form.KEYED
    hashes_its_value = kind.__hash__ not in (None, object.__hash__)
    return Form.VALUE if hashes_its_value and not kind.__dictoffset__ else Form.OPAQUE


def _is_only_attributes(kind: type) -> bool:
    """torch's pickling of a module or an optimizer adds nothing to its attributes."""
    if (kind.__module__, kind.__name__) == ("types", "SimpleNamespace"):
        return True
    for base in kind.__mro__[:-1]:
        if base.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE:
            return False
        hooks = [n for n in vars(base).keys() & _PICKLE_HOOKS if not is_ours(vars(base)[n])]
        module = str(base.__module__)
        torchs = module.startswith(("torch.optim.", "torch.nn.modules.")) and "rnn" not in module
        if (hooks and not torchs) or not _is_written_in_python(base):
            return False
    return True


def is_ours(hook: Any) -> bool:
    """A rank's adapters add such hooks, and a class must have one form in all processes."""
    return str(getattr(hook, "__module__", "")).startswith("nbdist.engine.adapters.")


def _is_written_in_python(cls: type) -> bool:
    native = isinstance(vars(cls).get("__new__"), type(len))
    return not native and "pybind" not in type(cls).__name__


def contents(value: Any) -> Any:
    """What is directly inside: a dict for a keyed object, and a list for one with items."""
    kind = type(value)
    if kind is dict or kind is list:
        return value
    if kind in _DICTS:
        return dict(value)
    if kind in (set, deque):
        return list(value)
    if kind is CellType:
        with contextlib.suppress(ValueError):
            return {"cell_contents": value.cell_contents}
        return {}
    if kind is FunctionType:
        names = ("__code__", "__defaults__", "__kwdefaults__")
        return {**{name: getattr(value, name) for name in names}, **vars(value)}
    if issubclass(kind, type):
        return {name: item for name, item in vars(value).items() if _is_users(value, name, item)}
    found = {"__class__": kind, **attributes(value)}
    for name in _PROCESS_BOUND:
        found.pop(name, None)
    if "step" in found and kinds.is_optimizer(value):  # A scheduler's wrapper does not travel.
        del found["step"]
    return found


def _is_users(cls: type, name: str, item: Any) -> bool:
    """The rest of a class is the machinery of dataclasses, enums, slots and the like."""
    if type(item) is FunctionType:
        return True
    if type(item) is MemberDescriptorType or name.startswith("_abc_"):
        return False
    return not (name.startswith("__") or issubclass(cls, enum.Enum))


def attributes(value: Any) -> dict[str, Any]:
    kind = type(value)
    found = dict(object.__getattribute__(value, "__dict__")) if kind.__dictoffset__ else {}
    for name, slot in _slots(kind):
        with contextlib.suppress(AttributeError):
            found[name] = slot.__get__(value)
    return found


def _slots(kind: type) -> list[tuple[str, Any]]:
    if not hasattr(kind, "__slots__"):
        return []
    return [
        (name, slot)
        for base in kind.__mro__
        if vars(base).get("__slots__")
        for name, slot in vars(base).items()
        if type(slot) is MemberDescriptorType
    ]


Place = tuple[bool, Any]  # Whether it is an item and no attribute, and its key.


def settings_of(value: Any) -> dict[Place, Any]:
    """The numbers and strings directly in an opaque object. A large table is data, and left out."""
    tables = {False: attributes(value)}
    if isinstance(value, dict) and dict.__len__(value) <= _SETTINGS:
        tables[True] = dict(dict.items(value))
    pairs = (((is_item, key), item) for is_item in tables for key, item in tables[is_item].items())
    return {place: item for place, item in pairs if {type(place[1]), type(item)} <= ATOMS}


def put_setting(target: Any, place: Place, item: Any) -> None:
    is_item, key = place
    base: Any = OrderedDict if isinstance(target, OrderedDict) else dict
    if not is_item:
        put(target, key, item)
    elif item is GONE:
        base.pop(target, key, None)
    else:
        base.__setitem__(target, key, item)


def members(value: Any) -> set[int]:
    """The ids of what an object really holds, as against what it makes up when it is pickled."""
    own = getattr(value, "__dict__", None) if type(value).__dictoffset__ else None
    held = [item for item in gc.get_referents(value) if item is not own]
    held += own.values() if type(own) is dict else ()
    if type(value) is FunctionType:  # Made on first use, so pickling would seem to change it.
        held.append(value.__annotations__)
    if type(own) is dict and kinds.is_module(value):  # torch keeps these attributes apart.
        held += [item for table in MODULE_TABLES for item in own.get(table, {}).values()]
    held += [item for part in held if type(part) is tuple for item in part]
    return set(map(id, held))


def put(target: Any, key: Any, item: Any) -> None:
    """Set one key of a keyed object, or remove it, without running the object's own hooks."""
    kind = type(target)
    if kind in _DICTS or kind is list:
        table = target
    elif issubclass(kind, type):
        return (
            type.__delattr__(target, key) if item is GONE else type.__setattr__(target, key, item)
        )
    elif kind in (FunctionType, CellType):
        return delattr(target, key) if item is GONE else setattr(target, key, item)
    elif key == "__class__" or key in dict(_slots(kind)):
        if item is GONE:
            return object.__delattr__(target, key)
        return object.__setattr__(target, key, item)
    else:
        table = object.__getattribute__(target, "__dict__")
    if item is GONE:
        table.pop(key, None)
    else:
        table[key] = item


def overwrite(target: Any, form: Form, new: Any) -> None:
    """`new` is the contents, or for an array or an opaque object a whole copy. This may raise."""
    if new is target:  # Each process has its own, as of a logger.
        return
    if form is Form.ARRAY:
        _overwrite_array(target, new)
    elif form is Form.OPAQUE:
        _overwrite_opaque(target, new)
    elif form is Form.ITEMS or type(target) in _DICTS:
        _refill(target, new)
    else:
        _put_all(target, contents(target), new)


def parts_first(changes: list[T], form_of: Callable[[T], Form]) -> list[T]:
    """The order in which to overwrite. An opaque object's `__setstate__` may look at its parts."""
    opaque = [change for change in changes if form_of(change) is Form.OPAQUE]
    return [change for change in changes if form_of(change) is not Form.OPAQUE] + opaque[::-1]


def _put_all(target: Any, old: dict[str, Any], new: dict[str, Any]) -> None:
    for key in [*new, *(old.keys() - new.keys())]:
        if old.get(key, GONE) is not new.get(key, GONE):
            put(target, key, new.get(key, GONE))


def _refill(target: Any, new: Iterable[Any]) -> None:
    base: Any = next(k for k in (OrderedDict, dict, list, set, deque) if isinstance(target, k))
    base.clear(target)
    (base.extend if base in (list, deque) else base.update)(target, new)


def _overwrite_array(target: Any, new: Any) -> None:
    if type(target) is bytearray:
        target[:] = new
    elif kinds.is_tensor(target):
        fits = (target.shape, target.dtype) == (new.shape, new.dtype)
        if fits and (target.is_cuda or not new.is_cuda):
            target.detach().copy_(new.detach())  # Views of it see the change too.
        else:
            target.data = new.data
        if target.requires_grad != new.requires_grad:
            target.requires_grad_(new.requires_grad)
        vars(target).update(vars(new))
    elif (target.shape, target.dtype) != (new.shape, new.dtype):
        raise ValueError("an array cannot change its shape in place")
    else:
        target[...] = new if kinds.is_ndarray(target) else sys.modules["cupy"].asarray(new)


def _overwrite_opaque(target: Any, new: Any) -> None:
    if kinds.is_a(target, "numpy.random", "Generator"):
        target.bit_generator.state = new.bit_generator.state
        return
    if definitions.is_cached(target):
        target.cache_clear()
        return
    make, _, state, *_, setter = reduction_of(new)
    if isinstance(target, (dict, list, set, deque)):
        _refill(target, dict.items(new) if isinstance(new, dict) else new)
    sets_state = state is not None and setter is None and hasattr(type(target), "__setstate__")
    if not isinstance(target, functools.partial):
        # What `__setstate__` made may be bound to `new`, as a metric's `update` is.
        is_blank = make is copyreg.__newobj__  # type: ignore[attr-defined]
        starts_empty = sets_state and is_blank and type(type(new).__new__) is not FunctionType
        _put_all(target, attributes(target), {} if starts_empty else attributes(new))
    if sets_state:
        target.__setstate__(state)


def set_state_again(value: Any) -> None:
    """For one whose parts have changed since it was unpickled."""
    if hasattr(type(value), "__setstate__") and (state := reduction_of(value)[2]) is not None:
        value.__setstate__(state)


def reduction_of(value: Any) -> tuple[Any, ...]:
    """All six items that pickle would get, with None for those that are left out."""
    found: Any = ()
    with contextlib.suppress(TypeError):  # Only our pickler knows how to send it.
        found = torch_objects.reduce_torch_object(value) or value.__reduce_ex__(4)
    return (*(() if isinstance(found, str) else found), *[None] * 6)[:6]
