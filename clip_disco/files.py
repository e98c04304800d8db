"""Read and write results without losing earlier ones."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from torch import Tensor

from clip_disco.errors import DiscoError
from clip_disco.terminal import printable


def write_atomically(contents: dict[Path, bytes], before_replacing: Callable[[], object] = lambda: None) -> None:
    """Replace no file until every new one is on the disk."""
    partial = {path: path.with_name(f".{path.name}.partial") for path in contents}
    try:
        for path, content in contents.items():
            with partial[path].open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        before_replacing()
        for path in contents:
            partial[path].replace(path)
    except OSError as error:
        raise DiscoError(f"Cannot write {path}: {error.strerror}. What was saved before is unchanged.") from None
    finally:
        for path in partial.values():
            path.unlink(missing_ok=True)


def set_aside(path: Path) -> None:
    """Rename an existing `results.json` to the first free `results.1.json`, `results.2.json`, ..."""
    if path.exists():
        numbered = (path.with_suffix(f".{number}{path.suffix}") for number in count(1))
        path.rename(next(name for name in numbered if not name.exists()))


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A folder to fill, which appears at `path` whole or not at all."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise DiscoError(f"{path} already exists. Name a new or an empty folder.")
    path = path.resolve()
    staging = path.with_name(f".{path.name}.partial")
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        yield staging
        if path.exists():  # kept, as it may be a mount point or somebody's working directory
            for child in staging.iterdir():
                shutil.move(child, path)
        else:
            staging.rename(path)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """The operating system lifts the lock when a process dies."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise DiscoError(f"Another run is writing to {folder}. Wait for it, or set another output_dir.") from None
    try:
        yield
    finally:
        lock.release()
        Path(lock.lock_file).unlink(missing_ok=True)


def read_tensors(path: Path, *names: str) -> dict[str, Tensor]:
    """Those named, or all."""
    try:
        with safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in names or file.keys()}
    except (SafetensorError, FileNotFoundError) as error:
        raise DiscoError(f"{path} is missing or damaged: {error}") from None


def spreadsheet_text(value: Any) -> Any:
    """For a CSV cell: a spreadsheet would run text that starts like a formula, or that starts a row of its own."""
    if not isinstance(value, str):
        return value
    return ("'" if value.lstrip().startswith(tuple("=+-@")) else "") + printable(value)
