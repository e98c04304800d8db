"""`clip_disco.load`: a saved set, or a saved protection, as a module from pixels to logits."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from clip_disco import store
from clip_disco.config.reading import Settings, overridden, validate
from clip_disco.config.recipe import Precision, Recipe
from clip_disco.defences.disco import Disco
from clip_disco.defences.external import ExternalModel
from clip_disco.defences.named import open_model, runs_code
from clip_disco.defences.protected import FORMAT_VERSION, PROTECTION, Protected, Protection, pattern_answer
from clip_disco.errors import DiscoError
from clip_disco.fingerprints import digest

SAME_ANSWER = 0.01  # of the scores' deviation: what another device's rounding may change


class _LoadOptions(Settings):
    precision: Precision
    seed: int | None


def load(
    path: str | Path,
    *,
    device: str | torch.device = "cpu",
    precision: Precision = "fp32",
    seed: int | None = None,
    router: Mapping[str, Any] | None = None,
    pretrained: str | Path | None = None,
    model: Any = None,
) -> Any:
    """Load a trained set, from a folder or a Hub name, or what `protect` saved. See docs/python-api.md.

    `seed` fixes the draws, for experiments only: whoever knows it knows every route. `router` overrides keys
    of the recipe's router. `pretrained` names the backbone's weights where they have moved. `model` is the
    protected classifier, where that is the user's own code.
    """
    folder = store.locate(path)
    if (folder / PROTECTION).is_file():
        if router or pretrained:
            raise DiscoError(f"{folder} holds a protected model, which has no router and no backbone")
        protected = _load_protected(folder, model, torch.device(device)).variant(seed)
        protected.folder = folder
        return protected
    if model is not None:
        raise DiscoError(f"{folder} is not a protected model, so it takes no other model")
    return _load_set(folder, device, precision, seed, router, pretrained)


def is_saved(folder: Path) -> bool:
    return (folder / store.MANIFEST).is_file() or (folder / PROTECTION).is_file()


def needs_model(folder: Path) -> bool:
    """Whether it protects a model that only its owner can name."""
    return (folder / PROTECTION).is_file() and _read_protection(folder).model is None


def saved_digest(folder: Path) -> str:
    """Changes when the folder's answers may, and not when the folder moves."""
    if (folder / PROTECTION).is_file():
        record = _read_protection(folder)
        return digest(record.model_dump_json(exclude=None if record.views else {"views"}))
    manifest = store.read_manifest(folder)
    router = manifest.recipe.router
    newer = [router.views, router.strength] if router.views or router.strength != 1 else []  # keeps earlier digests
    return digest(manifest.weights_sha256, router.policy, router.size, router.replacement, router.spread, *newer)


def _load_set(
    folder: Path, device: Any, precision: Precision, seed: int | None, router: Any, pretrained: str | Path | None
) -> Disco:
    manifest = store.read_manifest(folder)
    settings = with_router(manifest.recipe, router or {}).router
    options = validate(_LoadOptions, {"precision": precision, "seed": seed})
    particles = store.load_particles(folder, manifest, str(pretrained) if pretrained else None)
    return Disco.of(particles.to(device), settings).variant(options.seed, options.precision)


def with_router(recipe: Recipe, keys: Mapping[str, Any]) -> Recipe:
    return overridden(recipe, {f"router.{key}": value for key, value in keys.items()}).settled()


def _read_protection(folder: Path) -> Protection:
    path = folder / PROTECTION
    try:
        values = json.loads(path.read_bytes())
        if (version := values["format_version"]) in range(1, FORMAT_VERSION + 1):
            return validate(Protection, values)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise DiscoError(f"{path} is damaged: {error}") from None
    raise DiscoError(f"{path} has format version {version}; this release reads up to {FORMAT_VERSION}. Upgrade it.")


def _load_protected(folder: Path, model: Any, device: torch.device) -> Protected:
    record = _read_protection(folder)
    if model is None and (record.model is None or runs_code(record.model)):
        raise DiscoError(
            f"{folder} protects a model of your own, and a saved folder never runs code. "
            f"Pass it as load(..., model=...), or as --model package.module:factory."
        )
    examples = torch.full((1, *record.preprocess.shape), 0.5, device=device)
    opened = open_model(record.model if model is None else model, device)
    network = ExternalModel(opened, examples, record.model_settings, classes=record.classes)
    saved, found = torch.tensor(record.pattern_answer), torch.tensor(pattern_answer(network, record.preprocess, device))
    if found.shape != saved.shape or (found - saved).abs().max() > SAME_ANSWER * saved.std():
        raise DiscoError(
            f"This model answers otherwise than the one that {folder} was calibrated for. Protect it again."
        )
    return Protected(network, record, device)
