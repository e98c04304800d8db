"""Give each image in a folder its label and its split, if the files can be read in exactly one way."""

import logging
import os
from pathlib import Path
from typing import NamedTuple

from clip_disco.config.recipe import SourceSettings
from clip_disco.data.columns import NO_LABEL, choose, class_names, same_classes
from clip_disco.data.folders import Layout, read_layout
from clip_disco.data.index import Image, ImageIndex
from clip_disco.data.label_files import LabelFile, list_files, read_label_files
from clip_disco.data.tables import TABLE_SUFFIXES
from clip_disco.data.walk import Parts
from clip_disco.errors import DiscoError

log = logging.getLogger(__name__)

FOLDERS = "the folders"

Files = dict[str, dict[str, str]]  # split -> path -> class


class Reading(NamedTuple):
    origin: str  # in words, for the user to check
    labels: dict[Image, str]

    def __str__(self) -> str:
        classes = sorted(set(self.labels.values()))
        return f"{len(classes)} class{'es' * (len(classes) != 1)} such as {classes[:5]}, from {self.origin}"


def read_folder(root: Path, settings: SourceSettings, table: Path | None = None) -> tuple[Files, str]:
    """The images, and where their labels came from. A named `table` is the only one read."""
    if settings.labels and settings.labels != "folders":
        table = root / Path(settings.labels).expanduser()
        if not table.is_file():
            raise DiscoError(f"data.labels should be `folders` or a label file, but there is no {table}")
    images, tables = list_files(root, is_quiet=table is not None)
    try:
        layout = read_layout(images, settings.class_level)
    except DiscoError:
        if not table:
            raise
        layout = Layout()  # anything may lie beside a label file
    if table or (settings.labels, settings.split_column) == ("folders", "none"):
        tables = [table] if table else []
    files = read_label_files(tables, ImageIndex(root, images, layout.splits), layout, settings) if tables else []

    readings = _readings(files, images, layout, settings, table) if files or not table else {}
    if len(readings) > 1:
        raise choose(f"{root} can be read in {len(readings)} ways.", readings)
    origin, labels = next(iter(readings.values()), Reading("", {}))
    unused = sorted((*at, name) for at in images for name in images[at] if (at, name) not in labels)
    # Doubts about the folders do not matter to a table that was named, or that labels every image.
    if layout.doubts and not settings.class_level and (origin.startswith(FOLDERS) or (unused and not table)):
        key = f"data.class_level={min(layout.readings, default=1)}"
        raise DiscoError(f"In {root}, {min(layout.doubts)}. Move or rename it or, if these are classes, pass {key}.")
    if not labels:
        raise _no_labels(root, files, images, layout, tables)

    if unused:
        examples = list(map("/".join, unused[:5]))
        log.warning("%d images have no label and are not used, such as %s", len(unused), examples)
    found, deciding = _by_split(root, labels, files, layout)
    return found, f"Labels come from {origin}." + f" Splits come from {deciding}." * bool(deciding)


def _by_split(root: Path, labels: dict[Image, str], files: list[LabelFile], layout: Layout) -> tuple[Files, str]:
    """A table's word on an image's split comes before its folder's. Also says which of the two decided."""
    listed: dict[Image, str] = {}
    for file in files:
        for line, image, split in zip(file.lines, file.images, file.splits, strict=True):
            if split and listed.setdefault(image, split) != split:
                raise DiscoError(
                    f"{file.name}, line {line}: {image[1]!r} is listed before, in the {listed[image]} split. "
                    f"Move one of the lists away, or name the one to use with data.labels."
                )
    found: Files = {}
    prefixes = {folder: os.path.normpath(root.joinpath(*folder)) + os.sep for folder in {image[0] for image in labels}}
    for image, label in labels.items():
        split = listed.get(image) or layout.splits.get(image[0], "train")
        found.setdefault(split, {})[prefixes[image[0]] + image[1]] = label
    by_folder = any(image not in listed and image[0] in layout.splits for image in labels)
    return found, " and ".join(["the tables"] * bool(listed) + [FOLDERS] * by_folder)


