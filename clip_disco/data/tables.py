"""Read a table, as people and spreadsheets save one, into a header and rows of text."""

import csv
import io
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes
from python_calamine import CalamineError, CalamineWorkbook

from clip_disco.config.recipe import SourceSettings
from clip_disco.data.walk import IMAGE_SUFFIXES, composed, is_image
from clip_disco.errors import DiscoError

WORKBOOKS, JSON_LINES, LISTS = (".xlsx", ".xls", ".ods"), (".jsonl", ".ndjson"), (".txt", ".lst")
TABLE_SUFFIXES = (".csv", ".tsv", *WORKBOOKS, *JSON_LINES, *LISTS)
MAX_BYTES, MAX_WORKBOOK_BYTES = 2**30, 2**26
ENCODINGS = ["utf_8", "utf_16", "cp1252", "cp1250", "cp1254", "cp1257"]
DELIMITERS = "\t;|,"  # the likeliest to stand inside a label comes last
SAMPLE_CHARACTERS = 2**16
# Column names without case, spaces or punctuation, the surest first.
IMAGE_NAMES = ("image", "img", "filename", "file", "path", "filepath", "imagepath", "imagename", "imageid", "id")
LABEL_NAMES = ("label", "labels", "class", "classname", "category", "target")
FILE_AND_REST = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))}))(?:\s+(.*))?", re.IGNORECASE)

Line = tuple[int, list[str]]


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str]  # 1, 2, ... where the file has none
    lines: list[Line]  # each with at least a cell for each column
    encoding_doubt: str  # why its letters outside ASCII cannot be trusted, if so


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def read_tables(path: Path, settings: SourceSettings) -> list[Table]:
    """The one table in a file, or one for each sheet of a workbook. Empty ones are left out."""
    suffix, doubt = path.suffix.lower(), ""
    if path.stat().st_size > (limit := MAX_WORKBOOK_BYTES if suffix in WORKBOOKS else MAX_BYTES):
        raise DiscoError(f"{path} is larger than {limit >> 20} MiB, the limit for such a label file")
    if suffix in WORKBOOKS:
        sheets = _sheets(path)
    else:
        text, doubt = _text(path, settings.encoding)
        sheets = {path: _json_lines(path, text) if suffix in JSON_LINES else _delimited(path, text)}
    tables = []
    for name, lines in sheets.items():
        lines = [(line, [composed(cell).strip() for cell in cells]) for line, cells in lines]
        header, body = _header_and_body([(line, cells) for line, cells in lines if any(cells)], settings)
        # Joined files repeat their header.
        body = [(n, cells + [""] * (len(header) - len(cells))) for n, cells in body if cells[: len(header)] != header]
        tables += [Table(name, header, body, doubt)] if body else []
    return tables


def _text(path: Path, encoding: str | None) -> tuple[str, str]:
    matches = list(from_bytes(path.read_bytes(), cp_isolation=[encoding] if encoding else ENCODINGS, threshold=9.0))
    texts = {match.encoding: str(match).replace("\ufeff", "").rstrip("\0\x1a") for match in matches}
    name = next((name for name in ENCODINGS if name in texts), next(iter(texts), ""))
    if not texts or "\0" in texts[name]:
        raise DiscoError(f"{path} has NUL or other bytes that are not text. Save it as UTF-8, or set data.encoding.")
    if name.startswith("utf") or len(texts) == 1:
        return texts[name], ""
    words = {name: re.findall(r"[^\s,;]*[^\0-\x7f][^\s,;]*", text[: 2**20])[:3] for name, text in texts.items()}
    choices = [f"  data.encoding={name}: {found}" for name, found in words.items()]
    return texts[name], "\n".join([f"{path} is not UTF-8. Name its encoding, such as one of these:", *choices])


def _delimited(path: Path, text: str) -> list[Line]:
    def parsed(part: str, delimiter: str, strict: bool) -> list[Line]:
        reader = csv.reader(io.StringIO(part, newline=""), delimiter=delimiter, skipinitialspace=True, strict=strict)
        try:
            return [(reader.line_num, cells) for cells in reader]
        except csv.Error as error:
            raise DiscoError(f"{path}, line {reader.line_num}: {error}. Is a quote left open?") from None

    sample = text[:SAMPLE_CHARACTERS]
    divided = {mark: sum(len(cells) > 1 for _, cells in parsed(sample, mark, False)) for mark in DELIMITERS}
    delimiter = max(divided, key=divided.__getitem__)
    if path.suffix.lower() not in LISTS or 2 * divided[delimiter] > len(sample.split("\n")) - sample.count("\n\n"):
        return parsed(text, delimiter, strict=True)
    # In a list, spaces divide the columns, unless they stand in a file's name or in only some of the labels.
    lines = [(number, line.strip()) for number, line in enumerate(text.splitlines(), 1) if line.strip()]
    pairs = [
        (n, found.groups("") if (found := FILE_AND_REST.fullmatch(line)) else line.split(None, 1)) for n, line in lines
    ]
    is_even = len({len(" ".join(rest).split()) for _, (_, *rest) in pairs}) == 1
    return [(n, [first, *(" ".join(rest).split() if is_even else rest)]) for n, (first, *rest) in pairs]


def _json_lines(path: Path, text: str) -> list[Line]:
    rows = {}
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        try:
            rows[number] = {**json.loads(line)} if line.strip() else {}
        except (ValueError, TypeError, RecursionError) as error:
            raise DiscoError(f"{path}, line {number}: should be one JSON object: {error}") from None
    header = list(dict.fromkeys(key for row in rows.values() for key in row))[:1000]
    return [(0, header), *((number, [_cell(row.get(key)) for key in header]) for number, row in rows.items())]


def _sheets(path: Path) -> dict[Path, list[Line]]:
    """Each sheet goes by its name, as if the workbook were a folder."""
    sheets = {}
    try:
        book = CalamineWorkbook.from_path(path)
        for name in book.sheet_names:
            sheet = book.get_sheet_by_name(name, load_merged_cells=path.suffix.lower() != ".ods")
            rows = sheet.to_python(skip_empty_area=False)
            for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():  # one label beside several files
                for row in rows[top + 1 : bottom + 1]:
                    row[left : left + 1] = rows[top][left : left + 1]
            sheets[path / name] = [(number, list(map(_cell, row))) for number, row in enumerate(rows, 1)]
    except CalamineError as error:
        raise DiscoError(f"Cannot read the workbook {path}: {error}") from None
    return sheets


def _cell(value: Any) -> str:
    if isinstance(value, list) and len(value) < 2:
        value = value[0] if value else None
    return "" if value is None else str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _header_and_body(lines: list[Line], settings: SourceSettings) -> tuple[list[str], list[Line]]:
    """Titles may stand above the header."""
    given = [name for name in (settings.image_column, settings.label_column) if name and not name.isdecimal()]
    known = {*IMAGE_NAMES, *LABEL_NAMES, *map(plain, given)}
    first_file = next((place for place, (_, cells) in enumerate(lines) if any(map(is_image, cells))), None)
    above = lines[: 20 if first_file is None else first_file]
    wide = [place for place, (_, cells) in enumerate(above) if sum(map(bool, cells)) > 1]
    named = [place for place, (_, cells) in enumerate(above) if any(plain(cell) in known for cell in cells)]
    named = [place for place in named if place in wide] or named
    if named or (wide and first_file):
        place = named[0] if first_file is None else (named or wide)[-1]
        return lines[place][1], lines[place + 1 :]
    body = lines[first_file:]
    return [str(number) for number in range(1, len(body[0][1]) + 1)] if body else [], body
