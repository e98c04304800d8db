"""Untrained particles for a recipe."""

import logging
from dataclasses import replace

import numpy as np
import torch

from clip_disco.config.recipe import AdapterModel, CnnModel, HeadSettings, Recipe
from clip_disco.data.batches import Batches
from clip_disco.data.class_names import class_words, mean_nothing
from clip_disco.data.labelled import LabelledImages
from clip_disco.data.splits import place_in_class
from clip_disco.data.unlabelled import NO_LABEL
from clip_disco.models.base import Particles
from clip_disco.models.cnn import CnnParticles
from clip_disco.seeds import derive_seed

log = logging.getLogger(__name__)

IMAGES_PER_CLASS_MEAN = 16


def checked(recipe: Recipe) -> Recipe:
    """Refuse an unusable backbone before any data or weights download, and make its paths absolute."""
    if isinstance(recipe.model, CnnModel):
        return recipe
    from clip_disco.models.backbone import check_backbone, with_absolute_paths, with_preprocessing  # slow

    model = with_absolute_paths(recipe.model)
    check_backbone(model)
    return recipe.model_copy(update={"model": with_preprocessing(model)})


def with_head(recipe: Recipe, classes: list[str], earlier: bool | None) -> Recipe:
    """Settle `model.head.trainable`. `earlier` is what the run or the set that this one goes on from had."""
    if isinstance(recipe.model, CnnModel):
        return recipe
    head = recipe.model.head
    # The user's own template may give numbers a meaning, as the quickstart's does for digits.
    lacks_words = head.templates == HeadSettings().templates and mean_nothing(classes, head.descriptions)
    trainable = next(choice for choice in (head.trainable, earlier, lacks_words) if choice is not None)
    if lacks_words and not trainable:
        log.warning("Class names such as %s say nothing to CLIP. model.head.trainable=true suits them.", classes[:3])
    elif lacks_words and head.trainable is None:
        log.info("Class names such as %s say nothing to CLIP, so the head is trained", classes[:3])
    model = recipe.model.model_copy(update={"head": head.model_copy(update={"trainable": trainable})})
    return recipe.model_copy(update={"model": model})


def new_particles(recipe: Recipe, classes: list[str], train: LabelledImages, device: torch.device) -> Particles:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(recipe.seed, "weights"))
        if isinstance(recipe.model, CnnModel):
            particles = CnnParticles(recipe.model, classes)
            particles.preprocess = particles.preprocess.model_copy(update={"bits": recipe.data.bits})
            return particles.to(device)
        return _new_adapters(recipe.model, classes, train, device, recipe.data.bits, recipe.hardens_adapters)


def _new_adapters(
    model: AdapterModel,
    classes: list[str],
    train: LabelledImages,
    device: torch.device,
    bits: int | None,
    is_hardened: bool,
) -> Particles:
    # open_clip takes seconds to import, and CNNs do without it.
    from clip_disco.models.adapters import AdapterParticles
    from clip_disco.models.backbone import load_backbone
    from clip_disco.models.first_head import class_mean_head, zero_shot_head

    words = [] if model.head.trainable else class_words(classes, model.head.descriptions)
    backbone = load_backbone(model)
    backbone = replace(backbone, preprocess=backbone.preprocess.model_copy(update={"bits": bits}))
    if model.head.trainable:
        train = train.take(train.labels != NO_LABEL)
        examples = train.take(np.flatnonzero(place_in_class(train.labels) < IMAGES_PER_CLASS_MEAN))
        head = class_mean_head(backbone, Batches(examples, backbone.preprocess, device), len(classes))
    else:
        head = zero_shot_head(backbone, words, model.head.templates, device)
    return AdapterParticles(backbone, model, classes, head, is_hardened).to(device)
