"""Runs one cell or function, and turns how it ended into a `Done`."""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from jupyter_client.session import json_packer

from nbdist.engine import failures, holdings, tasks
from nbdist.engine.cells import run_cell
from nbdist.engine.interrupts import Interrupts
from nbdist.engine.mailroom import Mailroom
from nbdist.engine.memory import census
from nbdist.engine.tracing.tracer import Tracer
from nbdist.engine.training import cuts
from nbdist.engine.training.arguments import GivenModels
from nbdist.engine.uplink import Uplink
from nbdist.errors import TransferError
from nbdist.wire import codec
from nbdist.wire.messages import Done, Publish, Run
from nbdist.wire.traffic import Traffic

_UNCOUNTED = Traffic()


class Runner:
    def __init__(
        self,
        shell: Any,
        device: torch.device,
        interrupts: Interrupts,
        uplink: Uplink,
        mail: Mailroom,
        tracer: Tracer,
    ) -> None:
        self._shell = shell
        self._device = device
        self._local_rank = shell.user_ns["local_rank"]
        self._interrupts = interrupts
        self._uplink = uplink
        self._mail = mail
        self._tracer = tracer

    def run(self, request: Run, hint_for: Callable[[BaseException], str]) -> Done:
        if not request.keeps_failure:
            self.drop_failure()
        try:
            try:
                with self._tracer.during(request.cell.trace if request.cell else ""):
                    try:
                        self._interrupts.begin(request.stamp)
                        return self._as_user_code(request)
                    finally:
                        self._interrupts.end()
            finally:
                self._interrupts.end()
                sys.settrace(None)  # A debugger must not step on into nbdist.
                for stream in (sys.stdout, sys.stderr):
                    with contextlib.suppress(Exception):
                        stream.flush()
        except BaseException as error:  # sys.exit() too is an ordinary error.
            self._interrupts.end()
            holders = census.explain(error, self._shell.user_ns, self._device)
            if not request.keeps_failure:
                tasks.last_failure = error
                cuts.clear_after(error, self._shell.user_ns)
            failure = failures.describe(error, self._device, hint_for(error))
            if holders:
                failure = replace(failure, message=f"{failure.message.rstrip()}\n{holders}")
            return Done(_UNCOUNTED, failure=failure)

    def drop_failure(self) -> None:
        """A failure's frames hold its tensors, and are kept only for the debugger."""
        if tasks.last_failure is not None:
            out_of_memory = "OutOfMemory" in type(tasks.last_failure).__name__
            tasks.last_failure = None
            if out_of_memory:
                holdings.free_cache(self._device)

    def _as_user_code(self, request: Run) -> Done:
        """`stack` knows this function by name: what runs below it can be interrupted."""
        try:
            value, trained = self._call(request)
            if self._device.type == "cuda":  # So that errors and stuck collectives show here.
                torch.cuda.synchronize(self._device)
            if request.displays and value is not None:
                data, metadata = self._shell.display_formatter.format(value)
                content = json.loads(json_packer({"data": data, "metadata": metadata}))
                self._uplink.send(Publish("execute_result", content))
        finally:
            self._shell.events.trigger("post_execute")  # Matplotlib shows its figures.
        parcel = None
        if request.returns and value is not None:
            parcel = self._mail.post(codec.pack(value, "the result", lend=request.lends))
        return Done(_UNCOUNTED, parcel, type(value).__name__, trained=trained)

    def _call(self, request: Run) -> tuple[Any, frozenset[tuple[int, ...]]]:
        if not request.is_look:  # Adapters take it for the end of a run.
            self._shell.events.trigger("pre_execute")
        if request.cell is not None:
            is_wanted = request.displays or request.returns
            return run_cell(request.cell, self._shell.user_ns, is_wanted=is_wanted), frozenset()
        try:
            (function, args, kwargs), *own = map(
                codec.unpack, map(self._mail.open, request.parcels)
            )
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise TransferError(f"the call could not be rebuilt on the rank: {cause}") from None
        for place, value in own[0].items() if own else ():
            (args if isinstance(place, int) else kwargs)[place] = value
        first = [self._local_rank] if request.passes_local_rank else []
        given = GivenModels([function, args, kwargs]) if request.has_models else None
        return function(*first, *args, **kwargs), given.trained() if given else frozenset()
