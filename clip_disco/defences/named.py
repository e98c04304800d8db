"""Load a model by its name: one of timm's or of transformers', or what a user's own function returns."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from clip_disco.data.class_names import imagenet_synsets_for
from clip_disco.data.images import Preprocess
from clip_disco.defences.remote import is_url
from clip_disco.errors import DiscoError
from clip_disco.fingerprints import code_digest
from clip_disco.registry import IMPORT_PATH, import_object


class Pretrained(nn.Module):
    """A library's classifier, made to take [0, 1] pixels and to say which it wants."""

    def __init__(
        self, network: nn.Module, normalise: nn.Module, classes: Sequence[str] | None, preprocess: Preprocess | None
    ) -> None:
        super().__init__()
        self.normalise, self.network, self.classes, self.preprocess = normalise, network, classes, preprocess

    def forward(self, images: Tensor) -> Any:
        return self.network(self.normalise(images))


class _Made(nn.Module):
    """Keeps the factory's code in sight of the cache: what it returns may be any object at all."""

    def __init__(self, model: Callable[[Any], Any], code: str) -> None:
        super().__init__()
        self.model, self.code = model, code
        self.classes, self.preprocess = getattr(model, "classes", None), getattr(model, "preprocess", None)

    def forward(self, images: Any) -> Any:
        return self.model(images)


def runs_code(name: str) -> bool:
    return bool(IMPORT_PATH.fullmatch(name))


def open_model(model: Any, device: torch.device) -> Any:
    """A callable from [0, 1] pixels, perhaps with `classes` and `preprocess`. A user's own object is left as it is."""
    if isinstance(model, str | Path):
        if is_url(name := str(model)):
            raise DiscoError("Only `benchmark` and `attack` take a URL, as they know the names of the classes")
        is_timms = name.startswith("timm/") or ":" in name or not ("/" in name or Path(name).is_dir())
        opened = _from_factory(name) if runs_code(name) else _from_timm(name) if is_timms else _from_transformers(name)
        return opened.eval().requires_grad_(False).to(device)
    if not callable(model):
        raise DiscoError(f"A model should be callable, or a name, got {type(model).__name__}")
    return _with_processor(model) if _is_from_transformers(model) else model


def _from_factory(name: str) -> nn.Module:
    factory = import_object(name)
    if not callable(factory) or isinstance(factory, nn.Module) or not callable(model := factory()):
        raise DiscoError(f"{name} should be a function without arguments that returns a model")
    return _Made(_with_processor(model) if _is_from_transformers(model) else model, code_digest(factory))


def _from_timm(name: str) -> Pretrained:
    import timm  # slow to import, as is torchvision
    from timm.data import ImageNetInfo, infer_imagenet_subset, resolve_model_data_config
    from torchvision.transforms import Normalize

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
    return Pretrained(network, Normalize(pixels["mean"], pixels["std"]), classes, preprocess)


def _from_transformers(name: str) -> Pretrained:
    try:
        from transformers import AutoModelForImageClassification  # optional, and slow to import

        network, report = AutoModelForImageClassification.from_pretrained(
            name, use_safetensors=True, trust_remote_code=False, dtype=torch.float32, output_loading_info=True
        )
    except Exception as error:  # it passes on the errors of the Hub client
        raise DiscoError(f"transformers cannot load {name}: {error}") from None
    if missing := sorted(key for key in report["missing_keys"] if "num_batches_tracked" not in key):
        raise DiscoError(f"{name} is not a trained classifier: it has no {missing[0]}")
    return _with_processor(network)


def _is_from_transformers(model: Any) -> bool:
    """And from a checkpoint, whose processor says how to normalise pixels."""
    is_one = any(kind.__module__ == "transformers.modeling_utils" for kind in type(model).__mro__)
    return is_one and bool(model.name_or_path)


def _with_processor(network: Any) -> Pretrained:
    from torchvision.transforms import Normalize
    from transformers import AutoImageProcessor

    try:
        processor = AutoImageProcessor.from_pretrained(network.name_or_path, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise DiscoError(
            f"Cannot tell how {network.name_or_path} normalises pixels: {error}\nWrap it in a function that does."
        ) from None
    size = (getattr(processor, "do_center_crop", False) and processor.crop_size) or processor.size
    height, width = (size.get(side) or size.get("shortest_edge") for side in ("height", "width"))
    preprocess = Preprocess(size=(height, width), greyscale=getattr(network.config, "num_channels", 3) == 1)
    normalise = Normalize(processor.image_mean, processor.image_std) if processor.do_normalize else nn.Identity()
    names = [name for _, name in sorted(network.config.id2label.items())]
    classes = None if names[0] == "LABEL_0" else imagenet_synsets_for(names) or names
    return Pretrained(network, normalise, classes, preprocess)
