"""`sample`: generate completions for each prompt, score them, and optionally keep only the best of n."""

import datetime
import logging
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from preferent.common.arithmetic import ceil_div
from preferent.common.disk_list import DiskBackedList, encode_json
from preferent.common.progress import iterate_batches
from preferent.data.dataset import ExampleDataset
from preferent.data.reader import parse_columns, read_dataset
from preferent.data.records import Example
from preferent.data.writer import build_row, validate_output_path
from preferent.distributed.runtime import Runtime
from preferent.rewards.completion_group import CompletionGroup
from preferent.rewards.episode import Episode
from preferent.text.config import InferenceConfig, SampleConfig
from preferent.text.data.batching import MicroBatcher
from preferent.text.data.chat_renderer import ChatRenderer
from preferent.text.data.splits import describe_dropped_rows
from preferent.text.data.tokenized_dataset import TokenizedDataset, TokenizedExample
from preferent.text.generation.backend import GenerationBackend
from preferent.text.generation.sample_progress import DATE_KEY, SampleProgress
from preferent.text.judges.response_cache import make_cache_key
from preferent.text.modeling.checkpoint_export import resolve_source
from preferent.text.modeling.provenance import ANNOTATOR_SEPARATOR
from preferent.text.modeling.trainable_model import load_engine
from preferent.text.rollout.collector import (
    RolloutCollector,
    get_prompt_example,
    get_token_limit_notes,
    get_truncation_warnings,
)
from preferent.text.rollout.episode_metrics import EpisodeTotals
from preferent.text.rollout.reward_logging import serialize_score
from preferent.text.rollout.rewards import CompositeReward
from preferent.text.rollout.toolset import Toolset, load_toolset
from preferent.text.rollout.trajectory import RolloutGroup

logger = logging.getLogger(__name__)

_COMPLETIONS_PER_CHUNK = 512
# Columns of the input that describe its own completions, which the output replaces.
_STALE_COLUMNS = {"scores", "score", "cut", "responses", "completion", "group", "labeller", "reward_log"}


class CompletionGenerator:
    """A model and its tokenized prompts. The weights are not loaded until `load_backend` is called."""

    def __init__(
        self,
        model: str | Path,
        config: InferenceConfig,
        data: ExampleDataset,
        command: str,
        date: datetime.date | None = None,
        toolset: Toolset | None = None,
    ) -> None:
        self._config, self._data, self._toolset = config, data, toolset
        self._is_baseline = model != config.model
        self.source = resolve_source(model, config.trust_remote_code, config.quantize)
        self.source.require_language_model(command)
        self.renderer = ChatRenderer.from_config(self.source, config, date)
        self.tokenized = TokenizedDataset(data, self.renderer, config.max_length, prompts_only=True)
        self.notes = describe_dropped_rows(data, self.tokenized)
        self.notes += get_token_limit_notes(
            self.tokenized, config.max_new_tokens, self.renderer.context_length
        )

    def build_collector(self, runtime: Runtime) -> RolloutCollector:
        return RolloutCollector(
            self._config, self.renderer, self.tokenized.max_length, runtime, toolset=self._toolset
        )

    def load_backend(self, runtime: Runtime, collector: RolloutCollector) -> GenerationBackend:
        if self._config.rollout_server:
            # Imported here so that a command without a server does not load the HTTP client.
            from preferent.text.rollout.rollout_server import load_server_backend

            backend = load_server_backend(
                self._config,
                self.source,
                self.renderer,
                self.tokenized,
                runtime,
                collector.sampling_params,
                self._is_baseline,
            )
            if backend:
                return backend
        return collector.build_backend(load_engine(self.source, runtime, runtime.device_config.dtype))

    def iterate_chunks(self, runtime: Runtime) -> Iterator[list[TokenizedExample]]:
        chunk_size = ceil_div(
            _COMPLETIONS_PER_CHUNK * runtime.distributed.world_size, self._config.group_size
        )
        return map(
            self.tokenized.get_rows, iterate_batches("Sampling", range(len(self.tokenized)), chunk_size)
        )

    def is_last_row(self, row: TokenizedExample) -> bool:
        return row.example_index == self.tokenized.example_indices[-1]

    def log_truncation_warnings(self, truncated_count: int, collector: RolloutCollector) -> None:
        fraction = truncated_count / (len(self.tokenized) * self._config.group_size)
        for warning in get_truncation_warnings(fraction, collector.sampling_params):
            logger.warning(warning)

    def iterate_groups(
        self, runtime: Runtime, seed: list[int], environment_seed: list[int], allow_failed_calls: bool
    ) -> Iterator[list[RolloutGroup]]:
        """Yield an unscored group for each row of `tokenized`, chunk by chunk."""
        collector = self.build_collector(runtime)
        backend = self.load_backend(runtime, collector)
        truncated_count = 0
        for rows in self.iterate_chunks(runtime):
            groups = collector.generate_groups(
                backend, self._data, rows, self._config.group_size, seed, environment_seed
            )
            if not allow_failed_calls:
                collector.validate_tool_calls(groups, self.is_last_row(rows[-1]))
            truncated_count += sum(
                trajectory.truncated for group in groups for trajectory in group.trajectories
            )
            yield groups
        self.log_truncation_warnings(truncated_count, collector)


