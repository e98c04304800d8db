"""Find any adversarial image, for a label attack to start from."""

from itertools import count

import torch
from torch import Tensor
from torch.nn import functional as F

from clip_disco.attacks.label_oracle import LabelOracle
from clip_disco.attacks.rng import Rng

UNIFORM_TRIES = 5


def find_wrong_starts(oracle: LabelOracle, starts: Tensor, found: Tensor, rng: Rng) -> None:
    """Fill in `starts` and `found` for the images that have none yet, while their budgets last."""
    channels, height, width = starts.shape[1:]
    for attempt in count():
        active = oracle.active()
        if not len(active := active[~found[active]]):
            return
        if oracle.goal.starts is not None and attempt < oracle.goal.starts.shape[1]:
            tries = oracle.goal.starts[active, attempt]
        elif attempt < UNIFORM_TRIES:
            tries = rng.uniform(len(active), channels, height, width)
        else:  # many models give all fine noise one class, so vary its grain and its brightness
            cells = 2 ** (attempt % 5)
            lit = rng.uniform(len(active), channels, cells, cells) < rng.uniform(len(active), 1, 1, 1)
            tries = F.interpolate(lit.to(torch.float32), (height, width))
        wrong = oracle.is_adversarial(active, tries)
        starts[active[wrong]], found[active[wrong]] = tries[wrong], True
        oracle.keep(active[wrong], tries[wrong])
