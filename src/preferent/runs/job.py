"""The base of every torch method: build a model, train it, export it, and evaluate the exported model."""

import gc
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn

from preferent.common.formatting import format_count
from preferent.distributed.runtime import Runtime
from preferent.optim.adamw import Optimizer
from preferent.optim.mixed_precision_adamw import MixedPrecisionAdamW
from preferent.runs.config import RunConfig
from preferent.runs.run_directory import RunDirectory
from preferent.runs.stored_config import RUN_FORMAT_VERSION, read_stored_config
from preferent.runs.summary import EvaluationResult, Summary
from preferent.runs.throughput import Workload
from preferent.runs.trackers import validate_tracker_names
from preferent.runs.training_loop import MicroBatchMetrics, TrainingLoop

logger = logging.getLogger(__name__)


class Job[ConfigType: RunConfig](ABC):
    """A method implements `build_model`, `losses`, `export_model` and `evaluate_model`.

    Its `__init__` may set these attributes, which `RunDirectory` and `Method` document: `fingerprints`,
    `result_fingerprints`, `pinned`, `memory`, `checkpoint_alignment` and `setup_seconds`.
    """

    command: ClassVar[str]
    artifacts: ClassVar[tuple[str, ...]] = ()

    def __init__(self, config: ConfigType) -> None:
        validate_tracker_names(config.tracker)
        self.config = self._requested_config = config
        self.runtime = Runtime(config.precision)
        stored_config = read_stored_config(config.out) or {}
        self.format_version: int = stored_config.get("format_version", RUN_FORMAT_VERSION)
        self.pinned: dict[str, Any] = stored_config.get("pinned", {})
        if not self.runtime.device_config.is_precision_automatic:
            self.pinned.pop("automatic_precision", None)
        elif not stored_config:
            self.pinned["automatic_precision"] = True
        self.fingerprints: dict[str, Any] = {}
        self.result_fingerprints: dict[str, str] = {}
        self.memory: dict[str, torch.Tensor] = {}
        self.checkpoint_alignment = 1
        self.setup_seconds = 0.0

    @cached_property
    def run(self) -> RunDirectory:
        """It records the config and the fingerprints on first access, so `__init__` must not use it."""
        return RunDirectory(
            self.command,
            replace(self.config, precision=self.runtime.device_config.precision),  # type: ignore[arg-type]
            self.count_steps(),
            self.fingerprints,
            self.runtime.distributed,
            self.artifacts,
            self.result_fingerprints,
            self.pinned,
            self._requested_config,
        )

    def apply_defaults(self, **defaults: Any) -> None:
        """Set the options in `defaults` that are None."""
        unset_options = {
            name: value for name, value in defaults.items() if getattr(self.config, name) is None
        }
        self.config = replace(self.config, **unset_options)

    def rng(self, *keys: int) -> np.random.Generator:
        """A generator determined by the seed and `keys`, so that checkpoints need no RNG state."""
        return np.random.default_rng([self.config.seed, *keys, len(keys)])

    def count_steps(self) -> int:
        assert self.config.max_steps
        return self.config.max_steps

    @abstractmethod
    def build_model(self) -> nn.Module:
        """Return the model to train, with fp32 trainable parameters."""

    def build_auxiliary_modules(self) -> dict[str, nn.Module]:
        """Return modules that are trained and checkpointed with the model, but not exported."""
        return {}

    def get_lr_multipliers(self) -> dict[str, float]:
        """Return learning-rate multipliers, by parameter name prefix."""
        return {}

    def plan_memory(self) -> None:  # noqa: B027
        """Runs on every rank once the optimizer state exists, just before `on_train_start`."""

    def on_train_start(self) -> None:  # noqa: B027
        """Runs on the initial weights in the compute dtype, before a checkpoint is loaded."""

    @abstractmethod
    def losses(self, step: int) -> Iterator[MicroBatchMetrics]:
        """Yield each micro-batch's term of the loss and the metrics of `step`, which counts from 1."""

    def compute_step_losses(self, step: int) -> Iterator[MicroBatchMetrics]:
        """Yield `losses`, with any auxiliary term that the model's architecture adds."""
        return self.losses(step)

    def reduce_memory_use(self) -> bool:
        """Runs on every rank after a step ran out of memory. If it returns True, `losses` is called again."""
        return False

    def count_micro_batches(self) -> int | None:
        """Return this rank's number of backward passes in the current step, or None if it is constant.

        The gradient all-reduce overlaps the last one. A wrong count costs only time.
        """
        return None

    def get_workload(self, step: int) -> Workload | None:
        """Return the tokens and FLOPs of `step`, which has just run."""
        return None

    @abstractmethod
    def export_model(self, directory: Path) -> None:
        """Runs on rank 0 only."""

    def on_train_end(self) -> None:  # noqa: B027
        """Free whatever only training needed."""

    def finalize_model(self, directory: Path) -> None:  # noqa: B027
        """Runs on every rank, after `on_train_end` and before the exported model appears."""

    @abstractmethod
    def evaluate_model(self) -> EvaluationResult:
        """Evaluate the model in `run.model_directory`."""

    def execute(self) -> Summary:
        return self.run.execute(self._complete_run)

    def _complete_run(self) -> Summary:
        if not self.run.model_directory.exists():
            with ExitStack() as staging:
                with self._train():
                    directory = staging.enter_context(self.run.stage_model(self.export_model))
                with torch.no_grad():
                    self.on_train_end()
                    gc.collect()  # Patched layers hold reference cycles.
                    self.runtime.device_config.release_memory()
                    self.finalize_model(directory)
        logger.info("The model is saved. Evaluating it.")
        with torch.no_grad():
            return self.run.finish(self.evaluate_model())

    @contextmanager
    def _train(self) -> Iterator[None]:
        """The block has the trained model, and overlaps the writing of the last checkpoint."""
        device_config, world_size = self.runtime.device_config, self.runtime.distributed.world_size
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.config.seed)
            parameters = dict(self.build_model().to(device_config.device).named_parameters())
            for name, module in self.build_auxiliary_modules().items():
                parameters.update(module.to(device_config.device).named_parameters(name))
        start_time = time.monotonic()
        parameter_count = sum(
            parameter.numel() for parameter in parameters.values() if parameter.requires_grad
        )
        sharding = f", sharded across {world_size} processes" if self.runtime.fsdp_model else ""
        logger.info(
            f"Training {parameter_count:,} parameters for {format_count(self.run.total_steps, 'step')}, "
            f"on {device_config.device.type} in {device_config.precision}{sharding}."
        )
        optimizer = _build_optimizer(parameters, self.runtime, self.get_lr_multipliers())
        self.plan_memory()
        self.on_train_start()
        self.runtime.join_pending_passes()
        loop = TrainingLoop(self.run, self.runtime, self, optimizer)
        with loop.train(self.setup_seconds + time.monotonic() - start_time):
            optimizer.release()
            yield


def _build_optimizer(
    parameters: Mapping[str, nn.Parameter], runtime: Runtime, lr_multipliers: Mapping[str, float]
) -> Optimizer:
    if runtime.fsdp_model is None:
        return MixedPrecisionAdamW(parameters, runtime.device_config, runtime.distributed, lr_multipliers)
    from preferent.optim.sharded_adamw import ShardedAdamW  # Importing DTensor is slow.

    return ShardedAdamW(parameters, runtime.fsdp_model, runtime.distributed, lr_multipliers)
