"""The notebook's source as a flat list of steps."""

from __future__ import annotations

import ast
import contextlib
import functools
import linecache
import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

from nbdist.names.reads import expansions

Point = tuple[int, int]  # A line and a column.
START, END = (0, 0), (1 << 30, 0)
# Methods after which nothing is left of what the object held.
REPLACES_ALL = {"clear", "cache_clear", "fill", "fill_", "zero_", "copy_", "load_state_dict"}
STAR = "*"  # The name that `from module import *` assigns.
_ALWAYS = ast.Constant(True)
_SETTERS = {"train", "eval", "requires_grad_", "zero_grad", "update"}
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@dataclass(frozen=True, eq=False)
class Block:
    """Code that may run no times, or many."""

    start: Point
    end: Point
    test: ast.expr | None = None  # It is entered if this is true, or is not empty.
    loop: bool = False
    counter: str = ""  # The loop's variable.
    counts_up: bool = False
    catches: bool = False  # An error inside it is handled at its end.
    follows: Block | None = None  # As a `finally`, it runs however that block is left.

    def __contains__(self, point: Point) -> bool:
        return self.start <= point <= self.end


UNKNOWN = Block(START, END)  # A condition that nothing can decide.
RESUMED = Block(START, END)  # The step made what a loop runs over, which gave another item.


class Step(NamedTuple):
    """A name that is read, a target that is assigned or deleted, or a call."""

    node: ast.expr
    end: Point  # It happens once the code up to here has been evaluated.
    blocks: tuple[Block, ...]
    source: Any = None  # What is assigned, or all of a statement such as `x += 1`.
    is_item: bool = False  # The target gets each item of the source, as in a loop.


@dataclass(eq=False)
class Program:
    """A cell, a script or a function's body."""

    steps: list[Step] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)
    exits: list[tuple[Point, Block | None]] = field(
        default_factory=list
    )  # With the loop it leaves.
    locals: frozenset[str] = frozenset()
    attributes: set[str] = field(default_factory=set)  # Those that it reads, of whatever object.
    declared_global: set[str] = field(default_factory=set)  # By the functions that it defines.
    timed: Program | None = None  # What the cell gives to %time or %%time.


@functools.lru_cache(maxsize=64)
def program_of_source(source: str) -> Program:
    program = Program()
    with contextlib.suppress(SyntaxError, ValueError, RecursionError):
        _Flattener(program).visit_all(ast.parse(source).body)
    return program


@functools.lru_cache(maxsize=1024)
def program_of(code: CodeType, filename: str) -> Program | None:
    """None if the source is not at hand. Code objects from two files can be equal."""
    source = "".join(linecache.getlines(filename))
    if code.co_name.startswith(("<module>", "<cell line")):
        return program_of_source(source) if source else None
    node = _functions(source).get((code.co_name, code.co_firstlineno))
    return None if node is None else _program_of_body(code, node.body)


@functools.lru_cache(maxsize=64)
def program_of_lambda(code: CodeType, filename: str) -> Program | None:
    """None unless it is the only one on its line."""
    with contextlib.suppress(SyntaxError, ValueError, RecursionError):
        nodes = ast.walk(ast.parse("".join(linecache.getlines(filename))))
        (node,) = (n for n in nodes if type(n) is ast.Lambda and n.lineno == code.co_firstlineno)
        return _program_of_body(code, [node.body])
    return None


def program_of_function(code: CodeType) -> Program | None:
    read = program_of_lambda if code.co_name == "<lambda>" else program_of
    return read(code, code.co_filename)


def program_of_script(arguments: str) -> Program:
    """For what follows %run."""
    with contextlib.suppress(StopIteration, ValueError, OSError):
        files = (f"{word.removesuffix('.py')}.py" for word in shlex.split(arguments))
        return program_of_source(Path(next(filter(os.path.isfile, files))).read_text())
    return Program()


def _program_of_body(code: CodeType, body: list[Any]) -> Program:
    program = Program(locals=frozenset(code.co_varnames + code.co_cellvars + code.co_freevars))
    with contextlib.suppress(RecursionError):
        _Flattener(program).visit_all(body)
    return program


