"""Images with a CSV of labels: find each row's file, and its split."""

import logging
import os
import re
import unicodedata
from collections import defaultdict
from pathlib import Path, PurePosixPath

from datasets import Dataset

from clip_disco.config.recipe import SourceSettings
from clip_disco.data.folders import SPLIT_NAMES, image_tables
from clip_disco.data.label_rows import LabelRow, read_label_rows
from clip_disco.data.walk import composed, images_below, subfolders
from clip_disco.errors import DiscoError

log = logging.getLogger(__name__)

LABEL_SUFFIXES = (".csv", ".tsv")
NO_LABEL = {"", "-1", "NA", "N/A", "n/a", "#N/A", "#DIV/0!", "#REF!", "#VALUE!", "NaN", "nan", "NULL", "null"}


def find_label_files(root: Path) -> list[Path]:
    """Those in `root`, and in its split folders."""
    folders = [root, *(folder for folder in subfolders(root) if folder.name.lower() in SPLIT_NAMES)]
    found = (path for folder in folders for path in folder.glob("[!.]*.[cCtT][sS][vV]"))
    return sorted(found)


def read_label_files(paths: list[Path], settings: SourceSettings) -> dict[str, Dataset]:
    """A table of paths and labels for each split. The order of the rows changes nothing."""
    named = [path for path in paths if _split_named_by(path)]
    if len(paths) > 1 and not named:
        raise DiscoError(f"{paths[0].parent} has several CSV files. Name the labels' one as data.source.")
    if unused := [path.name for path in paths if named and path not in named]:
        log.warning("Not used, as their names give no split: %s", ", ".join(unused))
    found: dict[str, tuple[str, str]] = {}  # image -> split and label
    for path in named or paths:
        for image, row, split in _located_rows(path, settings):
            if found.setdefault(image, (split, row.label)) != (split, row.label):
                raise DiscoError(f"{path}, line {row.line}: {row.image} is listed before with another label or split")
    if not found:
        raise DiscoError(f"{(named or paths)[0]}: no row has a label")
    labels = _class_names({label for _, label in found.values()})
    files: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for image in sorted(found, key=composed):
        split, label = found[image]
        files[split][labels[label]].append(image)
    return image_tables(files)


def check_agrees_with_folders(path: Path, classes: list[str], settings: SourceSettings) -> None:
    """A CSV beside what look like class folders may be the real labels, and the folders mere batches."""
    try:
        rows = read_label_rows(path, settings)
    except DiscoError:
        return  # it is some other table
    index, known = _ImageIndex(path.parent), set(classes)
    labels_in: dict[str, set[str]] = defaultdict(set)
    for row in rows:
        if row.label not in NO_LABEL and len(images := index.find(row.image, None)) == 1:
            labels_in[next((part for part in index.folders_of(images[0]) if part in known), "")].add(row.label)
    if mixed := [name for name, labels in labels_in.items() if name and len(labels) > 1]:
        raise DiscoError(
            f"{path} gives the images in the folder {mixed[0]} several labels. Use it with data.source={path}, "
            f"or move it away if the folders are the classes."
        )


class _ImageIndex:
    """Finds an image by any ending of its path, with or without its suffix and in any letter case."""

    def __init__(self, root: Path) -> None:
        self.root, self.by_name = root, defaultdict(list)
        self.images = list(images_below(root))
        for image in self.images:
            name = composed(image).replace("\\", "/").rpartition("/")[2].casefold()
            for key in (name, name.rpartition(".")[0]):
                self.by_name[key].append(image)

    def folders_of(self, image: str) -> tuple[str, ...]:
        return Path(composed(image.removeprefix(f"{self.root}{os.sep}"))).parts[:-1]

    def find(self, written: str, split: str | None) -> list[str]:
        posix = PurePosixPath(composed(written).replace("\\", "/"))
        if os.path.isfile(self.root / posix):  # noqa: PTH113 (Path's own raises on a name that is too long)
            return [str(self.root / posix)]
        candidates = self.by_name.get(posix.name.casefold(), [])
        # A path from another machine starts differently, so the longest shared ending decides.
        wanted = [part.casefold() for part in reversed(posix.parts[:-1])]

        def fit(image: str) -> tuple[int, bool]:
            folders = [part.casefold() for part in reversed(self.folders_of(image))]
            differing = (n for n, pair in enumerate(zip(folders, wanted, strict=False)) if pair[0] != pair[1])
            shared = next(differing, min(len(folders), len(wanted)))
            # With its folder named, a namesake in another folder is another image.
            return -1 if wanted and folders and not shared else shared, split in map(SPLIT_NAMES.get, folders)

        fits = list(map(fit, candidates))
        best = max(fits, default=None)
        return [image for image, found in zip(candidates, fits, strict=True) if found == best and found[0] >= 0]


def _split_named_by(path: Path) -> str | None:
    words = [*re.split(r"[^a-z]+", path.stem.lower()), path.parent.name.lower()]
    return next((SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES), None)


def _located_rows(path: Path, settings: SourceSettings) -> list[tuple[str, LabelRow, str]]:
    own_split = _split_named_by(path)
    rows = read_label_rows(path, settings, may_lack_labels=own_split == "test")
    index, located, missing = _ImageIndex(path.parent), [], []
    if unlabelled := [row.image for row in rows if row.label in NO_LABEL]:
        log.warning("%s: %d rows have no label and are not used, such as %s", path, len(unlabelled), unlabelled[:5])
    for row in rows:
        if row.label in NO_LABEL:
            continue
        split = (own_split or "train") if row.split is None else SPLIT_NAMES.get(row.split.lower())
        if split is None:
            raise DiscoError(f"{path}, line {row.line}: the split {row.split!r} should be train, validation or test")
        match index.find(row.image, split):
            case [image]:
                located.append((image, row, split))
            case []:
                missing.append(row.image)
            case [first, second, *_]:
                raise DiscoError(f"{path}, line {row.line}: {row.image} could be {first} or {second}. Add its folder.")
    if missing and not located:
        raise DiscoError(f"{path}: none of its images, such as {missing[0]!r}, is in {path.parent} or below")
    if missing:
        log.warning(
            "%s: %d rows name no image that exists and are not used, such as %s", path, len(missing), missing[:5]
        )
    if not own_split and (unlisted := len(index.images) - len(located) - len(unlabelled)) > 0:
        log.warning("%s has no row for %d images beside it, which are not used", path, unlisted)
    return located


def _class_names(labels: set[str]) -> dict[str, str]:
    """Label -> class. A slip of the keyboard must not become a class of its own."""
    # A column of whole numbers with one gap comes out of pandas as 1.0, 2.0, ...
    if all(re.fullmatch(r"\d+([.,]0+)?|\d(\.\d+)?[eE]\+0\d", label) for label in labels):
        numbers = {label: float(label.replace(",", ".")) for label in labels}
        if all(map(float.is_integer, numbers.values())) and not all(re.fullmatch("[0-9]+", label) for label in labels):
            return {label: str(int(number)) for label, number in numbers.items()}
    spellings: dict[str, str] = {}
    for label in sorted(labels):
        plain = " ".join(unicodedata.normalize("NFKC", label).strip("\0").split())
        # Single letters keep their case, as in a set of handwritten characters.
        if (other := spellings.setdefault(plain.casefold().rstrip(".") if len(plain) > 1 else plain, label)) != label:
            raise DiscoError(f"The labels {other!r} and {label!r} look like one class: spell them alike, or apart")
    return {label: label for label in labels}
