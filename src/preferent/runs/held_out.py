"""A run's result on each held-out row, which a report browses and pairs with that of another run."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from preferent.common.atomic_io import write_atomically
from preferent.common.hashing import hash_text
from preferent.errors import RunDirectoryError

HELD_OUT_FILE = "held-out-results.jsonl"

PairedMetric = Literal["accuracy", "auc", "loss", "reward", "win_rate", "mean_return", "teacher_kl"]


class HeldOutRow(NamedTuple):
    """The field names are the keys of a line of `HELD_OUT_FILE`.

    Attributes:
        key: A digest of the row's inputs, which is equal across runs.
        cluster: Rows with equal values, such as those of one prompt, are not independent.
        value: The row's term of the metric. For "auc", the model's score.
        gain: The improvement over the initial model, by which the report orders the rows.
        label: What `value` is scored against. Two rows are paired only if it is equal.
        weight: The weight of `value` in the metric, such as a token count.
        content: The row's "prompt", "tools" and "completions", as `describe_content` returns them.
    """

    key: str
    cluster: str
    value: float
    gain: float
    label: str = ""
    weight: float = 1.0
    content: dict[str, Any] | None = None


@dataclass(frozen=True)
class HeldOutResults:
    """The rows from which a run's main metric was computed.

    Attributes:
        gain_name: What the rows' `gain` measures.
        conditions: Resolved settings that the metric depends on, by option name.
        media_directory: The directory that media paths in the rows' `content` are relative to.
    """

    metric: PairedMetric
    gain_name: str
    rows: Sequence[HeldOutRow]
    conditions: dict[str, Any] = field(default_factory=dict)
    media_directory: str = ""


def hash_content(*values: Any) -> str:
    return f"{hash_text(json.dumps(values, sort_keys=True, default=repr)):016x}"


def describe_content(
    prompt: Any, completions: dict[str, Any], tools: Any = None, truncated: Sequence[bool] = ()
) -> dict[str, Any]:
    """`completions` maps a title to a string or a list of messages. `truncated` is empty, or their flags."""
    truncated_titles = [title for title, flag in zip(completions, truncated, strict=False) if flag]
    return {"prompt": prompt, "completions": completions, "tools": tools, "truncated": truncated_titles}


def write_held_out_results(run_directory: Path, results: HeldOutResults) -> None:
    """The first line has every field of `results` except `rows`, and each further line has one row."""
    header = {name: value for name, value in vars(results).items() if name != "rows"}
    with write_atomically(run_directory / HELD_OUT_FILE) as path, path.open("w", encoding="utf-8") as file:
        print(json.dumps(header, default=repr), file=file)
        for row in results.rows:
            print(json.dumps(row._asdict(), default=repr), file=file)


def read_held_out_results(run_directory: Path) -> HeldOutResults | None:
    """Return None if the run stored no results per row."""
    path = run_directory / HELD_OUT_FILE
    if not path.exists():
        return None
    try:
        with path.open("rb") as file:
            header = json.loads(file.readline())
            return HeldOutResults(rows=[HeldOutRow(**json.loads(line)) for line in file], **header)
    except (ValueError, TypeError) as error:
        raise RunDirectoryError(
            f"{path} is damaged ({error}). Delete it. To compute it again, also delete summary.json, "
            "and repeat the run's command."
        ) from error
