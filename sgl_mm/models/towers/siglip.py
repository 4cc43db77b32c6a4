"""The SigLIP vision tower, for images of any shape: each is a sequence of its own."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from sgl_mm.backends.base import Activation, Backend, bounds_of
from sgl_mm.configs import SiglipConfig
from sgl_mm.layers.attention import EncoderAttention
from sgl_mm.layers.embedding import Embedding
from sgl_mm.layers.linear import Linear
from sgl_mm.layers.mlp import MLP
from sgl_mm.layers.norm import LayerNorm


class SiglipEmbeddings(nn.Module):
    def __init__(self, backend: Backend, config: SiglipConfig) -> None:
        super().__init__()
        self.patch_size, self.side = config.patch_size, config.image_size // config.patch_size
        self.patch_embedding = Linear(backend, (3, self.patch_size, self.patch_size), config.hidden_size, bias=True)
        self.position_embedding = Embedding(backend, self.side**2, config.hidden_size)

    def forward(self, pixels: Tensor) -> Tensor:
        size = self.patch_size
        patches = pixels.unfold(1, size, size).unfold(2, size, size).movedim(0, 2)  # [rows, columns, 3, size, size]
        rows, columns = patches.shape[:2]
        positions = self._buckets(rows)[:, None] * self.side + self._buckets(columns)
        return self.patch_embedding(patches.reshape(rows * columns, -1), self.position_embedding(positions.flatten()))

    def _buckets(self, count: int) -> Tensor:
        """The table's row or column for each patch along a side.

        This is i * side // count, but in float32 as the publisher has it, which differs at some sizes.
        """
        fractions = torch.arange(count, dtype=torch.float32) * (1.0 / torch.tensor(count))
        return torch.bucketize(fractions, torch.arange(1 / self.side, 1.0, 1 / self.side), right=True)


class SiglipLayer(nn.Module):
    def __init__(self, backend: Backend, config: SiglipConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.layer_norm1 = LayerNorm(backend, width, config.layer_norm_eps)
        self.self_attn = EncoderAttention(backend, width, config.num_attention_heads)
        self.layer_norm2 = LayerNorm(backend, width, config.layer_norm_eps)
        self.mlp = MLP(backend, width, config.intermediate_size, Activation(config.hidden_act))

    def forward(self, x: Tensor, bounds: Tensor) -> Tensor:
        x = self.self_attn(self.layer_norm1(x), x, bounds)
        return self.mlp(self.layer_norm2(x), x)


class SiglipTower(nn.Module):
    def __init__(self, backend: Backend, config: SiglipConfig) -> None:
        super().__init__()
        self.embeddings = SiglipEmbeddings(backend, config)
        self.layers = nn.ModuleList(SiglipLayer(backend, config) for _ in range(config.num_hidden_layers))
        self.post_layernorm = LayerNorm(backend, config.hidden_size, config.layer_norm_eps)

    def forward(self, images: Sequence[Tensor]) -> Tensor:
        """From normalised [3, height, width] images to a row per patch, the images end to end."""
        sequences = [self.embeddings(image) for image in images]
        bounds = bounds_of(map(len, sequences))
        x = torch.cat(sequences)
        for layer in self.layers:
            x = layer(x, bounds)
        return self.post_layernorm(x)
