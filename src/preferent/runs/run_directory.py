"""The run directory: its lock, its files, and the lifecycle that every command with a run shares."""

import json
import logging
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch import Tensor

from preferent.common.atomic_io import remove_stale_writes, write_atomically, write_json
from preferent.common.hub_commits import get_loaded_commits
from preferent.distributed.context import DistributedContext
from preferent.errors import RunDirectoryError, UserError
from preferent.runs import checkpoint
from preferent.runs.held_out import HELD_OUT_FILE, write_held_out_results
from preferent.runs.reporting.html_report import write_report
from preferent.runs.reporting.settings import EXPLICIT_OPTIONS_KEY, list_explicit_options
from preferent.runs.run_status import STOP_FILE, record_stop
from preferent.runs.stored_config import (
    LOCK_FILE,
    PRELIMINARY_FILES,
    REFERENCE_FILES,
    RUN_FORMAT_VERSION,
    has_other_files,
    has_results,
    has_started,
    read_config,
    read_stored_config,
    serialize_option,
    validate_resume,
)
from preferent.runs.summary import EvaluationResult, Summary, read_summary

logger = logging.getLogger(__name__)

_RECORDED_LIBRARIES = (
    "preferent", "torch", "transformers", "accelerate", "peft", "diffusers", "gymnasium", "mujoco", "envpool",
)  # fmt: skip


