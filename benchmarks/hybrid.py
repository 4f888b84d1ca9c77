"""DPO and GRPO beside TRL on a hybrid: a random-weight Qwen3.5 of 150M parameters.

    python benchmarks/hybrid.py dpo HH.jsonl.gz [options of offline.py]
    python benchmarks/hybrid.py grpo GSM8K.jsonl [options of online.py]

The shape is Qwen3.5-0.8B's at half its width: 18 gated DeltaNet layers and 6 attention layers. It has
SmolLM2's tokenizer, since Qwen3.5's 248,000 embeddings would be most of the model at this size.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import MODEL

SHAPE = {
    "hidden_size": 512,
    "intermediate_size": 1792,
    "num_hidden_layers": 24,
    "full_attention_interval": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "tie_word_embeddings": True,
}
# transformers' continuous batching rejects linear attention layers.
COMMANDS = {"dpo": ["offline.py", "--methods", "dpo"], "grpo": ["online.py", "--no-continuous-batching"]}


def save_random_model(directory: str) -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3_5TextConfig

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.save_pretrained(directory)
    token_ids = {name: getattr(tokenizer, name) for name in ("eos_token_id", "pad_token_id")}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        Qwen3_5TextConfig(vocab_size=len(tokenizer), **token_ids, **SHAPE)
    )
    model.save_pretrained(directory)
    print(f"{type(model).__name__}, {model.num_parameters():,} parameters", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=list(COMMANDS))
    parser.add_argument("file")
    options, other_arguments = parser.parse_known_args()
    script_name, *script_arguments = COMMANDS[options.method]
    with tempfile.TemporaryDirectory() as directory:
        save_random_model(directory)
        command = [
            sys.executable,
            str(Path(__file__).with_name(script_name)),
            options.file,
            "--model",
            directory,
        ]
        subprocess.run([*command, *script_arguments, *other_arguments], check=True)


if __name__ == "__main__":
    main()
