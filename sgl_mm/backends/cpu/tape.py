"""Records a step's kernel calls, so that later steps of its shape cost one native call and no Python."""

import ctypes
import struct
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sgl_mm.backends.cpu.library import SIGNATURES


class BufferPool:
    """Memory for recorded steps' activations. It is never freed, and all tapes share it: one runs at a time."""

    def __init__(self) -> None:
        self._free: defaultdict[int, list[Tensor]] = defaultdict(list)

    def empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        nbytes = torch.Size(shape).numel() * dtype.itemsize
        free = self._free[nbytes.bit_length()]
        buffer = free.pop() if free else torch.empty(1 << nbytes.bit_length(), dtype=torch.uint8)
        # The array lives exactly as long as the tensor and its views do.
        lease = buffer.numpy()[:nbytes]
        weakref.finalize(lease, free.append, buffer)
        return torch.from_numpy(lease).view(dtype).view(shape)


@dataclass(frozen=True)
class Tape:
    words: np.ndarray
    input_places: np.ndarray  # the words that point at an input
    input_numbers: np.ndarray  # and at which
    output: Tensor

    def replay(self, kernels: ctypes.CDLL, inputs: Sequence[Tensor]) -> Tensor:
        self.words[self.input_places] = np.array([tensor.data_ptr() for tensor in inputs])[self.input_numbers]
        kernels.replay(self.words.ctypes.data, len(self.words))
        return self.output


class Recorder:
    """Stands in for the library, and passes each call on."""

    def __init__(self, kernels: ctypes.CDLL, inputs: Sequence[Tensor]) -> None:
        self.is_complete = True  # until a torch op takes part, which a replay would leave out
        self._kernels = kernels
        self._inputs = {tensor.data_ptr(): number for number, tensor in enumerate(inputs)}
        if len(self._inputs) < len(inputs):
            self.is_complete = False  # next time they may be apart
        self._words: list[int] = []
        self._uses: dict[int, int] = {}

    def __getattr__(self, name: str) -> Callable[..., None]:
        def call(*arguments: Any) -> None:
            self._words.append(list(SIGNATURES).index(name))
            for kind, value in zip(SIGNATURES[name], arguments, strict=True):
                if kind == "p" and value in self._inputs:
                    self._uses[len(self._words)] = self._inputs[value]
                self._words.append(int.from_bytes(struct.pack("<f", value), "little") if kind == "f" else value or 0)
            getattr(self._kernels, name)(*arguments)

        return call

    def tape(self, output: Tensor) -> Tape:
        # An alias that holds no lease, or each tape would keep logits of its own.
        memory = (ctypes.c_char * output.nbytes).from_address(output.data_ptr())
        alias = torch.frombuffer(memory, dtype=output.dtype).view(output.shape)
        places, numbers = (np.array(list(side), np.int64) for side in (self._uses, self._uses.values()))
        return Tape(np.array(self._words, np.int64), places, numbers, alias)
