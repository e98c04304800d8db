"""One run: start the particles, train, calibrate, save and report."""

import logging
from dataclasses import asdict
from typing import Any

from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import Tensor

from clip_disco import store
from clip_disco.config.recipe import AdapterModel, Precision, Recipe
from clip_disco.data.batches import Batches
from clip_disco.data.seen import SeenImages
from clip_disco.data.splits import Splits
from clip_disco.defences.routing import router_for
from clip_disco.hardware import resolve_precision
from clip_disco.intervals import accuracy_estimate, paired_difference
from clip_disco.models.kernels.prepared import Prepares
from clip_disco.terminal import print_table
from clip_disco.training.checkpoint import Checkpoint
from clip_disco.training.continuation import Parent
from clip_disco.training.loop import train
from clip_disco.training.measure import HeldOut, Scores
from clip_disco.training.metrics import MetricsLog
from clip_disco.training.spread import calibrate_spread
from clip_disco.training.start import new_particles

log = logging.getLogger(__name__)


def train_and_save(
    recipe: Recipe,
    classes: list[str],
    splits: Splits,
    digest: str,
    seen: SeenImages | None,
    parent: Parent | None,
    checkpoint: Checkpoint,
    accelerator: Accelerator,
) -> None:
    folder, device = checkpoint.path.parent, accelerator.device
    precision = resolve_precision(recipe.train.precision, device)
    with accelerator.local_main_process_first():
        particles = new_particles(recipe, classes, splits.train, device)
    if parent:
        parent.load_into(particles, recipe)
    data = Batches(splits.train, particles.preprocess, device, workers=recipe.data.workers, keep=True, fills=True)
    data.unreadable |= dict(checkpoint.notes.get("unreadable", ()))
    validation = HeldOut("validation", splits.validation, particles, recipe, accelerator)
    test = HeldOut("test", splits.test, particles, recipe, accelerator)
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
        store.save_set(folder, particles, recipe, digest, seen)
    record.take_over()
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
        name = "particle 0 of init_from" if recipe.init_from else name
        before, gain = accuracy_estimate(untrained), paired_difference(scores.routed, untrained)
        lines |= {f"Before training ({name})": before, "Disco's gain, paired": gain}
        entry |= {"before_training": asdict(before), "gain": asdict(gain)}
    record(entry)
    if record.enabled:
        title = f"Accuracy of the saved set on {len(scores.routed)} test images"
        print_table(title, ["Model", "Accuracy (95% interval)"], list(lines.items()))
