"""Turns what happened to a call into the one error that its caller sees."""

from __future__ import annotations

import contextlib
import signal
import textwrap
from collections.abc import Collection, Mapping
from dataclasses import replace

from nbdist.devices.selection import name_ranks
from nbdist.errors import DeadlockError, RankDiedError, RankError, TimeLimitError, interruption
from nbdist.supervisor import deadlock
from nbdist.supervisor.actions import Outcome
from nbdist.supervisor.places import crash_stack, name_cells, place
from nbdist.wire import codec
from nbdist.wire.messages import Died, Failure

_LAST_LINES = 12
_CAUSES = {
    "SIGKILL": "most likely the system ran out of memory, or someone killed it",
    "SIGSEGV": "native code crashed with a segmentation fault",
    "SIGBUS": "native code crashed; a full /dev/shm or a truncated mapped file can do this",
    "SIGABRT": "native code aborted",
    "SIGTERM": "something asked it to end, such as a job's time limit",
}


def causes(call: Outcome) -> dict[int, Failure]:
    """The failures that are a rank's own, earliest first, without their echoes on other ranks."""
    failures = {
        rank: done.failure
        for rank, done in call.results.items()
        if done.failure and rank not in call.freed
        if not (call.deaths and done.failure.interrupted)
        if not (call.interrupted and (done.failure.interrupted or done.failure.kind == "BdbQuit"))
    }
    own = {rank: failure for rank, failure in failures.items() if not failure.from_peer}
    explained = own or call.deaths or call.freed or call.interrupted
    return dict(sorted((own if explained else failures).items(), key=lambda item: item[1].time))


def unseen_failures(call: Outcome) -> str:
    """Those that an interrupt's error would hide."""
    if not call.interrupted or call.deaths or call.error:
        return ""
    return describe_failures({r: f for r, f in causes(call).items() if r not in call.shown})


def error_of(call: Outcome) -> BaseException | None:
    failures = causes(call)
    if call.deaths:
        lines = [describe_deaths(call.deaths), describe_failures(failures)]
        lines.append(_bystanders(call, failures) if call.ranks else "Nothing was run.")
        lines.append(call.way_back)
        return RankDiedError("\n".join(filter(None, lines)), call.deaths)
    if call.error is not None:
        return call.error
    if call.interrupted:
        return _interrupted(call)
    if failures:
        text = describe_failures(failures, brief=failures.keys() <= call.shown)
        error = RankError("\n".join(filter(None, [text, _bystanders(call, failures)])), failures)
        error.__cause__ = _rebuild(next(iter(failures.values())))
        return error
    if call.freed:
        text = deadlock.describe(call.freed, call.results.keys(), call.order.noun)
        lines = [f"{text}.", _being_handled(call, failures), _solo_advice(call)]
        lines.append("The waiting was ended, and every variable is intact.")
        return DeadlockError("\n".join(filter(None, lines)), call.freed)
    return None


def left_running(call: Outcome) -> str:
    """For a call that failed. In a script, that would have ended its threads too."""
    threads = {rank: done.threads for rank, done in call.results.items() if done.threads}
    if not threads:
        return ""
    names = ", ".join(f"`{name}`" for name in sorted(set().union(*threads.values())))
    return (
        f"a thread was still running {names} on {name_ranks(threads)} as the {call.order.noun} "
        "ended. Until it stops, it can change variables, and its collectives can pair with those "
        "of later cells"
    )


def text_of(call: Outcome) -> str:
    """The error's text. Nothing is unpickled for it, so none of the user's code is imported."""
    results = {
        rank: replace(done, failure=done.failure and replace(done.failure, exception=None))
        for rank, done in call.results.items()
    }
    error = error_of(replace(call, results=results, shown=frozenset()))
    return f"{type(error).__name__}: {error}" if error else ""


def _solo_advice(call: Outcome) -> str:
    rank = min(call.freed)
    flags = f"%%prun --solo --ranks {rank}"
    way = flags if call.order.noun == "cell" else f"pool.options(solo=True, ranks={rank}) ({flags})"
    if call.freed[rank].operation in ("nbdist.snapshot", "nbdist.rollback"):
        return "It needs every rank, so run it without --ranks." * (len(call.ranks) == 1)
    if any(done.after_destroy for rank, done in call.results.items() if rank in call.freed):
        return (
            "On a rank, destroy_process_group() keeps the pool's group, so is_initialized() stays "
            "true and libraries still wait for the other ranks. Run the code that follows it on "
            f"its own, with {way}."
        )
    if len(call.ranks) == 1 and not call.order.any_rank:
        return f"To run it in a world of one, where nothing waits for other ranks, use {way}."
    return ""


