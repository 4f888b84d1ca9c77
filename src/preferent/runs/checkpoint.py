"""A run's tensor files, and the policy for when to write a checkpoint.

A checkpoint is `checkpoint.safetensors`, or under --shard a directory `checkpoint-STEP`.
"""

import json
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from preferent.common.atomic_io import STAGING_PREFIX, read_json, write_atomically
from preferent.errors import RunDirectoryError
from preferent.optim.adamw import read_master_weight

FORMAT_VERSION = 1
CHECKPOINT_INTERVAL_SECONDS = 300
CHECKPOINT_FILE = "checkpoint.safetensors"
SHARDED_METADATA_FILE = "preferent.json"
_METADATA_KEY = "facts"


class CheckpointPolicy:
    """Checkpoints are due every `save_every` steps, or else by time. It also keeps the training clock.

    `metadata` is that of the checkpoint being resumed, and `setup_seconds` is time that counts as training.
    """

    def __init__(
        self, save_every: int | None, metadata: Mapping[str, Any], setup_seconds: float = 0.0
    ) -> None:
        self._save_every = save_every
        self.saved_step: int = metadata.get("steps", 0)
        self._last_save_time = time.monotonic()
        self._start_time = self._last_save_time - setup_seconds - metadata.get("train_seconds", 0.0)

    @property
    def train_seconds(self) -> float:
        return time.monotonic() - self._start_time

    def is_due(self, step: int) -> bool:
        if self._save_every:
            return step // self._save_every > self.saved_step // self._save_every
        return time.monotonic() - self._last_save_time > CHECKPOINT_INTERVAL_SECONDS

    @contextmanager
    def record_save(self, step: int, world_size: int = 1) -> Iterator[dict[str, Any]]:
        """Yield the metadata for a checkpoint of `step`, which the block writes."""
        yield {"steps": step, "processes": world_size, "train_seconds": round(self.train_seconds, 3)}
        self.saved_step, self._last_save_time = step, time.monotonic()


def save_tensors(path: Path, tensors: dict[str, Tensor], metadata: Mapping[str, Any]) -> None:
    header = {"format_version": str(FORMAT_VERSION), _METADATA_KEY: json.dumps(metadata)}
    with write_atomically(path) as temporary_path:
        save_file(tensors, temporary_path, header)


def load_tensors(path: Path) -> dict[str, Tensor]:
    """Return an empty dict if `path` does not exist."""
    with _report_corruption(path):
        return load_file(path) if path.exists() else {}


def read_metadata(path: Path) -> dict[str, Any]:
    """Return an empty dict if `path` does not exist."""
    if not path.exists():
        return {}
    with _report_corruption(path), safe_open(path, "pt") as file:
        return json.loads(file.metadata()[_METADATA_KEY])


def get_sharded_path(run_directory: Path, step: int) -> Path:
    return run_directory / f"checkpoint-{step}"


def find_checkpoint(run_directory: Path) -> Path | None:
    """Return the latest checkpoint. There are two only after a kill between a save and its cleanup."""
    paths = _list_checkpoints(run_directory)
    return max(paths, key=lambda path: _read_checkpoint_metadata(path)["steps"], default=None)


def read_checkpoint_metadata(run_directory: Path) -> dict[str, Any]:
    """Return an empty dict if the run has no checkpoint."""
    path = find_checkpoint(run_directory)
    return _read_checkpoint_metadata(path) if path else {}


def open_checkpoint(run_directory: Path) -> Mapping[str, Tensor]:
    """Return the latest checkpoint, in either format. Its tensors are read only as they are used."""
    path = find_checkpoint(run_directory)
    if path and path.is_dir():
        from preferent.distributed.sharded_checkpoint import ShardedCheckpoint  # It is slow to import.

        return ShardedCheckpoint(path)
    return load_tensors(run_directory / CHECKPOINT_FILE)


def remove_other_checkpoints(latest_path: Path) -> None:
    for path in set(_list_checkpoints(latest_path.parent)) - {latest_path}:
        if path.is_dir():  # Once it has this name, it is no checkpoint, and the next start removes any rest.
            shutil.rmtree(path.rename(path.with_name(STAGING_PREFIX + path.name)))
        else:
            path.unlink()


@torch.no_grad()
def restore_parameters(model: nn.Module, checkpoint: Mapping[str, Tensor]) -> None:
    """Copy the checkpoint's master weights into the trainable parameters of `model`, one at a time."""
    for name, parameter in model.named_parameters():
        values = read_master_weight(checkpoint, name, parameter.numel()) if parameter.requires_grad else None
        if values is not None:
            parameter.view(-1)[: len(values)] = values


def fingerprint_module(module: nn.Module) -> str:
    digest = sha256()
    for tensor in module.state_dict().values():
        digest.update(tensor.cpu().numpy().tobytes())
    return digest.hexdigest()


def _list_checkpoints(run_directory: Path) -> list[Path]:
    # Other trainers write directories named `checkpoint-N` too.
    directories = [path.parent for path in run_directory.glob(f"checkpoint-*/{SHARDED_METADATA_FILE}")]
    return [*run_directory.glob(CHECKPOINT_FILE), *directories]


def _read_checkpoint_metadata(path: Path) -> dict[str, Any]:
    if not path.is_dir():
        return read_metadata(path)
    with _report_corruption(path):
        return read_json(path / SHARDED_METADATA_FILE)


@contextmanager
def _report_corruption(path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, json.JSONDecodeError) as error:
        raise RunDirectoryError(
            f"{path} is damaged ({error}). Restore it from a copy, or delete it to compute it again."
        ) from error
