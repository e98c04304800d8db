"""Sets of CNNs, against a Python loop over their networks. Both sides run channels-last, in bf16."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from clip_disco.config.reading import read_settings
from clip_disco.config.recipe import Recipe
from clip_disco.config.shipped import find_recipe
from clip_disco.defences.disco import Disco
from clip_disco.defences.routing import SubsetRouter
from clip_disco.models.cnn import CnnParticles, centred_pixels
from clip_disco.models.networks import HalvingPool
from clip_disco.training.objectives import particle_losses
from clip_disco.training.svgd import apply_svgd
from races.steps import STILL, own_step, random_batch
from races.timing import DEVICE, Line, Options, compared, race

BATCH = 128


def use_torchs_pools(networks: nn.Module) -> None:
    for parent in list(networks.modules()):
        for name, layer in parent.named_children():
            if isinstance(layer, HalvingPool):
                setattr(parent, name, nn.MaxPool2d(2))


class Loop:
    def __init__(self, particles: CnnParticles, recipe: Recipe) -> None:
        self.particles, self.recipe = copy.deepcopy(particles), recipe
        use_torchs_pools(self.particles)
        self.optimiser = torch.optim.AdamW(self.particles.parameters(), STILL, fused=True)

    def train_step(self, images: Tensor, labels: Tensor) -> float:
        centred = centred_pixels(images)
        with torch.autocast(DEVICE.type, torch.bfloat16):
            logits = torch.stack([network(centred) for network in self.particles.networks])
        loss = F.cross_entropy(logits.mean(0), labels) + particle_losses(logits, labels).mean()
        loss.backward()
        apply_svgd(self.particles, self.recipe.train.svgd)
        self.optimiser.step()
        self.optimiser.zero_grad()
        return loss.item()

    def answers(self, images: Tensor, members: Tensor) -> Tensor:
        sums = images.new_zeros(len(images), len(self.particles.classes))
        with torch.autocast(DEVICE.type, torch.bfloat16):
            for index in members.unique().tolist():
                rows = (members == index).any(0).nonzero().flatten().to(DEVICE, non_blocking=True)
                sums.index_add_(0, rows, self.particles.networks[index](centred_pixels(images[rows])))
        return sums / len(members)


def against_a_loop(options: Options) -> Iterator[Line]:
    for name in ("mnist", "cifar10") if DEVICE.type == "cuda" else ("mnist",):
        recipe: Any = read_settings(Recipe, find_recipe(name), ["data.augment={}"])
        particles = CnnParticles(recipe.model, list("0123456789")).to(DEVICE)
        loop, batch, kind = Loop(particles, recipe), random_batch(particles, BATCH), recipe.model.backbone
        steps: Any = {"ours": own_step(particles, recipe, batch), "loop": partial(loop.train_step, *batch)}
        if abs(steps["ours"]() / steps["loop"]() - 1) > 0.01:
            raise RuntimeError("The loop's loss disagrees with ours by more than rounding")
        seconds = race(steps, options.rounds)
        yield compared(f"Training step, {particles.count} {kind}", seconds["ours"], "loop", seconds["loop"], BATCH)

        loop.particles.eval().load_own_state(particles.own_state())
        model = Disco(particles.eval(), SubsetRouter(particles.count, recipe.router.size), "bf16")
        for size in (1, BATCH):
            yield _answers(model, loop, size, f"{model.router} {kind}, batch {size}", options.rounds)


@torch.no_grad()
def _answers(model: Disco, loop: Loop, size: int, work: str, rounds: int) -> Line:
    router: Any = model.router
    (images, _), members = random_batch(model.particles, size), router.draw(size)
    own = model.particles(images, members, "bf16")
    if (own.mean(0) - loop.answers(images, members)).std() > own.std(0).mean() / 10:
        raise RuntimeError("The loop's logits disagree with ours by more than rounding")
    # The loop keeps one draw, so that cuDNN has seen all of its shapes. Ours draws afresh.
    seconds = race({"ours": partial(model, images), "loop": partial(loop.answers, images, members)}, rounds)
    return compared(work, seconds["ours"], "loop", seconds["loop"], size)
