"""Find the hidden layers of somebody else's network at which RF adds its noise."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from clip_disco.errors import DiscoError


def find_stages(model: Any) -> Sequence[nn.Module]:
    """Every transformer block, or the stages of a ResNet or its like, or else every convolution but the first."""
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    lists = [module for module in modules if isinstance(module, nn.Sequential | nn.ModuleList)]
    if blocks := [member for members in lists for member in members if _is_transformer_block(member)]:
        return blocks
    for module in modules:
        for name in ("stages", "blocks"):
            if isinstance(stages := getattr(module, name, None), nn.Sequential | nn.ModuleList) and len(stages) > 1:
                return list(stages)
        if all(hasattr(module, f"layer{number}") for number in (1, 2, 3)):
            return [stage for name, stage in module.named_children() if name.startswith("layer")]
    # The first one's input is the image, and noise there is RND.
    if convolutions := [module for module in modules if isinstance(module, nn.Conv2d)][1:]:
        return convolutions
    raise DiscoError("defences: rf needs a torch module with transformer blocks, stages or hidden convolutions")


def _is_transformer_block(module: nn.Module) -> bool:
    """Libraries name their blocks in many ways, but each block holds its attention layer and a norm."""
    kinds = [type(child).__name__ for child in module.children()]
    return any("Attention" in kind and "Block" not in kind for kind in kinds) and any("Norm" in kind for kind in kinds)
