"""The base of every text method: it connects the dataset, the model and the held-out evaluation."""

import logging
import os
import time
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

from preferent.common.paths import split_source_path
from preferent.data.dataset import ExampleDataset
from preferent.data.records import DatasetKind
from preferent.errors import ConfigError, DataError, UserError
from preferent.runs.batch_sampler import BatchSampler
from preferent.runs.job import Job
from preferent.runs.overlap import run_overlapped
from preferent.runs.stored_config import RUN_FORMAT_VERSION, UPGRADE_STEP, inherit_version_1_defaults
from preferent.runs.summary import EvaluationResult, describe_small_sample
from preferent.runs.throughput import Workload
from preferent.runs.training_loop import MicroBatchMetrics
from preferent.text.config import TrainConfig
from preferent.text.data.batching import MicroBatcher
from preferent.text.data.chat_renderer import ChatRenderer
from preferent.text.data.prefix_tree import PrefixTree
from preferent.text.data.splits import DatasetSplits, read_datasets
from preferent.text.data.tokenized_dataset import TokenizedExample
from preferent.text.data.trained_prompts import save_trained_prompts
from preferent.text.evaluation.model_pair import ModelPair
from preferent.text.judges.checks import require_trusted_labels
from preferent.text.model_source import ModelSource
from preferent.text.modeling import provenance
from preferent.text.modeling.checkpoint_export import copy_provenance, resolve_source
from preferent.text.modeling.engine import Engine
from preferent.text.modeling.load_balancing import add_load_balancing_loss
from preferent.text.modeling.memory_planner import MemoryPlanner
from preferent.text.modeling.model_card import build_model_card
from preferent.text.modeling.trainable_model import TrainableModel

logger = logging.getLogger(__name__)

BASE_HIDDEN_SIZE = 576
LORA_LR_MULTIPLIER, MAX_DEFAULT_LORA_LR = 10, 1e-3


