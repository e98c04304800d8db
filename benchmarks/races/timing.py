"""Time several sides in turn, and describe the result."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch.nn import functional as F

from clip_disco.hardware import default_device
from clip_disco.models.kernels.cuda_graphs import EAGER_RUNS
from clip_disco.models.kernels.frozen import FrozenLinear

DEVICE = default_device()
LEAST_SECONDS = 0.3  # of one side in one round


@dataclass(frozen=True)
class Options:
    backbone: str
    pretrained: str
    mnist: str
    sets: Path
    compiled: bool
    rounds: int


class Line(NamedTuple):
    work: str
    ours: str
    against: str = ""
    theirs: str = ""
    ratio: str = ""
    remark: str = ""


HEADER = [field.capitalize() for field in Line._fields]


def now() -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def race(runners: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """The median seconds of one call of each. Every call is waited for, as a caller would."""
    times: dict[str, list[float]] = {name: [] for name in runners}
    for runner in runners.values():
        for _ in range(EAGER_RUNS + 2 if DEVICE.type == "cuda" else 1):
            runner()
    for _ in range(rounds):
        for name, runner in runners.items():
            first = start = now()
            while start - first < LEAST_SECONDS:
                runner()
                times[name].append((end := now()) - start)
                start = end
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def compared(work: str, ours: float, against: str, theirs: float, images: int = 1, remark: str = "") -> Line:
    """From the seconds of a batch of `images`."""
    own, other = (f"{1e3 * seconds / images:,.4g} ms" for seconds in (ours, theirs))
    return Line(work, own, against, other, f"{theirs / ours:.2f}", remark)


@cache
def peak_rate() -> float:
    """Operations a second, in the faster of two ways to take a large bf16 matrix product."""
    side = 8192 if DEVICE.type == "cuda" else 2048
    inputs, weight = torch.randn(2, side, side, device=DEVICE, dtype=torch.bfloat16)
    frozen = FrozenLinear(weight, None, torch.bfloat16)
    seconds = race({"plain": lambda: F.linear(inputs, weight), "packed": lambda: frozen(inputs)}, 3)
    return 2 * side**3 / min(seconds.values())
