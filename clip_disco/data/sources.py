"""Open a Hub data set, a Parquet folder, an image folder, a label file or the bundled digits as labelled splits."""

import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
from datasets import ClassLabel, Dataset, Features, Image

from clip_disco.config.recipe import SourceSettings
from clip_disco.data.class_names import imagenet_synsets_for
from clip_disco.data.labelled import LabelledImages
from clip_disco.data.readings import read_folder
from clip_disco.data.tables import TABLE_SUFFIXES
from clip_disco.data.walk import SPLIT_NAMES, composed
from clip_disco.errors import DiscoError
from clip_disco.terminal import printable

log = logging.getLogger(__name__)

DIGITS = "sklearn:digits"
NOT_UTF8 = re.compile("[\udc80-\udcff]")  # how Python holds the other bytes of a file name
HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")


@dataclass(frozen=True)
class Source:
    location: str  # as `data.source`, with a folder made absolute
    classes: list[str]
    splits: dict[str, LabelledImages]  # those of train, validation and test that have labelled images
    origin: str = ""  # where the labels and splits came from, in sentences


def open_source(settings: SourceSettings) -> Source:
    location = settings.source
    path = Path(location).expanduser()
    if location == DIGITS:
        return _from_tables(location, {"train": _digits()}, settings)
    if path.is_dir():
        path = path.resolve()
        if _holds_parquet(path):
            return _from_tables(str(path), _read_parquet(path, settings), settings)
        return from_files(str(path), *read_folder(path, settings))
    if path.is_file() and path.suffix.lower() in TABLE_SUFFIXES:
        path = path.parent.resolve() / path.name
        return from_files(str(path), *read_folder(path.parent, settings, path))
    if path.exists():
        raise DiscoError(
            f"data.source: {location} is a file; name a table of labels, or the folder that holds the data"
        )
    if not HUB_NAME.fullmatch(location):
        raise DiscoError(f"data.source: there is no folder {location}")
    return _from_tables(location, _read_hub(settings), settings)


def sort_classes(names: Iterable[str]) -> list[str]:
    names = sorted(set(names))
    return sorted(names, key=int) if all(name.isdecimal() for name in names) else names


def from_files(location: str, found: dict[str, dict[str, str]], origin: str) -> Source:
    """From split -> path -> class. Rows are in the order of their classes and paths, whatever the layout."""
    classes = sort_classes(name for files in found.values() for name in files.values())
    trained = set(found.get("train", {}).values())
    spellings = {name.casefold(): name for name in trained}
    for name in (location, *classes):
        if NOT_UTF8.search(name):
            raise DiscoError(f"The name {printable(name)} is not in UTF-8, so its letters are unknown: rename it")
        if name.casefold() in spellings and name not in trained:
            raise DiscoError(
                f"The class {spellings[name.casefold()]!r} is spelled {name!r} in another split: rename one"
            )
    index, splits = {name: label for label, name in enumerate(classes)}, {}
    for split, files in found.items():
        rows = sorted((index[name], composed(path), path) for path, name in files.items())
        table = table_of_files([path for _, _, path in rows], split)
        splits[split] = LabelledImages(table, np.arange(len(rows)), np.array([row[0] for row in rows]))
    return Source(location, classes, splits, origin)


def table_of_files(paths: list[str], name: str) -> Dataset:
    # Arrow holds only UTF-8, so the few files with other names go in whole.
    odd = {path: Path(path).read_bytes() for path in filter(NOT_UTF8.search, paths)}
    contents, names = list(map(odd.get, paths)), [printable(path) if path in odd else path for path in paths]
    images = pa.StructArray.from_arrays([pa.array(contents, pa.binary()), pa.array(names)], ["bytes", "path"])
    info = datasets.DatasetInfo(features=Features({"image": Image(decode=False)}))
    return Dataset(pa.table({"image": images}), info, fingerprint=name)


def _digits() -> Dataset:
    from sklearn.datasets import load_digits  # slow to import, and only the quickstart needs it

    digits = load_digits()
    # As PGM files, whose bytes, and so whose roles, depend on no encoder's version.
    files = [b"P5 8 8 255\n" + (grid * 255 / 16).round().astype(np.uint8).tobytes() for grid in digits.images]
    return Dataset.from_dict({"image": files, "label": digits.target})


def _holds_parquet(folder: Path) -> bool:
    patterns = ["*.parquet", *(f"{name}/*.parquet" for name in ("data", *SPLIT_NAMES))]
    return any(next(folder.glob(pattern), None) for pattern in patterns)


