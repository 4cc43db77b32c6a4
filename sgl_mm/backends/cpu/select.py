"""Chooses the kernels and the arithmetic from the CPU's flags."""

import logging
import os

import torch

from sgl_mm.backends.base import Backend
from sgl_mm.backends.cpu.library import ISA_VARIABLE, cpu_has, usable_isas
from sgl_mm.backends.cpu.memory import keep_freed_memory
from sgl_mm.backends.cpu.native import NativeBackend
from sgl_mm.backends.cpu.onednn import HybridBackend, torch_backend

logger = logging.getLogger(__name__)


def create_cpu_backend(dtype: str) -> Backend:
    """Any `dtype` but float32 stores 16 bits, and multiplies in 16 bits only where the CPU has them."""
    keep_freed_memory()
    storage = torch.float32 if dtype == "float32" else torch.bfloat16
    isas = usable_isas()
    if not isas:
        logger.warning(
            "The native CPU kernels are not in use, so everything is slower. To build them, "
            "install a C++ compiler with OpenMP and install sgl-mm again."
        )
        return torch_backend(storage if cpu_has("avx512_bf16") else torch.float32, storage)
    isa = isas[0]
    arithmetic = storage if isa == "avx512_bf16" else torch.float32
    has_amx = arithmetic == torch.bfloat16 and cpu_has("amx_bf16") and not os.environ.get(ISA_VARIABLE)
    return (HybridBackend if has_amx or isa == "portable" else NativeBackend)(arithmetic, storage, isa)
