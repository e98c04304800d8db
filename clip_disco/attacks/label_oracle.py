"""The oracle of attacks that see only labels. They shrink a wrong image's distance, so one run serves all radii."""

import torch
from torch import Tensor

from clip_disco.attacks.norms import ROUNDING, Ball, length, per_image
from clip_disco.attacks.oracle import Oracle, Task

# A bisection ends so near the boundary that another batch's rounding could undo it. Results step this far past.
CLEARANCE = 1e-3


class LabelOracle(Oracle):
    """The model gives classes, never scores."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.norm, self.is_random = task.norm, self.patience > 1
        self.balls = [Ball(self.norm, radius) for radius in task.radii]
        self.distances = torch.full_like(self.everyone, torch.inf, dtype=self.clean.dtype)
        self._kept = self.clean.clone()
        self._radii = torch.tensor(task.radii, device=self.clean.device)[:, None] + ROUNDING
        self._spent_on_entry = torch.full((len(self.balls), len(self.clean)), self.budget, device=self.clean.device)
        if self.norm == "l0":  # each pixel's latest changed value, and when it was last part of a wrong image
            self._latest_values, self._last_changed = self.clean.clone(), torch.zeros_like(self.clean[:, :1])

    def is_adversarial(self, indices: Tensor, queries: Tensor, repeats: int = 1) -> Tensor:
        """Whether each query meets the goal: by majority, where answers are repeated."""
        if not len(indices):
            return torch.zeros_like(indices, dtype=torch.bool)
        return 2 * self.goal.of(indices).is_met(self.ask(indices, queries, repeats)).sum(0) > repeats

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

    def aim(self, indices: Tensor, images: Tensor) -> None:
        """Say which way the results should lie against a random model, where no single answer proves anything."""
        self._kept[indices] = images
        reached = length(self.norm, images - self.clean[indices]).where(self.wins_in_a_row[indices] > 0, torch.inf)
        self.distances[indices] = self.distances[indices].minimum(reached)

    def results(self, indices: Tensor) -> list[Tensor]:
        choose = self._deepest if self.is_random else self._closest
        return [self._as_sent(indices, choose(indices, ball), ball) for ball in self.balls]

    def spent_for_each_ball(self) -> list[Tensor]:
        is_last = self._radii == self._radii.min()  # the run ends with that ball, so it bears every query
        return list(torch.where(is_last, self.spent, self._spent_on_entry.minimum(self.spent)))

    def is_broken(self) -> Tensor:
        return self.wins_in_a_row >= self.patience if self.is_random else self.distances <= self._radii.min()

    def _closest(self, indices: Tensor, ball: Ball) -> Tensor:
        clean, kept = self.clean[indices], self._kept[indices]
        if self.norm != "l0" and not self.resolution:
            kept = ball.project(clean, kept + CLEARANCE * (kept - clean))
        return torch.where(per_image(self.distances[indices] <= ball.radius + ROUNDING), kept, clean)

    def _deepest(self, indices: Tensor, ball: Ball) -> Tensor:
        """A random model gets a point on its boundary right half of the time, so go on to the ball's surface."""
        clean = self.clean[indices]
        if self.norm != "l0":
            return ball.stretch(clean, self._kept[indices])
        recency = self._last_changed[indices].flatten(1)
        latest = recency.topk(min(int(ball.radius), recency.shape[1])).indices
        chosen = torch.zeros_like(recency, dtype=torch.bool).scatter_(1, latest, True)
        return torch.where(chosen.view_as(clean[:, :1]), self._latest_values[indices], clean)
