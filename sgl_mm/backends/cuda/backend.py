"""The ops on a GPU. Products are cuBLAS's, and one Triton kernel does all that follows each."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, float32
from torch.nn import functional

from sgl_mm.backends.base import Activation, KVCache, LoraSpec, Normed, PagedLayout, StaticLayout
from sgl_mm.backends.cuda.kernels import nibbles, rowwise
from sgl_mm.backends.cuda.kernels.lora import picked_product
from sgl_mm.backends.cuda.plans import PlanCache, Planner, Problem
from sgl_mm.backends.cuda.triton_attention import TritonPlan
from sgl_mm.backends.int4 import Nibbles
from sgl_mm.backends.reference import ReferenceBackend


class PackedLora(NamedTuple):
    """Each adapter is filled up with zeros to the highest rank."""

    downs: Tensor
    ups: Tensor
    scales: Tensor


class GpuBackend(ReferenceBackend):
    def __init__(self, dtype: torch.dtype, device: torch.device, planner: Planner | None = None) -> None:
        super().__init__(dtype, dtype)
        self.name, self.device = "Triton kernels" + " and FlashInfer" * bool(planner), device
        self._plans = PlanCache(planner or partial(TritonPlan, device))
        self._defers = False
        self._deferred: tuple[Tensor, rowwise.Branch] | None = None  # a residual, and what is to be added to it
        self._graph_pool: Any = None

    @contextmanager
    def only_ops(self) -> Iterator[None]:
        """Here the addition to the residual stream waits for the next op, which is nearly always a norm."""
        self._defers = True
        try:
            yield
        finally:
            self._defers = False
            self._settle()

    def materialize(self) -> None:
        self._settle()

    def _settle(self) -> None:
        if self._deferred:
            (residual, (product, bias, scale, total)), self._deferred = self._deferred, None
            rowwise.finish_linear(product, bias, None, residual, total, Activation.NONE, scale)

    def static_layout(self, sequences: int, max_keys: int) -> StaticLayout:
        return self._plans.static_layout(sequences, max_keys)

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        if self.device.type != "cuda":
            return super().capture(step)
        step()  # compiles the kernels and makes the plans, which a capture can't
        graph, self._graph_pool = torch.cuda.CUDAGraph(), self._graph_pool or torch.cuda.graph_pool_handle()
        with torch.cuda.graph(graph, self._graph_pool):
            output = step()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay

    def linear(
        self,
        x: Tensor | Normed,
        packed: Any,
        residual: Tensor | None = None,
        update: Tensor | None = None,
        *,
        wide: bool = False,
    ) -> Tensor:
        x = self.computed(x)
        self._settle()
        x, dtype = x.to(self.dtype), float32 if wide or residual is not None else self.dtype
        only_adds = packed.activation is Activation.NONE and not packed.gated and update is None
        is_bare = only_adds and residual is None and packed.scale == 1
        if is_bare and dtype == self.dtype and isinstance(packed.weight, Tensor):
            return functional.linear(x, packed.weight, packed.bias)
        product = self._product(x, packed.weight, dtype)
        if is_bare and packed.bias is None:
            return product
        out = product.new_empty(len(x), product.shape[1] // (1 + packed.gated), dtype=dtype)
        if residual is not None:
            if residual.shape != out.shape:
                raise ValueError(f"a residual of {list(residual.shape)} does not fit a result of {list(out.shape)}")
            residual = residual.contiguous()
        if self._defers and only_adds and residual is not None:
            self._deferred = residual, rowwise.Branch(product, packed.bias, packed.scale, out)
        else:
            rowwise.finish_linear(product, packed.bias, update, residual, out, packed.activation, packed.scale)
        return out

    def _product(self, x: Tensor, weight: Tensor | Nibbles, dtype: torch.dtype) -> Tensor:
        if isinstance(weight, Nibbles):
            if len(x) <= nibbles.FEW_ROWS:
                return nibbles.product(x.contiguous(), weight, dtype)
            weight = nibbles.dequantized(weight, x.dtype)
        if dtype == x.dtype or x.is_cpu:  # there torch has no wide result
            return (x @ weight.T).to(dtype)
        return torch.mm(x, weight.T, out_dtype=dtype)

    def pack_lora(self, adapters: Sequence[LoraSpec | None]) -> Any:
        first, rank = next(filter(None, adapters)), max(len(spec.down) for spec in adapters if spec)
        rank += -rank % 16  # keeps the rows aligned
        downs = torch.zeros(len(adapters), rank, first.down.shape[1], dtype=self.dtype, device=self.device)
        ups = downs.new_zeros(len(adapters), len(first.up), rank)
        for down, up, spec in zip(downs, ups, adapters, strict=True):
            if spec:
                down[: len(spec.down)], up[:, : len(spec.down)] = spec.down.to(down), spec.up.to(up)
        scales = [spec.scale if spec else 0 for spec in adapters]
        return PackedLora(downs, ups, torch.tensor(scales, dtype=float32, device=self.device))

    def lora(self, x: Tensor, packed: Any, adapters: Tensor) -> Tensor:
        self._settle()
        narrow = picked_product(x.to(self.dtype).contiguous(), packed.downs, None, adapters, self.dtype)
        return picked_product(narrow, packed.ups, packed.scales, adapters, float32)

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, *, wide: bool = False) -> Tensor:
        branch = None
        if self._deferred and x is self._deferred[1].total:
            (x, branch), self._deferred = self._deferred, None
        self._settle()
        return rowwise.norm(Normed(x.contiguous(), weight, bias, eps), float32 if wide else self.dtype, branch)

    def rotary_kv_write(self, qkv: Tensor, cos_sin: Tensor, cache: KVCache, slots: Tensor) -> Tensor:
        self._settle()
        return rowwise.rotary_kv_write(qkv.contiguous(), cos_sin.contiguous(), cache, slots, self.dtype)

    def paged_attention(self, q: Tensor, cache: KVCache, layout: PagedLayout, scale: float) -> Tensor:
        return self._attention(q, cache.keys, cache.values, layout, scale, causal=True)

    def cross_attention(self, q: Tensor, cache: KVCache, layout: PagedLayout, scale: float) -> Tensor:
        return self._attention(q.unflatten(1, (-1, cache.keys.shape[2])), cache.keys, cache.values, layout, scale)

    def ragged_attention(
        self, q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, scale: float, biases: Sequence[Tensor] | None = None
    ) -> Tensor:
        if biases:
            return super().ragged_attention(q, k, v, bounds, scale, biases)
        return self._attention(q, k, v, bounds, scale)

    def _attention(
        self, q: Tensor, k: Tensor, v: Tensor, layout: PagedLayout | Tensor, scale: float, *, causal: bool = False
    ) -> Tensor:
        self._settle()
        problem = Problem(q.shape[1], k.shape[1], q.shape[2], q.dtype, scale, causal)
        return self._plans.plan(problem, layout).run(q, k, v)

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        self._settle()
        return super().take_rows(x, rows)
