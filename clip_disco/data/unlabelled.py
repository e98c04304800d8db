"""Images without labels, which hardening can train on."""

from pathlib import Path

import numpy as np
from datasets import concatenate_datasets

from clip_disco.data.labelled import LabelledImages
from clip_disco.data.sources import table_of_files
from clip_disco.data.walk import composed, images_below
from clip_disco.errors import DiscoError

NO_LABEL = -1


def with_unlabelled(train: LabelledImages, folder: str, labelled: list[LabelledImages]) -> LabelledImages:
    """`train`, and then the images below `folder`, but for copies of `labelled` ones: those may be test images."""
    root = Path(folder).expanduser().resolve()
    if not (paths := sorted(images_below(root), key=composed) if root.is_dir() else []):
        raise DiscoError(f"data.unlabelled: {root} is not a folder with images")
    added = LabelledImages(table_of_files(paths, "unlabelled"), np.arange(len(paths)), np.full(len(paths), NO_LABEL))
    added = added.take(~np.isin(added.keys(), np.concatenate([images.keys() for images in labelled])))
    rows = np.concatenate([train.rows, len(train.table) + added.rows])
    return LabelledImages(
        concatenate_datasets([train.table, added.table]), rows, np.concatenate([train.labels, added.labels])
    )
