"""The training log: `metrics.jsonl`, and Accelerate's trackers."""

import json
import logging
import os
import time
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.tracking import get_available_trackers

from clip_disco import store
from clip_disco.config.recipe import Recipe
from clip_disco.errors import DiscoError
from clip_disco.files import set_aside
from clip_disco.training.checkpoint import decisive_settings

log = logging.getLogger(__name__)

UNFINISHED = "metrics.unfinished.jsonl"


def check_trackers(names: list[str]) -> None:
    """Accelerate would pass over a tracker that is not installed without a word."""
    installed = [str(tracker) for tracker in get_available_trackers()] if names else []
    if missing := [name for name in names if name not in installed]:
        raise DiscoError(f"train.log_with: {missing[0]} is not an installed tracker. Installed: {installed or 'none'}")


class MetricsLog:
    """One JSON object on each line, written by the main process as things happen.

    A resumed run gives the `position` of its checkpoint, and the lines after that are written again.
    While a finished set is in the folder, its log stays, and this one has another name until `take_over`.
    """

    def __init__(self, folder: Path, recipe: Recipe, accelerator: Accelerator, position: list[Any] | None) -> None:
        self.path, self.enabled, self.accelerator = folder / store.METRICS, accelerator.is_main_process, accelerator
        length, seconds = position or (0, 0.0)
        self.start, self.step = time.monotonic() - seconds, 0
        if self.enabled and not position:
            set_aside(folder / UNFINISHED)
        if (folder / UNFINISHED).exists() if position else (folder / store.MANIFEST).exists():
            self.path = folder / UNFINISHED
        if self.enabled and not position:
            set_aside(self.path)
        elif self.enabled and self.path.exists():
            os.truncate(self.path, min(length, self.path.stat().st_size))
        if recipe.train.log_with:
            settings = {
                key: value if isinstance(value, int | float) else str(value)
                for key, value in decisive_settings(recipe).items()
            }
            accelerator.init_trackers("clip_disco", settings)

    def take_over(self) -> None:
        """Once the new set is saved."""
        final = self.path.with_name(store.METRICS)
        if self.enabled and self.path != final:
            set_aside(final)
            self.path.rename(final)
        self.path = final

    def position(self) -> list[Any]:
        return [self.path.stat().st_size if self.path.exists() else 0, time.monotonic() - self.start]

    def __call__(self, entry: dict[str, Any]) -> None:
        if entry["event"] == "validation":
            log.info("Step %d: validation accuracy %.2f%%", entry["step"], 100 * entry["accuracy"])
        if self.enabled:
            with self.path.open("a") as file:
                print(json.dumps({**entry, "seconds": round(time.monotonic() - self.start, 2)}), file=file)
        self.step = max(self.step, entry.get("step", 0))
        section = "train" if entry["event"] == "step" else entry["event"]
        self.accelerator.log(
            {f"{section}/{key}": value for key, value in entry.items() if isinstance(value, float)}, self.step
        )
