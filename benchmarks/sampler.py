"""Generation on real prompts, beside transformers' batched `generate`, at temperature 1.

    python benchmarks/sampler.py DATA [--prompts 48] [--group-size 1] [--batch-sizes 48 16] [--continuous]

Completions end at a stop token, so the two sides sample different lengths, and the result is the ratio of
completion tokens per second. The prefill and preferent's startup check count, and loading does not.
`generate` gets its prompts sorted by length, and its fastest batch size counts.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from itertools import batched, islice
from typing import Any

import torch
from harness import MODEL
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from preferent.data.reader import read_dataset
from preferent.distributed.runtime import Runtime
from preferent.text.data.chat_renderer import ChatRenderer
from preferent.text.generation.backend import SamplingParams
from preferent.text.generation.factory import build_generation_backend
from preferent.text.model_source import ModelSource
from preferent.text.modeling.trainable_model import load_engine


def measure_throughput(name: str, generate: Callable[[], int]) -> float:
    """`generate` returns its number of completion tokens."""
    torch.manual_seed(0)
    start_time = time.perf_counter()
    token_count = generate()
    seconds = time.perf_counter() - start_time
    print(
        f"  {name}: {token_count:,} tokens in {seconds:.1f} s, {token_count / seconds:.0f} per second",
        flush=True,
    )
    return token_count / seconds


def generate_in_batches(model: Any, prompts: list[list[int]], batch_size: int) -> int:
    stop_ids, token_count = torch.tensor(model.generation_config.eos_token_id, device=model.device), 0
    for batch in batched(sorted(prompts, key=len), batch_size, strict=False):
        length = len(batch[-1])
        input_ids = torch.tensor([[-1] * (length - len(ids)) + ids for ids in batch], device=model.device)
        output_ids = model.generate(input_ids.clamp(min=0), attention_mask=(input_ids >= 0).long())
        is_stop = torch.isin(output_ids[:, length:], stop_ids).long()
        token_count += int((is_stop.cumsum(1) - is_stop == 0).sum())
    return token_count


def generate_continuously(model: Any, prompts: list[list[int]]) -> int:
    config = ContinuousBatchingConfig(num_blocks=128, max_batch_tokens=512)
    outputs = model.generate_batch(
        prompts, model.generation_config, continuous_batching_config=config, progress_bar=False
    )
    return sum(len(output.generated_tokens) for output in outputs.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--prompts", type=int, default=48)
    parser.add_argument("--skip", type=int, default=0, help="the number of rows before the first prompt")
    parser.add_argument("--group-size", type=int, default=1)
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[48, 16])
    parser.add_argument(
        "--continuous", action="store_true", help="time transformers' continuous batching too"
    )
    options = parser.parse_args()

    source, runtime = ModelSource(options.model), Runtime()
    renderer, device_config = ChatRenderer(source), runtime.device_config
    dataset = read_dataset(options.file, prompts_only=True)
    prompts = renderer.encode_prompts(list(islice(dataset, options.skip, options.skip + options.prompts)))
    print(f"{len(prompts)} prompts of {min(map(len, prompts))} to {max(map(len, prompts))} tokens")
    engine = load_engine(source, runtime, device_config.dtype)
    backend = build_generation_backend(engine, renderer, SamplingParams(options.new_tokens))
    plain_model = AutoModelForCausalLM.from_pretrained(options.model, dtype=device_config.dtype)
    plain_model.to(device_config.device).generation_config = GenerationConfig(
        do_sample=True,
        top_k=0,
        max_new_tokens=options.new_tokens,
        eos_token_id=sorted(backend.stop_token_ids),
        pad_token_id=0,
    )

    def generate_with_backend() -> int:
        groups = backend.generate(prompts, options.group_size)
        return sum(len(completion.token_ids) for group in groups for completion in group)

    rows = [ids.tolist() for ids in prompts for _ in range(options.group_size)]
    peers = {
        f"generate, batch size {size}": partial(generate_in_batches, plain_model, rows, size)
        for size in options.batch_sizes
    }
    if options.continuous:
        peers["continuous batching"] = partial(generate_continuously, plain_model, rows)
    throughput = measure_throughput("preferent", generate_with_backend)
    peer_throughput = max(measure_throughput(name, generate) for name, generate in peers.items())
    print(f"{throughput / peer_throughput:.2f}x the fastest")


if __name__ == "__main__":
    main()
