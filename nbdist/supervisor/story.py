"""Tells what the supervisor hears and does to `logging.getLogger("nbdist")`, at DEBUG.

It is meant for bug reports, so it leaves out users' code, values and output.
"""

from __future__ import annotations

import logging

from nbdist.devices.selection import name_ranks
from nbdist.supervisor import actions as do
from nbdist.supervisor import events as on
from nbdist.supervisor.state import Health
from nbdist.wire import messages as m

log = logging.getLogger("nbdist")


def tell(happening: on.Event | do.Action | Health) -> None:
    if log.isEnabledFor(logging.DEBUG) and (text := _sentence(happening)):
        log.debug("%s", text)


def _sentence(happening: on.Event | do.Action | Health) -> str:
    match happening:
        case Health():
            return f"the pool is {happening.value}"
        case on.Submitted(order):
            where = ("any of " if order.any_rank else "") + name_ranks(order.ranks)
            return f"call {order.id}: a {order.noun} is queued for {where}"
        case on.Stopped(calls, cause):
            which = "all calls" if calls is None else f"call {', '.join(map(str, calls))}"
            return f"{which}: stopped by {cause.value}"
        case on.Paused(_, paused):
            return f"the job is {'paused' if paused else 'resumed'}"
        case on.Held(rank, held):
            return f"rank {rank}: is held after {held.steps} steps"
        case do.Begin(call, ranks, is_look):
            return f"call {call}: starts on {name_ranks(ranks)}{', as a look' * is_look}"
        case do.Resume(call):
            return f"call {call}: has its ranks again"
        case on.Delivered(call, rank, receipt):
            taken = ", ".join(sorted(receipt.taken)) or "no names"
            return f"call {call}: rank {rank} {'refused' if receipt.refusal else f'took {taken}'}"
        case do.Run(call, rank):
            return f"call {call}: rank {rank} is sent the code"
        case on.Ran(call, rank, done):
            how = f"raised {done.failure.kind}" if done.failure else "finished"
            return f"call {call}: rank {rank} {how}; collectives {done.traffic.collectives}"
        case on.Finished(call, rank, error) if error is not None:
            return f"call {call}: on rank {rank}, {type(error).__name__}: {error}"
        case do.Release(outcome):
            waits = (
                f"; rank {r} waited in {w.operation} in vain" for r, w in outcome.freed.items()
            )
            error = f"; {type(outcome.error).__name__}" if outcome.error else ""
            late = "; past its time limit" if outcome.timed_out else ""
            return f"call {outcome.order.id}: the caller goes on{''.join(waits)}{error}{late}"
        case do.End(call):
            return f"call {call}: ended"
        case do.Say(call, text):
            return f"call {call}: the user is told: {text.partition(':')[0]}"
        case do.Ask(_, rank, request) | do.Tell(rank, request):
            routine = isinstance(request, (m.Probe, m.Pulse))
            return "" if routine else f"rank {rank}: is sent {type(request).__name__}"
        case on.Answered(_, rank, _, error) if error:
            return f"rank {rank}: answered with an error: {error}"
        case on.Died(rank, death):
            return f"rank {rank}: died with exit code {death.exit_code}"
        case do.Kill(rank):
            return f"rank {rank}: is killed"
        case do.Spawn(_, rank):
            return f"rank {rank}: a successor starts"
        case on.LinksChecked(cut):
            return cut or "the hosts reach each other"
        case on.Faulted(why) | on.Broke(why):
            return why
    return ""
