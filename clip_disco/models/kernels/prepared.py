"""Keep what is worked out from a module's weights, until they change or move."""

from collections.abc import Callable, Hashable
from typing import Any, Self

import torch
from torch import nn


class _NotCopied(dict):
    """Packed weights and CUDA graphs cannot be pickled, so a copy of the module prepares its own."""

    def __reduce__(self) -> tuple:
        return type(self), ()


class Prepares(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self._prepared = _NotCopied()

    def once[Value](self, key: Hashable, prepare: Callable[[], Value]) -> Value:
        if key not in self._prepared:
            # A value first made under inference mode must serve later passes that differentiate.
            with torch.inference_mode(False), torch.no_grad():
                self._prepared[key] = prepare()
        return self._prepared[key]

    def notice_changes(self) -> None:
        """Forget what was prepared, here and below, if a weight has since been replaced or changed in place."""

        def holders() -> list[dict]:
            return [held for part in self.modules() for held in (part._parameters, part._buffers) if held]

        tensors = [tensor for held in self.once("holders", holders) for tensor in held.values() if tensor is not None]
        stamp = [(id(tensor), 0 if tensor.is_inference() else tensor._version) for tensor in tensors]
        if self.once("stamp", lambda: stamp) != stamp:
            for part in self.modules():
                if isinstance(part, Prepares):
                    part.forget()
            self.once("stamp", lambda: stamp)

    def forget(self) -> None:
        self._prepared.clear()

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self.forget()
        return super()._apply(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.forget()
        super()._load_from_state_dict(*args, **kwargs)


def running_dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if torch.is_autocast_enabled(device.type) else torch.float32
