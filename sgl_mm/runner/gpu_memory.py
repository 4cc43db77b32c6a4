"""Finds how much of a GPU's memory the KV pools may have, by running the largest steps first."""

import gc
import logging

import msgspec
import torch

from sgl_mm.backends.base import Backend
from sgl_mm.checkpoint import Checkpoint
from sgl_mm.errors import StartupError
from sgl_mm.models.base import Model
from sgl_mm.runner import worst_case
from sgl_mm.runner.gpu_runner import RESIDENT_EMBEDDING_BYTES, GpuRunner
from sgl_mm.runner.plan import Budgets, Capacity
from sgl_mm.runner.ranks import Ranks
from sgl_mm.runner.sampler import NOT_FINITE
from sgl_mm.server_args import MEGABYTE, ServerArgs

logger = logging.getLogger(__name__)
_UNPROFILED_BYTES = 1 << 30  # for graphs and their plans, and the allocator's gaps
_MOST_PROFILED_TOKENS = 32768  # where steps have no limit


def measure_pool_bytes(
    checkpoint: Checkpoint,
    model: Model,
    backend: Backend,
    args: ServerArgs,
    budgets: Budgets,
    ranks: Ranks | None = None,
) -> int:
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    weights = torch.cuda.memory_reserved()
    run_largest_steps(checkpoint, model, backend, args, budgets, ranks)
    gc.collect()
    torch.cuda.empty_cache()
    steps, (free, total) = torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved(), torch.cuda.mem_get_info()
    room = min(
        int(total * args.mem_fraction_static) - weights, free - steps - RESIDENT_EMBEDDING_BYTES - _UNPROFILED_BYTES
    )
    found = (
        f"Of {total // MEGABYTE} MB, the weights take {weights // MEGABYTE} and the largest step {steps // MEGABYTE}"
    )
    if room <= 0:
        raise StartupError(
            f"{found}, which leaves none for keys and values. Raise --mem-fraction-static, or lower "
            "--chunked-prefill-size, --max-encoder-tokens or the size of media."
        )
    logger.info("%s; keys and values may have %d.", found, room // MEGABYTE)
    return room


def run_largest_steps(
    checkpoint: Checkpoint,
    model: Model,
    backend: Backend,
    args: ServerArgs,
    budgets: Budgets,
    ranks: Ranks | None = None,
) -> None:
    """This also compiles the kernels that prompts need."""
    shape, tokens = model.decoder.shape, min(budgets.step_tokens, _MOST_PROFILED_TOKENS)
    context = min(shape.max_positions, tokens)
    tokens = min(tokens, context * args.max_running_requests)
    capacity = Capacity(tokens, context, shape.vocab_size, shape.width, budgets, shape.cross_length)
    runner = GpuRunner(model, backend, capacity, 0, ranks)
    decoding = worst_case.decoder_step(capacity, args.max_running_requests)
    for plan in (*worst_case.encoder_steps(checkpoint, args, budgets.encoder_tokens), decoding):
        plan = ranks.part_of(plan, ranks.everyone.rank) if ranks else plan
        runner.submit(msgspec.structs.replace(plan, evict=list(runner.embedding_cache)))
        result = runner.collect()
        # The keys that the decoder cross-attends to were never written, so its numbers mean nothing.
        errors = [chunk.error for chunk in result.chunks if chunk.error not in (None, NOT_FINITE)]
        if errors:
            raise StartupError(f"A step of {tokens} tokens failed: {errors[0]}")
        for cause in set(result.failed_items.values()):
            logger.warning("The largest %s will fail: %s", plan.encode[0].modality.value, cause)
            if backend.device.type == "cuda":  # it took all the memory, and should not keep it from the pool
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats()
