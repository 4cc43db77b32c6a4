"""Linear layers, with their bias, activation and residual fused, and with per-request adapters."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sgl_mm.backends.base import Activation, Backend, LinearSpec, LoraSpec, Normed
from sgl_mm.layers.base import Shape, WeightedLayer


class LoraWeights(NamedTuple):
    """One adapter's matrices for each part of a linear; None for a part that it leaves alone."""

    parts: Sequence[tuple[Tensor, Tensor] | None]
    scale: float


class Linear(WeightedLayer):
    """`outputs` may name sibling layers of the checkpoint, with their sizes: they run as one.

    `inputs` may be the shape of a convolution's window. `bias` may name the parts that have one. `gate` says
    which half of the outputs is activated, and multiplies the other. `tied_to` is the path of the layer whose
    weight this one shares.
    """

    def __init__(
        self,
        backend: Backend,
        inputs: int | Shape,
        outputs: int | dict[str, int],
        *,
        bias: bool | Collection[str] = False,
        activation: Activation = Activation.NONE,
        gate: int | None = None,
        scale: float = 1.0,
        tied_to: str | None = None,
    ) -> None:
        super().__init__()
        self.backend, self.tied_to = backend, tied_to
        self.input_shape = (inputs,) if isinstance(inputs, int) else inputs
        self.parts = {"": outputs} if isinstance(outputs, int) else outputs
        self.biased = [part for part in self.parts if (bias if isinstance(bias, bool) else part in bias)]
        self.activation, self.gate, self.scale = activation, gate, scale
        self.packed: Any = None
        self.lora: Any = None

    def wanted(self, path: str) -> dict[str, Shape]:
        def place(part: str) -> str:
            return f"{path.rpartition('.')[0]}.{part}" if part else self.tied_to or path

        weights = {f"{place(part)}.weight": (size, *self.input_shape) for part, size in self.parts.items()}
        return weights | {f"{place(part)}.bias": (self.parts[part],) for part in self.biased}

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        given = list(tensors.values())
        weights, biases = given[: len(self.parts)], dict(zip(self.biased, given[len(self.parts) :], strict=True))
        weight = (torch.cat(weights) if len(weights) > 1 else weights[0]).reshape(-1, math.prod(self.input_shape))
        bias = torch.cat([biases.get(part, weight.new_zeros(size)) for part, size in self.parts.items()])
        spec = LinearSpec(
            self._gate_first(weight),
            self._gate_first(bias) if biases else None,
            self.activation,
            self.gate is not None,
            self.scale,
        )
        self.packed = self.backend.pack_linear(spec)

    def load_adapters(self, adapters: Sequence[LoraWeights]) -> None:
        """Their places in the list are the ids that `forward` takes."""
        specs = [self._fuse(adapter) for adapter in adapters]
        self.lora = self.backend.pack_lora(specs) if any(specs) else None

    def forward(
        self, x: Tensor | Normed, residual: Tensor | None = None, adapters: Tensor | None = None, *, wide: bool = False
    ) -> Tensor:
        """`adapters` has an adapter's id for each row, or -1."""
        update = None
        if self.lora is not None and adapters is not None:
            x = self.backend.computed(x)
            update = self.backend.lora(x, self.lora, adapters)
        return self.backend.linear(x, self.packed, residual, update, wide=wide)

    def _fuse(self, adapter: LoraWeights) -> LoraSpec | None:
        """One pair for all parts: their down matrices stacked, and their up matrices along a diagonal."""
        downs = [pair[0] for pair in adapter.parts if pair]
        if not downs:
            return None
        sizes = zip(adapter.parts, self.parts.values(), strict=True)
        up = torch.block_diag(*(pair[1] if pair else downs[0].new_zeros(size, 0) for pair, size in sizes))
        return LoraSpec(torch.cat(downs), self._gate_first(up), adapter.scale)

    def _gate_first(self, rows: Tensor) -> Tensor:
        return rows.roll(len(rows) // 2, 0) if self.gate == 1 else rows
