"""P-BO's Gaussian processes, one for each image: the victim's loss is lambda times the surrogate's, plus a residual."""

import math
import warnings
from collections.abc import Callable

import gpytorch
import torch
from gpytorch.constraints import GreaterThan
from gpytorch.distributions import MultivariateNormal
from gpytorch.utils.warnings import NumericalWarning
from torch import Tensor, nn

FIT_STEPS, FIT_RATE = 50, 0.1
JITTER = 1e-4  # the least noise variance, which lets fp32 factorise repeated points
SMALLEST_SPREAD = 1e-6


class _Process(gpytorch.models.ExactGP):
    """Inputs are [B, n, dimensions + 1]: the last coordinate is the surrogate's standardised loss."""

    def __init__(self, inputs: Tensor, losses: Tensor, is_random: bool) -> None:
        batch = inputs.shape[:1]
        likelihood = gpytorch.likelihoods.GaussianLikelihood(
            noise_constraint=GreaterThan(JITTER / 2), batch_shape=batch
        )
        super().__init__(inputs, losses, likelihood)
        matern = gpytorch.kernels.MaternKernel(nu=2.5, batch_shape=batch)
        self.kernel = gpytorch.kernels.ScaleKernel(matern, batch_shape=batch)
        self.trust, self.offset = nn.Parameter(torch.ones(*batch, 1)), nn.Parameter(torch.zeros(*batch, 1))
        matern.lengthscale = math.sqrt(inputs.shape[-1] - 1)
        likelihood.noise = 0.1 if is_random else JITTER
        likelihood.requires_grad_(is_random)
        self.to(inputs.device)

    def forward(self, inputs: Tensor) -> MultivariateNormal:
        return MultivariateNormal(self.trust.abs() * inputs[..., -1] + self.offset, self.kernel(inputs[..., :-1]))

    def fit(self) -> Tensor:
        """Maximise each image's marginal likelihood, and return it."""
        likelihood = gpytorch.mlls.ExactMarginalLogLikelihood(self.likelihood, self)
        optimiser = torch.optim.Adam([weight for weight in self.parameters() if weight.requires_grad], FIT_RATE)
        for _ in range(FIT_STEPS):
            with torch.enable_grad():
                optimiser.zero_grad()
                (-likelihood(self(*self.train_inputs), self.train_targets).sum()).backward()
            optimiser.step()
        return likelihood(self(*self.train_inputs), self.train_targets).detach()


class PriorProcess:
    """Images that are still attacked have all been observed equally often."""

    def __init__(self, images: int, dimensions: int, remembered: int, is_random: bool, device: torch.device) -> None:
        self.seen, self._is_random = 0, is_random
        self._inputs = torch.zeros(images, remembered, dimensions + 1, device=device)
        self._losses = torch.zeros(images, remembered, device=device)
        self._fitted: dict[str, Tensor] = {}  # each parameter, with a row for each image

    def observe(self, indices: Tensor, inputs: Tensor, losses: Tensor) -> None:
        slot = self.seen % self._losses.shape[1]
        self._inputs[indices, slot], self._losses[indices, slot] = inputs, losses.float()
        self.seen += 1

    def refit(self, indices: Tensor) -> None:
        """From fresh values and from the current ones, keeping the likelier."""
        fresh, _ = self._process(indices)
        fresh.trust.requires_grad_(bool(self._fitted))  # a few random points say too little about the surrogate
        with _quietly():
            likelihoods = fresh.fit()
            if not self._fitted:
                rows = len(self._losses)
                self._fitted = {
                    name: value.new_zeros(rows, *value.shape[1:]) for name, value in fresh.named_parameters()
                }
                self._store(indices, fresh, torch.ones_like(indices, dtype=torch.bool))
                return
            current, _ = self._process(indices, self._fitted)
            is_fresh = likelihoods > current.fit()
        self._store(indices, fresh, is_fresh)
        self._store(indices, current, ~is_fresh)

    def upper_bound(self, indices: Tensor, deviations: float) -> Callable[[Tensor], Tensor]:
        """[B, n, dimensions + 1] inputs -> [B, n] posterior mean plus so many standard deviations."""
        process, standardise = self._process(indices, self._fitted)
        process.eval().requires_grad_(False)

        def bound(inputs: Tensor) -> Tensor:
            with _quietly(), gpytorch.settings.debug(False):
                posterior = process(standardise(inputs))
                return posterior.mean + deviations * posterior.variance.sqrt()

        return bound

    def _process(
        self, indices: Tensor, values: dict[str, Tensor] | None = None
    ) -> tuple[_Process, Callable[[Tensor], Tensor]]:
        inputs, losses = self._inputs[indices, : self.seen], self._losses[indices, : self.seen]
        priors = inputs[..., -1:]

        def standardise(points: Tensor) -> Tensor:
            return torch.cat([points[..., :-1], _standardised(points[..., -1:], priors)], dim=-1)

        process = _Process(standardise(inputs), _standardised(losses, losses), self._is_random)
        for name, rows in (values or {}).items():
            process.get_parameter(name).data.copy_(rows[indices])
        return process, standardise

    def _store(self, indices: Tensor, process: _Process, chosen: Tensor) -> None:
        for name, weight in process.named_parameters():
            self._fitted[name][indices[chosen]] = weight.detach()[chosen]


def _standardised(values: Tensor, sample: Tensor) -> Tensor:
    return (values - sample.mean(1, keepdim=True)) / sample.std(1, keepdim=True).clamp_min(SMALLEST_SPREAD)


def _quietly() -> warnings.catch_warnings:
    """Points repeat at the box's corners, and gpytorch warns each time that it adds jitter."""
    return warnings.catch_warnings(action="ignore", category=NumericalWarning)
