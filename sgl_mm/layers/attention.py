"""Attention blocks for decoders and for encoders. Both add their result to the residual stream."""

from dataclasses import dataclass

from torch import Tensor, nn

from sgl_mm.backends.base import Backend, KVCache, PagedLayout
from sgl_mm.layers.linear import Linear


@dataclass(frozen=True)
class AttentionContext:
    """All that a decoder's layers know about a step."""

    cos_sin: Tensor
    layout: PagedLayout
    caches: list[KVCache]


class PagedAttention(nn.Module):
    def __init__(
        self, backend: Backend, cache_index: int, width: int, heads: int, kv_heads: int, head_dim: int, *, bias: bool
    ) -> None:
        super().__init__()
        self.backend, self.cache_index, self.scale = backend, cache_index, head_dim**-0.5
        sizes = {"q_proj": heads * head_dim, "k_proj": kv_heads * head_dim, "v_proj": kv_heads * head_dim}
        self.qkv_proj = Linear(backend, width, sizes, bias=bias)
        self.o_proj = Linear(backend, heads * head_dim, width, bias=bias)

    def forward(self, x: Tensor, residual: Tensor, context: AttentionContext) -> Tensor:
        cache, layout = context.caches[self.cache_index], context.layout
        qkv = self.qkv_proj(x, wide=True)  # so that it is rounded once, after the rotation
        q = self.backend.rotary_kv_write(qkv, context.cos_sin, cache, layout.write_slots)
        return self.o_proj(self.backend.paged_attention(q, cache, layout, self.scale), residual)


class EncoderAttention(nn.Module):
    def __init__(self, backend: Backend, width: int, heads: int) -> None:
        super().__init__()
        self.backend, self.heads, self.scale = backend, heads, (width // heads) ** -0.5
        self.qkv_proj = Linear(backend, width, dict.fromkeys(("q_proj", "k_proj", "v_proj"), width), bias=True)
        self.out_proj = Linear(backend, width, width, bias=True)

    def forward(self, x: Tensor, residual: Tensor, bounds: Tensor) -> Tensor:
        q, k, v = self.qkv_proj(x).unflatten(1, (3, self.heads, -1)).unbind(1)
        return self.out_proj(self.backend.ragged_attention(q, k, v, bounds, self.scale), residual)
