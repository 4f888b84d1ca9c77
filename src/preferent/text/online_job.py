"""The base of the online methods: collect a rollout, and take `config.updates` optimizer steps on it."""

import logging
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, get_args

import torch
from torch import Tensor, nn

from preferent.common.arithmetic import ceil_div
from preferent.data.dataset import ExampleDataset
from preferent.data.records import DatasetKind
from preferent.errors import RewardError
from preferent.runs.summary import EvaluationResult, Summary
from preferent.runs.training_loop import MicroBatchMetrics
from preferent.text.config import OnlineConfig
from preferent.text.data.prefix_tree import PrefixTree
from preferent.text.data.tokenized_dataset import TokenizedExample
from preferent.text.evaluation.online import evaluate_reward_gain
from preferent.text.generation.backend import GenerationBackend
from preferent.text.job import TextJob
from preferent.text.judges.checks import CHECK_PROMPT_COUNT, get_check_group_size
from preferent.text.modeling.value_head import ValueHead
from preferent.text.rollout.batch import RolloutBatch, RolloutMicroBatch, build_rollout_batch
from preferent.text.rollout.collector import (
    RolloutCollector,
    compute_group_metrics,
    get_token_limit_notes,
    get_truncation_warnings,
)
from preferent.text.rollout.reference_weights import ReferenceWeights
from preferent.text.rollout.reward_logging import compute_rollout_metrics
from preferent.text.rollout.rewards import CompositeReward
from preferent.text.rollout.rollout_logger import RolloutLogger, read_metrics
from preferent.text.rollout.toolset import load_toolset
from preferent.text.rollout.trajectory import RolloutGroup
from preferent.text.rollout.validation import validate_sampler_log_probs

if TYPE_CHECKING:  # A run without a server does not import the HTTP client.
    from preferent.text.rollout.prefetcher import RolloutPrefetcher
    from preferent.text.rollout.rollout_server import RolloutServer

logger = logging.getLogger(__name__)

_MIN_DEFAULT_ROLLOUTS = 30


class _ScoredRollout(NamedTuple):
    groups: list[RolloutGroup]
    metrics: dict[str, float]


