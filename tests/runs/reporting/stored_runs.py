"""Writes run directories with given contents, without training."""

import json

from preferent.runs.held_out import HeldOutResults, HeldOutRow, write_held_out_results
from tests import tiny


def make_rows(values, labels=None, first_key=0):
    labels = [""] * len(values) if labels is None else labels
    return [
        HeldOutRow(str(key), str(key), float(value), float(value), label)
        for key, (value, label) in enumerate(zip(values, labels, strict=True), first_key)
    ]


def write_run(directory, rows=None, metric="reward", summary=None, metrics=(), **options):
    directory.mkdir(parents=True)
    config = {
        "format_version": 2,
        "command": "grpo",
        "steps": 10,
        "fingerprints": {},
        "versions": {"preferent": "0"},
    }
    (directory / "config.json").write_text(json.dumps(config | options))
    content = {
        "verdict": "Better: it is.",
        "better": True,
        "eval": {metric: 0.5, f"{metric}_interval": [0, 1]},
    }
    (directory / "summary.json").write_text(json.dumps(content | (summary or {})))
    tiny.write_rows(directory / "metrics.jsonl", metrics)
    if rows:
        write_held_out_results(directory, HeldOutResults(metric, "gain", rows))
    return directory