@functools.lru_cache(maxsize=64)
def _functions(source: str) -> dict[tuple[str, int], Any]:
    with contextlib.suppress(SyntaxError, ValueError):
        nodes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, _FUNCTIONS)]
        return {(n.name, min(part.lineno for part in (n, *n.decorator_list))): n for n in nodes}
    return {}


def _start(node: Any) -> Point:
    return node.lineno, node.col_offset


def end_of(node: Any) -> Point:
    return node.end_lineno, node.end_col_offset


def _evaluated_at_once(node: Any) -> Iterator[ast.expr]:
    """As a function or a class is defined: decorators, defaults, bases and attributes' values."""
    yield from getattr(node, "decorator_list", ())
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.Lambda():
            yield from filter(None, (*node.args.defaults, *node.args.kw_defaults))
        case ast.ClassDef():
            yield from node.bases
            for statement in node.body:
                yield from _evaluated_at_once(statement)
        case ast.Assign(value=value) | ast.AnnAssign(value=value) if value:
            yield value


def _column(rows: Any, index: int, count: int) -> Any:
    """What one of a loop's several variables runs over, as in `for key, value in table.items()`."""
    match rows:
        case ast.Call(ast.Name("zip"), columns) if len(columns) == count:
            return columns[index]
        case ast.Call(ast.Attribute(table, "items"), []) if index == 0:
            return ast.Call(ast.Attribute(table, "keys"), [], [])
        case ast.List(parts) | ast.Tuple(parts):
            cells = [getattr(part, "elts", ()) for part in parts]
            if all(len(row) == count for row in cells):
                return ast.List([row[index] for row in cells])
    return rows if index == count - 1 else None


