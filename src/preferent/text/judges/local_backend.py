"""Local judge backends: causal models on the packed engine, and encoder-decoder models."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import batched
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig

from preferent.common.hashing import hash_text
from preferent.data.records import Example
from preferent.errors import JudgeError
from preferent.runs.pretrained import suppress_library_logging
from preferent.text.data.batching import MicroBatcher
from preferent.text.data.chat_renderer import ChatRenderer
from preferent.text.data.escaping_tokenizer import EscapingTokenizer
from preferent.text.data.prefix_tree import TokenIds, build_sequence, count_common_prefix
from preferent.text.generation.backend import GenerationBackend, SamplingParams
from preferent.text.generation.factory import build_generation_backend
from preferent.text.judges.backend import TOO_LONG, LabelResult
from preferent.text.judges.prompt_templates import JudgePrompt, LabelSet
from preferent.text.judges.response_cache import ResponseCache, make_cache_key
from preferent.text.model_source import ModelSource
from preferent.text.modeling.engine import Engine, build_padded_inputs
from preferent.text.modeling.trainable_model import load_engine, load_frozen_model

# Maps the token ids of each spelling of a label to the label's index.
Spellings = dict[tuple[int, ...], int]

# Prompts per rank between writes to the response cache. An accelerator needs more to fill its decoding batch.
_CPU_CACHE_BATCH_SIZE, _ACCELERATOR_CACHE_BATCH_SIZE = 64, 512
# T5 declares 512 tokens, but its positions are relative, and Flan-T5 was fine-tuned on this many.
_RELATIVE_POSITION_CONTEXT_LENGTH = 2048
_SPECIAL_TOKEN_SETTINGS = ("decoder_start_token_id", "eos_token_id", "pad_token_id", "forced_bos_token_id")


def build_local_backend(
    source: ModelSource,
    micro_batcher: MicroBatcher,
    cache: ResponseCache,
    processor_kwargs: Mapping[str, Any] = {},
) -> LocalJudgeBackend:
    if source.config.is_encoder_decoder and not source.is_classifier:
        return EncoderDecoderJudgeBackend(source, micro_batcher, cache)
    source.require_language_model("judge")
    return CausalJudgeBackend(source, micro_batcher, cache, processor_kwargs)


class LocalJudgeBackend(ABC):
    """Loads its model on the first cache miss."""

    default_style = "options"
    unusable_response = ""

    def __init__(
        self,
        source: ModelSource,
        micro_batcher: MicroBatcher,
        cache: ResponseCache,
        processor_kwargs: Mapping[str, Any] = {},
    ) -> None:
        self.name = source.name
        self.label_source_counts: Counter[str] = Counter()
        self._source, self._micro_batcher, self._cache = source, micro_batcher, cache
        self._runtime = micro_batcher.runtime
        self._renderer = ChatRenderer(source, processor_kwargs=processor_kwargs)
        # The renderer's tokenizer does not escape custom special tokens, which suits training only.
        self._tokenizer = EscapingTokenizer(self._renderer.tokenizer, images=self._renderer.images)
        self._context_length = self._renderer.context_length

    @abstractmethod
    def _render_prompt(self, prompt: JudgePrompt) -> str:
        """Return the model's input up to the label, with the special tokens in `prompt` escaped."""

    @abstractmethod
    def _tokenize_label(self, label_prefix: str, label: str) -> tuple[int, ...]:
        """Return the token ids of `label` after `label_prefix`, or () if a token would span both."""

    @abstractmethod
    def _compute_spelling_log_probs(
        self, prompt_ids: list[TokenIds], spellings: Spellings
    ) -> list[np.ndarray]:
        """Return an array of shape (spelling_count,) for each prompt."""

    @abstractmethod
    def _generate_texts(self, prompt_ids: list[TokenIds], max_new_tokens: int, seed: int | None) -> list[str]:
        """Continue each prompt: greedily if `seed` is None, and at temperature 1 otherwise."""

    def compute_label_probabilities(
        self, prompts: Sequence[JudgePrompt], labels: LabelSet
    ) -> list[LabelResult]:
        spellings = self._tokenize_spellings(prompts[0].label_prefix, labels) if prompts else {}
        spelling_to_label = _build_label_matrix(spellings, len(labels.names))

        def compute_results(prompt_ids: list[TokenIds]) -> list[LabelResult]:
            log_probs = np.array(self._compute_spelling_log_probs(prompt_ids, spellings), float)
            return [
                row.clip(0).tolist() if row.sum() > 0 else "no probability on a label"
                for row in np.exp(log_probs) @ spelling_to_label
            ]

        results = self._compute_with_cache(
            prompts,
            compute_results,
            request_settings=labels.to_list(),
            max_prompt_length=self._context_length - max(map(len, spellings), default=0),
            too_long_result=f"{TOO_LONG} judge's {self._context_length:,} tokens",
        )
        self.label_source_counts.update("logprobs" for result in results if not isinstance(result, str))
        return results

    def generate_reasoning(
        self, prompts: Sequence[JudgePrompt], max_new_tokens: int, seed: int | None
    ) -> list[str]:
        return self._compute_with_cache(
            [JudgePrompt(prompt.text, label_prefix="") for prompt in prompts],
            lambda prompt_ids: self._generate_texts(prompt_ids, max_new_tokens, seed),
            request_settings=[max_new_tokens, seed],
            max_prompt_length=self._context_length - 1,
            too_long_result="",
        )

    def get_adaptations(self) -> list[str]:
        return []

    def _tokenize_spellings(self, label_prefix: str, labels: LabelSet) -> Spellings:
        spellings: Spellings = {}
        for label_index, name in enumerate(labels.names):
            sequences = {
                self._tokenize_label(label_prefix, spelling.format(name)) for spelling in labels.spellings
            }
            sequences.discard(())
            if not sequences or not sequences.isdisjoint(spellings):
                raise JudgeError(
                    f"The tokenizer of {self._source.display_name} has no distinct tokens for the label "
                    f"{name} after {label_prefix!r}. Use another judge or --template."
                )
            spellings |= dict.fromkeys(sorted(sequences), label_index)
        return spellings

    def _compute_with_cache(
        self,
        prompts: Sequence[JudgePrompt],
        compute_results: Callable[[list[TokenIds]], list[Any]],
        *,
        request_settings: list[Any],
        max_prompt_length: int,
        too_long_result: str,
    ) -> list[Any]:
        """Return a result per prompt, computing only the uncached ones. `request_settings` enters the key."""
        distributed = self._runtime.distributed
        texts = [self._render_prompt(prompt) for prompt in prompts]
        model_key = [self.name, self._source.fingerprint, self._runtime.device_config.precision]
        model_key += [f"{key}={value}" for key, value in sorted(self._renderer.images.kwargs.items())]
        keys = {text: make_cache_key(model_key, request_settings, text) for text in texts}
        results = {text: self._cache.get(key) for text, key in keys.items()} if distributed.is_main else {}
        results = distributed.broadcast_object(results)
        # Sorting puts prompts with a common prefix into the same micro-batch.
        uncached_texts = sorted(text for text, result in results.items() if result is None)
        ids_by_text = {
            text: token_ids
            for text, token_ids in zip(uncached_texts, self._tokenize(uncached_texts), strict=True)
            if len(token_ids) <= max_prompt_length
        }
        batch_size = (
            _CPU_CACHE_BATCH_SIZE if self._runtime.device_config.is_cpu else _ACCELERATOR_CACHE_BATCH_SIZE
        )
        for batch in batched(ids_by_text, batch_size * distributed.world_size, strict=False):
            with torch.no_grad():
                results |= zip(batch, compute_results([ids_by_text[text] for text in batch]), strict=True)
            if distributed.is_main:
                self._cache.put({keys[text]: results[text] for text in batch})
        return [too_long_result if results[text] is None else results[text] for text in texts]

    def _tokenize(self, texts: list[str]) -> list[TokenIds]:
        return [token_ids for token_ids, _ in self._tokenizer.encode(texts)]


