"""Find attacks and defences by name: the package's own, and those that installed packages offer as entry points."""

import importlib
import pkgutil
import re
import sys
from functools import cached_property
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from clip_disco.errors import DiscoError

IMPORT_PATH = re.compile(r"[\w.]+:\w+")


def default_name(kind: type) -> str:
    """`RandomCrop` -> `random-crop`."""
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "-", kind.__name__).lower()


def import_object(path: str) -> Any:
    """What `package.module:name` stands for. This runs code, so `path` must never come from a file."""
    module, _, name = path.partition(":")
    if not IMPORT_PATH.fullmatch(path):
        raise DiscoError(f"{path} should have the form package.module:name")
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))  # as `python -m` does
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise DiscoError(f"Cannot find {path}: {error}") from None


class Registry[Kind]:
    """`package` holds the built-in subclasses of `base`, and is also the name of the entry points' group."""

    def __init__(self, base: type[Kind], package: str) -> None:
        self.base, self.package = base, package

    @cached_property
    def built_in(self) -> dict[str, type[Kind]]:
        """Every class in the package's public modules that gives itself a name."""
        found = pkgutil.iter_modules(importlib.import_module(self.package).__path__, f"{self.package}.")
        modules = (importlib.import_module(module.name) for module in found if "._" not in module.name)
        values = (value for module in modules for value in vars(module).values())
        kinds: Any = (value for value in values if isinstance(value, type) and issubclass(value, self.base))
        return {kind.name: kind for kind in kinds if vars(kind).get("name")}

    def __getitem__(self, name: str) -> type[Kind]:
        if name in self.built_in:
            return self.built_in[name]
        offered = entry_points(group=self.package)
        if name not in offered.names:
            raise DiscoError(f"{name!r:.80} is none of {', '.join(sorted({*self.built_in, *offered.names}))}")
        return self.checked(offered[name].load(), name)

    def checked(self, kind: Any, origin: str) -> type[Kind]:
        if not (isinstance(kind, type) and issubclass(kind, self.base)):
            raise DiscoError(f"{origin} should be a subclass of clip_disco.{self.base.__name__}")
        return kind
