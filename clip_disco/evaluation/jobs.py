"""One attack on one defence, and the loop that runs it for `evaluate`, `benchmark` and `attack` alike."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from clip_disco.attacks.goal import Goal
from clip_disco.attacks.settings import AttackOptions, AttackSettings
from clip_disco.config.recipe import Precision
from clip_disco.defences.base import Defence
from clip_disco.evaluation.harness import Outcome, Setup, attack_batch
from clip_disco.evaluation.surrogates import MISSING, Imitation
from clip_disco.seeds import derive_seed, seeded

CPU_VALUES_PER_BATCH = 16 * 3 * 224**2  # a CPU gains nothing from more, and work is saved batch by batch
USES = ("defence", "attack", "scoring", "surrogate")  # each has its own random stream


@dataclass(frozen=True)
class Job:
    row: str  # the defence's name
    defence: Defence
    settings: AttackSettings
    imitation: Imitation | None = None
    skip_reason: str | None = None
    precision: Precision = "fp32"  # of its queries
    marks: Sequence[int] = ()
    is_benchmark: bool = True  # which fixes the defence's draws, and looks for each image's fall

    @property
    def steps(self) -> int:
        """Of the progress bar, for each image."""
        return max(1, self.settings.budget * self.settings.runs)

    def untouched(self, images: Tensor) -> Outcome:
        """What is recorded for images that it did not attack. Their scores are NaN."""
        count, nothing = len(images), torch.zeros(len(images), dtype=torch.long)
        scores, curve = (torch.full(shape, torch.nan).double() for shape in ((count,), (count, len(self.marks))))
        never = torch.full((count,), torch.inf)
        return Outcome(images.cpu().clone(), nothing, scores, torch.zeros(count), curve, never, nothing.clone())

    def setup(self, defence_seed: int = 0, scoring_seed: int = 0, surrogate_seed: int = 0) -> Setup:
        victim = self.defence.variant(defence_seed if self.is_benchmark else None, self.precision)
        surrogate = self.imitation.seeded(surrogate_seed) if self.imitation else None
        return Setup(
            victim, self.defence.variant(scoring_seed), self.settings, surrogate, self.marks, self.is_benchmark
        )

    def run(
        self,
        images: Tensor,
        goal: Goal,
        indices: Tensor,
        trial: int = 0,
        on_queries: Callable[[int], object] = lambda count: None,
    ) -> Iterator[tuple[Tensor, list[Outcome]]]:
        """For each batch of `indices`, its outcome at every radius."""
        batches = math.ceil(len(indices) / images_per_batch(self.settings, images))
        for batch in indices.tensor_split(batches) if batches else ():
            # Seeded by its place alone, so that a row does not depend on the rows before it.
            place = (trial, int(batch[0])) if self.is_benchmark else (int(batch[0]),)
            defence, attack, *others = (derive_seed(self.settings.seed, use, *place) for use in USES)
            with seeded(defence) if self.is_benchmark else nullcontext():
                outcomes = attack_batch(self.setup(defence, *others), images[batch], goal.of(batch), attack, on_queries)
            yield batch, outcomes


def skip_reason(settings: AttackSettings, defence: Defence, has_surrogate: bool, is_targeted: bool) -> str | None:
    """Why an attack does not apply, if it does not."""
    if settings.attack.sees == "scores" and (settings.answer == "label" or not defence.gives_scores):
        return "it needs scores, and the answers are labels"
    if is_targeted and not settings.attack.can_target:
        return "it has no targeted form"
    return MISSING[settings.surrogate] if settings.surrogate and not has_surrogate else None


def images_per_batch(options: AttackOptions, images: Tensor) -> int:
    most = CPU_VALUES_PER_BATCH // images[0].numel() if images.device.type == "cpu" else options.batch_size
    return max(1, min(options.batch_size, most))
