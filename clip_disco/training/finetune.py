"""The `finetune` command: a recipe -> a saved set, with its test accuracy."""

import logging
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import Tensor

from clip_disco import store
from clip_disco.config.recipe import AdapterModel, Precision, Recipe
from clip_disco.data.batches import Batches
from clip_disco.data.roles import Roles, assign_roles, source_digest
from clip_disco.data.sources import Source, open_source
from clip_disco.errors import DiscoError
from clip_disco.files import sole_writer
from clip_disco.hardware import join_processes, resolve_precision
from clip_disco.intervals import accuracy_estimate, paired_difference
from clip_disco.particles.prepared import Prepares
from clip_disco.routing import router_for
from clip_disco.terminal import print_table
from clip_disco.training.checkpoint import Checkpoint, decisive_settings, differences
from clip_disco.training.loop import train
from clip_disco.training.measure import HeldOut, Scores
from clip_disco.training.metrics import MetricsLog, check_trackers
from clip_disco.training.spread import calibrate_spread
from clip_disco.training.start import checked, new_particles

log = logging.getLogger(__name__)


def finetune(recipe: Recipe) -> None:
    folder = Path(recipe.output_dir).expanduser()
    recipe = checked(recipe)
    check_trackers(recipe.train.log_with)
    # Particles run their own autocast, so that training and answering share one bf16 path. The loop
    # splits each batch itself, whatever the launcher's settings say.
    trackers = {"log_with": recipe.train.log_with, "project_dir": folder / "logs"} if recipe.train.log_with else {}
    accelerator = Accelerator(cpu=not torch.cuda.is_available(), mixed_precision="no", **trackers)
    accelerator.gradient_accumulation_steps = 1
    join_processes(accelerator, recipe.train.threads)
    with accelerator.local_main_process_first():
        source = open_source(recipe.data)
    recipe = recipe.model_copy(update={"data": recipe.data.model_copy(update={"source": source.location})})
    digest, roles = source_digest(source), _limited_roles(source, recipe)

    with sole_writer(folder) if accelerator.is_main_process else nullcontext():
        checkpoint = Checkpoint(folder, recipe, digest, writes=accelerator.is_main_process)
        if len(set(gather_object([checkpoint.notes.get("progress", {}).get("step")]))) > 1:
            raise DiscoError(f"Only some processes find {checkpoint.path}: output_dir must be shared among them")
        if not recipe.overwrite and _is_finished(folder, recipe, digest) and not checkpoint.notes:
            log.info("%s already holds this recipe's finished set. overwrite=true trains it again.", folder)
        else:
            _train_and_save(recipe, source.classes, roles, digest, checkpoint, accelerator)
    accelerator.end_training()


def _is_finished(folder: Path, recipe: Recipe, digest: str) -> bool:
    """Whether this very run's set is there. Any other set is refused."""
    if not (folder / store.MANIFEST).exists():
        return False
    manifest = store.read_manifest(folder)
    saved = decisive_settings(manifest.recipe) | {"data": manifest.data_digest}
    if recipe.router.spread is None:
        saved["router.spread"] = None  # the set holds the calibrated one
    if changed := differences(saved, decisive_settings(recipe) | {"data": digest}):
        raise DiscoError(
            f"{folder} already holds a set trained with {changed}. Set another output_dir, or overwrite=true."
        )
    store.weights_bytes(folder, manifest)  # a damaged set is not a finished one
    return True


def _train_and_save(
    recipe: Recipe, classes: list[str], roles: Roles, digest: str, checkpoint: Checkpoint, accelerator: Accelerator
) -> None:
    folder, device = checkpoint.path.parent, accelerator.device
    precision = resolve_precision(recipe.train.precision, device)
    with accelerator.local_main_process_first():
        particles = new_particles(recipe, classes, roles.train, device)
    data = Batches(roles.train, particles.preprocess, device, workers=recipe.data.workers, keep=True, fills=True)
    data.unreadable |= dict(checkpoint.notes.get("unreadable", ()))
    validation = HeldOut("validation", roles.validation, particles, recipe, accelerator)
    test = HeldOut("test", roles.test, particles, recipe, accelerator)
    untrained = test.score_untrained() if test.size and isinstance(recipe.model, AdapterModel) else None

    for module in particles.modules():
        if isinstance(module, Prepares):
            module.forget()  # the test's fp32 copies would stay in memory all through the training

    log.info(
        "Training %d particles with %s on %s in %s",
        particles.count,
        recipe.train.objective,
        device,
        precision,
    )
    record = MetricsLog(folder, recipe, accelerator, checkpoint.notes.get("log"))
    kept_step = train(particles, data, validation, recipe, precision, accelerator, record, checkpoint)
    if recipe.router.policy == "gated" and recipe.router.spread is None and particles.count > 1:
        recipe = _with_spread(recipe, validation, precision, record)
    if accelerator.is_main_process:
        store.save_set(folder, particles, recipe, digest)
    chosen_by = "validation" if validation.size else "last step"
    record({"event": "saved", "step": kept_step, "chosen_by": chosen_by, "precision": precision})
    log.info("Saved the weights of step %d (chosen by: %s) in %s", kept_step, chosen_by, folder)

    if test.size:
        particles.load_own_state(store.stored_state(particles, recipe))  # report on the weights as rounded
        _report_test(test.score(recipe.router, "fp32"), untrained, recipe, record)
    _report_unreadable([data, validation.batches, test.batches], record)
    checkpoint.remove()  # last, so that a run cut off after its save still reports on a rerun


