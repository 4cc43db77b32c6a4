"""Tables of tokens or positions."""

from collections.abc import Mapping

import torch
from torch import Tensor

from sgl_mm.backends.base import Backend
from sgl_mm.layers.base import Shape, WeightedLayer


class Embedding(WeightedLayer):
    def __init__(self, backend: Backend, rows: int, width: int) -> None:
        super().__init__()
        self.backend = backend
        self.weight = torch.empty(rows, width, device="meta")

    def wanted(self, path: str) -> dict[str, Shape]:
        return {f"{path}.weight": tuple(self.weight.shape)}

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        (weight,) = tensors.values()
        self.weight = self.backend.stored(weight).clone()

    def forward(self, ids: Tensor) -> Tensor:
        return self.weight.index_select(0, ids).float()
