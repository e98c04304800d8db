"""Accuracy and diversity on held-out images, shared among the processes."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import Tensor

from clip_disco.answers import is_correct
from clip_disco.calibration import draws_for
from clip_disco.config.recipe import Precision, Recipe, RouterSettings
from clip_disco.data.batches import Batches
from clip_disco.data.labelled import LabelledImages
from clip_disco.defences.routing import router_for
from clip_disco.diversity import divergence_from_ensemble
from clip_disco.models.base import Particles
from clip_disco.seeds import derive_seed
from clip_disco.terminal import progress_bar

SUBSET_DRAWS = 1000  # they cost no pass


@dataclass(frozen=True)
class Scores:
    """The last dimension of each tensor runs over the images."""

    routed: Tensor
    ensemble: Tensor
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
        accelerator: Accelerator,
    ) -> None:
        self.role, self.size, self.particles, self.recipe = role, len(images), particles, recipe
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
        router = router_for(routing, self.particles.count, derive_seed(self.recipe.seed, self.role))
        draws = SUBSET_DRAWS if routing.policy == "subset" else draws_for(self.size)

        def score_batch(images: Tensor, labels: Tensor) -> list[Tensor]:
            logits = self.particles.all_logits(images, precision)
            return [
                router.accuracy(self.particles, images, labels, draws, precision, logits),
                is_correct(logits.mean(0), labels),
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