def item_error(index: int, rank: int, failure: Failure) -> Exception:
    """What stands for a failed item: its own exception, with where it was raised as its cause."""
    told = RankError(f"item {index} failed: {describe_failures({rank: failure})}", [rank])
    own = _rebuild(failure)
    if not isinstance(own, Exception):
        return told
    own.__cause__ = told
    return own


def _interrupted(call: Outcome) -> BaseException:
    noun, limit = call.order.noun, call.order.timeout
    text = f"the {noun} was {'interrupted' if call.ranks else 'dropped before it started'}"
    if call.timed_out and limit:
        text += f" at its time limit of {limit:g} s"
    if call.killed:
        text += f"; {describe_replaced(call.killed)}"
    elif call.busy:
        text += f"; {name_ranks(call.busy)} has not stopped yet"
    return TimeLimitError(text) if call.timed_out and noun == "call" else interruption(text)


def describe_replaced(ranks: Collection[int]) -> str:
    return f"{name_ranks(ranks)} was stuck and is replaced; its variables are gone"


def describe_silence(ranks: Collection[int]) -> str:
    return f"no answer from {name_ranks(ranks)}, which may be paused or in a long native call"


def describe_failures(failures: Mapping[int, Failure], *, brief: bool = False) -> str:
    """A headline for each distinct message, and each distinct traceback once."""
    alike: dict[tuple[str, str], dict[str, list[int]]] = {}
    for rank, failure in failures.items():
        messages = alike.setdefault((failure.kind, failure.traceback), {})
        messages.setdefault(failure.message, []).append(rank)
    lines = []
    for (kind, traceback), messages in alike.items():
        for message, ranks in messages.items():
            lines.append(f"{name_ranks(ranks)} raised {kind}" + (f": {message}" if message else ""))
        lines += [name_cells(traceback)] if traceback and not brief else []
    if ruined := [rank for rank, failure in failures.items() if failure.ruined]:
        lines.append(
            f"This ruined the CUDA context of {name_ranks(ruined)}. A new process takes its "
            "place, and its variables are gone."
        )
    return "\n".join(lines)


def describe_deaths(deaths: Mapping[int, Died]) -> str:
    lost = [rank for rank, death in deaths.items() if death.exit_code is None]
    lines = []
    for rank, death in deaths.items():
        if rank not in lost:
            where = place(crash_stack(death.stack))
            lines.append(f"rank {rank} died{f' ({where})' if where else ''}: {_how(death)}.")
            if tail := death.last_output.strip().splitlines()[-_LAST_LINES:]:
                lines += ["Its last output:", textwrap.indent("\n".join(tail), "    ")]
    if replaced := deaths.keys() - lost:
        lines.append(
            f"A new process takes the place of {name_ranks(replaced)}, whose variables are gone. "
            "Ranks that live keep theirs."
        )
    if lost:
        whys = "; ".join(dict.fromkeys(deaths[rank].last_output for rank in lost))
        lines.append(
            f"{name_ranks(lost)} cannot be reached: {whys}. The other ranks keep their variables: "
            "fetch them with pool.pull or --ranks, then use %nbdist restart."
        )
    return "\n".join(lines)


def _how(death: Died) -> str:
    code = death.exit_code or 0
    if code >= 0:
        return f"it exited with code {code}, as os._exit or a native library's exit() does"
    name = next((known.name for known in signal.Signals if known == -code), "a signal")
    cause = _CAUSES.get(name, "something sent it this signal")
    if "gloo" in death.last_output and "op.preamble.length" in death.last_output:
        cause = (
            "the ranks passed tensors of different sizes to one collective, as when one rank "
            "makes a call or takes a step that the others skip"
        )
    return f"{name} ({-code}); {cause}"


def _bystanders(call: Outcome, failures: Mapping[int, Failure]) -> str:
    stopped = {rank for rank, done in call.results.items() if done.failure} | call.freed.keys()
    ranks = stopped - failures.keys() - call.deaths.keys() - _handling(call, failures).keys()
    verb = "was" if len(ranks) == 1 else "were"
    waiting = f"{name_ranks(ranks)} {verb} only waiting, and {verb} stopped." if ranks else ""
    return "\n".join(filter(None, [_being_handled(call, failures), waiting]))


def _handling(call: Outcome, failures: Mapping[int, Failure]) -> dict[int, Failure]:
    stopped = {rank: done.failure for rank, done in call.results.items() if rank not in failures}
    return {rank: echo.handling for rank, echo in stopped.items() if echo and echo.handling}


def _being_handled(call: Outcome, failures: Mapping[int, Failure]) -> str:
    text = describe_failures(_handling(call, failures))
    return text and f"The waiting began in an `except` or `finally` block, after this:\n{text}"


def _rebuild(failure: Failure) -> BaseException | None:
    if failure.exception is not None:
        with contextlib.suppress(Exception):  # Its class may not take its own args back.
            error = codec.unpack(failure.exception.open())
            return error if isinstance(error, BaseException) else None
    return None
