"""The models of a run directory: their steps, their cards, and the dtype that training started from."""

import logging
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open

from preferent.common.hub_commits import pin_commits
from preferent.errors import ConfigError, ModelError, UserError
from preferent.runs.checkpoint import read_checkpoint_metadata
from preferent.runs.stored_config import read_stored_config
from preferent.runs.summary import read_summary
from preferent.text.model_source import ModelSource
from preferent.text.modeling import model_card
from preferent.text.modeling.checkpoint_export import resolve_source

logger = logging.getLogger(__name__)

_STEP_DIRECTORY = re.compile(r"step-(\d+)")
_SAFETENSORS_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16}


class RunModel(NamedTuple):
    """`record` is the `config.json` of the run that saved the model."""

    record: dict[str, Any]
    step: int


def find_run_model(model_directory: Path) -> RunModel | None:
    """Return None unless `model_directory` is `RUN/model` or `RUN/step-N/model` of a text run."""
    parent = model_directory.parent
    if not model_directory.is_absolute() or model_directory.name != "model":
        return None
    record, match = read_stored_config(parent), None
    if not record and (match := _STEP_DIRECTORY.fullmatch(parent.name)):
        record = read_stored_config(parent.parent)
    if not record or "chat_template" not in record:
        return None
    return RunModel(record, int(match[1]) if match else record["steps"])


def resolve_step(run: str | Path, step: int, trust_remote_code: bool) -> ModelSource:
    run_directory = Path(run).expanduser().resolve()
    if not read_stored_config(run_directory):
        raise ConfigError(f"--step {step} needs a run directory, and {run} is not one. Omit --step.")
    directories = [*run_directory.glob("step-*/model"), *run_directory.glob("model")]
    references = {model.step: path for path in directories if (model := find_run_model(path))}
    if not (run_directory / "model").exists() and (metadata := read_checkpoint_metadata(run_directory)):
        references.setdefault(metadata["steps"], run_directory)
    if step not in references:
        steps = ", ".join(map(str, sorted(references)))
        raise ModelError(
            f"The run {run} has no model of step {step}. "
            + (f"Choose --step from {steps}." if steps else "It has no checkpoint of a text model.")
        )
    source = resolve_source(references[step], trust_remote_code)
    if (model := find_run_model(Path(source.name))) and model.step != step:
        raise ModelError(
            f"The run {run} has replaced its checkpoint of step {step}. Use --step {model.step}."
        )
    return source


def load_model_card(source: ModelSource) -> model_card.ModelCard:
    """A run from an earlier release has no card, so one is built from its files."""
    with source.translate_load_errors():
        if card := model_card.read_model_card(source.location.find_file(model_card.CARD_FILENAME)):
            return card
    if model := find_run_model(Path(source.name)):
        return model_card.build_model_card(model.record, model.step, read_summary(Path(source.name).parent))
    return model_card.build_export_card(None if has_local_base(source) else source.base_name)


def has_local_base(source: ModelSource) -> bool:
    return Path(source.base_name).is_absolute()


def find_base_dtype(source: ModelSource) -> torch.dtype:
    """Return the dtype of the first model that no run saved, since a run saves full weights in fp32."""
    visited_names = set()
    while source.base_name not in visited_names and (model := find_run_model(Path(source.base_name))):
        visited_names.add(source.base_name)
        reference = model.record.get("pinned", {}).get("model_directory", model.record["model"])
        try:
            with pin_commits(model.record.get("commits")):
                source = ModelSource(reference, source.trust_remote_code)
        except UserError:
            logger.warning(
                f"The initial model {reference} does not load, so its dtype is unknown. Set --dtype."
            )
            break
    if source.config.dtype in (torch.float32, *_SAFETENSORS_DTYPES.values()):
        return source.config.dtype
    with source.translate_load_errors(), safe_open(source.list_weight_files()[0], "pt") as file:
        names = {file.get_slice(key).get_dtype() for key in file.keys()}  # noqa: SIM118
    return next((dtype for name, dtype in _SAFETENSORS_DTYPES.items() if name in names), torch.float32)
