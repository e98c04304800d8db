"""The paper's three small networks."""

import copy
from collections.abc import Sequence
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from clip_disco.config.recipe import CnnModel
from clip_disco.models.base import NO_HOOKS, Hook, Hooks, fp32_linear


class SmallNetwork(nn.Module):
    """`early` ends before the last convolutions, so the gradient at a hook depends on the image."""

    def __init__(self, early: list[nn.Module], late: list[nn.Module], width: int, classes: int) -> None:
        super().__init__()
        self.early, self.late = nn.Sequential(*early), nn.Sequential(*late)
        self.classifier = nn.Linear(width, classes)
        blocks = [layer for layer in early + late if isinstance(layer, ResidualBlock)]  # two to a stage
        convolutions = [layer for layer in early + late if isinstance(layer, nn.Conv2d)]
        self.stage_starts: Sequence[nn.Module] = blocks[::2] or convolutions[1:]  # the first one's input is the image

    def forward(self, images: Tensor, hooks: Hooks = NO_HOOKS) -> Tensor:
        features = self._run(self.early, images, hooks.every_stage)
        if hooks.last_stage:
            features = hooks.last_stage(features[None])[0]
        return fp32_linear(
            self._run(self.late, features, hooks.every_stage), self.classifier.weight, self.classifier.bias
        )

    def folded(self, dtype: torch.dtype) -> Self:
        """A copy for answering: each batch norm is folded into its convolution, and the weights are rounded once."""
        network = copy.deepcopy(self).requires_grad_(False)
        for layers in [module for module in network.modules() if isinstance(module, nn.Sequential)]:
            for index, (layer, norm) in reversed(list(enumerate(pairwise(layers)))):
                if isinstance(layer, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                    assert norm.running_mean is not None and norm.running_var is not None
                    layer.weight, layer.bias = fuse_conv_bn_weights(
                        layer.weight, None, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
                    )
                    del layers[index + 1]
        for part in (network.early, network.late):
            part.to(dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
        return network

    def _run(self, layers: nn.Sequential, features: Tensor, hook: Hook | None) -> Tensor:
        for layer in layers:
            features = layer(hook(features) if hook and layer in self.stage_starts else features)
        return features


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.body = nn.Sequential(*_convolution(inputs, outputs, stride=stride), *_convolution(outputs, outputs)[:2])
        same_shape = stride == 1 and inputs == outputs
        self.shortcut = nn.Sequential(*([] if same_shape else _convolution(inputs, outputs, 1, stride, 0)[:2]))

    def forward(self, features: Tensor) -> Tensor:
        return (self.body(features) + self.shortcut(features)).relu_()


class HalvingPool(nn.Module):
    """A 2 x 2 max pool. On a CPU, torch's own spends most of its time on indices that only gradients need."""

    def forward(self, features: Tensor) -> Tensor:
        if features.requires_grad or not features.is_cpu:
            return nn.functional.max_pool2d(features, 2)
        rows = torch.maximum(features[:, :, :-1:2], features[:, :, 1::2])
        return torch.maximum(rows[..., :-1:2], rows[..., 1::2])


def build_network(model: CnnModel, classes: int) -> SmallNetwork:
    channels = 1 if model.greyscale else 3
    if model.backbone == "mnist-cnn":
        return _mnist_cnn(channels, model.image_size, classes)
    return {"vgg16": _vgg16, "resnet18": _resnet18}[model.backbone](channels, classes)


def _convolution(inputs: int, outputs: int, size: int = 3, stride: int = 1, padding: int = 1) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, size, stride, padding, bias=False)
    return [convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]


def _stage(widths: list[int], padding: int = 1) -> list[nn.Module]:
    """Convolutions from each width to the next, then a pool."""
    *layers, relu = [layer for pair in pairwise(widths) for layer in _convolution(*pair, padding=padding)]
    return [*layers, HalvingPool(), relu]  # the two commute, and after the pool there is a quarter to do


def _global_pool() -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten()]


def _mnist_cnn(channels: int, image_size: int, classes: int) -> SmallNetwork:
    side = ((image_size - 4) // 2 - 4) // 2
    dense = [nn.Flatten(), nn.Linear(64 * side**2, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU()]
    return SmallNetwork(_stage([channels, 32, 32], 0), [*_stage([32, 64, 64], 0), *dense], 200, classes)


def _vgg16(channels: int, classes: int) -> SmallNetwork:
    stages = ([channels, 64, 64], [64, 128, 128], [128, 256, 256, 256], [256, 512, 512, 512])
    early = [layer for widths in stages for layer in _stage(widths)]
    return SmallNetwork(early, [*_stage([512] * 4), *_global_pool()], 512, classes)


def _resnet18(channels: int, classes: int) -> SmallNetwork:
    early = [*_convolution(channels, 64, 7, 2, 3), nn.MaxPool2d(3, 2, 1)]
    for inputs, outputs, stride in ((64, 64, 1), (64, 128, 2), (128, 256, 2)):
        early += [ResidualBlock(inputs, outputs, stride), ResidualBlock(outputs, outputs)]
    return SmallNetwork(early, [ResidualBlock(256, 512, 2), ResidualBlock(512, 512), *_global_pool()], 512, classes)
