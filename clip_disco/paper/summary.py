"""Join an experiment's results into tables laid out as the paper's, with a chart for each attack."""

import csv
import io
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from clip_disco.evaluation.results import RESULTS, Results, read_results
from clip_disco.files import write_atomically
from clip_disco.intervals import Estimate
from clip_disco.paper.costs import cost_table
from clip_disco.paper.steps import Measurement, Steps
from clip_disco.reports.charts import Charts, Point
from clip_disco.reports.tables import NORMS, Table
from clip_disco.terminal import print_table


def summarise(steps: Steps) -> None:
    folder, measurements = steps.root / steps.name, steps.measurements
    folder.mkdir(parents=True, exist_ok=True)
    if measurements[0].measure == "robustness":
        tables = [
            table
            for name in dict.fromkeys(found.name for found in measurements)
            for table in _robustness([found for found in measurements if found.name == name], folder)
        ]
    else:
        tables = [(_accuracy if measurements[0].measure == "accuracy" else cost_table)(measurements)]
    text = io.StringIO()
    print(f"\n{steps.name}: {steps.experiment.title}")
    for table in tables:
        print_table(*table)
        csv.writer(text).writerows([[table.title], table.header, *table.rows, []])
    write_atomically({folder / "table.csv": text.getvalue().encode("utf-8-sig")})
    print(f"Saved in {folder}")


def _robustness(measurements: Sequence[Measurement], folder: Path) -> Iterator[Table]:
    """Of one data set."""
    name, lines = measurements[0].name, []
    by_attack: dict[tuple[str, str], dict[str, list[tuple[Point, str]]]] = defaultdict(lambda: defaultdict(list))
    for found in measurements:
        results = read_results(found.folder / RESULTS)
        for row in {row.defence: row for row in results.rows}.values():
            clean = Estimate(row.clean_accuracy, *row.clean_interval)
            sizes = f"{row.clean_images:,}", f"{row.images:,}", f"{row.queries:,}"
            lines.append([_label(found, results, row.defence), row.setting, str(clean), *sizes])
        for key, point, cell in _cells(found, results):
            by_attack[key][point.defence].append((point, cell))
    yield Table(name, ["Defence", "Setting", "Clean (95% interval)", "Clean images", "Attacked", "Queries"], lines)

    charts = Charts(line[0] for line in lines)
    for (attack, norm), defences in by_attack.items():
        points = [point for cells in defences.values() for point, _ in cells]
        header = ["Defence", *(f"{norm} {radius:.4g}" for radius in sorted({point.x for point in points}))]
        rows = [
            [label, *(cell for _, cell in sorted(cells, key=lambda pair: pair[0].x))]
            for label, cells in defences.items()
        ]
        chart = charts.lines(points, f"{norm} radius", f"Robust accuracy: {attack}", is_log=False)
        write_atomically({folder / f"{name}_{attack.replace(', ', '_').replace(' ', '-')}.svg": chart})
        yield Table(f"{name}, {attack}: robust accuracy (95% interval)", header, rows)


def _cells(found: Measurement, results: Results) -> Iterator[tuple[tuple[str, str], Point, str]]:
    for row in results.rows:
        if row.robust_accuracy is not None and row.interval and row.queries > 1:  # the clean plan attacks nothing
            spread = "" if row.trial_deviation is None else f" ± {100 * row.trial_deviation:.1f}"
            point = Point(_label(found, results, row.defence), row.epsilon, row.robust_accuracy, row.interval)
            yield (row.run, NORMS[row.norm]), point, f"{Estimate(row.robust_accuracy, *row.interval)}{spread}"
    for case in results.worst_cases if len({row.run for row in results.rows}) > 1 else ():
        point = Point(_label(found, results, case.defence), case.epsilon, case.robust_accuracy, case.interval)
        attack = f"worst {case.norm} case" + (" with a surrogate" if case.opponent == "with a surrogate" else "")
        yield (attack, NORMS[case.norm]), point, str(Estimate(case.robust_accuracy, *case.interval))


def _label(found: Measurement, results: Results, defence: str) -> str:
    objective, particles = found.recipe.train.objective, found.recipe.model.particles
    if defence == "disco":
        return f"disco({objective}) {results.plan['router']['size']} of {particles}"
    return f"ensemble({objective}) of {particles}" if defence == "ensemble" else defence


def _accuracy(measurements: Sequence[Measurement]) -> Table:
    sizes, rows = sorted({size for found in measurements for size in found.sizes}), []
    for found in measurements:
        survey = json.loads((found.folder / "inspection.json").read_bytes())
        subsets = {subset["size"]: subset["accuracy"]["mean"] for subset in survey["subset_accuracy"]}
        each, divergences = [one["mean"] for one in survey["particle_accuracy"]], survey["js_from_ensemble"]
        rows.append(
            [
                Path(found.recipe.output_dir).name,
                f"{survey['images']:,}",
                str(Estimate(**survey["ensemble_accuracy"])),
                *(f"{subsets[size]:.2%}" if size in found.sizes else "" for size in sizes),
                f"{min(each):.2%} to {max(each):.2%}",
                f"{sum(divergences) / len(divergences):.4f}",
            ]
        )
    header = ["Set", "Images", "All (95% interval)", *(f"Random {size}" for size in sizes), "Each alone", "JS (nats)"]
    return Table("Clean accuracy and diversity; each set's inspect folder has the pictures", header, rows)
