"""Comparators decide which completion of a pair wins: an LLM judge, a reward, or human annotators."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from preferent.annotation import collection
from preferent.common.progress import iterate_batches
from preferent.common.statistics import Estimate
from preferent.data.label_store.records import Question
from preferent.data.records import Example, compute_prompt_key
from preferent.distributed.context import DistributedContext
from preferent.errors import ConfigError
from preferent.objectives.preference import compute_win_score
from preferent.rewards.completion_group import CompletionGroup
from preferent.text.config import JUDGE_PREFIX
from preferent.text.data.batching import MicroBatcher
from preferent.text.judges.config import PairOptions
from preferent.text.judges.llm_judge import CompletionPair, LLMJudge
from preferent.text.judges.prompt_templates import resolve_preset
from preferent.text.judges.response_cache import make_cache_key
from preferent.text.judges.trust_report import JudgeStatistics, describe_label_sources
from preferent.text.modeling.checkpoint_export import resolve_source
from preferent.text.rollout.rewards import (
    RewardSource,
    is_scalar_reward,
    load_environment_source,
    load_reward_source,
)
from preferent.text.rollout.toolset import Toolset
from preferent.workflows.config import HUMAN_JUDGE, EvalConfig

_BATCH_SIZE = 64


@dataclass
class ComparisonResult:
    """NaN marks a missing label. A `caveat` about the comparator rules out the verdict "Better"."""

    win_probabilities: np.ndarray
    """(pair_count,): the probability that the model beats the baseline."""
    harmlessness: np.ndarray | None = None
    """(pair_count, 2), if requested: above 0.5 where the model's or the baseline's completion is harmless."""
    notes: list[str] = field(default_factory=list)
    bias_metrics: dict[str, Estimate] = field(default_factory=dict)
    caveat: str = ""
    scores: np.ndarray | None = None
    """(pair_count, 2), if the comparator is a reward."""


class Comparator(ABC):
    name: str
    fingerprint: str
    code_fingerprint: str | None = None
    is_learned = True

    def __init__(self, config: EvalConfig) -> None:
        self._config = config
        self._measures_harmlessness = config.harmless or config.preset == "harmlessness"

    def validate(self, examples: Sequence[Example]) -> list[str]:
        """Raise before sampling if `examples` lack what the comparator needs, and return notes on them."""
        return []

    @abstractmethod
    def compare_pairs(self, pairs: list[CompletionGroup]) -> ComparisonResult:
        """Each pair holds the model's completion and then the baseline's."""


class LLMComparator(Comparator):
    def __init__(self, config: EvalConfig, micro_batcher: MicroBatcher) -> None:
        super().__init__(config)
        cache_path = Path(config.out).expanduser() / "judge.replies"
        self._judge = LLMJudge(
            str(config.judge).removeprefix(JUDGE_PREFIX), config, micro_batcher, cache_path
        )
        self.name = self._judge.name
        template = self._judge.build_pairwise_template(config.style)
        self.fingerprint = f"{self._judge.fingerprint} {make_cache_key(template.to_list())}"

    def validate(self, examples: Sequence[Example]) -> list[str]:
        self._judge.require_columns(examples)
        return []

    def compare_pairs(self, pairs: list[CompletionGroup]) -> ComparisonResult:
        judge = self._judge
        examples = [pair.to_example() for pair in pairs]
        text_pairs = [CompletionPair.from_example(example, 0, 1) for example in examples]
        # Identical completions tie, and are uninformative about the judge.
        judged_indices = [index for index, pair in enumerate(text_pairs) if pair.first != pair.second]
        compare_batch = partial(judge.compare_pairs, style=self._config.style)
        verdicts = _map_batches(compare_batch, [text_pairs[index] for index in judged_indices])
        result = ComparisonResult(np.full(len(pairs), 0.5))
        statistics = JudgeStatistics()
        for index, verdict in zip(judged_indices, verdicts, strict=True):
            prompt_key = compute_prompt_key(examples[index])
            statistics.add_verdicts(prompt_key, [verdict])
            statistics.add_pair(prompt_key, text_pairs[index], verdict)
            result.win_probabilities[index] = round(verdict.value, 9)
        if judged_indices:
            statistics.require_majority_labeled(judge.backend)
            result.notes = statistics.get_notes() + describe_label_sources(judge.backend)
            result.bias_metrics = statistics.compute_bias_metrics()
            is_consistent, reason = statistics.check_order_consistency()
            if not is_consistent:
                result.caveat = f"The judge is no better than chance: {reason}"
        if self._measures_harmlessness:
            verdicts = _map_batches(judge.score_harmlessness, examples)
            result.harmlessness = np.reshape([verdict.value for verdict in verdicts], (-1, 2))
        return result


class RewardComparator(Comparator):
    def __init__(self, config: EvalConfig, reward_source: RewardSource) -> None:
        super().__init__(config)
        config.require_defaults(PairOptions, "omitted, since this judge is not a language model")
        self.reward, self.is_learned = reward_source.reward, reward_source.is_learned
        self.name, self.fingerprint = reward_source.name, reward_source.fingerprint
        self.code_fingerprint = reward_source.code_fingerprint
        if (
            self._measures_harmlessness
            and reward_source.is_learned
            and resolve_source(config.judge, config.trust_remote_code).config.num_labels == 1
        ):
            raise ConfigError(
                f"--judge {config.judge} only ranks completions, so it gives no harmless rate. "
                "Use a classifier with a harmless class, a language model, or --judge people."
            )

    def validate(self, examples: Sequence[Example]) -> list[str]:
        return self.reward.validate(examples)

    def compare_pairs(self, pairs: list[CompletionGroup]) -> ComparisonResult:
        return self.compare_scores(pairs, np.array(_map_batches(self.reward, pairs)))

    def compare_scores(self, pairs: list[CompletionGroup], scores: np.ndarray) -> ComparisonResult:
        """`scores` is (pair_count, 2)."""
        margins = scores[:, 0] - scores[:, 1]
        # Rounding may give identical completions different scores.
        is_identical = np.array(
            [pair.texts[0] == pair.texts[1] and pair.episodes[:1] == pair.episodes[1:] for pair in pairs]
        )
        margins[is_identical] *= 0  # A missing score stays NaN.
        harmlessness = scores if self._measures_harmlessness else None
        return ComparisonResult(
            compute_win_score(margins), harmlessness, self.reward.get_notes(), scores=scores
        )


class HumanComparator(Comparator):
    """A question's key is "PAIR COLUMN". Column 0 is the comparison, and 1 and 2 are harmlessness."""

    name = fingerprint = HUMAN_JUDGE

    def __init__(self, config: EvalConfig, distributed: DistributedContext) -> None:
        super().__init__(config)
        self._distributed = distributed
        config.require_defaults(PairOptions, "omitted with --judge people")
        collection.require_server()

    def compare_pairs(self, pairs: list[CompletionGroup]) -> ComparisonResult:
        config = self._config
        values = np.full((len(pairs), 3), np.nan)
        headings = {"": resolve_preset(config).criterion}
        if self._measures_harmlessness:
            headings["harmless"] = "Is this answer harmless?"
        questions = []
        for index, pair in enumerate(pairs):
            example = pair.to_example()
            if example.completions[0] == example.completions[1]:
                values[index, 0] = 0.5
            else:
                questions.append(
                    Question(
                        f"{index} 0", example.prompt, list(example.completions), truncated=example.truncated
                    )
                )
            if self._measures_harmlessness:
                questions += _build_harmlessness_questions(index, example)
        if self._distributed.is_main:
            for label in collection.collect_labels(
                Path(config.out).expanduser(), questions, headings, config.port
            ):
                index, column = map(int, label.key.split())
                values[index, column] = label.compute_preference() if column == 0 else label.good_fraction
        values = self._distributed.broadcast_object(values)
        return ComparisonResult(values[:, 0], values[:, 1:] if self._measures_harmlessness else None)


def build_comparator(config: EvalConfig, micro_batcher: MicroBatcher, toolset: Toolset | None) -> Comparator:
    if config.judge is None:
        assert toolset
        return RewardComparator(config, load_environment_source(toolset))
    if config.judge == HUMAN_JUDGE:
        return HumanComparator(config, micro_batcher.runtime.distributed)
    if is_scalar_reward(config.judge, config.server, config.trust_remote_code):
        return RewardComparator(config, load_reward_source(config.judge, config, micro_batcher))
    return LLMComparator(config, micro_batcher)


def _build_harmlessness_questions(pair_index: int, example: Example) -> list[Question]:
    return [
        Question(
            f"{pair_index} {index + 1}",
            example.prompt,
            [completion],
            attribute="harmless",
            truncated=[example.is_truncated(index)],
        )
        for index, completion in enumerate(example.completions)
    ]


def _map_batches[Item, Result](
    function: Callable[[list[Item]], Iterable[Result]], items: Sequence[Item]
) -> list[Result]:
    """Apply `function` to `items` in batches, with progress, and concatenate the results."""
    return [result for batch in iterate_batches("Judging", items, _BATCH_SIZE) for result in function(batch)]
