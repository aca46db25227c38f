"""The box around the panel and the picker, and the plain table that stands in for it."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any

import ipywidgets
from IPython.display import display

from nbdist.notebook.widget import markup
from nbdist.output.jupyter import Cell, current_shell
from nbdist.values import tables

_VIEW = "application/vnd.jupyter.widget-view+json"


class PlainTable:
    """Rows of text under a heading."""

    def __init__(self, rows: Sequence[Sequence[str]]) -> None:
        self._rows = rows

    def __repr__(self) -> str:
        return tables.table(self._rows)

    def _repr_html_(self) -> str:
        return markup.table(self._rows)


class Frame(ipywidgets.VBox):  # type: ignore[misc]
    """Displays as the widget, then a table that the widget hides.

    JupyterLab does not fall back on a widget's other formats when its kernel has gone, so only a
    separate output can be there in a notebook that was saved and opened again.
    """

    def __init__(self, on_display: Callable[[], PlainTable]) -> None:
        super().__init__()
        self._on_display = on_display
        self._table_class = f"table-{uuid.uuid4().hex}"
        sheet = (resources.files(__package__) / "style.css").read_text(encoding="utf-8")
        hider = f".jp-OutputArea-child:has(.nb-{self._table_class}), .nb-{self._table_class}"
        self._style = ipywidgets.HTML(
            f"<style>{sheet}{hider} {{ display: none; }}</style>", layout={"display": "none"}
        )

    def fill(self, *children: Any) -> None:
        self.children = (self._style, *children)

    def _ipython_display_(self, **_: object) -> None:
        table = self._on_display()
        view = {"version_major": 2, "version_minor": 0, "model_id": self.model_id}
        display({_VIEW: view, "text/plain": repr(table), "text/html": "<span></span>"}, raw=True)
        html = markup.tag("div", self._table_class, table._repr_html_())
        display({"text/html": html, "text/plain": ""}, raw=True)


def has_front_end() -> bool:
    return Cell.current(current_shell()) is not None


def styled(widget: Any, name: str) -> Any:
    widget.add_class(f"nb-{name}")
    return widget


def button(label: str, action: Callable[[], object], **traits: str) -> Any:
    made = ipywidgets.Button(description=label, **traits)
    made.on_click(lambda _: action())
    return made
