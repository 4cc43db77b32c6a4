"""A step's chunks as flat tensors."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sgl_mm.backends.base import PagedLayout
from sgl_mm.multimodal.items import Placement
from sgl_mm.runner.plan import Chunk


@dataclass(frozen=True)
class ForwardBatch:
    input_ids: Tensor
    positions: Tensor
    layout: PagedLayout
    placements: list[Placement]  # their targets are rows of the batch
    logit_rows: Tensor

    @classmethod
    def of(cls, chunks: Sequence[Chunk]) -> "ForwardBatch":
        input_ids: list[int] = []
        positions: list[int] = []
        logit_rows: list[int] = []
        placements: list[Placement] = []
        query_bounds, key_bounds = [0], [0]
        for chunk in chunks:
            placements += (place._replace(target=place.target + len(input_ids)) for place in chunk.placements)
            first_logit = len(input_ids) + chunk.logits_from - chunk.start
            logit_rows += range(first_logit, first_logit + chunk.num_logits)
            input_ids += chunk.input_ids
            positions += range(chunk.start, chunk.stop)
            query_bounds.append(len(input_ids))
            key_bounds.append(key_bounds[-1] + chunk.stop)
        slots = [np.frombuffer(chunk.slots, np.int32) for chunk in chunks]
        written = [own[chunk.start :] for own, chunk in zip(slots, chunks, strict=True)]
        layout = PagedLayout(
            _int32(query_bounds), _int32(key_bounds), _int32(np.concatenate(slots)), _int32(np.concatenate(written))
        )
        return cls(_int32(input_ids), _int32(positions), layout, placements, _int32(logit_rows))


def _int32(values: list[int] | np.ndarray) -> Tensor:
    return torch.from_numpy(np.asarray(values, np.int32))
