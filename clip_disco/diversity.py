"""How much the particles' answers differ: Jensen-Shannon divergence, in nats, from [K, B, classes] logits."""

import torch
from torch import Tensor


def jensen_shannon(first: Tensor, second: Tensor) -> Tensor:
    """Between probabilities along the last dimension."""
    entropy = torch.special.entr
    return (entropy((first + second) / 2) - (entropy(first) + entropy(second)) / 2).sum(-1).clamp_min(0)


def divergence_from_ensemble(logits: Tensor) -> Tensor:
    """[K, B]: each particle against the mean of all logits (the paper's equation 16)."""
    return jensen_shannon(logits.softmax(-1), logits.mean(0).softmax(-1))


def pairwise_divergence(logits: Tensor) -> Tensor:
    """[K, K], summed over the images."""
    probabilities = logits.softmax(-1)
    return torch.stack([jensen_shannon(own, probabilities).sum(1) for own in probabilities])
