"""Accuracy and diversity of a set on held-out images (the paper's Tables 7 and 20, Figures 3 and 4)."""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor

from clip_disco.answers import is_correct
from clip_disco.calibration import draws_for
from clip_disco.data.batches import Batches
from clip_disco.defences.disco import Disco
from clip_disco.defences.routing import SubsetRouter
from clip_disco.diversity import divergence_from_ensemble, pairwise_divergence
from clip_disco.guard.confidence import ASKS, label_changes
from clip_disco.intervals import Estimate, accuracy_estimate
from clip_disco.terminal import progress_bar


@dataclass(frozen=True)
class SubsetAccuracy:
    size: int
    exact: bool
    accuracy: Estimate


@dataclass(frozen=True)
class ClassAccuracy:
    name: str
    images: int
    accuracy: float | None


@dataclass(frozen=True)
class Survey:
    images: int
    unreadable: list[str]  # why, for each image that was left out
    router: str
    accuracy: Estimate
    label_changes: Estimate  # the share of the images whose label is not the same in `ASKS` asks
    ensemble_accuracy: Estimate
    particle_accuracy: list[Estimate]
    subset_accuracy: list[SubsetAccuracy]
    class_accuracy: list[ClassAccuracy]
    confusion: list[tuple[int, int, int]]  # label, answer, count; from one draw for each image
    js_from_ensemble: list[float]
    js_pairwise: list[list[float]]


@torch.no_grad()
def survey(model: Disco, batches: Batches, draws: int, seed: int) -> Survey:
    count = model.particles.count
    routers = [SubsetRouter(count, size, model.router.replacement, seed) for size in range(1, count + 1)]
    # A subset's draws cost no pass.
    own_draws = draws if model.needs_no_passes else min(draws, draws_for(len(batches)))
    routed, ensemble, particles, subsets, asked = [], [], [], [], []
    confusion: Counter[tuple[int, int]] = Counter()
    from_ensemble, pairwise = torch.zeros(count), torch.zeros(count, count)
    with progress_bar("inspecting", len(batches), "image", leave=False) as bar:
        for images, labels in batches:
            logits = model.particle_logits(images)
            routed.append(model.accuracy(images, labels, own_draws, logits))
            asked.append(model.answers(images, ASKS, logits).argmax(-1).cpu())
            logits, labels = logits.cpu(), labels.cpu()
            ensemble.append(is_correct(logits.mean(0), labels))
            particles.append(is_correct(logits, labels))
            subsets.append(torch.stack([router.expected_accuracy(logits, labels, draws) for router in routers]))
            confusion.update(zip(labels.tolist(), asked[-1][0].tolist(), strict=True))
            from_ensemble += divergence_from_ensemble(logits).sum(1)
            pairwise += pairwise_divergence(logits)
            bar.update(len(images))
    readable = batches.readable()
    by_size = zip(routers, torch.cat(subsets, dim=1), strict=True)
    return Survey(
        images=len(readable),
        unreadable=list(batches.unreadable.values()),
        router=model.routing,
        accuracy=accuracy_estimate(torch.cat(routed)),
        label_changes=label_changes(torch.cat(asked, 1)),
        ensemble_accuracy=accuracy_estimate(torch.cat(ensemble)),
        particle_accuracy=[accuracy_estimate(scores) for scores in torch.cat(particles, dim=1)],
        subset_accuracy=[SubsetAccuracy(r.size, r.is_listable, accuracy_estimate(scores)) for r, scores in by_size],
        class_accuracy=_by_class(torch.cat(routed), torch.tensor(batches.images.labels[readable]), model.classes),
        confusion=[(*pair, times) for pair, times in sorted(confusion.items())],
        js_from_ensemble=(from_ensemble / len(readable)).tolist(),
        js_pairwise=(pairwise / len(readable)).tolist(),
    )


def _by_class(scores: Tensor, labels: Tensor, classes: list[str]) -> list[ClassAccuracy]:
    sizes = labels.bincount(minlength=len(classes)).tolist()
    sums = labels.bincount(scores, minlength=len(classes)).tolist()
    return [
        ClassAccuracy(name, size, right / size if size else None)
        for name, size, right in zip(classes, sizes, sums, strict=True)
    ]
