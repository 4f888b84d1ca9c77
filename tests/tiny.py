"""Tiny random models, a tokenizer and data, built at test time."""

import json
import random

import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
WORDS = ["red", "green", "blue", "cat", "dog", "bird", "runs", "sleeps", "sings", "today", "often", "never"]

_SHAPE = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_DECODER = _SHAPE | {"num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 2048}
ARCHITECTURES = {
    "llama": _DECODER | {"attention_dropout": 0.3},
    "qwen3": _DECODER | {"tie_word_embeddings": True},
    "gemma2": _DECODER | {"sliding_window": 5, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3_text": _DECODER | {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256},
    "mixtral": _DECODER | {"num_local_experts": 4, "sliding_window": 7},
    "gpt_oss": _DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 5},
    "granite": _DECODER | {"logits_scaling": 4.0},
    "phi": _SHAPE,
    "lfm2": _DECODER | {"layer_types": ["conv", "full_attention"]},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "bert": _SHAPE | {"max_position_embeddings": 128},
}
UNPACKABLE = ["bloom"]
PACKABLE = [name for name in ARCHITECTURES if name not in [*UNPACKABLE, "bert"]]


def build_tokenizer(template=CHATML, wrap=None, **special):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    special_tokens = ["<|pad|>", "<|bos|>", "<|eos|>", "<|start|>", "<|end|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        special_tokens=special_tokens, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([*WORDS, " ".join(["", *WORDS]), "user\nassistant\n\n please no"], trainer)
    if wrap:
        wrapping_tokens = [
            (token, special_tokens.index(token)) for token in wrap.split() if token in special_tokens
        ]
        backend.post_processor = processors.TemplateProcessing(single=wrap, special_tokens=wrapping_tokens)
    special = {"eos_token": "<|eos|>", "pad_token": "<|eos|>"} | special
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **special)


def save_model(
    directory, architecture="llama", tokenizer=None, dtype=torch.float32, classes=None, **settings
):
    if architecture == "bert":
        tokenizer = build_tokenizer(None, "<|bos|> $A <|eos|>", pad_token="<|pad|>")
    tokenizer = tokenizer or build_tokenizer()
    tokens = {
        "vocab_size": len(tokenizer),
        "eos_token_id": 2,
        "bos_token_id": 1,
        "pad_token_id": tokenizer.pad_token_id,
    }
    options = ARCHITECTURES[architecture] | tokens | {"initializer_range": 0.15} | settings
    config = transformers.AutoConfig.for_model(architecture, **options)
    model_class = (
        transformers.AutoModelForMaskedLM if architecture == "bert" else transformers.AutoModelForCausalLM
    )
    if classes:
        config.id2label, model_class = (
            dict(enumerate(classes)),
            transformers.AutoModelForSequenceClassification,
        )
        config.label2id = {name: index for index, name in enumerate(classes)}
    torch.manual_seed(0)
    model = model_class.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.1 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


def make_user_message(text):
    return {"role": "user", "content": text}


def make_assistant_message(text):
    return {"role": "assistant", "content": text}


def make_pairs(count, seed=0):
    """The chosen completion starts with "please", and length does not predict the label."""
    rng = random.Random(seed)

    def make_phrase(min_words, max_words):
        return " ".join(rng.choices(WORDS, k=rng.randint(min_words, max_words)))

    return [
        {
            "prompt": [make_user_message(make_phrase(4, 9))],
            "chosen": [make_assistant_message("please " + make_phrase(1, 6))],
            "rejected": [make_assistant_message("no way " + make_phrase(1, 6))],
        }
        for _ in range(count)
    ]


def make_rated_rows(count):
    sides = ("chosen", "rejected")
    return [
        {"prompt": row["prompt"], "completion": row[sides[index % 2]], "label": index % 2 == 0}
        for index, row in enumerate(make_pairs(count))
    ]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def read_metric(run, name="loss"):
    return [entry[name] for entry in read_rows(run / "metrics.jsonl")]


def load_weights(run):
    (path,) = (run / "model").glob("*.safetensors")
    return load_file(path)


def assert_same_run(first, second):
    assert read_metric(first) == read_metric(second)
    torch.testing.assert_close(load_weights(first), load_weights(second), rtol=0, atol=0)


def read_summary(run):
    return json.loads((run / "summary.json").read_text())


def score_lowercase_fraction(completions):
    """A reward that varies between a random model's completions: the fraction of lowercase letters."""
    return [sum("a" <= letter <= "z" for letter in text) / max(len(text), 1) for text in completions]
