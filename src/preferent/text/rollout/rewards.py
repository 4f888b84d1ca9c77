"""A command's rewards: functions, reward models, classifiers and LLM judges, and their weighted sum."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from preferent.data.records import Example
from preferent.errors import ConfigError, ModelError
from preferent.rewards.base import RewardContext, RewardFunction, TrainerState
from preferent.rewards.completion_group import CompletionGroup
from preferent.rewards.loading import load_function_reward
from preferent.rewards.scoring import combine_scores
from preferent.runs.config import RunConfig
from preferent.text.config import JUDGE_PREFIX, SamplingConfig
from preferent.text.data.batching import MicroBatcher
from preferent.text.judges.checks import require_trusted_judge
from preferent.text.judges.fingerprints import serialize_score_template
from preferent.text.judges.llm_judge import LLMJudge
from preferent.text.judges.trust_report import describe_label_sources
from preferent.text.modeling import provenance
from preferent.text.modeling.checkpoint_export import resolve_source
from preferent.text.rollout.distributed_reward import DistributedReward, RewardOutput, score_across_processes
from preferent.text.rollout.rubric_reward import RubricReward
from preferent.text.rollout.scorer import Scorer
from preferent.text.rollout.toolset import Toolset

_JUDGE_SCALE_MIDPOINT, _JUDGE_SCALE_HALF_WIDTH = 5.5, 4.5


class RewardSource(NamedTuple):
    """A reward and its identity.

    `name` is the same in every command that uses the reward. `teacher_digests` identify the feedback sources
    that a learned reward was trained on.
    """

    reward: RewardFunction
    name: str
    fingerprint: str
    is_learned: bool = True
    teacher_digests: frozenset[str] = frozenset()

    @property
    def code_fingerprint(self) -> str | None:
        """A digest of a reward function's code, or None for any other reward."""
        return self.reward.code_fingerprint


def load_reward_source(spec: Any, config: Any, batcher: MicroBatcher) -> RewardSource:
    """Load the reward that `spec`, one value of `--reward`, names."""
    if str(spec).startswith(JUDGE_PREFIX):
        return _load_judge_source(str(spec).removeprefix(JUDGE_PREFIX), config, batcher)
    if function := load_function_reward(spec):
        # The fingerprint is only the name, so that an interrupted run resumes after its function is fixed.
        reward = DistributedReward(function, batcher.runtime.distributed)
        return RewardSource(reward, function.name, function.name, is_learned=False)
    return _load_model_source(spec, config, batcher)


def load_environment_source(toolset: Toolset) -> RewardSource:
    """Return the reward of the environment's `get_reward`."""
    if not toolset.reward:
        raise ConfigError(
            "--environment has no method get_reward, and nothing else scores its episodes. "
            "Add the method, or pass a reward."
        )
    return RewardSource(toolset.reward, toolset.reward.name, toolset.reward.name, is_learned=False)


def _load_judge_source(model: str, config: Any, batcher: MicroBatcher) -> RewardSource:
    cache_path = None
    if config.server:  # A server's responses cost money, and are not deterministic.
        is_run = isinstance(config, RunConfig)
        cache_path = (
            Path(config.out, "judge.replies") if is_run else Path(f"{config.out}.replies")
        ).expanduser()
    judge = LLMJudge(model, config, batcher, cache_path)
    if (rubric := getattr(config, "rubric", None)) is not None:
        reward = RubricReward(judge, rubric)
        return RewardSource(reward, judge.name, f"{judge.fingerprint}:{reward.fingerprint}")
    fingerprint = f"{judge.fingerprint}:{provenance.hash_source_name(serialize_score_template(config))}"
    return RewardSource(JudgeReward(judge), judge.name, fingerprint)


def _load_model_source(spec: Any, config: Any, batcher: MicroBatcher) -> RewardSource:
    source = resolve_source(spec, config.trust_remote_code)
    if not source.is_classifier:
        raise ModelError(
            f"--reward {spec} is not a reward model or a classifier. Train one with `preferent reward`, or "
            f"use the model as an LLM judge with --reward {JUDGE_PREFIX}{spec}."
        )
    label = config.label if source.config.num_labels > 1 else None
    scorer = Scorer(source, batcher, label, dtype=batcher.runtime.device_config.dtype)
    reward = ModelReward(Path(spec).name, scorer, getattr(source.config, "mean_score", 0.0))
    teacher_digests = frozenset(provenance.load_feedback_sources(source))
    return RewardSource(reward, source.name, source.fingerprint, teacher_digests=teacher_digests)


def is_scalar_reward(spec: Any, server: str | None, trust_remote_code: bool) -> bool:
    """Whether `spec` is a function or a classifier, rather than a language model to be prompted."""
    if server or str(spec).startswith(JUDGE_PREFIX):
        return False
    return load_function_reward(spec) is not None or resolve_source(spec, trust_remote_code).is_classifier


class ScoredBatch(NamedTuple):
    """`scores` has the weighted sum as "reward" and, if there are several rewards, each as "reward/NAME".

    A rubric adds each criterion as "rubric/NAME". Each score array is (num_groups, group_size), with NaN for
    a missing score. The rewards logged `metrics` and `columns`, which has one dict per group.
    """

    scores: dict[str, np.ndarray]
    metrics: dict[str, float]
    columns: list[dict[str, list[Any]]]


