"""Choose each image's target class, and the images of that class from which a label attack can start."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from clip_disco.attacks.goal import Goal
from clip_disco.errors import DiscoError
from clip_disco.evaluation.images import Images, labels_of
from clip_disco.seeds import derive_seed

RANDOM = "random"
STARTS = 5  # for each image, as the model may get some of them wrong


def target_class(target: str | int | None, classes: Sequence[str]) -> int | None:
    """The one class that `target` names, by name or else by number. `random` names none."""
    if target is None or (target == RANDOM and target not in classes):
        return None
    if isinstance(target, str) and target in classes:
        return classes.index(target)
    if not str(target).isdecimal() or (classes and int(target) >= len(classes)):
        raise DiscoError(f"target: should be `random` or a class, such as {list(classes[:3])}, got {target!r:.80}")
    return int(target)


def random_targets(labels: Tensor, source: Images, seed: int) -> Tensor:
    """For each image, another of the classes that the data has images of."""
    present, generator = np.unique(labels_of(source)), np.random.default_rng(derive_seed(seed, "targets"))
    if len(present) < 2:
        raise DiscoError("target=random needs images of two classes or more")
    return labels.new_tensor([generator.choice(present[present != label]) for label in labels.tolist()])


def targeted_goal(targets: Tensor, source: Images, needs_starts: bool) -> Goal:
    if not needs_starts:
        return Goal(targets, is_targeted=True)
    starts, labels, readable = {}, labels_of(source), source.readable()
    for target in targets.unique().tolist():
        if not len(positions := readable[labels[readable] == target][:STARTS]):
            raise DiscoError(f"target: a label attack starts from an image of class {target}, and the data has none")
        ((images, _),) = source.at([positions])
        starts[target] = images[torch.arange(STARTS) % len(images)]
    return Goal(targets, True, torch.stack([starts[target] for target in targets.tolist()]))
