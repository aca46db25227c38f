"""Turns what happened to a call into the one error that its caller sees."""

from __future__ import annotations

import contextlib
import signal
import textwrap
from collections.abc import Mapping

from nbdist.devices.selection import name_ranks
from nbdist.errors import DeadlockError, RankDiedError, RankError, TimeLimitError, interruption
from nbdist.supervisor import deadlock
from nbdist.supervisor.call import Call
from nbdist.supervisor.places import crash_stack, name_cells, place
from nbdist.wire import codec
from nbdist.wire.messages import Died, Failure

NOT_RUN = "Nothing was run."  # Ends the report of a death that came before the call.
_LAST_LINES = 12
_CAUSES = {
    "SIGKILL": "most likely the system ran out of memory, or someone killed it",
    "SIGSEGV": "native code crashed with a segmentation fault",
    "SIGBUS": "native code crashed; a full /dev/shm or a truncated mapped file can do this",
    "SIGABRT": "native code aborted",
    "SIGTERM": "something asked it to end, such as a job's time limit",
}


def causes(call: Call) -> dict[int, Failure]:
    """The failures that are a rank's own, earliest first, without their echoes on other ranks."""
    failures = {
        rank: done.failure
        for rank, done in call.results.items()
        if done.failure and rank not in call.freed
        if not (done.failure.interrupted and call.interrupts)
    }
    own = {rank: failure for rank, failure in failures.items() if not failure.from_peer}
    explained = own or call.deaths or call.freed or call.interrupts
    return dict(sorted((own if explained else failures).items(), key=lambda item: item[1].time))


def error_of(call: Call) -> BaseException | None:
    failures = causes(call)
    deaths = {rank: death for rank, death in call.deaths.items() if rank not in call.killed}
    if deaths:
        details = [describe_failures(failures), _bystanders(call, failures)]
        return RankDiedError("\n".join(filter(None, [describe_deaths(deaths), *details])), deaths)
    if call.error is not None:
        return call.error
    if call.interrupts:
        if unseen := {r: failure for r, failure in failures.items() if r not in call.shown}:
            call.console.error(describe_failures(unseen))
        return _interrupted(call)
    if failures:
        text = describe_failures(failures, brief=failures.keys() <= call.shown)
        error = RankError("\n".join(filter(None, [text, _bystanders(call, failures)])), failures)
        error.__cause__ = _rebuild(next(iter(failures.values())))
        return error
    if call.freed:
        text = deadlock.describe(call.freed, call.results.keys(), call.noun)
        return DeadlockError(
            f"{text}.\nThe waiting was ended, and every variable is intact.", call.freed
        )
    return None


def _interrupted(call: Call) -> BaseException:
    text = f"the {call.noun} was interrupted"
    if call.timed_out:
        text += f" at its time limit of {call.timeout:g} s"
    if call.killed:
        text += f"; {name_ranks(call.killed)} was stuck and is replaced; its variables are gone"
    elif call.busy:
        text += f"; {name_ranks(call.busy)} has not stopped yet"
    return TimeLimitError(text) if call.timed_out and call.noun == "call" else interruption(text)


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
            "The other ranks keep theirs; nbdist.resync copies a model and optimizer from one."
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
        cause = "the ranks passed tensors of different sizes to one collective"
    return f"{name} ({-code}); {cause}"


def _bystanders(call: Call, failures: Mapping[int, Failure]) -> str:
    stopped = {rank for rank, done in call.results.items() if done.failure} | call.freed.keys()
    ranks = stopped - failures.keys() - call.deaths.keys()
    verb = "was" if len(ranks) == 1 else "were"
    return f"{name_ranks(ranks)} {verb} only waiting, and {verb} stopped." if ranks else ""


def _rebuild(failure: Failure) -> BaseException | None:
    if failure.exception is not None:
        with contextlib.suppress(Exception):  # Its class may not take its own args back.
            error = codec.unpack(failure.exception.open())
            return error if isinstance(error, BaseException) else None
    return None
