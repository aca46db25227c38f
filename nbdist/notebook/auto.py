"""`%nbdist auto on` sends ordinary cells to the pool, and `%%local` keeps one back."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable
from typing import Any

from IPython.core.error import UsageError

from nbdist.errors import NbdistError, render
from nbdist.notebook.session import Session
from nbdist.pool.current import current_pool

# These manage the notebook itself, or would have every rank write the same files.
_STAYS = re.compile(
    r"\A(\s*#.*\n)*\s*%%(prun|local|writefile)\b"
    r"|^\s*%(nbdist|config|(re|un)?load_ext|autoreload|pip|conda)\b",
    re.MULTILINE,
)


class Auto(ast.NodeTransformer):
    """Swaps a cell's syntax tree for a call that runs its text on the pool.

    An input transformer could not tell a user's cell from a front end's query or a magic's body.
    """

    def __init__(self, session: Session, run: Callable[[str], Any]) -> None:
        self._session = session
        self._run = run
        self._cell: str | None = None

    @property
    def on(self) -> bool:
        return self in self._session.shell.ast_transformers

    def switch(self, on: bool) -> None:
        """While there is any transformer, IPython walks through each cell's whole tree."""
        others = [other for other in self._session.shell.ast_transformers if other is not self]
        self._session.shell.ast_transformers = others + [self] * on

    def before_cell(self, info: Any) -> None:
        goes = self.on and info.store_history and not _STAYS.search(info.raw_cell)
        self._cell = info.raw_cell if goes else None

    def after_cell(self, result: Any) -> None:
        self._cell = None  # It is still here after a syntax error.

    def visit(self, node: ast.AST) -> ast.AST:
        cell, self._cell = self._cell, None
        if cell is None:
            return node
        return ast.parse(f"get_ipython().meta.nbdist_auto.run({cell!r})")

    def run(self, cell: str) -> Any:
        if current_pool() is None:
            raise UsageError("the pool has stopped; use %nbdist restart, or %nbdist auto off")
        self._session.cell_goes_to_pool()
        try:
            return self._run(cell)
        except NbdistError as error:  # The notebook's frame would point at the cell's first line.
            lines = render(error, None)
            error._render_traceback_ = lambda: lines  # type: ignore[method-assign]
            raise


def drop_local(lines: list[str]) -> list[str]:
    """Makes a `%%local` cell an ordinary one, with the same line numbers."""
    if not lines or lines[0].partition("#")[0].strip() != "%%local":
        return lines
    return lines[1:] if "".join(lines[1:2]).startswith("%%") else ["# %%local\n", *lines[1:]]


def local(line: str, cell: str) -> None:
    """Run this cell in the notebook, even after `%nbdist auto on`."""
    # `drop_local` has taken every proper use.
    raise UsageError("%%local takes no flags, and goes alone on the first line of a cell")
