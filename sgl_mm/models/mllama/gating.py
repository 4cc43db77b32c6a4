"""Mllama scales some branches by the tanh of a learned number."""

from collections.abc import Mapping

from torch import Tensor

from sgl_mm.backends.base import Backend
from sgl_mm.layers.base import Shape
from sgl_mm.layers.linear import Linear


class GatedOutput(Linear):
    """A branch's last linear, with the gate folded into its scale. `gate` is named from the layer above the branch."""

    def __init__(
        self, backend: Backend, inputs: int, outputs: dict[str, int], gate: str, *, bias: bool = False
    ) -> None:
        super().__init__(backend, inputs, outputs, bias=bias)
        self._gate_name = gate

    def wanted(self, path: str) -> dict[str, Shape]:
        return super().wanted(path) | {f"{path.rsplit('.', 2)[0]}.{self._gate_name}": (1,)}

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        *own, (_, gate) = tensors.items()
        self.scale = gate.float().tanh().item()
        super().load(dict(own))
