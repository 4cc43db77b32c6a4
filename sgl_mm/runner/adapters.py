"""Loads LoRA adapters onto a decoder's linears, as strictly as the weights."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import msgspec
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from sgl_mm.checkpoint import Checkpoint
from sgl_mm.errors import StartupError
from sgl_mm.layers.base import Shape
from sgl_mm.layers.linear import Linear, LoraWeights
from sgl_mm.models.base import BuiltInAdapter

Linears = Mapping[Linear, Mapping[str, Shape]]  # each layer's tensors, by their names in the base checkpoint
Reader = Callable[[str, Shape], Tensor]
_WEIGHTS = "adapter_model.safetensors"


class AdapterConfig(msgspec.Struct, frozen=True):
    r: int
    lora_alpha: float
    use_rslora: bool = False
    peft_type: Literal["LORA"] = "LORA"
    use_dora: Literal[False] = False
    alpha_pattern: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.alpha_pattern:
            raise ValueError("alpha_pattern")


def load_adapters(adapters: Sequence[Checkpoint | BuiltInAdapter], linears: Linears, read: Reader) -> None:
    """`read` gives the model's own tensors."""
    per_adapter = [
        _read_peft(adapter, linears) if isinstance(adapter, Checkpoint) else _read_built_in(adapter, linears, read)
        for adapter in adapters
    ]
    for linear in linears:
        linear.load_adapters([weights[linear] for weights in per_adapter])


def built_in_tensors(adapter: BuiltInAdapter, linears: Linears) -> dict[str, Shape]:
    return dict(matrix for wanted in linears.values() for pair in _pairs(adapter, wanted) for matrix in pair)


def _pairs(adapter: BuiltInAdapter, wanted: Mapping[str, Shape]) -> Iterator[list[tuple[str, Shape]]]:
    for name, shape in wanted.items():
        if name.endswith(".weight"):
            down, up = (adapter.name_format.format(layer=name.removesuffix(".weight"), side=side) for side in "AB")
            yield [(down, (adapter.rank, shape[1])), (up, (shape[0], adapter.rank))]


def _read_built_in(adapter: BuiltInAdapter, linears: Linears, read: Reader) -> dict[Linear, LoraWeights]:
    scale = adapter.alpha / adapter.rank
    return {
        linear: LoraWeights([(read(*down), read(*up)) for down, up in _pairs(adapter, wanted)], scale)
        for linear, wanted in linears.items()
    }


def _read_peft(adapter: Checkpoint, linears: Linears) -> dict[Linear, LoraWeights]:
    config, path = adapter.config(AdapterConfig, "adapter_config.json"), adapter.folder / _WEIGHTS
    adapter.download([path])
    try:
        tensors = load_file(path)
    except (OSError, SafetensorError) as error:
        raise StartupError(f"The adapter {path} can't be read: {error}") from error

    def take_pair(name: str, shape: Shape) -> tuple[Tensor, Tensor] | None:
        stem = f"base_model.model.{name.removesuffix('.weight')}"
        down, up = (tensors.pop(f"{stem}.lora_{side}.weight", None) for side in "AB")
        if down is None and up is None:
            return None
        if down is None or up is None or (down.shape, up.shape) != ((config.r, shape[1]), (shape[0], config.r)):
            raise StartupError(f"The adapter {path} has no pair of rank {config.r} that fits {name}.")
        return down, up

    scale = config.lora_alpha / (math.sqrt(config.r) if config.use_rslora else config.r)
    weights = {
        linear: LoraWeights([take_pair(*entry) for entry in wanted.items() if entry[0].endswith(".weight")], scale)
        for linear, wanted in linears.items()
    }
    if tensors:
        raise StartupError(f"The adapter {path} has {len(tensors)} tensors that are not used, such as {min(tensors)}.")
    return weights
