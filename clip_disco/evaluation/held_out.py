"""Find the images that a saved set may be measured on."""

import logging

from clip_disco.config.plan import HeldOutData
from clip_disco.config.recipe import SourceSettings
from clip_disco.data.labelled import LabelledImages
from clip_disco.data.roles import assign_roles, shuffled, source_digest
from clip_disco.data.sources import open_source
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

    if wanted.split == "all":
        if len(source.splits) > 1:
            raise DiscoError(f"data.split=all is for a source without splits, but this has {list(source.splits)}")
        if source_digest(source) == manifest.data_digest:
            raise DiscoError("data.split=all would measure the set on its own training images")
        images = shuffled(*source.splits.values())
    else:
        if source_digest(source) != manifest.data_digest:
            if list(source.splits) == ["train"]:
                raise DiscoError(
                    f"{source.location} has no test split, and is not the data that the set was trained on, "
                    f"so its held-out images cannot be told from its training images. "
                    f"If the set has seen none of them, pass data.split=all."
                )
            log.warning("%s is not the data that the set was trained on: taking its splits on trust", source.location)
        images = getattr(assign_roles(source), wanted.split)
    if not len(images):
        raise DiscoError(
            f"{source.location} has no {wanted.split} images. Name others with data.source=FOLDER data.split=all."
        )
    return images.relabel(source.classes, manifest.classes)
