"""The HTML page: one file, with no script and nothing to fetch."""

import base64
import io
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image
from torch import Tensor

from clip_disco.errors import DiscoError
from clip_disco.evaluation.results import Results, Row, WorstCase
from clip_disco.files import read_tensors
from clip_disco.reports.charts import Charts, Point
from clip_disco.reports.tables import NORMS, every_run, headline, radius, retries

log = logging.getLogger(__name__)

ROBUST = "Robust accuracy"
PICTURES_PER_ROW, MOST_PICTURED_ROWS, MOST_LISTED_IMAGES = 3, 40, 500

Captioned = dict[str, list[Point]]


def render_page(results: Results, folder: Path, verdict: list[str]) -> str:
    templates = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
    templates.globals["radius"] = radius
    charts = Charts(row.defence for row in results.rows)
    measured = [row for row in results.rows if row.status == "measured"]
    whole = [row for row in measured if not row.is_partial]

    def drawn(groups: Captioned, x_label: str, y_label: str, is_log: bool) -> dict[str, str]:
        return {
            title: _embedded("svg+xml", charts.lines(points, x_label, y_label, is_log))
            for title, points in groups.items()
        }

    return templates.get_template("page.html").render(
        results=results,
        verdict=verdict,
        headline=headline(results),
        every_run=every_run(results),
        retries=retries(results),
        radius_charts=drawn(_grouped(_against_radius(results.worst_cases, whole)), "Radius", ROBUST, False),
        query_charts=drawn(_grouped(_against_queries(whole)), "Queries", ROBUST, True),
        retry_charts=drawn(_grouped(_against_retries(results.worst_cases)), "Tries", "Fooled at least once", True),
        listed_images=min(len(results.image_positions), MOST_LISTED_IMAGES),
        galleries=_galleries(results, measured, folder),
    )


def _grouped(points: Iterable[tuple[str, Point]]) -> Captioned:
    groups: Captioned = {}
    for title, point in points:
        groups.setdefault(title, []).append(point)
    return groups


def _against_radius(cases: list[WorstCase], rows: list[Row]) -> Iterator[tuple[str, Point]]:
    for case in cases:
        title = f"Worst case {case.opponent}, {NORMS[case.norm]}"
        yield title, Point(case.defence, case.epsilon, case.robust_accuracy, case.interval)
    for row in rows:
        yield (
            f"{row.run} ({NORMS[row.norm]})",
            Point(row.defence, row.epsilon, row.robust_accuracy or 0.0, row.interval),
        )


def _against_queries(rows: list[Row]) -> Iterator[tuple[str, Point]]:
    for row in rows:
        for point in row.curve if row.queries else ():
            yield (
                f"{row.run} at {radius(row)}",
                Point(row.defence, point.queries, point.robust_accuracy, point.interval),
            )


def _against_retries(cases: list[WorstCase]) -> Iterator[tuple[str, Point]]:
    for case in cases:
        for tries, chance in case.fooled_within.items():
            yield f"Worst case {case.opponent} at {radius(case)}", Point(case.defence, tries, chance)


def _galleries(results: Results, rows: list[Row], folder: Path) -> list[dict[str, Any]]:
    """For each attack at its largest radius, the images that it fooled best. The verdict's rows come first."""
    if not results.clean_file:
        return []
    largest = {(row.defence, row.run): row for row in sorted(rows, key=lambda row: row.epsilon) if row.files}
    shown = sorted(largest.values(), key=lambda row: row.defence not in results.headline)[:MOST_PICTURED_ROWS]
    try:
        clean = read_tensors(folder / results.clean_file, "images")["images"]
        return [{"row": row, "pictures": list(_pictures(results, row, clean, folder))} for row in shown]
    except DiscoError as error:
        log.warning("The page has no pictures. %s", error)
        return []


def _pictures(results: Results, row: Row, clean: Tensor, folder: Path) -> Iterator[dict[str, Any]]:
    saved = read_tensors(folder / row.files[0], "adversarial", "scores")
    for index in saved["scores"].argsort(stable=True)[: min(PICTURES_PER_ROW, row.images)].tolist():
        change = saved["adversarial"][index] - clean[index]
        largest = float(change.abs().max())
        yield {
            "name": results.image_classes[index],
            "score": float(saved["scores"][index]),
            "largest": largest,
            "clean": _picture(clean[index]),
            "adversarial": _picture(saved["adversarial"][index]),
            "difference": _picture(0.5 + change / (2 * largest or 1)),
        }


def _picture(pixels: Tensor) -> str:
    picture = io.BytesIO()
    values = (255 * pixels).round().clamp(0, 255).byte().expand(3, -1, -1).permute(1, 2, 0)
    # Small images are shown pixel by pixel. Large ones would make a page of many megabytes without loss.
    Image.fromarray(values.numpy()).save(picture, "WEBP", lossless=values.numel() <= 3 * 96**2, quality=85)
    return _embedded("webp", picture.getvalue())


def _embedded(kind: str, contents: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(contents).decode()}"
