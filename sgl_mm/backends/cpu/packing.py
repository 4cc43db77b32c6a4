"""Weights in the form that the kernels read."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sgl_mm.backends.base import Activation, LinearSpec, LoraSpec
from sgl_mm.backends.cpu.library import Weight
from sgl_mm.backends.cpu.memory import WeightArena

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
        is_bf16 = spec.weight.dtype == torch.bfloat16  # which widens exactly, so it may always stay
        matrix = (spec.weight if is_bf16 else spec.weight.float()).contiguous()
        bias = None if spec.bias is None else spec.bias.float().contiguous()
        rows, inputs = matrix.shape
        header = Weight(
            inputs=inputs,
            outputs=rows // 2 if spec.gated else rows,
            value_bytes=1 if quantized else min(matrix.itemsize, self._storage_dtype.itemsize),
            gated=spec.gated,
            activation=ACTIVATION_CODES.index(spec.activation),
            scale=spec.scale,
        )
        address, sizes = ctypes.addressof(header), (ctypes.c_int64(), ctypes.c_int64())
        self._kernels.plan_weight(address, *map(ctypes.addressof, sizes))
        panels, terms = (self._arena.take(size.value) for size in sizes)
        header.panels, header.terms = panels.data_ptr(), terms.data_ptr()
        self._kernels.pack_weight(address, matrix.data_ptr(), is_bf16, None if bias is None else bias.data_ptr())
        return PackedLinear(inputs, header.outputs, address, (header, panels, terms))

    def lora(self, adapters: Sequence[LoraSpec | None]) -> PackedLora:
        table, owned = torch.zeros(len(adapters), 3, dtype=torch.int64), list[PackedLinear]()
        for row, spec in zip(table, adapters, strict=True):
            if spec:
                down, up = self.linear(LinearSpec(spec.down)), self.linear(LinearSpec(spec.up, scale=spec.scale))
                row[:] = torch.tensor([down.address, up.address, down.outputs])
                owned += down, up
        return PackedLora(table, owned)