class CausalJudgeBackend(LocalJudgeBackend):
    def __init__(
        self,
        source: ModelSource,
        micro_batcher: MicroBatcher,
        cache: ResponseCache,
        processor_kwargs: Mapping[str, Any] = {},
    ) -> None:
        super().__init__(source, micro_batcher, cache, processor_kwargs)
        self._generation_backends: dict[SamplingParams, GenerationBackend] = {}

    @cached_property
    def _engine(self) -> Engine:
        return load_engine(self._source, self._runtime, self._runtime.device_config.dtype)

    def _render_prompt(self, prompt: JudgePrompt) -> str:
        text, label_prefix, reasoning = map(self._tokenizer.escape_special_tokens, prompt)
        if self._renderer.bare_strings:
            text += "\n\n"
        # After the plain generation prompt, a reasoning model would be inside an open reasoning block.
        context = self._renderer.render_answer_context(Example(text))
        return context + (f"{reasoning}\n\n{label_prefix}" if reasoning else label_prefix)

    def _tokenize_label(self, label_prefix: str, label: str) -> tuple[int, ...]:
        text = self._render_prompt(JudgePrompt("?", label_prefix))
        context_ids, full_ids = self._tokenize([text, text + label])
        if count_common_prefix(context_ids, full_ids) < len(context_ids):
            return ()
        return tuple(full_ids[len(context_ids) :].tolist())

    def _compute_spelling_log_probs(
        self, prompt_ids: list[TokenIds], spellings: Spellings
    ) -> list[np.ndarray]:
        engine = self._engine
        trees = [
            [build_sequence(token_ids, label_ids, index) for index, label_ids in enumerate(spellings)]
            for token_ids in prompt_ids
        ]
        if not engine.is_packed:
            return self._micro_batcher.map_completions(engine, engine.log_probabilities, trees)

        def compute_log_probs(indices: list[int]) -> np.ndarray:
            log_probs = engine.log_probabilities([trees[index] for index in indices])
            return log_probs.view(len(indices), -1).cpu().numpy()

        cached_length = self._cache_common_prefix(prompt_ids)
        micro_batches = _group_sorted_prompts(prompt_ids, cached_length, self._micro_batcher.token_budget)
        return self._micro_batcher.map_micro_batches(compute_log_probs, micro_batches)

    def _cache_common_prefix(self, prompt_ids: list[TokenIds]) -> int:
        """Put the prompts' common prefix in the engine's KV cache, and return the cached length."""
        engine = self._engine
        common_ids = prompt_ids[0]
        for token_ids in prompt_ids:
            common_ids = common_ids[: count_common_prefix(common_ids, token_ids[:-1])]
        cached_ids = engine.prefix_cache.token_ids if engine.prefix_cache else common_ids[:0]
        is_cache_valid = count_common_prefix(cached_ids, common_ids) == len(cached_ids)
        # Adjacent prompts may share a little more than the preamble, which is not worth a forward pass.
        if is_cache_valid and len(common_ids) <= 2 * len(cached_ids):
            return len(cached_ids)
        engine.cache_prefix(common_ids)
        return len(common_ids)

    def _generate_texts(self, prompt_ids: list[TokenIds], max_new_tokens: int, seed: int | None) -> list[str]:
        sampling_params = SamplingParams(max_new_tokens, temperature=0.0 if seed is None else 1.0)
        if sampling_params not in self._generation_backends:
            self._generation_backends[sampling_params] = build_generation_backend(
                self._engine, self._renderer, sampling_params
            )
        backend = self._generation_backends[sampling_params]

        def generate_shard(indices: list[int]) -> list[str]:
            shard_ids = [prompt_ids[index] for index in indices]
            seeds = [[seed or 0, hash_text(str(token_ids.tolist()))] for token_ids in shard_ids]
            return [completion.text.strip() for (completion,) in backend.generate(shard_ids, 1, seeds)]

        shards = np.array_split(range(len(prompt_ids)), self._runtime.distributed.world_size)
        return self._micro_batcher.map_micro_batches(generate_shard, [shard.tolist() for shard in shards])


