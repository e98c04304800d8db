"""Find the tables that name images, and the image of each row."""

import logging
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from clip_disco.config.recipe import SourceSettings
from clip_disco.data.columns import NO_LABEL, Columns
from clip_disco.data.folders import Layout
from clip_disco.data.index import Image, ImageIndex, folded
from clip_disco.data.tables import LABEL_NAMES, LISTS, TABLE_SUFFIXES, Table, plain, read_tables
from clip_disco.data.walk import SPLIT_NAMES, Parts, is_image, split_named, walk
from clip_disco.errors import DiscoError

log = logging.getLogger(__name__)

# Prose, Office's lock files, training logs, and the blank answer sheets of competitions.
NOT_LABELS = re.compile(r"^(readme|licen[cs]e|~\$)|^metrics\..*jsonl$|submission", re.IGNORECASE)


@dataclass(frozen=True)
class LabelFile:
    """The rows of a table whose images were found."""

    name: str  # its path from the source, and then any sheet's name
    header: list[str]
    lines: list[int]
    images: list[Image]
    splits: list[str | None]
    labels: dict[str, list[str]]  # by each `data.label_column` that is possible


def list_files(root: Path, is_quiet: bool) -> tuple[dict[Parts, list[str]], list[Path]]:
    """The images by folder, and the files that may be tables of them."""
    images, rest = {}, []
    for folder, names in walk(root):
        if pictures := list(filter(is_image, names)):
            images[folder] = pictures
        rest += [(folder, name) for name in sorted(set(names).difference(pictures))]
    # A text file with an image's name is its caption, or its boxes.
    captions = {name.rpartition(".")[0] + LISTS[0] for names in images.values() for name in names} if rest else set()
    tables, others = [], []
    for folder, name in rest:
        if name.lower().endswith(TABLE_SUFFIXES) and name not in captions and not NOT_LABELS.search(name):
            tables.append(root.joinpath(*folder, name))
        else:
            others.append("/".join((*folder, name)))
    if others and not is_quiet:
        log.warning("%d files are not used, as they are neither images nor labels, such as %s", len(others), others[:5])
    return images, tables


def read_label_files(paths: list[Path], index: ImageIndex, layout: Layout, settings: SourceSettings) -> list[LabelFile]:
    files, unused = [], []
    for path in paths:
        home = Path(os.path.relpath(path, index.root)).parts[:-1]
        try:
            tables = read_tables(path, settings)
            # Several columns without a header, inside one class's folder, describe its images, as boxes do.
            is_inside_class = bool(home) and layout.is_class(home)
            tables = [table for table in tables if not (is_inside_class and table.header[2:3] == ["3"])]
            located = [file for table in tables if (file := _located(table, home, index, settings))]
        except DiscoError as error:
            if settings.labels != "folders":
                advice = "\nIf the folders are the classes, pass data.labels=folders." * layout.has_classes
                raise DiscoError(f"{error}{advice}") from None
            log.warning("Not used: %s", error)
            continue
        files += located
        unused += [] if located else [path.name]
    if unused:
        log.warning("%d files are not used, as they do not list the images, such as %s", len(unused), unused[:5])
    if settings.label_column and files and settings.labels != "folders" and not any(file.labels for file in files):
        raise DiscoError(
            f"data.label_column: {files[0].name} has no column {settings.label_column!r}, only {files[0].header}"
        )
    # What stands beside the labels in train.csv does not become the label where test.csv has nothing else.
    aside = {
        name
        for file in files
        if file.labels
        for name in file.header
        if name not in file.labels and not name.isdecimal()
    }
    return [
        replace(
            file,
            labels={
                name: cells
                for name, cells in file.labels.items()
                if name not in aside or len(files) == 1 or plain(name) in LABEL_NAMES
            },
        )
        for file in files
    ]


def _located(table: Table, home: Parts, index: ImageIndex, settings: SourceSettings) -> LabelFile | None:
    columns, path, name = Columns(table), table.path, os.path.relpath(table.path, index.root)
    written = columns.images(settings.image_column, lambda cell: bool(cell and index.find(cell, home, None)))
    if written is None:
        return None
    columns.check_shape()
    # The table's own name may give its split, or else that of a folder above it.
    above = [index.root.name] if index.root.name.lower() in SPLIT_NAMES and not index.splits else []
    own_split = next(filter(None, map(split_named, reversed([*above, *Path(name).parts]))), None)
    listed = columns.splits(settings.split_column, settings.label_column) or [None] * len(written)
    splits = [split or own_split for split in listed]
    labels = {} if settings.labels == "folders" else columns.labels(settings.label_column)
    if table.encoding_doubt and not all("".join(cells).isascii() for cells in (written, *labels.values())):
        raise DiscoError(table.encoding_doubt)
    # Where any row's folder exists, a namesake in another folder is another image.
    last_folders = {cell.replace("\\", "/").rpartition("/")[0].rpartition("/")[2] for cell in written}
    by_name = index.folder_names.isdisjoint(map(folded, last_folders))
    hints = next(iter(labels.values()), [""] * len(written))
    rows, images, missing = [], [], []
    for row, ((line, _), cell) in enumerate(zip(table.lines, written, strict=True)):
        match index.find(cell, home, splits[row], hints[row], by_name):
            case [image]:
                rows.append(row)
                images.append(image)
            case [first, second, *_]:
                both = " or ".join(repr("/".join((*folder, file))) for folder, file in (first, second))
                raise DiscoError(f"{path}, line {line}: {cell!r} could be {both}. Add its folder.")
            case _ if hints[row] not in NO_LABEL or not labels:
                missing.append(cell)
    if missing and labels and not rows:
        there = next((f" Those there have names such as {min(names)!r}." for names in index.images.values()), "")
        raise DiscoError(f"{path}: none of its images, such as {missing[0]!r}, is in {index.root} or below.{there}")
    if missing:
        log.warning("%s: %d rows name no image that exists, such as %s", path, len(missing), missing[:5])
    labels = {column: [cells[row] for row in rows] for column, cells in labels.items()}
    return LabelFile(
        name, table.header, [table.lines[row][0] for row in rows], images, [splits[row] for row in rows], labels
    )
