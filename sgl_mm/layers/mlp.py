"""Feed-forward blocks. Both add their result to the residual stream."""

from torch import Tensor, nn

from sgl_mm.backends.base import Activation, Backend
from sgl_mm.layers.linear import Linear


class MLP(nn.Module):
    def __init__(self, backend: Backend, width: int, hidden: int, activation: Activation) -> None:
        super().__init__()
        self.fc1 = Linear(backend, width, hidden, bias=True, activation=activation)
        self.fc2 = Linear(backend, hidden, width, bias=True)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        return self.fc2(self.fc1(x), residual)


class GatedMLP(nn.Module):
    def __init__(
        self, backend: Backend, width: int, hidden: int, activation: Activation, *, bias: bool, scale: float
    ) -> None:
        super().__init__()
        sizes = {"gate_proj": hidden, "up_proj": hidden}
        self.gate_up_proj = Linear(backend, width, sizes, bias=bias, activation=activation, gate=0)
        self.down_proj = Linear(backend, hidden, width, bias=bias, scale=scale)

    def forward(self, x: Tensor, residual: Tensor, adapters: Tensor) -> Tensor:
        return self.down_proj(self.gate_up_proj(x, None, adapters), residual, adapters)
