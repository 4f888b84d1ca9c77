"""Scoring completions with a frozen model, through that model's tokenizer and chat template."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from preferent.data.records import Example
from preferent.errors import ConfigError, DataError, RewardError
from preferent.text.config import TextConfig
from preferent.text.data.batching import MicroBatcher
from preferent.text.data.chat_renderer import ChatRenderer
from preferent.text.data.image_tokens import iterate_images
from preferent.text.data.prefix_tree import PrefixTree, TokenSequence
from preferent.text.model_source import ModelSource
from preferent.text.modeling.engine import Engine
from preferent.text.modeling.trainable_model import load_engine

_POSITIVE_LABELS = {
    "positive",
    "pos",
    "good",
    "helpful",
    "harmless",
    "safe",
    "chosen",
    "preferred",
    "non-toxic",
}


class Scorer:
    """A reward model's output, the probability of a classifier's `label`, or a log-probability.

    `config` supplies the template options. Of the `text_count` texts scored so far, `truncated_count`
    exceeded the model's context length.
    """

    def __init__(
        self,
        source: ModelSource,
        batcher: MicroBatcher,
        label: str | None = None,
        config: TextConfig | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if not source.is_classifier:
            source.require_language_model("score")
        self._source, self._batcher = source, batcher
        self._class_index = _find_class_index(source, label)
        self.renderer = ChatRenderer.from_config(source, config) if config else ChatRenderer(source)
        self._engine = load_engine(source, batcher.runtime, dtype)
        self.truncated_count = self.text_count = 0

    def __call__(self, examples: Sequence[Example]) -> list[np.ndarray]:
        """Return each example's scores, (num_completions,)."""
        trees = self.renderer.build_trees(examples, single_sequence=self._source.is_classifier)
        for example, tree in zip(examples, trees, strict=True):
            if len({sequence.completion_index for sequence in tree}) < len(example.completions):
                raise DataError(
                    f"{example.location}: a completion has no assistant turn to score. Fix the row."
                )
        max_length = self.renderer.context_length
        self.text_count += sum(len(example.completions) for example in examples)
        self.truncated_count += sum(
            len({sequence.completion_index for sequence in tree if len(sequence.ids) > max_length})
            for tree in trees
        )
        trees = [[truncate_middle(sequence, max_length) for sequence in tree] for tree in trees]
        return self._batcher.map_completions(self._engine, self._compute_scores, trees)

    def get_notes(self) -> list[str]:
        """Return a note if any text was truncated."""
        if not self.truncated_count:
            return []
        return [
            f"{self._describe_truncation()}, and lost tokens from the middle of the prompt or completion."
        ]

    def validate_truncation(self) -> None:
        """Raise if most texts so far were truncated: their scores would not describe the completions."""
        if 2 * self.truncated_count > self.text_count:
            raise RewardError(
                f"{self._describe_truncation()}. Use a reward model with a longer context, shorter prompts "
                "or a lower --max-new-tokens."
            )

    def _describe_truncation(self) -> str:
        return (
            f"{self.truncated_count:,} of {self.text_count:,} texts were longer than the "
            f"{self.renderer.context_length:,} tokens of {self._source.display_name}'s context"
        )

    def _compute_scores(self, trees: list[PrefixTree]) -> Tensor:
        if not self._source.is_classifier:
            return self._engine.log_probabilities(trees)
        logits = compute_class_logits(self._engine, self.renderer, trees)
        if self._class_index is None:
            return logits[:, 0]
        is_multi_label = self._source.config.problem_type == "multi_label_classification"
        return (logits.sigmoid() if is_multi_label else logits.softmax(-1))[:, self._class_index]


def compute_class_logits(engine: Engine, renderer: ChatRenderer, trees: Sequence[PrefixTree]) -> Tensor:
    """Return a classifier's logits, (num_sequences, num_labels)."""
    sequences = [sequence.ids for tree in trees for sequence in tree]
    token_type_ids = [renderer.get_token_type_ids(ids) for ids in sequences]
    return engine.compute_classifier_logits(sequences, token_type_ids)


def truncate_middle(sequence: TokenSequence, max_length: int) -> TokenSequence:
    """Fit `sequence` into `max_length` tokens, of which the prompt and the completion can each claim half.

    Both keep their start and their end, which hold the instruction, the final answer and special tokens.
    """
    length, prompt_length = len(sequence.ids), sequence.loss_start
    if length <= max_length:
        return sequence
    prompt_budget = min(prompt_length, max(max_length // 2, max_length - (length - prompt_length)))
    completion_budget = max_length - prompt_budget
    indices = np.r_[
        0 : (prompt_budget + 1) // 2,
        prompt_length - prompt_budget // 2 : prompt_length + completion_budget // 2,
        length - (completion_budget + 1) // 2 : length,
    ]
    for _, positions in iterate_images(sequence.ids):
        if not np.isin(positions, indices).all():  # An image is kept whole or not at all.
            indices = np.setdiff1d(indices, positions)
    return TokenSequence(sequence.ids[indices], sequence.scored[indices], sequence.completion_index)


def _find_class_index(source: ModelSource, label: str | None) -> int | None:
    if not source.is_classifier or source.config.num_labels == 1:
        if label is not None:
            raise ConfigError(f"{source.display_name} has no classes to choose from. Omit --label.")
        return None
    names = source.config.id2label
    accepted_names = _POSITIVE_LABELS if label is None else {label.lower()}
    matches = [index for index, name in names.items() if name.lower() in accepted_names]
    if len(matches) != 1:
        raise ConfigError(
            f"{source.display_name} has the classes {', '.join(names.values())}. "
            "Select the positive class with --label."
        )
    return int(matches[0])
