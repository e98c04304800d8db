"""Choose the images to attack: those that every defence classifies correctly on every draw."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from clip_disco.errors import DiscoError
from clip_disco.evaluation.victims import SetVictim


@dataclass(frozen=True)
class Selection:
    images: Tensor
    labels: Tensor
    positions: list[int]  # in the held-out images
    dropped: int  # unreliable images passed over on the way
    clean_scores: Mapping[str, Tensor]  # for each defence, on all the images that were scanned


@torch.no_grad()
def select_reliable(
    victims: Mapping[str, SetVictim], batches: Iterable[tuple[Tensor, Tensor]], wanted: int
) -> Selection:
    found: list[tuple[Tensor, Tensor, Tensor]] = []
    scores: dict[str, list[Tensor]] = {name: [] for name in victims}
    sets = {victim.model.particles for victim in victims.values()}  # defences that share particles share one pass
    scanned = kept = 0
    for images, labels in batches:
        logits = {particles: particles.all_logits(images) for particles in sets}
        for name, victim in victims.items():
            scores[name].append(victim.accuracy_from(logits[victim.model.particles], labels))
        reliable = torch.stack([batch[-1] == 1 for batch in scores.values()]).all(0)
        chosen = reliable.nonzero().flatten()[: wanted - kept]
        found.append((images[chosen], labels[chosen], chosen + scanned))
        scanned, kept = scanned + len(images), kept + len(chosen)
        if kept == wanted:
            break
    if not kept:
        raise DiscoError(f"None of the {scanned} images is classified correctly by every defence on every draw")
    images, labels, positions = map(torch.cat, zip(*found, strict=True))
    passed = int(positions[-1]) + 1 if kept == wanted else scanned
    clean_scores = {name: torch.cat(batches) for name, batches in scores.items()}
    return Selection(images, labels, positions.tolist(), passed - kept, clean_scores)
