"""The training loop, for adapters and CNNs alike."""

import logging
import math
from contextlib import nullcontext

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast

from clip_disco.config.recipe import Precision, Recipe
from clip_disco.data.augment import augment
from clip_disco.data.batches import Batches
from clip_disco.errors import DiscoError
from clip_disco.particles.base import Particles
from clip_disco.terminal import progress_bar
from clip_disco.training.checkpoint import Checkpoint, Progress
from clip_disco.training.measure import HeldOut
from clip_disco.training.metrics import MetricsLog
from clip_disco.training.schedule import Schedule
from clip_disco.training.step_loss import PartDraws, StepLoss
from clip_disco.training.svgd import apply_svgd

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
    settings = recipe.train
    schedule = Schedule(recipe, data.images.labels, accelerator.process_index, accelerator.num_processes)
    objective, optimiser = accelerator.prepare(
        StepLoss(particles, recipe, precision), _optimiser(particles, settings.weight_decay)
    )
    progress = checkpoint.restore(particles, optimiser)
    if progress.step:
        log.info("Resuming after step %d of %d", progress.step, schedule.steps)
    batches, parts = data.at(schedule.positions(progress.step)), schedule.own_parts()

    with progress_bar("training", schedule.steps - progress.step, "step", accelerator.is_main_process) as bar:
        for step in range(progress.step + 1, schedule.steps + 1):
            particles.train()
            noise, step_loss = schedule.augmentation_noise(step), torch.zeros((), device=accelerator.device)
            for part in parts:
                images, labels = next(batches)
                with nullcontext() if part is parts[-1] else accelerator.no_sync(objective):
                    images = augment(images, noise[part], recipe.data.augment)
                    draws = PartDraws(schedule.generator(step, images.device), settings.batch_size, part)
                    # Gradients are averaged over the processes, and the parts' losses must add up.
                    loss = objective(images, labels, schedule.sampled_particle(step), draws) * accelerator.num_processes
                    accelerator.backward(loss)
                step_loss += loss.detach()
            mean_loss = accelerator.reduce(step_loss, "mean").item()
            if not math.isfinite(mean_loss):
                raise DiscoError(f"Training diverged: the loss is {mean_loss} at step {step}. Lower train.lr.")
            if step == 1:
                _check_all_in_graph(particles)
            if settings.objective in ("svgd+", "svgd"):
                apply_svgd(particles, settings.svgd, schedule.steps)
            rate = schedule.learning_rate(step)
            for group in optimiser.param_groups:
                group["lr"] = rate
            optimiser.step()
            optimiser.zero_grad()
            record({"event": "step", "step": step, "loss": mean_loss, "lr": rate})
            bar.set_postfix(loss=f"{mean_loss:.3f}", refresh=False)
            bar.update()

            progress.step = step
            if schedule.validates_after(step):
                _share_buffers(particles, accelerator)
                if validation.size:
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
    if (accuracy := scores.routed.mean().item()) >= progress.best_accuracy:
        progress.best_accuracy, progress.best_step = accuracy, progress.step
        state = validation.particles.own_state()
        progress.best_state = {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}


def _optimiser(particles: Particles, weight_decay: float) -> torch.optim.Optimizer:
    trained = [weight for weight in particles.parameters() if weight.requires_grad]
    groups = [
        {"params": [weight for weight in trained if weight.ndim > 1], "weight_decay": weight_decay},
        {"params": [weight for weight in trained if weight.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, fused=True)


def _check_all_in_graph(particles: Particles) -> None:
    unused = [name for name, weight in particles.named_parameters() if weight.requires_grad and weight.grad is None]
    if unused:
        raise DiscoError(f"model.lora.targets: the backbone never uses {unused[0]}, so it cannot be trained")


def _share_buffers(particles: Particles, accelerator: Accelerator) -> None:
    """Each process has its own batch-norm statistics. Measure the first one's, which are the ones saved."""
    if accelerator.num_processes > 1:
        broadcast(list(particles.buffers()))
