"""Short digests of values, weights and code, under which finished work is kept."""

import hashlib
import inspect
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor


def digest(*parts: Any) -> str:
    found = hashlib.sha256()
    for part in parts:
        is_tensor = isinstance(part, Tensor)
        found.update(part.detach().cpu().reshape(-1).view(torch.uint8).numpy() if is_tensor else repr(part).encode())
    return found.hexdigest()[:12]


def code_digest(value: Any) -> str:
    """Of the file that defines a function or a class. In a notebook, where there is none, of the code in memory."""
    owner = value if inspect.isclass(value) or inspect.isroutine(value) else type(value)
    with suppress(TypeError, OSError):
        return digest(owner.__qualname__, Path(inspect.getfile(owner)).read_bytes())
    functions = vars(owner).values() if inspect.isclass(owner) else [owner]
    codes = [function.__code__ for function in functions if inspect.isfunction(function)]
    return digest(owner.__qualname__, [(code.co_code, code.co_consts, code.co_names) for code in codes])
