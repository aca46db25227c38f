"""Takes in a delivery: the notebook's surroundings, its imports and its names."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import traceback
from collections.abc import Callable
from dataclasses import replace

from nbdist.engine import mapping
from nbdist.engine.interrupts import Interrupts
from nbdist.engine.mailroom import Mailroom
from nbdist.engine.names.delivery import Delivery
from nbdist.engine.names.modules import UserModules
from nbdist.engine.names.namespace import RankNames
from nbdist.errors import TransferError
from nbdist.wire import definitions, switches
from nbdist.wire import messages as m
from nbdist.wire.collector import without_collections
from nbdist.wire.scopes import look_up, shown


class Receiver:
    def __init__(
        self, names: RankNames, modules: UserModules, mail: Mailroom, interrupts: Interrupts
    ) -> None:
        self._names = names
        self._modules = modules
        self._mail = mail
        self._interrupts = interrupts

    def receive(self, request: m.Deliver) -> m.Receipt:
        """The names are bound all together, after the last point at which users' code can fail."""
        self._names.confirm(request.fetched)
        if request.surroundings is not None:
            for earlier in mapping.open_maps():
                earlier.keep_surroundings(request.surroundings)
            _adopt(request.surroundings)
        importlib.invalidate_caches()
        offered = sorted(f"`{shown(offer.name)}`" for offer in request.offers if offer.name)
        names = ", ".join(offered) or "a value"
        try:
            try:
                self._interrupts.begin(request.stamp)
                notes, commit = self._as_user_code(request)
            finally:
                self._interrupts.end()
        except KeyboardInterrupt:
            return m.Receipt(refusal=f"the delivery of {names} was interrupted")
        except TransferError as error:
            return m.Receipt(refusal=str(error), dropped=self._names.copies.take_dropped())
        except (Exception, SystemExit) as error:  # Importing and unpickling run users' code.
            cause = "".join(traceback.format_exception_only(error)).strip()
            return m.Receipt(refusal=f"{names} could not be rebuilt there: {cause}")
        finally:
            self._interrupts.end()  # The interrupt may have landed just before the first one.
            self._modules.notice_imports()
        with without_collections():
            receipt = commit()
        return replace(receipt, notes=(*notes, *receipt.notes))

    def _as_user_code(self, request: m.Deliver) -> tuple[list[str], Callable[[], m.Receipt]]:
        """`stack` knows this function by name: what runs below it can be interrupted."""
        notes = [] if self._names.in_a_job else self._modules.follow_edits(request.reloading)
        for module in request.imports:
            with contextlib.suppress(ImportError):  # It was only a guess.
                importlib.import_module(module)
        for cached in (look_up(name, {}) for name in request.cleared):
            if definitions.is_cached(cached):
                cached.cache_clear()
        loads = [self._mail.open(parcel) for parcel in request.parcels]
        return notes, Delivery(self._names, request, loads).commit


def _adopt(surroundings: m.Surroundings) -> None:
    switches.apply(surroundings.switches)
    if surroundings.cwd is not None:
        with contextlib.suppress(OSError):
            os.chdir(surroundings.cwd)
    if surroundings.sys_path is not None:
        own = [entry for entry in sys.path if entry not in surroundings.sys_path]
        first = [e for e in own if e in os.environ.get("PYTHONPATH", "").split(os.pathsep)]
        sys.path[:] = dict.fromkeys([*first, *surroundings.sys_path, *own])
    for name, value in surroundings.env.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
