"""Random-weight models with Qwen2.5's shapes, and rows of random words, for hosts without downloads."""

import json
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

SHAPE_FIELDS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
SHAPES = {
    "tiny": (64, 128, 2, 4, 2, 1024),
    "0.5B": (896, 4864, 24, 14, 2, 151_936),
    "7B": (3584, 18944, 28, 28, 4, 152_064),
    "8B": (4096, 14336, 32, 32, 8, 128_256),  # Llama 3.1's
}
# The median number of tokens in a prompt and in a completion.
LENGTHS = {"short": (100, 35), "long": (150, 300)}

_SPECIAL_TOKENS = ["<pad>", "<end>", "<system>", "<user>", "<assistant>"]
_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def save_random_model(directory: Path, shape: str, device: str) -> None:
    token_ids = range(len(_SPECIAL_TOKENS), SHAPES[shape][-1])
    words = [*_SPECIAL_TOKENS, *(f"w{token_id}" for token_id in token_ids)]
    backend = Tokenizer(models.WordLevel({word: token_id for token_id, word in enumerate(words)}, "<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(_SPECIAL_TOKENS)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=_TEMPLATE, pad_token="<pad>", eos_token="<end>"
    ).save_pretrained(directory)
    config = transformers.LlamaConfig(
        **dict(zip(SHAPE_FIELDS, SHAPES[shape], strict=True)),
        max_position_embeddings=32_768,
        tie_word_embeddings=shape == "0.5B",
        pad_token_id=0,
        eos_token_id=1,
    )
    torch.manual_seed(0)
    with torch.device(device):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(directory)


def save_random_pairs(path: Path, shape: str, row_count: int, lengths: str, seed: int) -> str:
    """Write preference pairs whose lengths are log-normal, up to 500 tokens for each turn."""
    rng = np.random.default_rng(seed)

    def make_turn(role: str, median_length: int) -> list[dict[str, str]]:
        length = int(np.clip(median_length * rng.lognormal(0, 0.6), 1, 500))
        token_ids = rng.integers(len(_SPECIAL_TOKENS), SHAPES[shape][-1], length)
        return [{"role": role, "content": " ".join(f"w{token_id}" for token_id in token_ids)}]

    prompt_length, completion_length = LENGTHS[lengths]
    rows = (
        {"prompt": make_turn("user", prompt_length)}
        | {side: make_turn("assistant", completion_length) for side in ("chosen", "rejected")}
        for _ in range(row_count)
    )
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_prompts(path: str) -> list[dict[str, object]]:
    return [{"prompt": json.loads(line)["prompt"]} for line in Path(path).read_text().splitlines()]
