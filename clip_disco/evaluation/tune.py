"""The `tune` command: choose a saved set's strength again, for another cost in accuracy, without retraining."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState

from clip_disco import store
from clip_disco.calibration import FEWEST_IMAGES
from clip_disco.config.reading import validate
from clip_disco.config.study import Tuning
from clip_disco.config.use import GuardFitting
from clip_disco.errors import DiscoError
from clip_disco.evaluation.fit_guard import fit_folder
from clip_disco.evaluation.held_out import held_out_images
from clip_disco.files import sole_writer, write_atomically
from clip_disco.guard.stored import GUARD
from clip_disco.hardware import resolve_precision
from clip_disco.loading import with_router
from clip_disco.training.measure import HeldOut
from clip_disco.training.report import report_test
from clip_disco.training.strength import choose_strength


def tune_set(folder: Path, keys: Mapping[str, Any]) -> float:
    """Rewrite the set's `router`, and return its new strength. The weights stay as they are."""
    settings, processes = validate(Tuning, keys), PartialState(cpu=not torch.cuda.is_available())
    if processes.num_processes > 1:
        raise DiscoError("tune runs in one process")
    store.read_manifest(folder)  # before the lock, which would create a mistyped folder
    with sole_writer(folder):
        manifest = store.read_manifest(folder)
        recipe = with_router(manifest.recipe, {"strength": None} | settings.router)
        particles = store.load_particles(folder, manifest, settings.pretrained).to(processes.device)
        if not (particles.has_shared or recipe.router.views):
            raise DiscoError(
                f"{folder} has neither hardening nor views, so there is nothing to turn up or down. "
                f"`router.views={{}}` gives it views, but training it again defends it far better."
            )

        def held_out(role: str) -> HeldOut:
            images = held_out_images(manifest, settings.data.changed({"split": role}))
            return HeldOut(role, images.first(getattr(recipe.data, f"{role}_images")), particles, recipe, processes)

        events = []
        if recipe.router.strength is None:
            if (validation := held_out("validation")).size < FEWEST_IMAGES:
                raise DiscoError(
                    f"{validation.size} validation images cannot tell what the defence costs. Name a data.source "
                    f"with {FEWEST_IMAGES} or more, or choose a router.strength from 0 to 1 yourself."
                )
            chosen = choose_strength(validation, recipe.router, resolve_precision("auto", processes.device))
            events.append({"event": "calibrated", **chosen})
            recipe = recipe.changed({"router.strength": chosen["strength"]})
        events.append({"event": "tuned", "router": recipe.router.model_dump()})
        try:
            events.append(report_test(held_out("test"), recipe))
        except DiscoError as error:
            print(f"The accuracy was not measured: {error}")
        log = (folder / store.METRICS).read_bytes() if (folder / store.METRICS).is_file() else b""
        write_atomically(
            {
                folder / store.MANIFEST: store.manifest_text(manifest.changed({"recipe": recipe})).encode(),
                folder / store.METRICS: log + "".join(json.dumps(event) + "\n" for event in events).encode(),
            }
        )
    if (folder / GUARD).exists():  # it reads the features of the served pass
        fit_folder(folder, GuardFitting(data=settings.data, pretrained=settings.pretrained))
    assert recipe.router.strength is not None
    print(f"{folder} now answers at router.strength={recipe.router.strength:.3g}")
    return recipe.router.strength
