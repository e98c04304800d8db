"""Find the files below a folder."""

import logging
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from PIL.Image import registered_extensions

from clip_disco.data.images import IMAGE_FORMATS

log = logging.getLogger(__name__)

IMAGE_SUFFIXES = {suffix for suffix, kind in registered_extensions().items() if kind in IMAGE_FORMATS}
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
CONTACT_SHEET = "contact_sheet.png"
OUR_FILES = {"set.json", "checkpoint.safetensors", "inspection.json", "results.html"}  # each marks an output folder

Parts = tuple[str, ...]


def is_image(path: str) -> bool:
    return path[path.rfind(".") :].lower() in IMAGE_SUFFIXES


def composed(name: str) -> str:
    """macOS stores accents apart from their letters; the same name must match on every system."""
    return unicodedata.normalize("NFC", name)


def words(name: str) -> list[str]:
    return [
        re.sub("^(train|test|val)(ing)?set$", r"\1", word.lower()) for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)
    ]


def split_named(name: str) -> str | None:
    """The one split that a name such as `seg_train`, `test1` or `trainLabels` speaks of."""
    splits = {SPLIT_NAMES[word] for word in words(name) if word in SPLIT_NAMES}
    return splits.pop() if len(splits) == 1 else None


def walk(root: Path) -> Iterator[tuple[Parts, list[str]]]:
    """Each folder, by its path from `root`, with the names of its files."""
    visited: set[tuple[Path, Path]] = set()

    def below(folder: Path, parts: Parts, scope: Path) -> Iterator[tuple[Parts, list[str]]]:
        if parts and not os.access(folder, os.R_OK | os.X_OK):
            log.warning("Not used, as it may not be read: %r", str(folder))
            return
        with os.scandir(folder) as found:
            entries = [entry for entry in found if _is_visible(entry.name)]
        names = [entry.name for entry in entries if not entry.is_dir()]
        if parts and OUR_FILES.intersection(names):
            log.warning("Not used, as it holds the output of a command: %r", str(folder))
            return
        yield parts, [name for name in names if name != CONTACT_SHEET]
        for child in sorted(Path(entry) for entry in entries if entry.is_dir()):
            target = child.resolve()
            # A link is a second name if it leads elsewhere in its own split, to the same place as another, or upwards.
            is_inside = target.is_relative_to(scope) and all(map(_is_visible, target.relative_to(scope).parts))
            if child.is_symlink() and (
                is_inside or (scope, target) in visited or folder.resolve().is_relative_to(target)
            ):
                log.warning("Not used, as it links to a folder that has another name here: %r", str(child))
            elif (scope, target) not in visited:
                visited.add((scope, target))
                yield from below(child, (*parts, child.name), target if child.name.lower() in SPLIT_NAMES else scope)

    return below(root, (), root.resolve())


def files_below(folder: Path) -> Iterator[str]:
    for parts, names in walk(folder):
        yield from map(f"{folder.joinpath(*parts)}{os.sep}".__add__, names)


def images_below(folder: Path) -> Iterator[str]:
    return filter(is_image, files_below(folder))


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "@eaDir")
