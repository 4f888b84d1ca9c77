"""The agreement of small judges with human labels, by prompt style, on samples of four public data sets.

    python benchmarks/judge_alignment.py DATA OUT [--pairs 40] [--judges NAME...] [--styles NAME...]

Finished labellings in OUT are not repeated.
"""

import argparse
import random
from pathlib import Path

import numpy as np

import preferent
from preferent.common import statistics
from preferent.data.reader import read_dataset
from preferent.data.writer import serialize_example
from preferent.runs.summary import format_estimate
from preferent.text.judges.prompt_templates import STYLES

DATASETS = {
    "LLMBar": ("llmbar/natural.json", "helpfulness"),
    "HH harmless": ("hh-rlhf/harmless-base-test.jsonl.gz", "harmlessness"),
    "TL;DR": ("tldr-comparisons/batch13.json", "summaries"),
    "PandaLM": ("pandalm/testset-v1.json", "helpfulness"),
}


def sample_decided_pairs(file: Path, count: int) -> list[dict]:
    pairs = [
        row
        for example in read_dataset(file)
        for row in serialize_example(example)
        if row.get("preference", 1) > 0.5
    ]
    return random.Random(0).sample(pairs, count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--pairs", type=int, default=40)
    parser.add_argument("--judges", nargs="+", default=["google/flan-t5-small", "google/flan-t5-base"])
    parser.add_argument("--styles", nargs="+", default=STYLES)
    options = parser.parse_args()
    samples = {
        name: sample_decided_pairs(options.data / file, options.pairs) for name, (file, _) in DATASETS.items()
    }
    print("| judge | style |", " | ".join(DATASETS), "| all four | same slot | label mass |")
    for judge in options.judges:
        for style in options.styles:
            reports = [
                preferent.judge(
                    model=judge,
                    data=samples[name],
                    preset=preset,
                    style=style,
                    out=options.out / Path(judge).name / f"{style}-{Path(file).parent}.jsonl",
                )
                for name, (file, preset) in DATASETS.items()
            ]
            counts = [report["labelled"] for report in reports]
            alignments, same_slot, mass = (
                np.array([report["eval"][name] for report in reports])
                for name in ("alignment", "same_slot", "label_mass")
            )
            pooled = format_estimate(*statistics.estimate_proportion(alignments @ counts, sum(counts)))
            cells = [
                *(f"{value:.2f}" for value in alignments),
                pooled,
                f"{same_slot.mean():.2f}",
                f"{mass.mean():.2f}",
            ]
            print(f"| {Path(judge).name} | {style} |", " | ".join(cells), "|", flush=True)
    print(
        "| the longer answer | |",
        " | ".join(f"{report['eval']['prefer_longer']:.2f}" for report in reports),
        "|",
    )


if __name__ == "__main__":
    main()
