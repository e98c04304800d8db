"""The training losses. Each takes [K, B, classes] logits and [B] labels."""

import math
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from clip_disco.config.recipe import Precision, TrainSettings
from clip_disco.models.base import Hooks, Particles

TINY = 1e-12
ADP_RIDGE = 1e-6


class Objective(nn.Module):
    """The loss of the particles, each run alone."""

    def __init__(self, particles: Particles, settings: TrainSettings, precision: Precision) -> None:
        super().__init__()
        self.particles, self.settings, self.precision = particles, settings, precision
        # One particle has nothing to differ from: every objective trains it as a plain classifier.
        self.name = settings.objective if particles.count > 1 else "ensemble"

    def forward(self, images: Tensor, labels: Tensor, sampled: Tensor | int) -> Tensor:
        """`sampled` is this step's particle for the sampled form of equation 11."""
        settings, features = self.settings, []

        def record(values: Tensor) -> Tensor:
            features.append(values if values.requires_grad else values.detach().requires_grad_())
            return features[-1]

        # DivReg differentiates twice, which the fused attention kernels cannot.
        with sdpa_kernel(SDPBackend.MATH) if self.name == "divreg" else nullcontext():
            logits = self.particles.all_logits(images, self.precision, Hooks(record if self.name == "divreg" else None))
        each = particle_losses(logits, labels)
        match self.name:
            case "svgd+":
                sample_loss = each.mean() if settings.svgd.sample_loss == "mean" else each[sampled].sum()
                return F.cross_entropy(logits.mean(0), labels) + sample_loss
            case "svgd":
                return F.cross_entropy(logits.mean(0), labels)
            case "ensemble":
                return each.mean()
            case "divdis":
                return each.mean() + settings.divdis.weight * mutual_information(logits)
            case "divreg":
                return each.mean() + settings.divreg.weight * gradient_alignment(logits, features)
            case "adp":
                reward = settings.adp.alpha * ensemble_entropy(logits) + settings.adp.beta * log_volume(logits, labels)
                return (each.sum() - reward) / len(logits)


def particle_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """[K] cross-entropies."""
    return F.cross_entropy(logits.transpose(1, 2), labels.expand(len(logits), -1), reduction="none").mean(1)


def mutual_information(logits: Tensor) -> Tensor:
    """DivDis: the mean over pairs of the information that two particles' predictions share on this batch."""
    probabilities = logits.softmax(-1)
    count = len(logits)
    # All joint tables together have (K * classes)^2 entries. One particle's are built at a time, and
    # built again in the backward pass.
    rows = [
        checkpoint(_information_with_later, probabilities, row, use_reentrant=False, preserve_rng_state=False)
        for row in range(count - 1)
    ]
    return torch.stack(rows).sum() / math.comb(count, 2)


def _information_with_later(probabilities: Tensor, first: int) -> Tensor:
    own, later = probabilities[first], probabilities[first + 1 :]
    joint = own.T @ later / len(own)
    independent = own.mean(0)[:, None] * later.mean(1)[:, None]
    return (joint * ((joint + TINY).log() - (independent + TINY).log())).sum()


def gradient_alignment(logits: Tensor, features: list[Tensor]) -> Tensor:
    """DivReg: the mean squared cosine between two particles' gradients of their top logit.

    `features` join to [K, B, ...]. The paper's raw dot product has no lower bound, so training on it diverges.
    """
    gradients = torch.autograd.grad(logits.amax(-1).sum(), features, create_graph=True)
    directions = F.normalize(torch.cat(gradients).flatten(2).float(), dim=-1).transpose(0, 1)
    return (directions @ directions.mT).triu(1).square().sum((1, 2)).mean() / math.comb(len(logits), 2)


def ensemble_entropy(logits: Tensor) -> Tensor:
    mean = logits.softmax(-1).mean(0)
    return -(mean * (mean + TINY).log()).sum(-1).mean()


def log_volume(logits: Tensor, labels: Tensor) -> Tensor:
    """ADP: log det(M M^T), where M's rows are the particles' unit-length probabilities of the wrong classes."""
    count, _, classes = logits.shape
    others = torch.arange(classes - 1, device=labels.device)
    wrong = (others + (others >= labels[:, None])).expand(count, -1, -1)
    # A softmax over the wrong classes alone has the same direction, and cannot underflow to all zeros.
    rows = F.normalize(logits.gather(2, wrong).double().softmax(-1), dim=-1).transpose(0, 1)
    # With more particles than wrong classes M M^T is singular. M^T M has its non-zero eigenvalues alone.
    gram = rows @ rows.mT if count < classes else rows.mT @ rows
    ridge = ADP_RIDGE * torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
    return 2 * torch.linalg.cholesky_ex(gram + ridge).L.diagonal(0, 1, 2).log().sum(1).mean().float()
