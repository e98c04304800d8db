"""What `clip_disco.benchmark` returns: the results as data frames, figures and a notebook display."""

from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from torch import Tensor

from clip_disco.errors import DiscoError
from clip_disco.evaluation.results import Results
from clip_disco.evaluation.worst_case import case_difference
from clip_disco.files import read_tensors
from clip_disco.reports.charts import Charts, Point
from clip_disco.reports.report import records
from clip_disco.reports.tables import NORMS, headline, radius
from clip_disco.reports.verdict import verdict

CASE_KEYS = {"defence", "norm", "epsilon", "opponent"}


@dataclass(frozen=True, repr=False)
class BenchmarkResults:
    data: Results  # as in results.json
    folder: Path
    _owner: Any = field(default=None)  # a temporary folder lives as long as this

    @property
    def verdict(self) -> str:
        return "\n\n".join(verdict(self.data))

    @property
    def table(self) -> pd.DataFrame:
        """One line for each defence, attack, strategy and radius."""
        return pd.DataFrame(records(self.data))

    @property
    def worst_cases(self) -> pd.DataFrame:
        lists = {"interval", "over_all_interval", "fooled_within", "image_scores", "image_attacks"}
        return pd.DataFrame(
            case.model_dump(exclude=lists) | {"interval_low": case.interval[0], "interval_high": case.interval[1]}
            for case in self.data.worst_cases
        )

    @property
    def curves(self) -> pd.DataFrame:
        """Robust accuracy against queries, along each run."""
        return pd.DataFrame(
            row.model_dump(include={"defence", "attack", "strategy", "norm", "epsilon"})
            | point.model_dump(exclude={"interval"})
            | {"interval_low": point.interval[0], "interval_high": point.interval[1]}
            for row in self.data.rows
            for point in row.curve
        )

    def paired(self, defence: str, other: str) -> pd.DataFrame:
        """The worst case of `defence` minus that of `other` on the same images, with its 95% interval."""
        known = list(dict.fromkeys(row.defence for row in self.data.rows))
        if not {defence, other} <= set(known):
            raise DiscoError(f"The defences are {known}, got {defence!r} and {other!r}")
        return pd.DataFrame(
            case.model_dump(include=CASE_KEYS)
            | {"other": other, "difference": found.mean, "interval_low": found.low, "interval_high": found.high}
            for case in self.data.worst_cases
            if case.defence == defence and (found := case_difference(self.data, case, other))
        )

    def adversarial(self, line: int, trial: int = 0) -> Tensor:
        """The attacked images behind a line of `table`."""
        if not (files := self.data.rows[line].files):
            raise DiscoError(f"That attack did not run, as {self.data.rows[line].reason}")
        return read_tensors(self.folder / files[trial], "adversarial")["adversarial"]

    def plot(self, against: str = "radius") -> Figure:
        """Each worst case against the `radius`, or each attack against its `queries`."""
        if against == "radius":
            points = [
                Point(
                    f"{case.defence}, {NORMS[case.norm]} {case.opponent}",
                    case.epsilon,
                    case.robust_accuracy,
                    case.interval,
                )
                for case in self.data.worst_cases
            ]
        elif against == "queries":
            points = [
                Point(f"{row.defence}, {row.run}, {radius(row)}", point.queries, point.robust_accuracy, point.interval)
                for row in self.data.rows
                for point in (row.curve if row.queries and not row.is_partial else ())
            ]
        else:
            raise DiscoError(f"against should be 'radius' or 'queries', got {against!r}")
        if not points:
            raise DiscoError(f"No attack ran that can be plotted against {against}")
        charts = Charts(point.defence for point in points)
        return charts.figure(points, against.title(), "Robust accuracy", against == "queries", is_wide=True)

    def __repr__(self) -> str:
        return self.verdict

    def _repr_html_(self) -> str:
        table = headline(self.data)
        paragraphs = "".join(f"<p>{escape(paragraph)}</p>" for paragraph in verdict(self.data))
        return paragraphs + pd.DataFrame(table.rows, columns=table.header).to_html(index=False)
