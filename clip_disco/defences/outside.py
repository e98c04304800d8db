"""Load a model that the command line names: one of timm's, or what a user's own function returns."""

import hashlib
import importlib
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.transforms import Normalize

from clip_disco.data.images import Preprocess
from clip_disco.errors import DiscoError

FACTORY = re.compile(r"[\w.]+:\w+")


@dataclass(frozen=True)
class OutsideModel:
    name: str
    model: Callable[[Tensor], Any]  # takes [0, 1] pixels
    classes: list[str] | None
    preprocess: Preprocess | None
    digest: str  # of its weights and of its factory's source, as far as they can be seen

    def for_classes(self, classes: Sequence[str]) -> "OutsideModel":
        """With its scores in the order of `classes`, which may be fewer than its own."""
        if self.classes is None or self.classes == list(classes):
            return self
        if unknown := [name for name in classes if name not in self.classes]:
            raise DiscoError(f"{self.name} does not know the classes {unknown[:5]}; its own start {self.classes[:5]}")
        return replace(self, model=_Columns(self.model, list(map(self.classes.index, classes))), classes=list(classes))


class _Columns(nn.Module):
    def __init__(self, model: Callable[[Tensor], Any], columns: list[int]) -> None:
        super().__init__()
        self.model, self.columns = model, columns

    def forward(self, images: Tensor) -> Tensor:
        outputs = torch.as_tensor(self.model(images))
        if outputs.ndim > 1:
            return outputs[:, self.columns]
        found, place = (outputs[:, None] == torch.tensor(self.columns, device=outputs.device)).max(1)
        return torch.where(found, place, -1)


def load_outside(name: str, device: torch.device) -> OutsideModel:
    loaded = _from_factory(name) if FACTORY.fullmatch(name) else _from_timm(name)
    digest = hashlib.sha256(loaded.digest.encode())
    if isinstance(loaded.model, nn.Module):
        for tensor in loaded.model.eval().requires_grad_(False).state_dict().values():
            if isinstance(tensor, Tensor):
                digest.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)
        loaded.model.to(device)
    return replace(loaded, digest=digest.hexdigest())


def _from_factory(name: str) -> OutsideModel:
    module_name, _, function = name.partition(":")
    sys.path.insert(0, str(Path.cwd()))  # as `python -m` does
    try:
        module = importlib.import_module(module_name)
        factory = getattr(module, function)
    except (ImportError, AttributeError) as error:
        raise DiscoError(f"Cannot find {name}: {error}") from None
    if not callable(factory) or isinstance(factory, nn.Module) or not callable(model := factory()):
        raise DiscoError(f"{name} should be a function without arguments that returns a model")
    classes, preprocess = getattr(model, "classes", None), getattr(model, "preprocess", None)
    source = Path(file).read_bytes().hex() if (file := getattr(module, "__file__", None)) else ""
    known = preprocess if isinstance(preprocess, Preprocess) else None
    return OutsideModel(name, model, None if classes is None else list(map(str, classes)), known, name + source)


def _from_timm(name: str) -> OutsideModel:
    import timm  # slow to import
    from timm.data import ImageNetInfo, infer_imagenet_subset, resolve_model_data_config

    try:
        network = timm.create_model(name.removeprefix("timm/"), pretrained=True)
    except Exception as error:  # timm passes on the errors of the Hub client
        raise DiscoError(f"{name} is not package.module:factory, and timm cannot load it: {error}") from None
    pixels = resolve_model_data_config(network)
    channels, height, width = pixels["input_size"]
    interpolation: Any = "bilinear" if pixels["interpolation"] == "bilinear" else "bicubic"
    preprocess = Preprocess(size=(height, width), greyscale=channels == 1, interpolation=interpolation)
    classes, subset = network.pretrained_cfg.get("label_names"), infer_imagenet_subset(network)
    if classes is None and subset:
        classes = ImageNetInfo(subset).label_names()
    model = nn.Sequential(Normalize(pixels["mean"], pixels["std"]), network)
    return OutsideModel(name, model, classes and list(classes), preprocess, name)
