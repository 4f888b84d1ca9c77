"""On-policy distillation beside SFT on the teacher's samples, in the same wall-clock time.

    python benchmarks/distillation.py DATA DIRECTORY [--steps 30]

SFT's time includes the teacher's sampling, and a pilot run sets its number of prompts. Each student is then
measured on the same held-out prompts, in both directions: the reverse KL is what `distill` minimizes, and the
forward KL is what SFT minimizes.
"""

import argparse
import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness import MODEL

import preferent
from preferent.common.statistics import estimate_mean
from preferent.data.reader import read_dataset
from preferent.runs.summary import format_estimate
from preferent.text.data.tokenized_dataset import extract_prompt
from preferent.text.distill import Distill
from preferent.text.model_source import ModelSource
from preferent.text.modeling.engine import Engine, count_completion_tokens
from preferent.text.modeling.trainable_model import load_engine


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a few thousand prompts, such as GSM8K's train.jsonl")
    parser.add_argument("directory", type=Path, help="a new directory for the runs")
    parser.add_argument("--student", default=MODEL)
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--max-new-tokens", type=int, default=96)
    parser.add_argument("--held-out-count", type=int, default=64)
    parser.add_argument("--pilot-count", type=int, default=64)
    parser.add_argument("--sft-epochs", type=int, nargs="+", default=[1, 3])
    return parser.parse_args()


def read_prompts(data: str) -> list[dict[str, Any]]:
    """Return the distinct prompts as conversations, in a fixed random order."""
    prompts = {json.dumps(extract_prompt(example)) for example in read_dataset(data, prompts_only=True)}
    return [
        {"prompt": [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt}
        for prompt in map(json.loads, np.random.default_rng(0).permutation(sorted(prompts)))
    ]


def measure_seconds(function: Callable[[], Any]) -> float:
    start_time = time.monotonic()
    function()
    return time.monotonic() - start_time


def train_on_teacher_samples(
    arguments: argparse.Namespace, prompts: list[dict[str, Any]], epochs: int, run_directory: Path
) -> None:
    samples_path = preferent.sample(
        model=arguments.teacher,
        data=prompts,
        max_new_tokens=arguments.max_new_tokens,
        out=run_directory.with_suffix(".jsonl"),
    )
    preferent.sft(
        model=arguments.student, data=samples_path, epochs=epochs, eval_fraction=0, out=run_directory
    )


@torch.no_grad()
def print_results(job: Distill, teacher: str, seconds_by_run: dict[Path, float]) -> None:
    rows, dtype = job.dataset.get_held_out_rows(), job.runtime.device_config.dtype
    engine = load_engine(ModelSource(teacher), job.runtime, dtype)
    trees = [group.build_tree() for group in job.collector(engine, job.dataset.eval_data, rows, 1, [1])]

    def compute_mean_log_probs(engine: Engine) -> np.ndarray:
        log_probs = np.concatenate(job.work.map_completions(engine, engine.log_probabilities, trees))
        return log_probs / count_completion_tokens(trees)

    teacher_log_probs = compute_mean_log_probs(engine)
    print("| student | seconds | reverse KL per token | forward KL per token |\n|---|---|---|---|")
    for run_directory, seconds in {None: 0.0, **seconds_by_run}.items():
        engine = load_engine(ModelSource(run_directory) if run_directory else job.source, job.runtime, dtype)
        groups = job.add_teacher_kl(engine, job.collector(engine, job.dataset.eval_data, rows, 2, [0]))
        reverse_kl = estimate_mean([group.scores["teacher_kl"].mean() for group in groups])
        forward_kl = estimate_mean(teacher_log_probs - compute_mean_log_probs(engine))
        name = run_directory.name if run_directory else "initial"
        print(
            f"| {name} | {seconds:.0f} | {format_estimate(*reverse_kl)} | {format_estimate(*forward_kl)} |",
            flush=True,
        )


def main() -> None:
    arguments = parse_arguments()
    arguments.directory.mkdir(parents=True)  # A resumed run would look faster than it is.
    prompts = read_prompts(arguments.data)
    held_out, prompts = prompts[: arguments.held_out_count], prompts[arguments.held_out_count :]
    options = {"model": arguments.student, "teacher": arguments.teacher, "data": prompts}
    options |= {"max_new_tokens": arguments.max_new_tokens, "out": arguments.directory / "distill"}
    time_budget = measure_seconds(
        partial(preferent.distill, max_steps=arguments.steps, eval_fraction=0, **options)
    )
    seconds_by_run = {options["out"]: time_budget}
    for epochs in arguments.sft_epochs:

        def measure_sft_seconds(prompt_count: int, name: str, epochs: int = epochs) -> float:
            run_directory = arguments.directory / name
            return measure_seconds(
                partial(train_on_teacher_samples, arguments, prompts[:prompt_count], epochs, run_directory)
            )

        # Two pilots separate the fixed cost from the cost per prompt.
        fixed_seconds = measure_sft_seconds(1, f"pilot-fixed-{epochs}")
        pilot_seconds = measure_sft_seconds(arguments.pilot_count, f"pilot-{epochs}")
        seconds_per_prompt = max(pilot_seconds - fixed_seconds, 1e-3) / arguments.pilot_count
        prompt_count = int(np.clip((time_budget - fixed_seconds) / seconds_per_prompt, 1, len(prompts)))
        name = f"sft-{prompt_count}-prompts-{epochs}-epochs"
        seconds_by_run[arguments.directory / name] = measure_sft_seconds(prompt_count, name)
    config = preferent.distill.config(
        **options | {"eval_data": held_out, "out": arguments.directory / "evaluation"}
    )
    print_results(Distill(config), arguments.teacher, seconds_by_run)


if __name__ == "__main__":
    main()
