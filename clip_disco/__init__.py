"""Classifiers that answer each query from a random choice of diverse particles, and attacks on them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from clip_disco.errors import DiscoError

if TYPE_CHECKING:
    from clip_disco.api import benchmark, finetune, tune
    from clip_disco.attacks.base import Attack
    from clip_disco.defences.base import Defence
    from clip_disco.evaluation.evaluate import evaluate, score
    from clip_disco.evaluation.fit_guard import fit_guard
    from clip_disco.evaluation.protect import protect
    from clip_disco.guard.guard import Guard
    from clip_disco.loading import load

__all__ = [
    "Attack",
    "Defence",
    "DiscoError",
    "Guard",
    "benchmark",
    "evaluate",
    "finetune",
    "fit_guard",
    "load",
    "protect",
    "score",
    "tune",
]

# Imported on first use, so that `--help` and recipe errors do not wait for torch.
_HOMES = {
    "Attack": "attacks.base",
    "Defence": "defences.base",
    "Guard": "guard.guard",
    "benchmark": "api",
    "evaluate": "evaluation.evaluate",
    "finetune": "api",
    "fit_guard": "evaluation.fit_guard",
    "load": "loading",
    "protect": "evaluation.protect",
    "score": "evaluation.evaluate",
    "tune": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'clip_disco' has no attribute {name!r}")
    return getattr(import_module(f"clip_disco.{_HOMES[name]}"), name)
