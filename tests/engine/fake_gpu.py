"""A stand-in for a GPU's stream, on CPU ranks. `install()` hands it to the rank's step guard.

A collective returns at once, and when it is aborted the wait for it ends with no error, as on NCCL.
The CPU cannot put off an update, so a mark remembers what the memory held when it was made: that is
what a GPU would still hold while it stands before the mark.
"""

import contextlib
import threading

import torch
import torch.distributed as dist

from nbdist.engine.groups import heap
from nbdist.engine.training.gpu import chunks
from nbdist.engine.training.guard import StepGuard


class Mark:
    def __init__(self, works, tensors):
        self.works = list(works)
        self.memory = {t.data_ptr(): chunks(t.untyped_storage())[0].clone() for t in tensors}

    def query(self):
        return all(work.is_completed() for work in self.works)


class FakeGpu:
    def __init__(self):
        self.tensors = list  # Gives those that are on the GPU.
        self.waits = 0
        self.answers = threading.Event()
        self.answers.set()
        self._works, self._marks = [], []

    def all_reduce(self, tensor):
        self._works.append(dist.all_reduce(tensor, async_op=True))

    def holds(self, value):
        return (value.nbytes if isinstance(value, torch.Tensor) else value.nbytes()) > 8

    def is_busy(self):
        return not Mark(self._works, []).query()

    def is_capturing(self):
        return False

    def mark(self):
        self._marks.append(Mark(self._works, self.tensors()))
        return self._marks[-1]

    def wait(self):
        self.waits += 1
        self.drain()

    def drain(self):
        for work in list(self._works):
            with contextlib.suppress(RuntimeError):
                work.wait()
        self._works, self._marks = [], []

    def reader(self):
        self.answers.wait()
        memory = next(mark.memory for mark in self._marks if not mark.query())
        return lambda source, target: target.copy_(memory.get(source.data_ptr(), source))

    def bind_thread(self):
        pass

    prepare = bind_thread


def install():
    (guard,) = heap.instances(StepGuard)
    guard.watch(gpu := FakeGpu())
    return gpu
