"""Tables of tokens or positions."""

from collections.abc import Mapping

import torch
from torch import Tensor

from sgl_mm.backends.transfer import upload
from sgl_mm.layers.base import Shape, WeightedLayer


class Embedding(WeightedLayer):
    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.weight = torch.empty(rows, width, device="meta")

    def wanted(self, path: str) -> dict[str, Shape]:
        return {f"{path}.weight": tuple(self.weight.shape)}

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        # On a CPU it stays in the file: only rows that are used take memory, and a tied head holds the only copy.
        (self.weight,) = tensors.values()

    def forward(self, ids: Tensor) -> Tensor:
        if ids.device != self.weight.device:
            if len(ids) and not 0 <= ids.min() <= ids.max() < len(self.weight):  # on a GPU it would end the process
                raise IndexError("an id is outside the table")
            ids = upload(ids, self.weight.device)
        return self.weight.index_select(0, ids).float()
