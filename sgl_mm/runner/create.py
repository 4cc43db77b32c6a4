"""From the flags to a loaded runner."""

import logging
import os

import torch

from sgl_mm.backends.select import create_backend
from sgl_mm.checkpoint import Checkpoint
from sgl_mm.errors import StartupError
from sgl_mm.host import available_memory, cpu_quota
from sgl_mm.runner.gpu_memory import measure_pool_bytes
from sgl_mm.runner.gpu_runner import GpuRunner
from sgl_mm.runner.kv_pool import choose_capacity
from sgl_mm.runner.loader import load_model
from sgl_mm.runner.model_runner import ModelRunner
from sgl_mm.runner.plan import Budgets
from sgl_mm.server_args import ServerArgs

logger = logging.getLogger(__name__)


def create_runner(checkpoint: Checkpoint, args: ServerArgs) -> ModelRunner:
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(torch.get_num_threads(), cpu_quota()))
    try:
        runner = _load(checkpoint, args)
    except torch.OutOfMemoryError as error:
        raise StartupError(f"The model does not fit the GPU's memory: {str(error).partition(chr(10))[0]}") from error
    backend = runner.backend
    place = torch.cuda.get_device_name() if backend.device.type == "cuda" else f"{torch.get_num_threads()} threads"
    dtype = str(backend.dtype).removeprefix("torch.")
    logger.info(
        "Running on %s: %s arithmetic, %s, room for %d tokens.", backend.name, dtype, place, runner.capacity.kv_slots
    )
    return runner


def _load(checkpoint: Checkpoint, args: ServerArgs) -> ModelRunner:
    backend = create_backend(args)
    model, on_gpu = load_model(checkpoint, backend, dummy=args.load_format == "dummy"), backend.device.type == "cuda"
    # Naming an attention backend runs the GPU's code on a CPU too, to check it.
    is_queued = on_gpu or args.attention_backend != "auto"
    budgets = Budgets.of(args, on_gpu=on_gpu, overlaps=is_queued and not args.disable_overlap_schedule)
    memory = measure_pool_bytes(checkpoint, model, backend, args, budgets) if on_gpu else available_memory()
    capacity = choose_capacity(model.decoder.shape, backend.storage_dtype, args, budgets, memory, fill=on_gpu)
    if not is_queued:
        return ModelRunner(model, backend, capacity)
    return GpuRunner(model, backend, capacity, 0 if args.disable_cuda_graph else args.max_running_requests)