class _Flattener:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._blocks: tuple[Block, ...] = ()

    @contextlib.contextmanager
    def _inside(self, block: Block) -> Iterator[None]:
        self._program.blocks.append(block)
        self._blocks, outer = (*self._blocks, block), self._blocks
        yield
        self._blocks = outer

    def _branch(self, body: list[Any], test: ast.expr | None = None, **kind: Any) -> None:
        if body:
            with self._inside(Block(_start(body[0]), end_of(body[-1]), test, **kind)):
                self.visit_all(body)

    def _add(self, node: ast.expr, at: Any, source: Any = None, *, is_item: bool = False) -> None:
        if isinstance(node, (ast.Tuple, ast.List)):
            paired = isinstance(source, ast.Tuple) and len(source.elts) == len(node.elts)
            for index, part in enumerate(node.elts):
                if paired and not is_item:
                    self._add(part, at, source.elts[index])
                else:
                    column = _column(source, index, len(node.elts)) if is_item else None
                    self._add(part, at, column, is_item=is_item)
        else:
            self._program.steps.append(Step(node, end_of(at), self._blocks, source, is_item))

    def visit_all(self, nodes: list[Any]) -> None:
        for node in nodes:
            self._visit(node)

    def _visit(self, node: Any) -> None:
        match node:
            case ast.Name(_, ast.Load()):
                self._add(node, node)
            case ast.Assign(_, ast.Call(ast.Attribute(_, "fetch")) as value):
                self._visit(value)  # What `pool.fetch` returns is no news to the ranks.
            case ast.Assign(targets, value):
                self._visit(value)
                for target in targets:
                    self._add(target, node, value)
            case ast.AnnAssign(target, _, value) | ast.NamedExpr(target, value):
                if value:
                    self._visit(value)
                    self._add(target, node, value)
            case ast.AugAssign(ast.Name(name) as target, _, value):
                self._add(ast.Name(name, ast.Load()), target)
                self._visit(value)
                self._add(target, node, node)
            case ast.Delete(targets):
                for target in targets:
                    if not isinstance(target, ast.Name):
                        self._add(target, node)
            case ast.ImportFrom(_, [ast.alias("*")]):
                self._add(ast.Name(STAR, ast.Store()), node, node)
            case ast.alias(name, alias):
                self._add(ast.Name(alias or name.partition(".")[0], ast.Store()), node)
            case ast.withitem(context, target):
                self._visit(context)
                if target:
                    self._add(target, target)
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                self.visit_all(list(_evaluated_at_once(node)))
                self._add(ast.Name(name, ast.Store()), node)
                declarations = (part for part in ast.walk(node) if isinstance(part, ast.Global))
                self._program.declared_global.update(*(part.names for part in declarations))
            case ast.Attribute(owner, attribute):
                self._program.attributes.add(attribute)
                self._visit(owner)
            case ast.Lambda():
                self.visit_all(list(_evaluated_at_once(node)))
            case ast.Expr(ast.Call(ast.Attribute(_, method), given) as call) if (
                method in _SETTERS and (method != "update" or _are_tables(given))
            ):  # It does not read its owner.
                self.visit_all([*given, *call.keywords])
                self._add(call, call)
            case ast.Call():
                self._call(node)
            case _:
                self._control_flow(node)

    def _call(self, node: ast.Call) -> None:
        match node:
            case ast.Call(
                ast.Attribute(_, "run_cell_magic" | "run_line_magic"),
                [ast.Constant("time"), *_, ast.Constant(str(body))],
            ):
                self._program.timed = program_of_source(body)
            case ast.Call(
                ast.Attribute(_, "run_cell_magic" | "run_line_magic"),
                [ast.Constant("timeit"), *texts],
            ):  # What it assigns is its own.
                self._read_all(" ".join(str(getattr(text, "value", "")) for text in texts), node)
            case ast.Call(
                ast.Attribute(_, "run_line_magic"), [ast.Constant("store"), ast.Constant(str(line))]
            ) if not line.startswith("-"):
                self._read_all(line, node)
            case ast.Call(
                ast.Attribute(ast.Call(ast.Name("get_ipython")), "system" | "getoutput"),
                [ast.Constant(str(line))],
            ) | ast.Call(
                ast.Attribute(_, "run_cell_magic" | "run_line_magic"),
                [_, ast.Constant(str(line)), *_],
            ):
                self._read_all(" ".join(expansions(line)), node)
            case ast.Call(ast.Name("map"), [function, items]):
                return self._comprehension(_as_comprehension(node, function, items))
            case ast.Call(ast.Lambda(ast.arguments([], [], None, [], _, None), body), [], []):
                return self._visit(body)
            case ast.Call(ast.Attribute(_, "push")):
                pass  # Who pushes a value means the notebook's.
            case ast.Call(ast.Attribute(_, method)) if method in (*REPLACES_ALL, "reset"):
                self.visit_all(node.args)
            case _:
                self.visit_all([node.func, *node.args, *node.keywords])
        self._add(node, node)

    def _read_all(self, code: str, at: ast.Call) -> None:
        for name in re.findall(r"(?<![.\w'\"])[^\W\d]\w*", code):
            self._add(ast.Name(name, ast.Load()), at)

    def _control_flow(self, node: Any) -> None:
        match node:
            case ast.For(target, items, body, orelse) | ast.AsyncFor(target, items, body, orelse):
                self.visit_all([] if _only_sets(node) else [items])
                with self._inside(_loop(target, items, end_of(body[-1]))):
                    self._add(target, target, items, is_item=True)
                    self.visit_all(body)
                self._branch(orelse)
            case ast.While(test, body, orelse):
                certain = test if isinstance(test, ast.Constant) else None
                with self._inside(Block(_start(test), end_of(body[-1]), certain, loop=True)):
                    self.visit_all([test, *body])
                self._branch(orelse)
            case ast.If(test, body, orelse):
                self._visit(test)
                self._branch(body, test)
                self._branch(orelse, ast.UnaryOp(ast.Not(), test))
            case ast.Try(body, handlers, orelse, final):
                self._branch(body, None if handlers else _ALWAYS, catches=bool(handlers))
                for part in (*(handler.body for handler in handlers), orelse):
                    self._branch(part)
                if final:
                    self._branch(final, _ALWAYS, follows=Block(_start(node), _start(final[0])))
            case ast.With(items, body):
                self.visit_all(items)
                self._call_each(items, "__enter__", body[0])
                if any("suppress" in ast.unparse(item.context_expr) for item in items):
                    self._branch(body, catches=True)
                else:
                    self.visit_all(body)
                self._call_each(items, "__exit__", node)
            case ast.IfExp() | ast.BoolOp() | ast.Match():
                with self._inside(Block(_start(node), end_of(node))):
                    self.visit_all(list(ast.iter_child_nodes(node)))
            case _ if isinstance(node, _COMPREHENSIONS):
                self._comprehension(node)
            case _:
                self.visit_all(list(ast.iter_child_nodes(node)))
                if isinstance(node, (ast.Return, ast.Break, ast.Continue)):
                    loops = [b for b in self._blocks if b.loop and not isinstance(node, ast.Return)]
                    self._program.exits.append((end_of(node), loops[-1] if loops else None))

    def _call_each(self, items: list[ast.withitem], method: str, place: Any) -> None:
        """At the start of a statement of the block, or at the end of the whole."""
        point = end_of(place) if isinstance(place, ast.With) else _start(place)
        for owner in (item.context_expr for item in items):
            if not isinstance(owner, ast.Call):
                call = ast.copy_location(ast.Call(ast.Attribute(owner, method), [], []), owner)
                self._program.steps.append(Step(call, point, self._blocks))

    def _comprehension(self, node: Any) -> None:
        """Its variables are its own, so they get names that no other variable has."""
        targets = (part for one in node.generators for part in ast.walk(one.target))
        own = {part.id for part in targets if isinstance(part, ast.Name)}
        first = node.generators[0]
        steps, count = self._program.steps, len(self._program.steps)
        self._visit(first.iter)
        steps[count:] = [step._replace(end=_start(node)) for step in steps[count:]]  # It is first.
        outside = set(ast.walk(first.iter))
        for part in ast.walk(node):
            if isinstance(part, ast.Name) and part.id in own and part not in outside:
                part.id = f".{part.id}"
        test = first.iter if len(node.generators) == 1 and not first.ifs else None
        with self._inside(Block(_start(node), end_of(node), test, loop=True)):
            for one in node.generators:
                self.visit_all([] if one is first else [one.iter])
                self._add(one.target, one.target, one.iter, is_item=True)
            self.visit_all([node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt])


