"""Square Attack under the l-infinity norm (Andriushchenko et al., ECCV 2020), batched over images."""

import math
from bisect import bisect_left

import torch
from torch import Generator, Tensor

from clip_disco.attacks.oracle import Oracle
from clip_disco.config.plan import AttackSettings

HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)  # steps, for a budget of 10,000
SIGN_DRAWS = 24  # at least half of all draws change a window


def square_linf(oracle: Oracle, images: Tensor, settings: AttackSettings, generator: Generator) -> Tensor:
    """Start from vertical stripes, then repaint one random square at a time, keeping what lowers the margin."""
    count, channels, height, width = images.shape
    device, epsilon = images.device, settings.epsilon

    def random_below(limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, generator=generator, device=device)

    stripes = 2 * random_below(2, count, channels, 1, width) - 1
    best = (images + epsilon * stripes).clamp(0, 1)
    best_margins = oracle.margins(torch.arange(count, device=device), best.clone())

    for step in range(oracle.budget - 1):
        active = oracle.active()
        if not len(active):
            break
        side = square_side(settings.square.start_area, step, oracle.budget, height, width)
        offsets, places = torch.arange(side, device=device), torch.arange(len(active), device=device)
        window = (
            torch.arange(channels, device=device)[:, None, None],
            random_below(height - side + 1, len(active), 1, 1, 1) + offsets[:, None],
            random_below(width - side + 1, len(active), 1, 1, 1) + offsets,
        )
        in_images = (active[:, None, None, None], *window)
        clean, current = images[in_images], best[in_images]
        signs = random_below(2, SIGN_DRAWS, len(active), channels).bool()
        repainted = _repaint(clean, current, epsilon, signs)

        candidates = best[active]
        candidates[(places[:, None, None, None], *window)] = repainted
        margins = oracle.margins(active, candidates)
        improved = margins < best_margins[active]
        best[in_images] = torch.where(improved[:, None, None, None], repainted, current)
        best_margins[active] = torch.minimum(margins, best_margins[active])
    return best


def square_side(start_area: float, step: int, budget: int, height: int, width: int) -> int:
    area = start_area / 2 ** bisect_left(HALVINGS, 10_000 * step // budget)
    return max(1, min(round(math.sqrt(area * height * width)), height - 1, width - 1))


def _repaint(clean: Tensor, current: Tensor, epsilon: float, signs: Tensor) -> Tensor:
    """Windows of one sign a channel: the first of the [draws, B, C] `signs` that would not waste a query."""
    up, down = (clean + epsilon).clamp(0, 1), (clean - epsilon).clamp(0, 1)
    changes = torch.where(signs, (up != current).any((2, 3)), (down != current).any((2, 3))).any(2)
    chosen = signs[changes.byte().argmax(0), torch.arange(len(clean), device=clean.device)]
    return torch.where(chosen[:, :, None, None], up, down)