class SampleJob:
    """Completions and scores are stored chunk by chunk, under a digest of all their inputs.

    A resumed command therefore reuses only what is still valid: after a reward changes, the completions.
    """

    def __init__(
        self, config: SampleConfig, data: ExampleDataset, batcher: MicroBatcher, progress: SampleProgress
    ) -> None:
        self._toolset = toolset = load_toolset(config)
        data = toolset.prepare_dataset(data) if toolset else data
        self._config, self._data, self._runtime, self._progress = config, data, batcher.runtime, progress
        (date,) = progress.get_or_compute([DATE_KEY], lambda _: [datetime.date.today().isoformat()])
        self._generator = CompletionGenerator(
            config.model, config, data, "sample", datetime.date.fromisoformat(date), toolset
        )
        self._collector = self._generator.build_collector(batcher.runtime)
        self._reward = None
        if config.rewards or config.best or (toolset and toolset.reward):
            self._reward = CompositeReward(config, batcher, toolset)
        for note in self._generator.notes + (self._reward.validate(data) if self._reward else []):
            logger.info(note)
        self._sampling_key = make_cache_key(
            self._generator.source.fingerprint,
            self._generator.renderer.fingerprint,
            self._collector.sampling_params.to_dict(),
            [config.group_size, config.seed, batcher.runtime.device_config.precision],
        )
        if toolset:
            limits = [config.max_turns, config.tool_timeout, config.max_tool_tokens]
            self._sampling_key = make_cache_key(
                self._sampling_key, toolset.fingerprints, toolset.code_fingerprint, limits
            )
        sources = self._reward.sources if self._reward else []
        self._annotator = ANNOTATOR_SEPARATOR.join(source.name for source in sources)
        self._reward_key = make_cache_key(
            [(source.fingerprint, source.code_fingerprint) for source in sources],
            [list(config.reward_weights), config.label, config.server, config.get_request_fields()],
        )

    @cached_property
    def _backend(self) -> GenerationBackend:
        """A resumed command that has all completions never loads the model."""
        return self._generator.load_backend(self._runtime, self._collector)

    def iterate_output_rows(self) -> Iterator[dict[str, Any]]:
        truncated_count, episode_totals = 0, EpisodeTotals()
        for rows in self._generator.iterate_chunks(self._runtime):
            keys = [
                make_cache_key(self._sampling_key, row.example_index, row.tree[0].ids.tolist())
                for row in rows
            ]
            for group, result in self._get_scored_groups(rows, keys):
                truncated_count += sum(group.truncated)
                episode_totals.add(group.episodes)
                yield self._build_row(group, result["scores"], result["columns"])
        if self._toolset:
            logger.info(episode_totals.describe())
        self._generator.log_truncation_warnings(truncated_count, self._collector)
        for note in self._reward.get_notes() if self._reward else ():
            logger.info(note)

    def _get_scored_groups(
        self, rows: list[TokenizedExample], completion_keys: list[str]
    ) -> Iterator[tuple[CompletionGroup, dict[str, Any]]]:
        examples = [get_prompt_example(self._data, row) for row in rows]
        score_keys = [
            make_cache_key(self._reward_key, key, example.extra_columns, example.completions)
            for key, example in zip(completion_keys, examples, strict=True)
        ]

        def generate_records(indices: list[int]) -> list[Any]:
            return list(
                map(_serialize_completions, self._generate_groups([rows[index] for index in indices]))
            )

        def generate_scored_records(indices: list[int]) -> list[Any]:
            groups = self._generate_groups([rows[index] for index in indices])
            return list(zip(map(_serialize_completions, groups), self._compute_scores(groups), strict=True))

        if self._toolset and self._toolset.has_environment:
            # A reward may read the environment instances, which are not stored.
            stored = self._progress.get_or_compute(score_keys, generate_scored_records)
            return (
                (_deserialize_completions(example, record), result)
                for example, (record, result) in zip(examples, stored, strict=True)
            )
        records = self._progress.get_or_compute(completion_keys, generate_records)
        groups = list(map(_deserialize_completions, examples, records, strict=True))
        if not self._reward:
            return zip(groups, self._compute_scores(groups), strict=True)
        scores = self._progress.get_or_compute(
            score_keys, lambda indices: self._compute_scores([groups[index] for index in indices])
        )
        return zip(groups, scores, strict=True)

    def _generate_groups(self, rows: list[TokenizedExample]) -> list[CompletionGroup]:
        config = self._config
        groups = self._collector.generate_groups(
            self._backend, self._data, rows, config.group_size, [config.seed]
        )
        self._collector.validate_tool_calls(groups, self._generator.is_last_row(rows[-1]))
        return [group.completion_group for group in groups]

    def _compute_scores(self, groups: list[CompletionGroup]) -> list[dict[str, Any]]:
        if not self._reward:
            return [{"scores": None, "columns": {}} for _ in groups]
        batch = self._reward(groups)
        return [
            {"scores": [serialize_score(score) for score in scores], "columns": columns}
            for scores, columns in zip(batch.scores["reward"], batch.columns, strict=True)
        ]

    def _build_row(
        self, group: CompletionGroup, scores: list[float | None] | None, columns: dict[str, list[Any]]
    ) -> dict[str, Any]:
        fields: dict[str, Any]
        if self._config.best:
            assert scores
            best_index = int(np.argmax([-np.inf if score is None else score for score in scores]))
            example = group.select([best_index]).to_example()
            fields = {
                "completion": example.completions[0],
                "reward": scores[best_index],
                "cut": group.truncated[best_index],
            }
            fields["reward_log"] = {name: values[best_index] for name, values in columns.items()} or None
        else:
            example = group.to_example()
            fields = {"responses": list(example.completions), "scores": scores, "cut": list(group.truncated)}
            fields["reward_log"] = columns or None
        extra_columns = {
            name: value for name, value in example.extra_columns.items() if name not in _STALE_COLUMNS
        }
        fields = {"prompt": example.prompt, **fields, "labeller": self._annotator or None}
        return build_row(fields, example, extra_columns)


