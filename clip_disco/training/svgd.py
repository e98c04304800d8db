"""Turn the particles' data gradients into the SVGD update.

With the kernel k_ij = exp(-d_ij^2 / 2h^2), the optimiser receives for particle i

    G_i = g_i + gamma * grad_i sum_j k_ij        or, when mixing,   sum_j k_ij g_j + gamma * grad_i sum_j k_ij.

Descending the second term lowers the kernel, so it repels. The paper's equation 10, read literally, attracts.
"""

import math

import torch
from torch import Tensor, nn

from clip_disco.config.recipe import SvgdSettings
from clip_disco.models.base import Particles, in_memory_order

SMALLEST_BANDWIDTH = 1e-12  # of 2h^2: adapters all start at distance zero
SMALLEST_DATA_NORM = 1e-6  # keeps the repulsion alive where the data gradient vanishes


def squared_distances(gram: Tensor) -> Tensor:
    norms = gram.diagonal()
    return (norms[:, None] + norms[None] - 2 * gram).clamp_min(0)


def rbf_kernel(distances: Tensor) -> Tensor:
    """From squared distances, with the median rule 2h^2 = median(d)^2 / ln K, and h held fixed."""
    count = len(distances)
    first, second = torch.triu_indices(count, count, 1, device=distances.device)
    ordered = distances.detach()[first, second].sqrt().sort().values
    median = (ordered[len(ordered) // 2] + ordered[(len(ordered) - 1) // 2]) / 2
    return (-distances / (median**2 / math.log(count)).clamp_min(SMALLEST_BANDWIDTH)).exp()


def apply_svgd(particles: Particles, settings: SvgdSettings, steps: int = 1) -> None:
    """Rewrite each `.grad`, in a run of `steps` steps.

    gamma makes the repulsion's norm `settings.repulsion / sqrt(steps)` times the data gradient's. The repulsion
    adds up over steps, while the noise that spreads particles without it grows as their root: at a constant
    ratio, a weight that suits a short run would wreck a long one.
    """
    if particles.count == 1 or not (settings.repulsion or settings.mix_gradients):
        return
    groups = particles.weight_groups()
    weights = [weight for group in groups for weight in group]
    kernel = rbf_kernel(squared_distances(particles.gram()))
    # Each pair stands twice in the sum, so half of it has the gradient of row i with the others held fixed.
    repulsion = torch.autograd.grad(kernel.sum() / 2, weights)
    with torch.no_grad():
        if settings.mix_gradients:
            for group in groups:
                _mix(_gradients(group), kernel)
        gradients = _gradients(weights)
        data_norm = nn.utils.get_total_norm(gradients).clamp_min(SMALLEST_DATA_NORM)
        repulsion_norm = nn.utils.get_total_norm(repulsion)
        ratio = settings.repulsion / math.sqrt(steps)
        gamma = torch.where(repulsion_norm > 0, ratio * data_norm / repulsion_norm, 0)
        torch._foreach_add_(gradients, torch._foreach_mul(repulsion, gamma))


def _gradients(weights: list[nn.Parameter]) -> list[Tensor]:
    for weight in weights:
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
    return [weight.grad for weight in weights if weight.grad is not None]


def _mix(gradients: list[Tensor], kernel: Tensor) -> None:
    gradients = list(map(in_memory_order, gradients))
    stacked = torch.stack(gradients)
    mixed = (kernel @ stacked.reshape(len(kernel), -1)).view(stacked.shape)
    torch._foreach_copy_(gradients, mixed.unbind())
