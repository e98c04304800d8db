"""Write a plan's results: `results.json` and `results.csv` after every run, and the page and tables at the end."""

import csv
import io
from contextlib import suppress
from pathlib import Path
from textwrap import fill
from typing import Any

from clip_disco import store
from clip_disco.errors import DiscoError
from clip_disco.evaluation.results import RESULTS, Results, read_results
from clip_disco.evaluation.worst_case import with_worst_cases
from clip_disco.files import set_aside, spreadsheet_text, write_atomically
from clip_disco.loading import is_saved, saved_digest
from clip_disco.reports.tables import every_run, headline
from clip_disco.reports.verdict import verdict
from clip_disco.terminal import print_table, printable

LISTS = {"attack_settings", "curve", "image_scores", "image_queries", "image_falls", "trial_scores", "files"}
# How the CSV and the page of every release begin. A file that does not is the user's own.
OUR_FILES = {".csv": b"defence,router,noise,attack,", ".html": b"<title>Robustness of "}
WIDTH = 100


class Report:
    """Call it with the results each time that they grow."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / RESULTS
        self.latest: Results | None = None

    def __call__(self, results: Results) -> None:
        if not self.latest and not self._resumes(results):
            set_aside(self.path)
        self.latest = results
        page = _ours(self.path, ".html")
        write_atomically(
            {self.path: results.model_dump_json(indent=1).encode(), _ours(self.path, ".csv"): _csv(results)}
        )
        page.unlink(missing_ok=True)  # it would show other results

    def _resumes(self, results: Results) -> bool:
        """Whether the results on disk are an earlier try at these same ones."""
        with suppress(DiscoError):
            earlier, rows = read_results(self.path), results.rows
            return earlier.plan == results.plan and all(row in earlier.rows for row in rows) and bool(rows[0].files)
        return False


def report_again(location: Path) -> None:
    """The `report` command."""
    folder = location / "attack" if (location / "attack" / RESULTS).is_file() else location
    path = folder / RESULTS if location.is_dir() else location
    results = with_worst_cases(read_results(path))
    write_atomically({_ours(path, ".csv"): _csv(results)})
    present(results, path)


def present(results: Results, path: Path) -> None:
    paragraphs = verdict(results, _stale_sets(results, path))
    print("", *(fill(printable(paragraph), WIDTH) for paragraph in paragraphs), sep="\n\n")
    print_table(*headline(results))
    print_table(*every_run(results), notes=results.notes)
    page = write_page(results, path, paragraphs)
    print(f"Saved in {printable(str(path))}, with a CSV and the page {page.name} beside it")


def write_page(results: Results, path: Path, paragraphs: list[str]) -> Path:
    from clip_disco.reports.page import render_page  # matplotlib is slow to import

    page = _ours(path, ".html")
    write_atomically({page: render_page(results, path.parent, paragraphs).encode()})
    return page


def records(results: Results) -> list[dict[str, Any]]:
    """Each row without its lists, and with each interval as two columns."""
    flat = []
    for row in results.rows:
        record = {}
        for name, value in row.model_dump(exclude=LISTS).items():
            if name.endswith("interval"):
                record[f"{name}_low"], record[f"{name}_high"] = value or (None, None)
            else:
                record[name] = value
        flat.append(record)
    return flat


def _stale_sets(results: Results, path: Path) -> list[str]:
    folders = {(path.parent / name).resolve(): saved for name, saved in results.set_digests.items()}
    changed = [folder for folder, saved in folders.items() if is_saved(folder) and saved_digest(folder) != saved]
    # Results from before 0.4.0 hold no digest, so only the files' times can tell.
    for folder in () if folders else {path.resolve().parents[1], Path(results.set).resolve()}:
        if (manifest := folder / store.MANIFEST).is_file() and manifest.stat().st_mtime > path.stat().st_mtime:
            changed.append(folder)
    return [
        f"OUT OF DATE: {folder.name} has been trained again since this run. The figures below are those of the earlier "
        f"set, and say nothing about the present one. Run `clip-disco attack` again."
        for folder in changed
    ]


def _ours(results_path: Path, suffix: str) -> Path:
    """The path of the CSV or the page, once a file that somebody else put there has been moved aside."""
    path = results_path.with_suffix(suffix)
    if path.exists():
        with path.open("rb") as file:
            is_ours = OUR_FILES[suffix] in file.read(1000)
        if not is_ours:
            own = path.with_stem(f"{path.stem}.yours")
            set_aside(own)
            path.rename(own)
            print(f"{printable(str(path))} was not written by clip-disco, and is now {own.name}")
    return path


def _csv(results: Results) -> bytes:
    text, lines = io.StringIO(), records(results)
    writer = csv.DictWriter(text, list(lines[0]) if lines else [])
    writer.writeheader()
    for line in lines:
        cells = {name: spreadsheet_text(value) for name, value in line.items()}
        writer.writerow(cells | ({"robust_accuracy": "n/a"} if line["status"] == "n/a" else {}))
    return text.getvalue().encode()
