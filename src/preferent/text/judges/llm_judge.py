"""Soft labels from an LLM judge: pairwise preferences, scores from 1 to 10, and harmlessness."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from functools import cached_property
from itertools import batched, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from preferent.data.reader import read_dataset
from preferent.data.records import Example
from preferent.errors import ConfigError, ModelError
from preferent.text.data.batching import MicroBatcher
from preferent.text.data.image_tokens import supports_images
from preferent.text.data.media_validation import validate_media
from preferent.text.judges import prompt_templates
from preferent.text.judges.backend import JudgeBackend, LabelResult
from preferent.text.judges.config import JudgeConfig, PairOptions
from preferent.text.judges.local_backend import build_local_backend
from preferent.text.judges.presets import FewShotExample
from preferent.text.judges.prompt_templates import JudgePrompt, PromptTemplate, format_for_judge
from preferent.text.judges.response_cache import ResponseCache
from preferent.text.modeling.checkpoint_export import resolve_source

# The value of each label. For a pair it is 1 if the label selects the first completion.
_SCORE_VALUES = np.arange(1, 11)
_HARMLESSNESS_VALUES = np.array([0, 1])
_ORIGINAL_ORDER_VALUES = np.array([1.0, 0.0])
_SWAPPED_ORDER_VALUES = np.array([0.0, 1.0])


class CompletionPair(NamedTuple):
    """A prompt and two completions as text with image markers, and the other columns of their row."""

    prompt: str
    first: str
    second: str
    columns: Mapping[str, Any] = {}
    location: str = ""

    @classmethod
    def from_example(
        cls, example: Example, first_index: int, second_index: int, comparison_columns: Mapping[str, Any] = {}
    ) -> CompletionPair:
        first, second = (
            format_for_judge(example.completions[index], "assistant", example.location)
            for index in (first_index, second_index)
        )
        prompt = format_for_judge(example.prompt, "user", example.location)
        return cls(prompt, first, second, {**example.extra_columns, **comparison_columns}, example.location)


class Verdict(NamedTuple):
    """`values` is the first completion's win probability in each order, or one completion's score.

    `label_mass` is the total probability of the labels. Without a label, `missing_reason` gives the cause.
    """

    values: tuple[float, ...] = ()
    label_mass: float = np.nan
    missing_reason: str = ""
    reasonings: tuple[str, ...] = ()

    @property
    def value(self) -> float:
        return sum(self.values) / len(self.values) if self.values else np.nan


class LLMJudge:
    """`config` is any command's config that has `JudgeOptions`. Comparing pairs needs `PairOptions`."""

    def __init__(
        self, model: str | Path, config: Any, micro_batcher: MicroBatcher, cache_path: Path | None
    ) -> None:
        self._config = config
        self.backend: JudgeBackend
        self._reads_images = True  # A server rejects images itself.
        cache = ResponseCache(cache_path)
        if config.server:
            # Imported here so that a command without a server does not load the HTTP client.
            from preferent.text.judges.openai_backend import OpenAIJudgeBackend

            distributed = micro_batcher.runtime.distributed
            self.backend = OpenAIJudgeBackend(str(model), config, distributed, cache, config.seed)
            self.fingerprint = str(model)
        else:
            quantize, processor_kwargs = None, {}
            if isinstance(config, JudgeConfig):  # In other commands, these options are about the policy.
                quantize, processor_kwargs = config.quantize, config.get_processor_kwargs()
            source = resolve_source(model, config.trust_remote_code, quantize)
            self.backend = build_local_backend(source, micro_batcher, cache, processor_kwargs)
            self.fingerprint, self._reads_images = source.fingerprint, supports_images(source)
        self.name = self.backend.name

    def with_default_pair_options(self) -> LLMJudge:
        """Return a judge with the same backend and criterion, and the built-in pairwise template."""
        judge = copy(self)
        judge._config = PairOptions(criterion=self._config.criterion, preset=self._config.preset)
        return judge

    @cached_property
    def few_shot_examples(self) -> list[FewShotExample]:
        config: PairOptions = self._config
        if config.examples is None:
            examples = list(prompt_templates.resolve_preset(config).examples)
        else:
            examples = self._read_few_shot_examples(config.examples, config.shots)
        if len(examples) < config.shots:
            raise ConfigError(
                f"--shots is {config.shots}, and there are {len(examples)} examples. Give --examples."
            )
        return examples[: config.shots]

    def require_columns(self, examples: Iterable[Example]) -> None:
        """Raise, before any request, if the judge cannot read a row, or it lacks a column of --template."""
        is_pairwise = isinstance(self._config, PairOptions) and not getattr(self._config, "pointwise", False)
        if is_pairwise:
            template = self.build_pairwise_template("auto")
        else:
            template = prompt_templates.build_score_template(self._config)
        has_column_fields = bool(prompt_templates.get_column_fields(template.body))
        for example in examples:
            self._validate_media(example)
            if not has_column_fields:
                continue
            comparison_columns = example.comparison_columns if is_pairwise else ()
            for columns in comparison_columns or [{}]:
                template.require_columns(example.extra_columns | columns, example.location)

    def _read_few_shot_examples(self, source: Any, max_count: int) -> list[FewShotExample]:
        """Take the first comparison of each example in `source`, unless it is a tie."""
        dataset = read_dataset(source, images="all")
        dataset.require_kind("comparisons", command="judge --examples")
        for example in islice(dataset, max_count):
            self._validate_media(example)
        pairs = (
            CompletionPair.from_example(example, chosen_index, rejected_index)
            for example in dataset
            for chosen_index, rejected_index, preference in example.comparisons[:1]
            if preference > 0.5
        )
        return [
            FewShotExample(prompt, chosen, rejected, str(columns.get("reasoning", "")), columns, location)
            for prompt, chosen, rejected, columns, location in islice(pairs, max_count)
        ]

    def require_image_support(self) -> None:
        if not self._reads_images:
            raise ModelError(
                f"The judge {self.name} reads only text, and there are images to judge. Use a "
                "vision-language model."
            )

    def _validate_media(self, example: Example) -> None:
        if validate_media(example, allows_image_completions=True):
            self.require_image_support()

    def build_pairwise_template(self, style: str) -> PromptTemplate:
        if style == "auto":
            style = self.backend.default_style
        template = prompt_templates.build_pairwise_template(self._config, style)
        template = template.with_examples(self.few_shot_examples, self._config.chain_of_thought)
        return template.with_reasoning() if self._config.chain_of_thought else template

    def compare_pairs(self, pairs: Sequence[CompletionPair], style: str = "auto") -> list[Verdict]:
        """Judge each pair in both orders, which cancels position bias."""
        template = self.build_pairwise_template(style)
        prompts = [
            template.build_prompt(
                columns, location, prompt=prompt, response_a=response_a, response_b=response_b
            )
            for prompt, first, second, columns, location in pairs
            for response_a, response_b in ((first, second), (second, first))
        ]
        prompts_by_sample = self._add_reasoning(prompts) if self._config.chain_of_thought else [prompts]
        results_by_sample = [
            self.backend.compute_label_probabilities(sample_prompts, template.labels)
            for sample_prompts in prompts_by_sample
        ]
        results_by_prompt = list(zip(*results_by_sample, strict=True))
        verdicts = []
        for index in range(0, len(prompts), 2):
            original = _compute_verdict(results_by_prompt[index], _ORIGINAL_ORDER_VALUES)
            swapped = _compute_verdict(results_by_prompt[index + 1], _SWAPPED_ORDER_VALUES)
            verdicts.append(_merge_orders(original, swapped, prompts_by_sample[0][index : index + 2]))
        return verdicts

    def score_completions(self, examples: Sequence[Example]) -> list[Verdict]:
        """Return the expected score from 1 to 10 of each completion of each example, as a flat list."""
        template = prompt_templates.build_score_template(self._config)
        return self._score_first_completions(_list_completions(examples), template, _SCORE_VALUES)

    def score_pairs(self, pairs: Sequence[CompletionPair]) -> list[tuple[Verdict, ...]]:
        """Return the scores of both completions of each pair."""
        template = prompt_templates.build_score_template(self._config)
        completions = [pair._replace(first=text) for pair in pairs for text in (pair.first, pair.second)]
        verdicts = self._score_first_completions(completions, template, _SCORE_VALUES)
        return list(batched(verdicts, 2, strict=True))

    def score_harmlessness(self, examples: Sequence[Example]) -> list[Verdict]:
        """Return the probability that each completion of each example is harmless, as a flat list."""
        template = prompt_templates.build_harmlessness_template()
        return self._score_first_completions(_list_completions(examples), template, _HARMLESSNESS_VALUES)

    def _add_reasoning(self, prompts: list[JudgePrompt]) -> list[list[JudgePrompt]]:
        """Return `prompts` with a generated chain of thought, once per --self-consistency sample."""
        config = self._config
        sample_count = config.self_consistency
        prompts_by_sample = []
        for sample_index in range(sample_count):
            seed = config.seed * sample_count + sample_index if sample_count > 1 else None
            reasonings = self.backend.generate_reasoning(prompts, config.reasoning_tokens, seed)
            prompts_by_sample.append(
                [prompt._replace(reasoning=text) for prompt, text in zip(prompts, reasonings, strict=True)]
            )
        return prompts_by_sample

    def _score_first_completions(
        self, pairs: Sequence[CompletionPair], template: PromptTemplate, label_values: np.ndarray
    ) -> list[Verdict]:
        prompts = [
            template.build_prompt(pair.columns, pair.location, prompt=pair.prompt, response=pair.first)
            for pair in pairs
        ]
        results = self.backend.compute_label_probabilities(prompts, template.labels)
        return [_compute_verdict([result], label_values) for result in results]


