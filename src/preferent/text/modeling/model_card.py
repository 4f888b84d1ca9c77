"""The `README.md` of a saved model: its method, data and verdict.

A card may be published, so it takes only listed options, reduces paths to file names, and quotes no rows.
"""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import yaml

from preferent.common import atomic_io
from preferent.runs.summary import Summary
from preferent.text.config import JUDGE_PREFIX

CARD_FILENAME = "README.md"

_TAG = "preferent"
_FRONT_MATTER = re.compile(r"---\n(.*?)\n---\n+(.*)", re.DOTALL)
_METHOD_NAMES = {
    "sft": "Supervised fine-tuning (SFT)",
    "reward": "Bradley-Terry reward modeling",
    "dpo": "Direct Preference Optimization (DPO)",
    "kto": "Kahneman-Tversky Optimization (KTO)",
    "grpo": "Group Relative Policy Optimization (GRPO)",
    "ppo": "Proximal Policy Optimization (PPO)",
    "reinforce": "REINFORCE",
    "distill": "On-policy distillation",
}
# The options that may hold paths, with their labels.
_REFERENCE_OPTIONS = {
    "model": "Initial model",
    "data": "Data",
    "eval_data": "Evaluation data",
    "pretrain_data": "Pretraining data",
    "reward": "Rewards",
    "teacher": "Teacher",
    "tools": "Tools",
    "environment": "Environment",
}
_HYPERPARAMETERS = (
    "variant", "beta", "lr", "schedule", "batch_size", "group_size", "max_length", "max_new_tokens",
    "temperature", "lora_rank", "lora_alpha", "quantize", "precision", "seed",
)  # fmt: skip
_ABSOLUTE_DIRECTORY = re.compile(r"(?<![\w.)])(?:~|\.\.?)?/(?:[^\s/]+/)+")


class ModelCard(NamedTuple):
    """`metadata` is the Hub's YAML header, and `body` is Markdown."""

    metadata: dict[str, Any]
    body: str

    def save(self, model_directory: Path) -> None:
        """The files in `model_directory` determine `library_name`."""
        is_adapter = (model_directory / "adapter_config.json").exists()
        library_name = "peft" if is_adapter else "transformers"
        if any(model_directory.glob("*.gguf")):
            library_name = "gguf"
        header = yaml.safe_dump(self.metadata | {"library_name": library_name})
        atomic_io.write_text(model_directory / CARD_FILENAME, f"---\n{header}---\n\n{self.body}")


def read_model_card(path: Path | None) -> ModelCard | None:
    """Return the card at `path` if preferent wrote it. Any other, such as peft's, may hold local paths."""
    with suppress(OSError, ValueError, TypeError, KeyError, yaml.YAMLError):
        if path and (match := _FRONT_MATTER.fullmatch(path.read_text(encoding="utf-8"))):
            metadata = yaml.safe_load(match[1])
            return ModelCard(metadata, match[2]) if _TAG in metadata["tags"] else None
    return None


def build_export_card(hub_name: str | None) -> ModelCard:
    """Return the card of a model whose training is unknown."""
    metadata = {"tags": [_TAG]} | ({"base_model": hub_name} if hub_name else {})
    body = "# Exported model\n\nExported with preferent, which has no record of its training or evaluation.\n"
    return ModelCard(metadata, body)


def build_model_card(
    record: Mapping[str, Any],
    step: int,
    summary: Mapping[str, Any] | None = None,
    hub_datasets: Iterable[str] = (),
) -> ModelCard:
    """`record` is the run's `config.json`, and `hub_datasets` are those of its sources that are not local."""
    hub_references = {*record.get("commits", {}), *hub_datasets}
    references = {option: _list_values(record.get(option)) for option in _REFERENCE_OPTIONS}
    public_names = {
        reference: reference if reference in hub_references else _remove_directories(reference)
        for values in references.values()
        for reference in values
    }
    command = record["command"]
    method = _METHOD_NAMES.get(command, command)
    rows = {"Method": method, "Steps": f"{step:,}"}
    for option, values in references.items():
        if values:
            rows[_REFERENCE_OPTIONS[option]] = ", ".join(public_names[value] for value in values)
    if summary and (counts := summary.get("data")):
        rows["Rows"] = f"{counts['train']:,} trained on, {counts['held_out']:,} held out"
    rows |= {name: str(record[name]) for name in _HYPERPARAMETERS if record.get(name) is not None}

    lines = [f"# {method}", "", f"Trained with `preferent {command}` {record['versions']['preferent']}.", ""]
    lines += ["## Evaluation", "", *_format_evaluation(summary, public_names), ""]
    lines += ["## Training", "", *_format_table(("setting", "value"), rows), ""]
    metadata = {
        "tags": [_TAG, command],
        "pipeline_tag": "text-classification" if command == "reward" else "text-generation",
        "base_model": _find_base_model(record),
        "datasets": [name.partition(":")[0] for name in references["data"] if name in hub_references],
    }
    return ModelCard({key: value for key, value in metadata.items() if value}, "\n".join(lines))


def _format_evaluation(summary: Mapping[str, Any] | None, public_names: Mapping[str, str]) -> list[str]:
    if summary is None:
        return ["Not evaluated: these weights were saved before their run finished."]

    def remove_paths(text: str) -> str:
        for reference in sorted(public_names, key=len, reverse=True):
            if re.search(r"[/\\]", reference):
                text = text.replace(reference, public_names[reference])
        return _ABSOLUTE_DIRECTORY.sub("", text)

    lines = [_escape_markdown(remove_paths(summary["verdict"]))]
    # Paths are replaced first, since `format_metrics` rewrites the underscores of a name.
    estimates = {remove_paths(name): value for name, value in summary.get("eval", {}).items()}
    if metrics := Summary({"eval": estimates}, Path()).format_metrics():
        lines += ["", *_format_table(("held-out metric", "value (95% confidence interval)"), metrics)]
        lines += ["", "Measured on the weights that the run saved, before any conversion to another dtype."]
    return lines


def _find_base_model(record: Mapping[str, Any]) -> str | None:
    """Return the Hub model that the run, or an earlier stage, started from."""
    if record["model"] in record.get("commits", {}):
        return record["model"].partition("@")[0]
    directory = record.get("pinned", {}).get("model_directory")
    card = read_model_card(Path(directory, CARD_FILENAME)) if directory else None
    return card.metadata.get("base_model") if card else None


def _list_values(value: Any) -> list[str]:
    items = value if isinstance(value, list) else [value]
    return [item if isinstance(item, str) else f"<{type(item).__name__}>" for item in items if item]


def _remove_directories(reference: str) -> str:
    prefix = JUDGE_PREFIX if reference.startswith(JUDGE_PREFIX) else ""
    # A Windows path splits at both kinds of separator.
    return prefix + (PureWindowsPath(reference.removeprefix(prefix)).name or "a local directory")


def _format_table(header: tuple[str, str], rows: Mapping[str, str]) -> list[str]:
    lines = [f"| {_escape_markdown(name)} | {_escape_markdown(value)} |" for name, value in rows.items()]
    return [f"| {' | '.join(header)} |", "|---|---|", *lines]


def _escape_markdown(text: str) -> str:
    line = " ".join(text.encode(errors="replace").decode().split())
    return re.sub(r"[\\`*<>\[\]|&]", r"\\\g<0>", line)
