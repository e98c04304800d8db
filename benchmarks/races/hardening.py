"""A hardening step, against the same passes through PEFT."""

import random
from collections.abc import Iterator
from itertools import repeat
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.nn import functional as F

from clip_disco.config.recipe import Recipe
from clip_disco.models.adapters import AdapterParticles
from clip_disco.models.gates import fixed_gates
from clip_disco.training.passes import PartRng, RoutedPasses
from clip_disco.training.schedule import Schedule
from clip_disco.training.step import LONGEST_GRADIENT, Stepper
from races.adapters import TRAIN_BATCH, build
from races.peft_peer import SHARED, Peft
from races.steps import STILL, random_batch
from races.timing import DEVICE, Line, Options, compared, race

LEAST_COSINE = 0.995


class _PeftPasses(RoutedPasses):
    """PEFT cannot train a route for each image, so a whole batch shares one. It also skips the SVGD update."""

    def __init__(self, particles: AdapterParticles, recipe: Recipe, labels: np.ndarray) -> None:
        super().__init__(particles, recipe, "bf16", labels)
        self.peer = Peft(particles)
        self.layers = [layer for layer in self.peer.model.modules() if isinstance(layer, LoraLayer)]
        for layer in self.layers:
            for name in self.peer.names:
                layer.set_scale(name, 1 / self.router.size)

    def along(self, routes: list[list[str]], images: Tensor) -> Tensor:
        for layer, names in zip(self.layers, routes, strict=True):
            layer.set_adapter([SHARED, *names])
            for factors in (layer.lora_A, layer.lora_B):
                factors[SHARED].requires_grad_(not names)
        return self.peer.embeddings(images)[None].float()

    def _embeddings(self, strength: float, images: Tensor, rng: PartRng) -> Tensor:
        return self.along(
            [random.sample(self.peer.names, self.router.size * bool(strength)) for _ in self.layers], images
        )

    def step(self, images: Tensor, labels: Tensor) -> None:
        rng = PartRng(torch.Generator(DEVICE), len(images), slice(None))
        for loss in self(images, labels, labels, 1.0, rng):
            loss.backward()
            nn.utils.clip_grad_norm_(self.peer.weights, LONGEST_GRADIENT)
            self.peer.optimiser.step()
            self.peer.optimiser.zero_grad()


def against_peft(options: Options) -> Iterator[Line]:
    particles, recipe = build(options, None, is_hardened=True)
    recipe = recipe.changed({"train.batch_size": TRAIN_BATCH, "train.lr": STILL, "train.hardening.lr": STILL})
    batch, labels = random_batch(particles, TRAIN_BATCH), np.arange(100 * len(particles.classes)) // 100
    peer = _PeftPasses(particles, recipe, labels)
    with torch.no_grad():
        first_two = (torch.arange(particles.count, device=DEVICE) < 2).expand(1, TRAIN_BATCH, -1) / 2
        own = particles.embeddings(batch[0], fixed_gates(first_two))
        theirs = peer.along([peer.peer.names[:2]] * len(peer.layers), batch[0])
    if F.cosine_similarity(own, theirs, dim=-1).min() < LEAST_COSINE:
        raise RuntimeError("PEFT's embeddings disagree with ours by more than rounding")
    schedule = Schedule(recipe, labels)
    stepper = Stepper(particles, schedule, "bf16", Accelerator(cpu=DEVICE.type == "cpu"))
    runners: Any = {"ours": lambda: stepper(schedule.steps // 2, repeat(batch)), "PEFT": lambda: peer.step(*batch)}
    seconds = race(runners, options.rounds)
    yield compared("Hardening step", seconds["ours"], "PEFT", seconds["PEFT"], TRAIN_BATCH)
