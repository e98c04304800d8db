"""Classifiers that answer each query from a random choice of diverse particles, and attacks on them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from clip_disco.errors import DiscoError

if TYPE_CHECKING:
    from clip_disco.defences.disco import load
    from clip_disco.evaluation.evaluate import evaluate

__all__ = ["DiscoError", "evaluate", "load"]

# Imported on first use, so that `--help` and recipe errors do not wait for torch.
_HOMES = {"load": "clip_disco.defences.disco", "evaluate": "clip_disco.evaluation.evaluate"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'clip_disco' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