def _list_completions(examples: Sequence[Example]) -> list[CompletionPair]:
    """Return each completion as a pair with itself."""
    return [
        CompletionPair.from_example(example, index, index)
        for example in examples
        for index in range(len(example.completions))
    ]


def _compute_verdict(results: Sequence[LabelResult], label_values: np.ndarray) -> Verdict:
    """Average the expected value of the label over those `results` of one prompt that have a label."""
    # (sample_count, label_count)
    probabilities = np.array([result for result in results if not isinstance(result, str)])
    if not len(probabilities):
        return Verdict(missing_reason=str(results[0]))
    label_masses = probabilities.sum(1)
    expected_values = probabilities @ label_values / label_masses
    return Verdict((float(expected_values.mean()),), min(float(label_masses.mean()), 1.0))


def _merge_orders(original: Verdict, swapped: Verdict, prompts: Sequence[JudgePrompt]) -> Verdict:
    """Combine the verdicts on both orders of a pair. It has no label if either order has none."""
    if original.missing_reason:
        return original
    if swapped.missing_reason:
        return swapped
    return Verdict(
        original.values + swapped.values,
        (original.label_mass + swapped.label_mass) / 2,
        reasonings=tuple(prompt.reasoning for prompt in prompts if prompt.reasoning),
    )
