"""Says in a sentence or two what slows the ranks. It is pure."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from statistics import fmean

from nbdist.devices.selection import name_ranks
from nbdist.notebook.traces.breakdown import Lane
from nbdist.notebook.units import duration
from nbdist.supervisor.places import place, users_frame
from nbdist.values import spans
from nbdist.wire.traces import Activity, Ending
from nbdist.wire.traffic import Frame

Lanes = Mapping[int, Lane]
Finding = tuple[float, str]  # The share of time that it costs, and the sentence.

_NOTABLE = 0.2  # A smaller share of the time is not worth a sentence.
_LARGE = 0.3  # For what every run has some of.
_BETWEEN_OPERATORS = 0.4  # On a CPU rank, where the profiler adds to it.
_STALLED = 0.25  # Of a GPU's idle time, for its waits to be the cause.
_LONG_GAP_SECONDS = 0.002  # Shorter ones are Python's usual time between two operators on a CPU.
_TOO_SHORT_SECONDS = 0.02
_LOAD_FASTER = "Give the DataLoader more num_workers, or make its dataset faster."
_DOING = {
    Activity.LOADING: "loading data",
    Activity.COMPUTE: "computing",
    Activity.COMPILING: "compiling",
    Activity.IDLE: "outside torch",
}


def verdict(lanes: Lanes) -> str:
    lanes = worth_judging(lanes)
    if found := sorted(_findings(lanes), reverse=True):
        return "\n".join(text for _, text in found[:2])
    if (share := _mean(lanes, Activity.IDLE)) >= _BETWEEN_OPERATORS:
        return (
            f"Python takes {share:.0%} {_of_what(lanes)}, between operators that are small. Use "
            "larger batches, or torch.compile."
        )
    compute = _mean(lanes, Activity.COMPUTE)
    return f"Nothing stands out: compute takes {compute:.0%} {_of_what(lanes)}."


def worth_judging(lanes: Lanes) -> Lanes:
    """A rank that failed at once says nothing of where the time goes."""
    return {r: lane for r, lane in lanes.items() if lane.steps or lane.seconds > _TOO_SHORT_SECONDS}


def _findings(lanes: Lanes) -> Iterator[Finding]:
    slow, cause = _stragglers(lanes)
    if cause not in (None, Activity.COMPILING):
        yield _straggling(lanes, slow, cause or Activity.COMPUTE)
    if some := _above(lanes, Activity.COMPILING, _NOTABLE):
        yield _compiling(some)
    if cause is not Activity.LOADING and (some := _above(lanes, Activity.LOADING, _NOTABLE)):
        yield _mean(some, Activity.LOADING), f"{_spends(some, Activity.LOADING)}. {_LOAD_FASTER}"
    if (share := _mean(lanes, Activity.COMMUNICATION)) >= _LARGE:
        yield (
            share,
            f"The run is bound by communication: it takes {share:.0%} {_of_what(lanes)}, with no "
            "compute beside it. Send less or less often, or do more work between collectives.",
        )
    elif not cause and (share := _mean(lanes, Activity.WAITING)) >= _LARGE:
        text = f"The ranks wait for one another for {share:.0%} {_of_what(lanes)}"
        if all(lane.trace.ending is not Ending.FAILED for lane in lanes.values()):
            text += ". The work is uneven, and they take turns at being last"
        yield share, f"{text}."
    idle = {rank: lane for rank, lane in lanes.items() if _idle_share(lane) >= _LARGE}
    if idle and cause is not Activity.IDLE:
        yield _mean(idle, Activity.IDLE), _idling(idle)


def _stragglers(lanes: Lanes) -> tuple[Lanes, Activity | None]:
    """The ranks that wait far less than the others, and what they do instead."""
    waits = {rank: lane.share(Activity.WAITING) for rank, lane in lanes.items()}
    least, most = min(waits.values()), max(waits.values())
    if most - least < _NOTABLE or least > most / 2:
        return {}, None
    slow = {rank: lanes[rank] for rank, wait in waits.items() if wait <= least + (most - least) / 3}
    rest = {rank: lane for rank, lane in lanes.items() if rank not in slow}
    return slow, max(_DOING, key=lambda doing: _mean(slow, doing) - _mean(rest, doing))


def _straggling(lanes: Lanes, slow: Lanes, cause: Activity) -> Finding:
    rest = {rank: lane for rank, lane in lanes.items() if rank not in slow}
    waiting = f"the others wait for {'it' if len(slow) == 1 else 'them'}"
    text = f"{_spends(slow, cause)}, and {waiting}."
    if cause is Activity.LOADING:
        text += f" {_LOAD_FASTER}"
    elif cause is Activity.COMPUTE:
        others = _mean(rest, cause)
        text = f"The work is uneven: {_spends(slow, cause)} against {others:.0%}, and {waiting}."
    return _mean(rest, Activity.WAITING), text


def _compiling(lanes: Lanes) -> Finding:
    share = _mean(lanes, Activity.COMPILING)
    reasons = max((lane.trace.recompiles for lane in lanes.values()), key=len)
    text = _spends(lanes, Activity.COMPILING)
    if not reasons:
        return share, f"{text}. If that was the first use, trace it again."
    return share, (
        f"Recompilation: {text}. torch.compile started again {_times(len(reasons))}, last for "
        f"{reasons[-1].rstrip('.')}. Keep that the same, or pass dynamic=True."
    )


def _idle_share(lane: Lane) -> float:
    gaps = lane.activities[Activity.IDLE]
    if not lane.trace.on_gpu:
        gaps = gaps[gaps[:, 1] - gaps[:, 0] > _LONG_GAP_SECONDS]
    return spans.length(gaps) / (lane.seconds or 1)


def _idling(lanes: Lanes) -> str:
    trace = max(lanes.values(), key=_idle_share).trace
    if not trace.on_gpu:
        return f"{_spends(lanes, Activity.IDLE)}: in Python, another library or thread, or asleep."
    gpus = f"The GPU of {name_ranks(lanes)} idles"
    gpus = gpus if len(lanes) == 1 else f"The GPUs of {name_ranks(lanes)} idle"
    start = f"{gpus} for {_mean(lanes, Activity.IDLE):.0%} {_of_what(lanes)}"
    idle, stall = spans.length(trace.activities[Activity.IDLE]), trace.stall
    steps, each = (len(trace.steps) - 1, " a step") if trace.steps else (1, "")
    if stall and stall.seconds >= _STALLED * idle:
        return (
            f"{start} behind {stall.name}{_where(stall.stack)}, which keeps Python from running "
            f"ahead {_times(stall.count / steps)}{each}. Keep values on the GPU, and read them "
            "less often."
        )
    kernel = spans.length(trace.activities[Activity.COMPUTE]) / trace.kernels
    return (
        f"{start} behind Python{_where(trace.stacks.get(Activity.IDLE, ()))}, which launches "
        f"{trace.kernels / steps:,.0f} kernels{each}, of {duration(kernel)} each. Use larger "
        "batches, or torch.compile."
    )


def _spends(lanes: Lanes, activity: Activity) -> str:
    stack = max(lanes.values(), key=lambda lane: lane.share(activity)).trace.stacks.get(activity)
    verb = "spends" if len(lanes) == 1 else "spend"
    where = _where(stack or (), quoted=activity is Activity.IDLE)
    share = _mean(lanes, activity)
    return f"{name_ranks(lanes)} {verb} {share:.0%} {_of_what(lanes)} {_DOING[activity]}{where}"


def _where(stack: tuple[Frame, ...], *, quoted: bool = False) -> str:
    frame = users_frame(stack)
    if frame is None:
        return ""
    code = f": `{frame.text}`" if quoted and 0 < len(frame.text) <= 60 else ""
    return f" ({place(stack)}{code})"


def _above(lanes: Lanes, activity: Activity, share: float) -> Lanes:
    return {rank: lane for rank, lane in lanes.items() if lane.share(activity) >= share}


def _mean(lanes: Lanes, activity: Activity) -> float:
    return fmean(lane.share(activity) for lane in lanes.values())


def _of_what(lanes: Lanes) -> str:
    return "of each step" if all(lane.steps for lane in lanes.values()) else "of the time"


def _times(count: float) -> str:
    return "once" if round(count) <= 1 else f"{count:,.0f} times"
