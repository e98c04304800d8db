"""Read a CSV of labels, as people and spreadsheets save one, into rows of image, label and split."""

import csv
import io
import re
from pathlib import Path
from typing import NamedTuple

from charset_normalizer import from_bytes

from clip_disco.config.recipe import SourceSettings
from clip_disco.data.walk import composed, is_image
from clip_disco.errors import DiscoError

MAX_BYTES = 2**30
DELIMITERS = "\t;|,"  # the likeliest to stand inside a label comes last
SAMPLE_CHARACTERS = 2**16
# Column names without case, spaces or punctuation, the surest first.
IMAGE_NAMES = ("image", "img", "filename", "file", "path", "filepath", "imagepath", "imagename", "imageid", "id")
LABEL_NAMES = ("label", "labels", "class", "classname", "category", "target")
SPLIT_COLUMNS = ("split", "set")

Line = tuple[int, list[str]]


class LabelRow(NamedTuple):
    line: int
    image: str
    label: str
    split: str | None


def read_label_rows(path: Path, settings: SourceSettings, may_lack_labels: bool = False) -> list[LabelRow]:
    header, lines = _header_and_body(path, _read_lines(path), settings)
    names = list(map(_plain, header))

    def column(key: str, chosen: str | None, usual: tuple[str, ...]) -> int | None:
        for name in [_plain(chosen)] if chosen else usual:
            if names.count(name) > 1:
                raise DiscoError(f"{path} has two columns named {header[names.index(name)]!r}")
            if name in names:
                return names.index(name)
        if chosen:
            raise DiscoError(f"data.{key}: {path} has no column {chosen!r}, only {header}")
        return None

    with_files = [place for place, cell in enumerate(lines[0][1]) if is_image(cell)]
    image = column("image_column", settings.image_column, IMAGE_NAMES)
    if image is None or (with_files and image not in with_files and not settings.image_column):
        image = with_files[0] if len(with_files) == 1 else None
    if image is None:
        raise DiscoError(f"Set data.image_column to one of the columns of {path}: {header}")
    split, label = column("", None, SPLIT_COLUMNS), column("label_column", settings.label_column, LABEL_NAMES)
    if label is None:
        others = [place for place, name in enumerate(names) if name and name != "id" and place not in (image, split)]
        if len(others) != 1 and (others or not may_lack_labels):
            raise DiscoError(f"Set data.label_column to one of the columns of {path}: {header}")
        label = others[0] if others else len(header)

    width, rows = max(place for place, name in enumerate(header) if name) + 1, []
    for line, cells in lines:
        if any(cells[width:]):
            raise DiscoError(f"{path}, line {line}: more values than columns. Put a value with a comma in quotes.")
        cells = cells + [""] * (len(header) + 1 - len(cells))
        if cells[: len(header)] != header:  # joined files repeat it
            rows.append(LabelRow(line, cells[image], cells[label], None if split is None else cells[split]))
    return rows


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _read_lines(path: Path) -> list[Line]:
    if path.stat().st_size > MAX_BYTES:
        raise DiscoError(f"{path} is larger than {MAX_BYTES >> 30} GiB, the limit for a label file")
    text = from_bytes(path.read_bytes(), cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1.0).best()
    if text is None:
        raise DiscoError(f"{path} is not text. Save it as CSV in UTF-8.")
    contents = composed(str(text)).replace("\ufeff", "")

    def parsed(part: str, delimiter: str, strict: bool) -> list[Line]:
        reader = csv.reader(io.StringIO(part, newline=""), delimiter=delimiter, skipinitialspace=True, strict=strict)
        try:
            lines = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        except csv.Error as error:
            raise DiscoError(f"{path}, line {reader.line_num}: {error}. Is a quote left open?") from None
        return [(line, cells) for line, cells in lines if any(cells)]

    sample = contents[:SAMPLE_CHARACTERS]
    delimiter = max(DELIMITERS, key=lambda mark: sum(len(cells) > 1 for _, cells in parsed(sample, mark, False)))
    return parsed(contents, delimiter, strict=True)


def _header_and_body(path: Path, lines: list[Line], settings: SourceSettings) -> tuple[list[str], list[Line]]:
    """Titles may stand above the header. Without a header, the columns are called 1, 2, ..."""
    known = (
        {_plain(settings.image_column)}
        if settings.image_column and not settings.image_column.isdecimal()
        else IMAGE_NAMES
    )
    first_file = next((place for place, (_, cells) in enumerate(lines) if any(map(is_image, cells))), None)
    above = lines[:first_file]
    named = [place for place, (_, cells) in enumerate(above) if any(_plain(cell) in known for cell in cells)]
    wide = [place for place, (_, cells) in enumerate(above) if sum(map(bool, cells)) > 1] if first_file else []
    if named or wide:
        place = named[0] if first_file is None else (named or wide)[-1]
        header, body = lines[place][1], lines[place + 1 :]
    else:
        body = [] if first_file is None else lines[first_file:]
        header = [str(number) for number, cell in enumerate(body[0][1], 1)] if body else []
    if not body:
        raise DiscoError(f"{path} lists no images: expected a header such as `image,label`, and a row for each image")
    return header, body
