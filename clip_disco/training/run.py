"""One run: start the particles, train, calibrate, save and report."""

import logging

from accelerate import Accelerator
from accelerate.utils import gather_object

from clip_disco import store
from clip_disco.config.recipe import AdapterModel, Recipe
from clip_disco.data.batches import Batches
from clip_disco.data.seen import SeenImages
from clip_disco.data.splits import Splits
from clip_disco.hardware import resolve_precision
from clip_disco.models.kernels.prepared import Prepares
from clip_disco.training.checkpoint import Checkpoint
from clip_disco.training.continuation import Parent
from clip_disco.training.loop import train
from clip_disco.training.measure import HeldOut
from clip_disco.training.metrics import MetricsLog
from clip_disco.training.report import report_test
from clip_disco.training.start import new_particles
from clip_disco.training.strength import choose_strength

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

    verb = "Hardening" if recipe.passes else "Training"
    log.info("%s %d particles with %s on %s in %s", verb, particles.count, recipe.train.objective, device, precision)
    record = MetricsLog(folder, recipe, accelerator, checkpoint.notes.get("log"))
    kept_step = train(particles, data, validation, recipe, precision, accelerator, record, checkpoint)
    if recipe.router.strength is None:
        chosen = choose_strength(validation, recipe.router, precision)
        record({"event": "calibrated", **chosen})
        recipe = recipe.changed({"router.strength": chosen["strength"]})
    if accelerator.is_main_process:
        store.save_set(folder, particles, recipe, digest, seen)
    record.take_over()
    chosen_by = "validation" if validation.size and not recipe.passes else "last step"
    record({"event": "saved", "step": kept_step, "chosen_by": chosen_by, "precision": precision})
    log.info("Saved the weights of step %d (chosen by: %s) in %s", kept_step, chosen_by, folder)

    if test.size:
        particles.load_own_state(store.stored_state(particles, recipe))  # report on the weights as rounded
        record(report_test(test, recipe, untrained))
    _report_unreadable([data, validation.batches, test.batches], record)
    checkpoint.remove()  # last, so that a run cut off after its save still reports on a rerun


def _report_unreadable(used: list[Batches], record: MetricsLog) -> None:
    if errors := sorted(set(gather_object([error for batches in used for error in batches.unreadable.values()]))):
        record({"event": "unreadable", "images": len(errors), "errors": errors})
        log.warning("%d unreadable images were left out. %s names them all.", len(errors), record.path)
