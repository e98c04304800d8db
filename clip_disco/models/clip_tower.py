"""open_clip's own VisionTransformer, run block by block so that no work is done twice."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional as F

from clip_disco.errors import DiscoError
from clip_disco.models.kernels.frozen import FrozenLinear
from clip_disco.models.kernels.prepared import running_dtype
from clip_disco.models.tower import ATTENTION_INPUTS, Route, Tower

# QuickGELU, x * sigmoid(1.702 x), is three passes over the widest tensor. With the factor moved into the weights
# on either side it is SiLU, which is one pass or none.
QUICK_GELU = 1.702
FEW_TOKENS = 300  # up to which all attention weights may be kept for the backward pass


class _Layers(NamedTuple):
    """Of one block."""

    query: FrozenLinear | None  # apart from `attention`, where only the class token asks
    attention: FrozenLinear
    out: FrozenLinear
    c_fc: FrozenLinear
    c_proj: FrozenLinear


class ClipTower(Tower):
    """Tokens are [1, B, T, width] until the first adapter, where broadcasting makes them [N, B, T, width]."""

    def __init__(self, visual: Any) -> None:
        super().__init__(visual)
        if self.blocks[0].attn.logit_scale is not None:
            raise DiscoError("model.backbone: towers with scaled cosine attention are not supported")
        normalises_hidden = not isinstance(getattr(self.blocks[0].mlp, "ln", nn.Identity()), nn.Identity)
        self.uses_silu = self.activation() == "QuickGELU" and not normalises_hidden

    @property
    def blocks(self) -> Any:
        return self.visual.transformer.resblocks

    def layers(self, target: str) -> dict[str, tuple[int, int]]:
        hidden, width = self.blocks[0].mlp.c_fc.weight.shape
        return {target: {"c_fc": (width, hidden), "c_proj": (hidden, width)}.get(target, (width, width))}

    def location(self, block: int, layer: str) -> tuple[str, int | None]:
        if layer in ATTENTION_INPUTS:
            return f"transformer.resblocks.{block}.attn.in_proj_weight", ATTENTION_INPUTS.index(layer)
        return f"transformer.resblocks.{block}." + ("attn.out_proj" if layer == "out" else f"mlp.{layer}"), None

    def gain(self, layer: str) -> float:
        return {"c_fc": QUICK_GELU, "c_proj": 1 / QUICK_GELU}.get(layer, 1.0) if self.uses_silu else 1.0

    def forward(self, normalised: Tensor, route: Route) -> Tensor:
        visual, dtype = self.visual, running_dtype(normalised.device)
        patches, layers, projection = self.once(dtype, partial(self._frozen_layers, dtype))
        tokens = self._embed(normalised, patches)[None]
        for index, block in enumerate(self.blocks):
            tokens = self._block(block, layers[index], index, route.enter(tokens, index == len(layers) - 1), route)
        pooled, _ = visual._pool(tokens.flatten(0, 1))
        return route.broadcast((projection(pooled) if projection else pooled).unflatten(0, tokens.shape[:2]))

    def _frozen_layers(self, dtype: torch.dtype) -> tuple[FrozenLinear, list[_Layers], FrozenLinear | None]:
        visual, layers = self.visual, []
        for block in self.blocks:
            weight, bias, query = block.attn.in_proj_weight, block.attn.in_proj_bias, None
            if block is self.blocks[-1] and visual.attn_pool is None and visual.pool_type == "tok":
                width = weight.shape[1]
                query, weight, bias = FrozenLinear(weight[:width], bias[:width], dtype), weight[width:], bias[width:]
            out, c_fc, c_proj = block.attn.out_proj, block.mlp.c_fc, block.mlp.c_proj
            layers.append(
                _Layers(
                    query,
                    FrozenLinear(weight, bias, dtype),
                    FrozenLinear(out.weight, out.bias, dtype),
                    FrozenLinear(c_fc.weight, c_fc.bias, dtype, self.gain("c_fc"), self.gain("c_fc")),
                    FrozenLinear(c_proj.weight, c_proj.bias, dtype, self.gain("c_proj")),
                )
            )
        projection = None if visual.proj is None else FrozenLinear(visual.proj.T, None, dtype)
        return FrozenLinear(visual.conv1.weight.flatten(1), None, dtype), layers, projection

    def _embed(self, normalised: Tensor, linear: FrozenLinear) -> Tensor:
        """Patches do not overlap, so their convolution is one matrix product."""
        visual = self.visual
        (high, wide), (rows, columns) = visual.patch_size, visual.grid_size
        grid = normalised[..., : rows * high, : columns * wide].unflatten(3, (-1, wide)).unflatten(2, (-1, high))
        patches = grid.permute(0, 2, 4, 1, 3, 5).to(linear.dtype, memory_format=torch.contiguous_format)
        tokens = linear(patches.reshape(len(normalised), rows * columns, -1))
        class_token = visual.class_embedding.to(tokens.dtype).expand(len(tokens), 1, -1)
        return visual.ln_pre(torch.cat([class_token, tokens], 1) + visual.positional_embedding.to(tokens.dtype))

    def _block(self, block: Any, layers: _Layers, index: int, tokens: Tensor, route: Route) -> Tensor:
        def linear(name: str, inputs: Tensor) -> Tensor:
            return route.adapt(index, name, inputs, getattr(layers, name)(inputs))

        attended = _attend(block.attn, layers, index, block.ln_1(tokens), route)
        update = _optional(block, "ln_attn", linear("out", attended))
        tokens = (tokens[:, :, :1] if layers.query else tokens) + block.ls_1(update)
        inputs = block.ln_2(tokens)
        if not self.uses_silu:
            hidden = _optional(block.mlp, "ln", block.mlp.gelu(linear("c_fc", inputs)))
        elif route.adapts(index, "c_fc"):
            before = linear("c_fc", inputs)
            hidden = F.silu(before, inplace=not before.requires_grad)
            if route.trains(index, "c_proj"):
                with _recomputing(hidden, before):
                    return tokens + block.ls_2(linear("c_proj", hidden))
        else:
            hidden = layers.c_fc.with_silu(inputs)
        return tokens + block.ls_2(linear("c_proj", hidden))


def _recomputing(hidden: Tensor, before: Tensor) -> saved_tensors_hooks:
    """SiLU keeps its input for the backward pass, so an adapter need not keep its output, the widest tensor, too."""
    address, size, before = hidden.data_ptr(), hidden.numel(), before.detach()
    return saved_tensors_hooks(
        lambda saved: saved.shape if (saved.data_ptr(), saved.numel()) == (address, size) else saved.detach(),
        lambda kept: kept if isinstance(kept, Tensor) else F.silu(before).view(kept),
    )


def _attend(attention: Any, layers: _Layers, index: int, tokens: Tensor, route: Route) -> Tensor:
    asking = tokens[:, :, :1] if layers.query else tokens
    frozen = ([layers.query(asking)] if layers.query else []) + [*layers.attention(tokens).split(tokens.shape[-1], -1)]
    projected = [
        route.adapt(index, name, source, outputs)
        for name, source, outputs in zip(ATTENTION_INPUTS, (asking, tokens, tokens), frozen, strict=True)
    ]
    routes = max(map(len, projected))
    query, key, value = (
        part.expand(routes, -1, -1, -1).flatten(0, 1).unflatten(2, (attention.num_heads, -1)).transpose(1, 2)
        for part in projected
    )
    heads = _weighted_values(attention.ln_q(query), attention.ln_k(key), value)
    if attention.head_scale is not None:
        heads = heads * attention.head_scale.to(heads.dtype)
    return attention.ln_inner(heads.transpose(1, 2).flatten(2).unflatten(0, (routes, -1)))


def _weighted_values(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """On a CPU in bf16, the fused kernel is slower than plain products, and several times so backwards."""
    if value.is_cpu and value.dtype == torch.bfloat16 and key.shape[2] <= FEW_TOKENS:
        return ((query * query.shape[-1] ** -0.5) @ key.contiguous().mT).softmax(-1) @ value
    return F.scaled_dot_product_attention(query, key, value)


def _optional(owner: Any, name: str, values: Tensor) -> Tensor:
    """Apply a norm that only open_clip's custom blocks have."""
    return getattr(owner, name)(values) if hasattr(owner, name) else values
