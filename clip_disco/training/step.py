"""One step of training: for each pass over a batch, its gradients, the SVGD update, and the optimiser."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast
from torch import Tensor, nn

from clip_disco.config.recipe import Precision
from clip_disco.data.augment import augment
from clip_disco.errors import DiscoError
from clip_disco.models.base import Particles
from clip_disco.models.kernels.cuda_graphs import CudaGraphs
from clip_disco.training.passes import PartRng, Passes, RoutedPasses
from clip_disco.training.schedule import Schedule
from clip_disco.training.svgd import apply_svgd

LONGEST_GRADIENT = 1.0  # in hardening, where one well attacked image can outweigh many batches


class Stepper:
    def __init__(
        self, particles: Particles, schedule: Schedule, precision: Precision, accelerator: Accelerator
    ) -> None:
        self.particles, self.schedule, self.accelerator = particles, schedule, accelerator
        self.settings, self.parts, device = schedule.recipe.train, schedule.own_parts(), accelerator.device
        self.passes = (RoutedPasses if particles.has_shared else Passes)(
            particles, schedule.recipe, precision, schedule.labels
        )
        self.trained = [weight for weight in particles.parameters() if weight.requires_grad]
        self.own = {weight for group in particles.weight_groups() for weight in group}
        if accelerator.num_processes > 1:
            broadcast([weight.detach() for weight in self.trained])
        # Processes wait for each other, each part seeds its own draws, and an attack's radius grows with the steps.
        is_plain = accelerator.num_processes == self.passes.count == 1 and (
            len(self.parts) == 1 or not self.passes.views
        )
        self.graphs = CudaGraphs(device) if device.type == "cuda" and is_plain else None
        self.optimiser = accelerator.prepare(self._optimiser())

    def __call__(self, step: int, batches: Iterator[tuple[Tensor, Tensor]]) -> float:
        """Train on the next batch's parts, and return the mean loss of its passes. `step` counts from 1."""
        schedule = self.schedule
        noise = schedule.augmentation_noise(step)
        inputs = [torch.tensor(schedule.learning_rate(step)), torch.tensor([schedule.sampled_particle(step)])]
        inputs += [tensor for part in self.parts for tensor in (*next(batches), noise[part])]
        if not self.particles.training:
            self.particles.train()
        if self.graphs:
            return self.graphs("step", partial(self._update, step), *inputs, seed=schedule.seed(step)).item()
        return self._update(step, *(tensor.to(self.accelerator.device) for tensor in inputs)).item()

    def _update(self, step: int, rate: Tensor, sampled: Tensor, *batch: Tensor) -> Tensor:
        schedule, size, device = self.schedule, self.settings.batch_size, self.accelerator.device
        passes = []
        for part, images, labels, noise in zip(self.parts, batch[::3], batch[1::3], batch[2::3], strict=True):
            generator = (
                self.graphs.generator if self.graphs else torch.Generator(device).manual_seed(schedule.seed(step))
            )
            rng = PartRng(generator, size, slice(part[0], part[-1] + 1))
            images = augment(images, noise, schedule.recipe.data.augment)
            passes.append(self.passes(images, labels, sampled, schedule.attack_share(step), rng))
        total = torch.zeros((), device=device)
        for _ in range(self.passes.count):
            for part, losses in zip(self.parts, passes, strict=True):
                loss = next(losses) * len(part) / size
                self.accelerator.backward(loss)
                total += loss.detach()
            self._descend(rate)
        return self.accelerator.reduce(total, "sum") / self.passes.count

    def _descend(self, rate: Tensor) -> None:
        reached = [weight for weight in self.trained if weight.grad is not None]
        self._sum_over_processes([weight.grad for weight in reached if weight.grad is not None])
        if self.passes.count > 1:
            nn.utils.clip_grad_norm_(reached, LONGEST_GRADIENT)
        if self.own.intersection(reached):
            self._check_all_reached()
            if self.settings.uses_svgd:
                updates = self.schedule.steps * (self.passes.count - self.particles.has_shared)
                apply_svgd(self.particles, self.settings.svgd, updates)
        for group in self.optimiser.param_groups:
            # The fused step is the same either way, but torch complains unless this says what is happening.
            group["capturable"] = rate.is_cuda and torch.cuda.is_current_stream_capturing()
            group["lr"] = rate * group["gain"]
        self.optimiser.step()
        self.optimiser.zero_grad()

    def _sum_over_processes(self, gradients: list[Tensor]) -> None:
        """By hand, as DistributedDataParallel expects each backward pass to reach the same weights."""
        if self.accelerator.num_processes > 1:
            sums = self.accelerator.reduce(torch.cat([gradient.flatten() for gradient in gradients]), "sum")
            for gradient, part in zip(gradients, sums.split([each.numel() for each in gradients]), strict=True):
                gradient.copy_(part.view(gradient.shape))

    def _optimiser(self) -> torch.optim.Optimizer:
        settings, hardened = self.settings, self.own if self.particles.has_shared else set()
        others = [weight for weight in self.trained if weight not in hardened]
        groups: list[dict[str, Any]] = [
            {"params": [weight for weight in others if weight.ndim > 1]},
            {"params": [weight for weight in others if weight.ndim <= 1], "weight_decay": 0.0},
            {
                "params": [weight for weight in self.trained if weight in hardened],
                "gain": settings.hardening.lr / settings.lr,
            },
        ]
        return torch.optim.AdamW(
            [{"gain": 1.0} | group for group in groups], weight_decay=settings.weight_decay, fused=True
        )

    def _check_all_reached(self) -> None:
        if any(weight.grad is None for weight in self.own):
            named = self.particles.named_parameters()
            name = next(name for name, weight in named if weight in self.own and weight.grad is None)
            raise DiscoError(f"model.lora.targets: the backbone never uses {name}, so it cannot be trained")
