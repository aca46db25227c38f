"""A `%%prun` cell: its flags checked, its source sent, its values bound."""

from __future__ import annotations
import __future__

import functools
import itertools
import re
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nbdist.devices.selection import parse_ranks
from nbdist.errors import NbdistError, SpecError
from nbdist.names.reads import Usage, analyse
from nbdist.notebook import profiles
from nbdist.notebook.flags import suggestion
from nbdist.notebook.session import Session
from nbdist.notebook.traces.report import Tracing
from nbdist.pool.current import current_pool
from nbdist.pool.device_pool import DevicePool
from nbdist.pool.request import PoolRequest
from nbdist.supervisor.call import Purpose
from nbdist.supervisor.places import CELL_PREFIX
from nbdist.values.fold import OPERATIONS, nearest_operation
from nbdist.values.per_rank import PerRank
from nbdist.values.split import length
from nbdist.wire import messages as m
from nbdist.wire.frozen import evolve

_serial = itertools.count()
_ENDS_QUIETLY = re.compile(r";\s*(#[^\n'\"]*)?\s*$")


def run_cell(session: Session, options: Namespace, text: str, *, first_line: int = 2) -> Any:
    """`first_line` is the editor's number for the first line of `text`."""
    shell = session.shell
    op = _reduction(options.reduce, shell.user_ns)
    _check_names(options, shell.user_ns)
    profiles.check(options)
    cell, usage = _prepare(shell, text, first_line)
    tracing = None if options.trace is None else Tracing(options.trace)
    if tracing or options.profile:
        cell = replace(cell, profile=options.profile, trace=tracing.key if tracing else "")
    pool = _pool(session, options)
    ranks, show = _ranks(options, pool.number_of_devices)
    dispatcher = pool._dispatcher
    if session.safekeeping and not options.now:
        session.safekeeping.renew()

    wanted = bool(options.out or op)
    displays = usage.has_value and not (wanted or _ENDS_QUIETLY.search(text))
    senders = ranks[:1] if op == "first" else ranks if wanted else ()
    runs: Any = {
        r: (m.Run(0, cell, displays=displays, solo=options.solo, returns=r in senders), ())
        for r in ranks
    }
    call = dispatcher.plan(
        runs,
        usage,
        dispatcher.console(ranks, show),
        push=options.push,
        scatter=options.scatter,
        timeout=options.timeout,
        unchanged=session.nothing_ran_since_last_cell(),
        now=options.now,
        background=options.background,
    )
    reduction = options.reduce if callable(op) else op
    title = f"cell In[{shell.displayhook.prompt_count}]"
    call = evolve(call, purpose=Purpose(title, out=options.out, reduce=reduction))

    def finish(values: PerRank[Any]) -> Any:
        if options.background and (profile := profiles.report(call.results, options)):
            call.console.note(f"profile\n{profile}")
        result = _reduce(values, op, options.out, session) if op else values
        if options.out:
            shell.user_ns[options.out] = result
            pool._names.bound_by_out(options.out)
        return result if wanted else None

    def show_trace() -> None:
        if tracing and call.outcome.done():
            tracing.show_call(pool._control, call.outcome.result())

    if options.background:
        return dispatcher.submit(call, finish, after=show_trace)
    try:
        result = finish(dispatcher.run(call))
    finally:  # A cell that was stopped for being slow is the one whose profile is wanted.
        if profile := profiles.report(call.results, options):
            print(profile)
        show_trace()
    return None if options.out else result


def _prepare(shell: Any, text: str, first_line: int) -> tuple[m.Cell, Usage]:
    source = "\n" * (first_line - 1) + text
    usage = _usage(source)
    if usage is None:  # It may have magics. IPython's search for them is slow.
        blank = text[: len(text) - len(text.lstrip())].count("\n")  # It drops these lines.
        python = shell.input_transformer_manager.transform_cell(text.split("\n", blank)[-1])
        source = "\n" * (first_line - 1 + blank) + python
        usage = _usage(source) or Usage()  # The ranks report the error, with its line.
    filename = f"{CELL_PREFIX}In[{shell.displayhook.prompt_count}] {next(_serial)}>"
    futures = shell.compile.flags & __future__.annotations.compiler_flag
    return m.Cell(source, filename, frozenset(usage.sure_writes), futures), usage


@functools.lru_cache(maxsize=32)  # Cells are run again and again.
def _usage(source: str) -> Usage | None:
    try:
        return analyse(source)
    except SyntaxError:
        return None


def _pool(session: Session, options: Namespace) -> DevicePool:
    if options.gpus is None and options.cpus is None:
        if options.restart and session.last_pool is not None:
            _ranks(options, session.last_pool.number_of_devices)
            return session.restart()
        return session.require()
    base = current_pool() or session.last_pool if options.restart else current_pool()
    request = (base._request if base else PoolRequest()).with_devices(options.gpus, options.cpus)
    if (options.restart or base is None) and (size := request.size()):
        _ranks(options, size)  # Before anything is started or stopped.
    return session.start(request, replace=options.restart)


def _ranks(options: Namespace, size: int) -> tuple[tuple[int, ...], tuple[int, ...] | None]:
    ranks = tuple(range(size)) if options.ranks is None else parse_ranks(options.ranks, size)
    return ranks, None if options.show is None else parse_ranks(options.show, size)


def _reduction(name: str | None, namespace: dict[str, Any]) -> str | Callable[..., Any] | None:
    if name is None or name in OPERATIONS:
        return name
    if callable(namespace.get(name)):
        return namespace[name]  # type: ignore[no-any-return]
    if name.lower() in OPERATIONS:
        return name.lower()
    near = nearest_operation(name)
    hint = f"Did you mean {near}?" if near else f"Choose from {', '.join(OPERATIONS)}."
    if name in namespace:
        kind = type(namespace[name]).__name__
        raise SpecError(f"--reduce {name}: that is a {kind}, not a function. {hint}")
    raise SpecError(f"--reduce {name}: no such reduction or function. {hint}")


def _check_names(options: Namespace, namespace: dict[str, Any]) -> None:
    if options.scatter and options.ranks is not None:
        raise SpecError("--scatter slices over all the ranks, so it cannot be used with --ranks")
    if both := set(options.push) & set(options.scatter):
        raise SpecError(f"`{both.pop()}` is given to both --push and --scatter; choose one")
    for name in (*options.push, *options.scatter):
        if name not in namespace:
            known = [other for other in namespace if not other.startswith("_")]
            hint = suggestion(name, known)
            hint = hint if hint.startswith("Did") else "Define it in an ordinary cell first."
            raise SpecError(f"the notebook has no `{name}` to send. {hint}")
    for name in options.scatter:
        length(namespace[name], name)


def _reduce(values: PerRank[Any], op: Any, out: str | None, session: Session) -> Any:
    """If the reduction fails, the values that took so long to compute are not lost."""
    if callable(op):
        session.code_will_run()
    try:
        return values.reduce(op)
    except Exception as error:
        session.shell.user_ns[out or "_values"] = values
        raise NbdistError(
            f"--reduce failed: {type(error).__name__}: {error}. "
            f"The ranks' values are in `{out or '_values'}`"
        ) from error
