"""Chooses between FlashInfer and our Triton kernels, and says why."""

import importlib
import logging
import os

import numpy as np
import torch

from sgl_mm.backends.base import Backend
from sgl_mm.backends.sampling import BatchCutoffs
from sgl_mm.errors import StartupError

logger = logging.getLogger(__name__)
_INSTALL = "Install it with `pip install '.[cuda]'` in the project's folder."


def create_gpu_backend(dtype_name: str, device: torch.device, attention: str) -> Backend:
    """On the CPU, the kernels run in Triton's interpreter, which has no bfloat16."""
    on_gpu = device.type == "cuda"
    dtype = torch.bfloat16 if on_gpu and dtype_name != "float32" else torch.float32
    if not on_gpu:
        os.environ["TRITON_INTERPRET"] = "1"
    elif dtype == torch.float32:
        torch.backends.cudnn.allow_tf32 = False
    try:
        from sgl_mm.backends.cuda.backend import GpuBackend
        from sgl_mm.backends.cuda.flashinfer import FlashInfer
    except ModuleNotFoundError as error:
        raise StartupError(f"The GPU kernels need {error.name}. {_INSTALL}") from error
    if attention == "triton":
        return GpuBackend(dtype, device)

    if obstacle := _obstacle_to_flashinfer(dtype, device):
        if attention == "flashinfer":
            raise StartupError(f"--attention-backend flashinfer can't be used: {obstacle}")
        logger.info("Attention runs on Triton, not FlashInfer: %s", obstacle)
        return GpuBackend(dtype, device)
    logger.info("Attention runs on FlashInfer, which is installed and builds here; other head sizes go to Triton.")
    library = FlashInfer(importlib.import_module("flashinfer"), device)
    backend, half = GpuBackend(dtype, device, library), np.array([0.5])
    try:
        library.draw(torch.zeros(1, 8, device=device), BatchCutoffs(device, half, np.array([2]), half, half, half))
        backend.draw_tokens = library.draw
    except Exception as error:
        logger.info("Sampling runs on torch: FlashInfer has none here that is the same in any batch (%s).", error)
    return backend


def _obstacle_to_flashinfer(dtype: torch.dtype, device: torch.device) -> str | None:
    if device.type == "cpu":
        return "it needs a GPU."
    if dtype == torch.float32:
        return "it has no float32."
    try:
        # It imports without a working compiler, so only a kernel shows whether it can run.
        importlib.import_module("flashinfer").sampling.softmax(torch.zeros(1, 8, device=device))
    except ModuleNotFoundError as error:
        return f"{error.name} is missing. {_INSTALL}"
    except Exception as error:
        return f"its kernels don't build or load ({str(error).partition(chr(10))[0]})."
    return None
