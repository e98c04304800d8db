"""Load an OpenCLIP model, and identify its image tower."""

import logging
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args

import open_clip
import torch
from open_clip.transform import PreprocessCfg, merge_preprocess_dict
from open_clip.transformer import VisionTransformer

from clip_disco.config.recipe import AdapterModel, Network
from clip_disco.data.images import Preprocess
from clip_disco.errors import DiscoError
from clip_disco.models.clip_tower import ClipTower
from clip_disco.models.identity import HUB, LOCAL, LOCAL_WEIGHTS, Backbone, BackboneIdentity, fingerprint
from clip_disco.models.timm_tower import TimmTower

log = logging.getLogger(__name__)

OPENAI = "openai"
TIMM_VITS = ("vit", "eva", "naflexvit")  # how the names of timm's ViT families start


def with_absolute_paths(model: AdapterModel) -> AdapterModel:
    """The same settings, valid from any working directory."""
    if model.backbone.startswith(LOCAL):
        folder = Path(model.backbone.removeprefix(LOCAL)).expanduser().resolve()
        return model.model_copy(update={"backbone": f"{LOCAL}{folder}", "pretrained": None})
    if model.pretrained and Path(model.pretrained).expanduser().is_file():
        # Not resolved: a link in the Hub's cache would lose its .safetensors ending.
        return model.model_copy(update={"pretrained": str(Path(model.pretrained).expanduser().absolute())})
    return model


def check_backbone(model: AdapterModel) -> None:
    """Refuse what cannot work, before any weights download."""
    name = model.backbone
    if name.startswith(LOCAL) and not (Path(name.removeprefix(LOCAL)) / LOCAL_WEIGHTS).is_file():
        raise DiscoError(f"model.backbone: {name.removeprefix(LOCAL)} has no {LOCAL_WEIGHTS}")
    try:
        config = open_clip.get_model_config(name)
    except (OSError, ValueError) as error:
        raise DiscoError(f"model.backbone: cannot read the configuration of {name}: {error}") from None
    if config is None:
        similar = get_close_matches(name, [*open_clip.list_models(), *get_args(Network)])
        raise DiscoError(f"model.backbone: {name!r} is not known. Similar names: {similar}")
    vision = config.get("vision_cfg", {})
    timm_name = vision.get("timm_model_name")
    is_vit = timm_name.startswith(TIMM_VITS) if timm_name else isinstance(vision.get("layers"), int)
    if not is_vit or "genlip_cfg" in config:
        raise DiscoError(f"model.backbone: {name} has no ViT image tower, and adapters need one")
    if not timm_name:
        check_last_blocks(model, vision["layers"])
    if model.pretrained and not name.startswith((LOCAL, HUB)):
        _check_pretrained(name, model.pretrained, config.get("quick_gelu", False))


def check_last_blocks(model: AdapterModel, depth: int) -> None:
    if (model.lora.last_blocks or depth) > depth:
        raise DiscoError(f"model.lora.last_blocks is {model.lora.last_blocks}, but the tower has {depth} blocks")


def _check_pretrained(name: str, pretrained: str, quick_gelu: bool) -> None:
    if tag := open_clip.get_pretrained_cfg(name, pretrained):
        if tag.get("quick_gelu", False) != quick_gelu:
            right = name.removesuffix("-quickgelu") if quick_gelu else f"{name}-quickgelu"
            raise DiscoError(
                f"model.backbone: the {pretrained} weights were trained with another activation than "
                f"{name} has. Use model.backbone={right}."
            )
    elif not Path(pretrained).is_file():
        tags = open_clip.list_pretrained_tags_by_model(name)
        raise DiscoError(f"model.pretrained: {pretrained!r} is neither a file nor one of {name}'s tags: {tags}")
    elif not pretrained.endswith(".safetensors"):
        raise DiscoError(f"model.pretrained: {pretrained} must be a .safetensors file; pickles are not opened")


def with_preprocessing(model: AdapterModel) -> AdapterModel:
    """A file of weights does not say how its images are prepared, so a tag must: the one named, or any if all agree."""
    name, tags = model.backbone, open_clip.list_pretrained_tags_by_model(model.backbone)
    if ":" in name or not model.pretrained or open_clip.get_pretrained_cfg(name, model.pretrained):
        if model.preprocess_as:
            raise DiscoError("model.preprocess_as is only for a model.pretrained that names a file")
        return model
    if model.preprocess_as:
        if model.preprocess_as not in (OPENAI, *tags):
            raise DiscoError(f"model.preprocess_as: {model.preprocess_as!r} is neither {OPENAI} nor one of {tags}")
        return model
    ways: dict[str, list[str]] = {}
    for tag in tags:
        ways.setdefault(str(_preprocessing(name, tag)), []).append(tag)
    if len(ways) > 1:
        choices = [f"  model.preprocess_as={found[0]}, like {', '.join(found)}: {way}" for way, found in ways.items()]
        raise DiscoError("\n".join([f"Weights for {name} differ in their preprocessing. Choose the file's:", *choices]))
    is_usual = not tags or _preprocessing(name, tags[0]) == _preprocessing(name, OPENAI)
    return model if is_usual else model.model_copy(update={"preprocess_as": tags[0]})


def _preprocessing(name: str, tag: str) -> dict[str, Any]:
    """A tag that the backbone lacks gives open_clip's defaults, which are OpenAI's."""
    found = merge_preprocess_dict(PreprocessCfg(), open_clip.get_pretrained_cfg(name, tag))
    return {key: found[key] for key in ("mean", "std", "interpolation", "resize_mode")}


def load_backbone(model: AdapterModel) -> Backbone:
    check_backbone(model)
    brings_weights = model.backbone.startswith((LOCAL, HUB))
    if not (brings_weights or model.pretrained):
        log.warning("model.pretrained is null: the backbone has random weights")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # without pretrained weights, a set must find the same again
        try:
            clip = open_clip.create_model(
                model.backbone,
                pretrained=None if brings_weights else model.pretrained,
                require_pretrained=brings_weights,
                force_preprocess_cfg=model.preprocess_as and _preprocessing(model.backbone, model.preprocess_as),
            )
        except Exception as error:  # open_clip passes on the errors of the Hub client and of safetensors
            raise DiscoError(f"Cannot load the backbone {model.backbone}: {error}") from None
    clip.eval().requires_grad_(False)
    tower = ClipTower(clip.visual) if isinstance(clip.visual, VisionTransformer) else TimmTower(clip.visual)
    check_last_blocks(model, len(tower.blocks))
    pixels = clip.visual.preprocess_cfg
    size = pixels["size"]
    preprocess = Preprocess(
        size=(size, size) if isinstance(size, int) else size,
        resize=pixels["resize_mode"],
        interpolation="bilinear" if pixels["interpolation"] == "bilinear" else "bicubic",
    )
    identity = BackboneIdentity(
        weights=fingerprint(clip.visual),
        activation=tower.activation(),
        mean=pixels["mean"],
        std=pixels["std"],
        tower_parameters=sum(weight.numel() for weight in clip.visual.parameters()),
        checkpoint_parameters=sum(weight.numel() for weight in clip.parameters()),
    )
    return Backbone(model.backbone, clip, tower, preprocess, identity, _repository(model))


def _repository(model: AdapterModel) -> str | None:
    """On the Hugging Face Hub, where the weights come from there."""
    if ":" in model.backbone:
        return model.backbone.removeprefix(HUB) if model.backbone.startswith(HUB) else None
    return open_clip.get_pretrained_cfg(model.backbone, model.pretrained or "").get("hf_hub", "").rstrip("/") or None
