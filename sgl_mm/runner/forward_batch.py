"""A step's chunks as flat tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sgl_mm.backends.base import PagedLayout, bounds_of
from sgl_mm.multimodal.items import Placement
from sgl_mm.runner.plan import Chunk


@dataclass(frozen=True)
class ForwardBatch:
    input_ids: Tensor
    positions: Tensor
    layout: PagedLayout
    write_slots: Tensor
    adapters: Tensor  # an id for each row, or -1
    cross_layout: PagedLayout | None
    placements: list[Placement]  # their targets are rows of the batch
    logit_rows: Tensor

    @classmethod
    def of(cls, chunks: Sequence[Chunk], adapter_ids: Mapping[str | None, int]) -> "ForwardBatch":
        input_ids: list[int] = []
        positions: list[int] = []
        logit_rows: list[int] = []
        placements: list[Placement] = []
        adapters: list[int] = []
        for chunk in chunks:
            placements += (place._replace(target=place.target + len(input_ids)) for place in chunk.placements)
            first_logit = len(input_ids) + chunk.logits_from - chunk.start
            logit_rows += range(first_logit, first_logit + chunk.num_logits)
            input_ids += chunk.input_ids
            positions += range(chunk.start, chunk.stop)
            adapters += [adapter_ids[chunk.adapter]] * len(chunk.input_ids)
        slots = [np.frombuffer(chunk.slots, np.int32) for chunk in chunks]
        written = [own[chunk.start :] for own, chunk in zip(slots, chunks, strict=True)]
        layout = PagedLayout.of(
            (len(chunk.input_ids) for chunk in chunks), map(len, slots), _int32(np.concatenate(slots))
        )
        cross_layout = None
        if any(chunk.cross_slots for chunk in chunks):
            cross = [np.frombuffer(chunk.cross_slots, np.int32) for chunk in chunks]
            cross_layout = PagedLayout(layout.query_bounds, bounds_of(map(len, cross)), _int32(np.concatenate(cross)))
        return cls(
            _int32(input_ids),
            _int32(positions),
            layout,
            _int32(np.concatenate(written)),
            _int32(adapters),
            cross_layout,
            placements,
            _int32(logit_rows),
        )

    def decoder_inputs(self) -> list[Tensor]:
        """Each tensor of the batch that a decoder reads, once."""
        cross = self.cross_layout[1:] if self.cross_layout else ()
        return [*self.layout, self.write_slots, self.adapters, *cross, self.logit_rows]


def _int32(values: list[int] | np.ndarray) -> Tensor:
    return torch.from_numpy(np.asarray(values, np.int32))
