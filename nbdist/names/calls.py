"""What a call's name and arguments suggest that it does. A library's source is not read."""

from __future__ import annotations

import ast
import functools
import re
from types import MethodType, ModuleType
from typing import Any

from nbdist.names.resolving import Found

# Methods that may leave an object as it was. Those such as `append` always show.
MAY_RESET = re.compile(
    r"reset(?!_index)\w*|sort|seed|manual_seed|set_?state|set_epoch|discard|add|update|reverse"
    r"|put|merge_with|__init__|__setitem__|load_state_dict|[a-z]\w*[^_]_"
)
# The same for a library's functions, and their first argument.
MAY_RESET_ARGUMENT = re.compile(
    r"(reset|clear|update|put)\w*|setitem|copyto|fill_diagonal|[a-z]\w*[^_]_"
)
FILLS_ARGUMENT = {"zeros_", "ones_", "constant_"}
SEEDS = {"manual_seed", "manual_seed_all", "seed", "set_seed", "seed_everything"}
OWN_SETTINGS = {"set_default_device", "set_default_tensor_type", "set_option"}
HARMLESS_SETTINGS = re.compile(r"^cpu$|display|max_|width|precision|format|chained|plotting")


def is_in_place(call: ast.Call) -> bool:
    return any(k.arg == "inplace" and ast.unparse(k.value) != "False" for k in call.keywords)


def is_function_of(owner: Any, *, is_bound: bool) -> bool:
    """A module's function may be some object's method, as `random.seed` is."""
    return isinstance(owner, ModuleType) or (isinstance(owner, type) and not is_bound)


def unbound(callee: Found, first: list[Found]) -> tuple[Found, list[Found]]:
    """The plain function, and the arguments that come before the call's."""
    if type(bound := callee.value) is functools.partial and not bound.keywords:
        first, callee = list(map(Found, bound.args)), Found(bound.func)
    if type(bound := callee.value) is MethodType:
        first, callee = [Found(bound.__self__), *first], Found(bound.__func__)
    return callee, first


def is_lenient(call: ast.Call) -> bool:
    """With `strict=False`, a load may take few weights or none."""
    strict = [*call.args[1:2], *(k.value for k in call.keywords if k.arg in ("strict", None))]
    return any(ast.unparse(value) != "True" for value in strict)
