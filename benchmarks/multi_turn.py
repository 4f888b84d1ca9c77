"""Whole multi-turn GRPO steps beside TRL's, on the guessing game of `examples/`.

    python benchmarks/multi_turn.py OUT [--steps 2] [--search]

Both trainers start from the example's SFT model, which is trained into OUT if it is not there, and call the
same environment. A step is 2 games with 8 episodes of up to 4 turns. The reward differs within every group,
so no backward pass is skipped. The learning rate is so low that both sample from the same distribution.
"""

import argparse
import json
import runpy
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from agent_examples import EXAMPLES, train_call_format
from harness import MODEL, build_trl_grpo_config, get_fastest_dtype, report_result, run_worker
from online import compute_hash_reward

PROMPTS_PER_STEP, GROUP_SIZE, MAX_TURNS, TOKENS_PER_TURN, LEARNING_RATE = 2, 8, 4, 40, 1e-8
# Episodes per micro-batch, with no gradient checkpointing.
TRL_MICRO_BATCHES = [2, 4, 8, 16]
GAME = runpy.run_path(str(EXAMPLES / "guessing_game.py"))


def make_rows(step_count: int) -> list[dict[str, Any]]:
    prompt = [{"role": "user", "content": GAME["PROMPT"]}]
    return [{"prompt": prompt, "seed": seed} for seed in range(PROMPTS_PER_STEP * step_count)]


class MeasuringReward:
    """Records each episode's length, with its tool results, as either trainer passes it to a reward."""

    __name__ = "hash_reward"

    def __init__(self) -> None:
        self._token_counts: list[int] = []
        self._turn_counts: list[int] = []

    def __call__(self, completions: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        self._token_counts += map(len, completion_ids)
        self._turn_counts += [sum(message["role"] == "assistant" for message in item) for item in completions]
        return compute_hash_reward(completions)

    def report(self, seconds: float) -> None:
        report_result(seconds=seconds, tokens=sum(self._token_counts), turns=sum(self._turn_counts))


def run_preferent(model: str, steps: int) -> None:
    import preferent

    reward = MeasuringReward()
    with tempfile.TemporaryDirectory() as out:
        summary = preferent.grpo(
            model=model,
            data=make_rows(steps),
            environment=GAME["GuessingGame"],
            reward=reward,
            out=out,
            epochs=1,
            eval_fraction=0,
            batch_size=PROMPTS_PER_STEP,
            group_size=GROUP_SIZE,
            max_turns=MAX_TURNS,
            max_new_tokens=TOKENS_PER_TURN,
            lr=LEARNING_RATE,
        )
    reward.report(summary["train_seconds"])


def run_trl(model: str, steps: int, micro: int, dtype: str) -> None:
    import trl
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl.chat_template_utils import qwen3_template

    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    tokenizer.response_template = qwen3_template  # The same call syntax.
    reward = MeasuringReward()
    with tempfile.TemporaryDirectory() as out:
        config = build_trl_grpo_config(
            out,
            PROMPTS_PER_STEP,
            GROUP_SIZE,
            micro,
            dtype,
            use_cpu=True,
            num_train_epochs=1,
            max_tool_calling_iterations=MAX_TURNS - 1,
            max_completion_length=2 * MAX_TURNS * TOKENS_PER_TURN,  # It includes the tool results.
            learning_rate=LEARNING_RATE,
        )
        trainer = trl.GRPOTrainer(
            model,
            reward,
            config,
            Dataset.from_list(make_rows(steps)),
            processing_class=tokenizer,
            environment_factory=GAME["GuessingGame"],
        )
        start_time = time.monotonic()
        trainer.train()
        reward.report(time.monotonic() - start_time)


def format_result(run: dict[str, Any]) -> str:
    return (
        f"{run['seconds']:.1f} s, {run['peak_gib']:.2f} GiB, {run['turns']} turns, {run['tokens']:,} tokens"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--search", action="store_true", help="try every TRL setting, and keep the fastest")
    options = parser.parse_args()
    model_directory = options.out.resolve() / "sft" / "model"
    if not model_directory.exists():
        train_call_format("guessing_game", options.out.resolve(), options.model, seed=0)
    task = {"model": str(model_directory), "steps": options.steps}

    preferent_run = run_worker(__file__, **task)
    print(f"  preferent: {format_result(preferent_run)}", flush=True)
    trl_runs = []
    for micro in TRL_MICRO_BATCHES[: None if options.search else 1]:
        trl_runs.append(run_worker(__file__, micro=micro, dtype=get_fastest_dtype(), **task))
        print(f"  TRL, {micro} episodes per micro-batch: {format_result(trl_runs[-1])}", flush=True)
    trl_run = min(trl_runs, key=lambda run: run["seconds"])
    speedup = trl_run["seconds"] / preferent_run["seconds"]
    token_speedup = speedup * preferent_run["tokens"] / trl_run["tokens"]
    print(f"Multi-turn GRPO: {speedup:.2f}x per step, {token_speedup:.2f}x per token.")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--worker"]:
        task = json.loads(sys.argv[2])
        (run_trl if "micro" in task else run_preferent)(**task)
    else:
        main()
