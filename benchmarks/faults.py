"""Injects seeded faults into 4 ranks that train with DDP and FSDP2, and checks what each leaves.

    python -m benchmarks.faults [COUNT] [SEED]

Each rank has a loader's worker, threads and sub-groups, and the widget samples throughout.
Each fault comes before any rank has stepped, and the step is then replayed from `zero_grad`, so the
final weights must equal those of an undisturbed run. After a death, the model is built again and
rolled back: DDP to the snapshot that nbdist took then, and FSDP2 to one from before the step. With
a GPU, the ranks use NCCL.
"""

import contextlib
import io
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import psutil

import nbdist
from benchmarks import trainee
from benchmarks.trainee import MODELS, RANKS
from nbdist.cluster import loop
from nbdist.devices.discovery import discover
from nbdist.notebook.widget.monitor import Monitor
from nbdist.supervisor.state import Health
from tests.gpu.sharing import sharing_a_gpu

HANG_SECONDS = 90
# Each fault's weight, and the error that the user must get.
IN_A_STEP = {
    "raise": (20, nbdist.RankError),
    "raise in backward": (20, nbdist.RankError),
    "skip a collective": (12, nbdist.DeadlockError),
    "another collective": (8, nbdist.DeadlockError),
    "skip new_group": (6, nbdist.DeadlockError),
    "recv without send": (4, nbdist.DeadlockError),
    "interrupt": (15, KeyboardInterrupt),
    "die": (1.5, nbdist.RankDiedError),
    "die in backward": (1.5, nbdist.RankDiedError),
}
OTHERS = {
    "raise, then a death in the repair": 2,
    "die, then a death in the repair": 1.5,
    "raise, then a pause in the repair": 4,
    "raise in backward, in a look": 3,
    "skip a collective, in a look": 3,
    "interrupt, in a look": 2,
    "die, in a look": 1,
    "stop between two steps": 3,
    "die in a snapshot": 1.5,
    "die in a rollback": 1.5,
    "silent rank that comes back": 1,
    "silent rank that is replaced": 0.5,
    "no fault: a slow peer, overlapped": 3,
}


class Campaign:
    def __init__(self, pool, clock, chance):
        self.pool, self.clock, self.chance = pool, clock, chance

    def inject(self, number, which, fault):
        """Seconds from the fault to its message, and to the end of the next collective."""
        pool, victim = self.pool, self.chance.randrange(RANKS)
        before = [identity for *_, identity in pool.run(trainee.check)]
        if which == "FSDP2":
            pool._control.take_snapshot()
        self.clock.write_text("")
        if fault.startswith("silent"):
            told, dead = self.silence(victim, replace="replaced" in fault)
        elif fault.startswith("no fault"):
            self.clock.write_text(str(time.time()))
            assert pool.run(trainee.overlap, victim) == [10] * RANKS
            told, dead = time.time(), set()
        elif fault.startswith("die in a "):
            arguments = (fault.split()[-1], victim, self.chance.uniform(0, 0.2), str(self.clock))
            error = pool.submit(trainee.repeat_until_a_death, *arguments).exception(HANG_SECONDS)
            assert isinstance(error, nbdist.RankDiedError), repr(error)
            told, dead = time.time(), {victim}
        elif fault.endswith(("in a look", "two steps")):
            told, dead = self.beside_a_job(number, which, fault, victim)
        else:
            told, dead = self.in_a_step(pool, number, which, fault, victim)
        if dead:
            self.hear_of_deaths(dead, before)
            pool.run(trainee.arrive, dead)
            pool.run(trainee.build, which)
            pool._control.roll_back()
            pool.run(trainee.straighten)
        totals, keepsakes, now = zip(*pool.run(trainee.check), strict=True)
        usable = time.time()
        assert totals == (10,) * RANKS and keepsakes == tuple(range(RANKS))
        assert {rank for rank in range(RANKS) if now[rank][0] != before[rank][0]} == dead
        assert dead or list(now) == before
        struck = float(self.clock.read_text())
        return told - struck, usable - struck

    def beside_a_job(self, number, which, fault, victim):
        """Half of the time, the job is paused."""
        job, look = self.pool.submit(trainee.keep_going), self.pool.options(now=True)
        look.sync()
        if self.chance.random() < 0.5:
            job.pause()
        told, dead = None, set()
        if fault.endswith("in a look"):
            told, dead = self.in_a_step(look, number, which, fault.partition(",")[0], victim)
        else:
            self.clock.write_text(str(time.time()))
        if not dead:
            job.resume()
            assert [total for total, *_ in look.run(trainee.check)] == [10] * RANKS
            assert not job.done()
            job.interrupt()
        error = job.exception(timeout=HANG_SECONDS)
        assert type(error) is (nbdist.RankDiedError if dead else KeyboardInterrupt), repr(error)
        return told or time.time(), dead

    def in_a_step(self, pool, number, which, fault, victim):
        first, _, second = fault.partition(", then ")
        job = pool.submit(trainee.step, number, first, victim, str(self.clock))
        dead, expected = {victim} if first.startswith("die") else set(), {IN_A_STEP[first][1]}
        if first == "interrupt":
            until(lambda: self.clock.stat().st_size)
            job.interrupt()
        if second:
            state = self.pool._dispatcher.supervisor.machine.state
            until(lambda: state.health is Health.REPAIRING or job.done())
            time.sleep(self.chance.uniform(0, 0.3))
            other = self.chance.randrange(RANKS)
            if "death" in second and self.send(other, signal.SIGKILL):
                dead.add(other)
                expected.add(nbdist.RankDiedError)
            elif "pause" in second:
                self.send(other, signal.SIGSTOP)
                time.sleep(self.chance.uniform(0, 1))
                self.send(other, signal.SIGCONT)
        error = job.exception(timeout=HANG_SECONDS)
        assert type(error) in expected, f"{fault} on {which}: {error!r}"
        return time.time(), dead

    def silence(self, victim, replace):
        self.send(victim, signal.SIGSTOP)
        self.clock.write_text(str(time.time()))
        other = self.pool.options(ranks=[(victim + 1) % RANKS])
        other.submit(trainee.leave_a_collective).exception(timeout=HANG_SECONDS)
        told = time.time()
        assert f"waits for rank {victim}," in self.pool._control.status().trouble
        if replace:
            self.pool._control.interrupt()
        else:
            self.send(victim, signal.SIGCONT)
        return told, {victim} if replace else set()

    def send(self, rank, number):
        """False if the rank has no process just now."""
        pid = self.pool._control.status().ranks[rank].pid
        with contextlib.suppress(psutil.NoSuchProcess):
            if pid:
                psutil.Process(pid).send_signal(number)
                return True
        return False

    def hear_of_deaths(self, dead, before):
        """A death that came after its call had ended is raised by a later one."""
        until(lambda: not any(psutil.pid_exists(before[rank][0]) for rank in dead))
        for _ in range(3):
            with contextlib.suppress(nbdist.NbdistError):
                return self.pool.sync()
        return self.pool.sync()


