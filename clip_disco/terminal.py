"""Progress bars and tables."""

import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from tqdm import tqdm


def progress_bar(title: str, total: int, unit: str, show: bool = True, leave: bool = True) -> tqdm:
    # In a log file every refresh stays, so there it comes twice a minute.
    interval = 0.2 if sys.stderr.isatty() else 30
    return tqdm(
        desc=title,
        total=total,
        unit=unit,
        disable=not show,
        leave=leave,
        mininterval=interval,
        maxinterval=60,
    )


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]], notes: Sequence[str] = ()) -> None:
    table = Table(*header, box=box.SIMPLE_HEAD)
    for column in table.columns:
        column.overflow = "fold"  # a narrow terminal must not cut digits off
    for row in rows:
        table.add_row(*map(str, row))
    # Class names and paths are users' text, never markup.
    console = Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 140)
    console.print(f"\n{title}", table, *notes, sep="\n")
