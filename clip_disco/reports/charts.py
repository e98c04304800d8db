"""The page's charts, as SVG. Every defence keeps one colour and one marker in all of them."""

import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator, PercentFormatter
from matplotlib.transforms import ScaledTranslation

from clip_disco.evaluation.results import Interval

COLOURS = (
    "#6b6b6b",
    "#e69f00",
    "#0072b2",
    "#009e73",
    "#d55e00",
    "#cc79a7",
    "#56b4e9",
    "#8c564b",
    "#7b3fb3",
    "#999933",
    "#000",
)
MARKERS = "osD^vP<>X*h"
NO_METADATA = {"Date": None, "Creator": None}
DODGE_POINTS = 3  # keeps equal results from hiding one another


@dataclass(frozen=True)
class Point:
    defence: str
    x: float
    value: float
    interval: Interval | None = None


class Charts:
    def __init__(self, defences: Iterable[str]) -> None:
        self.styles = dict(zip(dict.fromkeys(defences), cycle(zip(COLOURS, MARKERS, strict=True))))

    def lines(self, points: Sequence[Point], x_label: str, y_label: str, is_log: bool) -> bytes:
        svg = io.BytesIO()
        with rc_context({"svg.fonttype": "none"}):
            self.figure(points, x_label, y_label, is_log).savefig(svg, format="svg", metadata=NO_METADATA)
        return svg.getvalue()

    @rc_context({"text.parse_math": False})
    def figure(
        self, points: Sequence[Point], x_label: str, y_label: str, is_log: bool, is_wide: bool = False
    ) -> Figure:
        figure = Figure(figsize=(9, 4.5) if is_wide else (4.6, 3.3), layout="constrained")
        axes = figure.subplots()
        axes.set(xscale="log" if is_log else "linear", xlabel=x_label, ylabel=y_label, ylim=(-0.03, 1.03))
        places = sorted({point.x for point in points})
        shown = [defence for defence in self.styles if any(point.defence == defence for point in points)]
        for order, defence in enumerate(shown):
            own = sorted((point for point in points if point.defence == defence), key=lambda point: point.x)
            bounds = [point.interval or (point.value, point.value) for point in own]
            errors = [
                [abs(pair[side] - point.value) for point, pair in zip(own, bounds, strict=True)] for side in (0, 1)
            ]
            shift = ScaledTranslation((order - (len(shown) - 1) / 2) * DODGE_POINTS / 72, 0, figure.dpi_scale_trans)
            colour, marker = self.styles[defence]
            style = {"color": colour, "marker": marker, "markersize": 4, "linewidth": 1.4, "elinewidth": 0.6}
            xs, values = [point.x for point in own], [point.value for point in own]
            axes.errorbar(xs, values, errors, label=defence, transform=axes.transData + shift, **style)  # type: ignore[arg-type]
        first, last = places[0], places[-1]
        room = 0.12 * (last - first or last)
        axes.set_xlim((first / 1.5, last * 1.5) if is_log else (first - room, last + room))
        axes.set_xticks(places)
        axes.xaxis.set_minor_locator(NullLocator())
        axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: f"{x:,.0f}" if x >= 100 else f"{x:.3g}"))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", color="#e6e6e6")
        place: Any = "outside right upper" if is_wide else "outside upper center"
        figure.legend(loc=place, ncols=1 if is_wide else 4, frameon=False, fontsize=8)
        return figure
