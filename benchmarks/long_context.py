"""Peak memory of one SFT step on one long row, beside a plain transformers step with AdamW.

    python benchmarks/long_context.py [--tokens 32000] [--models llama qwen3_5_text] [--no-peer]

Each figure is the process's peak resident memory, minus its resident memory after the imports. The vocabulary
is small, so that the logits, which transformers holds whole and preferent does not, decide nothing.
"""

import argparse
import json
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from harness import report_result, run_worker
from random_inputs import SHAPES, save_random_model

VOCAB_SIZE = SHAPES["tiny"][-1]
DECODER = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 2, "num_key_value_heads": 1}
DECODER |= {"head_dim": 32, "num_hidden_layers": 2, "max_position_embeddings": 2**17}
SETTINGS: dict[str, dict[str, Any]] = {
    "llama": DECODER,
    "qwen3_5_text": DECODER
    | {"num_hidden_layers": 4, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [2, 1, 1]}},
    "gemma4_text": DECODER
    | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 512, "global_head_dim": 32}
    | {"vocab_size_per_layer_input": VOCAB_SIZE, "hidden_size_per_layer_input": 16},
    "bloom": {"hidden_size": 128, "n_layer": 2, "n_head": 2},  # The padded path, with eager attention.
}


def read_memory_gib(field: str) -> float:
    match = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert match
    return int(match[1]) / 2**20


def save_model(directory: str, model_type: str) -> None:
    save_random_model(Path(directory), "tiny", "cpu")  # For its tokenizer.
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=VOCAB_SIZE, pad_token_id=0, eos_token_id=1, **SETTINGS[model_type]
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(directory)


def run_step(model: str, token_count: int, is_peer: bool) -> None:
    import preferent
    import preferent.text.sft

    model_class = getattr(transformers, transformers.AutoConfig.from_pretrained(model).architectures[0])
    token_ids = np.random.default_rng(0).integers(5, VOCAB_SIZE, token_count)
    baseline_gib = read_memory_gib("VmRSS")
    if is_peer:
        plain_model = model_class.from_pretrained(model).train()
        optimizer, input_ids = torch.optim.AdamW(plain_model.parameters()), torch.from_numpy(token_ids)[None]
        plain_model(input_ids=input_ids, labels=input_ids, use_cache=False).loss.backward()
        optimizer.step()
    else:
        # The chat template adds four tokens, and the prompt is one.
        completion = " ".join(f"w{token_id}" for token_id in token_ids[5:])
        row = {
            "prompt": [{"role": "user", "content": "w5"}],
            "completion": [{"role": "assistant", "content": completion}],
        }
        with tempfile.TemporaryDirectory() as out:
            options = {"max_length": token_count, "max_steps": 1, "eval_fraction": 0, "precision": "fp32"}
            preferent.sft(model=model, data=[row], out=out, **options)
    report_result(step_gib=read_memory_gib("VmHWM") - baseline_gib)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[32_000])
    parser.add_argument("--models", nargs="+", choices=list(SETTINGS), default=["llama", "qwen3_5_text"])
    parser.add_argument("--no-peer", action="store_true", help="for models whose plain step would not fit")
    options = parser.parse_args()
    for model_type in options.models:
        with tempfile.TemporaryDirectory() as directory:
            save_model(directory, model_type)
            for token_count in options.tokens:
                task = {"model": directory, "token_count": token_count}
                step_gib = run_worker(__file__, is_peer=False, **task)["step_gib"]
                line = f"{model_type}, {token_count:,} tokens: {step_gib:.2f} GiB"
                if not options.no_peer:
                    peer_gib = run_worker(__file__, is_peer=True, **task)["step_gib"]
                    line += f" against {peer_gib:.2f}, {step_gib / peer_gib:.2f} times transformers"
                print(line, flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--worker"]:
        run_step(**json.loads(sys.argv[2]))
    else:
        main()
