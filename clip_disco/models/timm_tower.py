"""The ViT towers that open_clip takes from timm: SigLIP, EVA, PE-Core, MobileCLIP-B, ViTamin and others.

Their blocks vary too much to rewrite. Each pass runs timm's own code on a shallow copy of the module tree
whose adapted layers are bound to that pass's route, so the tower itself never changes.
"""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from clip_disco.errors import DiscoError
from clip_disco.models.kernels.frozen import FrozenLinear
from clip_disco.models.kernels.prepared import running_dtype
from clip_disco.models.tower import ATTENTION_INPUTS, Route, Tower

# Where each target may live in a block. A gated MLP has two input layers, and `c_fc` adapts both.
PATHS = {
    "c_fc": ("mlp.fc1", "mlp.fc1_g", "mlp.fc1_x", "mlp.w0", "mlp.w1"),
    "c_proj": ("mlp.fc2", "mlp.w2"),
    "q": ("attn.q_proj",),
    "k": ("attn.k_proj",),
    "v": ("attn.v_proj",),
    "out": ("attn.proj",),
}
FUSED = "attn.qkv"


class Function(nn.Module):
    """A function where a module is expected."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.function(*args, **kwargs)


class TimmTower(Tower):
    def __init__(self, visual: Any) -> None:
        super().__init__(visual)
        for block in self.blocks:
            if hasattr(block.attn, "qkv_bias_separate"):
                block.attn.qkv_bias_separate = True  # or EVA reads qkv's weight without calling the layer
        linears = {path for path, layer in self.blocks[0].named_modules() if isinstance(layer, nn.Linear)}
        self.fused = FUSED in linears
        self.paths: dict[str, dict[str, str]] = {}  # target -> layer name -> path
        for target, candidates in PATHS.items():
            found = [path for path in candidates if path in linears]
            self.paths[target] = {target + (f"_{n}" if n else ""): path for n, path in enumerate(found)}

    @property
    def blocks(self) -> Any:
        return self.visual.trunk.blocks

    def layers(self, target: str) -> dict[str, tuple[int, int]]:
        layer = self.blocks[0].get_submodule
        if self.fused and target in ATTENTION_INPUTS:
            return {target: (layer(FUSED).in_features, layer(FUSED).out_features // 3)}
        if not self.paths[target]:
            raise DiscoError(f"model.lora.targets: this backbone has no layer for `{target}`")
        return {name: (layer(at).in_features, layer(at).out_features) for name, at in self.paths[target].items()}

    def location(self, block: int, layer: str) -> tuple[str, int | None]:
        if self.fused and layer in ATTENTION_INPUTS:
            return f"trunk.blocks.{block}.{FUSED}", ATTENTION_INPUTS.index(layer)
        return f"trunk.blocks.{block}." + next(named[layer] for named in self.paths.values() if layer in named), None

    def forward(self, normalised: Tensor, route: Route) -> Tensor:
        depth, dtype = len(self.blocks), running_dtype(normalised.device)
        visual = self.once(dtype, partial(_with_frozen_layers, self.visual, dtype))
        rewritten = range(depth) if route.hooks.every_stage else {*route.adapters, depth - 1}
        bound = {
            f"trunk.blocks.{index}": Function(partial(self._block, visual.trunk.blocks[index], index, route))
            for index in rewritten
        }
        embeddings = _with_modules(visual, bound)(normalised)
        pooled = embeddings["pooled"] if isinstance(embeddings, dict) else embeddings
        return pooled.unflatten(0, (-1, len(normalised)))

    def _block(self, block: nn.Module, index: int, route: Route, tokens: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        routes_and_images = (route.gates.routes, route.gates.images)
        tokens = route.broadcast(tokens.unflatten(0, (-1, routes_and_images[1])))
        tokens = route.enter(tokens, index == len(self.blocks) - 1)

        def adapted(names: tuple[str, ...], layer: nn.Module, rows: Tensor) -> Tensor:
            inputs = rows.unflatten(0, routes_and_images)
            parts = layer(inputs).chunk(len(names), dim=-1)
            outputs = [route.adapt(index, name, inputs, part) for name, part in zip(names, parts, strict=True)]
            return torch.cat(outputs, dim=-1).flatten(0, 1)

        layers: dict[str, tuple[str, ...]] = {FUSED: ATTENTION_INPUTS} if self.fused else {}
        layers |= {path: (name,) for named in self.paths.values() for name, path in named.items()}
        bound = {at: Function(partial(adapted, names, block.get_submodule(at))) for at, names in layers.items()}
        return _with_modules(block, bound)(tokens.flatten(0, 1), *args, **kwargs)


def _with_frozen_layers(visual: nn.Module, dtype: torch.dtype) -> Any:
    frozen = {}
    for path, layer in visual.named_modules():
        if type(layer) is nn.Linear:
            frozen[path] = copy.copy(layer)  # some of timm's blocks read a layer's attributes
            frozen[path].forward = FrozenLinear(layer.weight, layer.bias, dtype)  # type: ignore[method-assign, assignment]
    return _with_modules(visual, frozen)


def _with_modules(root: nn.Module, replacements: Mapping[str, nn.Module]) -> nn.Module:
    """A view of `root` with the modules at some dotted paths replaced. It shares every tensor."""
    view = copy.copy(root)
    view._modules = dict(root._modules)
    for name, child in root.named_children():
        prefix = name + "."
        below = {path.removeprefix(prefix): new for path, new in replacements.items() if path.startswith(prefix)}
        if name in replacements:
            view._modules[name] = replacements[name]
        elif below:
            view._modules[name] = _with_modules(child, below)
    return view
