"""Progress bars and tables, and users' text made safe to print."""

import logging
import re
import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from tqdm import tqdm

# Control characters, those that reorder a line, and the stand-ins for a file name's bytes that are not UTF-8.
UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """With escapes such as `\\x1b` in place of what a terminal would obey, or could not encode."""
    return UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1].replace("\\udc", "\\x"), text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


class PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable_lines(super().format(record))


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
    table = Table(*map(printable, header), box=box.SIMPLE_HEAD)
    for column in table.columns:
        column.overflow = "fold"  # a narrow terminal must not cut digits off
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    # Class names and paths are users' text, never markup.
    console = Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 140)
    console.print(f"\n{printable_lines(title)}", table, *map(printable_lines, notes), sep="\n")
