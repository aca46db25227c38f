"""With no pool: which GPUs there are, who is using them, and Start."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import ipywidgets

from nbdist.devices.device import Device
from nbdist.devices.discovery import discover
from nbdist.devices.readings import GpuUser, Reading, Sampler
from nbdist.devices.selection import MAX_RANKS
from nbdist.errors import NbdistError
from nbdist.notebook.widget import wording
from nbdist.notebook.widget.frame import Frame, PlainTable, button, has_front_end, styled
from nbdist.notebook.widget.markup import Html, tag, title
from nbdist.notebook.widget.panel import live_widget
from nbdist.pool import current
from nbdist.pool.named import listing, registry

if TYPE_CHECKING:
    from nbdist.pool.device_pool import DevicePool

    Start = Callable[[str | None, int | None], DevicePool]

_NO_POOL = ("No pool is running", "choose its devices")
_BUSY_SHARE = 0.05  # The driver alone holds less of a card's memory than this.


@dataclass(frozen=True)
class Offer:
    device: Device
    reading: Reading
    users: Sequence[GpuUser]

    @property
    def is_free(self) -> bool:
        # In a container others' processes are hidden, but their memory still shows.
        used, total = self.reading.memory_used, self.reading.memory_total
        return not self.users and not (used and total and used > _BUSY_SHARE * total)

    @property
    def cells(self) -> list[str]:
        names = ", ".join(dict.fromkeys(user.user or f"pid {user.pid}" for user in self.users))
        if not self.is_free:
            use = f"in use by {names}" if names else "in use"
        else:
            use = wording.UNAVAILABLE if self.reading.memory_used is None else "free"
        return [
            self.device.name,
            wording.measure(self.reading.utilization, "%"),
            wording.share_of(self.reading.memory_used, self.reading.memory_total),
            use,
        ]


def picker(start: Start, attach: Callable[[str], object]) -> Any:
    """Something to display. `start` is given the chosen GPUs' spec, or a number of CPU ranks."""
    return Picker(start, attach).frame if has_front_end() else _table(*_survey())


class Picker:
    def __init__(self, start: Start, attach: Callable[[str], object]) -> None:
        self._start = start
        self._attach = attach
        self._ticks: dict[int, Any] = {}
        self._title = ipywidgets.HTML()
        self._message = ipywidgets.HTML()
        self._cpus = ipywidgets.BoundedIntText(2, min=1, max=MAX_RANKS, description="CPU ranks")
        self._buttons = [
            button("Refresh", self._refresh),
            button("Start", self._launch, button_style="primary"),
        ]
        self._choices = ipywidgets.VBox()
        self._named = ipywidgets.VBox()
        self._foot = styled(styled(ipywidgets.HBox(), "bar"), "foot")
        box = ipywidgets.VBox(
            [styled(ipywidgets.HBox([self._title]), "bar"), self._named, self._choices, self._foot]
        )
        box.add_class("nbdist")
        self.frame = Frame(lambda: self._table)
        self.frame.fill(box)
        self._refresh()
        current.followers.add(self)

    def follow(self, old: DevicePool | None, new: DevicePool) -> None:
        self.frame.fill(live_widget(new))

    def _refresh(self) -> None:
        offers, why_none = _survey()
        pools = listing.summaries(registry.entries())
        self._table = _table(offers, why_none)
        self._title.value = title(
            *(("No pool is attached", "choose one, or start another") if pools else _NO_POOL)
        )
        self._named.children = list(map(self._offer_pool, pools))
        self._say(why_none)
        self._ticks = {
            offer.device.id: ipywidgets.Checkbox(
                offer.is_free, description=f"GPU {offer.device.id}", indent=False
            )
            for offer in offers
        }
        self._choices.children = [
            styled(ipywidgets.HBox([tick, ipywidgets.HTML(_row(offer))]), "choice")
            for tick, offer in zip(self._ticks.values(), offers, strict=True)
        ]
        controls = self._buttons if offers else [self._cpus, self._buttons[-1]]
        self._foot.children = [self._message, *controls]

    def _offer_pool(self, pool: listing.Summary) -> Any:
        facts = [f"{len(pool['ranks'])} ranks"] * bool(pool["ranks"]) + [listing.state_of(pool)]
        facts += [f"attached to {pool['attached']}"] * bool(pool["attached"])
        attach = button("Attach", lambda: self._do("Attaching…", self._attach, pool["name"]))
        text = ipywidgets.HTML(title(pool["name"], " · ".join(facts)))
        return styled(ipywidgets.HBox([text, attach]), "bar")

    def _launch(self) -> None:
        # With its comma, a lone id is not read as a count.
        gpus = "".join(f"{id_}," for id_, tick in self._ticks.items() if tick.value)
        if self._ticks and not gpus:
            self._say("Choose at least one GPU.")
            return
        self._do("Starting…", self._start, gpus or None, None if gpus else self._cpus.value)

    def _do(self, doing: str, action: Callable[..., object], *args: Any) -> None:
        self._say(doing)
        self._enable(False)
        try:
            action(*args)
        except Exception as error:  # Jupyter would hide it in a log.
            self._say(str(error) or repr(error))
        finally:
            self._enable(True)

    def _enable(self, enabled: bool) -> None:
        for control in self._buttons:
            control.disabled = not enabled

    def _say(self, text: str) -> None:
        self._message.value = tag("span", "muted", text)


def _survey() -> tuple[list[Offer], str]:
    """The GPUs, or a sentence on why there are none."""
    try:
        inventory = discover()
    except NbdistError as error:
        return [], str(error)
    sampler = Sampler()
    try:
        offers = [Offer(gpu, sampler.read(gpu, None), sampler.users(gpu)) for gpu in inventory.gpus]
    finally:
        sampler.close()
    return offers, "" if offers else f"Ranks will run on the CPU, because {inventory.why_none}."


def _row(offer: Offer) -> Html:
    name, *numbers, use = offer.cells
    verdict = tag("span", f"tag {'running' if offer.is_free else 'straggler'}", use)
    cells = (tag("span", "", cell) for cell in (name, *numbers, verdict))
    return tag("div", "grid offer", *cells)


def _table(offers: Sequence[Offer], why_none: str) -> PlainTable:
    if not offers:
        return PlainTable([["No pool is running. Start one with %nbdist start."], [why_none]])
    rows = ([str(offer.device.id), *offer.cells] for offer in offers)
    return PlainTable([["GPU", "device", "use", "memory", "status"], *rows])