def until(condition):
    deadline = time.monotonic() + HANG_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "a hang"
        time.sleep(0.002)


def usage(pool):
    """The largest over the ranks: descriptors, threads and private memory in MiB."""
    processes = [psutil.Process(pid) for pid in pool.run(lambda _: os.getpid())]
    rows = [(p.num_fds(), p.num_threads(), p.memory_full_info().uss >> 20) for p in processes]
    return tuple(map(max, zip(*rows, strict=True)))


def start(folder):
    gpus = len(discover().gpus)
    if not gpus:
        return nbdist.DevicePool(cpus=RANKS)
    os.environ.update(sharing_a_gpu(folder) if gpus < RANKS else {})
    return nbdist.DevicePool(gpus=[rank % gpus for rank in range(RANKS)], backend="nccl")


def main(count=200, seed=0):
    chance = random.Random(seed)
    odds = {fault: weight for fault, (weight, _) in IN_A_STEP.items()} | OTHERS
    times, levels, difference = defaultdict(list), {}, 0.0
    with tempfile.TemporaryDirectory() as folder, start(Path(folder)) as whole:
        if whole.compute_devices[0].is_gpu:
            del odds["another collective"]  # NCCL may pair them, and the ranks step on garbage.
        pool = whole.options(timeout=HANG_SECONDS)
        campaign = Campaign(pool, Path(folder, "clock"), chance)
        faults = chance.choices(list(odds), list(odds.values()), k=count)
        halves = dict(zip(MODELS, (range(count // 2), range(count // 2, count)), strict=True))
        pool.run(trainee.arrive)
        pool.run(trainee.make_subgroups)
        loop.soon(Monitor(whole).start, lambda views: None)
        for which, numbers in halves.items():
            pool.run(trainee.build, which)
            for number in numbers:
                pool.run(trainee.step, number)
            undisturbed = pool.run(trainee.weights)

            pool.run(trainee.build, which)
            for number in numbers:
                fault = faults[number]
                try:
                    with contextlib.redirect_stderr(io.StringIO()) as said:
                        times[fault].append(campaign.inject(number, which, fault))
                        pool.run(trainee.step, number)
                except BaseException:
                    heading = f"fault {number}, {fault}, on {which}"
                    print(f"{heading}:\n{said.getvalue()}", file=sys.stderr)
                    raise
                if (number + 1) % 100 == 0:
                    print(f"{number + 1} of {count}", file=sys.stderr)
                if (number + 1) % max(1, count // 4) == 0:
                    levels[number + 1] = usage(pool)
            for ours, theirs in zip(pool.run(trainee.weights), undisturbed, strict=True):
                difference = max(difference, (ours - theirs).abs().nan_to_num(1).max().item())

    print("| fault | count | to the message: median, worst | to a usable pool: median, worst |")
    print("| --- | --- | --- | --- |")
    for fault in filter(times.__contains__, odds):
        spans = [
            f"{statistics.median(t):.2f} s, {max(t):.2f} s" for t in zip(*times[fault], strict=True)
        ]
        print(f"| {fault} | {len(times[fault])} | {' | '.join(spans)} |")
    print("\n| after fault | descriptors | threads | private MiB |\n| --- | --- | --- | --- |")
    for number, level in levels.items():
        print(f"| {number} | {' | '.join(map(str, level))} |")
    assert difference < 1e-12, f"the weights are off by {difference:.1e}"
    print(f"\nlargest difference from the undisturbed weights: {difference:.1e}")
    print(f"{count} faults: no hang, no wrong sum, no false deadlock, no survivor's variable lost")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
