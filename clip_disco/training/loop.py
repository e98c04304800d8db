"""The training loop, for adapters and CNNs alike."""

import logging
import math

from accelerate import Accelerator
from accelerate.utils import broadcast

from clip_disco.config.recipe import Precision, Recipe
from clip_disco.data.batches import Batches
from clip_disco.errors import DiscoError
from clip_disco.models.base import Particles
from clip_disco.terminal import progress_bar
from clip_disco.training.checkpoint import Checkpoint, Progress
from clip_disco.training.measure import HeldOut
from clip_disco.training.metrics import MetricsLog
from clip_disco.training.schedule import Schedule
from clip_disco.training.step import Stepper

log = logging.getLogger(__name__)


def train(
    particles: Particles,
    data: Batches,
    validation: HeldOut,
    recipe: Recipe,
    precision: Precision,
    accelerator: Accelerator,
    record: MetricsLog,
    checkpoint: Checkpoint,
) -> int:
    """Train, leave `particles` at the step with the best validation accuracy or the last, and return that step."""
    schedule = Schedule(recipe, data.images.labels, accelerator.process_index, accelerator.num_processes)
    take_step = Stepper(particles, schedule, precision, accelerator)
    optimiser = take_step.optimiser
    progress = checkpoint.restore(particles, optimiser)
    if progress.step:
        log.info("Resuming after step %d of %d", progress.step, schedule.steps)
    batches = data.at(schedule.positions(progress.step))

    with progress_bar("training", schedule.steps - progress.step, "step", accelerator.is_main_process) as bar:
        for step in range(progress.step + 1, schedule.steps + 1):
            if not math.isfinite(loss := take_step(step, batches)):
                raise DiscoError(f"Training diverged: the loss is {loss} at step {step}. Lower train.lr.")
            record({"event": "step", "step": step, "loss": loss, "lr": schedule.learning_rate(step)})
            bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
            bar.update()

            progress.step = step
            if schedule.validates_after(step) or step == schedule.steps:
                _share_buffers(particles, accelerator)
            if schedule.validates_after(step) and validation.size:
                _validate(validation, recipe, precision, progress, record)
            if step == schedule.steps or checkpoint.is_due():
                checkpoint.save(
                    particles, optimiser, progress, log=record.position(), unreadable=list(data.unreadable.items())
                )

    if progress.best_state:
        particles.load_own_state(progress.best_state)
    return progress.best_step or schedule.steps


def _validate(
    validation: HeldOut, recipe: Recipe, precision: Precision, progress: Progress, record: MetricsLog
) -> None:
    scores = validation.score(recipe.router, precision)
    record({"event": "validation", "step": progress.step, **scores.summary()})
    # Clean accuracy would pick the least hardened step.
    if (accuracy := scores.routed.mean().item()) >= progress.best_accuracy and not recipe.passes:
        progress.best_accuracy, progress.best_step = accuracy, progress.step
        state = validation.particles.own_state()
        progress.best_state = {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}


def _share_buffers(particles: Particles, accelerator: Accelerator) -> None:
    """Each process has its own batch-norm statistics. Measure the first one's, which are the ones saved."""
    if accelerator.num_processes > 1:
        broadcast(list(particles.buffers()))
