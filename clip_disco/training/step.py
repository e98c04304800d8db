"""One step of training: the gradients of a batch, the SVGD update, and the optimiser."""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial

import torch
from accelerate import Accelerator
from torch import Tensor

from clip_disco.config.recipe import Precision
from clip_disco.data.augment import augment
from clip_disco.errors import DiscoError
from clip_disco.models.base import Particles
from clip_disco.models.kernels.cuda_graphs import CudaGraphs
from clip_disco.training.schedule import Schedule
from clip_disco.training.step_loss import PartRng, StepLoss
from clip_disco.training.svgd import apply_svgd


class Stepper:
    def __init__(
        self, particles: Particles, schedule: Schedule, precision: Precision, accelerator: Accelerator
    ) -> None:
        self.particles, self.schedule, self.accelerator = particles, schedule, accelerator
        self.settings, self.parts, device = schedule.recipe.train, schedule.own_parts(), accelerator.device
        # Several processes wait for each other, and the routed loss draws on the CPU: neither fits a CUDA graph.
        is_recorded = device.type == "cuda" and accelerator.num_processes == 1 and not self.settings.routed.weight
        self.graphs = CudaGraphs(device) if is_recorded else None
        self.loss, self.optimiser = accelerator.prepare(
            StepLoss(particles, schedule.recipe, precision), self._optimiser()
        )

    def __call__(self, step: int, batches: Iterator[tuple[Tensor, Tensor]]) -> float:
        """Train on the next batch's parts, and return its loss. `step` counts from 1."""
        schedule = self.schedule
        noise = schedule.augmentation_noise(step)
        inputs = [torch.tensor(schedule.learning_rate(step)), torch.tensor([schedule.sampled_particle(step)])]
        inputs += [tensor for part in self.parts for tensor in (*next(batches), noise[part])]
        if not self.particles.training:
            self.particles.train()
        if self.graphs:
            return self.graphs("step", partial(self._update, step), *inputs).item()
        return self._update(step, *(tensor.to(self.accelerator.device) for tensor in inputs)).item()

    def _update(self, step: int, rate: Tensor, sampled: Tensor, *batch: Tensor) -> Tensor:
        loss = self._backward(step, sampled, *batch)
        if step == 1:
            self._check_all_in_graph()
        if self.settings.objective in ("svgd+", "svgd"):
            apply_svgd(self.particles, self.settings.svgd, self.schedule.steps)
        for group in self.optimiser.param_groups:
            # The fused step is the same either way, but torch complains unless this says what is happening.
            group["lr"], group["capturable"] = rate, rate.is_cuda and torch.cuda.is_current_stream_capturing()
        self.optimiser.step()
        self.optimiser.zero_grad()
        return self.accelerator.reduce(loss, "mean")

    def _backward(self, step: int, sampled: Tensor, *batch: Tensor) -> Tensor:
        accelerator, schedule = self.accelerator, self.schedule
        total = torch.zeros((), device=accelerator.device)
        for part, images, labels, noise in zip(self.parts, batch[::3], batch[1::3], batch[2::3], strict=True):
            with nullcontext() if part is self.parts[-1] else accelerator.no_sync(self.loss):
                images = augment(images, noise, schedule.recipe.data.augment)
                rng = PartRng(partial(schedule.generator, step, images.device), self.settings.batch_size, part)
                # Gradients are averaged over the processes, and the parts' losses must add up.
                loss = self.loss(images, labels, sampled, rng) * accelerator.num_processes
                accelerator.backward(loss)
            total += loss.detach()
        return total

    def _optimiser(self) -> torch.optim.Optimizer:
        trained = [weight for weight in self.particles.parameters() if weight.requires_grad]
        groups = [
            {"params": [weight for weight in trained if weight.ndim > 1], "weight_decay": self.settings.weight_decay},
            {"params": [weight for weight in trained if weight.ndim <= 1], "weight_decay": 0.0},
        ]
        return torch.optim.AdamW(groups, fused=True)

    def _check_all_in_graph(self) -> None:
        for name, weight in self.particles.named_parameters():
            if weight.requires_grad and weight.grad is None:
                raise DiscoError(f"model.lora.targets: the backbone never uses {name}, so it cannot be trained")
