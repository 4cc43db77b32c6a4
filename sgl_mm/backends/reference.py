"""Every op in plain torch: the oracle for the other backends, and what they fall back on."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sgl_mm.backends.base import Activation, Backend, KVCache, LinearSpec, PagedLayout

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.NONE: lambda x: x,
    Activation.SILU: functional.silu,
    Activation.GELU: functional.gelu,
    Activation.GELU_TANH: partial(functional.gelu, approximate="tanh"),
    Activation.RELU: functional.relu,
}


class ReferenceBackend(Backend):
    name = "torch ops"

    def pack_linear(self, spec: LinearSpec) -> Any:
        bias = None if spec.bias is None else spec.bias.to(self.dtype, copy=True)
        return replace(spec, weight=spec.weight.to(self.dtype, copy=True), bias=bias)

    def linear(self, x: Tensor, packed: Any, residual: Tensor | None = None, *, wide: bool = False) -> Tensor:
        y = functional.linear(x.to(self.dtype), packed.weight, packed.bias)
        return self._finish_linear(y, packed.activation, packed.gated, residual, wide)

    @staticmethod
    def _finish_linear(y: Tensor, activation: Activation, gated: bool, residual: Tensor | None, wide: bool) -> Tensor:
        if gated:
            gate, up = y.chunk(2, dim=-1)
            y = ACTIVATIONS[activation](gate) * up
        else:
            y = ACTIVATIONS[activation](y)
        if residual is not None:
            return residual + y
        return y.float() if wide else y

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        if bias is None:
            return functional.rms_norm(x.float(), weight.shape, weight, eps).to(self.dtype)
        return functional.layer_norm(x.float(), weight.shape, weight, bias, eps).to(self.dtype)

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
        q, k, v = (x.transpose(0, 1)[None].to(self.dtype) for x in (q, k, v))
        if bias is not None and bias.is_floating_point():
            bias = bias.to(self.dtype)
        out = functional.scaled_dot_product_attention(q, k, v, bias, scale=scale, enable_gqa=True)
        return out[0].transpose(0, 1).flatten(1)

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows)


def _slices(bounds: Tensor) -> list[slice]:
    return [slice(start, stop) for start, stop in pairwise(bounds.tolist())]