def _report_unreadable(used: list[Batches], record: MetricsLog) -> None:
    if errors := sorted(set(gather_object([error for batches in used for error in batches.unreadable.values()]))):
        record({"event": "unreadable", "images": len(errors), "errors": errors})
        log.warning("%d unreadable images were left out. %s names them all.", len(errors), record.path)


def _limited_roles(source: Source, recipe: Recipe) -> Roles:
    whole, data = assign_roles(source), recipe.data
    roles = Roles(
        whole.train.first(data.train_images),
        whole.validation.first(data.validation_images),
        whole.test.first(data.test_images),
    )
    if not len(roles.train):
        raise DiscoError(f"data.source: {source.location} has no training images")
    if len(source.classes) < 2:
        raise DiscoError(f"data.source: a classifier needs two classes or more, but found {source.classes}")
    sizes = np.bincount(roles.train.labels, minlength=len(source.classes))
    log.info(
        "%d classes, with %d to %d training images each; %d train, %d validation and %d test images",
        *(len(sizes), sizes.min(), sizes.max(), len(roles.train), len(roles.validation), len(roles.test)),
    )
    if unseen := [name for name, size in zip(source.classes, sizes, strict=True) if not size]:
        log.warning("%d classes have no training images, such as %s", len(unseen), unseen[:5])
    if not len(roles.validation):
        reason = "data.validation_images is 0" if len(whole.validation) else "the classes are too small"
        log.warning("No validation images, as %s: the last weights will be kept", reason)
    if not len(whole.test):
        log.warning("No test images, as the classes are too small: no accuracy will be reported")
    return roles


def _with_spread(recipe: Recipe, validation: HeldOut, precision: Precision, record: MetricsLog) -> Recipe:
    if not validation.size:
        log.warning("router.spread stays 0, as only validation images can calibrate it. This weakens the defence.")
        return recipe
    log.info("Calibrating router.spread on %d validation images", validation.size)
    found = calibrate_spread(validation, recipe, precision)
    record({"event": "calibrated", "spread": found.level, "drop": found.drop})
    log.info("router.spread is %.3g, for %.2f points of validation accuracy", found.level, 100 * found.drop)
    if not found.level:
        log.warning(
            "router.clean_drop left no room for a spread, which weakens the defence: these adapters lose accuracy "
            "when blended in one pass. Raise it for more noise. router.policy=subset keeps the accuracy, but can be "
            "far easier to attack."
        )
    return recipe.model_copy(update={"router": recipe.router.model_copy(update={"spread": found.level})})


def _report_test(scores: Scores, untrained: Tensor | None, recipe: Recipe, record: MetricsLog) -> None:
    accuracy = accuracy_estimate(scores.routed)
    entry: dict[str, Any] = {"event": "test", **scores.summary(), "interval": [accuracy.low, accuracy.high]}
    router = router_for(recipe.router, recipe.model.particles)
    lines = {f"Disco, {router}": accuracy, "All particles": accuracy_estimate(scores.ensemble)}
    if recipe.model.particles > 1:
        cost = paired_difference(scores.routed, scores.ensemble)
        lines["Disco against all particles, paired"] = cost
        entry["against_ensemble"] = asdict(cost)
    if untrained is not None and isinstance(recipe.model, AdapterModel):
        name = "class means" if recipe.model.head.trainable else "zero-shot"
        before, gain = accuracy_estimate(untrained), paired_difference(scores.routed, untrained)
        lines |= {f"Before training ({name})": before, "Disco's gain, paired": gain}
        entry |= {"before_training": asdict(before), "gain": asdict(gain)}
    record(entry)
    if record.enabled:
        title = f"Accuracy of the saved set on {len(scores.routed)} test images"
        print_table(title, ["Model", "Accuracy (95% interval)"], list(lines.items()))
