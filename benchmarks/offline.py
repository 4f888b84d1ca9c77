"""SFT, reward modelling and DPO beside TRL: same rows, batch and trained weights, for one epoch.

    python benchmarks/offline.py FILE [--rows 8] [--methods dpo reward sft] [--search] [--skip-trl]

Our time is `train_seconds`, which includes tokenizing and the reference pass. TRL's is `train()` alone.
The fraction of peak counts only the products with weights: attention and padding count as overhead.
On two AVX2 cores, each 8 rows add about 40 s for preferent and 110 s for TRL, to 100 s of startup.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from operator import itemgetter
from pathlib import Path
from statistics import median
from typing import Any

from harness import MODEL, get_fastest_dtype, measure_peak_flops, report_result, run_worker

BATCH_SIZE, MAX_LENGTH = 8, 1024

# All use the fastest dtype, without gradient checkpointing. The first is the fastest that --search found.
TRL_SETTINGS: dict[str, list[dict[str, Any]]] = {
    "dpo": [{"micro": 1}, {"micro": 1, "bf16": True}, {"micro": 2}, {"micro": 1, "pad_to_multiple_of": 32}],
    "reward": [{"micro": 1}, {"micro": 2}, {"micro": 1, "pad_to_multiple_of": 32}],
    "sft": [
        {"micro": 1},
        {"micro": 2},
        {"micro": 4, "padding_free": True, "max_length": None},
        {"micro": 1, "loss_type": "chunked_nll"},
    ],
}


def run_preferent(method: str, model: str, data: str, batch: int = BATCH_SIZE, lora_rank: int = 0) -> float:
    import preferent

    with tempfile.TemporaryDirectory() as out:
        options = {"batch_size": batch, "lora_rank": lora_rank, "max_length": MAX_LENGTH, "eval_fraction": 0}
        return getattr(preferent, method)(model=model, data=data, out=out, **options)["train_seconds"]


def run_trl(
    method: str,
    model: str,
    data: str,
    micro: int,
    dtype: str,
    batch: int = BATCH_SIZE,
    lora_rank: int = 0,
    **setting: Any,
) -> float:
    import torch
    import trl
    from datasets import Dataset
    from peft import LoraConfig

    rows = [json.loads(line) for line in Path(data).read_bytes().splitlines()]
    if method == "sft":
        rows = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in rows]
    name = {"dpo": "DPO", "reward": "Reward", "sft": "SFT"}[method]
    with tempfile.TemporaryDirectory() as out:
        config = getattr(trl, f"{name}Config")(
            output_dir=out,
            use_cpu=not torch.cuda.is_available(),
            num_train_epochs=1,
            per_device_train_batch_size=micro,
            gradient_accumulation_steps=batch // micro,
            gradient_checkpointing=False,
            model_init_kwargs={"dtype": dtype},
            save_strategy="no",
            report_to=[],
            **{"bf16": False, "max_length": MAX_LENGTH} | setting,
        )
        task = "SEQ_CLS" if method == "reward" else "CAUSAL_LM"
        adapter = LoraConfig(r=lora_rank, target_modules="all-linear", task_type=task) if lora_rank else None
        trainer = getattr(trl, f"{name}Trainer")(
            model=model, args=config, train_dataset=Dataset.from_list(rows), peft_config=adapter
        )
        start_time = time.monotonic()
        trainer.train()
        return time.monotonic() - start_time


def select_rows(
    file: str, model: str, first: int, count: int
) -> tuple[list[dict[str, Any]], dict[str, float]]:
    """Pairs that fit the limit whole, and the FLOPs of the weight products that each method needs on them."""
    import torch
    from transformers import AutoModelForCausalLM

    from preferent.data.reader import read_dataset
    from preferent.data.writer import serialize_example
    from preferent.text.data.chat_renderer import ChatRenderer
    from preferent.text.data.prefix_tree import count_tree_tokens
    from preferent.text.model_source import ModelSource

    source = ModelSource(model)
    renderer = ChatRenderer(source)

    def iterate_fitting_rows() -> Iterator[Any]:
        for example in islice(read_dataset(file), first, None):
            (tree,) = renderer.build_trees([example])
            if len(tree) == 2 and max(len(sequence.ids) for sequence in tree) <= MAX_LENGTH:
                yield serialize_example(example)[0], tree

    rows, trees = zip(*islice(iterate_fitting_rows(), count), strict=True)
    with torch.device("meta"):
        meta_model = AutoModelForCausalLM.from_config(source.config)
    backbone_size, head_size = (
        meta_model.num_parameters(exclude_embeddings=True),
        meta_model.get_output_embeddings().weight.numel(),
    )
    token_count = sum(map(count_tree_tokens, trees))
    scored_counts = [sum(tree[side].scored.sum() for tree in trees) for side in (0, 1)]
    flops = {
        "dpo": 8 * (backbone_size * token_count + head_size * sum(scored_counts)),
        "reward": 6 * backbone_size * token_count,
        "sft": 6 * (backbone_size * sum(len(tree[0].ids) for tree in trees) + head_size * scored_counts[0]),
    }
    print(f"{len(trees)} pairs, {token_count:,} distinct tokens, {sum(scored_counts):,} scored")
    return [{key: row[key] for key in ("prompt", "chosen", "rejected")} for row in rows], flops


def run_fastest_trl(task: dict[str, Any], tries_all_settings: bool) -> dict[str, Any]:
    results = []
    for setting in TRL_SETTINGS[task["method"]][: None if tries_all_settings else 1]:
        results.append(result := run_worker(__file__, **task, **setting, dtype=get_fastest_dtype()))
        if tries_all_settings:
            print(f"  TRL {setting}: {describe_runs([result])}", flush=True)
    return min(results, key=itemgetter("seconds"))


def compute_median(runs: list[dict[str, Any]], key: str) -> float:
    return median(run[key] for run in runs)


def describe_runs(runs: list[dict[str, Any]]) -> str:
    seconds, process_seconds, peak_gib = (
        compute_median(runs, key) for key in ("seconds", "process_seconds", "peak_gib")
    )
    return f"{seconds:.1f} s, whole process {process_seconds:.0f} s, {peak_gib:.2f} GiB"


def measure_method(task: dict[str, Any], flop_count: float, options: argparse.Namespace) -> None:
    preferent_runs, trl_runs, peak_flops = [], [], 0.0
    for _ in range(options.repeats):
        peak_flops = max(peak_flops, measure_peak_flops())
        preferent_runs.append(run_worker(__file__, **task))
        if not options.skip_trl:
            trl_runs.append(run_fastest_trl(task, options.search))
    seconds = compute_median(preferent_runs, "seconds")
    print(f"{task['method']}: {describe_runs(preferent_runs)}")
    peak_fraction = flop_count / seconds / peak_flops
    print(f"  {peak_fraction:.0%} of the dense-product peak ({peak_flops / 1e9:.0f} GFLOP/s)")
    if trl_runs:
        print(f"  {compute_median(trl_runs, 'seconds') / seconds:.2f}x TRL ({describe_runs(trl_runs)})")
    sys.stdout.flush()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--first", type=int, default=0, help="skip this many rows")
    parser.add_argument("--methods", nargs="+", choices=TRL_SETTINGS, default=list(TRL_SETTINGS))
    parser.add_argument(
        "--repeats", type=int, default=1, help="alternate the two this often, and take medians"
    )
    parser.add_argument("--search", action="store_true", help="try every TRL setting, and keep the fastest")
    parser.add_argument("--skip-trl", action="store_true", help="measure only the fraction of peak")
    options = parser.parse_args()
    rows, flop_counts = select_rows(options.file, options.model, options.first, options.rows)
    with tempfile.TemporaryDirectory() as directory:
        data = Path(directory, "rows.jsonl")
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        for method in options.methods:
            task = {"method": method, "model": options.model, "data": str(data)}
            measure_method(task, flop_counts[method], options)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--worker"]:
        task = json.loads(sys.argv[2])
        report_result(seconds=run_trl(**task) if "micro" in task else run_preferent(**task))
    else:
        main()
