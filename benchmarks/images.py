"""The image methods with default settings: on synthetic shapes, on CIFAR-10, and beside plain DDPO.

    python benchmarks/images.py DIRECTORY [--parts rwr ddpo dpok dpo dpo-all-pairs best-of-n cifar race]

On shapes, the methods train on the small CLIP model's cosine, and a program that reads the pixels measures
them, on prompts that they did not train on. Finished runs in DIRECTORY are not repeated.
"""

import argparse
import json
import time
from itertools import batched
from math import ceil, inf
from pathlib import Path
from statistics import fmean
from typing import Any

from preferent import image
from preferent.data.writer import write_jsonl
from preferent.image.data import ImageDataset, compute_holdout_mask, load_image
from preferent.image.toy_model import shapes_dataset
from preferent.runs.stored_config import read_config
from preferent.runs.summary import Summary

SEED = 2  # The defaults were chosen on seeds 0 and 1.
METHODS = ["rwr", "ddpo", "dpok", "dpo", "dpo-all-pairs"]
# Every step of every image, one step of the batch at a time, in fp32.
PLAIN = {"trained_share": 1.0, "images_at_once": 64, "precision": "fp32"}
PLAIN_RATES = (1e-4, 3e-4)  # Its gradients are noisier than ours, so a lower learning rate may suit it.
RACE_STEPS = 300


def run_command(command: str, out: Path, **options: Any) -> Summary:
    start_time, finished = time.monotonic(), (out / "summary.json").exists()
    summary = getattr(image, command)(out=out, seed=SEED, **options)
    seconds = "finished earlier" if finished else f"{time.monotonic() - start_time:.0f} s"
    print(
        out.name,
        seconds,
        *(f"{name} {text}" for name, text in summary.format_metrics().items()),
        sep="; ",
        flush=True,
    )
    return summary


def sample_images(out: Path, **options: Any) -> Path:
    return out / "samples.jsonl" if out.exists() else image.sample(out=out, seed=SEED, **options)


def write_best_of_eight_pairs(samples: Path) -> Path:
    """Pairs of the best image in each group of eight with each of the others."""
    if not (path := samples.with_name("favourites.jsonl")).exists():
        pairs = []
        for row in map(json.loads, samples.read_text().splitlines()):
            for grid in batched(zip(row["scores"], row["responses"], strict=True), 8, strict=True):
                (_, best), *others = sorted(grid, key=lambda scored: -scored[0])
                pairs += [{"prompt": row["prompt"], "chosen": best, "rejected": other} for _, other in others]
        write_jsonl(path, pairs)
    return path


def evaluate_best_of_n(directory: Path, base: Path) -> None:
    prompts = ImageDataset(base / "prompts.jsonl").prompts
    held_out_prompts = [
        {"prompt": prompt}
        for prompt, out in zip(prompts, compute_holdout_mask(prompts, None), strict=True)
        if out
    ]
    images = ImageDataset(
        sample_images(
            directory / "best-of-n", model=base, data=held_out_prompts, reward=base / "clip", count=64
        )
    )
    for count in (1, 4, 16):
        alignment_scores = []
        for prompt, example in zip(images.prompts, images.examples, strict=True):
            for start in range(0, len(example.completions), count):
                best = max(range(start, start + count), key=example.scores.__getitem__)
                alignment_scores += shapes_dataset.score_alignment(
                    [load_image(images.get_image_path(example.completions[best]))], [prompt]
                )
        print(f"best of {count}: {fmean(alignment_scores):.3f} of {len(alignment_scores)}", flush=True)


def read_reward_curve(run: Summary) -> list[tuple[float, float]]:
    """For each epoch of rollouts in a row, the second at which it ended and its mean reward."""
    entries = map(json.loads, (run.directory / "metrics.jsonl").read_text().splitlines())
    log = [entry for entry in entries if "reward" in entry]
    config = read_config(run.directory)
    trained = ~compute_holdout_mask(ImageDataset(config["data"]).prompts, config["eval_fraction"])
    epoch = ceil(trained.sum() / config["batch_size"])
    windows = (log[position : position + epoch] for position in range(len(log) - epoch + 1))
    return [(window[-1]["seconds"], fmean(entry["reward"] for entry in window)) for window in windows]


def compare_with_plain_ddpo(directory: Path, task: dict[str, Any]) -> None:
    """The goals lie between the start and the best that plain DDPO reaches, in as many steps as ours."""
    task = task | {"max_steps": RACE_STEPS}
    preferent_curve = read_reward_curve(run_command("ddpo", directory / "ours", **task))
    plain = [
        read_reward_curve(run_command("ddpo", directory / f"plain-{lr}", **task, **PLAIN, lr=lr))
        for lr in PLAIN_RATES
    ]
    start, best = plain[0][0][1], max(reward for run in plain for _, reward in run)
    for fraction in (0.5, 0.75, 1):
        goal = min(best, start + fraction * (best - start))
        times = (
            next((position for position, reward in run if reward >= goal), inf)
            for run in (preferent_curve, *plain)
        )
        print(f"Seconds to {goal:.3f}, ours and plain:", *(f"{seconds:.0f}" for seconds in times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--parts", nargs="+", default=[*METHODS, "best-of-n"])
    arguments = parser.parse_args()
    directory, base = arguments.directory, arguments.directory / "base"
    if "cifar" in arguments.parts:
        run_command("ddpo", directory / "cifar", model="google/ddpm-cifar10-32", reward="jpeg")
    if arguments.parts != ["cifar"]:
        run_command("pretrain", base)
    # With a weight of 0, the pixels are only measured.
    task = {
        "model": base,
        "data": base / "prompts.jsonl",
        "reward": (base / "clip", "shapes"),
        "reward_weights": (1, 0),
    }
    for method in filter(arguments.parts.__contains__, METHODS):
        command, data = method.removesuffix("-all-pairs"), task["data"]
        if command == "dpo":
            ranked = sample_images(directory / "ranked", **task, count=16)
            data = write_best_of_eight_pairs(ranked) if method == "dpo" else ranked
        run_command(command, directory / method, **task | {"data": data}, eval_images=512)
    if "best-of-n" in arguments.parts:
        evaluate_best_of_n(directory, base)
    if "race" in arguments.parts:
        compare_with_plain_ddpo(directory, task)


if __name__ == "__main__":
    main()
