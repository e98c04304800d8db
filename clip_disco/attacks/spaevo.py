"""SparseEvo (Vo et al., ICLR 2022): evolve masks that take ever fewer pixels from a wrong image, under l0."""

import math

import torch
from torch import Tensor

from clip_disco.attacks.base import Attack
from clip_disco.attacks.label_oracle import LabelOracle
from clip_disco.attacks.norms import length, per_image
from clip_disco.attacks.rng import Rng
from clip_disco.attacks.starts import find_wrong_starts

DENSITIES = 109
POPULATION = 10
# The authors clear 4 pixels and mutate 4% at 32 x 32, and 196 pixels and 0.4% at 224 x 224.
CLEARED_SHARE = 1 / 256
MUTATION_AT_32, MUTATION_POWER = 0.04, -0.59


class SparseEvo(Attack):
    name = "spaevo"
    norm = "l0"
    sees = "labels"

    def run(self, oracle: LabelOracle, rng: Rng) -> None:
        starts, started = _salt_and_pepper(oracle, rng)
        find_wrong_starts(oracle, starts, started, rng)
        clean, positions = oracle.clean, starts[0, 0].numel()
        whole = (starts != clean).any(1).flatten(1)
        masks = whole[:, None].repeat(1, POPULATION, 1)
        fitness = torch.full((len(clean), POPULATION), torch.inf, device=clean.device)
        fitness[:, 0] = length("l2", starts - clean)

        def active_images() -> Tensor:
            active = oracle.active()
            return active[started[active]]

        def offer(indices: Tensor, children: Tensor) -> Tensor:
            """Each wrong child replaces the least fit member, if it is closer in l2. Says which were wrong."""
            images = torch.where(children.view(-1, 1, *clean.shape[2:]), starts[indices], clean[indices])
            wrong = oracle.is_adversarial(indices, images)
            distances, (worst, member) = length("l2", images - clean[indices]), fitness[indices].max(1)
            fitter = wrong & (distances < worst)
            if fitter.any():
                oracle.keep(indices[fitter], images[fitter])
                masks[indices[fitter], member[fitter]] = children[fitter]
                fitness[indices[fitter], member[fitter]] = distances[fitter]
            return wrong

        cleared = torch.full_like(oracle.everyone, max(1, round(CLEARED_SHARE * positions)))
        for _ in range(2 * POPULATION):
            active = active_images()
            if len(active := active[fitness[active].isinf().any(1)]):
                failed = active[~offer(active, _clear(whole[active], cleared[active], rng))]
                cleared[failed] = (cleared[failed] + 1) // 2

        mutation = min(MUTATION_AT_32 * (positions / 32**2) ** MUTATION_POWER, MUTATION_AT_32)
        while len(active := active_images()):
            best = fitness[active].argmin(1)
            first, second = rng.uniform(len(active), POPULATION).scatter_(1, best[:, None], -1.0).topk(2).indices.T
            crossed = torch.where(
                rng.below(2, len(active), positions).bool(), masks[active, first], masks[active, second]
            )
            crossed &= masks[active, best]
            offer(active, _clear(crossed, (mutation * crossed.sum(1)).long().clamp_min(1), rng))


def _clear(masks: Tensor, counts: Tensor, rng: Rng) -> Tensor:
    """Without `counts` random ones of their set bits."""
    most = int(counts.max())
    chosen = (rng.uniform(*masks.shape) + masks).topk(most).indices
    spared = torch.arange(most, device=masks.device) >= counts[:, None]
    return masks.scatter(1, chosen, spared & masks.gather(1, chosen))


def _salt_and_pepper(oracle: LabelOracle, rng: Rng) -> tuple[Tensor, Tensor]:
    """The sparsest wrong noisy image of two rising sweeps of the density, and whether there is one."""
    clean = oracle.clean
    starts, sparsest = clean.clone(), torch.full((len(clean),), math.inf, device=clean.device)
    densest = torch.ones_like(sparsest)
    for _ in range(0 if oracle.goal.is_targeted else 2):  # noise seldom has a chosen class
        searching = torch.ones_like(oracle.everyone, dtype=torch.bool)
        for step in range(1, DENSITIES + 1):
            active = oracle.active()
            if not len(active := active[searching[active]]):
                break
            density, uniform = densest[active] * step / DENSITIES, rng.uniform(len(active), 1, *clean.shape[2:])
            half = per_image(density / 2)
            noisy = clean[active].masked_fill(uniform < half, 0).masked_fill_(uniform >= 1 - half, 1)
            pixels = length("l0", noisy - clean[active])
            rows = (pixels < sparsest[active]).nonzero().flatten()
            rows = rows[oracle.is_adversarial(active[rows], noisy[rows])]
            found = active[rows]
            starts[found], sparsest[found], searching[found] = noisy[rows], pixels[rows], False
            densest[found] = (1.2 * density[rows]).clamp_max(1)
            oracle.keep(found, noisy[rows])
    return starts, sparsest.isfinite()
