"""Compares the initial and the trained policy of an offline method on the held-out rows."""

from math import log
from typing import Any, NamedTuple

import numpy as np

from preferent.data.images import make_previews
from preferent.data.media import describe_content
from preferent.data.records import Example, Text
from preferent.runs.summary import EvaluationResult
from preferent.text.data.batching import MicroBatcher
from preferent.text.data.chat_renderer import ChatRenderer
from preferent.text.data.prefix_tree import PrefixTree, TokenIds, build_sequence
from preferent.text.data.splits import DatasetSplits
from preferent.text.data.tokenized_dataset import TokenizedExample, extract_prompt
from preferent.text.evaluation import degeneration
from preferent.text.evaluation.degeneration import Completion, LogProbs, find_degenerate
from preferent.text.evaluation.model_pair import ModelPair
from preferent.text.evaluation.tensor_cores import use_tf32
from preferent.text.generation.backend import GenerationRequest, SampledCompletion, SamplingParams
from preferent.text.generation.factory import build_generation_backend
from preferent.text.modeling.engine import Engine, count_completion_tokens

EXAMPLE_COUNT, EXAMPLE_TOKENS = 6, 64
REFERENCE_SAMPLES_PER_PROMPT, REFERENCE_SAMPLE_TOKENS = 2, 32
MAX_DOCUMENT_PROMPT_TOKENS = 16
# Greedy decoding of a near-uniform distribution loops too, which says nothing about its samples.
MAX_ENTROPY_FRACTION = 0.75


class _PolicyOutputs(NamedTuple):
    log_probs: np.ndarray  # (num_completions,)
    reference_sample_log_probs: np.ndarray  # (num_reference_samples,)
    greedy_completions: list[SampledCompletion]


