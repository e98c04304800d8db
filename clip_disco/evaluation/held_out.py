"""Find the images that a model may be measured on."""

import logging

from clip_disco.config.plan import HeldOutData
from clip_disco.config.recipe import SourceSettings
from clip_disco.data.labelled import LabelledImages
from clip_disco.data.roles import assign_roles, shuffled, source_digest
from clip_disco.data.sources import Source, open_source
from clip_disco.errors import DiscoError
from clip_disco.store import Manifest

log = logging.getLogger(__name__)


def held_out_images(manifest: Manifest, wanted: HeldOutData) -> LabelledImages:
    """Labelled by the set's class list, and never its training images unless `split` is `all`."""
    own = manifest.recipe.data
    given = wanted.model_dump(exclude={"split"}, exclude_none=True)
    inherited = {} if wanted.source else own.model_dump(include=set(SourceSettings.model_fields))
    try:
        source = open_source(SourceSettings(**(inherited | given)))
    except DiscoError as error:
        if wanted.source:
            raise
        raise DiscoError(f"The set's own data is gone. Say where it is with data.source=...\n{error}") from None

    is_own = source_digest(source) == manifest.data_digest
    if wanted.split == "all" and is_own and len(source.splits) == 1:
        raise DiscoError("data.split=all would measure the set on its own training images")
    if wanted.split != "all" and not is_own:
        if list(source.splits) == ["train"]:
            raise DiscoError(
                f"{source.location} has no test split, and is not the data that the set was trained on, "
                f"so its held-out images cannot be told from its training images. "
                f"If the set has seen none of them, pass data.split=all."
            )
        log.warning("%s is not the data that the set was trained on: taking its splits on trust", source.location)
    return _split(source, wanted).relabel(source.classes, manifest.classes)


def outside_images(wanted: HeldOutData, classes: list[str] | None) -> tuple[LabelledImages, list[str]]:
    """For a model that this package did not train: its images, and its `classes` or else the source's."""
    if not wanted.source:
        raise DiscoError("data.source: must be set, as there is no set to take it from")
    source = open_source(SourceSettings(**wanted.model_dump(exclude={"split"})))
    classes = classes or source.classes
    return _split(source, wanted).relabel(source.classes, classes), classes


def _split(source: Source, wanted: HeldOutData) -> LabelledImages:
    if wanted.split == "all" and len(source.splits) > 1:
        raise DiscoError(f"data.split=all is for a source without splits, but this has {list(source.splits)}")
    images = shuffled(*source.splits.values()) if wanted.split == "all" else getattr(assign_roles(source), wanted.split)
    if not len(images):
        raise DiscoError(
            f"{source.location} has no {wanted.split} images. Name others with data.source=FOLDER data.split=all."
        )
    return images
