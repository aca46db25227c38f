"""Contiguous, near-even slices of a batch. The `cat` reduction puts them back together."""

from __future__ import annotations

import importlib
from collections.abc import Mapping, Sized
from itertools import pairwise
from typing import Any

from nbdist.errors import SpecError
from nbdist.values import kinds
from nbdist.values.fold import rebuild


def split(data: Any, parts: int, name: str = "data") -> list[Any]:
    """`parts` slices, the longer ones first. Dicts and tuples are split leaf by leaf."""
    size, extra = divmod(length(data, name), parts)
    edges = [index * size + min(index, extra) for index in range(parts + 1)]
    return [_take(data, slice(start, stop)) for start, stop in pairwise(edges)]


def length(data: Any, name: str = "data") -> int:
    """The number of items, on which all leaves must agree."""
    lengths = _lengths(data, name)
    if len(set(lengths.values())) > 1:
        found = ", ".join(f"{path} has {count}" for path, count in lengths.items())
        raise SpecError(f"cannot scatter {name}: its parts must be equally long, but {found}")
    return next(iter(lengths.values()), 0)


def _children(data: Any) -> list[tuple[Any, Any]] | None:
    if kinds.is_torch_dataset(data):
        return None
    if isinstance(data, Mapping):
        return list(data.items())
    return list(enumerate(data)) if isinstance(data, tuple) else None


def _lengths(data: Any, path: str) -> dict[str, int]:
    if (children := _children(data)) is not None:
        found = (_lengths(child, f"{path}[{key!r}]") for key, child in children)
        return {leaf: count for lengths in found for leaf, count in lengths.items()}
    if _has_rows(data):
        return {path: len(data)}
    way_out = (
        "scatter takes lists, arrays, tensors, frames and datasets that have a length and an "
        "index, and dicts or tuples of equally long ones"
    )
    if kinds.is_a(data, "polars", "LazyFrame"):
        way_out = "call its collect() first"
    raise SpecError(f"cannot scatter {path}, a {type(data).__name__}: {way_out}")


def _has_rows(data: Any) -> bool:
    if kinds.is_torch_dataset(data):
        is_stream = kinds.is_a(data, "torch.utils.data", "IterableDataset")
        return isinstance(data, Sized) and not is_stream
    is_table = kinds.is_polars(data) or kinds.is_arrow_dataset(data)
    return is_table or isinstance(data, (list, range)) or getattr(data, "ndim", 0) > 0


def _take(data: Any, rows: slice) -> Any:
    if (children := _children(data)) is not None:
        return rebuild(data, [_take(child, rows) for _, child in children])
    if kinds.is_arrow_dataset(data):
        return _take_arrow(data, range(len(data))[rows])
    if kinds.is_torch_dataset(data):
        library = importlib.import_module("torch.utils.data")
        if type(data) is library.TensorDataset:  # A Subset would carry all of it to each rank.
            return library.TensorDataset(*(tensor[rows] for tensor in data.tensors))
        return library.Subset(data, range(len(data))[rows])
    return data.iloc[rows] if kinds.is_frame(data) else data[rows]


def _take_arrow(data: Any, rows: range) -> Any:
    part = data.select(rows or [])
    if part.cache_files:  # It travels as the names of its files.
        return part
    # A slice of a table would carry all of it to each rank.
    table = part.with_format("arrow")[:]
    copy = table.take(list(range(len(rows)))) if rows else table.schema.empty_table()
    part = importlib.import_module("datasets").Dataset(copy, data.info.copy(), data.split)
    form = data.format
    columns = None if form["columns"] == data.column_names else form["columns"]
    part.set_format(form["type"], columns, form["output_all_columns"], **form["format_kwargs"])
    return part
