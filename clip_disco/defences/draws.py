"""Where a defence's random numbers come from."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from clip_disco.errors import DiscoError

FEW_VALUES = 2**12  # are drawn on the CPU for any device


class RandomSource(Protocol):
    """The first dimension of a shape runs over the images."""

    def uniform(self, shape: Sequence[int], device: torch.device) -> Tensor: ...

    def normal(self, shape: Sequence[int], device: torch.device) -> Tensor: ...


class Draws:
    """Unseeded, every draw starts from 128 fresh bits of the operating system, so earlier ones cannot predict it."""

    def __init__(self, seed: int | None = None) -> None:
        self._seeded = None if seed is None else np.random.default_rng(seed)

    def uniform(self, shape: Sequence[int], device: torch.device) -> Tensor:
        return self._draw(torch.Size(shape), device, is_uniform=True)

    def normal(self, shape: Sequence[int], device: torch.device) -> Tensor:
        return self._draw(torch.Size(shape), device, is_uniform=False)

    def _draw(self, shape: torch.Size, device: torch.device, is_uniform: bool) -> Tensor:
        refuse_recording()
        stream = self._seeded or np.random.default_rng()
        if device.type == "cpu" or shape.numel() <= FEW_VALUES:
            values = (stream.random if is_uniform else stream.standard_normal)(shape, np.float32)
            return torch.from_numpy(values).to(device)
        generator = torch.Generator(device).manual_seed(int(stream.integers(2**64, dtype=np.uint64)))
        return (torch.rand if is_uniform else torch.randn)(shape, generator=generator, device=device)


def refuse_recording() -> None:
    is_captured = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    if torch.jit.is_tracing() or torch.compiler.is_exporting() or is_captured:
        raise DiscoError(
            "A defended model cannot be traced, exported or captured in a CUDA graph: that would keep one random "
            "draw for every answer, and so remove the defence. Call it as it is, or use `clip-disco serve`."
        )
