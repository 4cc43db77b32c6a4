"""Linear layers, with their bias, activation and residual fused."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from sgl_mm.backends.base import Activation, Backend, LinearSpec
from sgl_mm.layers.base import Shape, WeightedLayer


class Linear(WeightedLayer):
    """`outputs` may name several sibling layers of the checkpoint, with their sizes: they run as one.

    `inputs` may be a shape, for a convolution whose windows don't overlap. `tied_to` is the path of
    the layer whose weight this one shares.
    """

    def __init__(
        self,
        backend: Backend,
        inputs: int | Shape,
        outputs: int | dict[str, int],
        *,
        bias: bool = False,
        activation: Activation = Activation.NONE,
        gated: bool = False,
        tied_to: str | None = None,
    ) -> None:
        super().__init__()
        self.backend, self.outputs, self.tied_to = backend, outputs, tied_to
        self.input_shape = (inputs,) if isinstance(inputs, int) else inputs
        self.has_bias, self.activation, self.gated = bias, activation, gated
        self.packed: Any = None

    def wanted(self, path: str) -> dict[str, Shape]:
        if isinstance(self.outputs, int):
            parts = {self.tied_to or path: self.outputs}
        else:
            parts = {f"{path.rpartition('.')[0]}.{name}": size for name, size in self.outputs.items()}
        weights = {f"{part}.weight": (size, *self.input_shape) for part, size in parts.items()}
        return weights | {f"{part}.bias": (size,) for part, size in parts.items() if self.has_bias}

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        def joined(kind: str) -> Tensor:
            parts = [tensor for name, tensor in tensors.items() if name.endswith(kind)]
            return torch.cat(parts) if len(parts) > 1 else parts[0]

        weight = joined(".weight").reshape(-1, math.prod(self.input_shape))
        bias = joined(".bias") if self.has_bias else None
        self.packed = self.backend.pack_linear(LinearSpec(weight, bias, self.activation, self.gated))

    def forward(self, x: Tensor, residual: Tensor | None = None, *, wide: bool = False) -> Tensor:
        return self.backend.linear(x, self.packed, residual, wide=wide)
