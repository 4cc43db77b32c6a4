"""Small checkpoints with random weights, written by transformers in the publishers' layouts."""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

GRID_TOKENS = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
SPECIAL_TOKENS = ["<|start|>", "<end_of_utterance>", "<image>", "<fake_token_around_image>", "<global-img>", "<|box|>"]
START, EOS, IMAGE, BOUNDARY, OVERVIEW, BOX = range(256, 262)
VOCAB_SIZE = 256 + len(SPECIAL_TOKENS) + len(GRID_TOKENS)
TILE, TILE_TOKENS = 32, 16

PARTS_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}:{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<end_of_utterance>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>{{ speaker | default('assistant') }}:{% endif %}"
)
STRING_TEMPLATE = (
    "{% for m in messages %}{{ bos_token + m.role + ':' + m.content | trim + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ bos_token }}assistant:{% endif %}"
)
TEXT_CONFIG = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "initializer_range": 0.15,
    "pad_token_id": None,
}


def write_tokenizer(folder, template):
    """A token per byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS + GRID_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<|start|>", "eos_token": "<end_of_utterance>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": EOS}))


def save(model, folder, dtype, **options):
    # Norms start as ones and biases as zeros, which would hide a mistake with either.
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    model.to(dtype).save_pretrained(folder, **options)


def write_llama(folder, dtype=torch.float32, max_shard_size="1GB", **config):
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT_CONFIG | config))
    save(model, folder, dtype, max_shard_size=max_shard_size)
    write_tokenizer(folder, STRING_TEMPLATE)
    return folder


def write_smolvlm(folder, tile=TILE, patch_size=4, scale_factor=2, head_dim=16):
    torch.manual_seed(0)
    vision = {
        "hidden_size": 2 * head_dim,
        "intermediate_size": 52,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "image_size": tile,
        "patch_size": patch_size,
    }
    config = transformers.Idefics3Config(
        text_config={"model_type": "llama", **TEXT_CONFIG},
        vision_config=vision,
        scale_factor=scale_factor,
        image_token_id=IMAGE,
        pad_token_id=None,
    )
    save(transformers.Idefics3ForConditionalGeneration(config), folder, torch.bfloat16)
    write_tokenizer(folder, PARTS_TEMPLATE)
    image = {
        "size": {"longest_edge": 3 * tile},
        "max_image_size": {"longest_edge": tile},
        "image_mean": [0.4, 0.5, 0.6],
        "image_std": [0.3, 0.5, 0.7],
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(image))
    return folder
