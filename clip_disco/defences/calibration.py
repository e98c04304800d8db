"""Give a source of randomness as much strength as the validation accuracy allows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from clip_disco.calibration import ANSWERS, Calibrated, accuracy_drop, calibrate, drawn_margins, draws_for
from clip_disco.config.recipe import Precision
from clip_disco.defences.base import Defence, NoiseSource
from clip_disco.seeds import seeded


@dataclass(frozen=True)
class Validation:
    size: int
    # Applies a function of images and labels to every batch, and joins its results along their last dimension.
    over_batches: Callable[[Callable[[Tensor, Tensor], Tensor]], Tensor]
    seed: int
    precision: Precision = "fp32"
    answers: int = ANSWERS

    def margins(self, defence: Defence) -> Tensor:
        """[draws, images], with the same draws at every call."""
        judge = defence.variant(self.seed, self.precision)
        draws = draws_for(self.size, self.answers) if judge.is_random else 1
        with seeded(self.seed):
            return self.over_batches(
                lambda images, labels: drawn_margins(partial(judge.answers, images), labels, draws)
            )

    def strongest(self, source: NoiseSource, reference: Defence, drop: float) -> Calibrated:
        """The highest strength at which `source` is at most `drop` less accurate than `reference`."""
        clean = self.margins(reference)
        return calibrate(
            lambda strength: accuracy_drop(clean, self.margins(source.with_strength(strength))), drop, *source.strengths
        )
