"""Judge [..., B, classes] logits against [B] labels."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

Model = Callable[[Tensor], Tensor]  # [B, C, H, W] pixels in [0, 1] -> [B, classes] logits

DRAWS_AT_ONCE = 16
VALUES_PER_PASS = 2**22  # of the copies of a batch that are answered together


def predicted(answers: Tensor) -> Tensor:
    """The classes of logits; whole numbers are classes already.

    A tie goes to the first class, as it does for a caller's `argmax`. An answer with a NaN has class -1.
    """
    if not answers.is_floating_point():
        return answers
    top, classes = answers.max(-1)
    return classes.masked_fill(top.isnan(), -1)


def is_correct(answers: Tensor, labels: Tensor) -> Tensor:
    return predicted(answers) == labels


def repeated(model: Model, images: Tensor, repeats: int) -> Tensor:
    """[repeats, B, ...] answers of a model that draws afresh for each image of a batch."""
    most = max(1, VALUES_PER_PASS // max(1, images.numel()))
    copies = (images.repeat(min(most, repeats - done), 1, 1, 1) for done in range(0, repeats, most))
    return torch.cat([model(batch) for batch in copies]).unflatten(0, (repeats, len(images)))


def in_groups(answers: Callable[[int], Tensor], draws: int) -> Iterator[Tensor]:
    """`draws` fresh answers, a few at a time. `answers(n)` gives n for each image."""
    return (answers(min(DRAWS_AT_ONCE, draws - done)) for done in range(0, draws, DRAWS_AT_ONCE))


def share_correct(answers: Callable[[int], Tensor], labels: Tensor, draws: int) -> Tensor:
    """[B] on the CPU."""
    return torch.cat([is_correct(group, labels) for group in in_groups(answers, draws)]).cpu().double().mean(0)


def margin(logits: Tensor, labels: Tensor) -> Tensor:
    """The label's logit minus the best other."""
    index = labels[:, None].expand(*logits.shape[:-1], 1)
    return logits.gather(-1, index)[..., 0] - logits.scatter(-1, index, -torch.inf).amax(-1)


def reveal(logits: Tensor, answer: str) -> Tensor:
    """What a query shows: all logits, the class, or the top k log-probabilities among -inf."""
    if answer == "scores":
        return logits
    if answer == "label":
        return predicted(logits)
    # In double precision, or a probability near 1 would round to 1 and hide what a served answer shows.
    shown = logits.double().log_softmax(-1)
    order = logits.argsort(dim=-1, descending=True, stable=True)
    return shown.scatter(-1, order[..., int(answer.removeprefix("top-")) :], -torch.inf)
