"""Rotary position angles. A step computes them once, for all layers."""

import math

import torch
from torch import Tensor, nn

from sgl_mm.configs import RopeConfig


class Rotary(nn.Module):
    def __init__(self, dim: int, config: RopeConfig) -> None:
        super().__init__()
        frequencies = 1.0 / config.rope_theta ** (torch.arange(0, dim, 2, device="cpu").float() / dim)
        if config.rope_type == "linear":
            frequencies = frequencies / config.factor
        elif config.rope_type == "llama3":
            # Slow frequencies are stretched by the factor, fast ones are kept, and those between blend.
            turns = config.original_max_position_embeddings * frequencies / (2 * math.pi)
            kept = ((turns - config.low_freq_factor) / (config.high_freq_factor - config.low_freq_factor)).clamp(0, 1)
            frequencies = torch.lerp(frequencies / config.factor, frequencies, kept)
        self.frequencies = frequencies

    def forward(self, positions: Tensor) -> Tensor:
        """A row per position: its cosines, then its sines."""
        angles = positions[:, None].float() * self.frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=1)
