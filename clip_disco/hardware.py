"""Choices that depend on the machine: device, precision and memory allocation."""

import ctypes
import logging
import os
import platform
import threading
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import Any, Literal, cast

import joblib
import torch

# Imported after the process group exists, it would keep the group as a default argument. Gloo's threads would then
# outlive `destroy_process_group`, and sometimes abort the process as it exits.
import torch.distributed.nn

from clip_disco.config.recipe import Precision

# From glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
# The other processes wait while the first downloads, which for ImageNet takes hours. NCCL's own limit is 10 minutes.
LONGEST_WAIT = timedelta(hours=48)


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def resolve_precision(wanted: Precision | Literal["auto"], device: torch.device) -> Precision:
    """`auto` is bf16 where the hardware has instructions for it; emulated bf16 is slower than fp32."""
    if wanted != "auto":
        return wanted
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        features = torch.cpu.get_capabilities()
        native = device.type == "cpu" and any(features.get(name) for name in ("avx512_bf16", "amx_bf16"))
    return "bf16" if native else "fp32"


def join_processes(processes: Any, threads: int | None = None) -> None:
    """Take a place among Accelerate's `processes`: only the main one speaks, and all share the cores."""
    if not processes.is_main_process:
        logging.getLogger("clip_disco").setLevel(logging.ERROR)
    if processes.device.type == "cpu":
        share_cores(threads)


def share_cores(threads: int | None) -> None:
    """Launchers default to one thread a process, which would leave most cores idle."""
    launched = "ACCELERATE_MIXED_PRECISION" in os.environ or "LOCAL_WORLD_SIZE" in os.environ
    if threads is None and launched and os.environ.get("OMP_NUM_THREADS") == "1":
        cores = joblib.cpu_count(only_physical_cores=True)  # respects affinity and container limits
        threads = max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    if threads:
        torch.set_num_threads(threads)


class _FullFp32:
    """The setting is the whole process's, so it comes back only when the last thread has left."""

    def __init__(self) -> None:
        self._lock, self._inside, self._cudnn = threading.Lock(), 0, cast(Any, torch.backends.cudnn)

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                # torch has two interfaces to this setting, and refuses to read the older one while they disagree.
                self._before = self._cudnn.conv.fp32_precision, self._cudnn.rnn.fp32_precision
                self._cudnn.allow_tf32 = False
            self._inside += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                self._cudnn.allow_tf32 = self._before[0] == "tf32"
                self._cudnn.conv.fp32_precision, self._cudnn.rnn.fp32_precision = self._before


_FULL_FP32 = _FullFp32()


def full_fp32(device: torch.device) -> AbstractContextManager:
    """cuDNN rounds fp32 convolutions to 10 bits by default, which is noise to an attack."""
    return _FULL_FP32 if device.type == "cuda" else nullcontext()


def keep_freed_memory() -> None:
    """Make glibc reuse large blocks, for the whole process: only the command line calls this.

    By default each tensor above 32 MiB goes back to the kernel when freed, and faulting its pages in again
    takes longer than the elementwise operation that fills them.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        for parameter in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
            libc.mallopt(parameter, 2**30)
