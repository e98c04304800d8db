"""Write results without losing earlier ones."""

import os
from itertools import count
from pathlib import Path


def write_atomically(contents: dict[Path, bytes]) -> None:
    """Replace no file until every new one is on the disk."""
    partial = {path: path.with_name(f".{path.name}.partial") for path in contents}
    try:
        for path, content in contents.items():
            with partial[path].open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        for path in contents:
            partial[path].replace(path)
    finally:
        for path in partial.values():
            path.unlink(missing_ok=True)


def set_aside(path: Path) -> None:
    """Rename an existing `results.json` to the first free `results.1.json`, `results.2.json`, ..."""
    if path.exists():
        numbered = (path.with_suffix(f".{number}{path.suffix}") for number in count(1))
        path.rename(next(name for name in numbered if not name.exists()))