def _readings(
    files: list[LabelFile], images: dict[Parts, list[str]], layout: Layout, settings: SourceSettings, table: Path | None
) -> dict[str, Reading]:
    """Every way to label the images that the settings allow, by the keys that choose it."""
    folders = {
        f"data.class_level={level}": Reading(
            FOLDERS, {(at, name): classes[at] for at in classes for name in images[at]}
        )
        for level, classes in layout.readings.items()
    }
    if not (labelled := [file for file in files if not all(map(NO_LABEL.issuperset, file.labels.values()))]):
        if table:  # a list without labels still says which images to use
            wanted = {image for file in files for image in file.images}
            return {
                key: Reading(FOLDERS, {i: c for i, c in found.labels.items() if i in wanted})
                for key, found in folders.items()
            }
        return folders
    tables = _table_readings(labelled)
    if not layout.has_classes or (table and not settings.labels):
        return tables
    agreed = [both for listed in tables.values() for folder in folders.values() if (both := _agreed(folder, listed))]
    if agreed and all(both.labels == agreed[0].labels for both in agreed):
        # A column `site` that repeats the folders settles nothing beside a column `species` with classes of its own.
        others = (
            set(found.labels.values())
            for found in tables.values()
            if not any(_agreed(f, found) for f in folders.values())
        )
        if all(len(classes) < 2 or classes <= set(agreed[0].labels.values()) for classes in others):
            return {"": agreed[0]}
    if table or settings.label_column:
        return tables
    if len(tables) == len(labelled) == 1:
        tables = {f"data.labels={_file_of(labelled[0])}": tables.popitem()[1]}
    return tables | {"data.labels=folders" + f" {key}" * (len(folders) > 1): found for key, found in folders.items()}


def _table_readings(files: list[LabelFile]) -> dict[str, Reading]:
    """Tables that complement each other make one reading for each column. Those that disagree make one each."""
    readings: dict[str, Reading] = {}
    undecided = dict.fromkeys(column for file in files if len(file.labels) > 1 for column in file.labels)
    for column in undecided or list(files[0].labels):
        labels: dict[Image, str] = {}
        for file in files:
            own: dict[Image, str] = {}
            cells = file.labels.get(column, []) if undecided else next(iter(file.labels.values()))
            for line, image, label in zip(file.lines, file.images, cells, strict=False):
                if label not in NO_LABEL and own.setdefault(image, label) != label and not undecided:
                    raise DiscoError(
                        f"{file.name}, line {line}: {image[1]!r} is listed before, so it has several labels"
                    )
            if any(labels.setdefault(image, label) != label for image, label in own.items()):
                if len(set(map(_file_of, files))) == 1:
                    raise DiscoError(
                        f"The sheet {file.name} labels an image otherwise than a sheet before it: keep one"
                    )
                return {f"data.labels={_file_of(one)}": _table_readings([one]).popitem()[1] for one in files}
        if not undecided:
            classes = class_names(set(labels.values()))
            labels = {image: classes[label] for image, label in labels.items()}
        names = ", ".join(file.name for file in files[:5]) + " and more" * (len(files) > 5)
        readings[f"data.label_column={column}"] = Reading(f"the column {column!r} of {names}", labels)
    return readings


def _file_of(file: LabelFile) -> str:
    """A sheet's file is its workbook."""
    return file.name if file.name.lower().endswith(TABLE_SUFFIXES) else str(Path(file.name).parent)


def _agreed(folders: Reading, table: Reading) -> Reading | None:
    """The one reading of both, if they put the images into the same classes, in whatever words."""
    shared, classes = [image for image in table.labels if image in folders.labels], set(folders.labels.values())
    own, listed = [folders.labels[image] for image in shared], [table.labels[image] for image in shared]
    words = dict(zip(listed, own, strict=True))
    if not same_classes(own, listed) or any(label in classes and label != name for label, name in words.items()):
        return None
    labels = {image: words.get(label, label) for image, label in table.labels.items()}
    # The labels of a flat split beside class folders must be those classes, but for slips that a later check names.
    if 2 * sum(label in classes for label in labels.values()) <= len(labels):
        return None
    # Of two sets of names for all classes, the table's win where the folders' say nothing.
    prefers_table = len(words) == len(classes) and all(map(str.isdecimal, classes))
    renamed = dict(zip(own, listed, strict=True)) if prefers_table else {}
    labels = {image: renamed.get(label, label) for image, label in (folders.labels | labels).items()}
    return Reading(f"{FOLDERS} and {table.origin}", labels)


def _no_labels(
    root: Path, files: list[LabelFile], images: dict[Parts, list[str]], layout: Layout, tables: list[Path]
) -> DiscoError:
    if files:
        return DiscoError(f"{files[0].name}: no row has a label. Set data.label_column to one of {files[0].header}.")
    example = repr("/".join(max(images, default=())))
    cause = "It has no images in class folders"
    if layout.splits:
        cause = f"Its folders are splits, and {example} has no class folders"
    elif any(images):
        cause = f"Folders such as {example} only group files. If they are classes after all, pass data.class_level=1"
    advice = f"{tables[0].name} lists no images that are there" if tables else "No table lists the images"
    return DiscoError(
        f"No labels were found in {root}. {cause}. {advice}, as one with the columns `image,label` would."
    )
