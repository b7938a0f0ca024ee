"""Matplotlib figures: training curves, heat maps of posteriors or attention, and error bars."""

import base64
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, MaxNLocator
from numpy.typing import NDArray

from sonant.model.heads.base import Heatmap

_Estimate = tuple[float, float, float]  # A value, and the lower and upper bounds of its interval.
_STYLE = {
    "svg.fonttype": "none",  # The browser draws the text, so it can be in any script.
    "text.parse_math": False,
    "font.family": "sans-serif",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#999",
    "grid.color": "#eee",
    "legend.frameon": False,
}


class _PlainLogFormatter(LogFormatter):
    """Labels a logarithmic axis with plain numbers, such as 0.2, and not with powers of ten."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return f"{x:g}" if super().__call__(x, pos) else ""


def plot_curves(series: Mapping[str, Sequence[tuple[float, float]]], logarithmic: bool) -> str:
    """Plot named curves of (update, value) points, and return the SVG as a `data:` URL."""
    with _new_figure(4.6, 2.7) as (figure, axes):
        for name, points in series.items():
            marker = "." if len(points) < 40 else None
            axes.plot(*zip(*points, strict=True), label=name, marker=marker, linewidth=1.3)
        if logarithmic and all(y > 0 for points in series.values() for _, y in points):
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter(_PlainLogFormatter())
            axes.yaxis.set_minor_formatter(_PlainLogFormatter(minor_thresholds=(2, 0.4)))
        else:
            axes.set_ylim(bottom=min(0, axes.get_ylim()[0]))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.set_xlabel("update")
        axes.grid()
        axes.legend(loc="upper right")
        return _to_data_url(figure)


def plot_error_bars(
    series: Mapping[str, Mapping[str, _Estimate]], x_label: str, y_label: str, file_format: str
) -> bytes:
    """Plot named series, whose points are keyed by their x tick, and return the image file."""
    with _new_figure(6, 3.6) as (figure, axes):
        for index, (name, points) in enumerate(series.items()):
            values, low, high = np.array(list(points.values())).T
            # Shift each series a little, so that the bars do not hide each other.
            x = np.arange(len(points)) + 0.05 * (index - (len(series) - 1) / 2)
            spread = np.abs([values - low, high - values])
            axes.errorbar(x, values, spread, label=name, marker="o", markersize=4, linewidth=1.3)
            axes.set_xticks(range(len(points)), list(points))
        axes.set(xlabel=x_label, ylabel=y_label, ylim=(0, None))
        axes.grid(axis="y")
        axes.legend()
        file = io.BytesIO()
        figure.savefig(file, format=file_format, dpi=150)
        return file.getvalue()


def plot_heat_map(heatmap: Heatmap, frame_seconds: float) -> str:
    """Plot a head's heat map against time, and return the SVG as a `data:` URL."""
    with _heat_map_figure(heatmap, frame_seconds) as figure:
        return _to_data_url(figure)


def heat_map_pixels(heatmap: Heatmap, frame_seconds: float) -> NDArray[np.uint8]:
    """Plot a head's heat map against time, and return its (height, width, 3) RGB pixels."""
    with _heat_map_figure(heatmap, frame_seconds) as figure:
        canvas = FigureCanvasAgg(figure)
        canvas.draw()
        return np.array(canvas.buffer_rgba())[..., :3]


@contextmanager
def _heat_map_figure(heatmap: Heatmap, frame_seconds: float) -> Iterator[Figure]:
    rows, frames = heatmap.values.shape
    with _new_figure(9.4, 0.6 + 0.17 * rows) as (figure, axes):
        extent = (0, frames * frame_seconds, rows - 0.5, -0.5)
        image = axes.imshow(heatmap.values, aspect="auto", interpolation="none", extent=extent)
        image.set(cmap="Blues", clim=(0, 1))
        axes.set_yticks(range(rows), heatmap.rows)
        axes.set_xlabel("seconds")
        yield figure


@contextmanager
def _new_figure(width: float, height: float) -> Iterator[tuple[Figure, Axes]]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.simplefilter("ignore", UserWarning)  # About glyphs that only the browser needs.
        figure = Figure((width, height))
        # Fixed margins, in inches: working them out would double the time to draw.
        figure.subplots_adjust(0.7 / width, 0.45 / height, 1 - 0.2 / width, 1 - 0.1 / height)
        yield figure, figure.add_subplot()


def _to_data_url(figure: Figure) -> str:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg")
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
