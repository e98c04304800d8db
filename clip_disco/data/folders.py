"""Folders of images, one folder for each class, with or without split folders above them."""

import logging
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from datasets import ClassLabel, Dataset, Features, Image, Value

from clip_disco.data.walk import composed, files_below, images_below, is_image, is_visible, subfolders
from clip_disco.errors import DiscoError

log = logging.getLogger(__name__)

SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "dev": "validation",
    "test": "test",
    "testing": "test",
}


def sort_classes(names: Iterable[str]) -> list[str]:
    names = sorted(set(names))
    return sorted(names, key=int) if all(name.isdecimal() for name in names) else names


def read_image_folders(root: Path) -> dict[str, Dataset]:
    found = {split: _class_files(folder) for split, folder in _split_folders(root).items()}
    if not any(found.values()):
        raise DiscoError(
            f"{root} has no images in class folders: expected {root / '<class>' / '<image>'}, or a CSV of labels"
        )
    return image_tables(found)


def image_tables(found: Mapping[str, Mapping[str, list[str]]]) -> dict[str, Dataset]:
    """Split -> class -> paths, as a table of paths and labels for each split. All splits share one class list."""
    classes = sort_classes(name for files in found.values() for name in files)
    trained = {name.casefold(): name for name in found.get("train", ())}
    for name in classes:
        if name.casefold() in trained and name not in found["train"]:
            raise DiscoError(f"The class {trained[name.casefold()]!r} is spelled {name!r} in another split: rename one")
    features = Features({"image": Value("string"), "label": ClassLabel(names=classes)})
    tables = {}
    for split, files in found.items():
        paths = [path for name in classes for path in files.get(name, [])]
        labels = [label for label, name in enumerate(classes) for _ in files.get(name, [])]
        table = Dataset.from_dict({"image": paths, "label": labels}, features)
        tables[split] = table.cast_column("image", Image(decode=False))
    return tables


def _split_folders(root: Path) -> dict[str, Path]:
    splits: dict[str, Path] = {}
    others = []
    for folder in subfolders(root):
        split = SPLIT_NAMES.get(folder.name.lower())
        # A folder named `train` that holds images itself is a class: trains, beside cars and buses.
        if split is None or not subfolders(folder):
            others.append(folder)
        elif split in splits:
            raise DiscoError(f"{splits[split]} and {folder} both name the {split} split: keep one")
        else:
            splits[split] = folder
    if not splits:
        _check_are_classes(others)
        return {"train": root}
    strays = [folder for folder in others if folder.name.lower() not in SPLIT_NAMES and _holds_images(folder)]
    if strays and len(splits) == 1:
        raise DiscoError(
            f"{next(iter(splits.values()))} looks like a split, but {strays[0]} beside it does not. "
            f"Keep only split folders, or only class folders, in {root}."
        )
    if others:
        log.warning("Not used, as they are not splits with class folders: %s", ", ".join(map(str, others)))
    return splits


def _check_are_classes(folders: list[Path]) -> None:
    """Splits taken for classes would train, without complaint, a classifier of train against test."""
    if folders and all(folder.name.lower() in SPLIT_NAMES for folder in folders):
        raise DiscoError(f"{folders[0]} has no class folders: expected {folders[0] / '<class>' / '<image>'}")
    nested = [folder.name for folder in folders if subfolders(folder)]
    trains, others = ([name for name in nested if re.search(words, name.lower())] for words in ("train", "test|val"))
    if trains and others and len(nested) == len(folders) <= 4:
        raise DiscoError(f"{trains[0]} and {others[0]} look like splits: name them train, validation and test")


def _holds_images(folder: Path) -> bool:
    return any(images_below(folder))


def _class_files(split: Path) -> dict[str, list[str]]:
    files: dict[str, list[str]] = {}
    unused = [str(path) for path in split.iterdir() if is_visible(path.name) and is_image(path.name)]
    for folder in subfolders(split):
        paths = sorted(files_below(folder), key=composed)
        unused += [path for path in paths if not is_image(path)]
        if images := [path for path in paths if is_image(path)]:
            files.setdefault(composed(folder.name), []).extend(images)
        else:
            unused.append(str(folder))
    if unused and files:
        log.warning(
            "%d paths are not used, as they are not images in a class folder, such as %s", len(unused), unused[:5]
        )
    return files
