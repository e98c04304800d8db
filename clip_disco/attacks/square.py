"""Square Attack (Andriushchenko et al., ECCV 2020): change one random square at a time, and keep what helps."""

import math
from bisect import bisect_left
from functools import cache, lru_cache
from typing import ClassVar, Self

import torch
from torch import Tensor

from clip_disco.attacks.base import ALL_STRATEGIES, Attack, Share
from clip_disco.attacks.norms import TINY, length, per_image
from clip_disco.attacks.rng import Rng
from clip_disco.attacks.score_oracle import ScoreOracle

HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)  # steps, for a budget of 10,000
SIGN_DRAWS = 24  # at least half of all draws change a window
START_TILES = 5

Window = tuple[Tensor, ...]  # indexes [B, C, H, W] images into [B, C, side, side]


class Square(Attack):
    section = "square"
    strategies = ALL_STRATEGIES
    papers_start_area: ClassVar[float]

    start_area: Share = 0.8

    def as_in_paper(self) -> Self:
        is_chosen = "start_area" in self.model_fields_set
        return self if is_chosen else self.model_copy(update={"start_area": self.papers_start_area})

    def _side(self, oracle: ScoreOracle) -> int:
        height, width = oracle.clean.shape[2:]
        return square_side(self.start_area, oracle.used - 1, oracle.budget, height, width, oracle.smallest_step)


class SquareLinf(Square):
    name = "square-linf"
    papers_start_area = 0.05

    def run(self, oracle: ScoreOracle, rng: Rng) -> None:
        """Start from vertical stripes, then repaint squares with one sign for each channel."""
        count, channels, _, width = oracle.clean.shape
        if len(active := oracle.active()):
            stripes = rng.signs(count, channels, 1, width)
            oracle.climb(active, (oracle.clean + oracle.ball.radius * stripes).clamp(0, 1)[active])
        while len(active := oracle.active()):
            candidates = oracle.best[active]
            window = _random_window(candidates, self._side(oracle), rng)
            signs = rng.below(2, SIGN_DRAWS, len(active), channels).bool()
            clean = oracle.clean[per_image(active), *window[1:]]
            candidates[window] = _repaint(clean, candidates[window], oracle.ball.of(active).radius, signs)
            oracle.climb(active, candidates)


class SquareL2(Square):
    name = "square-l2"
    norm = "l2"
    papers_start_area = 0.1

    def run(self, oracle: ScoreOracle, rng: Rng) -> None:
        """Start from a grid of bumps, then move the perturbation's mass from one square into a bump in another."""
        channels, height, width = oracle.clean.shape[1:]
        zero = oracle.clean.new_zeros(())  # a plain 0 would be copied to the device at every step
        if len(active := oracle.active()):
            clean = oracle.clean[active]
            oracle.climb(active, oracle.ball.of(active).stretch(clean, clean + _tiles(clean, rng)))
        while len(active := oracle.active()):
            clean, ball = oracle.clean[active], oracle.ball.of(active)
            changes = oracle.best[active] - clean
            side = min(max(self._side(oracle), 3) | 1, height, width)
            filled, emptied = (_random_window(clean, side, rng) for _ in range(2))
            old = changes[filled]
            bump = _bumps(len(active), side, side, rng)[:, None] * rng.signs(len(active), channels, 1, 1)
            bump += old / _channel_lengths(old).clamp_min(TINY)
            unused = (ball.radius**2 - per_image(length("l2", changes)).square()).clamp_min(0)
            changes[filled] = zero  # first, so that an overlap of the two windows counts once
            mass = unused / channels + _channel_lengths(old).square() + _channel_lengths(changes[emptied]).square()
            changes[emptied] = zero
            changes[filled] = bump * mass.sqrt() / _channel_lengths(bump).clamp_min(TINY)
            oracle.climb(active, ball.stretch(clean, clean + changes))


def square_side(start_area: float, step: int, budget: int, height: int, width: int, least_area: float = 0.0) -> int:
    area = max(start_area / 2 ** bisect_left(HALVINGS, 10_000 * step // budget), least_area)
    return max(1, min(round(math.sqrt(area * height * width)), height - 1, width - 1))


def _random_window(images: Tensor, side: int, rng: Rng) -> Window:
    count, channels, height, width = images.shape
    image, channel, row, column = _corner_window(count, channels, side, images.device)
    top, left = (rng.below(size - side + 1, count, 1, 1, 1) for size in (height, width))
    return image, channel, top + row, left + column


@lru_cache(maxsize=16)
def _corner_window(count: int, channels: int, side: int, device: torch.device) -> Window:
    image, channel, offsets = (torch.arange(size, device=device) for size in (count, channels, side))
    return per_image(image), channel[:, None, None], offsets[:, None], offsets


def _repaint(clean: Tensor, current: Tensor, epsilon: float | Tensor, signs: Tensor) -> Tensor:
    """Windows of one sign a channel: the first of the [rng, B, C] `signs` that would not waste a query."""
    up, down = (clean + epsilon).clamp(0, 1), (clean - epsilon).clamp(0, 1)
    changes = torch.where(signs, (up != current).any((2, 3)), (down != current).any((2, 3))).any(2)
    chosen = signs[changes.byte().argmax(0), torch.arange(len(clean), device=clean.device)]
    return torch.where(chosen[:, :, None, None], up, down)


def _channel_lengths(windows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(windows, dim=(2, 3), keepdim=True)


def _tiles(images: Tensor, rng: Rng) -> Tensor:
    """A centred grid of bumps, each with a random sign in each channel."""
    count, channels, height, width = images.shape
    high, wide = (min(size, max(2, size // START_TILES)) for size in (height, width))
    rows, columns = height // high, width // wide
    bumps = _bumps(count * rows * columns, high, wide, rng).view(count, 1, rows, columns, high, wide)
    grid = (bumps * rng.signs(count, channels, rows, columns, 1, 1)).transpose(3, 4).flatten(4).flatten(2, 3)
    left, top = (width % wide) // 2, (height % high) // 2
    return torch.nn.functional.pad(grid, (left, width % wide - left, top, height % high - top))


def _bumps(count: int, height: int, width: int, rng: Rng) -> Tensor:
    """[count, height, width] of unit length: a hill beside a hollow, one above the other or side by side."""
    upright, sideways = _hill_over_hollow(height, width, rng.device), _hill_over_hollow(width, height, rng.device).T
    return torch.where(rng.below(2, count, 1, 1).bool(), upright, sideways)


@cache
def _hill_over_hollow(height: int, width: int, device: torch.device) -> Tensor:
    pattern = torch.cat([_hill(height // 2, width), -_hill(height - height // 2, width)])
    return (pattern / pattern.norm()).to(device)


def _hill(height: int, width: int) -> Tensor:
    rings = torch.maximum((torch.arange(height) - height // 2).abs()[:, None], (torch.arange(width) - width // 2).abs())
    levels = torch.arange(max(height, width) // 2 + 1, 0, -1).float().pow(-2).cumsum(0).flip(0)
    return levels[rings] / levels[rings].norm().clamp_min(TINY)