class RunDirectory:
    """The directory `config.out`. Every rank calls every method, and only rank 0 writes.

    Args:
        fingerprints: Digests of the inputs, by option name. A run resumes only if they are unchanged.
        artifacts: Files that are derived from the model, and are archived with it when the run is extended.
        result_fingerprints: Digests that may change while the run is stopped, but not once it is finished.
        pinned: Values that the first start resolved, such as the date, for every later start to use.
        requested_config: `config` before its defaults were resolved, so that the report can fold those.
    """

    def __init__(
        self,
        command: str,
        config: Any,
        total_steps: int,
        fingerprints: Mapping[str, Any],
        distributed: DistributedContext,
        artifacts: tuple[str, ...] = (),
        result_fingerprints: Mapping[str, str] | None = None,
        pinned: Mapping[str, Any] | None = None,
        requested_config: Any = None,
    ) -> None:
        self.config, self.total_steps, self.distributed = config, total_steps, distributed
        self._artifacts = artifacts
        self.path = Path(config.out).expanduser()
        self.model_directory = self.path / "model"
        stored = read_stored_config(self.path)
        self.record: dict[str, Any] = {
            "format_version": stored["format_version"] if stored else RUN_FORMAT_VERSION,
            "command": command,
            **{field.name: serialize_option(getattr(config, field.name)) for field in fields(config)},
            EXPLICIT_OPTIONS_KEY: list_explicit_options(requested_config or config),
            "steps": total_steps,
            "fingerprints": dict(fingerprints),
            "result_fingerprints": dict(result_fingerprints or {}),
            "commits": get_loaded_commits(),
            "pinned": dict(pinned or {}),
            "versions": dict(_read_library_versions()),
        }
        self._lock = FileLock(self.path / LOCK_FILE, blocking=False)

    def execute(self, complete_run: Callable[[], Summary]) -> Summary:
        """Lock the directory, and return its summary if the run is finished, else that of `complete_run`."""
        with self:
            if summary := self.read_summary():
                hint = " A larger --max-steps extends it." if hasattr(self.config, "max_steps") else ""
                logger.info(f"{self.path} is finished.{hint}")
                return summary
            return complete_run()

    def __enter__(self) -> RunDirectory:
        with self.distributed.broadcast_errors():
            try:
                if self.distributed.is_main:
                    self._acquire_lock()
                    self._write_config()
                    (self.path / STOP_FILE).unlink(missing_ok=True)
            except UserError:
                self._lock.release()
                raise
        return self

    def __exit__(self, error_type: type | None, error: BaseException | None, traceback: object) -> None:
        # A run that failed before its first checkpoint must not block the corrected command.
        if isinstance(error, UserError) and self.distributed.is_main and not has_results(self.path):
            self._remove_files(PRELIMINARY_FILES)
            write_json(self.path / "config.json", self.record)  # For `preferent report`.
        if error and self.distributed.is_main:
            record_stop(self.path, error)
        self._lock.release()

    def save_tensors(
        self, name: str, tensors: dict[str, Tensor], metadata: Mapping[str, Any] | None = None
    ) -> None:
        if self.distributed.is_main:
            checkpoint.save_tensors(self.path / f"{name}.safetensors", tensors, metadata or {})

    def load_tensors(self, name: str) -> dict[str, Tensor]:
        return checkpoint.load_tensors(self.path / f"{name}.safetensors")

    def read_metadata(self, name: str) -> dict[str, Any]:
        return checkpoint.read_metadata(self.path / f"{name}.safetensors")

    def read_checkpoint_step(self) -> int:
        return checkpoint.read_checkpoint_metadata(self.path).get("steps", 0)

    def log_metrics(self, metrics: Mapping[str, Any], durable: bool) -> None:
        if self.distributed.is_main:
            with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
                file.write(json.dumps(metrics) + "\n")
                if durable:
                    file.flush()
                    os.fsync(file.fileno())

    def truncate_metrics(self, line_count: int) -> None:
        """Keep the first `line_count` entries, and drop those logged after the last checkpoint."""
        if self.distributed.is_main:
            with (self.path / "metrics.jsonl").open("a+b") as file:
                file.seek(0)
                file.truncate(sum(len(file.readline()) for _ in range(line_count)))

    def save_model(self, write_model: Callable[[Path], None]) -> None:
        with self.stage_model(write_model):
            pass

    @contextmanager
    def stage_model(self, write_model: Callable[[Path], None]) -> Iterator[Path]:
        """Like `save_model`, but every rank may use the written directory before it appears as `model`."""
        with ExitStack() as stack:
            directory = self.model_directory
            if self.distributed.is_main:
                directory = stack.enter_context(write_atomically(self.model_directory))
                write_model(directory)
            yield self.distributed.broadcast_object(directory)
            self.distributed.barrier()
        self.distributed.barrier()

    def read_summary(self) -> Summary | None:
        return read_summary(self.path)

    def finish(self, result: EvaluationResult, **entries: Any) -> Summary:
        if result.held_out and self.distributed.is_main:
            write_held_out_results(self.path, result.held_out)
        metadata = checkpoint.read_checkpoint_metadata(self.path)
        return self.write_summary({**metadata, **result.to_dict(), **entries})

    def write_summary(self, content: Mapping[str, Any]) -> Summary:
        summary = Summary(content, self.path)
        if self.distributed.is_main:
            # The summary is written last, since it marks the run as finished.
            write_report([summary], self.path / "report.html")
            write_json(self.path / "summary.json", summary)
        self.distributed.barrier()
        return summary

    def _acquire_lock(self) -> None:
        for path in (self.path, *self.path.parents):
            if path.is_file():
                raise RunDirectoryError(f"--out {self.path}: {path} is a file. Name a new directory.")
        if has_other_files(self.path):
            try:
                read_config(self.path)
            except RunDirectoryError as error:
                raise RunDirectoryError(f"{error} It is not empty either, so name another --out.") from error
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise RunDirectoryError(
                f"Another process is running in {self.path}. Wait, or name another --out."
            ) from None
        remove_stale_writes(self.path)

    def _write_config(self) -> None:
        if (self.path / "config.json").exists():
            stored = read_config(self.path)
            if stored == self.record:
                return
            if not has_started(self.path):
                self._remove_files(PRELIMINARY_FILES)
            else:
                validate_resume(self.path, self.config, stored, self.record)
                if self.total_steps != stored["steps"]:
                    self._archive_results(stored["steps"])
                elif (self.path / "summary.json").exists():
                    return
                if stored.get("precision") != self.record.get("precision"):
                    self._remove_files([REFERENCE_FILES])  # Policy and reference must share a precision.
        write_json(self.path / "config.json", self.record)

    def _remove_files(self, patterns: Iterable[str]) -> None:
        for pattern in patterns:
            for path in self.path.glob(pattern):
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()

    def _archive_results(self, step: int) -> None:
        """Move the results of a run that is being extended to `step-N`."""
        if self.model_directory.exists() and not self.read_checkpoint_step():
            raise RunDirectoryError(
                f"{self.path} has no checkpoint to extend. Give it as --model, with another --out."
            )
        archive_directory = self.path / f"step-{step}"
        for name in ("summary.json", "report.html", HELD_OUT_FILE, "model", *self._artifacts):
            if (self.path / name).exists():
                archive_directory.mkdir(exist_ok=True)
                # An export of the last checkpoint may be there already, with the same weights.
                shutil.rmtree(archive_directory / name, ignore_errors=True)
                (self.path / name).rename(archive_directory / name)


@cache
def _read_library_versions() -> dict[str, str]:
    return {name: version(name) for name in _RECORDED_LIBRARIES if find_spec(name)}
