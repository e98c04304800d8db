"""Accuracy and diversity on held-out images, shared among the processes."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from accelerate import Accelerator, PartialState
from accelerate.utils import gather_object
from torch import Tensor

from clip_disco.answers import is_correct
from clip_disco.calibration import draws_for
from clip_disco.config.recipe import Precision, Recipe, RouterSettings
from clip_disco.data.batches import Batches
from clip_disco.data.labelled import LabelledImages
from clip_disco.defences.disco import Disco
from clip_disco.diversity import divergence_from_ensemble
from clip_disco.models.base import Particles
from clip_disco.seeds import derive_seed
from clip_disco.terminal import progress_bar

SUBSET_DRAWS = 1000  # they cost no pass
ANSWERS = 500  # where each costs a pass. More draws of the same images say little more about other images


@dataclass(frozen=True)
class Scores:
    """The last dimension of each tensor runs over the images."""

    routed: Tensor
    ensemble: Tensor  # unhardened, and without views
    particles: Tensor
    divergence: Tensor

    def summary(self) -> dict[str, float | list[float]]:
        return {
            "images": len(self.routed),
            "accuracy": self.routed.mean().item(),
            "ensemble_accuracy": self.ensemble.double().mean().item(),
            "particle_accuracy": self.particles.double().mean(1).tolist(),
            "js_divergence": self.divergence.mean().item(),
        }


class HeldOut:
    """This process's share of the validation or the test images."""

    def __init__(
        self,
        role: str,
        images: LabelledImages,
        particles: Particles,
        recipe: Recipe,
        accelerator: Accelerator | PartialState,
    ) -> None:
        self.role, self.size, self.particles, self.seed = role, len(images), particles, derive_seed(recipe.seed, role)
        self.shows_progress = accelerator.is_main_process
        own = images.take(slice(accelerator.process_index, None, accelerator.num_processes))
        self.batches = Batches(
            own,
            particles.preprocess,
            accelerator.device,
            workers=recipe.data.workers,
            keep=role == "validation",
        )

    def score(self, routing: RouterSettings, precision: Precision) -> Scores:
        disco = Disco.of(self.particles.eval(), routing).variant(self.seed, precision)
        draws = SUBSET_DRAWS if disco.needs_no_passes else draws_for(self.size, ANSWERS)

        def score_batch(images: Tensor, labels: Tensor) -> list[Tensor]:
            logits = disco.particles.all_logits(images, precision)
            plain = (
                disco.undefended().variant(None, precision).answers(images, 1) if disco.particles.has_shared else logits
            )
            return [
                disco.accuracy(images, labels, draws, logits),
                is_correct(plain.mean(0), labels),
                is_correct(logits, labels),
                divergence_from_ensemble(logits).mean(0),
            ]

        return Scores(*self.gather(score_batch))

    def score_untrained(self) -> Tensor:
        """Before the first step all adapters answer alike, so one pass gives the zero-shot score."""

        def score_batch(images: Tensor, labels: Tensor) -> list[Tensor]:
            return [is_correct(self.particles.all_logits(images, first=1)[0], labels)]

        return self.gather(score_batch)[0]

    @torch.no_grad()
    def gather(self, score_batch: Callable[[Tensor, Tensor], list[Tensor]]) -> list[Tensor]:
        self.particles.eval()
        rows = []
        with progress_bar(self.role, len(self.batches), "image", self.shows_progress, leave=False) as bar:
            for images, labels in self.batches:
                rows.append([column.cpu() for column in score_batch(images, labels)])
                bar.update(len(images))
        return [torch.cat(column, dim=-1) for column in zip(*gather_object(rows), strict=True)]
