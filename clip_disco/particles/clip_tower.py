"""open_clip's own VisionTransformer, run block by block so that no work is done twice."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from clip_disco.errors import DiscoError
from clip_disco.particles.tower import ATTENTION_INPUTS, Route, Tower, frozen_linear


class ClipTower(Tower):
    """Tokens are [1, B, T, width] until the first adapter, where broadcasting makes them [N, B, T, width]."""

    def __init__(self, visual: Any) -> None:
        super().__init__(visual)
        if self.blocks[0].attn.logit_scale is not None:
            raise DiscoError("model.backbone: towers with scaled cosine attention are not supported")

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

    def forward(self, normalised: Tensor, route: Route) -> Tensor:
        visual = self.visual
        pools_class_token = visual.attn_pool is None and visual.pool_type == "tok"
        tokens = self._embed(normalised)[None]
        for index in range(len(self.blocks)):
            last = index == len(self.blocks) - 1
            tokens = self._block(index, route.enter(tokens, last), route, class_token_only=last and pools_class_token)
        pooled, _ = visual._pool(tokens.flatten(0, 1))
        embeddings = pooled if visual.proj is None else pooled @ visual.proj
        return route.spread(embeddings.unflatten(0, tokens.shape[:2]))

    def _embed(self, normalised: Tensor) -> Tensor:
        """Patches do not overlap, so their convolution is one matrix product."""
        visual = self.visual
        (high, wide), (rows, columns) = visual.patch_size, visual.grid_size
        grid = normalised[..., : rows * high, : columns * wide].unflatten(3, (-1, wide)).unflatten(2, (-1, high))
        patches = grid.permute(0, 2, 4, 1, 3, 5).reshape(len(normalised), rows * columns, -1)
        tokens = frozen_linear(patches, visual.conv1.weight.flatten(1), None)
        class_token = visual.class_embedding.to(tokens.dtype).expand(len(tokens), 1, -1)
        return visual.ln_pre(torch.cat([class_token, tokens], 1) + visual.positional_embedding.to(tokens.dtype))

    def _block(self, index: int, tokens: Tensor, route: Route, class_token_only: bool) -> Tensor:
        block = self.blocks[index]

        def linear(name: str, layer: Any, inputs: Tensor) -> Tensor:
            return route.adapt(index, name, inputs, frozen_linear(inputs, layer.weight, layer.bias))

        attended = self._attend(index, block.ln_1(tokens), route, class_token_only)
        update = _optional(block, "ln_attn", linear("out", block.attn.out_proj, attended))
        tokens = (tokens[:, :, :1] if class_token_only else tokens) + block.ls_1(update)
        hidden = block.mlp.gelu(linear("c_fc", block.mlp.c_fc, block.ln_2(tokens)))
        return tokens + block.ls_2(linear("c_proj", block.mlp.c_proj, _optional(block.mlp, "ln", hidden)))

    def _attend(self, index: int, tokens: Tensor, route: Route, class_token_only: bool) -> Tensor:
        attention = self.blocks[index].attn
        inputs = (tokens[:, :, :1] if class_token_only else tokens, tokens, tokens)
        weights, biases = attention.in_proj_weight.chunk(3), attention.in_proj_bias.chunk(3)
        projected = [
            route.adapt(index, name, source, frozen_linear(source, weight, bias))
            for name, source, weight, bias in zip(ATTENTION_INPUTS, inputs, weights, biases, strict=True)
        ]
        routes = max(map(len, projected))
        query, key, value = (
            part.expand(routes, -1, -1, -1).flatten(0, 1).unflatten(2, (attention.num_heads, -1)).transpose(1, 2)
            for part in projected
        )
        heads = F.scaled_dot_product_attention(attention.ln_q(query), attention.ln_k(key), value)
        if attention.head_scale is not None:
            heads = heads * attention.head_scale.to(heads.dtype)
        return attention.ln_inner(heads.transpose(1, 2).flatten(2).unflatten(0, (routes, -1)))


def _optional(owner: Any, name: str, values: Tensor) -> Tensor:
    """Apply a norm that only open_clip's custom blocks have."""
    return getattr(owner, name)(values) if hasattr(owner, name) else values
