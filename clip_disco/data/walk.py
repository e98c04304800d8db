"""Find the image files below a folder."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from PIL.Image import registered_extensions

from clip_disco.data.images import IMAGE_FORMATS

IMAGE_SUFFIXES = {suffix for suffix, kind in registered_extensions().items() if kind in IMAGE_FORMATS}


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def is_image(path: str) -> bool:
    return path[path.rfind(".") :].lower() in IMAGE_SUFFIXES


def composed(name: str) -> str:
    """macOS stores accents apart from their letters; the same name must match on every system."""
    return unicodedata.normalize("NFC", name)


def subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if is_visible(path.name) and path.is_dir())


def files_below(folder: Path) -> Iterator[str]:
    for parent, folders, names in os.walk(folder):
        folders[:] = filter(is_visible, folders)
        yield from (f"{parent}{os.sep}{name}" for name in names if is_visible(name))


def images_below(folder: Path) -> Iterator[str]:
    return filter(is_image, files_below(folder))
