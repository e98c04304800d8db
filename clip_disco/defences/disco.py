"""Disco: answer each image with the mean logits of a fresh choice of particles."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from clip_disco import store
from clip_disco.config.reading import Settings, validate
from clip_disco.config.recipe import Precision, RouterSettings
from clip_disco.data.images import check_pixels
from clip_disco.errors import DiscoError
from clip_disco.particles.base import Particles
from clip_disco.routing import Router, router_for

log = logging.getLogger(__name__)


class Disco(nn.Module):
    def __init__(self, particles: Particles, router: Router, precision: Precision = "fp32") -> None:
        super().__init__()
        self.particles, self.router, self.precision = particles, router, precision
        self.classes, self.preprocess = particles.classes, particles.preprocess
        self.eval()

    def train(self, mode: bool = True) -> Self:
        """Stays in eval mode inside a host model: queries must never update batch-norm statistics."""
        return super().train(False)

    def forward(self, images: Tensor) -> Tensor:
        """[B, C, H, W] floats in [0, 1] -> [B, classes] logits, with a fresh draw for each image."""
        images = self.checked(images)
        return self.router.answers(self.particles, images, 1, self.precision)[0]

    def particle_logits(self, images: Tensor, precision: Precision | None = None) -> Tensor:
        """[K, B, classes]."""
        images = self.checked(images)
        return self.particles.all_logits(images, precision or self.precision, first=self.router.particles)

    def checked(self, images: Tensor) -> Tensor:
        """On the model's device, if they are pixels of the right shape."""
        check_pixels(images)
        if images.shape[1:] != self.preprocess.shape:
            raise DiscoError(
                f"Expected images of shape [B, {', '.join(map(str, self.preprocess.shape))}], got "
                f"{list(images.shape)}. model.preprocess turns a PIL image into one."
            )
        return images.to(self.particles.device, torch.float32)


class _LoadOptions(Settings):
    precision: Precision
    seed: int | None
    router: RouterSettings


def load(
    path: str | Path,
    *,
    device: str | torch.device = "cpu",
    precision: Precision = "fp32",
    seed: int | None = None,
    router: Mapping[str, Any] | None = None,
    pretrained: str | Path | None = None,
) -> Disco:
    """Load a trained set, from a folder or a Hub name, as a module from [0, 1] pixels to logits.

    `seed` fixes the draws, for experiments only: whoever knows it knows every route. `router` overrides keys
    of the recipe's router. `pretrained` names the backbone's weights where they have moved.
    """
    folder = store.locate(path)
    manifest = store.read_manifest(folder)
    router = manifest.recipe.router.model_dump() | dict(router or {})
    options = validate(_LoadOptions, {"precision": precision, "seed": seed, "router": router})
    if options.router.policy == "gated" and manifest.backbone is None:
        raise DiscoError("router.policy=gated mixes adapters in one backbone, and this is a set of CNNs")
    if options.router.policy == "gated" and options.router.spread is None and manifest.recipe.model.particles > 1:
        log.warning("%s has no calibrated router.spread, so it is 0. This weakens the defence: give one.", folder)
    draws = router_for(options.router, manifest.recipe.model.particles, options.seed)
    particles = store.load_particles(folder, manifest, str(pretrained) if pretrained else None)
    return Disco(particles.to(device), draws, precision)
