"""Loads weights strictly: a missing, left-over or misshapen tensor stops the start."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm import tqdm

from sgl_mm.backends.base import Backend
from sgl_mm.checkpoint import Checkpoint
from sgl_mm.errors import StartupError
from sgl_mm.layers.base import Shape, WeightedLayer
from sgl_mm.layers.linear import Linear
from sgl_mm.models.base import BuiltInAdapter, Model
from sgl_mm.models.registry import family_of
from sgl_mm.runner.adapters import built_in_tensors, load_adapters

_FLOAT_TYPES = ("BF16", "F16", "F32")


class _Stored(NamedTuple):
    file: Path
    name: str
    shape: Shape
    dtype: str


def load_model(checkpoint: Checkpoint, backend: Backend, *, dummy: bool = False) -> Model:
    model: Model = family_of(checkpoint).model_class()(checkpoint, backend)
    layers = wanted_tensors(model)
    read = partial(_random_tensor, backend.device) if dummy else _checked_reader(checkpoint, model, backend.device)
    for layer, wanted in tqdm(layers.items(), "Loading weights", unit="layer", mininterval=0.5):
        layer.load({name: read(name, shape) for name, shape in wanted.items()})
    if not dummy:
        load_adapters(list(model.adapters.values()), _adaptable(model), read)
    return model


def all_wanted(model: Model) -> dict[str, Shape]:
    """Every tensor that the model takes from its weight files."""
    wanted = {name: shape for layer in wanted_tensors(model).values() for name, shape in layer.items()}
    for adapter in model.adapters.values():
        if isinstance(adapter, BuiltInAdapter):
            wanted |= built_in_tensors(adapter, _adaptable(model))
    return wanted


def is_skipped(model: Model, name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in model.skipped_weights)


def _adaptable(model: Model) -> dict[Linear, dict[str, Shape]]:
    in_layers, layers = set(model.decoder.layers.modules()), wanted_tensors(model)
    return {layer: wanted for layer, wanted in layers.items() if isinstance(layer, Linear) and layer in in_layers}


def wanted_tensors(model: Model) -> dict[WeightedLayer, dict[str, Shape]]:
    """For each layer, its tensors' names in the checkpoint and their shapes."""

    def checkpoint_name(name: str) -> str:
        for ours, theirs in model.checkpoint_prefixes:
            if name.startswith(ours):
                return theirs + name.removeprefix(ours)
        return name

    return {
        layer: {checkpoint_name(name): shape for name, shape in layer.wanted(path).items()}
        for path, layer in model.named_modules()
        if isinstance(layer, WeightedLayer)
    }


def _random_tensor(device: torch.device, name: str, shape: Shape) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device=device).uniform_(-0.03, 0.03)


def _checked_reader(checkpoint: Checkpoint, model: Model, device: torch.device) -> Callable[[str, Shape], Tensor]:
    stored: dict[str, _Stored] = {}
    for source, rename in model.weight_sources:
        source.download(source.weight_files())
        stored |= {rename(name): entry for name, entry in _read_headers(source.weight_files()).items()}
    wanted = all_wanted(model)
    found = {name: stored[name] for name in wanted if name in stored}
    faults = {
        "missing": [name for name in wanted if name not in stored],
        "not used": [name for name in stored if name not in wanted and not is_skipped(model, name)],
        "of the wrong shape": [
            f"{name} {list(entry.shape)} instead of {list(wanted[name])}"
            for name, entry in found.items()
            if entry.shape != wanted[name]
        ],
        "not floating point": [
            f"{name} {entry.dtype}" for name, entry in found.items() if entry.dtype not in _FLOAT_TYPES
        ],
    }
    if report := "; ".join(f"{len(names)} {fault} ({_first_few(names)})" for fault, names in faults.items() if names):
        raise StartupError(f"The tensors in {checkpoint.folder} don't fit its config: {report}.")

    def read(name: str, shape: Shape) -> Tensor:
        # Opened each time: a mapping that stayed would hold the whole file in memory beside the packed weights.
        with safe_open(stored[name].file, "pt") as file:
            return file.get_tensor(stored[name].name).to(device)

    return read


def _read_headers(paths: list[Path]) -> dict[str, _Stored]:
    stored = {}
    for path in paths:
        try:
            with safe_open(path, "pt") as file:
                for name in file.offset_keys():
                    view = file.get_slice(name)
                    stored[name] = _Stored(path, name, tuple(view.get_shape()), view.get_dtype())
        except (OSError, SafetensorError) as error:
            raise StartupError(f"The weights in {path} can't be read: {error}") from error
    return stored


def _first_few(names: list[str]) -> str:
    return ", ".join(names[:4]) + (", ..." if len(names) > 4 else "")
