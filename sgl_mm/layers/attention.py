"""Attention blocks for decoders and for encoders. All add their result to the residual stream."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sgl_mm.backends.base import Backend, KVCache, Normed, PagedLayout
from sgl_mm.layers.linear import Linear
from sgl_mm.layers.parallel import Group

_QKV = ("q_proj", "k_proj", "v_proj")


class CrossLayout(NamedTuple):
    layout: PagedLayout
    seeing_rows: Tensor  # each row's own number, or -1 if it sees no media


@dataclass(frozen=True)
class CrossContext:
    """Where a step's sequences find their encoders' keys and values."""

    layout: PagedLayout
    seeing_rows: Tensor
    caches: list[KVCache]
    queries: list[Tensor] | None = None  # if given, each layer leaves its queries here


@dataclass(frozen=True)
class AttentionContext:
    """All that a decoder's layers know about a step."""

    cos_sin: Tensor
    layout: PagedLayout
    write_slots: Tensor  # a slot for each row
    caches: list[KVCache]
    adapters: Tensor  # an id for each row, or -1
    cross: CrossContext | None = None


class CachedAttention(nn.Module, ABC):
    """A decoder's attention, over one layer of a pool."""

    cache_index: int
    is_cross = False  # the pool is the one for encoders' keys and values

    @abstractmethod
    def split(self, group: Group, heads: int, kv_heads: int, head_dim: int) -> None:
        """Keep only this rank's heads."""


class PagedAttention(CachedAttention):
    """Causal self-attention, between two projections that its owner defines."""

    def __init__(self, cache_index: int, qkv_proj: Linear, o_proj: Linear, scale: float) -> None:
        super().__init__()
        self.backend, self.cache_index, self.scale = qkv_proj.backend, cache_index, scale
        self.qkv_proj, self.o_proj = qkv_proj, o_proj

    def split(self, group: Group, heads: int, kv_heads: int, head_dim: int) -> None:
        self.qkv_proj.split_outputs(group, (heads, kv_heads, kv_heads), head_dim)
        self.o_proj.split_inputs(group, head_dim)

    def forward(self, x: Tensor | Normed, residual: Tensor, context: AttentionContext) -> Tensor:
        cache, layout = context.caches[self.cache_index], context.layout
        qkv = self.qkv_proj(x, None, context.adapters, wide=True)  # so that it is rounded once, after the rotation
        q = self.backend.rotary_kv_write(qkv, context.cos_sin, cache, context.write_slots)
        return self.o_proj(self.backend.paged_attention(q, cache, layout, self.scale), residual, context.adapters)


class CrossAttention(CachedAttention):
    """From a decoder to an encoder's output, whose keys and values are stored once per request."""

    is_cross = True

    def __init__(self, backend: Backend, cache_index: int, width: int, heads: int) -> None:
        super().__init__()
        self.backend, self.cache_index, self.scale = backend, cache_index, (width // heads) ** -0.5
        self.q_proj = Linear(backend, width, width, bias=True)
        self.kv_proj = Linear(backend, width, dict.fromkeys(_QKV[1:], width), bias=["v_proj"])
        self.out_proj = Linear(backend, width, width, bias=True)

    def split(self, group: Group, heads: int, kv_heads: int, head_dim: int) -> None:
        self.q_proj.split_outputs(group, [heads], head_dim)
        self.kv_proj.split_outputs(group, (kv_heads, kv_heads), head_dim)
        self.out_proj.split_inputs(group, head_dim)

    def store(self, encoded: Tensor, caches: list[KVCache], slots: Tensor) -> None:
        no_angles = encoded.new_empty(len(encoded), 0)
        self.backend.rotary_kv_write(self.kv_proj(encoded, wide=True), no_angles, caches[self.cache_index], slots)

    def forward(self, x: Tensor | Normed, residual: Tensor, context: AttentionContext) -> Tensor:
        cross = context.cross
        assert cross
        q = self.q_proj(x, None, context.adapters)
        if cross.queries is not None:
            cross.queries.append(q)
        attended = self.backend.cross_attention(q, cross.caches[self.cache_index], cross.layout, self.scale)
        return self.out_proj(attended, residual, context.adapters)


class EncoderAttention(nn.Module):
    """`qkv` names the checkpoint's three projections, or its one; `out` names the last, or is the layer itself."""

    def __init__(
        self,
        backend: Backend,
        width: int,
        heads: int,
        *,
        qkv: Sequence[str] = _QKV,
        bias: bool | Collection[str] = True,
        out: str | Linear = "out_proj",
    ) -> None:
        super().__init__()
        self.backend, self.heads, self.scale = backend, heads, (width // heads) ** -0.5
        self.qkv_proj = Linear(backend, width, dict.fromkeys(qkv, 3 * width // len(qkv)), bias=bias)
        self.out_proj = Linear(backend, width, {out: width}, bias=bool(bias)) if isinstance(out, str) else out

    def forward(
        self,
        x: Tensor | Normed,
        residual: Tensor,
        sequences: Tensor | PagedLayout,
        *,
        cos_sin: Tensor | None = None,
        biases: Sequence[Tensor] | None = None,
    ) -> Tensor:
        """`sequences` is their bounds, or a layout that says which rows each run of queries sees."""
        if cos_sin is None:
            q, k, v = self.qkv_proj(x).unflatten(1, (3, self.heads, -1)).unbind(1)
        else:
            k, v = torch.empty(
                2, x.shape[0], self.heads, x.shape[1] // self.heads, dtype=self.backend.dtype, device=cos_sin.device
            )
            rows = torch.arange(x.shape[0], dtype=torch.int32, device=cos_sin.device)
            q = self.backend.rotary_kv_write(self.qkv_proj(x, wide=True), cos_sin, KVCache(k, v), rows)
        if isinstance(sequences, PagedLayout):
            attended = self.backend.cross_attention(q.flatten(1), KVCache(k, v), sequences, self.scale)
        else:
            attended = self.backend.ragged_attention(q, k, v, sequences, self.scale, biases)
        return self.out_proj(attended, residual)
