"""Answers the notebook's requests: users' code on the main thread, questions on the side thread."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import pickle
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import torch

from nbdist.devices.selection import check_placement, seen_by_rank
from nbdist.engine import holdings, profiling, stack, tasks, threads
from nbdist.engine.adapters import process_group
from nbdist.engine.aside import aside
from nbdist.engine.ending import Ending
from nbdist.engine.groups import graphs
from nbdist.engine.groups.membership import Groups
from nbdist.engine.ipengine import Engine
from nbdist.engine.mailroom import Mailroom
from nbdist.engine.memory import census
from nbdist.engine.memory.standstill import Standstill
from nbdist.engine.metrics import Metrics
from nbdist.engine.names import differences
from nbdist.engine.names.hints import hint_for
from nbdist.engine.names.introduction import introduce
from nbdist.engine.names.modules import UserModules
from nbdist.engine.names.namespace import RankNames
from nbdist.engine.names.receiver import Receiver
from nbdist.engine.progress import Progress
from nbdist.engine.prompts import Prompts
from nbdist.engine.runner import Runner
from nbdist.engine.snapshots.service import Service
from nbdist.engine.solo.switch import Switch
from nbdist.engine.steering.hold import Hold
from nbdist.engine.tracing.tracer import Tracer
from nbdist.engine.training import checksums, replicas
from nbdist.engine.training.accumulation import Accumulations
from nbdist.engine.training.gate import Gate
from nbdist.engine.training.gpu import Gpu
from nbdist.engine.training.guard import GuardedInterrupts, StepGuard
from nbdist.engine.uplink import Uplink
from nbdist.spmd import context
from nbdist.spmd.where import use_own_device
from nbdist.wire import arrays
from nbdist.wire import messages as m
from nbdist.wire.frozen import evolve
from nbdist.wire.launch import RankSpec
from nbdist.wire.memory import TakeCensus
from nbdist.wire.sockets import AFTER_OUTPUT, EVENT
from nbdist.wire.traces import ReadClock, RecordsJob, StopTrace, TakeTrace
from nbdist.wire.traffic import Snapshot, Traffic


class Rank:
    def __init__(
        self,
        engine: Engine,
        spec: RankSpec,
        device: torch.device,
        address: str,
        events: int,
        logs: int,
    ) -> None:
        threads.note_engines()
        self._engine = engine
        self._spec = spec
        self._device = device
        self._shell = shell = engine.kernel.shell
        shell.user_ns.update(
            rank=spec.rank, local_rank=spec.local_rank, world_size=spec.world_size, device=device
        )
        gate = Gate(os.path.join(os.path.dirname(engine.profile_dir.location), "gate"))
        self._guard = StepGuard(spec, gate, lambda note: self.uplink.send(m.Note(note)))
        if spec.backend == "nccl" and spec.world_size > 1:
            self._guard.watch(Gpu(device))
        self._interrupts = GuardedInterrupts(self._guard)
        self._interrupts.install()
        self.uplink = Uplink(events, self._interrupts)
        self._metrics = Metrics(logs, self.uplink.send)
        self._prompts = Prompts(self.uplink)
        self._groups = Groups(spec, device, address)
        self._progress = Progress(waits_spin=spec.backend == "nccl")
        self._names = RankNames(shell.user_ns)
        self._names.serve()
        self._modules = UserModules()
        self._mail = Mailroom()
        self._receiver = Receiver(self._names, self._modules, self._mail, self._interrupts)
        self._switch = Switch(spec, device, self._groups, lambda n: self.uplink.send(m.Note(n)))
        self._standstill = Standstill(self._interrupts)
        self._tracer = Tracer(spec.rank, device, self._interrupts)
        self._runner = Runner(
            shell, device, self._interrupts, self.uplink, self._mail, self._tracer
        )
        self._cache = holdings.Cache(device, asyncio.get_running_loop().call_soon_threadsafe)
        self._hold = Hold(
            shell.user_ns, self._interrupts, self.uplink.send, engine.next_request, self._at_rest
        )
        context.current.pause_point = self._hold.boundaries.pause_point
        self.ending = Ending(
            shell.user_ns, self._interrupts, lambda: self._guard.abort(self._groups.abort)
        )
        self._hold.boundaries.listeners.append(self._tracer.step)
        tasks.tracer = self._tracer
        self._snapshots = Service(spec, shell, self.uplink, self._interrupts, self._hold)
        context.current.snapshots = self._snapshots
        self._side_is_bound = False
        arrays.land_on_rank()
        gpus = [gpu.uuid for gpu in seen_by_rank(spec.devices, spec.local_rank)]
        context.bind(device, gpus, self._metrics.record)

    def on_main_thread(self, data: bytes) -> None:
        self._answer(data, self._main, AFTER_OUTPUT)

    def on_side_thread(self, data: bytes) -> None:
        if not self._side_is_bound:  # A thread starts on GPU 0, and would open a context there.
            self._side_is_bound = True
            use_own_device()
            if self._device.type == "cuda":
                graphs.spare_captures()
        self._answer(data, self._side, EVENT)

    def _answer(self, data: bytes, handle: Callable[[Any], Any], kind: int) -> None:
        ask, request = pickle.loads(data)
        self._reply(ask, lambda: handle(request), kind)

    def _reply(self, ask: int, answer: Callable[[], Any], kind: int) -> None:
        try:
            reply = m.Reply(ask, answer())
        except BaseException:  # The notebook must hear of it, or it would wait for ever.
            reply = m.Reply(ask, error=traceback.format_exc())
        if isinstance(reply.value, Future):
            reply.value.add_done_callback(lambda later: self._reply(ask, later.result, kind))
        elif ask:
            self.uplink.send(reply, kind)

    def _main(self, request: m.Request[Any]) -> Any:
        self._guard.recover()
        match request:
            case m.Run():
                return self._run(request)
            case m.Deliver():
                return self._deliver(request)
            case m.GoOn(number):
                return self._hold.go_on(number)
            case m.Ping():
                return self._identity()
            case m.OpenStore():
                return self._groups.open_store()
            case m.Join(store, layout):
                return self._groups.join(store, layout)
            case m.Leave(after_a_death):
                self._guard.abort(self._groups.abort)
                self._guard.recover()
                layout = self._groups.leave()
                if after_a_death:
                    self._snapshots.survey()
                return layout
            case m.Rescue(replaced):
                return m.Rescued(self._snapshots.rescue(replaced), self._groups.traffic())
            case m.Settle(resets):
                notes, accumulations = replicas.reset_models(self._variables(), every=resets)
                notes += self._groups.take_notes(self._variables())
                notes += self._guard.take_notes()
                self._groups.drop_retired()
                self._cache.hold(False)
                unchecked, sums = checksums.of_variables(self._variables())
                return m.Settled((*notes, *unchecked), sums, accumulations)
            case m.DropGradients(models):
                return Accumulations(self._variables()).drop(models)
            case m.ListTouched():
                return self._names.touched()
            case m.MarkLost(names, stamp):
                return self._names.mark_lost(names, stamp)
            case m.Forget(key):
                self._tracer.forget(key)
                return tasks.forget(key)
            case StopTrace():
                return self._tracer.stop_if_ended()
            case m.Publish():
                return self._engine.deliver_comm(request)
        raise TypeError(f"the main thread does not take {request}")

    def _side(self, request: m.Request[Any]) -> Any:
        match request:
            case m.Probe():
                self._metrics.send_arrived()
                with stack.probing:
                    return self._snapshot()
            case m.Locate():
                self._metrics.send_arrived()
                with stack.probing:
                    return stack.visible(stack.main_thread_frames())
            case m.Pulse():
                return None
            case m.Interrupt(stamp):
                self._prompts.interrupted = stamp
                return self._interrupts.request(stamp)
            case m.Hold(stamp, least):
                return self._hold.boundaries.want(stamp, least)
            case m.Abort():
                self._metrics.drop_waiting()
                return self._guard.abort(self._groups.abort)
            case m.Answer(text):
                return self._prompts.answers.put(text)
            case m.Weigh():
                return holdings.weigh(self._device)
            case TakeCensus():
                return aside(census.take, self._holders, self._device, self._standstill)
            case ReadClock():
                return time.time()
            case RecordsJob():
                return self._tracer.records_job()
            case TakeTrace():
                return self._tracer.take(request)
            case m.FreeCache():
                return self._cache.free_soon()
            case m.Introduce():
                return aside(introduce, self._names)
            case m.ListNames():
                return list(self._variables())
            case m.Piece() | m.Fetch() | m.Release():
                return self._mail.handle(request)
        raise TypeError(f"the side thread does not take {request}")

    def _variables(self) -> dict[str, Any]:
        hidden = self._shell.user_ns_hidden
        return {name: v for name, v in dict(self._shell.user_ns).items() if name not in hidden}

    def _holders(self) -> dict[str, Any]:
        return self._variables() | self._snapshots.held()

    def _identity(self) -> m.Identity:
        if self._device.type != "cuda":
            return m.Identity(os.getpid(), None)
        uuid = getattr(torch.cuda.get_device_properties(self._device), "uuid", None)
        identity = m.Identity(os.getpid(), uuid and f"GPU-{uuid}")
        check_placement(self._spec.device, identity.uuid)
        return identity

    def _run(self, request: m.Run) -> m.Done:
        self._snapshots.forget_survey()
        if not request.is_look:
            self._note(self._modules.follow_edits(request.reloading))
        self._note(self._names.begin(request))
        before = self._groups.traffic() if self._spec.backend == "nccl" else None
        messages = self._groups.messages_started
        self._guard.begin_call()
        hint = functools.partial(hint_for, names=self._names)
        with self._names.lending(request), self._hold.running(request):
            done = self._switch.run(request, lambda: self._runner.run(request, hint))
        if done.failure and self._hold.was_stopped and not done.failure.in_a_pass:
            done = replace(done, failure=replace(done.failure, between_steps=True))
        elif done.failure and done.failure.interrupted and self._groups.messages_started > messages:
            done = replace(done, failure=replace(done.failure, among_messages=True))
        was_cut = done.failure is not None and not done.failure.between_steps
        self._metrics.finish()
        self._guard.end_call(drained=not was_cut)
        traffic = self._groups.traffic()
        self._cache.hold(was_cut and before not in (None, traffic))
        self._modules.notice_imports()
        is_sure = request.cell and not (done.failure or request.is_look)
        sure = request.cell.sure_writes if request.cell and is_sure else ()
        if is_sure and request.watch.loads:
            self._names.disputes.loaded(request.watch.loads)
        report = self._names.report(request.stamp, sure, request.watch)
        self._note(self._names.misplaced(report.assigned | request.watch.names))
        if request.watch.expected or request.watch.withheld:
            self._note(differences.notes(request, report.in_modules))
        return evolve(
            done,
            traffic=traffic,
            operations=() if before in (None, traffic) else self._groups.operations("nccl"),
            names=report,
            changed=self._hold.changed if request.is_look else m.Changed(),
            after_destroy=process_group.script.has_destroyed(traffic, failed=bool(done.failure)),
            profile=profiling.take(),
            threads=threads.left_running(),
        )

    @contextlib.contextmanager
    def _at_rest(self) -> Iterator[Traffic]:
        self._metrics.finish()
        self._guard.end_call(drained=True)
        with (
            profiling.set_aside(),
            self._tracer.set_aside(),
            self._switch.set_aside(),
            self._names.job_set_aside(),
        ):
            yield self._groups.traffic()
        self._guard.begin_call()

    def _note(self, notes: list[str]) -> None:
        for note in notes:
            self.uplink.send(m.Note(note))

    def _deliver(self, request: m.Deliver) -> m.Receipt:
        self._runner.drop_failure()
        return self._receiver.receive(request)

    def _snapshot(self) -> Snapshot:
        frames = stack.main_thread_frames()
        position = (id(frames[-1].f_code), frames[-1].f_lasti) if frames else (0, 0)
        traffic = self._groups.traffic()
        operations = self._groups.operations()
        if stack.main_thread_frames() == frames:  # It is still in the same call.
            operations = stack.with_root(operations, frames)
        on_stream = self._groups.may_hold_up_the_gpu(operations)
        snapshot = Snapshot(
            traffic=traffic,
            operations=operations,
            stack=stack.visible(frames),
            position=position,
            blocked_in=stack.blocked_in(frames, on_stream=on_stream),
            cpu_seconds=time.process_time() - time.thread_time(),
            interrupt_pending=self._interrupts.pending,
        )
        return self._progress.correct(snapshot)
