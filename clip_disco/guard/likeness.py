"""How alike two images are, and how alike honest ones get by chance. Both are fitted on the user's own images."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from clip_disco.errors import DiscoError
from clip_disco.guard.features import Features

WIDTH = 256
SHRINKAGE = 0.03  # of the mean variance, added in every direction
NEAREST_REFERENCES = 10
FEWEST_IMAGES = 8
# Each tier allows so many times the limit, of images that are less alike, which is where disguised probes fall.
# Honest ones are expected to use up this share of it. Small counts vary more, so they get more room.
TIERS = {1: 0.002, 3: 0.008, 10: 0.025, 30: 0.05}
LEAST_TRAFFIC = 20_000  # a quiet server could be stricter, but would refuse users whose images are all of a kind
COMMON_SHARE, RARE_SHARE, RARE_PAIRS = 1e-2, 1e-4, 30  # the tail is drawn through these two shares of all pairs
COPY = 0.95  # a cosine that means the same picture, whatever the data


class TooFewImages(DiscoError):
    pass


@dataclass(frozen=True)
class Likeness:
    features: Features
    mean: Tensor
    whitening: Tensor  # [values, width]
    references: Tensor  # descriptors of the images that the whitening was fitted on
    traffic: Tensor  # those of the other images, which a benchmark puts in the memory
    common: float = 2.0  # the excess likeness that `COMMON_SHARE` of honest pairs pass
    slope: float = 0.0  # and how much more makes them e times rarer
    ceiling: float = COPY  # of the thresholds, however an attacker has swollen the traffic

    @classmethod
    def fit(cls, features: Features, values: Tensor) -> Self:
        """On the [images, values] features of honest images, in a random order."""
        values = values.cpu().double().unique(dim=0)
        if len(values) < FEWEST_IMAGES:
            raise TooFewImages(f"The guard needs {FEWEST_IMAGES} different images or more, and has {len(values)}")
        # Whitening makes its own images look less alike than new ones, so the tail is measured on the other half.
        own, others = values[torch.randperm(len(values), generator=torch.Generator().manual_seed(0))].chunk(2)
        # What honest images never vary is neither magnified nor kept, or a little noise there would hide a probe.
        deviations = own.std(0).clamp_min(own.std(0).mean() + 1e-9)
        variances, directions = torch.linalg.eigh((own / deviations).T.cov().reshape(own.shape[1], -1))
        least = SHRINKAGE * variances.mean() + 1e-9
        width = max(1, min(WIDTH, int((variances > least / 10).sum())))
        whitening = (directions / (variances + least).sqrt() / deviations[:, None])[:, -width:].float().contiguous()
        fitted = cls(features, own.mean(0).float(), whitening, torch.empty(0), torch.empty(0))
        fitted = replace(fitted, references=fitted.describe(own).half(), traffic=fitted.describe(others).half())

        return fitted._with_tail()

    def _with_tail(self) -> Self:
        traffic = self.traffic.float()
        cosines = traffic @ traffic.T
        pairs = (cosines < COPY).fill_diagonal_(False)  # copies in the data must not blunt the guard
        if not pairs.any():
            return self
        excess = (cosines - self.baselines(traffic)[:, None])[pairs]
        rare = max(RARE_SHARE, min(RARE_PAIRS / len(excess), COMMON_SHARE / 10))
        ceiling = min((1 + float(cosines[pairs].quantile(1 - rare))) / 2, COPY)
        if len(excess) * rare < RARE_PAIRS / 10:  # too few to say anything of the tail, so only the ceiling refuses
            return replace(self, ceiling=ceiling)
        common, high = excess.quantile(1 - excess.new_tensor([COMMON_SHARE, rare])).tolist()
        return replace(self, common=common, slope=(high - common) / math.log(COMMON_SHARE / rare), ceiling=ceiling)

    def describe(self, values: Tensor) -> Tensor:
        """[B, width] descriptors on the CPU, of length 1, so that a product of two is their cosine."""
        if values.shape[1] != len(self.mean):
            raise DiscoError("The guard was fitted on another network")
        with torch.autocast("cpu", enabled=False):  # this may run inside a bf16 pass
            return F.normalize((values.cpu().float() - self.mean).nan_to_num() @ self.whitening, dim=1)

    def baselines(self, descriptors: Tensor) -> Tensor:
        """[B] how like the nearest references each is. A common kind of image has many honest lookalikes."""
        with torch.autocast("cpu", enabled=False):
            cosines = descriptors.float() @ self.references.float().T
        return cosines.topk(min(NEAREST_REFERENCES, len(self.references))).values.mean(1)

    def thresholds(self, baseline: float, limit: int, remembered: int) -> list[float]:
        """For each tier, the cosine above which a remembered query counts against a new one.

        They rise with the number of queries and with nothing else about them. One that followed their likeness
        could be led upwards by the attacker, who may send most of them.
        """
        shares = (share * tier * limit / max(remembered, LEAST_TRAFFIC) for tier, share in TIERS.items())
        rarities = (max(0.0, math.log(COMMON_SHARE / share)) for share in shares)
        return [min(baseline + self.common + self.slope * rarity, self.ceiling) for rarity in rarities]
