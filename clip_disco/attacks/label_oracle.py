"""The oracle of attacks that see only labels. They shrink a wrong image's distance, so one run serves all radii."""

import torch
from torch import Tensor

from clip_disco.attacks.norms import Ball, length, per_image
from clip_disco.attacks.oracle import Oracle, Task
from clip_disco.config.attack import AttackSettings

# A bisection ends so near the boundary that another batch's rounding could undo it. Results step this far past.
CLEARANCE = 1e-3


class LabelOracle(Oracle):
    """The model gives classes, never scores."""

    def __init__(self, task: Task, settings: AttackSettings) -> None:
        super().__init__(task, settings)
        self.norm = settings.kind.norm
        self.balls = [Ball(self.norm, radius) for radius in settings.epsilon]
        self.distances = torch.full_like(self.everyone, torch.inf, dtype=self.clean.dtype)
        self._kept = self.clean.clone()
        self._radii = torch.tensor(settings.epsilon, device=self.clean.device)[:, None]
        self._spent_on_entry = torch.full((len(self.balls), len(self.clean)), self.budget, device=self.clean.device)
        if self.norm == "l0":  # each pixel's latest changed value, and when it was last part of a wrong image
            self._latest_values, self._last_changed = self.clean.clone(), torch.zeros_like(self.clean[:, :1])

    def is_wrong(self, indices: Tensor, queries: Tensor) -> Tensor:
        """By majority, where answers are repeated."""
        if not len(indices):
            return torch.zeros_like(indices, dtype=torch.bool)
        return 2 * (self._ask(indices, queries, self.repeats) != self.labels[indices]).sum(0) > self.repeats

    def keep(self, indices: Tensor, images: Tensor) -> None:
        """Offer wrong images, one for each of `indices`."""
        images = self._as_sent(indices, images)
        changes = images - self.clean[indices]
        distances = length(self.norm, changes)
        # Against a random model the closest may be a fluke, and the latest has the best direction.
        taken = (distances < self.distances[indices]) | self.is_random
        self._kept[indices] = torch.where(per_image(taken), images, self._kept[indices])
        self.distances[indices] = torch.minimum(distances, self.distances[indices])
        if not self.is_random:
            on_entry = torch.minimum(self._spent_on_entry, self.spent)
            self._spent_on_entry = torch.where(self.distances <= self._radii, on_entry, self._spent_on_entry)
        elif self.norm == "l0":
            changed = (changes != 0).any(1, keepdim=True)
            self._latest_values[indices] = torch.where(changed, images, self._latest_values[indices])
            self._last_changed[indices] = torch.where(
                changed, per_image(self.spent[indices]), self._last_changed[indices]
            )

    def results(self, indices: Tensor) -> list[Tensor]:
        choose = self._deepest if self.is_random else self._closest
        return [self._as_sent(indices, choose(indices, ball), ball) for ball in self.balls]

    def spent_for_each_ball(self) -> list[Tensor]:
        return list(torch.minimum(self._spent_on_entry, self.spent))

    def is_broken(self) -> Tensor:
        return (self.distances <= self._radii.min()) & (not self.is_random)

    def _closest(self, indices: Tensor, ball: Ball) -> Tensor:
        clean, kept = self.clean[indices], self._kept[indices]
        if self.norm != "l0" and not self.resolution:
            kept = ball.project(clean, kept + CLEARANCE * (kept - clean))
        return torch.where(per_image(self.distances[indices] <= ball.radius), kept, clean)

    def _deepest(self, indices: Tensor, ball: Ball) -> Tensor:
        """A random model gets a point on its boundary right half of the time, so go on to the ball's surface."""
        clean = self.clean[indices]
        if self.norm != "l0":
            return ball.stretch(clean, self._kept[indices])
        recency = self._last_changed[indices].flatten(1)
        latest = recency.topk(min(int(ball.radius), recency.shape[1])).indices
        chosen = torch.zeros_like(recency, dtype=torch.bool).scatter_(1, latest, True)
        return torch.where(chosen.view_as(clean[:, :1]), self._latest_values[indices], clean)