class TextJob[ConfigType: TrainConfig](Job[ConfigType]):
    """A method sets `command`, `data_kinds` and `base_lr`, and implements `losses` and `measure`.

    `base_lr` is the default learning rate up to a hidden size of `BASE_HIDDEN_SIZE`, and
    `tokenization_options` are keyword arguments of `TokenizedDataset`.
    """

    data_kinds: ClassVar[tuple[DatasetKind, ...]]
    base_lr: ClassVar[float]
    tokenization_options: ClassVar[dict[str, bool]] = {}
    trains_reward_model: ClassVar[bool] = False
    max_held_out_prompts: ClassVar[int] = 1000

    def __init__(self, config: ConfigType) -> None:
        config = inherit_version_1_defaults(config)
        super().__init__(config)
        self._is_sharded = _resolve_sharding(config.shard)
        self._trainable_model: TrainableModel | None = None

        # The data is read first, so that an invalid file is reported before a model is downloaded.
        with self._append_upgrade_step():
            data, eval_data = read_datasets(config, self.command, self.data_kinds, self.format_version)
        sources = (source for source in (config.data, config.eval_data) if isinstance(source, str))
        self._hub_datasets = [source for source in sources if not split_source_path(source)[0]]
        data, eval_data = self.prepare_datasets(data, eval_data)
        self.source = resolve_source(config.model, config.trust_remote_code, config.quantize)
        if Path(self.source.name).is_dir():
            self.pinned["model_directory"] = self.source.name
        if not self.trains_reward_model:
            self.source.require_language_model(self.command)
        uses_labels = not self.tokenization_options.get("prompts_only")
        if uses_labels and not config.allow_untrusted_judge and self.format_version != 1:
            require_trusted_labels(config.data, data)
        self.renderer = ChatRenderer.from_config(
            self.source, config, self._pin_template_date(), self.format_version
        )
        self.work = MicroBatcher(self.runtime, config.token_budget)

        with self._append_upgrade_step():
            self.dataset = run_overlapped(partial(self._split_datasets, data, eval_data), self._preload_model)

        self.requested_max_length = config.max_length
        self.apply_defaults(
            lr=compute_default_lr(self.base_lr, self.source.hidden_size, uses_lora=config.lora_rank > 0),
            # An accelerator's budget is planned at each start, from the available memory.
            token_budget=self.work.token_budget if self.runtime.device_config.is_cpu else None,
            max_length=self.dataset.tokenized.max_length,
        )
        self.batch_sampler = BatchSampler(self.dataset.train_indices, config.batch_size, config.seed)
        self.notes = self.dataset.notes
        self.fingerprints = self.dataset.fingerprints | {
            "model": self.source.fingerprint,
            "chat_template": self.renderer.fingerprint,
        }

    @property
    def engine(self) -> Engine:
        """The model in training. It is available from `build_model` until `on_train_end`."""
        return self._get_trainable_model().engine

    def rows(self, step: int) -> list[TokenizedExample]:
        """Return the rows that all ranks together train on in `step`."""
        return self.dataset.tokenized.get_rows(self.batch_sampler(step))

    @abstractmethod
    def measure(self, rows: list[TokenizedExample]) -> EvaluationResult:
        """Evaluate the exported model on the held-out `rows`."""

    def prepare_datasets(
        self, data: ExampleDataset, eval_data: ExampleDataset
    ) -> tuple[ExampleDataset, ExampleDataset]:
        """Runs before tokenization. Without --eval-data, both must stay the same object."""
        return data, eval_data

    def count_steps(self) -> int:
        return self.config.max_steps or self.config.epochs * self.batch_sampler.steps_per_epoch

    def get_teacher_digests(self) -> set[str]:
        """Return the digests of the annotators, judges and rewards whose feedback this run trains on."""
        return provenance.collect_annotator_hashes(self.dataset.data)

    def get_step_trees(self, step: int) -> list[PrefixTree]:
        """Return the trees that all ranks together train on in `step`."""
        return [row.tree for row in self.rows(step)]

    def get_model_pair(self, model_directory: Path | None = None) -> ModelPair:
        """Return the initial model and the one in `model_directory`, by default the run's exported model."""
        directory, config = model_directory or self.run.model_directory, self.config
        # With --quantize both are quantized, or a merged model would get credit for its higher precision.
        trained = ModelSource(directory, config.trust_remote_code, self.source.quantize)
        return ModelPair(self.source, trained, self.runtime, self._is_sharded)

    def build_model(self) -> nn.Module:
        for note in self.notes:
            logger.info(note)
        train_count, held_out_count = len(self.dataset.train_indices), len(self.dataset.held_out_indices)
        logger.info(f"Rows: {train_count:,} to train on, and {held_out_count:,} held out.")
        if self.runtime.distributed.is_main:
            self._save_provenance(self.run.path)
        if self._trainable_model is None:
            self._load_model()
        return self.engine.model

    def plan_memory(self) -> None:
        MemoryPlanner(self.engine.model, self.work).plan(self.config.activation_checkpointing)

    def reduce_memory_use(self) -> bool:
        return MemoryPlanner(self.engine.model, self.work).reduce_memory_use()

    def count_micro_batches(self) -> int | None:
        return self.work.local_count

    def get_workload(self, step: int) -> Workload:
        return self._get_trainable_model().flop_counter.compute_workload(self.get_step_trees(step))

    def compute_step_losses(self, step: int) -> Iterator[MicroBatchMetrics]:
        # As in TRL, a reward model gets no auxiliary loss. A version-1 run began without one.
        if self.trains_reward_model or self.format_version == 1:
            return self.losses(step)
        get_trees = partial(self.get_step_trees, step)
        return add_load_balancing_loss(self.losses(step), self.engine, self.runtime, self.memory, get_trees)

    def export_model(self, directory: Path) -> None:
        self._get_trainable_model().export(directory, self.renderer)
        copy_provenance(self.run.path, directory)
        self._save_model_card(directory)

    def on_train_end(self) -> None:
        self._trainable_model = None

    def evaluate_model(self) -> EvaluationResult:
        if rows := self.dataset.get_held_out_rows():
            result = self.measure(rows)
            prompt_count = len(set(self.dataset.held_out_prompt_keys))
            if self.dataset.contamination:
                result = replace(result, better=False, reason=self.dataset.contamination)
                result.details["contaminated"] = True
            elif result.better and (caveat := describe_small_sample(prompt_count, "held-out prompt")):
                result = replace(result, better=False, reason=f"{caveat}.")
        else:
            result = EvaluationResult(
                False, "nothing was held out. Pass --eval-data, or an --eval-fraction above 0."
            )
        result.details |= {"data": self.dataset.summarize_rows(), "notes": self.notes}
        if self.runtime.distributed.is_main:
            self._save_model_card(self.run.model_directory, result.to_dict())
        return result

    def _split_datasets(self, data: ExampleDataset, eval_data: ExampleDataset) -> DatasetSplits:
        start_time = time.monotonic()
        dataset = DatasetSplits(
            data,
            eval_data,
            self.renderer,
            max_length=self.config.max_length,
            eval_fraction=self.config.eval_fraction,
            max_held_out_prompts=self.max_held_out_prompts,
            tokenization_options=self.tokenization_options,
            format_version=self.format_version,
        )
        dataset.exclude_trained_prompts(self.source)
        self.setup_seconds = time.monotonic() - start_time
        return dataset

    def _preload_model(self) -> None:
        """Runs during tokenization. An existing run may be finished, or in use by another process."""
        # Sharding runs collectives, and image processing depends on the default dtype, which a load changes.
        is_safe = not self._is_sharded and not self.source.is_multimodal
        if is_safe and not Path(self.config.out).expanduser().exists():
            self._load_model()

    def _load_model(self) -> None:
        self._trainable_model = TrainableModel(
            self.source,
            self.config,
            self.runtime,
            self.trains_reward_model,
            self._is_sharded,
            renderer=self.renderer,
            format_version=self.format_version,
        )

    def _get_trainable_model(self) -> TrainableModel:
        if self._trainable_model is None:
            raise RuntimeError("The model exists only between build_model() and on_train_end().")
        return self._trainable_model

    def _pin_template_date(self) -> date:
        """Some chat templates render the date, and a resumed run must produce the same tokens."""
        today = self.runtime.distributed.broadcast_object(date.today().isoformat())
        return date.fromisoformat(self.pinned.setdefault("template_date", today))

    def _save_provenance(self, directory: Path) -> None:
        feedback_sources = provenance.load_feedback_sources(self.source) | self.get_teacher_digests()
        provenance.save_feedback_sources(directory, feedback_sources)
        save_trained_prompts(directory, self.source, self.dataset.collect_prompt_digests())

    def _save_model_card(self, directory: Path, summary: dict[str, Any] | None = None) -> None:
        build_model_card(self.run.record, self.run.total_steps, summary, self._hub_datasets).save(directory)

    @contextmanager
    def _append_upgrade_step(self) -> Iterator[None]:
        """If the data of a run from an earlier release is now invalid, say how to continue that run."""
        try:
            yield
        except UserError as error:
            if self.format_version == RUN_FORMAT_VERSION:
                raise
            raise DataError(f"{error}\n{UPGRADE_STEP.format(run_directory=self.config.out)}") from error


def compute_default_lr(base_lr: float, hidden_size: int, uses_lora: bool) -> float:
    """Scale `base_lr` down for a wider model, by a factor of 19 at a hidden size of 4096, and round it."""
    lr = base_lr * min(1.0, BASE_HIDDEN_SIZE / hidden_size) ** 1.5
    if uses_lora:
        lr = min(LORA_LR_MULTIPLIER * lr, MAX_DEFAULT_LORA_LR)
    return float(f"{lr:.2g}")


def _resolve_sharding(is_requested: bool) -> bool:
    """Return whether to use FSDP, which --shard or `accelerate launch --use_fsdp` selects."""
    if torch.distributed.is_initialized():
        return is_requested or os.environ.get("ACCELERATE_USE_FSDP") == "true"
    if is_requested:
        raise ConfigError(
            "--shard needs a process group. Start the command with torchrun or accelerate launch, "
            "or omit --shard."
        )
    return False