class PolicyComparison:
    """Runs both `models` on `rows`. `log_probs` has one entry for each completion of `rows`, in order.

    An objective that `has_sft_loss` may correctly move far from what the initial model samples, so it is not
    checked on those samples.
    """

    def __init__(
        self,
        rows: list[TokenizedExample],
        dataset: DatasetSplits,
        models: ModelPair,
        batcher: MicroBatcher,
        renderer: ChatRenderer,
        has_sft_loss: bool,
    ) -> None:
        self._rows, self._dataset, self._batcher, self._renderer = rows, dataset, batcher, renderer
        prompt_keys = dataset.held_out_prompt_keys
        _, first_indices = np.unique(prompt_keys, return_index=True)
        self._example_rows = [rows[index] for index in np.sort(first_indices)[:EXAMPLE_COUNT]]
        self._example_prompts = [get_prompt_ids(row) for row in self._example_rows]

        self._uses_tf32 = models.tolerates_tf32(batcher, [row.tree for row in rows])
        initial_engine = models.load_initial()
        greedy_completions, self._reference_trees = self._generate(initial_engine, not has_sft_loss)
        self._before = self._run_policy(initial_engine, greedy_completions)
        del initial_engine
        trained_engine = models.load_trained()
        self._after = self._run_policy(trained_engine, self._generate(trained_engine, False)[0])
        self.log_probs = LogProbs(
            self._before.log_probs,
            self._after.log_probs,
            np.array(count_completion_tokens([row.tree for row in rows])),
            np.repeat(prompt_keys, [row.completion_count for row in rows]),
        )

    def check_verdict(self, result: EvaluationResult, preferred_indices: np.ndarray) -> EvaluationResult:
        """Add examples to `result`, and withhold "Better" after a collapse or a negligible change.

        `preferred_indices` index `log_probs`: the chosen, desirable or demonstrated completions.
        """
        tokenizer = self._renderer.tokenizer
        completion_pairs = list(
            zip(self._before.greedy_completions, self._after.greedy_completions, strict=True)
        )
        result.details["examples"] = [
            describe_prompt(self._dataset.get_held_out_example(row), row, tokenizer)
            | {"before": before.display_text, "after": after.display_text}
            for row, (before, after) in zip(self._example_rows, completion_pairs, strict=True)
        ]
        is_unchanged = np.array(
            [np.array_equal(before.token_ids, after.token_ids) for before, after in completion_pairs]
        )
        result = degeneration.check_change_size(result, self.log_probs, is_unchanged)
        if len(preferred_indices):
            result = degeneration.check_preferred_likelihood(result, self.log_probs.select(preferred_indices))
        if trees := self._reference_trees:
            sample_log_probs = LogProbs(
                self._before.reference_sample_log_probs,
                self._after.reference_sample_log_probs,
                np.array(count_completion_tokens(trees)),
                np.repeat(np.arange(len(trees)), REFERENCE_SAMPLES_PER_PROMPT),
            )
            result = degeneration.check_reference_likelihood(result, sample_log_probs)
        baseline_rate = max(
            self._find_degenerate(self._before.greedy_completions).mean(),
            self._compute_data_degenerate_rate(preferred_indices),
        )
        is_degenerate = self._find_degenerate(self._after.greedy_completions)
        clusters = np.arange(len(is_degenerate))
        return degeneration.check_degenerate_text(result, is_degenerate, clusters, baseline_rate)

    def _generate(
        self, engine: Engine, with_samples: bool
    ) -> tuple[list[SampledCompletion], list[PrefixTree]]:
        """Return each example prompt's greedy completion and the tree of its samples, from one batch."""
        prompts, sample_count = self._example_prompts, REFERENCE_SAMPLES_PER_PROMPT
        requests = [GenerationRequest(prompt_ids, [0], is_greedy=True) for prompt_ids in prompts]
        requests += [
            GenerationRequest(prompt_ids, [index], sample_count, REFERENCE_SAMPLE_TOKENS)
            for index, prompt_ids in enumerate(prompts if with_samples else ())
        ]
        backend = build_generation_backend(engine, self._renderer, SamplingParams(EXAMPLE_TOKENS))
        groups = backend.run_requests(requests)
        self._batcher.runtime.join_pending_passes()
        trees = [
            [build_sequence(prompt_ids, sample.token_ids, index) for index, sample in enumerate(group)]
            for prompt_ids, group in zip(prompts, groups[len(prompts) :], strict=with_samples)
        ]
        # All ranks must score the same tokens.
        trees = self._batcher.runtime.distributed.broadcast_object(trees)
        return [group[0] for group in groups[: len(prompts)]], trees

    def _run_policy(self, engine: Engine, greedy_completions: list[SampledCompletion]) -> _PolicyOutputs:
        trees = [row.tree for row in self._rows] + self._reference_trees
        with use_tf32(self._uses_tf32):
            log_probs = np.concatenate(
                self._batcher.map_completions_with_progress(engine, engine.log_probabilities, trees)
            )
        completion_count = sum(row.completion_count for row in self._rows)
        return _PolicyOutputs(log_probs[:completion_count], log_probs[completion_count:], greedy_completions)

    def _find_degenerate(self, greedy_completions: list[SampledCompletion]) -> np.ndarray:
        max_entropy = MAX_ENTROPY_FRACTION * log(len(self._renderer.tokenizer))
        completions = [Completion(completion.token_ids, completion.text) for completion in greedy_completions]
        is_confident = np.array([completion.entropy < max_entropy for completion in greedy_completions])
        return is_confident & find_degenerate(completions, np.arange(len(completions)))

    def _compute_data_degenerate_rate(self, preferred_indices: np.ndarray) -> float:
        """Repetitive or constant output is correct if the preferred completions are like that too."""
        if not len(preferred_indices):
            return 0.0
        # A multi-turn completion may have several sequences. The first is what sampling would produce.
        sequences = [
            next(sequence for sequence in row.tree if sequence.completion_index == index)
            for row in self._rows
            for index in range(row.completion_count)
        ]
        indices, tokenizer = np.unique(preferred_indices), self._renderer.tokenizer
        token_ids = [sequences[index].ids[sequences[index].scored][:EXAMPLE_TOKENS] for index in indices]
        completions = [Completion(ids, tokenizer.decode(ids, skip_special_tokens=True)) for ids in token_ids]
        return float(find_degenerate(completions, self.log_probs.clusters[indices]).mean())


def get_prompt_ids(row: TokenizedExample) -> TokenIds:
    """Return the tokens before the completion. A document has no prompt, so its first tokens are used."""
    sequence = row.tree[0]
    if sequence.loss_start > 1:
        return sequence.ids[: sequence.loss_start]
    return sequence.ids[: min(MAX_DOCUMENT_PROMPT_TOKENS, max(len(sequence.ids) // 2, 1))]


def describe_prompt(example: Example, row: TokenizedExample, tokenizer: Any) -> dict[str, Any]:
    """Return the entries of a summary's example: the prompt's last message, and any image previews."""
    prompt = example.prompt if row.tree[0].scored.any() else extract_prompt(example)
    if prompt:
        return {
            "prompt": join_contents(prompt if isinstance(prompt, str) else prompt[-1:])
        } | describe_images(prompt)
    return {"prompt": tokenizer.decode(get_prompt_ids(row), skip_special_tokens=True)}


def describe_images(prompt: Text) -> dict[str, list[str]]:
    previews = make_previews(prompt)
    return {"images": previews} if previews else {}


def join_contents(text: Text) -> str:
    """Return a string unchanged, or the concatenated contents of a list of messages."""
    return (
        text
        if isinstance(text, str)
        else "".join(describe_content(message.get("content") or "") for message in text)
    )
