"""Whisper's audio encoder, for spectrograms of any length up to its window."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from sgl_mm.backends.base import Activation, Backend, PagedLayout, bounds_of
from sgl_mm.configs import WhisperConfig
from sgl_mm.layers.attention import EncoderAttention
from sgl_mm.layers.embedding import Embedding
from sgl_mm.layers.linear import Linear
from sgl_mm.layers.norm import LayerNorm

NORM_EPS = 1e-5
Mask = Sequence[tuple[int, int]]  # for each run of a clip's rows: their number, and how many of its first rows they see


class WhisperBlock(nn.Module):
    """What encoder and decoder layers share: the norm before self-attention, and the feed-forward half."""

    def __init__(self, backend: Backend, config: WhisperConfig, hidden: int) -> None:
        super().__init__()
        self.self_attn_layer_norm = LayerNorm(backend, config.d_model, NORM_EPS)
        self.final_layer_norm = LayerNorm(backend, config.d_model, NORM_EPS)
        self.fc1 = Linear(backend, config.d_model, hidden, bias=True, activation=Activation(config.activation_function))
        self.fc2 = Linear(backend, hidden, config.d_model, bias=True)

    def feed_forward(self, x: Tensor, adapters: Tensor | None = None) -> Tensor:
        return self.fc2(self.fc1(self.final_layer_norm.fused(x), None, adapters), x, adapters)


class WhisperEncoderLayer(WhisperBlock):
    def __init__(self, backend: Backend, config: WhisperConfig) -> None:
        super().__init__(backend, config, config.encoder_ffn_dim)
        self.self_attn = EncoderAttention(
            backend, config.d_model, config.encoder_attention_heads, bias=("q_proj", "v_proj")
        )

    def forward(self, x: Tensor, sequences: Tensor | PagedLayout) -> Tensor:
        return self.feed_forward(self.self_attn(self.self_attn_layer_norm.fused(x), x, sequences))


class WhisperTower(nn.Module):
    def __init__(self, backend: Backend, config: WhisperConfig) -> None:
        super().__init__()
        width = config.d_model
        self.conv1 = Linear(backend, (config.num_mel_bins, 3), width, bias=True, activation=Activation.GELU)
        self.conv2 = Linear(backend, (width, 3), width, bias=True, activation=Activation.GELU)
        self.embed_positions = Embedding(config.max_source_positions, width)
        self.layers = nn.ModuleList(WhisperEncoderLayer(backend, config) for _ in range(config.encoder_layers))
        self.layer_norm = LayerNorm(backend, width, NORM_EPS)

    def forward(self, mels: Sequence[Tensor], masks: Sequence[Mask] | None = None) -> Sequence[Tensor]:
        """From each [frames, bins] to a row per two frames."""
        clips = [self._embed(mel) for mel in mels]
        lengths = [len(clip) for clip in clips]
        bounds = bounds_of(lengths)
        sequences: Tensor | PagedLayout = bounds
        if masks:
            sequences = PagedLayout.of_runs(
                (queries, start + torch.arange(keys))
                for start, mask in zip(bounds, masks, strict=False)
                for queries, keys in mask
            )
        x = torch.cat(clips)
        for layer in self.layers:
            x = layer(x, sequences)
        return self.layer_norm(x, wide=True).split(lengths)

    def _embed(self, mel: Tensor) -> Tensor:
        windows = _windows_of_three(self.conv1(_windows_of_three(mel, stride=1)), stride=2)
        return self.conv2(windows, self.embed_positions(torch.arange(len(windows))))


def _windows_of_three(x: Tensor, stride: int) -> Tensor:
    """Makes a convolution over time a linear layer."""
    return functional.pad(x, (0, 0, 1, 1)).unfold(0, 3, stride).flatten(1)
