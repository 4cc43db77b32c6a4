"""Owns every tensor: weights, the KV pool and cached embeddings."""

import logging
import os
from collections import deque
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from sgl_mm.backends.base import Backend
from sgl_mm.backends.cpu.select import create_cpu_backend
from sgl_mm.checkpoint import Checkpoint
from sgl_mm.errors import StartupError
from sgl_mm.host import cpu_quota
from sgl_mm.layers.attention import AttentionContext
from sgl_mm.models.base import Model
from sgl_mm.multimodal.embed import FeatureFunction, encode_items, general_mm_embed_routine
from sgl_mm.multimodal.items import Modality, MultimodalDataItem
from sgl_mm.runner.forward_batch import ForwardBatch
from sgl_mm.runner.kv_pool import choose_slots, slot_bytes
from sgl_mm.runner.loader import load_model
from sgl_mm.runner.plan import Capacity, Chunk, ChunkResult, StepPlan, StepResult
from sgl_mm.runner.sampler import sample
from sgl_mm.server_args import ServerArgs

logger = logging.getLogger(__name__)
# Steps with one token a request recur all the time. Up to this size, Python is a large share of their cost.
MAX_REPEATED_BATCH = 64


class ModelRunner:
    def __init__(self, model: Model, backend: Backend, args: ServerArgs) -> None:
        shape = model.decoder.shape
        context_length = args.context_length or shape.max_positions
        if context_length > shape.max_positions:
            raise StartupError(f"--context-length is {context_length}, and the model's limit is {shape.max_positions}.")
        slots = choose_slots(args.max_total_tokens, context_length, slot_bytes(shape, backend.storage_dtype))
        self.model = model
        self.capacity = Capacity(slots, min(context_length, slots), shape.vocab_size, shape.width * 4)
        self.embedding_cache: dict[bytes, Tensor] = {}
        self._kv_pool = [backend.allocate_kv(slots, shape.kv_heads, shape.head_dim) for _ in range(shape.layers)]
        self._backend = backend
        self._results: deque[StepResult] = deque()

    @classmethod
    def load(cls, checkpoint: Checkpoint, args: ServerArgs) -> "ModelRunner":
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(min(torch.get_num_threads(), cpu_quota()))
        backend = create_cpu_backend(args.dtype)
        runner = cls(load_model(checkpoint, backend, dummy=args.load_format == "dummy"), backend, args)
        logger.info(
            "Running on %s: %s arithmetic, %d threads, room for %d tokens.",
            backend.name,
            str(backend.dtype).removeprefix("torch."),
            torch.get_num_threads(),
            runner.capacity.kv_slots,
        )
        return runner

    def submit(self, plan: StepPlan) -> None:
        """Start a step. On a CPU it is also finished by the time this returns."""
        for digest in plan.evict:
            del self.embedding_cache[digest]
        with torch.inference_mode():
            self._results.append(self._run_apart_on_error(plan.chunks, plan.encode))

    def collect(self) -> StepResult:
        """The result of the oldest step that was submitted."""
        return self._results.popleft()

    def _run_apart_on_error(self, chunks: Sequence[Chunk], items: Sequence[MultimodalDataItem]) -> StepResult:
        if chunks:
            try:
                return self._run(chunks, items)
            except Exception:
                logger.exception("A step failed, so its requests run again one by one")
        unencoded = [item for item in items if item.digest not in self.embedding_cache]
        failures = encode_items(self._feature_functions(), unencoded, self.embedding_cache)
        return StepResult([self._run_alone(chunk) for chunk in chunks], failures)

    def _run_alone(self, chunk: Chunk) -> ChunkResult:
        try:
            return self._run([chunk], []).chunks[0]
        except Exception as error:
            return ChunkResult(error=str(error))

    def _run(self, chunks: Sequence[Chunk], items: Sequence[MultimodalDataItem]) -> StepResult:
        decoder, batch = self.model.decoder, ForwardBatch.of(chunks)
        embeddings, failures = general_mm_embed_routine(
            batch.input_ids,
            decoder.embed_tokens,
            self._feature_functions(),
            items,
            batch.placements,
            self.embedding_cache,
        )
        context = AttentionContext(decoder.rotary(batch.positions), batch.layout, self._kv_pool)
        forward = partial(decoder, embeddings, context, batch.logit_rows)
        if len(embeddings) == len(chunks) == len(batch.logit_rows) <= MAX_REPEATED_BATCH:
            inputs = (embeddings, context.cos_sin, *batch.layout, batch.logit_rows)
            logits = self._backend.run_repeated((decoder, len(chunks)), forward, inputs)
        else:
            logits = forward()
        return StepResult(sample(logits, chunks), failures)

    def _feature_functions(self) -> dict[Modality, FeatureFunction]:
        return {
            Modality.IMAGE: self.model.get_image_feature,
            Modality.VIDEO: self.model.get_video_feature,
            Modality.AUDIO: self.model.get_audio_feature,
        }
