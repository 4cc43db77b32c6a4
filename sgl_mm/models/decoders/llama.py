"""The Llama decoder: pre-norm blocks of grouped-query attention and a gated MLP."""

from torch import Tensor, nn

from sgl_mm.backends.base import Activation, Backend
from sgl_mm.configs import LlamaConfig
from sgl_mm.layers.attention import AttentionContext, PagedAttention
from sgl_mm.layers.embedding import Embedding
from sgl_mm.layers.linear import Linear
from sgl_mm.layers.mlp import GatedMLP
from sgl_mm.layers.norm import RMSNorm
from sgl_mm.layers.rotary import Rotary
from sgl_mm.models.base import Decoder, DecoderShape


class LlamaLayer(nn.Module):
    def __init__(self, backend: Backend, config: LlamaConfig, index: int) -> None:
        super().__init__()
        width, heads = config.hidden_size, config.num_attention_heads
        self.input_layernorm = RMSNorm(backend, width, config.rms_norm_eps)
        q_width, kv_width, bias = heads * config.head_size, config.kv_heads * config.head_size, config.attention_bias
        self.self_attn = PagedAttention(
            index,
            Linear(backend, width, {"q_proj": q_width, "k_proj": kv_width, "v_proj": kv_width}, bias=bias),
            Linear(backend, q_width, width, bias=bias, scale=config.residual_multiplier),
            config.attention_scale,
        )
        self.post_attention_layernorm = RMSNorm(backend, width, config.rms_norm_eps)
        activation = Activation(config.hidden_act)
        self.mlp = GatedMLP(
            backend, width, config.intermediate_size, activation, bias=config.mlp_bias, scale=config.residual_multiplier
        )

    def forward(self, x: Tensor, context: AttentionContext) -> Tensor:
        x = self.self_attn(self.input_layernorm(x), x, context)
        return self.mlp(self.post_attention_layernorm(x), x, context.adapters)


class LlamaDecoder(Decoder):
    def __init__(self, backend: Backend, config: LlamaConfig, *, tied: bool) -> None:
        super().__init__()
        width, vocab_size = config.hidden_size, config.vocab_size
        self.backend, self.embedding_multiplier = backend, config.embedding_multiplier
        self.shape = DecoderShape(
            config.num_hidden_layers,
            config.kv_heads,
            config.head_size,
            width,
            vocab_size,
            config.max_position_embeddings,
        )
        self.embed_tokens = Embedding(backend, vocab_size, width)
        self.rotary = Rotary(config.head_size, config.rope)
        self.layers = nn.ModuleList(LlamaLayer(backend, config, index) for index in range(config.num_hidden_layers))
        self.norm = RMSNorm(backend, width, config.rms_norm_eps)
        self.lm_head = Linear(
            backend,
            width,
            vocab_size,
            scale=1 / config.logits_scaling,
            tied_to="decoder.embed_tokens" if tied else None,
        )

    def position(self, embeddings: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        return embeddings * self.embedding_multiplier, self.rotary(positions)

    def forward(self, embeddings: Tensor, context: AttentionContext, logit_rows: Tensor) -> Tensor:
        x = embeddings
        for layer in self.layers:
            x = layer(x, context)
        return self.lm_head(self.norm(self.backend.take_rows(x, logit_rows)), wide=True)
