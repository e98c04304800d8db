"""Finished work, saved under a digest of all that decides it, so that a rerun resumes and never reuses stale work."""

import hashlib
import json
import shutil
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list
from torch import Tensor

from clip_disco.errors import DiscoError
from clip_disco.evaluation.harness import Outcome
from clip_disco.files import read_tensors, write_atomically

IMAGES_FOLDER, WORK_FOLDER = "adversarial", "work"


def digest(*parts: Any) -> str:
    found = hashlib.sha256(_source_digest())
    for part in parts:
        found.update(part.cpu().contiguous().numpy().data if isinstance(part, Tensor) else repr(part).encode())
    return found.hexdigest()[:12]


@cache
def _source_digest() -> bytes:
    """Of this package, so that an upgraded or edited attack runs afresh."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).digest()


class SavedWork:
    """Every process must make the same calls, in the same order, except for `save_batch`."""

    def __init__(self, folder: Path, processes: PartialState) -> None:
        self.folder, self.processes = folder, processes
        for name in (IMAGES_FOLDER, WORK_FOLDER):
            (folder / name).mkdir(parents=True, exist_ok=True)

    def agreed(self, compute: Callable[[], Any]) -> Any:
        """What the main process computes, in every process."""
        return broadcast_object_list([compute() if self.processes.is_main_process else None])[0]

    def remembered(self, name: str, key: tuple, compute: Callable[[], Any]) -> Any:
        """JSON values."""
        path = self.folder / WORK_FOLDER / f"{name}_{digest(*key)}.json"

        def saved() -> Any:
            if not path.exists():
                write_atomically({path: json.dumps(compute()).encode()})
            return json.loads(path.read_bytes())

        return self.agreed(saved)

    def save_tensors(self, name: str, tensors: dict[str, Tensor]) -> None:
        if self.processes.is_main_process:
            _write(self.path(name), tensors)

    def path(self, name: str) -> Path:
        return self.folder / IMAGES_FOLDER / f"{name}.safetensors"

    def missing(self, names: list[str], images: int) -> list[int]:
        """The images that one of these outcomes still lacks."""

        def done(name: str) -> set[int]:
            if self.path(name).exists():
                return set(range(images))
            return {
                index for path in self._batches(name) for index in read_tensors(path, "indices")["indices"].tolist()
            }

        return self.agreed(lambda: sorted(set(range(images)) - set.intersection(*map(done, names))))

    def save_batch(self, name: str, indices: Tensor, outcome: Outcome) -> None:
        path = self.folder / WORK_FOLDER / name / f"{digest(indices)}.safetensors"
        path.parent.mkdir(exist_ok=True)
        _write(path, {"indices": indices, **outcome.tensors()})

    def join(self, names: list[str], images: int) -> None:
        """Once every process has saved its batches, put each outcome into one file."""
        self.processes.wait_for_everyone()
        for name in names if self.processes.is_main_process else ():
            if not self.path(name).exists():
                _write(self.path(name), self._joined(name, images))
            shutil.rmtree(self.folder / WORK_FOLDER / name, ignore_errors=True)

    def _joined(self, name: str, images: int) -> dict[str, Tensor]:
        whole: dict[str, Tensor] = {}
        unseen = torch.ones(images, dtype=torch.bool)
        for batch in map(read_tensors, self._batches(name)):
            indices = batch.pop("indices")
            whole = whole or {key: values.new_empty(images, *values.shape[1:]) for key, values in batch.items()}
            for key, values in batch.items():
                whole[key][indices] = values
            unseen[indices] = False
        if unseen.any():
            raise DiscoError(f"{self.folder} lacks the work of some processes: output_dir must be shared among them")
        return whole

    def _batches(self, name: str) -> list[Path]:
        return sorted((self.folder / WORK_FOLDER / name).glob("*.safetensors"))


def _write(path: Path, tensors: dict[str, Tensor]) -> None:
    write_atomically(
        {path: safetensors.torch.save({name: values.cpu().contiguous() for name, values in tensors.items()})}
    )
