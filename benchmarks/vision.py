"""DPO on a real vision-language model: its speed beside TRL, and whether it learns from the images.

    python benchmarks/vision.py [--parts speed learning] [--search]

Each generated image shows a circle or a square, of a random size, color and position, and the question asks
which. Both answers are equally frequent, so a model that ignores the image is at chance. Both trainers use
the same image settings, freeze the vision tower and its projector, and train the whole language model. Our
time is `train_seconds`, with tokenizing, encoding and the reference pass. TRL's is `train()` alone.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from harness import get_fastest_dtype, report_result, run_worker
from PIL import Image, ImageDraw

from preferent.common.statistics import Estimate, estimate_mean_gain, estimate_rate

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGE_SIDE, BATCH_SIZE = 256, 4
# One tile of the model's own resolution. At lower resolutions it cannot even name a color.
PROCESSOR_KWARGS = {"do_image_splitting": False, "size": {"longest_edge": 512}}
# Without gradient checkpointing. TRL cannot precompute the reference for images.
TRL_MICRO_BATCH_SIZES = [1, 4]
SHUFFLE_COUNT = 1000
QUESTION, ANSWERS = "What shape is this?", ("Circle.", "Square.")

Row = dict[str, Any]


def draw_image(rng: np.random.Generator, shape_index: int) -> Image.Image:
    image = Image.new("RGB", (IMAGE_SIDE, IMAGE_SIDE), (int(rng.integers(220, 256)),) * 3)
    side = int(rng.integers(70, 110))
    left, top = rng.integers(5, IMAGE_SIDE - side - 5, 2).tolist()
    draw, color = ImageDraw.Draw(image), tuple(rng.integers(0, 200, 3).tolist())
    [draw.ellipse, draw.rectangle][shape_index]((left, top, left + side, top + side), color)
    return image


def generate_rows(directory: Path, count: int, seed: int) -> list[Row]:
    rng, rows = np.random.default_rng(seed), []
    for index in range(count):
        shape_index = index % 2
        draw_image(rng, shape_index).save(path := directory / f"{seed}-{index}.png")
        rows.append(
            {
                "images": [str(path)],
                "prompt": [{"role": "user", "content": QUESTION}],
                "chosen": [{"role": "assistant", "content": ANSWERS[shape_index]}],
                "rejected": [{"role": "assistant", "content": ANSWERS[1 - shape_index]}],
            }
        )
    return rows


def run_preferent(rows: list[Row], out: Path, **options: Any) -> float:
    import preferent

    options |= {"batch_size": BATCH_SIZE, "eval_fraction": 0, "processor_kwargs": PROCESSOR_KWARGS}
    return preferent.dpo(model=MODEL, data=rows, out=out, **options)["train_seconds"]


def run_trl(rows: list[Row], out: Path, micro_batch_size: int) -> float:
    import datasets
    import torch
    import transformers
    import trl

    config = trl.DPOConfig(
        output_dir=str(out),
        use_cpu=not torch.cuda.is_available(),
        num_train_epochs=1,
        per_device_train_batch_size=micro_batch_size,
        gradient_accumulation_steps=BATCH_SIZE // micro_batch_size,
        gradient_checkpointing=False,
        bf16=False,
        max_length=None,
        save_strategy="no",
        report_to=[],
    )
    model, reference = (
        transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=get_fastest_dtype())
        for _ in range(2)
    )
    for module in (model.model.vision_model, model.model.connector):
        module.requires_grad_(False)
    trainer = trl.DPOTrainer(
        model=model,
        ref_model=reference,
        args=config,
        train_dataset=datasets.Dataset.from_list(rows).cast_column("images", datasets.List(datasets.Image())),
        processing_class=transformers.AutoProcessor.from_pretrained(MODEL, **PROCESSOR_KWARGS),
    )
    start_time = time.monotonic()
    trainer.train()
    return time.monotonic() - start_time


def measure_speed(row_count: int, search: bool) -> None:
    preferent_run = run_worker(__file__, row_count=row_count)
    print(f"  preferent: {preferent_run['seconds']:.1f} s", flush=True)
    trl_runs = []
    for micro_batch_size in TRL_MICRO_BATCH_SIZES[: None if search else 1]:
        trl_runs.append(run_worker(__file__, row_count=row_count, micro_batch_size=micro_batch_size))
        print(f"  TRL with micro-batches of {micro_batch_size}: {trl_runs[-1]['seconds']:.1f} s", flush=True)
    trl = min(trl_runs, key=lambda run: run["seconds"])
    print(
        f"DPO on {row_count} pairs: {trl['seconds'] / preferent_run['seconds']:.2f}x "
        f"({preferent_run['seconds']:.1f} s against {trl['seconds']:.1f} s); "
        f"{preferent_run['peak_gib']:.2f} GiB against {trl['peak_gib']:.2f}",
        flush=True,
    )


def compute_wins(model: str | Path, rows: list[Row], out: Path) -> np.ndarray:
    """Return, for each row, whether the right answer has the higher log-probability."""
    import preferent

    preferent.score(model=model, data=rows, out=out, processor_kwargs=PROCESSOR_KWARGS)
    scored_rows = map(json.loads, out.read_text().splitlines())
    return np.array([row["score_chosen"] > row["score_rejected"] for row in scored_rows], float)


def estimate_shuffled_accuracy(wins: np.ndarray, seed: int) -> Estimate:
    """Return the mean and the central 95% over many shuffles, since a single one of a few rows is noisy.

    All rows have the same question and answers, so a row with another row's image gets that row's prediction.
    """
    labels = np.arange(len(wins)) % 2
    predictions = np.where(wins, labels, 1 - labels)
    shuffles = np.random.default_rng(seed).permuted(np.tile(predictions, (SHUFFLE_COUNT, 1)), axis=1)
    accuracies = (shuffles == labels).mean(1)
    return Estimate(accuracies.mean(), *np.quantile(accuracies, [0.025, 0.975]))


def measure_learning(directory: Path, train_count: int, test_count: int, seed: int, **options: Any) -> None:
    run_preferent(generate_rows(directory, train_count, 2 * seed), directory / "run", seed=seed, **options)
    rows = generate_rows(directory, test_count, 2 * seed + 1)
    before = compute_wins(MODEL, rows, directory / "before.jsonl")
    after = compute_wins(directory / "run", rows, directory / "after.jsonl")
    print(f"Accuracy on {test_count} held-out images, after training on {train_count}, with 95% intervals:")
    estimates: dict[str, Estimate] = {
        "before": estimate_rate(before),
        "after": estimate_rate(after),
        "gain": estimate_mean_gain(after, before),
        "after, with shuffled images": estimate_shuffled_accuracy(after, seed),
    }
    for name, (value, low, high) in estimates.items():
        print(f"  {name}: {value:.2f} ({low:.2f} to {high:.2f})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=["speed", "learning"], default=["speed", "learning"])
    parser.add_argument("--speed-rows", type=int, default=8)
    parser.add_argument("--search", action="store_true", help="try every TRL setting, and keep the fastest")
    parser.add_argument("--train-rows", type=int, default=16)
    parser.add_argument("--test-rows", type=int, default=24)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--lr", type=float)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    if "speed" in options.parts:
        measure_speed(options.speed_rows, options.search)
    if "learning" in options.parts:
        with tempfile.TemporaryDirectory() as directory:
            counts = options.train_rows, options.test_rows
            measure_learning(Path(directory), *counts, options.seed, epochs=options.epochs, lr=options.lr)


def run_task(row_count: int, micro_batch_size: int | None = None) -> float:
    with tempfile.TemporaryDirectory() as directory:
        rows, out = generate_rows(Path(directory), row_count, seed=0), Path(directory, "run")
        return run_trl(rows, out, micro_batch_size) if micro_batch_size else run_preferent(rows, out)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--worker"]:
        report_result(seconds=run_task(**json.loads(sys.argv[2])))
    else:
        main()
