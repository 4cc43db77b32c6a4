"""Owns every tensor: weights, the KV pools and cached embeddings."""

import logging
import os
from collections import deque
from collections.abc import Container, Sequence
from functools import partial

import msgspec
import torch
from torch import Tensor

from sgl_mm.backends.base import Backend
from sgl_mm.backends.cpu.select import create_cpu_backend
from sgl_mm.checkpoint import Checkpoint
from sgl_mm.host import cpu_quota
from sgl_mm.layers.attention import AttentionContext, CrossContext
from sgl_mm.models.base import Model
from sgl_mm.multimodal.embed import FeatureFunction, encode_items, general_mm_embed_routine
from sgl_mm.multimodal.items import Modality, MultimodalDataItem
from sgl_mm.runner.forward_batch import ForwardBatch
from sgl_mm.runner.kv_pool import choose_capacity
from sgl_mm.runner.loader import load_model
from sgl_mm.runner.plan import Chunk, ChunkResult, StepPlan, StepResult
from sgl_mm.runner.sampler import NOT_FINITE, Sampler
from sgl_mm.server_args import ServerArgs

logger = logging.getLogger(__name__)
# Steps with one token a request recur all the time. Up to this size, Python is a large share of their cost.
MAX_REPEATED_BATCH = 64
# So do steps with a few drafted or forced tokens. They come in many shapes, and each is recorded apart.
MAX_REPEATED_ROWS = 16


class ModelRunner:
    def __init__(self, model: Model, backend: Backend, args: ServerArgs) -> None:
        shape = model.decoder.shape
        self.model, self._backend = model, backend
        self.capacity = capacity = choose_capacity(shape, backend.storage_dtype, args)
        self.embedding_cache: dict[bytes, Tensor] = {}
        allocate = partial(backend.allocate_kv, kv_heads=shape.kv_heads, head_dim=shape.head_dim)
        self._kv_pool = [allocate(capacity.kv_slots) for _ in range(shape.layers)]
        self._cross_pool = [allocate(capacity.cross_slots) for _ in range(shape.cross_layers)]
        self._adapter_ids = {name: index for index, name in enumerate([None, *model.adapters], -1)}
        self._sample = Sampler(backend.row_sampler, model.apply_rules)
        self._results: deque[StepResult] = deque()

    @classmethod
    def load(cls, checkpoint: Checkpoint, args: ServerArgs) -> "ModelRunner":
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(min(torch.get_num_threads(), cpu_quota()))
        backend = create_cpu_backend(args.dtype, args.quantization)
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
        decoder, batch = self.model.decoder, ForwardBatch.of(chunks, self._adapter_ids)
        embeddings, failures = general_mm_embed_routine(
            batch.input_ids,
            decoder.embed_tokens,
            self._feature_functions(),
            items,
            batch.placements,
            self.embedding_cache,
        )
        self._project_cross_items(chunks, failures)
        queries: list[Tensor] | None = [] if any(chunk.attention_maps for chunk in chunks) else None
        cross = CrossContext(*batch.cross, self._cross_pool, queries) if batch.cross else None
        embeddings, cos_sin = decoder.position(embeddings, batch.positions)
        context = AttentionContext(cos_sin, batch.layout, batch.write_slots, self._kv_pool, batch.adapters, cross)
        is_plain = queries is None and not any(chunk.pools for chunk in chunks)
        rows, logit_rows = len(embeddings), len(batch.logit_rows)
        if (
            is_plain
            and logit_rows
            and rows <= (MAX_REPEATED_BATCH if rows == len(chunks) == logit_rows else MAX_REPEATED_ROWS)
        ):
            logits = self._backend.run_repeated(
                (decoder, rows, len(chunks), logit_rows, cross and len(cross.layout.query_bounds)),
                lambda: decoder.logits(decoder(embeddings, context), batch.logit_rows),
                (embeddings, cos_sin, *batch.decoder_inputs()),
            )
            return StepResult(self._sample(logits, chunks), failures)
        states = decoder(embeddings, context)
        results = self._sample(decoder.logits(states, batch.logit_rows), chunks)
        for index, end in enumerate(batch.layout.query_bounds[1:].tolist()):
            if chunks[index].pools:
                results[index] = _pooled(decoder.norm(states[end - 1 : end], wide=True)[0])
        if queries:
            for index, rows in enumerate(batch.logit_rows.split([chunk.num_logits for chunk in chunks])):
                if (chunk := chunks[index]).attention_maps and chunk.targets:
                    own = [layer[rows[: len(chunk.targets)]] for layer in queries]
                    maps = decoder.attention_maps(own, self._cross_pool, _cross_slots(chunk))
                    results[index] = msgspec.structs.replace(results[index], attention_maps=maps.half().numpy())
        return StepResult(results, failures)

    def _project_cross_items(self, chunks: Sequence[Chunk], failed: Container[bytes]) -> None:
        for chunk in chunks:
            for digest, source, target, rows in chunk.cross_placements:
                if digest not in failed:
                    encoded, slots = self.embedding_cache[digest], _cross_slots(chunk)[target : target + rows]
                    self.model.decoder.store_cross(encoded[source : source + rows], self._cross_pool, slots)

    def _feature_functions(self) -> dict[Modality, FeatureFunction]:
        return {
            Modality.IMAGE: self.model.get_image_feature,
            Modality.VIDEO: self.model.get_video_feature,
            Modality.AUDIO: self.model.get_audio_feature,
        }


def _pooled(state: Tensor) -> ChunkResult:
    if not state.isfinite().all():
        return ChunkResult(error=NOT_FINITE)
    return ChunkResult(pooled=torch.nn.functional.normalize(state, dim=0).numpy())


def _cross_slots(chunk: Chunk) -> Tensor:
    return torch.frombuffer(bytearray(chunk.cross_slots), dtype=torch.int32)
