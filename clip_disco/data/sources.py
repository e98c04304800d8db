"""Open a Hub data set, a Parquet folder, an image folder, a CSV of labels or the bundled digits as labelled splits."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path

import datasets
import numpy as np
import PIL.Image
from datasets import ClassLabel, Dataset, Image

from clip_disco.config.recipe import SourceSettings
from clip_disco.data.class_names import imagenet_synsets_for
from clip_disco.data.folders import SPLIT_NAMES, read_image_folders, sort_classes
from clip_disco.data.label_files import LABEL_SUFFIXES, check_agrees_with_folders, find_label_files, read_label_files
from clip_disco.data.labelled import LabelledImages
from clip_disco.errors import DiscoError

log = logging.getLogger(__name__)

DIGITS = "sklearn:digits"
HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")


@dataclass(frozen=True)
class Source:
    location: str  # as `data.source`, with a folder made absolute
    classes: list[str]
    splits: dict[str, LabelledImages]  # those of train, validation and test that have labelled images


def open_source(settings: SourceSettings) -> Source:
    location = settings.source
    folder = Path(location).expanduser()
    if location == DIGITS:
        tables = {"train": _digits()}
    elif folder.is_dir():
        folder = folder.resolve()
        location = str(folder)
        tables = _read_parquet(folder, settings) if _holds_parquet(folder) else _read_images(folder, settings)
    elif folder.is_file() and folder.suffix.lower() in LABEL_SUFFIXES:
        location = str(folder.parent.resolve() / folder.name)
        tables = read_label_files([Path(location)], settings)
    elif folder.exists():
        raise DiscoError(f"data.source: {location} is a file; name a CSV of labels, or the folder that holds the data")
    elif HUB_NAME.fullmatch(location):
        tables = _read_hub(settings)
    else:
        raise DiscoError(f"data.source: there is no folder {location}")
    classes, splits = _label_splits(_known_splits(tables), settings)
    if not splits:
        raise DiscoError(f"data.source: {location} has no labelled images")
    return Source(location, imagenet_synsets_for(classes) or classes, splits)


def _read_images(folder: Path, settings: SourceSettings) -> dict[str, Dataset]:
    """Class folders or, where there are none, the CSV files beside the images."""
    label_files = find_label_files(folder)
    try:
        tables = read_image_folders(folder)
    except DiscoError:
        if not label_files:
            raise
        return read_label_files(label_files, settings)
    classes = next(iter(tables.values())).features["label"].names
    if label_files and len(classes) == 1:  # such as images/ beside labels.csv
        return read_label_files(label_files, settings)
    for path in label_files:
        check_agrees_with_folders(path, classes, settings)
    return tables


def _digits() -> Dataset:
    from sklearn.datasets import load_digits  # slow to import, and only the quickstart needs it

    digits = load_digits()
    images = [PIL.Image.fromarray((grid * 255 / 16).round().astype(np.uint8)) for grid in digits.images]
    return Dataset.from_dict({"image": images, "label": digits.target})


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
        return dict(datasets.load_dataset(name, settings.subset))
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
    if table.column_names == ["image", "label"] and len(typed) == 1:
        return typed[0]  # as made from folders or a CSV, whose own columns `chosen` names
    candidates = [chosen] if chosen else [name for name in table.column_names if name.lower() in usual] or typed
    if len(candidates) != 1 or candidates[0] not in table.column_names:
        raise DiscoError(f"Set data.{key} to one of the data's columns: {table.column_names}")
    return candidates[0]


def _label_splits(tables: dict[str, Dataset], settings: SourceSettings) -> tuple[list[str], dict[str, LabelledImages]]:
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
    return classes, splits


def _read_labels(tables: dict[str, Dataset], column: str) -> tuple[list[str], dict[str, np.ndarray]]:
    """The class list, and for each split an index into it, or -1 where a row has no label."""
    feature = next(iter(tables.values())).features[column]
    values = {split: table.data.column(column) for split, table in tables.items()}
    if isinstance(feature, ClassLabel):
        return feature.names, {split: found.fill_null(-1).to_numpy() for split, found in values.items()}
    if not re.fullmatch(r"u?int\d+|(large_)?string|bool", str(getattr(feature, "dtype", ""))):
        raise DiscoError(f"data.label_column: `{column}` should hold one whole number or name for each image")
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
