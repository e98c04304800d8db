"""The oracle of attacks that see scores. It judges their proposals, so every strategy combines with every attack."""

from collections.abc import Callable

import torch
from torch import Tensor

from clip_disco.answers import is_correct, margin
from clip_disco.attacks.norms import Ball, per_image
from clip_disco.attacks.oracle import Oracle, Task
from clip_disco.attacks.readers import fill_hidden, reader_for
from clip_disco.config.attack import AttackSettings

# One wrong answer from a random model may be luck, and stopping there would return an image that is
# mostly classified correctly. After this many in a row, further queries have nothing left to gain.
WRONG_ANSWERS_TO_STOP = 100
LARGEST_MARGIN = 1e6  # stands for an infinite one, so that differences stay finite
QUERIES_FOR_EACH_REPEAT = 8  # so a reader's repeats take an eighth of the budget
REJECTIONS_TO_REMEASURE, REJECTIONS_TO_TURN = 4, 16
AAA_JUMP = 3.0  # half of AAA's period: a larger change of margin has crossed into another one


class ScoreOracle(Oracle):
    """Attacks minimise the margin: the label's score minus the best other. `best` is each image's incumbent.

    With several radii, the task holds its images once for each radius in turn.
    """

    def __init__(self, task: Task, settings: AttackSettings) -> None:
        super().__init__(task, settings)
        radii = settings.epsilon
        of_each = per_image(self.clean.new_tensor(radii).repeat_interleave(len(self.clean) // len(radii)))
        self.ball = Ball(settings.kind.norm, of_each if len(radii) > 1 else radii[0])
        self.balls = [self.ball]
        self.best = self.clean.clone()
        self.best_margins = torch.full_like(self.everyone, torch.inf, dtype=self.clean.dtype)
        self.last_margins = self.best_margins  # of the candidates last judged
        self._remeasures, self._reverses = settings.uses("remeasure"), settings.uses("reverse")
        self._reader, self._next_fit = reader_for(settings, len(self.clean)), 0
        self._wrong_in_a_row, self._rejections, self._readings = torch.zeros_like(self.spent).expand(3, -1).clone()
        self._backwards = torch.ones_like(self.everyone, dtype=torch.bool)
        self._patience = WRONG_ANSWERS_TO_STOP if self.is_random else 1

    def slopes(self, indices: Tensor, ahead: Tensor, behind: Tensor) -> Tensor:
        """The margins of `ahead` minus those of `behind`. These probes may leave the ball, and are never kept."""
        both = indices.repeat(2)
        margins = self._margins(both, self._ask(both, torch.cat([ahead, behind]), self.repeats))[0]
        slopes = margins[: len(indices)] - margins[len(indices) :]
        return torch.where(slopes.abs() > AAA_JUMP, 0, -slopes) if self._reverses else slopes

    def climb(self, indices: Tensor, candidates: Tensor, keeps_ties: bool = False) -> Tensor:
        """Ask about one candidate for each image, keep those that beat the incumbent, and say which did."""
        return self._judge(indices, candidates, torch.le if keeps_ties else torch.lt)

    def move(self, indices: Tensor, candidates: Tensor) -> None:
        """Ask about one candidate for each image, and keep them all."""
        self._judge(indices, candidates, None)

    def results(self, indices: Tensor) -> list[Tensor]:
        return [self._as_sent(indices, self.best[indices], self.ball)]

    def is_broken(self) -> Tensor:
        return self._wrong_in_a_row >= self._patience

    def _judge(self, indices: Tensor, candidates: Tensor, beats: Callable[[Tensor, Tensor], Tensor] | None) -> Tensor:
        answers = self._ask(indices, candidates, self.repeats, self.ball)
        wrong = ~is_correct(answers, self.labels[indices]).any(0)
        self._wrong_in_a_row[indices] = (self._wrong_in_a_row[indices] + self.repeats) * wrong
        margins, cleaned = self._margins(indices, answers)
        self.last_margins, self.best_margins = margins, self.best_margins.to(margins.dtype)
        incumbent = self.best_margins[indices]
        if beats is None:
            kept = torch.ones_like(wrong)
        else:
            kept = beats(margins, incumbent)
            if self._reverses:
                kept = self._against_aaa(indices, margins, incumbent, kept)
        if not self.is_random:
            kept |= wrong  # a lost tie is a success too
        if self._remeasures or self._reverses:
            self._rejections[indices] = (self._rejections[indices] + 1) * ~kept
        # No boolean indexing on this path: each would make the CPU wait for a GPU.
        self.best[indices] = torch.where(per_image(kept), candidates, self.best[indices])
        self.best_margins[indices] = torch.where(kept, margins, incumbent)
        if self._reader and self._reader.is_fitted:
            self._reader.move_to(indices, cleaned, kept)
        if self._remeasures:
            self._remeasure(indices, kept)
        if self._reader and self.used >= self._next_fit:
            self._fit_reader()
        return kept

    def _margins(self, indices: Tensor, answers: Tensor) -> tuple[Tensor, Tensor]:
        """From [repeats, R, classes] answers: [R] margins, and the [R, classes] scores behind them."""
        scores = fill_hidden(answers).mean(0)
        if self._reader and self._reader.is_fitted:
            scores = self._reader.read(indices, scores)
        margins = margin(scores, self.labels[indices]).nan_to_num(-LARGEST_MARGIN)  # an answer with a NaN is wrong
        return margins.clamp(-LARGEST_MARGIN, LARGEST_MARGIN), scores

    def _against_aaa(self, indices: Tensor, margins: Tensor, incumbent: Tensor, is_lower: Tensor) -> Tensor:
        """AAA shows a falling margin as rising, until it jumps to the period below.

        With few classes it cannot bend a small margin, so an attack that stalls on one turns round.
        """
        stalled = self._rejections[indices] % REJECTIONS_TO_TURN == REJECTIONS_TO_TURN - 1
        self._backwards[indices] ^= stalled & (incumbent < AAA_JUMP)
        change = margins - incumbent
        rises_or_jumps = ((change > 0) & (change < AAA_JUMP)) | (change < -AAA_JUMP)
        return torch.where(self._backwards[indices] & (incumbent > 0) & (margins > 0), rises_or_jumps, is_lower)

    def _remeasure(self, indices: Tensor, kept: Tensor) -> None:
        """A reading that won was probably lucky, and would block every later step. Replace it with fresh ones."""
        self._readings[indices] *= ~kept
        due = indices[(self._rejections[indices] % REJECTIONS_TO_REMEASURE == 0) & self.can_ask(indices)]
        if len(due):
            fresh = self._margins(due, self._ask(due, self.best[due], self.repeats, self.ball))[0]
            self._readings[due] += 1
            self.best_margins[due] += (fresh - self.best_margins[due]) / self._readings[due]

    def _fit_reader(self) -> None:
        assert self._reader
        samples = self._reader.samples
        indices = self.active(2 * samples // self.repeats + 1)  # a fit must leave queries that gain from it
        if len(indices):
            means = self._reader.fit(indices, self._ask(indices, self.best[indices], samples, self.ball))
            self.best_margins[indices], self._readings[indices] = margin(means, self.labels[indices]), samples
        self._next_fit = self.used + (QUERIES_FOR_EACH_REPEAT - 1) * self._reader.samples