class EncoderDecoderJudgeBackend(LocalJudgeBackend):
    def __init__(self, source: ModelSource, micro_batcher: MicroBatcher, cache: ResponseCache) -> None:
        super().__init__(source, micro_batcher, cache)
        max_positions = getattr(source.config, "max_position_embeddings", None)
        self._context_length = max_positions or _RELATIVE_POSITION_CONTEXT_LENGTH

    @cached_property
    def _model(self) -> Any:
        return load_frozen_model(self._source, self._runtime, self._runtime.device_config.dtype)

    def _render_prompt(self, prompt: JudgePrompt) -> str:
        tokenizer = self._tokenizer
        text = "\n\n".join(filter(None, (prompt.text, prompt.reasoning, prompt.label_prefix)))
        return tokenizer.special_prefix + tokenizer.escape_special_tokens(text) + tokenizer.special_suffix

    def _tokenize_label(self, label_prefix: str, label: str) -> tuple[int, ...]:
        (label_ids,) = self._tokenize([self._tokenizer.special_prefix + label])
        return tuple(label_ids.tolist())

    def _compute_spelling_log_probs(
        self, prompt_ids: list[TokenIds], spellings: Spellings
    ) -> list[np.ndarray]:
        start_id = self._model.generation_config.decoder_start_token_id
        # A decoder input that is a prefix of another needs no forward pass of its own.
        all_inputs = {(start_id, *label_ids[:-1]) for label_ids in spellings}
        proper_prefixes = {token_ids[:length] for token_ids in all_inputs for length in range(len(token_ids))}
        decoder_inputs = sorted(all_inputs - proper_prefixes)

        def compute_log_probs(indices: list[int]) -> np.ndarray:
            inputs = self._pad_prompts([prompt_ids[index] for index in indices])
            encoder_outputs = self._model.get_encoder()(**inputs)
            log_probs = torch.zeros(len(indices), len(spellings), device=self._model.device)
            for decoder_ids in decoder_inputs:
                logits = self._model(
                    encoder_outputs=encoder_outputs,
                    attention_mask=inputs["attention_mask"],
                    decoder_input_ids=torch.tensor(decoder_ids, device=log_probs.device).expand(
                        len(indices), -1
                    ),
                    use_cache=False,
                ).logits
                token_log_probs = logits.float().log_softmax(-1)  # (batch_size, decoder_length, vocab_size)
                for column, label_ids in enumerate(spellings):
                    if decoder_ids[1 : len(label_ids)] == label_ids[:-1]:
                        log_probs[:, column] = token_log_probs[:, range(len(label_ids)), list(label_ids)].sum(
                            1
                        )
            return log_probs.cpu().numpy()

        return self._micro_batcher.map_micro_batches(compute_log_probs, self._group_by_length(prompt_ids))

    def _generate_texts(self, prompt_ids: list[TokenIds], max_new_tokens: int, seed: int | None) -> list[str]:
        # Discard the checkpoint's decoding defaults, such as beam search.
        special_token_ids = {
            name: getattr(self._model.generation_config, name) for name in _SPECIAL_TOKEN_SETTINGS
        }
        self._model.generation_config = GenerationConfig(**special_token_ids)
        sampling_options = {} if seed is None else {"do_sample": True, "top_k": 0}

        def generate_micro_batch(indices: list[int]) -> list[str]:
            with torch.random.fork_rng(), suppress_library_logging():
                torch.manual_seed(hash_text(str((seed, prompt_ids[indices[0]].tolist()))))
                inputs = self._pad_prompts([prompt_ids[index] for index in indices])
                output_ids = self._model.generate(**inputs, max_new_tokens=max_new_tokens, **sampling_options)
            texts = self._renderer.tokenizer.batch_decode(output_ids, skip_special_tokens=True)
            return [text.strip() for text in texts]

        return self._micro_batcher.map_micro_batches(generate_micro_batch, self._group_by_length(prompt_ids))

    def _group_by_length(self, prompt_ids: list[TokenIds]) -> list[list[int]]:
        return self._micro_batcher.group_by_length(list(map(len, prompt_ids)), [1] * len(prompt_ids))

    def _pad_prompts(self, prompt_ids: list[TokenIds]) -> dict[str, torch.Tensor]:
        return build_padded_inputs(prompt_ids, self._model.config.pad_token_id or 0, self._model.device)