class OnlineJob[ConfigType: OnlineConfig](TextJob[ConfigType]):
    """A method implements `loss`.

    It may also override `compute_advantages`, `has_gradient`, `resample_constant_groups` and
    `prepare_rollout`. `default_kl_coef` applies if a reward is learned and `--beta` is not set. With
    `trains_on_unscored`, completions whose reward is None stay in the rollout.
    """

    data_kinds = get_args(DatasetKind)
    tokenization_options: ClassVar = {"prompts_only": True}
    max_held_out_prompts = 200
    has_value_head: ClassVar[bool] = False
    trains_on_unscored: ClassVar[bool] = False
    default_kl_coef: ClassVar[float] = 0.02

    def __init__(self, config: ConfigType) -> None:
        self._toolset = toolset = load_toolset(config)
        super().__init__(config)
        if toolset:
            self.fingerprints |= toolset.fingerprints
            self.result_fingerprints["tools"] = toolset.code_fingerprint
        self._reward = reward = CompositeReward(config, self.work, toolset)
        self.fingerprints["reward"] = reward.fingerprint
        if reward.code_fingerprint:
            self.result_fingerprints["reward"] = reward.code_fingerprint
        self.notes += reward.validate(self.dataset.data)
        if self.dataset.eval_data is not self.dataset.data:
            self.notes += reward.validate(self.dataset.eval_data)
        prompts = self.dataset.tokenized
        self.notes += get_token_limit_notes(prompts, config.max_new_tokens, self.renderer.context_length)
        self.collector = RolloutCollector(
            config, self.renderer, prompts.max_length, self.runtime, reward, toolset
        )

        self.apply_defaults(beta=self.default_kl_coef if reward.is_learned else 0.0)
        assert self.config.beta is not None
        self.kl_coef: float = self.config.beta
        if reward.is_learned and self.default_kl_coef and not self.kl_coef:
            self.notes.append(
                "--beta 0 disables the KL penalty, so the policy may exploit errors of the learned reward."
            )
        self.checkpoint_alignment = config.updates
        self._has_logged_reward_notes = False
        self._has_validated_rollout = False
        # These exist only during training.
        self._server_resources = ExitStack()
        self._server: RolloutServer | None = None
        self._prefetcher: RolloutPrefetcher[Any] | None = None
        self._value_head: ValueHead | None = None
        self._backend: GenerationBackend | None = None
        self._reference: ReferenceWeights | None = None
        # The current rollout outlives an out-of-memory error, after which its step runs again.
        self._rollout_index = 0
        self._scored_rollout: _ScoredRollout | None = None
        self._rollout: RolloutBatch | None = None

    @abstractmethod
    def loss(self, micro_batch: RolloutMicroBatch) -> MicroBatchMetrics:
        """Return a micro-batch's term of the loss and the metrics. The step sums them over micro-batches."""

    def compute_advantages(self, rewards: Tensor) -> Tensor:
        """Return `RolloutBatch.scores`, by default the rewards. Both are (num_groups, group_size)."""
        return rewards

    def has_gradient(self, scores: Tensor) -> bool:
        """Whether a group with these `scores`, (num_scored_completions,), needs a forward pass."""
        return True

    def resample_constant_groups(self, groups: list[RolloutGroup], rollout_index: int) -> list[RolloutGroup]:
        """Return the groups to train on."""
        return groups

    def prepare_rollout(self, rollout: RolloutBatch) -> None:
        """Runs without gradients on the whole rollout, before its first update."""

    def compute_rewards(self, groups: list[RolloutGroup]) -> Tensor:
        """Return the rewards minus the truncation penalty, (num_groups, group_size). NaN means unscored."""
        metrics = compute_group_metrics(groups)
        return torch.from_numpy(metrics.get("reward", 0) - self.config.cut_penalty * metrics["cut_share"])

    def compute_log_probs_and_values(self, micro_batch: RolloutMicroBatch) -> tuple[Tensor, Tensor]:
        """Both are (num_tokens,). It requires `has_value_head`."""
        assert self._value_head is not None
        log_probs, hidden_states = self.engine.compute_log_probs_and_hidden_states(
            micro_batch.sequences, self.config.temperature, return_hidden_states=True
        )
        return log_probs, self._value_head(hidden_states)

    def collect_groups(
        self, rows: list[TokenizedExample], rollout_index: int, attempt: int = 0
    ) -> list[RolloutGroup]:
        """Sample and score a group for each row. `rollout_index` counts from 1."""
        groups = self._generate_groups(rows, self.config.group_size, rollout_index, attempt)
        return self.collector.score_groups(groups)

    def prepare_datasets(
        self, data: ExampleDataset, eval_data: ExampleDataset
    ) -> tuple[ExampleDataset, ExampleDataset]:
        if not self._toolset:
            return data, eval_data
        view = self._toolset.prepare_dataset(data)
        return view, view if eval_data is data else self._toolset.prepare_dataset(eval_data)

    def count_steps(self) -> int:
        epochs, rollouts_per_epoch = self.config.epochs, self.batch_sampler.steps_per_epoch
        rollout_count = (
            epochs * rollouts_per_epoch if epochs else max(rollouts_per_epoch, _MIN_DEFAULT_ROLLOUTS)
        )
        return self.config.max_steps or rollout_count * self.config.updates

    def get_teacher_digests(self) -> set[str]:
        return self._reward.get_teacher_digests()

    def execute(self) -> Summary:
        with self._server_resources:
            return super().execute()

    def build_model(self) -> nn.Module:
        if self.config.rollout_server:
            from preferent.text.rollout.rollout_server import RolloutServer

            self._server = RolloutServer(
                self.config, self.source, self.renderer, self.dataset.tokenized, self.runtime
            )
        return super().build_model()

    def build_auxiliary_modules(self) -> dict[str, nn.Module]:
        if not self.has_value_head:
            return {}
        self._value_head = ValueHead(self.engine.model.get_output_embeddings().weight.shape[1])
        return {"value_head": self._value_head}

    def get_lr_multipliers(self) -> dict[str, float]:
        # LoRA's default learning rate is 10 times higher already.
        return {"value_head": 3.0 if self.config.lora_rank else 30.0}

    def on_train_start(self) -> None:
        if self.kl_coef:
            self._reference = ReferenceWeights(self.engine.model, self.runtime)
        self.engine.matches_decoding = True
        self._backend = (
            self._open_server_backend() if self._server else self.collector.build_backend(self.engine)
        )
        skips_judge_check = self.config.allow_untrusted_judge or self.format_version == 1
        if not (skips_judge_check or self.run.read_checkpoint_step()):
            self._validate_judges()

    def losses(self, step: int) -> Iterator[MicroBatchMetrics]:
        rollout = self._get_rollout(step)
        if self.runtime.distributed.is_main:
            yield rollout.metrics
        for micro_batch in rollout.micro_batches:
            metrics = self.loss(micro_batch)
            mismatch_sums = micro_batch.compute_mismatch_sums()
            yield {
                **metrics,
                **{name: total / rollout.trained_token_count for name, total in mismatch_sums.items()},
            }

    def count_micro_batches(self) -> int:
        return len(self._rollout.micro_batches) if self._rollout else 0

    def reduce_memory_use(self) -> bool:
        """A lower token budget does not help generation, and rewards must not be called twice."""
        return self._scored_rollout is not None and super().reduce_memory_use()

    def get_step_trees(self, step: int) -> list[PrefixTree]:
        assert self._rollout
        return self._rollout.trees

    def on_train_end(self) -> None:
        super().on_train_end()
        self._server_resources.close()
        self._value_head = self._backend = self._reference = self._prefetcher = None
        self._scored_rollout = self._rollout = None

    def evaluate_model(self) -> EvaluationResult:
        # A reward may follow a schedule, so both models are scored with the final trainer state.
        self._update_trainer_state(self.run.total_steps)
        result = super().evaluate_model()
        self.notes += self._reward.get_notes() + self._rollout_logger.get_notes()
        return result

    def measure(self, rows: list[TokenizedExample]) -> EvaluationResult:
        result = self.compare_models(rows)
        truncated_fraction = result.estimates["cut_share"][0]
        self.notes += get_truncation_warnings(truncated_fraction, self.collector.sampling_params)
        return result

    def compare_models(self, rows: list[TokenizedExample]) -> EvaluationResult:
        return evaluate_reward_gain(
            self.collector,
            rows,
            self.dataset,
            self.get_model_pair(),
            self.work,
            self.renderer,
            self.config.seed,
        )

    @cached_property
    def _rollout_logger(self) -> RolloutLogger:
        return RolloutLogger(self.run.path, self.config.updates)

    def _open_server_backend(self) -> GenerationBackend:
        from preferent.text.rollout.prefetcher import RolloutPrefetcher

        def prepare_task(rollout_index: int) -> Callable[[GenerationBackend], Any]:
            return partial(
                self.collector.generate_local_groups,
                data=self.dataset.data,
                rows=self.rows(rollout_index),
                group_size=self.config.group_size,
                seed=[self.config.seed, rollout_index, 0],
            )

        assert self._server
        backend = self._server_resources.enter_context(
            self._server.open_training_backend(self.engine, self.collector.sampling_params, self.run.path)
        )
        rollout_count = ceil_div(self.run.total_steps, self.config.updates)
        prefetcher = RolloutPrefetcher(
            backend, prepare_task, self.config.max_staleness, rollout_count, self.runtime.distributed
        )
        self._prefetcher = self._server_resources.enter_context(closing(prefetcher))
        return backend

    @torch.no_grad()
    def _get_rollout(self, step: int) -> RolloutBatch:
        rollout_index = ceil_div(step, self.config.updates)
        if rollout_index != self._rollout_index:
            self._rollout_index, self._scored_rollout, self._rollout = rollout_index, None, None
        if self._scored_rollout is None:
            self._scored_rollout = self._collect_rollout(rollout_index, step)
        if self._rollout is None:
            rollout = self._build_rollout_batch(*self._scored_rollout)
            if self.runtime.distributed.is_main:
                self._rollout_logger.warn_of_failures(step, rollout.metrics)
            self._rollout = rollout
        self._rollout.limit_token_budget(self.work.token_budget)
        return self._rollout

    def _collect_rollout(self, rollout_index: int, step: int) -> _ScoredRollout:
        assert self._backend
        self._update_trainer_state(step - 1)
        self._backend.update_weights(policy_version=step - 1)
        rows = self.rows(rollout_index)
        if self._prefetcher:
            local_groups = self._prefetcher.get_rollout(rollout_index)
            groups = self.collector.score_groups(
                self.collector.gather_groups(self.dataset.data, rows, local_groups)
            )
        else:
            groups = self.collect_groups(rows, rollout_index)
        self.collector.validate_tool_calls(groups, is_last=step + self.config.updates > self.run.total_steps)
        metrics = compute_rollout_metrics(groups)
        if self._prefetcher:
            metrics["staleness"] = (step - 1 - groups[0].trajectories[0].policy_version) / self.config.updates
        if not self._has_validated_rollout:
            self._validate_first_rollout(groups, metrics, rollout_index)
            self._has_validated_rollout = True
        self._log_reward_output(groups, step)
        return _ScoredRollout(self.resample_constant_groups(groups, rollout_index), metrics)

    def _build_rollout_batch(self, groups: list[RolloutGroup], metrics: dict[str, float]) -> RolloutBatch:
        rewards = self.compute_rewards(groups)
        scores = self.compute_advantages(rewards).float()
        is_scored = ~rewards.isnan().numpy() | self.trains_on_unscored
        rollout = build_rollout_batch(
            groups,
            scores,
            is_scored,
            self.has_gradient,
            self.work,
            self.engine,
            is_off_policy=bool(self._server),
        )
        rollout.metrics |= metrics
        if self._reference:
            with self._reference.activate():
                for micro_batch in rollout.micro_batches:
                    micro_batch.reference_log_probs = self.engine.compute_token_log_probs(
                        micro_batch.sequences, self.config.temperature
                    )
        self.prepare_rollout(rollout)
        self.runtime.join_pending_passes()
        return rollout

    def _generate_groups(
        self, rows: list[TokenizedExample], group_size: int, *seed_tags: int
    ) -> list[RolloutGroup]:
        assert self._backend
        seed = [self.config.seed, *seed_tags]
        return self.collector.generate_groups(self._backend, self.dataset.data, rows, group_size, seed)

    def _validate_judges(self) -> None:
        if not (rewards := self._reward.get_judge_rewards()):
            return
        indices = self.rng(0).permutation(self.dataset.train_indices)[:CHECK_PROMPT_COUNT].tolist()
        rows = self.dataset.tokenized.get_rows(indices)
        # Training uses the seed tags (rollout_index >= 1, attempt), and evaluation uses (0, 0).
        groups = self._generate_groups(rows, get_check_group_size(len(indices)), 0, 1)
        for reward in rewards:
            logger.info(reward.require_trusted_judge([group.completion_group for group in groups]))

    def _validate_first_rollout(
        self, groups: list[RolloutGroup], metrics: dict[str, float], rollout_index: int
    ) -> None:
        """Runs on the first rollout of this process, which in a resumed run is not rollout 1."""
        if rollout_index == 1 and self._reward.sources and "reward" not in metrics:
            raise RewardError(
                "The reward returned None for every completion of step 1. Check that it suits the data."
            )
        for warning in get_truncation_warnings(metrics["cut_share"], self.collector.sampling_params):
            logger.warning(warning)
        if self._server:  # It has its own check, and importance weights correct what remains.
            return
        precision = self.runtime.device_config.precision
        validate_sampler_log_probs(
            groups, self.engine, self.config.temperature, precision, self.source.display_name
        )

    def _log_reward_output(self, groups: list[RolloutGroup], step: int) -> None:
        if self.runtime.distributed.is_main:
            self._rollout_logger.log_completions(step, groups)
        if not self._has_logged_reward_notes and (notes := self._reward.get_notes()):
            self._has_logged_reward_notes = True
            logger.info(" ".join(notes))

    def _update_trainer_state(self, completed_steps: int) -> None:
        steps_per_epoch = self.batch_sampler.steps_per_epoch * self.config.updates
        self._reward.trainer_state = replace(
            self._reward.trainer_state,
            global_step=completed_steps,
            max_steps=self.run.total_steps,
            epoch=completed_steps / steps_per_epoch,
            num_train_epochs=ceil_div(self.run.total_steps, steps_per_epoch),
            read_log_history=partial(read_metrics, self.run.path),
        )
