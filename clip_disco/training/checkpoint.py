"""The state of an unfinished run, in one file that is replaced atomically."""

import hashlib
import json
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from clip_disco.config.earlier import AS_EARLIER
from clip_disco.config.recipe import RETIRED, DataSettings, Recipe
from clip_disco.errors import DiscoError
from clip_disco.files import write_atomically
from clip_disco.models.base import Particles

CHECKPOINT = "checkpoint.safetensors"
IDLE = tuple(f"train.{section}." for section in RETIRED)  # keys that did nothing without train.routed.weight
AFRESH = "overwrite=true starts afresh"


@dataclass
class Progress:
    step: int = 0
    best_step: int = 0
    best_accuracy: float = -1.0
    best_state: dict[str, Tensor] = field(default_factory=dict)


def decisive_settings(recipe: Recipe) -> dict[str, Any]:
    """A recipe's keys by their dotted names, without those that only say where and how fast it runs."""

    def flattened(values: dict[str, Any], prefix: str) -> dict[str, Any]:
        flat: dict[str, Any] = {}
        for key, value in values.items():
            flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        return flat

    free = {"threads", "accumulation", "checkpoint_seconds", "log_with"}
    left_out: Any = {"output_dir": True, "overwrite": True, "data": {"source", "unlabelled", "workers"}, "train": free}
    return flattened(recipe.model_dump(mode="json", exclude=left_out), "")


def has_hardening_keys(run: dict[str, Any]) -> bool:
    """Runs of formats 1 to 3 have none."""
    return "train.hardening.passes" in run


def differences(saved: dict[str, Any], wanted: dict[str, Any]) -> str:
    # An earlier release's run lacks the newer keys, and had OpenAI's preprocessing for any file of weights.
    defaults = {f"data.{key}": DataSettings.model_fields[key].default for key in ("validation_share", "test_share")}
    if not has_hardening_keys(saved):
        saved = {
            key: value for key, value in saved.items() if not key.startswith(IDLE) or saved.get("train.routed.weight")
        }
        saved = {key: value for key, value in wanted.items() if key.startswith("train.hardening.")} | AS_EARLIER | saved
    saved, wanted = (
        defaults | run | {"model.preprocess_as": run.get("model.preprocess_as") or "openai"} for run in (saved, wanted)
    )
    changed = [key for key in saved | wanted if saved.get(key) != wanted.get(key)]
    return ", ".join("other images or labels" if key == "data" else f"{key}={saved.get(key)}" for key in changed[:5])


def unfinished_settings(folder: Path) -> dict[str, Any]:
    """Those of the run whose checkpoint is in `folder`. `Checkpoint` judges whether it is whole."""
    try:
        with safe_open(folder / CHECKPOINT, "pt") as file:
            return dict(json.loads(file.metadata()["notes"])["run"])
    except OSError, SafetensorError, ValueError, KeyError, TypeError:
        return {}


class Checkpoint:
    """Loads what an earlier try at the same run left. Only the main process `writes`."""

    def __init__(self, folder: Path, recipe: Recipe, data_digest: str, writes: bool, by_order: bool = False) -> None:
        self.path, self._writes, self._period = folder / CHECKPOINT, writes, recipe.train.checkpoint_seconds
        self._run, self._saved_at = decisive_settings(recipe) | {"data": data_digest}, time.monotonic()
        if by_order:  # the lack of this key marks a run whose images are divided as in formats 1 and 2
            del self._run["data.test_share"]
        self._tensors: dict[str, Tensor] = {}
        self.notes: dict[str, Any] = {}  # empty, unless the run resumes
        if self.path.exists():
            try:
                self._read()
            except DiscoError:
                if not recipe.overwrite:
                    raise

    def _read(self) -> None:
        try:
            with safe_open(self.path, "pt") as file:
                metadata, tensors = file.metadata(), {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            if metadata["sha256"] != _digest(metadata["notes"], tensors):
                raise ValueError("its checksum is wrong")
        except (SafetensorError, ValueError, KeyError, TypeError) as error:
            raise DiscoError(f"{self.path} is cut short or altered: {error}. {AFRESH}.") from None
        notes = json.loads(metadata["notes"])
        if changed := differences(notes["run"], self._run):
            raise DiscoError(f"{self.path.parent} holds an unfinished run with {changed}. Rerun that, or {AFRESH}.")
        self.notes, self._tensors = notes, tensors

    def restore(self, particles: Particles, optimiser: torch.optim.Optimizer) -> Progress:
        if not self.notes:
            return Progress()
        particles.load_own_state(self._part("weights."))
        state = optimiser.state_dict()
        for index, weight in enumerate(weight for group in optimiser.param_groups for weight in group["params"]):
            # The fused step needs each moment laid out in memory as its weight is.
            saved = self._part(f"optimiser.{index}.").items()
            state["state"][index] = {key: torch.empty_like(weight).copy_(v) if key != "step" else v for key, v in saved}
        optimiser.load_state_dict(state)
        progress = Progress(**self.notes["progress"], best_state=self._part("best."))
        self._tensors = {}
        return progress

    def is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= self._period

    def save(self, particles: Particles, optimiser: torch.optim.Optimizer, progress: Progress, **notes: Any) -> None:
        if not self._writes:
            return
        tensors = {f"weights.{name}": tensor for name, tensor in particles.own_state().items()}
        tensors |= {f"best.{name}": tensor for name, tensor in progress.best_state.items()}
        for index, state in optimiser.state_dict()["state"].items():
            tensors |= {f"optimiser.{index}.{key}": tensor for key, tensor in state.items()}
        tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            return  # the last good state stays, and the loss or the final save will report the divergence
        counters = {key: value for key, value in vars(progress).items() if key != "best_state"}
        text = json.dumps({"run": self._run, "progress": counters, **notes})
        write_atomically(
            {self.path: safetensors.torch.save(tensors, {"notes": text, "sha256": _digest(text, tensors)})}
        )
        self._saved_at = time.monotonic()

    def remove(self) -> None:
        if self._writes:
            self.path.unlink(missing_ok=True)

    def _part(self, prefix: str) -> dict[str, Tensor]:
        return {name.removeprefix(prefix): tensor for name, tensor in self._tensors.items() if name.startswith(prefix)}


def _digest(notes: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(notes.encode())
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name].reshape(-1).numpy().data)
    return digest.hexdigest()
