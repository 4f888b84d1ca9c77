"""Whole GRPO steps beside TRL's, and a PPO step beside a GRPO step with KL, on GSM8K prompts.

    python benchmarks/online.py GSM8K.jsonl [--shots 0] [--steps 3] [--search] [--ppo]

A step is 2 prompts with 8 completions of up to 96 tokens. The reward differs within every group, so no
backward pass is skipped. `--shots` puts worked examples, other ones for each prompt, before the question.
TRL runs with `generate` and with continuous batching, and the faster one counts.
"""

import argparse
import json
import sys
import tempfile
import time
import zlib
from pathlib import Path
from typing import Any

from harness import MODEL, build_trl_grpo_config, get_fastest_dtype, report_result, run_worker

PROMPTS_PER_STEP, GROUP_SIZE, NEW_TOKENS = 2, 8, 96

# Completions per micro-batch, with no gradient checkpointing. The first is the fastest found.
TRL_MICRO_BATCHES = [2, 4, 8, 16]
# By default, the cache of continuous batching would take half of the host's memory.
CONTINUOUS_BATCHING_CONFIG = {"num_blocks": 64, "max_batch_tokens": 512}


def compute_hash_reward(completions: list[Any], **_: Any) -> list[float]:
    return [
        zlib.crc32(f"{index}{completion}".encode()) / 2**32 for index, completion in enumerate(completions)
    ]


def run_preferent(
    method: str, model: str, rows: list[dict[str, Any]], new_tokens: int, **options: Any
) -> None:
    import preferent

    with tempfile.TemporaryDirectory() as out:
        shape = {
            "batch_size": PROMPTS_PER_STEP,
            "group_size": GROUP_SIZE,
            "max_new_tokens": new_tokens,
            "max_length": 2048,
        }
        summary = getattr(preferent, method)(
            model=model,
            data=rows,
            reward=compute_hash_reward,
            out=out,
            epochs=1,
            eval_fraction=0,
            **shape,
            **options,
        )
        lengths = [json.loads(line)["length"] for line in Path(out, "metrics.jsonl").read_text().splitlines()]
    report_result(seconds=summary["train_seconds"], length=sum(lengths) / len(lengths))


def run_trl(
    model: str, rows: list[dict[str, Any]], new_tokens: int, micro: int, dtype: str, continuous: bool
) -> None:
    import trl
    from datasets import Dataset

    with tempfile.TemporaryDirectory() as out:
        config = build_trl_grpo_config(
            out,
            PROMPTS_PER_STEP,
            GROUP_SIZE,
            micro,
            dtype,
            use_cpu=True,
            num_train_epochs=1,
            max_completion_length=new_tokens,
            use_transformers_continuous_batching=continuous,
            transformers_continuous_batching_config=CONTINUOUS_BATCHING_CONFIG,
            logging_steps=1,
        )
        trainer = trl.GRPOTrainer(model, compute_hash_reward, config, Dataset.from_list(rows))
        start_time = time.monotonic()
        trainer.train()
        seconds = time.monotonic() - start_time
    lengths = [
        entry[key] for entry in trainer.state.log_history if (key := "completions/mean_length") in entry
    ]
    report_result(seconds=seconds, length=sum(lengths) / len(lengths))


def format_result(run: dict[str, Any]) -> str:
    return f"{run['seconds']:.1f} s, {run['peak_gib']:.2f} GiB, {run['length']:.0f} tokens per completion"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--shots", type=int, default=0)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--new-tokens", type=int, default=NEW_TOKENS)
    parser.add_argument("--no-continuous-batching", action="store_true", help="TRL's fails on hybrids")
    parser.add_argument("--search", action="store_true", help="try every TRL setting, and keep the fastest")
    parser.add_argument("--ppo", action="store_true", help="time PPO against GRPO instead")
    options = parser.parse_args()
    problems = map(json.loads, Path(options.file).read_text().splitlines())
    rows = []
    for _ in range(PROMPTS_PER_STEP * options.steps):
        shots = ["{question}\n{answer}\n\n".format(**next(problems)) for _ in range(options.shots)]
        rows.append({"prompt": [{"role": "user", "content": "".join(shots) + next(problems)["question"]}]})
    task = {"model": options.model, "rows": rows, "new_tokens": options.new_tokens}

    if options.ppo:
        # With the weights held still, the same seed gives both methods the same rollouts at every step.
        grpo, ppo = (run_worker(__file__, method=name, beta=0.05, lr=0, **task) for name in ("grpo", "ppo"))
        print(
            f"PPO costs {ppo['seconds'] / grpo['seconds']:.2f} times GRPO. PPO: "
            f"{format_result(ppo)}. GRPO: {format_result(grpo)}"
        )
        return
    preferent_run = run_worker(__file__, method="grpo", lr=1e-6, **task)
    trl_runs = {
        (micro, continuous): run_worker(
            __file__, micro=micro, continuous=continuous, dtype=get_fastest_dtype(), **task
        )
        for micro in TRL_MICRO_BATCHES[: None if options.search else 1]
        for continuous in ([False] if options.no_continuous_batching else [False, True])
    }
    for (micro, continuous), result in trl_runs.items():
        generator = "continuous batching" if continuous else "generate"
        print(f"  TRL, {generator}, {micro} completions per micro-batch: {format_result(result)}")
    speedup = min(result["seconds"] for result in trl_runs.values()) / preferent_run["seconds"]
    print(f"GRPO: {speedup:.2f}x. preferent: {format_result(preferent_run)}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--worker"]:
        task = json.loads(sys.argv[2])
        run_trainer = run_trl if "micro" in task else run_preferent
        run_trainer(**task)
    else:
        main()
