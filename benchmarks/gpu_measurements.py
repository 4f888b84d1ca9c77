"""The measurements of gpu.py. Each returns its seconds, and a note to print beside them."""

import json
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import numpy as np
import offline
import torch
import transformers
import trl
from datasets import Dataset
from harness import build_trl_grpo_config
from online import compute_hash_reward
from peft import LoraConfig
from random_inputs import read_prompts

import preferent
from preferent.data.reader import read_dataset
from preferent.distributed.runtime import Runtime
from preferent.text.data.chat_renderer import ChatRenderer
from preferent.text.data.prefix_tree import build_sequence
from preferent.text.generation.backend import SamplingParams
from preferent.text.generation.factory import build_generation_backend
from preferent.text.job import TextJob
from preferent.text.model_source import ModelSource
from preferent.text.modeling.trainable_model import load_engine

GROUP_SIZE = 8
DECODED_ROWS, DECODED_PROMPT_LENGTH = 128, 128
HAS_GPU = torch.cuda.is_available()
DTYPE = "bfloat16" if HAS_GPU else "float32"

Measurement = tuple[float, str]


class TrainingFinishedError(Exception):
    """Ends a run before its export, which TRL's side does not do either."""


def train_preferent(method: str, **options: Any) -> list[dict[str, float]]:
    """Return the entries of metrics.jsonl."""
    with tempfile.TemporaryDirectory() as out:
        with (
            suppress(TrainingFinishedError),
            patch.object(TextJob, "export_model", side_effect=TrainingFinishedError),
        ):
            getattr(preferent, method)(out=out, epochs=1, eval_fraction=0, **options)
        return [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]


def describe_steps(entries: list[dict[str, float]]) -> str:
    names = [name for name in ("loss", "grad_norm", "tokens_per_second", "mfu") if name in entries[-1]]
    medians = ", ".join(f"{name} {median(entry[name] for entry in entries):.3g}" for name in names)
    step_ends = [0, *(entry["seconds"] for entry in entries[:5])]
    return f"{medians}; first steps {' '.join(f'{end - start:.2f}' for start, end in pairwise(step_ends))} s"


def time_offline_preferent(method: str, data: str, batch: int, **options: Any) -> Measurement:
    """One epoch, with tokenizing and the reference pass."""
    entries = train_preferent(method, data=data, batch_size=batch, max_length=offline.MAX_LENGTH, **options)
    return entries[-1]["seconds"], describe_steps(entries)


def time_offline_trl(method: str, batch: int, **options: Any) -> Measurement:
    """One epoch, without tokenizing. A packed row holds about two rows, so a step takes half as many."""
    batch //= 2 if options.get("packing") else 1
    return offline.run_trl(method, batch=max(batch, options["micro"]), dtype=DTYPE, **options), ""


def time_grpo_preferent(data: str, batch: int, new_tokens: int, **options: Any) -> Measurement:
    """The median step after the first."""
    entries = train_preferent(
        "grpo",
        data=read_prompts(data),
        reward=compute_hash_reward,
        batch_size=batch,
        group_size=GROUP_SIZE,
        max_new_tokens=new_tokens,
        lr=1e-6,
        **options,
    )
    seconds = median(np.diff([entry["seconds"] for entry in entries]))
    return seconds, f"{entries[-1]['length']:.0f} tokens per completion, {describe_steps(entries)}"


def time_grpo_trl(
    model: str, data: str, batch: int, new_tokens: int, lora_rank: int, micro: int, **setting: Any
) -> Measurement:
    """The median step after the first."""
    step_ends = []

    class StepTimer(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            synchronize()
            step_ends.append(time.monotonic())

    with tempfile.TemporaryDirectory() as out:
        config = build_trl_grpo_config(
            out,
            batch,
            GROUP_SIZE,
            micro,
            DTYPE,
            use_cpu=not HAS_GPU,
            max_steps=2,
            max_completion_length=new_tokens,
            **setting,
        )
        adapter = LoraConfig(r=lora_rank, target_modules="all-linear", task_type="CAUSAL_LM")
        trl.GRPOTrainer(
            model,
            compute_hash_reward,
            config,
            Dataset.from_list(read_prompts(data)),
            callbacks=[StepTimer()],
            peft_config=adapter if lora_rank else None,
        ).train()
    return median(np.diff(step_ends)), ""


def time_decoding_preferent(model: str, new_tokens: int) -> Measurement:
    source, runtime = ModelSource(model), Runtime()
    engine = load_engine(source, runtime, runtime.device_config.dtype)
    backend = build_generation_backend(engine, ChatRenderer(source), SamplingParams(new_tokens))

    def generate(prompts: np.ndarray) -> int:
        return sum(len(group[0].token_ids) for group in backend.generate(list(prompts)))

    return _time_decoding(generate, generate)


def time_decoding_transformers(model: str, new_tokens: int) -> Measurement:
    language_model = transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=DTYPE, device_map="cuda" if HAS_GPU else "cpu"
    )

    def generate(prompts: np.ndarray, token_count: int = new_tokens) -> int:
        input_ids = torch.from_numpy(prompts).long().to(language_model.device)
        output_ids = language_model.generate(
            input_ids,
            attention_mask=torch.ones_like(input_ids),
            max_new_tokens=token_count,
            do_sample=True,
            top_k=0,
        )
        return int(output_ids[:, input_ids.shape[1] :].count_nonzero())

    return _time_decoding(lambda prompts: generate(prompts, 8), generate)


