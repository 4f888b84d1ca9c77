"""Opens an unfinished run as a model, by exporting its last checkpoint to `RUN/step-N/model`."""

import logging
import shutil
from collections.abc import Mapping
from dataclasses import fields
from os import PathLike
from pathlib import Path
from typing import Any

from filelock import FileLock
from torch import Tensor

from preferent.common import atomic_io
from preferent.common.hub_commits import pin_commits
from preferent.distributed.runtime import Runtime
from preferent.errors import ModelError, UserError
from preferent.runs.checkpoint import (
    find_checkpoint,
    open_checkpoint,
    read_checkpoint_metadata,
    restore_parameters,
)
from preferent.runs.stored_config import PROVENANCE_FILES, read_stored_config
from preferent.text.config import TrainConfig
from preferent.text.data.chat_renderer import ChatRenderer
from preferent.text.model_source import ModelSource
from preferent.text.modeling import provenance
from preferent.text.modeling.model_card import build_model_card
from preferent.text.modeling.trainable_model import TrainableModel

logger = logging.getLogger(__name__)


def resolve_source(
    model: str | PathLike[str], trust_remote_code: bool = False, quantize: str | None = None
) -> ModelSource:
    """Like `ModelSource`, but `model` may also be a text run that has a checkpoint and no model yet."""
    run_directory = Path(model).expanduser()
    if not (run_directory / "model").exists() and find_checkpoint(run_directory):
        stored_config = read_stored_config(run_directory)
        if stored_config and "chat_template" in stored_config:
            model = _export_checkpoint(run_directory, stored_config, trust_remote_code)
    return ModelSource(model, trust_remote_code, quantize)


def copy_provenance(run_directory: Path, model_directory: Path) -> None:
    for name in PROVENANCE_FILES:
        if (run_directory / name).exists():
            shutil.copy(run_directory / name, model_directory)


def _open_latest_checkpoint(run_directory: Path) -> tuple[int, Mapping[str, Tensor]]:
    """A running job may replace its checkpoint between the reads of the step and of the tensors."""
    while True:
        step, checkpoint = read_checkpoint_metadata(run_directory)["steps"], open_checkpoint(run_directory)
        if step == read_checkpoint_metadata(run_directory)["steps"]:
            return step, checkpoint


def _export_checkpoint(run_directory: Path, stored_config: dict[str, Any], trust_remote_code: bool) -> Path:
    step, checkpoint = _open_latest_checkpoint(run_directory)
    model_directory = run_directory / f"step-{step}" / "model"
    logger.info(f"{run_directory} is not finished, so its checkpoint of step {step} is used.")
    model_directory.parent.mkdir(exist_ok=True)
    # Every rank of a distributed command runs this export.
    with FileLock(model_directory.with_name(".lock")):
        if model_directory.exists():
            return model_directory
        source = _resolve_starting_model(run_directory, stored_config, trust_remote_code)
        option_names = {field.name for field in fields(TrainConfig)} & stored_config.keys() - {"epochs"}
        config = TrainConfig(**{name: stored_config[name] for name in option_names})
        format_version = stored_config["format_version"]
        renderer = ChatRenderer.from_config(source, config, format_version=format_version)
        is_reward_model = stored_config["command"] == "reward"
        trainable_model = TrainableModel(
            source,
            config,
            Runtime("fp32"),
            is_reward_model,
            renderer=renderer,
            format_version=format_version,
        )
        restore_parameters(trainable_model.engine.model, checkpoint)
        with atomic_io.write_atomically(model_directory) as staging_directory:
            trainable_model.export(staging_directory, renderer)
            provenance.save_feedback_sources(staging_directory, provenance.load_feedback_sources(source))
            copy_provenance(run_directory, staging_directory)
            build_model_card(stored_config, step).save(staging_directory)
    return model_directory


def _resolve_starting_model(
    run_directory: Path, stored_config: dict[str, Any], trust_remote_code: bool
) -> ModelSource:
    # Version 1 recorded the path as it was typed, which may be relative to another working directory.
    model = stored_config.get("pinned", {}).get("model_directory", stored_config["model"])
    problem = f"The checkpoint in {run_directory} needs the model that the run started from, {model}."
    try:
        with pin_commits(stored_config.get("commits")):
            source = ModelSource(model, trust_remote_code, stored_config.get("quantize"))
    except UserError as error:
        raise ModelError(f"{problem} {error}") from error
    if source.fingerprint != stored_config["fingerprints"]["model"]:
        raise ModelError(f"{problem} That model now has other weights. Restore them.")
    return source