def _serialize_completions(group: CompletionGroup) -> list[Any]:
    """The order of the items is part of the format of `OUT.progress`."""
    episodes = [episode.to_dict() for episode in group.episodes]
    return [group.texts, group.token_ids, group.messages, group.truncated, *episodes]


def _deserialize_completions(example: Example, stored: list[Any]) -> CompletionGroup:
    texts, token_ids, messages, truncated, *episodes = stored
    return CompletionGroup(
        example, texts, token_ids, messages, truncated, list(map(Episode.from_dict, episodes))
    )


def sample_completions(config: SampleConfig) -> Path:
    data = read_dataset(config.data, parse_columns(config.columns), prompts_only=True)
    batcher = MicroBatcher(Runtime(config.precision), config.token_budget)
    output_path = Path(config.out).expanduser()
    validate_output_path(output_path)
    with SampleProgress(output_path, batcher.runtime.distributed) as progress:
        # The output file is opened only at the end, so that a kill leaves no partial file.
        rows = DiskBackedList[dict[str, Any]]()
        for row in SampleJob(config, data, batcher, progress).iterate_output_rows():
            if batcher.runtime.distributed.is_main:
                rows.append(encode_json(row).encode())
        return batcher.write_rows(output_path, (rows[index] for index in range(len(rows))))
