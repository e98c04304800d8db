"""Judge [..., B, classes] logits against [B] labels."""

import torch
from torch import Tensor


def is_correct(logits: Tensor, labels: Tensor) -> Tensor:
    """A tie goes to the first class, as it does for a caller's `argmax`. An answer with a NaN is wrong."""
    top, predicted = logits.max(-1)
    return (predicted == labels) & ~top.isnan()


def margin(logits: Tensor, labels: Tensor) -> Tensor:
    """The label's logit minus the best other."""
    index = labels[:, None].expand(*logits.shape[:-1], 1)
    return logits.gather(-1, index)[..., 0] - logits.scatter(-1, index, -torch.inf).amax(-1)
