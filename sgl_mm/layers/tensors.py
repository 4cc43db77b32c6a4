"""Small parameters that a model applies itself."""

from collections.abc import Mapping

import torch
from torch import Tensor

from sgl_mm.layers.base import Shape, WeightedLayer


class Tensors(WeightedLayer):
    """Holds the named tensors under its path, in float32. The name "" is the path itself."""

    def __init__(self, shapes: Mapping[str, Shape]) -> None:
        super().__init__()
        self.shapes = shapes
        self.values: list[Tensor] = []

    def wanted(self, path: str) -> dict[str, Shape]:
        return {f"{path}.{name}".rstrip("."): shape for name, shape in self.shapes.items()}

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        self.values = [tensor.to(torch.float32, copy=True) for tensor in tensors.values()]