def _as_comprehension(call: ast.Call, function: ast.expr, items: ast.expr) -> ast.expr:
    """What `map` does, under a condition that is not known, since it is lazy."""
    match function:
        case ast.Lambda(ast.arguments([], [ast.arg(name)]), body):
            pass
        case _:
            name, body = ".item", ast.Call(function, [ast.Name(".item", ast.Load())], [])
    loop = ast.comprehension(ast.Name(name, ast.Store()), items, [ast.Constant(None)], 0)
    return ast.fix_missing_locations(ast.copy_location(ast.GeneratorExp(body, [loop]), call))


def _are_tables(arguments: list[ast.expr]) -> bool:
    """As a dict's `update` takes, and not a meter's."""
    return all(isinstance(argument, ast.Dict) for argument in arguments)


def _only_sets(loop: Any) -> bool:
    """As a loop does that sets the learning rate or freezes layers."""
    if not ast.unparse(loop.iter).endswith((".param_groups", ".parameters()")):
        return False
    body = Program()
    _Flattener(body).visit_all(loop.body)
    names = (step.node for step in body.steps if isinstance(step.node, ast.Name))
    return all(name.id != getattr(loop.target, "id", name.id) for name in names)


def _loop(target: ast.expr, items: ast.expr, end: Point) -> Block:
    while isinstance(items, ast.Call) and ast.unparse(items.func).endswith("tqdm") and items.args:
        items = items.args[0]
    counts_up = False
    if isinstance(items, ast.Call) and len(items.args) < 3:
        counts_up = ast.unparse(items.func).endswith(("range", "enumerate"))
    first = target.elts[0] if isinstance(target, ast.Tuple) else target
    counter = first.id if isinstance(first, ast.Name) else ""
    return Block(_start(target), end, items, True, counter, counts_up)
