"""Every op in plain torch: the oracle for the other backends, and what they fall back on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sgl_mm.backends.base import Activation, Backend, KVCache, LinearSpec, LoraSpec, Normed, PagedLayout
from sgl_mm.backends.int4 import Int4Weight, Nibbles

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.NONE: lambda x: x,
    Activation.SILU: functional.silu,
    Activation.GELU: functional.gelu,
    Activation.GELU_TANH: partial(functional.gelu, approximate="tanh"),
    Activation.RELU: functional.relu,
    Activation.SIGMOID: torch.sigmoid,
}


@dataclass(frozen=True)
class TorchLinear:
    """A packed `LinearSpec`."""

    weight: Tensor | Nibbles
    bias: Tensor | None
    activation: Activation
    gated: bool
    scale: float


class ReferenceBackend(Backend):
    name = "torch ops"

    def pack_linear(self, spec: LinearSpec) -> Any:
        bias = None if spec.bias is None else spec.bias.to(self.dtype, copy=True)
        given = spec.weight
        weight = Nibbles.of(given) if isinstance(given, Int4Weight) else given.to(self.dtype, copy=True)
        return TorchLinear(weight, bias, spec.activation, spec.gated, spec.scale)

    def linear(
        self,
        x: Tensor | Normed,
        packed: Any,
        residual: Tensor | None = None,
        update: Tensor | None = None,
        *,
        wide: bool = False,
    ) -> Tensor:
        weight = packed.weight.dequantized(self.dtype) if isinstance(packed.weight, Nibbles) else packed.weight
        y = functional.linear(self.computed(x).to(self.dtype), weight, packed.bias)
        return self._finish_linear(y if update is None else y + update, packed, residual, wide)

    def _finish_linear(self, y: Tensor, spec: TorchLinear, residual: Tensor | None, wide: bool) -> Tensor:
        if spec.gated:
            gate, up = y.chunk(2, dim=-1)
            y = ACTIVATIONS[spec.activation](gate) * up
        else:
            y = ACTIVATIONS[spec.activation](y)
        if residual is not None:
            return residual.add(y, alpha=spec.scale)
        y = y.to(torch.float32 if wide else self.dtype)
        return y if spec.scale == 1 else y * spec.scale

    def pack_lora(self, adapters: Sequence[LoraSpec | None]) -> Any:
        return [spec and LoraSpec(spec.down.to(self.dtype), spec.up.to(self.dtype), spec.scale) for spec in adapters]

    def lora(self, x: Tensor, packed: Any, adapters: Tensor) -> Tensor:
        update = torch.zeros(len(x), next(len(spec.up) for spec in packed if spec))
        for index, spec in enumerate(packed):
            if spec:
                rows = adapters == index
                update[rows] = (x[rows].to(self.dtype) @ spec.down.T @ spec.up.T).float() * spec.scale
        return update

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, *, wide: bool = False) -> Tensor:
        if bias is None:
            y = functional.rms_norm(x.float(), weight.shape, weight, eps)
        else:
            y = functional.layer_norm(x.float(), weight.shape, weight, bias, eps)
        return y if wide else y.to(self.dtype)

    def rotary_kv_write(self, qkv: Tensor, cos_sin: Tensor, cache: KVCache, slots: Tensor) -> Tensor:
        _, kv_heads, head_dim = cache.keys.shape
        heads = qkv.unflatten(1, (-1, head_dim))
        cos, sin = cos_sin[:, None].chunk(2, dim=-1)
        half = cos.shape[-1]
        first, second, rest = heads[:, :-kv_heads].float().split([half, half, head_dim - 2 * half], dim=-1)
        rotated = torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)
        cache.keys[slots] = rotated[:, -kv_heads:].to(cache.keys.dtype)
        cache.values[slots] = heads[:, -kv_heads:].to(cache.values.dtype)
        return rotated[:, :-kv_heads].to(self.dtype)

    def paged_attention(self, q: Tensor, cache: KVCache, layout: PagedLayout, scale: float) -> Tensor:
        results = []
        sequences = zip(_slices(layout.query_bounds), _slices(layout.key_bounds), strict=True)
        for rows, keys in sequences:
            queries, slots = q[rows], layout.key_slots[keys]
            causal = torch.ones(len(queries), len(slots), dtype=torch.bool).tril(len(slots) - len(queries))
            results.append(self._attend(queries, cache.keys[slots], cache.values[slots], causal, scale))
        return torch.cat(results)

    def cross_attention(self, q: Tensor, cache: KVCache, layout: PagedLayout, scale: float) -> Tensor:
        q, results = q.unflatten(1, (-1, cache.keys.shape[2])), []
        for rows, keys in zip(_slices(layout.query_bounds), _slices(layout.key_bounds), strict=True):
            slots = layout.key_slots[keys]
            results.append(self._attend(q[rows], cache.keys[slots], cache.values[slots], None, scale))
        return torch.cat(results)

    def ragged_attention(
        self, q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, scale: float, biases: Sequence[Tensor] | None = None
    ) -> Tensor:
        return torch.cat(
            [
                self._attend(q[rows], k[rows], v[rows], biases[index] if biases else None, scale)
                for index, rows in enumerate(_slices(bounds))
            ]
        )

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float) -> Tensor:
        if not len(k):
            return torch.zeros_like(q, dtype=self.dtype).flatten(1)
        q, k, v = (x.transpose(0, 1)[None].to(self.dtype) for x in (q, k, v))
        if bias is not None and bias.is_floating_point():
            bias = bias.to(self.dtype)
        out = functional.scaled_dot_product_attention(q, k, v, bias, scale=scale, enable_gqa=True)
        return out[0].transpose(0, 1).flatten(1)

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows.clamp(min=0)).masked_fill_(rows[:, None] < 0, 0)


def _slices(bounds: Tensor) -> list[slice]:
    return [slice(start, stop) for start, stop in pairwise(bounds.tolist())]
