"""Peak memory of a training step, weights included, with each side in a process of its own."""

import ctypes
import gc
import multiprocessing
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from races.adapters import backbone_of, build
from races.peft_peer import Peft
from races.steps import own_step, random_batch
from races.timing import DEVICE, Line, Options

BATCH = 32  # the shipped recipe's


def peak_in_training(options: Options) -> Iterator[Line]:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        ours, theirs = pool.map(partial(_peak_bytes, options), [True, False], chunksize=1)
    sizes = (f"{ours / 1e6:,.0f} MB", "PEFT", f"{theirs / 1e6:,.0f} MB")
    yield Line(f"Peak in training, last 4, batch {BATCH}", *sizes, f"{theirs / ours:.2f}")


def _peak_bytes(options: Options, is_ours: bool) -> int:
    """On a CPU, the resident size of the whole process, from when the checkpoint has been let go. Linux only."""
    particles, recipe = build(options, 4)
    batch = random_batch(particles, BATCH)
    step = own_step(particles, recipe, batch) if is_ours else partial(Peft(particles).train_step, *batch)
    del particles
    backbone_of.cache_clear()
    gc.collect()
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    for _ in range(3):
        step()
    if DEVICE.type == "cuda":
        return torch.cuda.max_memory_allocated()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
