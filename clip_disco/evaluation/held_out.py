"""Find the images that a model may be measured on."""

import logging

from clip_disco.config.recipe import DataSettings, SourceSettings
from clip_disco.config.study import HeldOutData
from clip_disco.data.labelled import LabelledImages
from clip_disco.data.seen import SeenImages
from clip_disco.data.sources import Source, open_source
from clip_disco.data.splits import Splits, divide, shuffled, without_repeats
from clip_disco.errors import DiscoError
from clip_disco.store import Manifest
from clip_disco.training.earlier_sets import divide_by_order, find_own, seen_by

log = logging.getLogger(__name__)

SOURCE_KEYS = set(SourceSettings.model_fields)


def held_out_images(manifest: Manifest, wanted: HeldOutData) -> LabelledImages:
    """Labelled by the set's class list, and never its training images."""
    inherited = {} if wanted.source else manifest.recipe.data.model_dump(include=SOURCE_KEYS)
    settings = SourceSettings(**(inherited | wanted.model_dump(include=SOURCE_KEYS, exclude_none=True)))
    try:
        source, is_own = (open_source(settings), False) if manifest.seen else find_own(settings, manifest.data_digest)
    except DiscoError as error:
        if wanted.source:
            raise
        raise DiscoError(f"The set's own data is gone. Say where it is with data.source=...\n{error}") from None

    unseen = wanted.model_dump().get("unseen", False)
    if wanted.split == "all":
        images = _whole(source)
        if is_own:
            images = _untrained(seen_by(manifest, source), images)
        else:
            images = without_training_images(manifest, images, unseen)
        if not len(images):
            raise DiscoError("data.split=all would measure the set on nothing but its own training images")
    elif is_own:
        images = getattr(divide_by_order(source), wanted.split)
    elif manifest.seen:
        images = _recorded_role(source, manifest.recipe.data, manifest.seen, wanted.split)
    else:
        if list(source.splits) == ["train"]:
            raise _unknown_images(source)
        images = getattr(divide_by_order(source), wanted.split)
        if unseen or not (seen := seen_by(manifest, allow_changed=True)):
            log.warning("%s is not the data that the set was trained on: taking its splits on trust", source.location)
        else:
            images = _untrained(seen, images)
    return _not_empty(images, source, wanted).relabel(source.classes, manifest.classes)


def without_training_images(manifest: Manifest, images: LabelledImages, unseen: bool = False) -> LabelledImages:
    """Leave out each file that the set trained on, under whatever name, and say so.

    A set of format 1 or 2 needs its own data for that, unless the user vouches that the images are `unseen`.
    """
    if unseen and not manifest.seen:
        return images
    if not (seen := seen_by(manifest)):
        raise DiscoError(
            f"This set has no record of its training images, and its data at {manifest.recipe.data.source} is gone or "
            f"has changed. If the set has seen none of these images, pass data.unseen=true."
        )
    return _untrained(seen, images)


def outside_images(wanted: HeldOutData, classes: list[str] | None) -> tuple[LabelledImages, list[str]]:
    """For a model that this package did not train: its images, and its `classes` or else the source's."""
    if not wanted.source:
        raise DiscoError("data.source: must be set, as there is no set to take it from")
    settings = DataSettings(**wanted.model_dump(include=set(DataSettings.model_fields), exclude_none=True))
    source = open_source(settings)
    images = _whole(source) if wanted.split == "all" else getattr(divide(source, settings), wanted.split)
    classes = classes or source.classes
    return _not_empty(images, source, wanted).relabel(source.classes, classes), classes


def _recorded_role(source: Source, data: DataSettings, seen: SeenImages, role: str) -> LabelledImages:
    splits = divide(source, data, seen if seen.pinned else None)
    images = getattr(without_repeats(Splits(splits.train.first(0), splits.validation, splits.test), seen), role)
    if list(source.splits) != ["train"]:
        return images
    # A file that the set has never met may be a training image that was edited or saved again.
    known = seen.has(images, role)
    if not known.any() and not seen.has(splits.train, "train").any():
        raise _unknown_images(source)
    if not known.all():
        log.info("%d images that are newer than the set are not used", (~known).sum())
    return images.take(known)


def _untrained(seen: SeenImages | None, images: LabelledImages) -> LabelledImages:
    assert seen
    if (trained := seen.has(images, "train")).any():
        log.warning("%d of %d images are the set's own training images, and are left out", trained.sum(), len(images))
    return images.take(~trained)


def _unknown_images(source: Source) -> DiscoError:
    return DiscoError(
        f"{source.location} has no test split, and is not the data that the set was trained on, "
        f"so its held-out images cannot be told from its training images. "
        f"If the set has seen none of them, pass data.split=all."
    )


def _whole(source: Source) -> LabelledImages:
    if len(source.splits) > 1:
        raise DiscoError(f"data.split=all is for a source without splits, but this has {list(source.splits)}")
    return shuffled(*source.splits.values())


def _not_empty(images: LabelledImages, source: Source, wanted: HeldOutData) -> LabelledImages:
    if not len(images):
        raise DiscoError(
            f"{source.location} has no {wanted.split} images. Name others with data.source=FOLDER data.split=all."
        )
    return images
