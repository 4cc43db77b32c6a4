"""What this machine could do at best for SmolVLM-256M."""

import timeit
from collections.abc import Callable

import torch

from benchmark.workloads import Figures
from sgl_mm.backends.base import LinearSpec
from sgl_mm.backends.cpu.library import cpu_has
from sgl_mm.backends.cpu.onednn import torch_backend

PHOTO_FLOP = 3008e9  # 13 tiles through the tower and 887 tokens through the decoder: linears and attention
TOKEN_BYTES = 269e6  # the decoder's weights in 16 bits


def _quickest(action: Callable[[], object], tries: int) -> float:
    return min(timeit.repeat(action, number=1, repeat=tries))


def measure_limits() -> Figures:
    """From oneDNN's best rate on the tower's largest product, and the best rate of reading memory."""
    dtype = torch.bfloat16 if cpu_has("avx512_bf16") else torch.float32
    backend, x = torch_backend(dtype, dtype), torch.randn(1024, 768, dtype=dtype)
    weight = backend.pack_linear(LinearSpec(torch.randn(3072, 768)))
    flops = 2 * x.numel() * 3072 / _quickest(lambda: backend.linear(x, weight), 150)
    memory = torch.ones(1 << 16, 1 << 11)
    bandwidth = memory.nbytes / min(_quickest(memory.sum, 40), _quickest(lambda: memory @ memory[0], 40))
    return {"cold_s": PHOTO_FLOP / flops, "decode_1_tps": bandwidth / TOKEN_BYTES}
