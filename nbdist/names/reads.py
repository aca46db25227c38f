"""Which names a cell reads before it assigns them, and which it assigns."""

from __future__ import annotations

import ast
import contextlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from nbdist.wire.definitions import globals_of, words_in

_EXPANSION = re.compile(r"\{([^{}]*)\}|\$(\w+)")
_PYTHON_MAGICS = {"time", "timeit", "prun", "capture", "debug", "whos", "pinfo", "pinfo2"}
# A tokenizer's, whose fingerprint leaves these out.
UNSEEN_SETTERS = ("enable_padding", "enable_truncation", "no_padding", "no_truncation")
_IMMEDIATE_SCOPES = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@dataclass
class Usage:
    reads: set[str] = field(default_factory=set)  # Certainly needed, if that line runs.
    may_read: set[str] = field(default_factory=set)  # The cell may well assign these first.
    later_reads: set[str] = field(default_factory=set)  # By functions that the cell defines.
    writes: set[str] = field(default_factory=set)
    sure_writes: set[str] = field(default_factory=set)  # On every path that reaches the end.
    words: set[str] = field(default_factory=set)
    homes: set[str] = field(default_factory=set)  # As `Encoder.homes`.
    holders: set[str] = field(default_factory=set)  # As `x` in `x.add(f)`, `x.y = f` or `x[0] = f`.
    stored_into: set[str] = field(default_factory=set)  # Those of the last two kinds.
    loads: set[str] = field(default_factory=set)  # As `x` if it starts `x.load_state_dict(s)`.
    is_cell: bool = False
    has_value: bool = False  # It ends with an expression.
    on_any_rank: bool = False  # As a map's items run.


def analyse(source: str) -> Usage:
    """`source` is plain Python, with magics already turned into calls. Raises SyntaxError."""
    flow = _Flow()
    flow.visit(tree := ast.parse(source))
    usage = flow.usage
    for statement in tree.body:
        match statement:
            case ast.Expr(ast.Call(ast.Attribute(model, "load_state_dict"), [state], [])) if (
                _names_in(model).isdisjoint(_names_in(state))
            ):
                usage.loads.add(re.sub(r"(\.module|\._orig_mod)+$", "", ast.unparse(model)))
            case _:  # It may use the weights before they are loaded.
                break
    usage.has_value = bool(tree.body) and isinstance(tree.body[-1], ast.Expr)
    usage.sure_writes = flow.assigned
    usage.reads |= flow.deferred - usage.writes
    usage.may_read |= flow.deferred & usage.writes
    return usage


def expansions(line: str) -> list[str]:
    """What IPython evaluates in the line of a shell command or a magic: `{x}` and `$x`."""
    return [braced or bare for braced, bare in _EXPANSION.findall(line)]


def _names_in(node: ast.AST) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