def _time_decoding(
    warm_up: Callable[[np.ndarray], int], generate: Callable[[np.ndarray], int]
) -> Measurement:
    """Each row has its own prompt, and the prefill counts."""
    prompts = np.random.default_rng(0).integers(5, 1024, (2, DECODED_ROWS, DECODED_PROMPT_LENGTH), np.int32)
    warm_up(prompts[0])
    synchronize()
    start_time = time.monotonic()
    token_count = generate(prompts[1])
    seconds = time.monotonic() - start_time
    return seconds, f"{token_count / seconds:,.0f} tokens/s"


def check_values(model: str, data: str) -> None:
    """Print how far the engine and plain transformers in bf16 are from plain transformers in fp32."""
    source, runtime = ModelSource(model), Runtime()
    renderer = ChatRenderer(source)
    sequences = [sequence for tree in renderer.build_trees(list(read_dataset(data))[:2]) for sequence in tree]

    def backpropagate(module: Any, compute_log_probs: Callable[[], torch.Tensor]) -> list[torch.Tensor]:
        layer = module.requires_grad_(False).base_model.layers[0].requires_grad_(True)
        log_probs = compute_log_probs()
        log_probs.mean().backward()
        gradients = torch.cat([weight.grad.flatten().float() for weight in layer.parameters()])
        return [log_probs.detach(), gradients]

    def run_plain(dtype: str) -> list[torch.Tensor]:
        device = runtime.device_config.device
        plain = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype, device_map=device)

        def score(sequence: Any) -> torch.Tensor:
            token_ids = torch.from_numpy(sequence.ids).long().to(device)
            log_probs = plain(token_ids[None]).logits[0, :-1].float().log_softmax(-1)
            return log_probs.gather(1, token_ids[1:, None])[sequence.scored[1:], 0]

        return backpropagate(plain, lambda: torch.cat(list(map(score, sequences))))

    expected, results = run_plain("float32"), {"transformers": run_plain(DTYPE)}
    engine = load_engine(source, runtime, runtime.device_config.dtype)
    results["preferent"] = backpropagate(engine.model, lambda: engine.compute_token_log_probs(sequences))
    for name, actual in results.items():
        errors = [(a - b).norm() / b.norm() for a, b in zip(actual, expected, strict=True)]
        print(f"{name} in {DTYPE}: relative error {errors[0]:.1e} in log-probs, {errors[1]:.1e} in gradients")

    prompt_ids = sequences[0].ids[: sequences[0].loss_start]
    (group,) = build_generation_backend(engine, renderer, SamplingParams(32)).generate([prompt_ids], 4)
    with torch.no_grad():
        scored = engine.compute_token_log_probs([build_sequence(prompt_ids, row.token_ids) for row in group])
    difference = np.abs(np.concatenate([row.log_probs for row in group]) - scored.cpu().numpy())
    print(f"Sampler and trainer log-probs differ by {difference.mean():.1e}, at most {difference.max():.1e}")


@contextmanager
def print_profile(row_count: int = 24) -> Iterator[None]:
    """Print the kernels that take the most time on the GPU, and their sum."""
    activity = torch.profiler.ProfilerActivity.CUDA if HAS_GPU else torch.profiler.ProfilerActivity.CPU
    with torch.profiler.profile(activities=[activity]) as profile:
        yield
    events = sorted(profile.key_averages(), key=lambda event: -event.self_device_time_total)
    total = sum(event.self_device_time_total for event in events)
    print(f"  {total / 1e6:.2f} s on the device")
    for event in events[:row_count]:
        microseconds = event.self_device_time_total
        fraction, mean = microseconds / max(total, 1), microseconds / event.count
        print(f"  {fraction:5.1%} {event.count:7} x {mean:8.1f} us  {event.key[:110]}")


def synchronize() -> None:
    if HAS_GPU:
        torch.cuda.synchronize()
