"""Find the images of a set of format 1 or 2, which has no record of them: their order decided their roles."""

import hashlib
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np

from clip_disco.config.recipe import SourceSettings
from clip_disco.data.seen import SeenImages
from clip_disco.data.sources import Source, from_files, open_source
from clip_disco.data.splits import Splits, place_in_class, shuffled
from clip_disco.data.walk import composed
from clip_disco.errors import DiscoError
from clip_disco.store import Manifest

# Those releases took Windows-1252 for granted, and passed over a table beside class folders.
EARLIER_READINGS: tuple[dict[str, str], ...] = (
    {},
    {"encoding": "cp1252"},
    {"split_column": "none"},
    {"labels": "folders", "split_column": "none"},
)
SEARCHED_PATHS = 400_000  # in all tries together, when looking for the files that were added since


def seen_by(manifest: Manifest, own: Source | None = None, allow_changed: bool = False) -> SeenImages | None:
    """The set's record of its images, or one worked out from its `own` source. None, if that is gone or changed."""
    if manifest.seen:
        return manifest.seen
    is_exact, data = True, manifest.recipe.data
    if not own:
        try:
            own, is_exact = find_own(data, manifest.data_digest)
        except DiscoError:
            return None
    if not (is_exact or allow_changed):
        return None
    splits = divide_by_order(own)
    # Where the data has changed, any image outside a held-out split counts as trained on.
    train = splits.train.first(data.train_images) if is_exact else own.splits.get("train", splits.train)
    fresh = {
        role: images.take(~np.isin(images.keys(), train.keys()))
        for role, images in (("validation", splits.validation), ("test", splits.test))
    }
    return SeenImages.of({"train": train, **fresh}, pinned=True)


def find_own(settings: SourceSettings, digest: str, allow_added: bool = True) -> tuple[Source, bool]:
    """The source as it was when it had that `digest`, and True. Failing that, as it is now, and False."""
    current: Source | DiscoError | None = None
    for change in EARLIER_READINGS if Path(settings.source).expanduser().exists() else EARLIER_READINGS[:1]:
        try:
            source = open_source(settings.model_copy(update=change))
        except DiscoError as error:
            current = current or error
            continue
        for state in _earlier_states(source, allow_added):
            if order_digest(state) == digest:
                return state, True
        current = current or source
        if "column" not in source.origin and "tables" not in source.origin:
            break  # without a table, the other readings are the same
    if not isinstance(current, Source):
        raise DiscoError(str(current))
    return current, False


def _earlier_states(source: Source, allow_added: bool) -> Iterator[Source]:
    yield source
    found = {
        split: {path: source.classes[label] for path, label in zip(images.paths(), images.labels, strict=True)}
        for split, images in source.splits.items()
    }
    paths = [path for files in found.values() for path in files]
    if not all(map(os.path.isabs, paths)):
        return

    def without(dropped: set[str], layout: dict[str, dict[str, str]]) -> Source:
        kept = {split: {p: name for p, name in files.items() if p not in dropped} for split, files in layout.items()}
        return from_files(source.location, {split: files for split, files in kept.items() if files}, source.origin)

    # Those releases read neither HEIC photos nor linked subfolders, and took no splits from folders beside a table.
    is_linked = cache(lambda folder: os.path.realpath(folder) != folder)
    photos = {path for path in paths if path.lower().endswith((".heic", ".heif", ".hif"))}
    linked = {path for path in paths if is_linked(path.rpartition(os.sep)[0])}
    unsplit = {"train": {path: name for files in found.values() for path, name in files.items()}}
    for dropped in dict.fromkeys(map(frozenset, (photos, photos | linked))):
        yield from (without(set(dropped), layout) for layout in (found, unsplit))
    if allow_added:
        # Added files are the newest, and the longer the pause before some, the likelier that they came after the set.
        times = {path: Path(path).stat().st_ctime_ns for path in set(paths) - photos if Path(path).exists()}
        newest = sorted(times, key=times.__getitem__, reverse=True)
        counts = sorted(range(1, len(newest)), key=lambda count: times[newest[count]] - times[newest[count - 1]])
        for count in counts[: min(max(2, SEARCHED_PATHS // len(paths)), 100)]:
            yield without(photos.union(newest[:count]), found)


def order_digest(source: Source) -> str:
    """Changes when images are added, removed or relabelled, which could move others between roles."""
    digest = hashlib.sha256()
    for name, split in sorted(source.splits.items()):
        digest.update(name.encode() + split.rows.astype("<i8").tobytes() + split.labels.astype("<i8").tobytes())
        for chunk in split.table.data.column("image").chunks:
            for path in chunk.field("path").drop_null().to_pylist():
                digest.update(composed(path.replace("\\", "/").rpartition("/")[2]).encode())
    return digest.hexdigest()


def divide_by_order(source: Source) -> Splits:
    splits = {name: shuffled(split) for name, split in source.splits.items()}
    nothing = next(iter(splits.values())).first(0)
    train = splits.pop("train", nothing)
    if len(splits) == 2 or not len(train):
        return Splits(train, splits.get("validation", nothing), splits.get("test", nothing))
    if splits:
        (held_out,) = splits.values()
        # Dealt in turn in class order: each class is halved, and classes of one image alternate.
        validates = np.argsort(np.argsort(held_out.labels, kind="stable")) % 2 == 1
        return Splits(train, held_out.take(validates), held_out.take(~validates))
    sizes, place = np.bincount(train.labels), place_in_class(train.labels)
    share = np.where(sizes >= 5, np.maximum(sizes // 10, 1), 0)[train.labels]
    tested, trained = place < share, place >= 2 * share
    return Splits(train.take(trained), train.take(~tested & ~trained), train.take(tested))
