"""A training step as `finetune` takes it."""

from collections.abc import Callable
from itertools import repeat

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor

from clip_disco.config.recipe import Recipe
from clip_disco.models.base import Particles
from clip_disco.training.schedule import Schedule
from clip_disco.training.step import Stepper
from races.timing import DEVICE

STILL = 1e-12  # a learning rate at which all sides keep the same weights


def random_batch(particles: Particles, size: int) -> tuple[Tensor, Tensor]:
    images = torch.rand(size, *particles.preprocess.shape, device=DEVICE)
    return images, torch.randint(len(particles.classes), (size,), device=DEVICE)


def own_step(particles: Particles, recipe: Recipe, batch: tuple[Tensor, Tensor]) -> Callable[[], float]:
    """The loss, its gradients, the SVGD update and the optimiser. Like the peers, it has no hardening or views."""
    keys = {"train.batch_size": len(batch[0]), "train.lr": STILL, "train.hardening.passes": 0, "router.views": None}
    schedule = Schedule(recipe.changed(keys), np.zeros(1000 * len(batch[0]), int))
    stepper = Stepper(particles, schedule, "bf16", Accelerator(cpu=DEVICE.type == "cpu"))
    return lambda: stepper(2, repeat(batch))
