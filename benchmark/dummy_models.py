"""Configs of real size with a tokenizer of bytes, for `--load-format dummy`. They need no download."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

Json = dict[str, Any]
_MARKS = ["<image>", "<fake_token_around_image>", "<global-img>"]
_MARKS += [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
_MARKS.append("<|audio|>")
IMAGE_TOKEN = 256
_TEMPLATE = (
    "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}{% endfor %}"
)


def _transformer(width: int, hidden: int, layers: int, heads: int, **others: Any) -> Json:
    sizes = {
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
    }
    return sizes | others


def _decoder(width: int, hidden: int, layers: int, heads: int, kv_heads: int, vocabulary: int) -> Json:
    others = {"num_key_value_heads": kv_heads, "vocab_size": vocabulary, "max_position_embeddings": 8192}
    return _transformer(width, hidden, layers, heads, model_type="llama", pad_token_id=None, **others)


_SMALL_DECODER = _decoder(64, 96, 1, 2, 1, 300)


def write_text_model(folder: Path, *, small: bool) -> Json:
    """Of the size of Llama 3.1 8B."""
    decoder = _SMALL_DECODER if small else _decoder(4096, 14336, 32, 32, 8, 128256)
    return _write(folder, {"architectures": ["LlamaForCausalLM"], **decoder})


def write_vision_model(folder: Path, *, small: bool) -> Json:
    """Of the size of SmolVLM 2.2B."""
    tile = 48 if small else 384
    tower = _transformer(32, 48, 1, 2) if small else _transformer(1152, 4304, 27, 16)
    config = {
        "architectures": ["Idefics3ForConditionalGeneration"],
        "text_config": _SMALL_DECODER if small else _decoder(2048, 8192, 24, 32, 32, 49155),
        "vision_config": {**tower, "image_size": tile, "patch_size": 14},
        "scale_factor": 3,
        "image_token_id": IMAGE_TOKEN,
        "pad_token_id": None,
    }
    sizes = {"size": {"longest_edge": 4 * tile}, "max_image_size": {"longest_edge": tile}}
    return _write(folder, config, preprocessor_config=sizes)


def write_audio_model(folder: Path) -> Json:
    """A small Ultravox."""
    tower = {"d_model": 32, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 48}
    config = {
        "architectures": ["UltravoxModel"],
        "text_config": _SMALL_DECODER,
        "audio_config": tower,
        "hidden_size": 48,
    }
    return _write(folder, config)


def _write(folder: Path, config: Json, **others: Json) -> Json:
    folder.mkdir()
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(_MARKS)
    tokenizer.save(str(folder / "tokenizer.json"))
    for name, contents in {"config": config, "tokenizer_config": {"chat_template": _TEMPLATE}, **others}.items():
        (folder / f"{name}.json").write_text(json.dumps(contents))
    return config
