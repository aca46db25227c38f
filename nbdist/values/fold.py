"""The built-in reductions. They go leaf by leaf and never change their inputs."""

from __future__ import annotations

import copy
import difflib
import functools
import importlib
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nbdist.errors import SpecError
from nbdist.values import kinds

Leaves = Sequence[Any]
_NARROW_INTEGERS = {"bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32))}
_OTHER_WORDS = {
    **dict.fromkeys(("avg", "average"), "mean"),
    **dict.fromkeys(("add", "total"), "sum"),
    **dict.fromkeys(("concat", "concatenate", "gather", "join"), "cat"),
    "minimum": "min",
    "maximum": "max",
}


def fold(values: Leaves, op: str | Callable[[Any, Any], Any]) -> Any:
    if not values:
        raise ValueError("there are no values to reduce")
    if callable(op):
        return functools.reduce(op, values)
    name = str(op).lower()
    if name not in OPERATIONS:
        near = nearest_operation(name)
        hint = f"did you mean {near!r}?" if near else f"use {', '.join(OPERATIONS)} or a function"
        raise SpecError(f"unknown reduction {op!r}; {hint}")
    return values[0] if name == "first" else _walk(values, name, "value")


def nearest_operation(word: str) -> str | None:
    """The reduction that a typo, or another library's word, most likely means."""
    words = {**{name: name for name in OPERATIONS}, **_OTHER_WORDS}
    return next(map(words.get, difflib.get_close_matches(word.lower(), words, 1)), None)


def rebuild(like: Any, parts: Sequence[Any]) -> Any:
    """A dict, tuple or list of the same type and keys as `like`, holding `parts`."""
    if isinstance(like, Mapping):
        result: Any = copy.copy(like) if isinstance(like, dict) else {}
        for key, part in zip(like, parts, strict=True):
            result[key] = part
        return result
    return like._make(parts) if hasattr(like, "_make") else type(like)(parts)


def _walk(values: Leaves, op: str, path: str) -> Any:
    first = values[0]
    keys: list[Any]
    if isinstance(first, Mapping):
        keys = list(first)
        alike = all(isinstance(v, Mapping) and v.keys() == first.keys() for v in values)
    elif isinstance(first, tuple) or (isinstance(first, list) and op != "cat"):
        keys = list(range(len(first)))
        alike = all(isinstance(v, (tuple, list)) and len(v) == len(first) for v in values)
    else:
        try:
            return _ON_LEAVES[op](values)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(f"cannot {op} {path} across the ranks: {error}") from None
    if not alike:
        raise ValueError(f"cannot {op} {path}: its keys or length differ between the ranks")
    return rebuild(first, [_walk([v[k] for v in values], op, f"{path}[{k!r}]") for k in keys])


def _library(values: Leaves) -> Any:
    """torch if any value is a tensor, else CuPy or NumPy."""
    if any(map(kinds.is_tensor, values)):
        return importlib.import_module("torch")
    return importlib.import_module("cupy" if kinds.is_cupy_array(values[0]) else "numpy")


def _arrays(values: Leaves) -> list[Any]:
    library = _library(values)
    return [getattr(library, "as_tensor", library.asarray)(value) for value in values]


def _sum(values: Leaves) -> Any:
    if any(value is None for value in values):
        raise TypeError("a rank's value is None; end the cell with the expression to reduce")
    return functools.reduce(operator.add, map(_widened, values))


def _widened(value: Any) -> Any:
    """As the libraries' own `sum` does, so that booleans count and small integers do not wrap."""
    return _as(value, "int64") if _dtype(value) in _NARROW_INTEGERS else value


def _mean(values: Leaves) -> Any:
    if (dtype := _dtype(values[0])) in ("float16", "bfloat16"):  # The sum may not fit.
        return _as(_mean([_as(value, "float32") for value in values]), dtype)
    return _sum(values) / len(values)


def _dtype(value: Any) -> str:
    return str(getattr(value, "dtype", "")).removeprefix("torch.")


def _as(value: Any, dtype: str) -> Any:
    if kinds.is_tensor(value):
        return value.to(getattr(importlib.import_module("torch"), dtype))
    return value.astype(dtype) if _dtype(value) else value


def _extreme(plain: Callable[[Leaves], Any], elementwise: str) -> Callable[[Leaves], Any]:
    def reduce(values: Leaves) -> Any:
        if not any(hasattr(value, "shape") for value in values):
            # NaN wins whichever rank holds it, as it does in arrays.
            return next((value for value in values if value != value), None) or plain(values)
        operands = values if kinds.is_frame(values[0]) else _arrays(values)
        return functools.reduce(getattr(_library(values), elementwise), operands)

    return reduce


def _cat(values: Leaves) -> Any:
    first = values[0]
    if isinstance(first, (str, bytes)):
        return first[:0].join(values)
    if isinstance(first, (list, range)):
        return list(itertools.chain.from_iterable(values))
    if kinds.is_frame(first):
        return importlib.import_module("pandas").concat(values)
    if kinds.is_polars(first):  # An empty part may have lost its columns' types.
        return importlib.import_module("polars").concat([v for v in values if len(v)] or [first])
    if kinds.is_arrow_dataset(first):  # `map` adds no columns to an empty part.
        parts = [value for value in values if len(value)] or [first]
        return importlib.import_module("datasets").concatenate_datasets(parts)
    if not getattr(first, "ndim", 0):
        raise TypeError(f"a {type(first).__name__} with no first axis cannot be joined; use stack")
    return _library(values).concatenate(_arrays(values))


_ON_LEAVES: dict[str, Callable[[Leaves], Any]] = {
    "sum": _sum,
    "mean": _mean,
    "min": _extreme(min, "minimum"),
    "max": _extreme(max, "maximum"),
    "cat": _cat,
    "stack": lambda values: _library(values).stack(_arrays(values)),
}
OPERATIONS = (*_ON_LEAVES, "first")
