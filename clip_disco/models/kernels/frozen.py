"""A linear layer whose weights never change, in the form that is fastest on its device."""

from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

ONEDNN = torch.ops.mkldnn  # the operators that torch.compile itself emits for frozen weights
USUAL_ROWS = 256  # oneDNN chooses the layout for so many, and it serves any other number


class FrozenLinear:
    """`gain` scales the weight, and `bias_gain` the bias, before they are rounded to `dtype`.

    On an x86 CPU the weight is packed for oneDNN once. `F.linear` packs it on every call, which for one image takes
    half as long as the product, and in fp32 it runs in MKL, at half the speed on AMD's processors.
    """

    def __init__(
        self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, gain: float = 1.0, bias_gain: float = 1.0
    ) -> None:
        self._source, self._gain, self.dtype = weight.detach(), gain, dtype
        self.is_packed = _can_pack(weight.device, dtype)
        rounded = (self._source if gain == 1 else self._source * gain).to(dtype)
        self.weight = ONEDNN._reorder_linear_weight(rounded.contiguous(), USUAL_ROWS) if self.is_packed else rounded
        self.bias = None if bias is None else (bias.detach() * bias_gain).to(dtype)

    def __call__(self, inputs: Tensor) -> Tensor:
        inputs = inputs.to(self.dtype)
        if not self.is_packed:
            return F.linear(inputs, self.weight, self.bias)
        return _PackedProduct.apply(inputs, self) if inputs.requires_grad else self.packed_product(inputs)

    def with_silu(self, inputs: Tensor) -> Tensor:
        if self.is_packed and not inputs.requires_grad:
            return self.packed_product(inputs.to(self.dtype), "swish")
        return F.silu(self(inputs))

    def packed_product(self, inputs: Tensor, activation: str = "none") -> Tensor:
        return ONEDNN._linear_pointwise(inputs, self.weight, self.bias, activation, [], "")

    @cached_property
    def transposed(self) -> FrozenLinear:
        return FrozenLinear(self._source.T, None, self.dtype, self._gain)


class _PackedProduct(torch.autograd.Function):
    """It saves no tensor, and differentiates to any order."""

    generate_vmap_rule = True

    @staticmethod
    def forward(inputs: Tensor, layer: FrozenLinear) -> Tensor:
        return layer.packed_product(inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        ctx.layer = inputs[1]

    @staticmethod
    def backward(ctx: Any, gradients: Tensor) -> tuple[Tensor, None]:
        return ctx.layer.transposed(gradients), None


def _can_pack(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cpu" and torch.backends.mkldnn.is_available() and _packing_works(dtype)


@cache
def _packing_works(dtype: torch.dtype) -> bool:
    """These operators are private to torch, so any release may drop or change them. Then the plain path answers."""
    values = torch.arange(64, device="cpu").sin().view(8, 8).to(dtype)
    try:
        if ONEDNN._is_mkldnn_acl_supported() or (dtype != torch.float32 and not ONEDNN._is_mkldnn_bf16_supported()):
            return False
        packed = ONEDNN._reorder_linear_weight(values, USUAL_ROWS)
        found = [ONEDNN._linear_pointwise(values, packed, values[0], name, [], "") for name in ("none", "swish")]
        plain = F.linear(values, values, values[0])
        return torch.allclose(torch.stack(found).float(), torch.stack([plain, F.silu(plain)]).float(), atol=0.1)
    except AttributeError, RuntimeError, TypeError:
        return False
