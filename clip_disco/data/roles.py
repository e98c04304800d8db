"""Divide a source into training, validation and test images, by a rule that no seed or setting changes."""

import hashlib
from dataclasses import dataclass

import numpy as np

from clip_disco.data.labelled import LabelledImages
from clip_disco.data.sources import Source

HELD_OUT_SHARE = 10  # without a held-out split, one image in this many validates, and one is tested
SMALLEST_DIVISIBLE_CLASS = 5


@dataclass(frozen=True)
class Roles:
    """Each role is in a fixed shuffled order, so its first n images are a fair sample."""

    train: LabelledImages
    validation: LabelledImages
    test: LabelledImages


def assign_roles(source: Source) -> Roles:
    splits = {name: shuffled(split) for name, split in source.splits.items()}
    nothing = next(iter(splits.values())).first(0)
    train = splits.pop("train", nothing)
    if len(splits) == 2 or not len(train):
        return Roles(train, splits.get("validation", nothing), splits.get("test", nothing))
    if splits:
        (held_out,) = splits.values()
        # Dealt in turn in class order: each class is halved, and classes of one image alternate.
        validates = _rank_by_class(held_out.labels) % 2 == 1
        return Roles(train, held_out.take(validates), held_out.take(~validates))
    sizes = np.bincount(train.labels)
    place = place_in_class(train.labels)
    share = np.where(sizes >= SMALLEST_DIVISIBLE_CLASS, np.maximum(sizes // HELD_OUT_SHARE, 1), 0)[train.labels]
    tested, trained = place < share, place >= 2 * share
    return Roles(train.take(trained), train.take(~tested & ~trained), train.take(tested))


def source_digest(source: Source) -> str:
    """Changes when images are added, removed or relabelled, which can move others between roles."""
    digest = hashlib.sha256()
    for name, split in sorted(source.splits.items()):
        digest.update(name.encode() + split.rows.astype("<i8").tobytes() + split.labels.astype("<i8").tobytes())
        for file_name in split.file_names():
            digest.update(file_name.encode())
    return digest.hexdigest()


def place_in_class(labels: np.ndarray) -> np.ndarray:
    """How many earlier images have the same label."""
    sizes = np.bincount(labels)
    return _rank_by_class(labels) - (sizes.cumsum() - sizes)[labels]


def shuffled(images: LabelledImages) -> LabelledImages:
    # NumPy promises that RandomState's stream never changes, so a saved set keeps its test images.
    return images.take(np.random.RandomState(0).permutation(len(images)))


def _rank_by_class(labels: np.ndarray) -> np.ndarray:
    return np.argsort(np.argsort(labels, kind="stable"))
