"""`init_from`: start from a trained set, with more images or new classes."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from clip_disco import store
from clip_disco.config.recipe import AdapterModel, Recipe
from clip_disco.data.seen import SeenImages
from clip_disco.errors import DiscoError
from clip_disco.models.base import Particles
from clip_disco.training.checkpoint import decisive_settings
from clip_disco.training.earlier_sets import seen_by

log = logging.getLogger(__name__)

# A backbone is judged by its fingerprint, wherever it lies now, and prompts matter only to new classes.
FREE_KEYS = ("model.head.", "model.pretrained", "model.preprocess_as")


@dataclass(frozen=True)
class Parent:
    manifest: store.Manifest
    state: dict[str, Tensor]
    seen: SeenImages

    @classmethod
    def of(cls, recipe: Recipe) -> Self | None:
        if not recipe.init_from:
            return None
        folder = store.locate(recipe.init_from)
        manifest = store.read_manifest(folder)
        own, wanted = (_shape_settings(found) for found in (manifest.recipe, recipe))
        if changed := [f"{key}={value}" for key, value in own.items() if wanted.get(key) != value]:
            raise DiscoError(f"init_from: {folder} has {', '.join(changed)}, and the recipe must have the same")
        if not (seen := seen_by(manifest, allow_changed=True)):
            raise DiscoError(
                f"init_from: {folder} has no record of its images, so they could be taken for test images. "
                f"Put its data back at {manifest.recipe.data.source}, or a link to it."
            )
        if store.has_shared(state := store.read_weights(folder, manifest)) and not recipe.hardens_adapters:
            raise DiscoError(f"init_from: {folder} is hardened, so the recipe must harden too")
        return cls(manifest, state, seen)

    def extended(self, classes: list[str]) -> list[str]:
        """New classes come last, so that each logit keeps its meaning."""
        own = set(self.manifest.classes)
        return self.manifest.classes + [name for name in classes if name not in own]

    @torch.no_grad()
    def load_into(self, particles: Particles, recipe: Recipe) -> None:
        """The rows of new classes keep the start that they were given."""
        state, own = dict(self.state), self.manifest.recipe.model
        if isinstance(own, AdapterModel) and isinstance(recipe.model, AdapterModel) and self.manifest.backbone:
            identity = getattr(particles, "identity")  # noqa: B009
            self.manifest.backbone.check_same(identity)
            if bool(own.head.trainable) != bool(recipe.model.head.trainable):
                # Images lie far nearer to class means than to prompts, so rows of the two kinds cannot compete.
                log.warning("The head of init_from is of another kind, so only its adapters are taken over")
                state = {name: tensor for name, tensor in state.items() if not name.startswith("head.")}
        if (
            particles.preprocess != self.manifest.preprocess
            or getattr(particles, "identity", None) != self.manifest.backbone
        ):
            raise DiscoError(
                "init_from: its images were prepared in another way. Set its data.bits and model.preprocess_as."
            )
        if particles.has_shared and not store.has_shared(state):
            # What the set knows of the task must not be scaled down with the hardening.
            learnt = [name for name in state if name.startswith("adapters.")]
            state |= {name.replace("adapters", "shared", 1): state.pop(name)[:1] for name in learnt}
        for name, tensor in particles.own_state().items():
            if name in state:
                (tensor[: len(state[name])] if tensor.ndim else tensor).copy_(state[name])
        particles.forget()


def with_absolute_parent(recipe: Recipe) -> Recipe:
    if recipe.init_from and (folder := Path(recipe.init_from).expanduser()).is_dir():
        return recipe.model_copy(update={"init_from": str(folder.resolve())})
    return recipe


def _shape_settings(recipe: Recipe) -> dict[str, object]:
    keys = {key: value for key, value in decisive_settings(recipe).items() if key.startswith("model.")}
    if isinstance(recipe.model, AdapterModel):
        keys |= {"model.backbone": "an OpenCLIP model", "model.lora.targets": sorted(recipe.model.lora.targets)}
    return {key: value for key, value in keys.items() if not key.startswith(FREE_KEYS)}
