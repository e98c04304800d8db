"""Print an experiment's tables, and save their numbers as CSV."""

import csv
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from clip_disco.files import spreadsheet_text, write_atomically
from clip_disco.intervals import Estimate
from clip_disco.paper.costs import cost_table
from clip_disco.paper.robustness import robustness_tables
from clip_disco.paper.steps import Measurement, Steps
from clip_disco.reports.tables import Table
from clip_disco.terminal import print_table


def summarise(steps: Steps) -> None:
    folder, measure = steps.root / steps.name, steps.measurements[0].measure
    folder.mkdir(parents=True, exist_ok=True)
    if measure == "robustness":
        tables, records = robustness_tables(steps.name, steps.measurements, folder)
    else:
        table, records = (_accuracy if measure == "accuracy" else cost_table)(steps.measurements)
        tables = [table]
    print(f"\n{steps.name}: {steps.experiment.title}")
    for table in tables:
        print_table(*table)
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for record in records for key in record)))
    writer.writeheader()
    writer.writerows({key: spreadsheet_text(value) for key, value in record.items()} for record in records)
    write_atomically({folder / "table.csv": text.getvalue().encode("utf-8-sig")})
    print(f"Saved in {folder}")


def _accuracy(measurements: Sequence[Measurement]) -> tuple[Table, list[dict[str, Any]]]:
    sizes, rows, records = sorted({size for found in measurements for size in found.sizes}), [], []
    for found in measurements:
        survey, name = json.loads((found.folder / "inspection.json").read_bytes()), Path(found.recipe.output_dir).name
        subsets = {
            one["size"]: one["accuracy"]["mean"] for one in survey["subset_accuracy"] if one["size"] in found.sizes
        }
        each, whole = [one["mean"] for one in survey["particle_accuracy"]], Estimate(**survey["ensemble_accuracy"])
        divergence = sum(survey["js_from_ensemble"]) / len(each)
        records.append(
            {"set": name, "images": survey["images"], "all": whole.mean, "all_low": whole.low, "all_high": whole.high}
            | {f"random_{size}": subsets.get(size) for size in sizes}
            | {"worst_particle": min(each), "best_particle": max(each), "js_divergence": divergence}
        )
        shown = [f"{subsets[size]:.2%}" if size in subsets else "" for size in sizes]
        alone = f"{min(each):.2%} to {max(each):.2%}"
        rows.append([name, f"{survey['images']:,}", str(whole), *shown, alone, f"{divergence:.4f}"])
    header = ["Set", "Images", "All (95% interval)", *(f"Random {size}" for size in sizes), "Each alone", "JS (nats)"]
    return Table("Clean accuracy and diversity; each set's inspect folder has the pictures", header, rows), records
