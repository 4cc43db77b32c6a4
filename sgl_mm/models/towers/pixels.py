"""From 8-bit pixels to a tower's input."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sgl_mm.backends.transfer import upload


class Normalizer:
    def __init__(self, mean: Sequence[float], std: Sequence[float], rescale: float = 1 / 255) -> None:
        means, deviations = torch.tensor([mean, std], device="cpu")[..., None, None]
        self._scale, self._shift = rescale / deviations, -means / deviations

    def __call__(self, pixels: Tensor) -> Tensor:
        """[..., 3, height, width]"""
        self._scale, self._shift = upload(self._scale, pixels.device), upload(self._shift, pixels.device)
        return pixels.float().mul_(self._scale).add_(self._shift)


def split_canvas(canvas: Tensor, size: int) -> list[Tensor]:
    """The squares of [channels, height, width], row by row."""
    return [tile for strip in canvas.split(size, 1) for tile in strip.split(size, 2)]


def cut_patches(pixels: Tensor, size: int) -> Tensor:
    """From [channels, height, width] to [rows, columns, channels * size * size], as a convolution reads them."""
    return pixels.unfold(1, size, size).unfold(2, size, size).movedim(0, 2).flatten(2)
