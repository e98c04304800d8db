"""Find an image by any ending of its path, with or without its suffix and in any letter case."""

import os
from collections import defaultdict
from pathlib import Path

from clip_disco.data.walk import Parts, composed, is_image, split_named

Image = tuple[Parts, str]  # a folder below the root, and a file's name


class ImageIndex:
    def __init__(self, root: Path, images: dict[Parts, list[str]], splits: dict[Parts, str]) -> None:
        self.root, self.splits, self.splits_with_folders = root, splits, set(splits.values())
        self.images = {folder: set(names) for folder, names in images.items()}
        self.folded = {folder: tuple(map(folded, folder)) for folder in images}
        self.folder_names = {name for folder in self.folded.values() for name in folder}
        self.parents = {folder[:depth] for folder in images for depth in range(len(folder) + 1)}
        # By name under None, and also under its folder's, as thousands of classes may each have a `1.jpg`.
        self.by_name: dict[tuple[str | None, str], list[Image]] = defaultdict(list)
        for folder, names in images.items():
            for name in names:
                image, stem = (folder, name), _stem(folded(name))
                self.by_name[None, stem].append(image)
                self.by_name["".join(self.folded[folder][-1:]), stem].append(image)

    def find(self, written: str, home: Parts, split: str | None, label: str = "", by_name: bool = True) -> list[Image]:
        """The best fits. `home` is the table's folder. With `by_name`, the written folders need not be the image's."""
        *path, file = (
            (part for part in written.replace("\\", "/").split("/") if part != ".") if written != "." else [""]
        )
        # A path from another machine starts differently, so the longest ending decides.
        for start in range(max(1, len(path))):
            if file in self.images.get(folder := (*home, *path[start:]), ()):
                return [(folder, file)]
        if path and is_image(file) and os.path.isfile(found := os.path.join(self.root, *home, "/".join([*path, file]))):  # noqa: PTH113, PTH118 (Path raises on a name that is too long)
            return [(Path(os.path.relpath(found, self.root)).parts[:-1], file)]

        folders, name = list(map(folded, filter(None, path))), folded(file)
        split = next((split_named(part) for part in folders[::-1] if self._is_split(part)), split)
        # A table speaks of the images below it, unless it has a folder to itself.
        scope = home if home in self.parents else ()
        for last in (folders[-1] if folders else folded(label) or None, None if by_name or not folders else ""):
            fits = {
                image: self._fit(image, folders, name, split)
                for image in self.by_name.get((last, _stem(name)), ())
                if image[0][: len(scope)] == scope
                and (not is_image(name) or folded(image[1]).endswith(name[name.rfind(".") :]))
                # A row whose file is missing must not take a namesake from another split.
                and (split not in self.splits_with_folders or self.splits.get(image[0], split) == split)
            }
            if best := max(fits.values(), default=None):
                return [image for image, fit in fits.items() if fit == best]
        return []

    def _is_split(self, folder: str) -> bool:
        return folder in self.folder_names and split_named(folder) in self.splits_with_folders

    def _fit(self, image: Image, folders: list[str], name: str, split: str | None) -> tuple[int, bool, bool]:
        own, own_name = self.folded[image[0]], folded(image[1])
        pairs = enumerate(zip(reversed(own), reversed(folders), strict=False))
        shared = next((n for n, (first, second) in pairs if first != second), min(len(own), len(folders)))
        # Validation rows without a folder of their own are drawn from the training images.
        usual = split if split is None or split in self.splits_with_folders else "train"
        return shared, name in (own_name, own_name.rpartition(".")[0]), self.splits.get(image[0], "") == usual


def folded(name: str) -> str:
    return composed(name).casefold()


def _stem(name: str) -> str:
    """Spreadsheets drop the zeros in front of a number."""
    stem = name.rpartition(".")[0] if is_image(name) else name.removesuffix(".0")
    return (stem.lstrip("0") or "0") if stem.isdecimal() else stem
