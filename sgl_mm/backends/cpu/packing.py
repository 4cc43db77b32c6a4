"""Weights in the form that the kernels read."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sgl_mm.backends.base import Activation, LinearSpec, LoraSpec
from sgl_mm.backends.cpu.library import Weight
from sgl_mm.backends.cpu.memory import WeightArena
from sgl_mm.backends.int4 import Int4Weight

_NIBBLES = 0  # as a `value_bytes`
ACTIVATION_CODES = (
    Activation.NONE,
    Activation.SILU,
    Activation.GELU,
    Activation.GELU_TANH,
    Activation.RELU,
    Activation.SIGMOID,
)


@dataclass(frozen=True, slots=True)
class PackedLinear:
    inputs: int
    outputs: int
    address: int  # of a `Weight`
    owned: tuple[Weight, Tensor, Tensor]  # keeps alive what the address leads to


@dataclass(frozen=True, slots=True)
class PackedLora:
    table: Tensor  # a row per adapter: an `Adapter` of kernels/api.h
    owned: list[PackedLinear]  # a down and an up matrix for each adapter that has them


class Packer:
    def __init__(self, kernels: ctypes.CDLL, storage_dtype: torch.dtype) -> None:
        self._kernels, self._storage_dtype, self._arena = kernels, storage_dtype, WeightArena()

    def linear(self, spec: LinearSpec, *, quantized: bool = False) -> PackedLinear:
        """`quantized` rounds to 8 bits, and leaves a 4-bit weight as it is."""
        weight, bias = spec.weight, None if spec.bias is None else spec.bias.float().contiguous()
        bias_address = None if bias is None else bias.data_ptr()
        if isinstance(weight, Int4Weight):
            num_groups = _checked_groups(weight)
            packed = self._allocate(spec, _NIBBLES, num_groups)
            parts = weight.codes, weight.scales.float(), weight.offsets(), weight.groups.int()
            dense = [part.contiguous() for part in parts]
            self._kernels.pack_nibbles(packed.address, *(part.data_ptr() for part in dense), bias_address)
            return packed
        is_bf16 = weight.dtype == torch.bfloat16  # which widens exactly, so it may always stay
        matrix = (weight if is_bf16 else weight.float()).contiguous()
        packed = self._allocate(spec, 1 if quantized else min(matrix.itemsize, self._storage_dtype.itemsize))
        self._kernels.pack_weight(packed.address, matrix.data_ptr(), is_bf16, bias_address)
        return packed

    def _allocate(self, spec: LinearSpec, value_bytes: int, num_groups: int = 0) -> PackedLinear:
        rows, inputs = spec.weight.shape
        header = Weight(
            inputs=inputs,
            outputs=rows // 2 if spec.gated else rows,
            value_bytes=value_bytes,
            gated=spec.gated,
            activation=ACTIVATION_CODES.index(spec.activation),
            scale=spec.scale,
            num_groups=num_groups,
        )
        address, sizes = ctypes.addressof(header), (ctypes.c_int64(), ctypes.c_int64())
        self._kernels.plan_weight(address, *map(ctypes.addressof, sizes))
        panels, terms = (self._arena.take(size.value) for size in sizes)
        header.panels, header.terms = panels.data_ptr(), terms.data_ptr()
        return PackedLinear(inputs, header.outputs, address, (header, panels, terms))

    def lora(self, adapters: Sequence[LoraSpec | None]) -> PackedLora:
        table, owned = torch.zeros(len(adapters), 3, dtype=torch.int64), list[PackedLinear]()
        for row, spec in zip(table, adapters, strict=True):
            if spec:
                down, up = self.linear(LinearSpec(spec.down)), self.linear(LinearSpec(spec.up, scale=spec.scale))
                row[:] = torch.tensor([down.address, up.address, down.outputs])
                owned += down, up
        return PackedLora(table, owned)


def _checked_groups(weight: Int4Weight) -> int:
    """Their number. The kernels trust the index and the shapes."""
    (rows, inputs), count, groups = weight.shape, weight.scales.shape[1], weight.groups
    fits = weight.codes.dtype == torch.uint8 and weight.scales.shape == (rows, count) and groups.shape == (inputs,)
    if not fits or groups.min() < 0 or groups.max() >= count:
        raise ValueError("a 4-bit weight needs a byte for each code, a group for each input, and each group's scales")
    return count
