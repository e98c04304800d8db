"""Write a plan's results: `results.json` and `results.csv` after every run, and the page and tables at the end."""

import csv
import io
from contextlib import suppress
from pathlib import Path

from clip_disco.errors import DiscoError
from clip_disco.evaluation.results import RESULTS, Results, Row, read_results
from clip_disco.evaluation.worst_case import worst_cases
from clip_disco.files import set_aside, spreadsheet_text, write_atomically
from clip_disco.reports.tables import every_run, headline
from clip_disco.terminal import print_table

UNFINISHED = "This run is unfinished, so its worst cases lack attacks. Run the same command again to resume it."
LISTS = {"curve", "image_scores", "image_queries", "trial_scores", "files"}


class Report:
    def __init__(self, folder: Path, results: Results) -> None:
        self.path, self.results = folder / RESULTS, results.model_copy(update={"complete": False})

    def add(self, rows: list[Row]) -> None:
        if not self.results.rows and not self._resumes(rows):
            set_aside(self.path)
        self.results = _with_worst_cases(self.results.model_copy(update={"rows": [*self.results.rows, *rows]}))
        self._save()

    def finish(self) -> None:
        self.results = self.results.model_copy(update={"complete": True})
        self._save()
        _present(self.results, self.path)

    def _resumes(self, rows: list[Row]) -> bool:
        """Whether the results on disk are an earlier try at these same ones."""
        with suppress(DiscoError):
            earlier = read_results(self.path)
            return earlier.plan == self.results.plan and earlier.rows[: len(rows)] == rows and bool(rows[0].files)
        return False

    def _save(self) -> None:
        contents = self.results.model_dump_json(indent=1).encode()
        write_atomically({self.path: contents, self.path.with_suffix(".csv"): _csv(self.results)})
        _page_path(self.path).unlink(missing_ok=True)  # it would show other results


def report_again(location: Path) -> None:
    """The `report` command."""
    folder = location / "attack" if (location / "attack" / RESULTS).is_file() else location
    path = folder / RESULTS if location.is_dir() else location
    results = _with_worst_cases(read_results(path))
    write_atomically({path.with_suffix(".csv"): _csv(results)})
    _present(results, path)


def _with_worst_cases(results: Results) -> Results:
    return results.model_copy(update={"worst_cases": worst_cases(results.rows)})


def _page_path(path: Path) -> Path:
    return path.with_suffix(".html")


def _present(results: Results, path: Path) -> None:
    from clip_disco.reports.page import render_page  # matplotlib is slow to import

    if not results.complete:
        results = results.model_copy(update={"notes": [UNFINISHED, *results.notes]})
    print_table(*every_run(results))
    print_table(*headline(results), notes=results.notes)
    write_atomically({_page_path(path): render_page(results, path.parent).encode()})
    print(f"Saved in {path}, with a CSV and the page {_page_path(path).name} beside it")


def _csv(results: Results) -> bytes:
    text = io.StringIO()
    records = []
    for row in results.rows:
        record = {}
        for name, value in row.model_dump(exclude=LISTS).items():
            if name.endswith("interval"):
                record[f"{name}_low"], record[f"{name}_high"] = value or (None, None)
            else:
                record[name] = spreadsheet_text(value)
        records.append(record | ({"robust_accuracy": "n/a"} if row.status == "n/a" else {}))
    writer = csv.DictWriter(text, list(records[0]) if records else [])
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue().encode()
