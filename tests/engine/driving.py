"""Real ranks with no supervisor, so that a test can send each request of a repair itself."""

import asyncio
import os
import signal
import textwrap
import time
from concurrent.futures import wait

from nbdist.cluster import loop
from nbdist.cluster.cluster import Cluster
from nbdist.cluster.courier import Courier
from nbdist.cluster.sites import LocalSite
from nbdist.errors import NbdistError
from nbdist.wire import codec
from nbdist.wire import messages as m
from nbdist.wire.launch import HostSpec

SECONDS = 60
EVALUATE = (
    "(lambda names: exec(statements, names) or eval(last, names))(vars(__import__('__main__')))"
)
USE_EVERY_DESCRIPTOR = """
import resource
limits, files = resource.getrlimit(resource.RLIMIT_NOFILE), []
resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
def exhaust(spare=0):
    try:
        while True: files.append(open(os.devnull))
    except OSError:
        for _ in range(spare): files.pop().close()"""
WORKERS = """
loader = torch.utils.data.DataLoader(range(4), num_workers=1, persistent_workers=True, worker_init_fn={})
len(list(loader)), loader._iterator._workers[0].pid"""


class Ranks:
    def __init__(self, count):
        self.all = range(count)
        self.cluster = Cluster(LocalSite())
        self.layout = m.Layout()
        self._stamp = 0
        self._wait(self.cluster.launch(HostSpec(0, {}, cpus=count), lambda _: None))
        self._wait(self.cluster.start(None))

    def _wait(self, coroutine):
        return loop.schedule(coroutine).result(SECONDS)

    def ask(self, rank, request):
        async def asked():
            return await self.cluster.ask(rank, request)

        return loop.schedule(asked())

    def each(self, request, ranks=None):
        asked = [self.ask(rank, request) for rank in ranks or self.all]
        return [answer.result(SECONDS) for answer in asked]

    def start(self, source, ranks=None):
        """The last line of `source` is an expression. Returns a future `Done` for each rank."""
        self._stamp += 1
        statements, _, last = textwrap.dedent(source).strip().rpartition("\n")
        call = eval, [EVALUATE, {"statements": statements, "last": last}], {}
        parcel = codec.pack(call, "the call").parcel
        return [self.ask(rank, m.Run(self._stamp, parcels=(parcel,))) for rank in ranks or self.all]

    def failures(self, source, ranks=None):
        return [done.result(SECONDS).failure for done in self.start(source, ranks)]

    def values(self, source, ranks=None):
        values = []
        for rank, asked in zip(ranks or self.all, self.start(source, ranks), strict=True):
            done = asked.result(SECONDS)
            assert not done.failure, f"{done.failure.traceback}\n{done.failure.message}"
            courier = Courier(self.cluster, lambda *_: None)
            package = done.value and self._wait(courier.receive(rank, done.value))
            values.append(package and codec.unpack(package.open()))
        return values

    def kill(self, rank):
        os.kill(self.cluster.members[rank].pid, signal.SIGKILL)
        self.until(lambda: rank not in self.cluster.living())

    def until(self, condition):
        deadline = time.monotonic() + SECONDS
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    def prepare_join(self):
        """Leaves the groups, replaces the dead and opens a store."""
        layouts = self.each(m.Leave(), self.cluster.living())
        groups = {spec for layout in layouts for spec in layout.groups}
        count = max(1, *(layout.group_count for layout in layouts))
        self.layout = m.Layout(tuple(sorted(groups, key=lambda spec: int(spec.name))), count)
        dead = [member for member in self.cluster.members if member.death]

        async def replace():
            await asyncio.gather(*(self.cluster.respawn(x.rank, m.Pulse()) for x in dead))

        self._wait(replace())
        return m.Join(self.ask(0, m.OpenStore()).result(SECONDS), self.layout)

    def repair(self):
        self.each(self.prepare_join())
        return self.each(m.Settle(resets=True))

    def free(self, asked):
        """Aborts until these are answered, and returns their errors."""
        deadline = time.monotonic() + SECONDS
        while wait(asked, timeout=0.1).not_done:
            assert time.monotonic() < deadline
            for rank in self.cluster.living():
                self.ask(rank, m.Abort())
        errors = [answer.exception() for answer in asked]
        assert all(error is None or isinstance(error, NbdistError) for error in errors)
        return errors
