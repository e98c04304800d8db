"""Round images to 8 bits, as an attacker does who must send image files."""

import torch
from torch import Tensor

from clip_disco.attacks.norms import Ball, per_image

LEVELS = 255
FLOAT_ERROR = 1e-3  # in levels: 8/255 times 255 may fall just short of 8
BOLDNESS = (1.0, 0.75, 0.5, 0.25, 0.0)


def on_grid(images: Tensor) -> Tensor:
    return (images * LEVELS).round() / LEVELS


class EightBits:
    """Each value has its own fixed threshold for rounding away from the clean image.

    A step smaller than one level then still moves a matching share of the values. Rounding to the nearest
    would swallow such steps, and pass for a defence.
    """

    def __init__(self, like: Tensor) -> None:
        uniform = torch.rand(like.shape[1:], generator=torch.Generator().manual_seed(0))
        self.dither = (uniform * (1 - 2 * FLOAT_ERROR)).to(like.device)

    def __call__(self, clean: Tensor, images: Tensor, ball: Ball | None = None) -> Tensor:
        """`clean` is on the grid. Images within `ball` stay within it."""
        changes = (images - clean) * LEVELS
        signs, sizes = changes.sign(), changes.abs() + FLOAT_ERROR

        def rounded(boldness: float) -> Tensor:
            return on_grid(clean + signs * (sizes + boldness * self.dither).floor() / LEVELS).clamp_(0, 1)

        result = rounded(BOLDNESS[0])
        for boldness in BOLDNESS[1:]:
            if ball is None or (fits := ball.holds(clean, result)).all():
                break
            result = torch.where(per_image(fits), result, rounded(boldness))
        return result
