"""Tables of tokens or positions."""

from collections.abc import Mapping

import torch
from torch import Tensor

from sgl_mm.backends.transfer import upload
from sgl_mm.layers.base import Shape, WeightedLayer
from sgl_mm.layers.parallel import Group


class Embedding(WeightedLayer):
    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.weight = torch.empty(rows, width, device="meta")
        self._rows, self._group = rows, Group()

    def split(self, group: Group) -> None:
        self._group = group

    def wanted(self, path: str) -> dict[str, Shape]:
        return {f"{path}.weight": tuple(self.weight.shape)}

    def own_part(self, tensor: Tensor) -> Tensor:
        own = self._group.share(self._rows)
        return tensor[own.start : own.stop]

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        # On a CPU it stays in the file: only rows that are used take memory, and a tied head holds the only copy.
        (self.weight,) = tensors.values()

    def forward(self, ids: Tensor) -> Tensor:
        if ids.device != self.weight.device:
            if len(ids) and not 0 <= ids.min() <= ids.max() < self._rows:  # on a GPU it would end the process
                raise IndexError("an id is outside the table")
            ids = upload(ids, self.weight.device)
        if self._group.size == 1:
            return self.weight.index_select(0, ids).float()
        wanted = ids - self._group.share(self._rows).start
        own = wanted.clamp(0, len(self.weight) - 1)
        return self._group.sum(self.weight.index_select(0, own).float().masked_fill_((own != wanted)[:, None], 0))
