"""Untrained particles for a recipe."""

import numpy as np
import torch

from clip_disco.config.recipe import AdapterModel, CnnModel, Recipe
from clip_disco.data.batches import Batches
from clip_disco.data.class_names import class_words
from clip_disco.data.labelled import LabelledImages
from clip_disco.data.roles import place_in_class
from clip_disco.particles.base import Particles
from clip_disco.particles.cnn import CnnParticles
from clip_disco.seeds import derive_seed

IMAGES_PER_CLASS_MEAN = 16


def checked(recipe: Recipe) -> Recipe:
    """Refuse an unusable backbone before any data or weights download, and make its paths absolute."""
    if isinstance(recipe.model, CnnModel):
        return recipe
    from clip_disco.particles.backbone import check_backbone, with_absolute_paths  # imports open_clip

    model = with_absolute_paths(recipe.model)
    check_backbone(model)
    return recipe.model_copy(update={"model": model})


def new_particles(recipe: Recipe, classes: list[str], train: LabelledImages, device: torch.device) -> Particles:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(recipe.seed, "weights"))
        if isinstance(recipe.model, CnnModel):
            return CnnParticles(recipe.model, classes).to(device)
        return _new_adapters(recipe.model, classes, train, device)


def _new_adapters(model: AdapterModel, classes: list[str], train: LabelledImages, device: torch.device) -> Particles:
    # open_clip takes seconds to import, and CNNs do without it.
    from clip_disco.particles.adapters import AdapterParticles
    from clip_disco.particles.backbone import load_backbone
    from clip_disco.particles.head import class_mean_head, zero_shot_head

    words = [] if model.head.trainable else class_words(classes, model.head.descriptions)
    backbone = load_backbone(model)
    if model.head.trainable:
        examples = train.take(np.flatnonzero(place_in_class(train.labels) < IMAGES_PER_CLASS_MEAN))
        head = class_mean_head(backbone, Batches(examples, backbone.preprocess, device), len(classes))
    else:
        head = zero_shot_head(backbone, words, model.head.templates, device)
    return AdapterParticles(backbone, model, classes, head).to(device)
