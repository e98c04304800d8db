"""Choose the images to attack: those that every defence classifies correctly on every draw."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from clip_disco.defences.base import Defence
from clip_disco.defences.disco import Disco
from clip_disco.errors import DiscoError
from clip_disco.models.base import Particles
from clip_disco.terminal import progress_bar

CLEAN_DRAWS = 4  # for each image's share in a clean accuracy, where every draw costs a pass


@dataclass(frozen=True)
class Selection:
    positions: list[int]  # in the held-out images
    dropped: int  # unreliable images passed over on the way
    clean_scores: dict[str, list[float]]  # for each defence, on all the images that were scanned
    unreadable: Sequence[str] = ()  # why, for each image that the scan left out


@torch.no_grad()
def select_reliable(
    judges: Mapping[str, Defence],
    batches: Iterable[tuple[Tensor, Tensor]],
    wanted: int,
    least_scanned: int,
    draws: int,
    target: int | None = None,
) -> Selection:
    """Images of the `target` class are neither chosen nor counted as dropped."""
    positions: list[int] = []
    of_target: list[int] = []
    scores: dict[str, list[float]] = {name: [] for name in judges}
    sampled = [judge for judge in judges.values() if judge.is_random and not _scored_from_logits(judge)]
    scanned = 0
    with progress_bar("choosing images", wanted, "image", leave=False) as bar:
        for images, labels in batches:
            found = _clean_scores(judges, images, labels, draws)
            for name, values in found.items():
                scores[name] += values.tolist()
            is_other = labels.cpu() != (-1 if target is None else target)
            candidates = ((torch.stack(list(found.values())) == 1).all(0) & is_other).nonzero().flatten()
            of_target += (scanned + (~is_other).nonzero().flatten()).tolist()
            while len(candidates) and (needed := wanted - len(positions)):
                passing, candidates = candidates[:needed], candidates[needed:]
                for judge in sampled:
                    if len(passing):
                        passing = passing[judge.accuracy(images[passing], labels[passing], draws) == 1]
                positions += (passing + scanned).tolist()
                bar.update(len(passing))
            scanned += len(images)
            if len(positions) == wanted and scanned >= least_scanned:
                break
    if not positions:
        raise DiscoError(f"None of the {scanned} images is classified correctly by every defence on every draw")
    passed = positions[-1] + 1 if len(positions) == wanted else scanned
    return Selection(positions, passed - len(positions) - sum(place < passed for place in of_target), scores)


def _scored_from_logits(judge: Defence) -> bool:
    return isinstance(judge, Disco) and judge.needs_no_passes


def _clean_scores(judges: Mapping[str, Defence], images: Tensor, labels: Tensor, draws: int) -> dict[str, Tensor]:
    """Defences that average the same particles share one pass."""
    sharing = {name: judge for name, judge in judges.items() if isinstance(judge, Disco) and _scored_from_logits(judge)}
    needed: dict[Particles, int] = {}
    for judge in sharing.values():
        needed[judge.particles] = max(needed.get(judge.particles, 0), judge.router.particles)
    logits = {particles: particles.all_logits(images, first=count) for particles, count in needed.items()}
    return {
        name: sharing[name].accuracy(images, labels, draws, logits[sharing[name].particles])
        if name in sharing
        else judge.accuracy(images, labels, min(draws, CLEAN_DRAWS))
        for name, judge in judges.items()
    }