class _Flow(ast.NodeVisitor):
    """Visits in the order of execution, keeping the names that are certainly assigned so far."""

    def __init__(self) -> None:
        self.usage = Usage(is_cell=True)
        self.assigned: set[str] = set()
        self.deferred: set[str] = set()

    def _read(self, names: Iterable[str]) -> None:
        for name in set(names) - self.assigned:
            (self.usage.may_read if name in self.usage.writes else self.usage.reads).add(name)

    def _write(self, name: str | None) -> None:
        if name:
            self.assigned.add(name)
            self.usage.writes.add(name)

    def _in_order(self, *parts: ast.AST | Iterable[ast.AST | None] | None) -> None:
        for part in parts:
            for node in filter(None, [part] if isinstance(part, ast.AST) else part or ()):
                self.visit(node)

    def _one_of(self, *branches: Iterable[ast.AST | None]) -> None:
        before, after = self.assigned, []
        for branch in branches:
            self.assigned = set(before)
            self._in_order(branch)
            after.append(self.assigned)
        self.assigned = set.intersection(*after)

    def _scope(self, node: ast.stmt | ast.expr) -> frozenset[str]:
        """The globals that a nested scope reads, which the compiler knows best."""
        statement = node if isinstance(node, ast.stmt) else ast.copy_location(ast.Expr(node), node)
        module = ast.Module([statement], [])
        used = globals_of(compile(module, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, True))
        self.usage.writes |= used.writes
        self.usage.words |= used.words
        return used.reads

    def _definition(self, node: ast.stmt | ast.expr) -> None:
        reads = self._scope(node)
        self.usage.later_reads |= reads
        self.deferred |= reads - self.assigned
        self._write(getattr(node, "name", None))

    def _note_holder(self, node: ast.AST) -> None:
        match node:
            case ast.Call(ast.Attribute(root), arguments, keywords) if arguments or keywords:
                pass
            case ast.Attribute(root, _, ast.Store()) | ast.Subscript(root, _, ast.Store()):
                pass
            case _:
                return
        while isinstance(root, (ast.Attribute, ast.Subscript)):
            root = root.value
        if isinstance(root, ast.Name):
            self.usage.holders.add(root.id)
            method = getattr(node.func, "attr", "") if isinstance(node, ast.Call) else None
            self.usage.stored_into.update([root.id] * (method is None or method in UNSEEN_SETTERS))

    def visit(self, node: ast.AST) -> None:
        self._note_holder(node)
        match node:
            case ast.Name(name, ast.Load()):
                self._read([name])
            case ast.Name(name, context):
                self._read([name] if isinstance(context, ast.Del) else [])
                self._write(name)
            case ast.Attribute(value, attribute):
                self.usage.words.add(attribute)
                self.visit(value)
            case ast.Assign(targets, value):
                self._in_order(value, targets)
            case ast.AnnAssign(target, annotation, value):
                self._in_order(annotation, [value, target] if value else [])
            case ast.AugAssign(target, _, value):
                self._read([target.id] if isinstance(target, ast.Name) else [])
                self._in_order(value, target)
            case ast.NamedExpr(target, value):
                self._in_order(value, target)
            case ast.ImportFrom(module, aliases):
                self.usage.homes.add(module or "")
                self.usage.homes.update(f"{module}:{alias.name}" for alias in aliases)
                self.usage.words.update(alias.name for alias in aliases)
                self._in_order(aliases)
            case ast.alias(name, alias) if name != "*":
                self.usage.homes.add(name)
                self._read(["globals"] if name == "__main__" else [])
                self._write(alias or name.partition(".")[0])
            case ast.Constant(str(text)):
                self.usage.words.update(words_in(text))
            case ast.Call(ast.Name("vars" | "locals"), []):
                self._read(["globals"])
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef() | ast.Lambda():
                self._definition(node)
            case _ if isinstance(node, _IMMEDIATE_SCOPES):
                self._read(self._scope(node))
            case ast.Call(ast.Attribute(ast.Call(ast.Name("get_ipython")), method), arguments):
                self._magic(
                    method, [str(a.value) for a in arguments if isinstance(a, ast.Constant)]
                )
                self.generic_visit(node)
            case _:
                self._control_flow(node)

    def _control_flow(self, node: ast.AST) -> None:
        match node:
            case ast.If(test, body, orelse) | ast.While(test, body, orelse):
                self.visit(test)
                self._one_of(body, orelse)
            case ast.IfExp(test, yes, no):
                self.visit(test)
                self._one_of([yes], [no])
            case ast.BoolOp(_, [first, *rest]):
                self.visit(first)
                self._one_of(rest, [])
            case ast.For(target, items, body, orelse) | ast.AsyncFor(target, items, body, orelse):
                self.visit(items)
                self._one_of([target, *body], orelse)
            case ast.Try(body, handlers, orelse, final):
                self._one_of([*body, *orelse], *([handler] for handler in handlers))
                self._in_order(final)
            case ast.ExceptHandler(kind, name, body):
                self._in_order(kind)
                self._write(name)
                self._in_order(body)
            case ast.Match(subject, cases):
                self.visit(subject)
                self._one_of([], *([case] for case in cases))
            case _:
                self.generic_visit(node)
                if isinstance(node, (ast.MatchAs, ast.MatchStar)):
                    self._write(node.name)

    def _magic(self, method: str, texts: list[str]) -> None:
        """Names in `{x}` and `$x`, and in the Python that magics such as %time run."""
        code = [expression for text in texts for expression in expansions(text)]
        if method.endswith("_magic") and texts and texts[0] in _PYTHON_MAGICS:
            code += texts[1:]
        if method.endswith("_magic") and texts[:1] == ["run"]:
            self._read(["globals"])
        for text in code:
            names = set(re.findall(r"[^\W\d]\w*", text))
            self.usage.words |= names
            with contextlib.suppress(SyntaxError):
                inner = analyse(text)
                names = inner.reads | inner.may_read
                self.usage.writes |= inner.writes
                self.usage.later_reads |= inner.later_reads
                self._read(inner.reads)
            self.usage.may_read |= names - self.assigned
