"""Query in bf16 only where a defence's own noise drowns the rounding, which would otherwise pass for a defence."""

import torch
from torch import Tensor

from clip_disco.answers import margin
from clip_disco.attacks.rng import Rng
from clip_disco.attacks.settings import AttackSettings
from clip_disco.config.recipe import Precision
from clip_disco.defences.base import Defence

ROUNDING_SHARE = 0.05  # the most that rounding may add to the variance of the margins that the attack reads
IMAGES, DRAWS = 8, 12
STRIPES = 0.03
JITTER = 1e-3  # enough for each draw to round differently


@torch.no_grad()
def query_precision(
    defence: Defence, settings: AttackSettings, wanted: Precision, images: Tensor, labels: Tensor
) -> Precision:
    """The comparison is with the noise that the strategy leaves: averaging and denoising uncover the rounding."""
    can_compare = defence.has_bf16 and defence.is_random and defence.gives_scores
    if wanted == "fp32" or not can_compare or settings.attack.sees == "nothing":
        return "fp32"
    rng = Rng(0, images.device)
    # Like an attack's queries: a defence's noise can be weaker on perturbed images than on clean ones.
    images, labels = images[:IMAGES], labels[:IMAGES]
    images = images + STRIPES * rng.signs(*images.shape[:2], 1, images.shape[3])
    queries = (images + JITTER * rng.normal(DRAWS, *images.shape)).clamp(0, 1)
    exact, rounded = (
        _margins(defence.variant(0, precision), settings, queries, labels) for precision in ("fp32", "bf16")
    )
    noise = exact.var(0).mean() / settings.repeats
    return "bf16" if (rounded - exact).var(0).mean() <= ROUNDING_SHARE * noise else "fp32"


def _margins(defence: Defence, settings: AttackSettings, queries: Tensor, labels: Tensor) -> Tensor:
    answers = [defence.answers(images, 1)[0] for images in queries]
    if noise_filter := settings.noise_filter(len(labels)):
        indices = torch.arange(len(labels), device=labels.device)
        noise_filter.fit(indices, defence.answers(queries[0], noise_filter.samples))
        answers = [noise_filter.apply(indices, answer) for answer in answers]
    return margin(torch.stack(answers), labels)
