"""RayS (Chen and Gu, KDD 2020): search for the sign vector along which the boundary is nearest, under l-infinity."""

import math

import torch

from clip_disco.attacks.base import AVERAGING, Attack
from clip_disco.attacks.chunks import chunk_bounds
from clip_disco.attacks.label_oracle import LabelOracle
from clip_disco.attacks.norms import per_image
from clip_disco.attacks.rng import Rng

TOLERANCE = 1e-3  # of the ray's l2 length
FINEST_TOLERANCE = 1e-5  # of its l-infinity length


class RayS(Attack):
    name = "rays"
    sees = "labels"
    strategies = AVERAGING | {"large-steps"}
    can_target = False  # a ray from the clean image seldom meets a chosen class

    def run(self, oracle: LabelOracle, rng: Rng) -> None:
        """Each image tests its next flip at the best radius, or bisects a flip that passed. So all ask together."""
        clean, values = oracle.clean, oracle.clean[0].numel()
        tolerance = max(TOLERANCE / math.sqrt(values), FINEST_TOLERANCE)
        sweep = chunk_bounds(values, oracle.smallest_step, oracle.budget).to(clean.device)
        positions = torch.arange(values, device=clean.device)
        signs = torch.ones(len(clean), values, device=clean.device)
        turns = torch.full_like(oracle.everyone, -1)  # the first test flips nothing
        radii = torch.full((len(clean),), torch.inf, device=clean.device)
        # While a flip is bisected, `high` is wrong and `low` is not. During a test, `high` is infinite.
        low, high = torch.zeros_like(radii), radii.clone()

        while len(active := oracle.active()):
            start, end = (sweep[turns[active] % len(sweep)] * (turns[active, None] >= 0)).T
            flips = (positions >= start[:, None]) & (positions < end[:, None])
            flipped = torch.where(flips, -signs[active], signs[active])
            testing = high[active].isinf()
            tried = torch.where(testing, radii[active].clamp_max(1), (low[active] + high[active]) / 2)
            queries = (clean[active] + per_image(tried) * flipped.view(-1, *clean.shape[1:])).clamp_(0, 1)
            wrong = oracle.is_adversarial(active, queries)
            high[active] = torch.where(wrong, tried, high[active])
            low[active] = torch.where(wrong | testing, low[active], tried)
            if (closer := wrong & (tried < radii[active])).any():
                oracle.keep(active[closer], queries[closer])

            finished = (testing & ~wrong) | (high[active] - low[active] <= tolerance)
            shrunk = finished & (high[active] < radii[active])
            signs[active[shrunk]], radii[active[shrunk]] = flipped[shrunk], high[active[shrunk]]
            done = active[finished]
            turns[done] += 1
            low[done], high[done] = 0, torch.inf
