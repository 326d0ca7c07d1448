"""A matplotlib backend that keeps what `show` would display, for the kernel to return."""

from __future__ import annotations

import io
import os
from typing import Any

from matplotlib import pyplot
from matplotlib.backend_bases import FigureManagerBase
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

_figures: list[tuple[bytes, list[str]]] = []


def _capture_figure(figure: Figure) -> None:
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=100, bbox_inches="tight")
    _figures.append((buffer.getvalue(), vars(figure).pop("_saved_paths", [])))
    pyplot.close(figure)


class FigureManager(FigureManagerBase):
    @classmethod
    def pyplot_show(cls, *, block: bool | None = None) -> None:
        for number in pyplot.get_fignums():
            _capture_figure(pyplot.figure(number))

    def show(self) -> None:
        """Do nothing, because an open figure is captured at the end of the cell."""


class FigureCanvas(FigureCanvasAgg):
    manager_class = FigureManager

    def print_figure(self, filename: Any, *args: Any, **kwargs: Any) -> Any:
        """Also record `filename`, so that the figure is not returned beside its own file."""
        if isinstance(filename, (str, os.PathLike)):
            path = os.fsdecode(os.path.realpath(filename))
            vars(self.figure).setdefault("_saved_paths", []).append(path)
        return super().print_figure(filename, *args, **kwargs)


def pop_figures(value: object) -> list[tuple[bytes, list[str]]]:
    """Return the PNG and saved paths of each shown or open figure, and of `value` if it is one."""
    if isinstance(value, Figure):
        _capture_figure(value)
    FigureManager.pyplot_show()
    figures = _figures.copy()
    _figures.clear()
    return figures
