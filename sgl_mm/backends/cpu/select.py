"""Chooses the kernels and the arithmetic from the CPU's flags."""

import logging
import os

import torch

from sgl_mm.backends.base import Backend
from sgl_mm.backends.cpu.library import ISA_VARIABLE, cpu_has, usable_isas
from sgl_mm.backends.cpu.memory import keep_freed_memory
from sgl_mm.backends.cpu.native import NativeBackend
from sgl_mm.backends.cpu.onednn import HybridBackend, torch_backend
from sgl_mm.errors import StartupError

logger = logging.getLogger(__name__)
_HOW_TO_BUILD = "To build them, install a C++ compiler with OpenMP and install sgl-mm again."


def create_cpu_backend(dtype: str, quantization: str | None = None) -> Backend:
    """Any `dtype` but float32 stores 16 bits, and multiplies in 16 bits only where that is faster."""
    keep_freed_memory()
    storage = torch.float32 if dtype == "float32" else torch.bfloat16
    isas = usable_isas()
    if not isas:
        if quantization:
            raise StartupError(f"--quantization {quantization} needs the native CPU kernels. {_HOW_TO_BUILD}")
        logger.warning("The native CPU kernels are not in use, so everything is slower. %s", _HOW_TO_BUILD)
        return torch_backend(storage if cpu_has("avx512_bf16") else torch.float32, storage)
    isa = isas[0]
    is_chosen = bool(os.environ.get(ISA_VARIABLE))
    arithmetic = storage if isa == "avx512_bf16" and (is_chosen or _bf16_is_faster()) else torch.float32
    has_amx = arithmetic == torch.bfloat16 and cpu_has("amx_bf16") and not is_chosen
    return (HybridBackend if has_amx else NativeBackend)(arithmetic, storage, isa, quantized=quantization == "int8")


def _bf16_is_faster() -> bool:
    """Intel's cores since Sapphire Rapids, which brought FP16, need AMX for it, and a virtual machine may hide that."""
    is_recent_intel = "intel" in str(torch.cpu.get_capabilities().get("cpu_name")).lower() and cpu_has("avx512_fp16")
    return cpu_has("amx_bf16") or not is_recent_intel
