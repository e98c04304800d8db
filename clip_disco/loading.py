"""`clip_disco.load`: a saved set, or a saved protection, as a module from pixels to logits."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from clip_disco import store
from clip_disco.config.reading import Settings, validate
from clip_disco.config.recipe import Precision, RouterSettings
from clip_disco.defences.base import DEFENCES
from clip_disco.defences.disco import Disco
from clip_disco.defences.external import ExternalModel
from clip_disco.defences.named import open_model, runs_code
from clip_disco.defences.protected import FORMAT_VERSION, PROTECTION, Protected, Protection, pattern_answer
from clip_disco.defences.routing import router_for
from clip_disco.errors import DiscoError
from clip_disco.fingerprints import digest

log = logging.getLogger(__name__)

SAME_ANSWER = 0.01  # of the scores' deviation: what another device's rounding may change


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
    model: Any = None,
) -> Any:
    """Load a trained set, from a folder or a Hub name, or what `protect` saved. See docs/python-api.md.

    `seed` fixes the draws, for experiments only: whoever knows it knows every route. `router` overrides keys
    of the recipe's router. `pretrained` names the backbone's weights where they have moved. `model` is the
    protected classifier, where that is the user's own code.
    """
    folder = store.locate(path)
    loaded: Disco | Protected
    if (folder / PROTECTION).is_file():
        if router or pretrained:
            raise DiscoError(f"{folder} holds a protected model, which has no router and no backbone")
        loaded = _load_protected(folder, model, torch.device(device)).variant(seed)
    elif model is not None:
        raise DiscoError(f"{folder} is not a protected model, so it takes no other model")
    else:
        loaded = _load_set(folder, device, precision, seed, router, pretrained)
    loaded.folder = folder
    return loaded


def is_saved(folder: Path) -> bool:
    return (folder / store.MANIFEST).is_file() or (folder / PROTECTION).is_file()


def needs_model(folder: Path) -> bool:
    """Whether it protects a model that only its owner can name."""
    return (folder / PROTECTION).is_file() and _read_protection(folder).model is None


def saved_digest(folder: Path) -> str:
    """Changes when the folder's answers may, and not when the folder moves."""
    if (folder / PROTECTION).is_file():
        return digest(_read_protection(folder).model_dump_json())
    manifest = store.read_manifest(folder)
    router = manifest.recipe.router
    return digest(manifest.weights_sha256, router.policy, router.size, router.replacement, router.spread)


def _load_set(
    folder: Path, device: Any, precision: Precision, seed: int | None, router: Any, pretrained: str | Path | None
) -> Disco:
    manifest = store.read_manifest(folder)
    router = manifest.recipe.router.model_dump() | dict(router or {})
    options = validate(_LoadOptions, {"precision": precision, "seed": seed, "router": router})
    if options.router.policy == "gated" and manifest.backbone is None:
        raise DiscoError("router.policy=gated mixes adapters in one backbone, and this is a set of CNNs")
    if options.router.policy == "gated" and options.router.spread is None and manifest.recipe.model.particles > 1:
        log.warning("%s has no calibrated router.spread, so it is 0. This weakens the defence: give one.", folder)
    routes = router_for(options.router, manifest.recipe.model.particles, options.seed)
    particles = store.load_particles(folder, manifest, str(pretrained) if pretrained else None)
    return Disco(particles.to(device), routes, precision)


def _read_protection(folder: Path) -> Protection:
    path = folder / PROTECTION
    try:
        values = json.loads(path.read_bytes())
        if (version := values["format_version"]) == FORMAT_VERSION:
            return validate(Protection, values)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise DiscoError(f"{path} is damaged: {error}") from None
    raise DiscoError(f"{path} has format version {version}; this release reads {FORMAT_VERSION}. Upgrade it.")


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
    return Protected(DEFENCES[record.noise](network, record.strength), record, device)  # type: ignore[call-arg, arg-type]
