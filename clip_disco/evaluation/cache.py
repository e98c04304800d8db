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
from clip_disco.fingerprints import digest

IMAGES_FOLDER, WORK_FOLDER = "adversarial", "work"


def work_digest(*parts: Any) -> str:
    return digest(_source_digest(), *parts)


@cache
def _source_digest() -> bytes:
    """Of this package, so that an upgraded or edited attack runs afresh."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).digest()


class Cache:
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
        path = self.folder / WORK_FOLDER / f"{name}_{work_digest(*key)}.json"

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

    def is_joined(self, names: list[str]) -> bool:
        return self.agreed(lambda: all(self.path(name).exists() for name in names))

    def own_missing(self, names: list[str], images: Tensor) -> Tensor:
        """This process's share of those `images` that one of these outcomes still lacks."""
        wanted = set(images.tolist())

        def done(name: str) -> set[int]:
            if self.path(name).exists():
                return wanted
            return {
                index for path in self._batches(name) for index in read_tensors(path, "indices")["indices"].tolist()
            }

        missing = self.agreed(lambda: sorted(wanted - set.intersection(*map(done, names))))
        return torch.tensor(missing).long().tensor_split(self.processes.num_processes)[self.processes.process_index]

    def save_batch(self, names: list[str], indices: Tensor, outcomes: list[Outcome]) -> None:
        for name, outcome in zip(names, outcomes, strict=True):
            path = self.folder / WORK_FOLDER / name / f"{digest(indices)}.safetensors"
            path.parent.mkdir(exist_ok=True)
            _write(path, {"indices": indices, **outcome.tensors()})

    def join(self, names: list[str], attacked: list[int], untouched: Outcome) -> None:
        """Once every process has saved its batches, put each outcome into one file."""
        self.processes.wait_for_everyone()
        if not self.processes.is_main_process:
            return
        for name in (name for name in names if not self.path(name).exists()):
            whole, seen = self.unjoined(name, untouched)
            if not seen.issuperset(attacked):
                raise DiscoError(
                    f"{self.folder} lacks the work of some processes: output_dir must be shared among them"
                )
            _write(self.path(name), whole)
        for name in names:  # only now, as a pilot that resumes reads the batches of all its radii
            shutil.rmtree(self.folder / WORK_FOLDER / name, ignore_errors=True)

    def unjoined(self, name: str, untouched: Outcome) -> tuple[dict[str, Tensor], set[int]]:
        """The outcome so far, and the images that it covers."""
        whole, seen = {key: values.clone() for key, values in untouched.tensors().items()}, set()
        for batch in map(read_tensors, self._batches(name)):
            indices = batch.pop("indices")
            for key, values in batch.items():
                whole[key][indices] = values.to(whole[key].dtype)
            seen.update(indices.tolist())
        return whole, seen

    def _batches(self, name: str) -> list[Path]:
        return sorted((self.folder / WORK_FOLDER / name).glob("*.safetensors"))


def _write(path: Path, tensors: dict[str, Tensor]) -> None:
    write_atomically(
        {path: safetensors.torch.save({name: values.cpu().contiguous() for name, values in tensors.items()})}
    )
