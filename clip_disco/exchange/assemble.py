"""The `assemble` command: PEFT adapter folders -> a set, with one particle for each."""

import json
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from clip_disco import store
from clip_disco.config.use import Assembly
from clip_disco.data.seen import SeenImages
from clip_disco.errors import DiscoError
from clip_disco.exchange.layout import CONFIG, DESCRIPTION, HALVES, HEAD, PREFIX, WEIGHTS, Site, by_subfolder, sites
from clip_disco.files import new_folder, read_tensors
from clip_disco.models.adapters import AdapterParticles

log = logging.getLogger(__name__)

# PEFT's other initialisations, such as PiSSA, OLoRA, CorDA and LoftQ, change the weights under the adapter.
ON_UNCHANGED_WEIGHTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


@torch.no_grad()
def assemble_set(out: Path, given: Sequence[Path], settings: Assembly) -> None:
    folders = [folder for path in given for folder in _adapter_folders(path)]
    manifest, head, seen = _description(folders, settings.like)
    recipe, count = manifest.recipe, len(folders)
    router = recipe.router.model_copy(update={"size": min(recipe.router.size, count)})
    if router.policy == "gated" and count != recipe.model.particles:
        log.warning("The router was set up for other adapters. Check the accuracy with `clip-disco inspect`.")
    recipe = recipe.model_copy(update={"model": recipe.model.model_copy(update={"particles": count}), "router": router})
    with new_folder(out) as staging:
        particles = store.empty_adapters(manifest.model_copy(update={"recipe": recipe}), head, settings.pretrained)
        assert isinstance(particles, AdapterParticles)
        particles.head.load_state_dict({name.removeprefix("head."): tensor for name, tensor in head.items()})
        for index, folder in enumerate(folders):
            for name, places in by_subfolder(sites(particles)).items():
                _load_adapter(folder / name, places, index)
        store.save_set(staging, particles, recipe, manifest.data_digest, seen)
    print(f"Assembled a set of {count} particles in {out}")


def _adapter_folders(path: Path) -> list[Path]:
    """`path` itself, or the adapter folders in it, such as an export's."""

    def parts(folder: Path) -> list[Path]:
        return [part for part in (folder, *(folder / name for name in HALVES)) if (part / CONFIG).is_file()]

    folders = (
        [path] if parts(path) else sorted(filter(parts, path.glob("*/")), key=lambda found: (len(found.name), found))
    )
    if not folders:
        raise DiscoError(f"{path} is not a PEFT adapter folder: it has no {CONFIG}")
    if pickled := [part for folder in folders for part in parts(folder) if not (part / WEIGHTS).is_file()]:
        raise DiscoError(f"{pickled[0]} has no {WEIGHTS}. Pickled adapters are not opened.")
    return folders


def _description(folders: list[Path], like: str | None) -> tuple[store.Manifest, dict[str, Tensor], SeenImages | None]:
    """The backbone, classes and head that all the adapters share, and the images that any of them trained on."""
    found = [
        (
            folder,
            store.read_manifest(folder, DESCRIPTION),
            {f"head.{name}": t for name, t in read_tensors(folder / HEAD).items()},
        )
        for folder in folders
        if (folder / DESCRIPTION).is_file()
    ]
    if like:
        manifest = store.read_manifest(folder := store.locate(like))
        state = store.read_weights(folder, manifest)
        if found and store.has_shared(state):  # its exported adapters have another rank, and hold its strength
            manifest = manifest.changed({"recipe": found[0][1].recipe})
        found.insert(0, (folder, manifest, {name: t.float() for name, t in state.items() if name.startswith("head.")}))
    if not found:
        raise DiscoError(f"No folder has a {DESCRIPTION}. Name a set with the same backbone and classes: like=SET_DIR")
    first, manifest, head = found[0]
    for folder, other, other_head in found:
        same_head = head.keys() == other_head.keys() and all(torch.equal(head[name], other_head[name]) for name in head)
        if not (same_head and (other.classes, other.backbone) == (manifest.classes, manifest.backbone)):
            raise DiscoError(f"{folder} has another backbone, class list or head than {first}")
    others = [other.seen for _, other, _ in found if other.seen and other.seen != manifest.seen]
    return manifest, head, manifest.seen and manifest.seen.joined(others)


def _load_adapter(folder: Path, places: list[Site], particle: int) -> None:
    try:
        config = dict(json.loads((folder / CONFIG).read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        raise DiscoError(f"{folder / CONFIG} is damaged: {error}") from None
    if (start := config.get("init_lora_weights", True)) not in ON_UNCHANGED_WEIGHTS:
        raise DiscoError(
            f"{folder} was initialised with {start!r:.40}, which changes the backbone's own weights, and a set shares "
            f"one backbone. Convert it to plain LoRA with PEFT's `path_initial_model_for_weight_conversion`."
        )
    # An adapter may have been made on the whole model, or on its image tower.
    tensors = {
        "visual." + name.removeprefix(PREFIX).removeprefix("visual."): tensor.float()
        for name, tensor in read_tensors(folder / WEIGHTS).items()
    }
    for site in places:
        down, up = (tensors.pop(f"{site.module}.lora_{factor}.weight", None) for factor in "AB")
        if down is None or up is None:
            raise DiscoError(f"{folder} has no adapter for {site.path}: all particles must adapt the same layers")
        _split_into(site, particle, down, up * _scale(config, site.path, len(down), folder), folder)
    if tensors:
        raise DiscoError(
            f"{folder} holds {next(iter(tensors))}, which this set's plain LoRA adapters have no place for"
        )


def _scale(config: dict[str, Any], path: str, rank: int, folder: Path) -> float:
    patterns = config.get("alpha_pattern") or {}
    if unread := [key for key in patterns if not key.replace(".", "_").isidentifier()]:
        raise DiscoError(f"{folder / CONFIG}: alpha_pattern should name layers, and not hold the pattern {unread[0]!r}")
    alpha = next((value for key, value in patterns.items() if f".{path}".endswith(f".{key}")), config.get("lora_alpha"))
    if not isinstance(alpha, int | float):
        raise DiscoError(f"{folder / CONFIG} is not a LoRA configuration: it has no lora_alpha")
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _split_into(site: Site, particle: int, down: Tensor, up: Tensor, folder: Path) -> None:
    _, rank, inputs = (first := next(iter(site.loras.values()))).lora_A.shape
    joined, outputs = rank * len(site.loras), first.lora_B.shape[1]
    if (down.shape, up.shape) != ((joined, inputs), (site.parts * outputs, joined)):
        raise DiscoError(f"{folder}: {site.path} should have an adapter of rank {joined} for {inputs} inputs")
    blocks = up.view(site.parts, outputs, len(site.loras), rank)
    for column, (part, lora) in enumerate(site.loras.items()):
        lora.lora_A[particle], lora.lora_B[particle] = down.split(rank)[column], blocks[part, :, column] / lora.scale
        blocks[part, :, column] = 0
    if blocks.any():
        raise DiscoError(f"{folder}: {site.path} shares one adapter among q, k and v, and a set needs one for each")
