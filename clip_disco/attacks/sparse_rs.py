"""Sparse-RS (Croce et al., AAAI 2022): swap some of the k changed pixels for others, and keep what helps."""

from bisect import bisect_left

import torch
from torch import Tensor

from clip_disco.attacks.base import ALL_STRATEGIES, Attack, Share
from clip_disco.attacks.rng import Rng
from clip_disco.attacks.score_oracle import ScoreOracle

STEPS = (0, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)  # for a budget of 10,000
DIVISORS = (1, 2, 4, 5, 6, 8, 10, 12, 15, 20)


class SparseRs(Attack):
    name = "sparse-rs"
    norm = "l0"
    strategies = ALL_STRATEGIES - {"transfer-start"}

    start_share: Share = 0.3

    def run(self, oracle: ScoreOracle, rng: Rng) -> None:
        clean = oracle.clean.flatten(2)
        count, _, positions = clean.shape
        pixels = min(int(oracle.ball.radius), positions)
        places = rng.uniform(count, positions).topk(pixels).indices
        oracle.climb(oracle.everyone, _paint(clean.clone(), places, rng).view(oracle.clean.shape))
        while len(active := oracle.active()):
            divisor = 1 if oracle.smallest_step else DIVISORS[bisect_left(STEPS, 10_000 * oracle.used // oracle.budget)]
            swaps = max(1, int(self.start_share / divisor * pixels))
            current, slots = places[active], rng.uniform(len(active), pixels).topk(swaps).indices
            restored = current.gather(1, slots)
            # A restored place comes back only where no other is free.
            chances = rng.uniform(len(active), positions).scatter_(1, current, -2.0).scatter_(1, restored, -1.0)
            fresh = chances.topk(swaps).indices
            candidates, index = oracle.best[active].flatten(2), _all_channels(restored, clean)
            candidates.scatter_(2, index, clean[active].gather(2, index))
            kept = oracle.climb(active, _paint(candidates, fresh, rng).view(-1, *oracle.clean.shape[1:]))
            places[active] = torch.where(kept[:, None], current.scatter(1, slots, fresh), current)


def _all_channels(places: Tensor, images: Tensor) -> Tensor:
    return places[:, None].expand(-1, images.shape[1], -1)


def _paint(images: Tensor, places: Tensor, rng: Rng) -> Tensor:
    """Give [B, n] places of [B, C, H * W] images a corner of the colour cube that they do not have yet."""
    index = _all_channels(places, images)
    colours = rng.below(2, *index.shape).to(images.dtype)
    unchanged = (colours == images.gather(2, index)).all(1, keepdim=True)
    return images.scatter_(2, index, torch.where(unchanged, 1 - colours, colours))
