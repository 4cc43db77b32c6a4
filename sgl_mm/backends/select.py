"""From the flags to a device and its backend."""

import importlib.util
import logging

import torch

from sgl_mm.backends.base import Backend
from sgl_mm.backends.cpu.select import create_cpu_backend
from sgl_mm.backends.cuda.select import create_gpu_backend
from sgl_mm.backends.reference import ReferenceBackend
from sgl_mm.backends.transfer import HOST
from sgl_mm.errors import StartupError
from sgl_mm.server_args import ServerArgs

logger = logging.getLogger(__name__)
OLDEST_GPU = (8, 0)  # the first with bfloat16


def create_backend(args: ServerArgs) -> Backend:
    device = choose_device(args)
    if device == HOST and args.attention_backend == "auto":
        return create_cpu_backend(args.dtype, args.quantization)
    if args.quantization:
        raise StartupError(f"--quantization {args.quantization} runs only on the CPU, without --attention-backend.")
    if args.attention_backend != "torch_native":
        return create_gpu_backend(args.dtype, device, args.attention_backend)
    if device != HOST:
        raise StartupError("--attention-backend torch_native runs only on the CPU.")
    return ReferenceBackend(torch.float32, torch.float32 if args.dtype == "float32" else torch.bfloat16)


def choose_device(args: ServerArgs) -> torch.device:
    is_for_cpu = args.quantization or args.attention_backend == "torch_native"
    if args.device == "cpu" or (args.device == "auto" and is_for_cpu):
        return HOST
    if not (obstacle := _obstacle_to_gpu()):
        return torch.device("cuda", torch.cuda.current_device())
    if args.device == "cuda":
        raise StartupError(f"--device cuda needs an NVIDIA GPU, and {obstacle}. Use --device cpu.")
    if torch.version.cuda:
        logger.info("Using the CPU: %s.", obstacle)
    return HOST


def _obstacle_to_gpu() -> str | None:
    if not torch.version.cuda:
        return "this build of torch has no CUDA"
    if not torch.cuda.is_available():
        return "torch finds no GPU with a working driver"
    if torch.cuda.get_device_capability() < OLDEST_GPU:
        return f"the {torch.cuda.get_device_name()} is older than Ampere"
    return None if importlib.util.find_spec("triton") else "Triton is not installed"