class CompositeReward:
    """The weighted sum of `config.rewards`. Every rank must make each call, with the same groups."""

    def __init__(self, config: SamplingConfig, batcher: MicroBatcher, toolset: Toolset | None = None) -> None:
        self._weights = list(config.reward_weights) or [1.0] * len(config.rewards)
        self.sources = [load_reward_source(spec, config, batcher) for spec in config.rewards]
        if toolset and (toolset.reward or (not self.sources and getattr(config, "requires_reward", True))):
            # It comes first, since the first reward defines an episode's success.
            self.sources.insert(0, load_environment_source(toolset))
            self._weights.insert(0, 1.0)
        self.is_learned = any(source.is_learned for source in self.sources)
        self.fingerprint = " ".join(source.fingerprint for source in self.sources)
        self.code_fingerprint = " ".join(filter(None, (source.code_fingerprint for source in self.sources)))
        distributed = batcher.runtime.distributed
        self.trainer_state = TrainerState(
            is_world_process_zero=distributed.is_main, is_local_process_zero=distributed.is_local_main
        )
        self._rewards: dict[str, RewardFunction] = {}
        for position, source in enumerate(self.sources, start=1):
            name = source.reward.name
            self._rewards[f"{name}-{position}" if name in self._rewards else name] = source.reward

    def validate(self, examples: Sequence[Example]) -> list[str]:
        return [note for reward in self._rewards.values() for note in reward.validate(examples)]

    def get_notes(self) -> list[str]:
        return [note for reward in self._rewards.values() for note in reward.get_notes()]

    def get_judge_rewards(self) -> list[JudgeReward | RubricReward]:
        return [reward for reward in self._rewards.values() if isinstance(reward, JudgeReward | RubricReward)]

    def get_teacher_digests(self) -> set[str]:
        """Return the digests of the rewards, and of the feedback sources that they were trained on."""
        return {
            digest
            for source in self.sources
            for digest in (provenance.hash_source_name(source.name), *source.teacher_digests)
        }

    def __call__(self, groups: Sequence[CompletionGroup]) -> ScoredBatch:
        functions = {
            name: reward for name, reward in self._rewards.items() if isinstance(reward, DistributedReward)
        }
        function_outputs = score_across_processes(list(functions.values()), groups, self.trainer_state)
        outputs = dict(zip(functions, function_outputs, strict=True))
        scores = {}
        criterion_scores: dict[str, Any] = {}
        for name, reward in self._rewards.items():
            if isinstance(reward, RubricReward):
                total, by_criterion, details = reward.score_criteria(groups)
                outputs[name] = RewardOutput(total, {}, [{reward.name: values} for values in details])
                criterion_scores |= {f"{name}/{key}": values for key, values in by_criterion.items()}
            scores[name] = outputs[name].scores if name in outputs else reward(groups)
        return ScoredBatch(
            (combine_scores(scores, self._weights) if scores else {}) | criterion_scores,
            _average_logged_metrics(function_outputs),
            _merge_logged_columns(outputs, len(groups)),
        )


def _average_logged_metrics(outputs: Sequence[RewardOutput]) -> dict[str, float]:
    finite_values: dict[str, list[float]] = {}
    for output in outputs:
        for name, values in output.metrics.items():
            finite_values.setdefault(name, []).extend(filter(np.isfinite, values))
    return {name: float(np.mean(values)) for name, values in finite_values.items() if values}


def _merge_logged_columns(outputs: dict[str, RewardOutput], group_count: int) -> list[dict[str, list[Any]]]:
    """If several rewards log the same column, the later ones get their name as a prefix."""
    columns_by_group: list[dict[str, list[Any]]] = [{} for _ in range(group_count)]
    for reward_name, output in outputs.items():
        for merged_columns, columns in zip(columns_by_group, output.columns, strict=True):
            for name, values in columns.items():
                merged_columns[f"{reward_name}/{name}" if name in merged_columns else name] = values
    return columns_by_group


def convert_to_examples(groups: Sequence[CompletionGroup]) -> list[Example]:
    return [part.to_example() for group in groups for part in group.split_by_prompt()]


class ModelReward(RewardFunction):
    """A reward model's output minus `mean_score`, or a classifier's probability."""

    def __init__(self, name: str, scorer: Scorer, mean_score: float) -> None:
        self.name, self._scorer, self._mean_score = name, scorer, mean_score

    def score(self, groups: Sequence[CompletionGroup], context: RewardContext) -> np.ndarray:
        scores = np.concatenate(self._scorer(convert_to_examples(groups)))
        self._scorer.validate_truncation()
        return scores - self._mean_score

    def get_notes(self) -> list[str]:
        return self._scorer.get_notes()


class JudgeReward(RewardFunction):
    """Direct RLAIF: the judge's expected score, mapped linearly from [1, 10] to [-1, 1]."""

    def __init__(self, judge: LLMJudge) -> None:
        self.name, self.judge = f"judge-{Path(judge.name).name}", judge

    def validate(self, examples: Sequence[Example]) -> list[str]:
        self.judge.require_columns(examples)
        return []

    def get_notes(self) -> list[str]:
        return describe_label_sources(self.judge.backend)

    def require_trusted_judge(self, groups: Sequence[CompletionGroup]) -> str:
        return require_trusted_judge(self.judge, convert_to_examples(groups))

    def score(self, groups: Sequence[CompletionGroup], context: RewardContext) -> list[float | None]:
        return [
            None
            if verdict.missing_reason
            else (verdict.value - _JUDGE_SCALE_MIDPOINT) / _JUDGE_SCALE_HALF_WIDTH
            for verdict in self.judge.score_completions(convert_to_examples(groups))
        ]
