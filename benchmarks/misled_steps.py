"""How often a set's routing misleads a search, by subset size (the paper's proposition 2).

    python benchmarks/misled_steps.py SET_DIR...

A step is one of Square's, from its first point, under l-infinity. It is misled where two fresh subsets show the
margin moving the other way than all particles do.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import clip_disco
from clip_disco import store
from clip_disco.answers import margin
from clip_disco.attacks.rng import Rng
from clip_disco.config.study import HeldOutData
from clip_disco.data.images import to_unit_range
from clip_disco.defences.disco import Disco
from clip_disco.defences.routing import SubsetRouter
from clip_disco.diversity import divergence_from_ensemble
from clip_disco.evaluation.held_out import held_out_images
from clip_disco.hardware import default_device, keep_freed_memory
from clip_disco.intervals import paired_difference
from clip_disco.terminal import print_table

DRAWS = 50


def step_logits(model: Disco, images: Tensor, radius: float, side: int, steps: int) -> tuple[Tensor, list[Tensor]]:
    """Every particle's logits at the start, and after each of `steps` steps from there."""
    rng, (count, channels, height, width) = Rng(0, images.device), images.shape
    stripes = radius * rng.signs(count, channels, 1, width).expand_as(images)
    after = []
    for _ in range(steps):
        top, left = (int(rng.below(size - side + 1)) for size in (height, width))
        changes = stripes.clone()
        changes[..., top : top + side, left : left + side] = radius * rng.signs(count, channels, 1, 1)
        after.append(model.particle_logits((images + changes).clamp(0, 1)))
    return model.particle_logits((images + stripes).clamp(0, 1)), after


def misled_share(model: Disco, size: int, images: Tensor, labels: Tensor, start: Tensor, after: list[Tensor]) -> str:
    router = SubsetRouter(model.particles.count, size, seed=0)

    def drawn(logits: Tensor) -> Tensor:
        return margin(router.answers(model.particles, images, DRAWS, "fp32", logits), labels)

    agreement = [
        (drawn(logits) - drawn(start)) * (margin(logits.mean(0), labels) - margin(start.mean(0), labels))
        for logits in after
    ]
    shares = (torch.cat(agreement) < 0).double().mean(0).cpu()
    return str(paired_difference(shares, torch.zeros_like(shares)))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sets", nargs="+", type=Path)
    parser.add_argument("--sizes", nargs="+", type=int, default=[1, 3, 5, 8])
    parser.add_argument("--radius", type=float, default=0.15)
    parser.add_argument("--side", type=int, default=9)
    parser.add_argument("--images", type=int, default=200)
    parser.add_argument("--steps", type=int, default=20)
    options, rows = parser.parse_args(), []
    keep_freed_memory()
    for folder in options.sets:
        model = clip_disco.load(folder, device=default_device())
        test = held_out_images(store.read_manifest(folder), HeldOutData()).first(options.images)
        images = model.checked(to_unit_range(test.read(np.arange(len(test)), model.preprocess)))
        labels = torch.tensor(test.labels, device=images.device).long()
        start, after = step_logits(model, images, options.radius, options.side, options.steps)
        shares = [misled_share(model, size, images, labels, start, after) for size in options.sizes]
        rows.append([folder.name, f"{divergence_from_ensemble(start).mean():.4f}", *shares])
    header = ["Set", "JS", *(f"Size {size}" for size in options.sizes)]
    print_table(f"Misled steps on {options.images} test images (95% interval)", header, rows)


if __name__ == "__main__":
    main()
