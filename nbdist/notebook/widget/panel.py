"""A running pool: a row for each rank, and the buttons."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import ipywidgets

from nbdist.cluster import loop
from nbdist.notebook.widget import markup, wording
from nbdist.notebook.widget.frame import Frame, PlainTable, button, has_front_end, styled
from nbdist.notebook.widget.monitor import Monitor, RankView
from nbdist.output.jupyter import hear_while_busy
from nbdist.pool import current

if TYPE_CHECKING:
    from nbdist.pool.device_pool import DevicePool

_ROOMY_RANKS = 8
_panels: WeakValueDictionary[DevicePool, Panel] = WeakValueDictionary()


def pool_widget(pool: DevicePool) -> Any:
    """Something to display: the live panel in a notebook, and a plain table elsewhere."""
    return live_widget(pool) if has_front_end() else _table(Monitor(pool))


def live_widget(pool: DevicePool) -> Frame:
    """Every display of a pool is a view of one panel, so that it is sampled once."""
    if pool not in _panels or _panels[pool].frame.comm is None:
        _panels[pool] = Panel(pool)
    return _panels[pool].frame


class Panel:
    def __init__(self, pool: DevicePool) -> None:
        self._pool = pool
        self._monitor = Monitor(pool)
        self._rows: list[_Row] = []
        self._views: Sequence[RankView] = ()
        self._working = ""  # What a button is in the middle of.
        self._fault = ""
        self._title = ipywidgets.HTML()
        self._pause = _button("Pause", self._pause_or_resume, tooltip="Hold the job between steps")
        self._buttons = [
            self._pause,
            _button("Interrupt", self._interrupt, tooltip="Stop what runs or is queued"),
            _button("Free cache", self._free_cache, tooltip="Give cached memory back"),
            _button("Restart", lambda: self._ask("Restart", "restarting", self._restart)),
            _button("Stop", lambda: self._ask("Stop", "stopping", lambda: self._pool.close())),
        ]
        self._bar = styled(ipywidgets.HBox([self._title, *self._buttons]), "bar")
        self._list = styled(ipywidgets.VBox(), "rows")
        self._box = ipywidgets.VBox([self._bar, self._list])
        self._box.add_class("nbdist")
        self.frame = Frame(self._on_display)
        self.frame.fill(self._box)
        self.frame._view_count = 0  # Asks the front end to count the views.
        self.frame.observe(self._on_views, ["_view_count", "comm"])
        self._draw(loop.schedule(self._monitor.sample()).result())
        current.followers.add(self)

    def follow(self, old: DevicePool | None, new: DevicePool) -> None:
        """A panel of the magics' pool shows whichever pool takes its place."""
        if self._pool is old:
            _panels.pop(old, None)
            self._pool = self._monitor.pool = new
            _panels[new], self._fault = self, ""

    def _on_display(self) -> PlainTable:
        # A busy kernel may not hear of the new view until the cell that displays it has ended.
        loop.soon(self._monitor.start, self._draw_soon)
        return _table(self._monitor)

    def _on_views(self, _: object) -> None:
        if self.frame.comm is not None and self.frame._view_count:
            loop.soon(self._monitor.start, self._draw_soon)
        else:
            loop.soon(self._monitor.stop)

    def _draw_soon(self, views: Sequence[RankView]) -> None:
        loop.draw(self._draw, views)

    def _draw(self, views: Sequence[RankView]) -> None:
        if _places(self._views) != _places(views):
            self._lay_out(views)
        self._views = views
        for row, view in zip(self._rows, views, strict=True):
            row.draw(view)
        status = self._pool._control.status()
        trouble = self._fault or ("" if self._pool.closed else status.trouble.partition("\n")[0])
        news = self._working or trouble or wording.census(views)
        name = f"{len(views)} rank{'s' * (len(views) > 1)}"
        name = f"{self._pool.name}: {name}" if self._pool.name else name
        self._title.value = markup.title(name, f"{status.backend} · {news}")
        for control in self._buttons:
            control.disabled = self._pool.closed or bool(self._working)
        self._pause.disabled |= not status.has_job
        self._pause.description = "Resume" if self._pool._control.is_paused else "Pause"

    def _lay_out(self, views: Sequence[RankView]) -> None:
        layout = ipywidgets.Layout()  # Shared, since each would be one more message.
        self._rows = [_Row(view.rank, layout) for view in views]
        children = []
        for host, group in itertools.groupby(views, lambda view: view.host):
            own = list(group)
            children.append(ipywidgets.HTML(markup.host_heading(host, own[0].device.is_gpu)))
            children += [self._rows[view.rank].box for view in own]
        self._list.children = children
        self._box.remove_class("nb-dense")
        if len(views) > _ROOMY_RANKS:
            styled(self._box, "dense")

    def _pause_or_resume(self) -> None:
        pausing = self._pause.description == "Pause"
        self._pool._control.pause(pausing)
        self._pause.description = "Resume" if pausing else "Pause"

    def _interrupt(self) -> None:
        self._pool._control.interrupt(wait=False)

    def _free_cache(self) -> None:
        self._pool._control.free_cache()

    def _restart(self) -> None:
        with current.restarting:
            self._pool._restart()

    def _ask(self, verb: str, working: str, action: Callable[[], None]) -> None:
        def answer(yes: bool) -> None:
            self._bar.children = [self._title, *self._buttons]
            for widget in question:
                widget.close()
            if yes:
                self._carry_out(working, action)

        question = [
            ipywidgets.HTML(
                markup.title(f"{verb} the pool?", "The ranks' variables will be lost.")
            ),
            _button(f"Yes, {verb.lower()}", lambda: answer(True), button_style="danger"),
            _button("Cancel", lambda: answer(False)),
        ]
        self._bar.children = question

    def _carry_out(self, working: str, action: Callable[[], None]) -> None:
        self._working, self._fault = f"{working}…", ""
        # A warm restart can be over before the next sample.
        self._draw_soon(self._views)
        loop.drawn().result()
        try:
            action()
        except Exception as error:  # Jupyter would hide it in a log.
            self._fault = str(error) or repr(error)
        finally:
            self._working = ""


class _Row:
    def __init__(self, rank: int, layout: Any) -> None:
        toggle = ipywidgets.ToggleButton(description=f"Details of rank {rank}", layout=layout)
        self._summary = ipywidgets.HTML(layout=layout)
        self._details = ipywidgets.HTML(layout=layout)
        parts = {"toggle": toggle, "summary": self._summary, "details": self._details}
        children = [styled(part, name) for name, part in parts.items()]
        self.box = styled(ipywidgets.Box(children, layout=layout), "rank")

    def draw(self, view: RankView) -> None:
        self._summary.value = markup.row(view)
        self._details.value = markup.details(view)


def _places(views: Sequence[RankView]) -> list[tuple[str, bool]]:
    return [(view.host, view.device.is_gpu) for view in views]


def _button(label: str, action: Callable[[], object], **traits: str) -> Any:
    made = button(label, action, **traits)
    hear_while_busy(made.comm)
    return made


def _table(monitor: Monitor) -> PlainTable:
    return PlainTable(wording.table(loop.schedule(monitor.sample()).result()))
