"""Ranks, a shell and a clock on paper, for driving the supervisor's machine with no process.

The world checks each action against what it alone knows: who really waits, and who was warned.
"""

import itertools
import math
import pickle
from collections import deque
from dataclasses import dataclass, field

from nbdist.devices.selection import name_ranks
from nbdist.supervisor import actions as do
from nbdist.supervisor import events as on
from nbdist.supervisor import report
from nbdist.supervisor.machine import Machine
from nbdist.supervisor.state import fresh_traffic
from nbdist.wire import messages as m
from nbdist.wire.parcel import Label, Parcel
from nbdist.wire.traffic import Snapshot, Traffic

# What a rank's code can do. "native" does not hear an interrupt, and "stray" leaves a collective.
PROGRAMS = ("pass", "return", "raise", "ruin", "compute", "native", "barrier", "stray")
LOOPS = (
    "train",
    "drift",
)  # They take steps until told to finish, with a collective in each or none.


@dataclass
class Task:
    call: int
    program: str
    begun: bool = False
    steps: int = 0
    fuel: int = 0  # The steps that it may take before more time passes.
    waiting: bool = False


@dataclass
class Process:
    store: int | None = 0  # Of the groups that it is in, while they work.
    posted: list = field(default_factory=list)  # The call that started each of its collectives.
    main: deque = field(default_factory=deque)
    side: deque = field(default_factory=deque)
    interrupted: int = 0
    joining: int | None = None
    paused: bool = False
    cannot_join: bool = False
    ruined: bool = False
    hold: m.Hold | None = None
    held: Task | None = None
    holds: int = 0


@dataclass
class Call:
    order: on.Order
    programs: tuple
    said: list = field(default_factory=list)
    status: str = ""
    stopped: bool = False
    raised: set = field(default_factory=set)
    outcome: do.Outcome | None = None
    ended: bool = False


