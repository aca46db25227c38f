"""Puts the magics into an IPython shell, and takes them out again."""

from __future__ import annotations

import contextlib
import inspect
import traceback
from typing import Any

from nbdist.errors import clear_our_frames
from nbdist.notebook import hints
from nbdist.notebook.auto import Auto, drop_local, local
from nbdist.notebook.defaults import Nbdist
from nbdist.notebook.magics import Commands, prun_magic, run_on_pool
from nbdist.notebook.session import Session
from nbdist.pool.current import set_current_pool
from nbdist.wire import imports

_loaded: dict[Any, contextlib.ExitStack] = {}


def load(shell: Any) -> None:
    if shell in _loaded:
        return
    imports.watch()
    session = Session(shell)
    defaults = Nbdist(parent=shell)
    auto = Auto(session, lambda cell: run_on_pool(session, defaults, [], cell, first_line=1))
    undo = _loaded[shell] = contextlib.ExitStack()
    undo.callback(set_current_pool, None)
    undo.callback(session.let_go)
    undo.callback(auto.switch, False)

    magics = shell.magics_manager.magics
    profiler = shell.find_cell_magic("prun")  # The table itself may hold a lazy placeholder.
    completions = hints.completing(shell.Completer.completions, auto, shell.user_ns)
    for table, name, value in (
        (magics["cell"], "prun", prun_magic(session, defaults, profiler)),
        (magics["cell"], "local", local),
        (magics["line"], "nbdist", Commands(session, defaults, auto)._magic()),
        (vars(shell.Completer), "completions", completions),
        (shell.meta, "nbdist_auto", auto),
    ):
        if name in table:
            undo.callback(table.__setitem__, name, table[name])
        else:
            undo.callback(table.pop, name)
        table[name] = value

    for items, item in (
        (shell.configurables, defaults),
        (shell.input_transformers_cleanup, drop_local),
        (shell.input_transformer_manager.line_transforms, _skip_prefilter),
        (shell.input_transformers_post, hints.refuse_misplaced_magic),
    ):
        items.append(item)
        undo.callback(items.remove, item)

    for event, callback in (
        ("pre_execute", session.code_will_run),
        ("pre_run_cell", session.before_cell),
        ("pre_run_cell", auto.before_cell),
        ("post_run_cell", auto.after_cell),
        ("post_run_cell", hints.explain_name_error),
        ("post_run_cell", _release_data),
    ):
        shell.events.register(event, callback)
        undo.callback(shell.events.unregister, event, callback)


def _release_data(result: Any) -> None:
    clear_our_frames(result and result.error_in_exec)


def _skip_prefilter(lines: list[str]) -> list[str]:
    """By now a cell magic is one line, which IPython would search for macros and aliases."""
    is_ours = len(lines) == 1 and lines[0].startswith("get_ipython().run_cell_magic('prun',")
    return [*lines, "\n"] if is_ours else lines


def unload(shell: Any) -> None:
    # %reload_ext unloads first, and gives no other sign. It must not cost the ranks' variables.
    callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(inspect.currentframe()))
    if shell in _loaded and "reload_extension" not in callers:
        _loaded.pop(shell).close()
