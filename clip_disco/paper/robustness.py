"""Three figures side by side: the paper's, ours under its protocol, and our strict worst case."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

from clip_disco.config.paper import Published
from clip_disco.config.reading import read_settings
from clip_disco.config.shipped import PAPER_PLANS
from clip_disco.defences.base import DEFENCES
from clip_disco.defences.disco import Ensemble
from clip_disco.evaluation.results import RESULTS, Results, Row, read_results
from clip_disco.files import write_atomically
from clip_disco.intervals import Estimate
from clip_disco.paper.steps import Measurement
from clip_disco.reports.charts import Charts, Point
from clip_disco.reports.tables import NORMS, Table, radius

OURS = {"paper": "paper_protocol", "strict": "strict_worst_case"}  # each protocol's column in the CSV
HEADER = ["Defence", "Radius", "The paper", "Ours, its protocol", "Ours, strict worst case"]


@dataclass
class Line:
    """One defence under one attack at one radius."""

    recipe: str
    defence: str
    row: Row
    published: float | None
    ours: dict[str, Estimate] = field(default_factory=dict)  # by protocol

    def record(self) -> dict[str, Any]:
        row = self.row
        found: dict[str, Any] = {"recipe": self.recipe, "defence": self.defence, "attack": row.run, "norm": row.norm}
        found |= {"radius": row.epsilon, "images": row.images, "queries": row.queries, "paper": self.published}
        figures = {name: self.ours.get(protocol) for protocol, name in OURS.items()}
        for name, estimate in (figures | {"clean": Estimate(row.clean_accuracy, *row.clean_interval)}).items():
            values = vars(estimate).values() if estimate else [None] * 3
            found |= dict(zip((name, f"{name}_low", f"{name}_high"), values, strict=True))
        return found | {"clean_images": row.clean_images, "trial_deviation": row.trial_deviation}

    def cells(self) -> list[str]:
        published = "" if self.published is None else f"{self.published:.2%}"
        return [self.defence, radius(self.row), published, *(str(self.ours.get(protocol, "")) for protocol in OURS)]


def robustness_tables(
    name: str, measurements: Sequence[Measurement], folder: Path
) -> tuple[list[Table], list[dict[str, Any]]]:
    """With a chart in `folder` for each attack."""
    lines, tables = _lines(name, measurements), []
    for recipe in dict.fromkeys(line.recipe for line in lines):
        own = [line for line in lines if line.recipe == recipe]
        rows = {line.defence: line.row for line in own}
        tables.append(_clean_table(recipe, rows))
        attacked, charts = [line for line in own if line.ours and line.row.queries > 1], Charts(rows)
        attacked.sort(key=lambda line: (line.row.run, list(rows).index(line.defence), line.row.epsilon))
        for attack, group in ((attack, list(group)) for attack, group in groupby(attacked, lambda line: line.row.run)):
            title = f"{recipe}, {attack}: robust accuracy (95% interval)"
            tables.append(Table(title, HEADER, [line.cells() for line in group]))
            stem = f"{recipe}_{attack.replace(', ', '_')}"
            write_atomically({folder / f"{stem}{suffix}.svg": chart for suffix, chart in _charts(charts, group)})
    return tables, [line.record() for line in lines]


def _lines(name: str, measurements: Sequence[Measurement]) -> list[Line]:
    published = {
        (table.recipe, table.attack, row, epsilon): round(percent / 100, 6)
        for table in read_settings(Published, PAPER_PLANS / "published.yaml").tables.get(name, [])
        for row, percents in table.figures.items()
        for epsilon, percent in zip(table.radii, percents, strict=True)
    }
    lines: dict[tuple, Line] = {}
    adds_lines = measurements[0].protocol  # the strict run's further attacks show only in its worst case
    for found in measurements:
        results = read_results(found.folder / RESULTS)
        for row in results.rows:
            label, in_paper = _names(found, results, row)
            key = (found.name, row.run, label, row.epsilon)
            if found.protocol == adds_lines:
                lines[key] = Line(found.name, label, row, published.get((found.name, row.run, in_paper, row.epsilon)))
            if key in lines and (estimate := _estimate(found.protocol, results, row)):
                lines[key].ours[found.protocol] = estimate
    return list(lines.values())


def _names(found: Measurement, results: Results, row: Row) -> tuple[str, str]:
    """A row's name in our table, and in `published.yaml`, which leaves out how many particles there are."""
    count, size = found.recipe.model.particles, results.plan["router"]["size"]
    trained = f"{row.defence}({found.recipe.train.objective})"
    if not (row.defence in DEFENCES.built_in and DEFENCES[row.defence].needs_set):
        return row.defence, row.defence
    if DEFENCES[row.defence] is Ensemble:
        return f"{trained} of {count}", trained
    return f"{trained} {size} of {count}", f"{trained} {size}"


def _estimate(protocol: str, results: Results, row: Row) -> Estimate | None:
    if row.robust_accuracy is None or row.interval is None:
        return None
    if protocol == "paper":
        return Estimate(row.robust_accuracy, *row.interval)
    cases = [case for case in results.worst_cases if (case.defence, radius(case)) == (row.defence, radius(row))]
    worst = min(cases, key=lambda case: case.robust_accuracy, default=None)
    return Estimate(worst.robust_accuracy, *worst.interval) if worst else None


def _clean_table(recipe: str, rows: dict[str, Row]) -> Table:
    def cells(row: Row) -> list[str]:
        sizes = (f"{size:,}" for size in (row.clean_images, row.images, row.queries))
        return [row.setting, str(Estimate(row.clean_accuracy, *row.clean_interval)), *sizes]

    header = ["Defence", "Setting", "Clean (95% interval)", "Clean images", "Attacked", "Queries"]
    return Table(recipe, header, [[label, *cells(row)] for label, row in rows.items()])


def _charts(charts: Charts, lines: list[Line]) -> Iterator[tuple[str, bytes]]:
    row = lines[0].row
    for protocol, suffix, title in (
        ("paper", "_paper", f"{row.run}, the paper's protocol"),
        ("strict", "", "worst case"),
    ):
        found = [(line, line.ours[protocol]) for line in lines if protocol in line.ours]
        if points := [Point(line.defence, line.row.epsilon, each.mean, (each.low, each.high)) for line, each in found]:
            yield suffix, charts.lines(points, f"{NORMS[row.norm]} radius", f"Robust accuracy: {title}", is_log=False)