class World:
    def __init__(self, size):
        self.size = size
        self.machine = Machine(size)
        self.now, self.alarm = 1.0, math.inf
        self.processes = [Process() for _ in range(size)]  # None is a dead one.
        self.mail = [deque() for _ in range(size)]  # Events on their way to the machine.
        self.calls = {}
        self.deaths = 0
        self.spawns_fail = False
        self.warned = set()
        self._looked = 0
        self._stores = itertools.count(1)
        self._joined = {}  # For each store, the processes that have come to it.

    # The shell

    def feed(self, event):
        for each in (on.Tick(self.now), event):
            for action in self.machine.handle(pickle.loads(pickle.dumps(each))):
                self._carry_out(pickle.loads(pickle.dumps(action)), each)

    def submit(self, ranks, programs, **options):
        number = len(self.calls) + 1
        order = on.Order(number, tuple(sorted(ranks)), number, self.deaths, **options)
        self.calls[number] = Call(order, programs)
        self.feed(on.Submitted(order))
        return self.calls[number]

    def stop(self, ids, cause):
        spared = ids is not None and (cause is not on.Cause.BUTTON or self.calls[ids[0]].order.now)
        again = ids is not None and self.calls[ids[0]].stopped  # That also ends a look at it.
        for call in self.open_calls():
            call.stopped |= not spared or call.order.id in ids or (again and call.order.now)
        self.feed(on.Stopped(ids, cause))

    def fault(self):
        for call in self.open_calls():
            call.outcome, call.ended, call.stopped = do.Outcome(call.order), True, True
        self.feed(on.Faulted("a bug"))

    def open_calls(self):
        return [call for call in self.calls.values() if not call.ended]

    def _carry_out(self, action, event):
        call = self.calls.get(getattr(action, "call", None))
        assert call is None or not call.ended
        match action:
            case do.Wake(at):
                self.alarm = at
            case do.Begin(is_look=True):
                job = self.machine.state.aside
                held = [p for rank in job.working if (p := self.processes[rank])]
                assert all(p.held and p.held.call == job.id for p in held)
                assert (
                    len({len(p.posted) for p in held if p.store is not None}) <= 1
                    or self._looked == job.id
                )
                self._looked = job.id
            case do.Deliver(number, rank) | do.Run(number, rank):
                assert self.machine.state.ranks[rank].death is None
                program = call.programs[rank] if isinstance(action, do.Run) else "deliver"
                self.mail[rank].append(Task(number, program))
            case do.CancelTransfer(number, rank):
                self.mail[rank] = deque(
                    x
                    for x in self.mail[rank]
                    if not (isinstance(x, (Task, on.Finished)) and x.call == number)
                )
            case do.Release(outcome):
                self._release(self.calls[outcome.order.id], outcome)
            case do.End():
                assert call.outcome is not None
                call.ended = True
            case do.Say(_, text, urgent):
                call.said.append(text)
                if urgent and "to replace it" in text:
                    self.warned |= self._named(text)
            case do.ShowStatus(_, text):
                call.status = text
            case do.Ask(_, rank, request) | do.Tell(rank, request):
                self._send(rank, getattr(action, "ask", 0), request)
            case do.Kill(rank):
                by_hand = (on.Cause.BUTTON, on.Cause.COMMAND)
                asked = isinstance(event, on.Stopped) and event.cause in by_hand
                process = self.processes[rank]
                assert not process or process.ruined or (asked and rank in self.warned)
                self.kill(rank)
            case do.ForgetNames():
                self.deaths += 1
            case do.Spawn(ask, rank):
                assert self.processes[rank] is None
                self.processes[rank] = None if self.spawns_fail else Process(store=None)
                self.mail[rank].append(on.Answered(ask, rank, error="no" * self.spawns_fail))

    def _named(self, text):
        sets = (set(c) for n in range(self.size) for c in itertools.combinations(self.all, n + 1))
        endings = (" is stuck", " keeps", ", which")
        return set().union(*(s for s in sets if any(name_ranks(s) + e in text for e in endings)))

    @property
    def all(self):
        return range(self.size)

    def _release(self, call, outcome):
        assert call.outcome is None
        call.outcome, error = outcome, report.error_of(outcome)
        told = "\n".join([*call.said, report.unseen_failures(outcome), str(error)])
        for rank in call.raised:
            assert f"mistake {rank}" in told
        if error is None:
            assert outcome.ranks and set(outcome.results) == set(outcome.ranks)
            assert not any(done.failure for done in outcome.results.values())

    def _send(self, rank, ask, request):
        if isinstance(request, m.Interrupt):
            call = self.calls[request.stamp]
            limits = [c for c in self.open_calls() if c.order.timeout and not c.order.now]
            lost = any(
                c.deaths or c.error for c in self.machine.state.calls if c.id == call.order.id
            )
            if not (call.stopped or limits or call.order.timeout or lost):  # Then it is a deadlock.
                tasks = [p.main[0][1] for p in self.processes if p and p.main]
                own = [t.program for t in tasks if isinstance(t, Task) and t.call == request.stamp]
                assert call.programs[rank] in ("barrier", "train")
                assert not {"compute", "native", "drift"} & set(own)
        if process := self.processes[rank]:
            on_side = isinstance(request, m.Urgent)
            (process.side if on_side else process.main).append((ask, request))

    def pass_on(self, rank):
        """The next thing in a rank's mail happens."""
        item = self.mail[rank].popleft()
        if not isinstance(item, Task):
            if (
                isinstance(item, on.Ran)
                and item.done.failure
                and "mistake" in item.done.failure.message
            ):
                self.calls[item.call].raised.add(rank)
            self.feed(item)
        elif not self.calls[item.call].ended:
            self._send(rank, 0, item)
            self.feed(on.Handed(item.call, rank))

    def settle(self):
        """Let all happen that needs no time."""
        while sum(map(self.work, self.all)) or any(self.mail):
            for rank in self.all:
                if self.mail[rank]:
                    self.pass_on(rank)

    def wait(self, seconds, lively=True):
        until = self.now + seconds
        while self.now < until:
            for rank in self.all:
                self.refuel(rank)
            if lively:
                self.settle()
            self.now, self.alarm = (
                min(until, self.alarm),
                self.alarm if until < self.alarm else math.inf,
            )
            self.feed(on.Tick(self.now))
        if lively:
            self.settle()

    # The ranks

    def kill(self, rank):
        if self.processes[rank]:
            self.processes[rank] = None
            self.warned.discard(rank)
            self.mail[rank].append(on.Died(rank, m.Died(-9)))

    def _tasks(self, rank):
        process = self.processes[rank]
        found = [process.held, *(task for _, task in process.main)] if process else []
        return [task for task in found if isinstance(task, Task)]

    def refuel(self, rank):
        for task in self._tasks(rank):
            task.fuel = 2

    def finish(self, rank):
        """The rank's long computation is over."""
        for task in self._tasks(rank):
            if task.program in ("compute", "native", *LOOPS) and not task.waiting:
                task.program = "pass"

    def work(self, rank):
        """One step of each of its threads. Returns whether anything moved."""
        process = self.processes[rank]
        if process is None or process.paused:
            return False
        moved = bool(process.side)
        if moved:
            ask, request = process.side.popleft()
            value = self._on_side(process, request)
            if ask:
                self.mail[rank].append(on.Answered(ask, rank, value))
        if process.held and not process.main and process.interrupted == process.held.call:
            process.main.append((0, process.held))
            process.held = None
        if process.main and isinstance(request := process.main[0][1], m.GoOn):
            process.main.popleft()
            if process.held and request.number == process.holds:
                process.main.appendleft((0, process.held))
                process.held = None
            return True
        steps = sum(task.steps + task.waiting for task in self._tasks(rank))
        if process.main and (events := self._on_main(rank, process, *process.main[0])):
            process.main.popleft()
            self.mail[rank] += events
            moved = True
        return moved or steps != sum(task.steps + task.waiting for task in self._tasks(rank))

    def _traffic(self, process):
        fresh = fresh_traffic(self.size)
        members = {**fresh.members, "0": tuple(self.all)}
        return Traffic(members, {**fresh.collectives, "0": len(process.posted)})

    def _on_side(self, process, request):
        match request:
            case m.Interrupt(stamp):
                process.interrupted = stamp
            case m.Hold(stamp):
                process.hold = request
                tasks = [process.held, *(task for _, task in process.main)]
                steps = sum(t.steps for t in tasks if isinstance(t, Task) and t.call == stamp)
                return m.Pace(steps, 0.1, 1.3) if steps else m.Pace()
            case m.Abort():
                process.store = process.joining = None
            case m.Probe():
                task = process.main[0][1] if process.main else None
                running = isinstance(task, Task) and task.begun
                return Snapshot(
                    self._traffic(process),
                    blocked_in="barrier"
                    if running and (task.program == "barrier" or task.waiting)
                    else None,
                    interrupt_pending=running and process.interrupted == task.call,
                )
        return None

    def _on_main(self, rank, process, ask, request):
        """The events that end the request, or None while it lasts."""
        value, error = None, ""
        match request:
            case Task():
                return self._run(rank, process, request)
            case m.Leave():
                process.store, value = None, m.Layout()
            case m.ListTouched():
                value = frozenset()
            case m.OpenStore():
                value = ("", next(self._stores))
            case m.Rescue():
                value = m.Rescued("the way back", self._traffic(process))
            case m.Settle():
                value = m.Settled()
            case m.Join((_, store)):
                come = self._joined.setdefault(store, {})
                if rank not in come:
                    come[rank], process.joining = process, store
                if process.cannot_join or process.joining is None:
                    come[rank], error = None, "too many open files, or aborted"
                elif len(come) < self.size or not all(come.values()):
                    return None
                else:
                    process.store, process.posted = store, []
        return [on.Answered(ask, rank, value, error)]

    def _run(self, rank, process, task):
        def ends(*more, value=None, **failure):
            failed = m.Failure("Error", traceback="", time=self.now, **failure) if failure else None
            return [
                on.Ran(task.call, rank, m.Done(self._traffic(process), value, "", failed)),
                *more,
            ]

        first, task.begun = not task.begun, True
        if task.program == "deliver":
            return [on.Delivered(task.call, rank, m.Receipt())]
        blocked = (task.program in ("native", "barrier") and not first) or task.waiting
        if process.interrupted == task.call and not blocked:
            return ends(message="", interrupted=True)
        if task.program in ("barrier", "stray") and first and process.store is not None:
            process.posted.append(task.call)
        match task.program:
            case "return":
                return ends(on.Finished(task.call, rank), value=Parcel((Label("", 1),), ()))
            case "raise" | "ruin":
                process.ruined |= task.program == "ruin"
                return ends(message=f"mistake {rank}", ruined=task.program == "ruin")
            case "compute" | "native":
                return None
            case "barrier" | "train" if process.store is None:
                return ends(message="aborted", from_peer=True)
            case "barrier" if not self._all_posted(process, task):
                return None
            case "train" | "drift":
                return self._step(rank, process, task)
        return ends()

    def _all_posted(self, process, task):
        place = len(process.posted)
        peers = [p for p in self.processes if p and p.store == process.store]
        if len(peers) < self.size or any(len(p.posted) < place for p in peers):
            return False
        assert {p.posted[place - 1] for p in peers} == {task.call}, "a wrong sum"
        return True

    def _step(self, rank, process, task):
        if not task.waiting:
            if not task.fuel:
                return None
            task.fuel -= 1
            if task.program == "train":
                task.waiting = True
                process.posted.append(task.call)
                return None
        elif not self._all_posted(process, task):
            return None
        task.steps, task.waiting = task.steps + 2, False
        hold = process.hold
        if hold and hold.stamp == task.call and hold.least is not None and task.steps >= hold.least:
            process.held, process.holds = task, process.holds + 1
            held = m.Held(task.call, process.holds, task.steps, self._traffic(process))
            return [on.Held(rank, held)]
        return None
