"""Open a plain CLIP ViT straight from its file of weights, so that a trained set answers within seconds.

Importing open_clip, and building a whole model with its text tower, takes longer than all the rest of `predict`.
"""

from collections import OrderedDict
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from clip_disco.config.recipe import AdapterModel
from clip_disco.models.clip_tower import ClipTower
from clip_disco.models.gates import fixed_gates
from clip_disco.models.identity import LOCAL, LOCAL_WEIGHTS, BackboneIdentity, PlainLayout, fingerprint
from clip_disco.models.tower import Route, Tower

PREFIX = "visual."


class QuickGELU(nn.Module):
    """Never called: the tower recognises it by its name, and folds it into the weights."""


class _LayerNorm(nn.LayerNorm):
    def forward(self, tokens: Tensor) -> Tensor:
        return super().forward(tokens).to(tokens.dtype)


class _Holder(nn.Module):
    def __init__(self, **parts: Any) -> None:
        super().__init__()
        for name, part in parts.items():
            setattr(self, name, part)


class _Visual(_Holder):
    ln_post: nn.Module

    def _pool(self, tokens: Tensor) -> tuple[Tensor, None]:
        return self.ln_post(tokens[:, 0]), None


def _build(state: dict[str, Tensor], layout: PlainLayout, activation: str) -> ClipTower:
    """The parts of open_clip's tower that `ClipTower` reads, under the same names, holding `state` itself."""

    def weights(name: str) -> Any:
        return nn.Parameter(state[name], requires_grad=False)

    def layer(name: str, empty: Any = None) -> nn.Module:
        found = empty or _Holder()
        found.weight, found.bias = weights(f"{name}.weight"), weights(f"{name}.bias")
        return found

    def norm(name: str) -> nn.Module:
        return layer(name, _LayerNorm(state[f"{name}.weight"].shape, elementwise_affine=False))

    def block(name: str) -> nn.Module:
        attention = _Holder(
            **{key: weights(f"{name}.attn.{key}") for key in ("in_proj_weight", "in_proj_bias")},
            **{key: nn.Identity() for key in ("ln_q", "ln_k", "ln_inner")},
            out_proj=layer(f"{name}.attn.out_proj"),
            num_heads=layout.heads,
            logit_scale=None,
            head_scale=None,
        )
        gelu = {"QuickGELU": QuickGELU, "GELU": nn.GELU}[activation]()
        mlp = nn.Sequential(OrderedDict(c_fc=layer(f"{name}.mlp.c_fc"), gelu=gelu, c_proj=layer(f"{name}.mlp.c_proj")))
        norms = {key: norm(f"{name}.{key}") for key in ("ln_1", "ln_2")}
        return _Holder(attn=attention, mlp=mlp, ls_1=nn.Identity(), ls_2=nn.Identity(), **norms)

    depth = sum(name.endswith(".ln_1.weight") for name in state)
    visual = _Visual(
        **{name: weights(name) for name in ("class_embedding", "positional_embedding", "proj")},
        **{name: norm(name) for name in ("ln_pre", "ln_post")},
        conv1=_Holder(weight=weights("conv1.weight")),
        transformer=_Holder(resblocks=nn.ModuleList(block(f"transformer.resblocks.{n}") for n in range(depth))),
        patch_size=tuple(state["conv1.weight"].shape[2:]),
        grid_size=layout.grid,
        attn_pool=None,
        pool_type="tok",
    )
    return ClipTower(visual).eval()


@torch.no_grad()
def plain_layout(tower: Tower, repository: str | None) -> PlainLayout | None:
    """What `open_plain` needs, if it would rebuild this very tower. One pass through both decides that."""
    if not isinstance(tower, ClipTower):
        return None
    visual = tower.visual
    layout = PlainLayout(heads=tower.blocks[0].attn.num_heads, grid=visual.grid_size, repository=repository)
    try:
        plain = _build(visual.state_dict(), layout, tower.activation())
    except KeyError:
        return None
    height, width = (cells * side for cells, side in zip(visual.grid_size, visual.patch_size, strict=True))
    image = torch.arange(3 * height * width, device=visual.conv1.weight.device).sin().view(1, 3, height, width)
    own, rebuilt = (each(image, Route({}, fixed_gates(image.new_zeros(1, 1, 0)))) for each in (tower, plain))
    is_same = plain.state_dict().keys() == tower.state_dict().keys() and torch.allclose(own, rebuilt, atol=1e-6)
    return layout if is_same else None


def open_plain(model: AdapterModel, layout: PlainLayout, identity: BackboneIdentity) -> ClipTower | None:
    """None where the file is not on this machine, or holds other weights. open_clip then fetches it, or explains."""
    path: Any = Path(model.pretrained or "").expanduser()
    if model.backbone.startswith(LOCAL):
        path = Path(model.backbone.removeprefix(LOCAL)).expanduser() / LOCAL_WEIGHTS
    try:
        if layout.repository:
            path = huggingface_hub.try_to_load_from_cache(layout.repository, LOCAL_WEIGHTS)
        with safe_open(path, "pt") as file:
            names = [name for name in file.keys() if name.startswith(PREFIX)]  # noqa: SIM118
            state = {name.removeprefix(PREFIX): file.get_tensor(name).to(torch.float32, copy=True) for name in names}
        tower = _build(state, layout, identity.activation)
    except OSError, SafetensorError, KeyError, TypeError, ValueError:
        return None
    return tower if fingerprint(tower.visual) == identity.weights else None
