"""Show what was read, and stop where it cannot train a classifier."""

from collections.abc import Sequence

import numpy as np

from clip_disco.data.sources import Source
from clip_disco.data.splits import Splits
from clip_disco.errors import DiscoError
from clip_disco.terminal import print_table


def print_splits(classes: list[str], splits: Splits, notes: Sequence[str], most: int | None = None) -> None:
    """Of more than `most` classes, those with the fewest training images are listed."""
    counts = np.stack([np.bincount(images.labels, minlength=len(classes)) for images in vars(splits).values()], 1)
    shown = np.sort(np.argsort(counts[:, 0], kind="stable")[:most])
    rows = [[classes[label], *counts[label]] for label in shown]
    title = f"{len(classes)} class{'es' * (len(classes) != 1)}"
    if len(shown) < len(classes):
        title += f", of which these {most} have the fewest training images"
    print_table(title, ["Class", "Train", "Validation", "Test"], [*rows, ["(all)", *counts.sum(0)]], notes)


def check_trainable(source: Source, known: Sequence[str] = ()) -> None:
    """`known` are the classes that the model has learnt already."""
    if "train" not in source.splits:
        raise DiscoError(f"data.source: {source.location} has no training images")
    used = {name: {source.classes[n] for n in np.unique(images.labels)} for name, images in source.splits.items()}
    learnt = used["train"].union(known)
    for name, classes in used.items():
        if lacking := sorted(classes - learnt):
            raise DiscoError(
                f"The {name} split has {len(lacking)} classes that the training images lack, such as {lacking[:5]}. "
                f"Spell them as in training, add training images of them, or move them away."
            )
    if len(learnt) < 2:
        raise DiscoError(f"data.source: a classifier needs two classes or more, but found {sorted(learnt)}")