def _build_label_matrix(spellings: Spellings, label_count: int) -> np.ndarray:
    """Return the matrix (spelling_count, label_count) that maps spelling to label probabilities.

    The probability of "1" includes that of "10", so a spelling is subtracted from its longest prefix.
    """
    matrix = np.eye(label_count)[list(spellings.values())]
    for row, label_ids in enumerate(spellings):
        prefixes = [
            label_ids[:length] for length in range(1, len(label_ids)) if label_ids[:length] in spellings
        ]
        if prefixes:
            matrix[row, spellings[prefixes[-1]]] -= 1
    return matrix


def _group_sorted_prompts(
    prompt_ids: list[TokenIds], cached_length: int, token_budget: int
) -> list[list[int]]:
    """Split sorted prompts into contiguous micro-batches of indices, counting each shared prefix once.

    `MicroBatcher.micro_batches` balances by size instead, which would separate the two orders of a pair.
    """
    micro_batches = [[0]]
    token_count = len(prompt_ids[0]) - cached_length
    for index, token_ids in enumerate(prompt_ids[1:], start=1):
        token_count += len(token_ids) - count_common_prefix(prompt_ids[index - 1], token_ids)
        if token_count > token_budget:
            micro_batches.append([])
            token_count = len(token_ids) - cached_length
        micro_batches[-1].append(index)
    return micro_batches
