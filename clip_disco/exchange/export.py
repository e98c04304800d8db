"""The `export` command: each particle as a PEFT adapter folder, with the set itself and a model card."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from jinja2 import Environment, PackageLoader, StrictUndefined
from torch import Tensor

from clip_disco import store
from clip_disco.config.recipe import AdapterModel, Recipe
from clip_disco.config.use import Exchange
from clip_disco.defences.disco import Disco
from clip_disco.errors import DiscoError
from clip_disco.exchange.layout import CONFIG, DESCRIPTION, HEAD, PREFIX, WEIGHTS, Site, by_subfolder, sites
from clip_disco.files import new_folder
from clip_disco.models.adapters import AdapterParticles
from clip_disco.models.identity import LOCAL


def export_set(location: str, out: Path, settings: Exchange) -> None:
    folder = store.locate(location)
    manifest = store.read_manifest(folder)
    if not isinstance(manifest.recipe.model, AdapterModel):
        raise DiscoError(f"{location} is a set of CNNs, and has no adapters. Its {store.WEIGHTS} holds each network.")
    with new_folder(out) as staging:
        particles = store.load_particles(folder, manifest, settings.pretrained)
        assert isinstance(particles, AdapterParticles)
        manifest = _without_paths(manifest)
        alone = _standalone(manifest, particles)
        description, groups = store.manifest_text(alone), by_subfolder(sites(particles))
        model = alone.recipe.model
        assert isinstance(model, AdapterModel)
        for index in range(particles.count):
            own = staging / f"particle_{index}"
            for name, places in groups.items():
                (own / name).mkdir(parents=True)
                (own / name / CONFIG).write_text(json.dumps(_peft_config(places, model), indent=1))
                (own / name / WEIGHTS).write_bytes(
                    safetensors.torch.save(_peft_tensors(places, index), {"format": "pt"})
                )
            (own / HEAD).write_bytes(safetensors.torch.save(particles.head.state_dict()))
            (own / DESCRIPTION).write_text(description, encoding="utf-8")
        (staging / store.MANIFEST).write_text(store.manifest_text(manifest), encoding="utf-8")
        (staging / store.WEIGHTS).write_bytes(store.weights_bytes(folder, manifest))
        (staging / "README.md").write_text(_model_card(alone, folder, list(groups)), encoding="utf-8")
    print(f"Wrote {particles.count} PEFT adapters and a model card to {out}")


def _standalone(manifest: store.Manifest, particles: AdapterParticles) -> store.Manifest:
    """Fold a hardened set's shared adapter and its strength into each particle, and describe the result."""
    if not particles.has_shared:
        return manifest
    served = Disco.of(particles, manifest.recipe.router)
    for block, layers in particles.adapters.items():
        for name, lora in layers.items():
            lora.absorb(particles.shared[block][name], served.strength)
    model = manifest.recipe.model
    assert isinstance(model, AdapterModel)
    changes: dict[str, Any] = {"model.lora.rank": 2 * model.lora.rank, "model.lora.alpha": 2 * model.lora.alpha}
    changes |= {"router.views": served.views.settings(), "router.strength": 1.0}
    return manifest.changed({"recipe": manifest.recipe.changed(changes)})


def _without_paths(manifest: store.Manifest) -> store.Manifest:
    """An export is for others, who should not learn where this machine keeps its data, or whose it is."""

    def name_alone(path: str | None) -> str | None:
        return f"./{Path(path).name}" if path and Path(path).is_absolute() else path

    def from_home(path: str) -> str:
        return f"~/{Path(path).relative_to(Path.home())}" if Path(path).is_relative_to(Path.home()) else path

    recipe = manifest.recipe
    data = recipe.data.model_copy(
        update={key: name_alone(getattr(recipe.data, key)) for key in ("source", "labels", "unlabelled")}
    )
    # A local backbone keeps its place, or the export would not load here.
    model = _with_backbone_paths(recipe, from_home)
    changes = {"output_dir": ".", "init_from": name_alone(recipe.init_from), "data": data, "model": model}
    return manifest.model_copy(update={"recipe": recipe.model_copy(update=changes)})


def _with_backbone_paths(recipe: Recipe, change: Callable[[str], str]) -> AdapterModel:
    model = recipe.model
    assert isinstance(model, AdapterModel)
    if model.backbone.startswith(LOCAL):
        return model.model_copy(update={"backbone": LOCAL + change(model.backbone.removeprefix(LOCAL))})
    return model.model_copy(update={"pretrained": model.pretrained and change(model.pretrained)})


def _peft_config(places: list[Site], model: AdapterModel) -> dict[str, Any]:
    joined = {site.path: len(site.loras) for site in places if len(site.loras) > 1}
    return {
        "peft_type": "LORA",
        "r": model.lora.rank,
        "lora_alpha": model.lora.alpha,
        "target_modules": [site.path for site in places if not site.is_parameter],
        "target_parameters": [site.path for site in places if site.is_parameter] or None,
        "rank_pattern": {path: count * model.lora.rank for path, count in joined.items()},
        "alpha_pattern": {path: count * model.lora.alpha for path, count in joined.items()},
        "inference_mode": True,
    }


def _peft_tensors(places: list[Site], particle: int) -> dict[str, Tensor]:
    tensors = {}
    for site in places:
        ups = [lora.lora_B[particle] for lora in site.loras.values()]
        blocks = [
            [up if part == row else torch.zeros_like(up) for part, up in zip(site.loras, ups, strict=True)]
            for row in range(site.parts)
        ]
        name = PREFIX + site.module
        tensors[f"{name}.lora_A.weight"] = torch.cat([lora.lora_A[particle] for lora in site.loras.values()])
        tensors[f"{name}.lora_B.weight"] = torch.cat([torch.cat(row, dim=1) for row in blocks])
    return tensors


def _model_card(manifest: store.Manifest, folder: Path, parts: list[str]) -> str:
    metrics = folder / store.METRICS
    lines = metrics.read_text().splitlines() if metrics.is_file() else []
    # The log of a later, unfinished run has no test line, and one from before `tune` is out of date.
    latest = [
        line for line in lines if line.startswith(('{"event": "test"', '{"event": "tuned"')) and line.endswith("}")
    ]
    test = json.loads(latest[-1]) if latest and latest[-1].startswith('{"event": "test"') else None
    templates = Environment(
        loader=PackageLoader(__package__, "."), undefined=StrictUndefined, keep_trailing_newline=True
    )
    # As JSON inside a code block, users' text is neither Markdown nor HTML.
    templates.filters["quoted"] = lambda value: json.dumps(value, ensure_ascii=False).replace("`", "\\u0060")
    model = _with_backbone_paths(manifest.recipe, lambda path: Path(path).name)
    is_local = model.backbone.startswith(LOCAL) or (model.pretrained or "").endswith(".safetensors")
    return templates.get_template("model_card.md").render(
        manifest=manifest, recipe=manifest.recipe, model=model, is_local=is_local, test=test, parts=parts
    )
