"""What an attacker wants of each image: any wrong answer, or one chosen class."""

from dataclasses import dataclass

import torch
from torch import Tensor

from clip_disco.answers import is_correct, margin

LARGEST_LOSS = 1e6  # stands for an infinite one, so that differences stay finite
TINY = 1e-20


@dataclass(frozen=True)
class Goal:
    classes: Tensor  # [B] the true labels or, where it is targeted, the targets
    is_targeted: bool = False
    starts: Tensor | None = None  # [B, n, C, H, W] images of each target, where a label attack can begin

    def of(self, indices: Tensor) -> Goal:
        return Goal(self.classes[indices], self.is_targeted, None if self.starts is None else self.starts[indices])

    def is_met(self, answers: Tensor) -> Tensor:
        """For [..., B, classes] scores or [..., B] labels."""
        return is_correct(answers, self.classes) == self.is_targeted

    def margins(self, scores: Tensor) -> Tensor:
        """[B], to minimise. Towards a target it is the log-odds, as the best rival changes at every step."""
        return self.log_odds(scores) if self.is_targeted else self._finite(margin(scores, self.classes))

    def log_odds(self, scores: Tensor, shown: Tensor | None = None) -> Tensor:
        """[B], to minimise: a smooth margin, which counts every rival. Hidden rivals share the missing probability."""
        index = self.classes[:, None]
        rivals = (scores if shown is None else scores.where(shown, -torch.inf)).scatter(1, index, -torch.inf)
        together = rivals.logsumexp(1)
        if shown is not None:
            missing = (1 - (scores.exp() * shown).sum(1)).clamp_min(TINY)
            together = torch.where(shown.all(1), together, together.logaddexp(missing.log()))
        log_odds = scores.gather(1, index)[:, 0] - together
        return self._finite(-log_odds if self.is_targeted else log_odds)

    def _finite(self, losses: Tensor) -> Tensor:
        of_nan = LARGEST_LOSS if self.is_targeted else -LARGEST_LOSS  # an answer with a NaN is of no class
        return losses.nan_to_num(of_nan).clamp(-LARGEST_LOSS, LARGEST_LOSS)
