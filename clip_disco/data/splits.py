"""Divide a source into training, validation and test images. An image's contents alone decide its role."""

import logging
from dataclasses import dataclass

import numpy as np

from clip_disco.config.recipe import DataSettings
from clip_disco.data.labelled import LabelledImages
from clip_disco.data.seen import SeenImages
from clip_disco.data.sources import Source

log = logging.getLogger(__name__)

SMALLEST_DIVISIBLE_CLASS = 5


@dataclass(frozen=True)
class Splits:
    """Each is in a fixed shuffled order, so its first n images are a fair sample."""

    train: LabelledImages
    validation: LabelledImages
    test: LabelledImages


def divide(source: Source, data: DataSettings, pinned: SeenImages | None = None) -> Splits:
    """Images that are in `pinned` keep the role that they have there."""
    nothing = next(iter(source.splits.values())).first(0)
    train, validation, test = (source.splits.get(name, nothing) for name in ("train", "validation", "test"))
    if not len(train) or (len(validation) and len(test)):
        return Splits(shuffled(train), _by_contents(validation), _by_contents(test))
    held_out = max(validation, test, key=len)
    pool = _by_contents(held_out if len(held_out) else train)
    draws, both = (pool.keys() % 2**32) / 2**32, data.validation_share + data.test_share
    if len(held_out):
        tested = draws * both <= data.test_share
        tested |= data.test_share > 0 and not tested.any()  # a tiny split is better tested than validated on
        validates = ~tested
    else:
        # A class that is tiny, or would be left without a training image, gives up none.
        distinct = np.unique(np.stack([pool.labels.astype(np.uint64), pool.keys()]), axis=1)[0].astype(int)
        gives = (np.bincount(distinct) >= SMALLEST_DIVISIBLE_CLASS) & (np.bincount(pool.labels, draws >= both) > 0)
        tested, validates = (gives[pool.labels] & (draws < share) for share in (data.test_share, both))
        validates &= ~tested
    if pinned:
        trained, validated, was_tested = (pinned.has(pool, role) for role in ("train", "validation", "test"))
        is_new = ~(validated | was_tested | (trained & (not len(held_out))))
        tested, validates = was_tested | (is_new & tested), (validated & ~was_tested) | (is_new & validates)
    train = shuffled(train) if len(held_out) else pool.take(~tested & ~validates)
    return Splits(train, pool.take(validates), pool.take(tested))


def without_repeats(splits: Splits, earlier: SeenImages | None = None) -> Splits:
    """A file that has been trained on, now or `earlier`, is not held out, and one that is tested does not validate."""
    train, kept = splits.train, {}
    for role, images in (("validation", splits.validation), ("test", splits.test)):
        repeated = np.isin(images.keys(), train.keys()) | (earlier is not None and earlier.has(images, "train"))
        if repeated.any():
            message = (
                "%d of %d %s images are identical to training images and count as training images only, such as %s"
            )
            log.warning(message, repeated.sum(), len(images), role, images.take(repeated).first(3).paths())
        kept[role] = images.take(~repeated)
    if (tested := np.isin(kept["validation"].keys(), kept["test"].keys())).any():
        log.warning("%d validation images are identical to test images and count as test images only", tested.sum())
    pairs = np.unique(np.stack([train.keys(), train.labels.astype(np.uint64)]), axis=1)[0]
    if (torn := np.isin(train.keys(), pairs[1:][pairs[1:] == pairs[:-1]])).any():
        examples = _by_contents(train.take(torn)).first(4).paths()
        log.warning("%d training images are identical to one with another label, such as %s", torn.sum(), examples)
    return Splits(train, kept["validation"].take(~tested), kept["test"])


def limited(splits: Splits, data: DataSettings) -> Splits:
    limits = data.train_images, data.validation_images, data.test_images
    return Splits(*(images.first(most) for images, most in zip(vars(splits).values(), limits, strict=True)))


def place_in_class(labels: np.ndarray) -> np.ndarray:
    """How many earlier images have the same label."""
    sizes = np.bincount(labels)
    return np.argsort(np.argsort(labels, kind="stable")) - (sizes.cumsum() - sizes)[labels]


def shuffled(images: LabelledImages) -> LabelledImages:
    # NumPy promises that RandomState's stream never changes.
    return images.take(np.random.RandomState(0).permutation(len(images)))


def _by_contents(images: LabelledImages) -> LabelledImages:
    """The high half of a key gives the order, and the low half the role."""
    return images.take(np.argsort(images.keys(), kind="stable"))
