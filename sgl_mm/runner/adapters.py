"""Loads PEFT's LoRA adapters onto a decoder's linears, as strictly as the weights."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import msgspec
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from sgl_mm.checkpoint import Checkpoint
from sgl_mm.errors import StartupError
from sgl_mm.layers.base import Shape
from sgl_mm.layers.linear import Linear, LoraWeights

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


def load_adapters(adapters: Sequence[Checkpoint], linears: Mapping[Linear, Mapping[str, Shape]]) -> None:
    """`linears` gives each layer's tensors by their names in the base checkpoint."""
    per_adapter = [_read(adapter, linears) for adapter in adapters]
    for linear in linears:
        linear.load_adapters([weights[linear] for weights in per_adapter])


def _read(adapter: Checkpoint, linears: Mapping[Linear, Mapping[str, Shape]]) -> dict[Linear, LoraWeights]:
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
