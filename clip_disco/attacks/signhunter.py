"""SignHunter (Al-Dujaili and O'Reilly, ICLR 2020): find the gradient's signs by flipping ever smaller chunks."""

import torch
from torch import Tensor

from clip_disco.attacks.base import ALL_STRATEGIES, Attack
from clip_disco.attacks.chunks import chunk_bounds
from clip_disco.attacks.rng import Rng
from clip_disco.attacks.score_oracle import ScoreOracle


class SignHunterLinf(Attack):
    name = "signhunter-linf"
    strategies = ALL_STRATEGIES

    def run(self, oracle: ScoreOracle, rng: Rng) -> None:
        clean = oracle.clean
        sweep = chunk_bounds(clean[0].numel(), oracle.smallest_step, oracle.budget).tolist()
        # The first sweep starts from all +1 or, after a transfer, from its signs. Later ones go on from the best.
        anchors, signs = clean, torch.where(oracle.best < clean, -1.0, 1.0).contiguous()

        def candidates(indices: Tensor, chosen: Tensor) -> Tensor:
            ball = oracle.ball.of(indices)
            return ball.project(clean[indices], anchors[indices].add_(chosen * ball.pixel_radius(clean)))

        while len(active := oracle.active()):
            oracle.climb(active, candidates(active, signs[active]), keeps_ties=True)
            for start, end in sweep:
                if not len(active := oracle.active()):
                    return
                flipped = signs[active]
                flipped.view(len(active), -1)[:, start:end] *= -1
                kept = oracle.climb(active, candidates(active, flipped), keeps_ties=True)
                signs.view(len(signs), -1)[active, start:end] *= torch.where(kept, -1.0, 1.0)[:, None]
            # Under l-infinity the best images are corners, where a moved anchor could only take half steps back.
            anchors = oracle.best.clone() if oracle.ball.norm == "l2" else clean
            if len(active := oracle.active()) and oracle.is_random:
                oracle.move(active, oracle.best[active])  # forget the luckiest reading of the sweep


class SignHunterL2(SignHunterLinf):
    name = "signhunter-l2"
    norm = "l2"
