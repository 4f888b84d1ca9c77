"""A rubric: weighted criteria from a file, a Python value or a cell of the data, and the score they give."""

import json
import re
import tomllib
from collections.abc import Mapping, Sequence
from math import isfinite
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

from preferent.errors import ConfigError

# The later names are those of public rubric datasets.
_TEXT_KEYS = ("criterion", "description", "text")
_WEIGHT_KEYS = ("weight", "points")
_NAME_KEYS = ("name", "title")
_MAX_NAME_LENGTH = 48
_FILE_PARSERS = {
    ".json": json.loads,
    ".jsonl": lambda text: [json.loads(line) for line in text.split("\n") if line.strip()],
    ".toml": tomllib.loads,
    ".yaml": yaml.safe_load,
    ".yml": yaml.safe_load,
}


class Criterion(NamedTuple):
    """A negative `weight` is a penalty for meeting the criterion. `name` is unique in its rubric."""

    name: str
    text: str
    weight: float


def read_rubric(path: Path) -> list[Criterion]:
    """A file with an unknown suffix has one criterion per line."""
    try:
        return parse_rubric(_FILE_PARSERS.get(path.suffix.lower(), str)(path.read_text(encoding="utf-8-sig")))
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise ConfigError(f"--rubric {path} is invalid: {' '.join(str(error).split())}") from error


def parse_rubric(value: Any) -> list[Criterion]:
    """Raises ValueError with the cause."""
    criteria: dict[str, Criterion] = {}
    for position, entry in enumerate(_list_entries(value), start=1):
        name, text, weight = _parse_entry(entry, position)
        name = f"{name}-{position}" if name in criteria else name
        criteria[name] = Criterion(name, text, weight)
    if not any(criterion.weight for criterion in criteria.values()):
        raise ValueError("it has no criterion with a weight other than 0.")
    return list(criteria.values())


def compute_rubric_score(criteria: Sequence[Criterion], probabilities: np.ndarray) -> float:
    """Return the weighted sum as a fraction of the best possible one, so that the best score is 1.

    `probabilities`, (num_criteria,), are those of meeting each criterion.
    """
    weights = np.array([criterion.weight for criterion in criteria])
    if best_sum := weights.clip(min=0).sum():
        return float(weights @ probabilities / best_sum)
    return float(1 - weights @ probabilities / weights.sum())


def _list_entries(value: Any) -> Sequence[Any]:
    if isinstance(value, str):
        if re.match(r'\s*[\[{]\s*["{]', value):  # A cell of a CSV file
            return _list_entries(json.loads(value))
        return [line for line in value.splitlines() if line.strip()]
    if isinstance(value, list | tuple):
        return value
    if not isinstance(value, Mapping):
        raise ValueError(f"expected a list of criteria, and found {value!r}.")
    if not value.keys().isdisjoint(_TEXT_KEYS) and not any(isinstance(item, list) for item in value.values()):
        return [value]
    if lists := [item for item in value.values() if isinstance(item, list)]:
        if len(lists) > 1:
            raise ValueError(f"expected one list of criteria, and found {len(lists)}.")
        return lists[0]
    return [_convert_mapping_item(key, item) for key, item in value.items() if item is not None]


def _convert_mapping_item(key: str, item: Any) -> dict[str, Any]:
    """A rubric may map each criterion to its weight, or each name to its criterion."""
    if isinstance(item, Mapping):
        return {"name": key, **item}
    return {"name": key, "criterion": item} if isinstance(item, str) else {"criterion": key, "weight": item}


def _parse_entry(entry: Any, position: int) -> Criterion:
    fields = entry if isinstance(entry, Mapping) else {"criterion": entry}
    text, weight, name = (
        next((fields[key] for key in keys if fields.get(key) is not None), None)
        for keys in (_TEXT_KEYS, _WEIGHT_KEYS, _NAME_KEYS)
    )
    if not isinstance(text, str) or not text.strip():
        raise ValueError(f"entry {position}, {entry!r}, has no text under the key `criterion`.")
    if weight is None:
        if numeric_keys := [
            key for key, item in fields.items() if isinstance(item, int | float) and key != "id"
        ]:
            raise ValueError(
                f"entry {position} has the number `{numeric_keys[0]}` and no `weight`. Rename it."
            )
        weight = 1.0
    if isinstance(weight, bool) or not isinstance(weight, int | float) or not isfinite(weight):
        raise ValueError(f"entry {position} has the weight {weight!r}, which is not a finite number.")
    # Experiment trackers accept few characters in a metric's name.
    name = "_".join(re.findall(r"\w+", str(name or text).lower()))[:_MAX_NAME_LENGTH].rstrip("_")
    return Criterion(name or f"criterion-{position}", text.strip(), float(weight))