def _read_parquet(folder: Path, settings: SourceSettings) -> dict[str, Dataset]:
    try:
        return dict(datasets.load_dataset(str(folder), settings.subset))
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        raise DiscoError(f"Cannot read the Parquet files in {folder}: {error.__cause__ or error}") from None


def _read_hub(settings: SourceSettings) -> dict[str, Dataset]:
    name = settings.source
    try:
        return dict(datasets.load_dataset(name, settings.subset, revision=settings.revision))
    except Exception as error:  # the Hub client passes on the errors of its HTTP library
        raise DiscoError(
            f"data.source: there is no folder {name}, and it did not load from the Hugging Face Hub: {error}\n"
            f"A gated data set, as ImageNet-1k is, needs its access terms accepted at "
            f"https://huggingface.co/datasets/{name} and then `hf auth login`. "
            f"To use images that you already have, set data.source to their folder."
        ) from None


def _known_splits(tables: dict[str, Dataset]) -> dict[str, Dataset]:
    known: dict[str, Dataset] = {}
    for name, table in tables.items():
        split = SPLIT_NAMES.get(str(name).lower())
        if split is None or split in known:
            log.warning("The split %r is not used", str(name))
        else:
            known[split] = table
    if not known:
        raise DiscoError(f"data.source has no train, validation or test split, only {list(map(str, tables))}")
    return known


def _pick_column(table: Dataset, key: str, chosen: str | None, kind: type, usual: tuple[str, ...]) -> str:
    typed = [name for name, feature in table.features.items() if isinstance(feature, kind)]
    candidates = [chosen] if chosen else [name for name in table.column_names if name.lower() in usual] or typed
    if len(candidates) != 1 or candidates[0] not in table.column_names:
        raise DiscoError(f"Set data.{key} to one of the data's columns: {table.column_names}")
    return candidates[0]


def _from_tables(location: str, tables: dict[str, Dataset], settings: SourceSettings) -> Source:
    tables = _known_splits(tables)
    first = tables.get("train", next(iter(tables.values())))
    image = _pick_column(first, "image_column", settings.image_column, Image, ("image", "img"))
    label = _pick_column(first, "label_column", settings.label_column, ClassLabel, ("label", "labels"))
    classes, labels = _read_labels(tables, label)
    splits = {}
    for split, table in tables.items():
        rows = np.flatnonzero(labels[split] >= 0)
        if len(rows) < len(table):
            log.warning("%d of %d %s rows have no label and are not used", len(table) - len(rows), len(table), split)
        if len(rows):
            splits[split] = LabelledImages(_undecoded(table, image), rows, labels[split][rows])
    if not splits:
        raise DiscoError(f"data.source: {location} has no labelled images")
    origin, column = f"Labels come from the column {label!r}.", settings.split_column or "split"
    if len(splits) == 1 and column in first.column_names and settings.split_column != "none":
        (whole,), cells = splits.values(), first.data.column(column).cast("string").to_pylist()
        names = np.array([SPLIT_NAMES.get(str(cell).lower(), "") for cell in cells])[whole.rows]
        if "" in names:
            raise DiscoError(
                f"The column {column!r} should hold train, validation or test. data.split_column=none passes over it."
            )
        splits = {str(name): whole.take(names == name) for name in np.unique(names)}
        origin += f" Splits come from the column {column!r}."
    return Source(location, imagenet_synsets_for(classes) or classes, splits, origin)


def _read_labels(tables: dict[str, Dataset], column: str) -> tuple[list[str], dict[str, np.ndarray]]:
    """The class list, and for each split an index into it, or -1 where a row has no label."""
    feature = next(iter(tables.values())).features[column]
    values = {split: table.data.column(column) for split, table in tables.items()}
    if isinstance(feature, ClassLabel):
        return feature.names, {split: found.fill_null(-1).to_numpy() for split, found in values.items()}
    if not re.fullmatch(r"u?int\d+|(large_)?string|bool", str(getattr(feature, "dtype", ""))):
        raise DiscoError(f"data.label_column: `{column}` should hold one whole number or name, and not several labels")
    names = {split: found.cast("string").to_pylist() for split, found in values.items()}
    classes = sort_classes(name for found in names.values() for name in found if name not in (None, "", "-1"))
    index = {name: label for label, name in enumerate(classes)}
    return classes, {split: np.array([index.get(name, -1) for name in found]) for split, found in names.items()}


def _undecoded(table: Dataset, column: str) -> Dataset:
    try:
        images = table.select_columns([column]).cast_column(column, Image(decode=False))
    except (TypeError, ValueError, NotImplementedError) as error:
        raise DiscoError(f"data.image_column: `{column}` does not hold images: {error}") from None
    return images if column == "image" else images.rename_column(column, "image")
