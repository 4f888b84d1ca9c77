"""Runs a stock transformers model on packed prefix trees, or on padded rows if a startup check fails."""

import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from preferent.kernels.fast_path import verify_fast_path
from preferent.kernels.host_transfer import copy_indices_to_device, copy_to_device
from preferent.kernels.segment_sum import compute_segment_sums
from preferent.kernels.tree_layout import TreeLayout
from preferent.runs.pretrained import suppress_library_logging
from preferent.text.data.image_tokens import has_images
from preferent.text.data.prefix_tree import (
    PackedBatch,
    PrefixTree,
    TokenIds,
    TokenSequence,
    build_sequence,
    pack_sequences,
)
from preferent.text.modeling import packed_attention
from preferent.text.modeling.activation_checkpointing import checkpoint_layers, needs_checkpointing
from preferent.text.modeling.chunked_rows import CHUNK_LENGTH, run_in_chunks
from preferent.text.modeling.lm_head import LMHead
from preferent.text.modeling.packing_support import PackingSupport, check_packing_support
from preferent.text.modeling.padded_rows import PaddedRows, build_padded_inputs
from preferent.text.modeling.patching import LastBlockPatch
from preferent.text.modeling.recurrent_cache import Recurrence, RecurrentCache, TreeRecurrence
from preferent.text.modeling.recurrent_layers import RecurrentLayers
from preferent.text.modeling.rope import RopeController
from preferent.text.modeling.vision import ImageInjector

logger = logging.getLogger(__name__)

# Above these sizes, the padded path runs the LM head and the backbone in chunks.
_MAX_FULL_LOGITS, _MAX_UNCHUNKED_LENGTH = 2**26, 2048
# Matmuls are faster on a multiple of this many tokens.
_TOKEN_ALIGNMENT, _FP32_CPU_TOKEN_ALIGNMENT = 32, 8


class Engine:
    """Computes log-probs, hidden states and classifier logits.

    `model` is a causal language model or a sequence classifier, with any adapter layers inside it.
    `backbone` replaces the call of the model's backbone, as FSDP requires.
    `packing_support` is the result of the startup check, if one has already run on this architecture.

    A classifier pools the last token that is not `pad_token_id`. With `matches_decoding`, LongRoPE scores
    each token at the sequence length that it was sampled at, not at the final length. `router_hook`
    receives the router logits of each training pass, and the number of sequences that contain each token.
    """

    def __init__(
        self,
        model: Any,
        is_causal: bool = True,
        backbone: Callable[..., Any] | None = None,
        packing_support: PackingSupport | None = None,
    ) -> None:
        self._backbone = backbone or get_backbone(model)
        self.model = model.eval()  # Dropout would make the policy differ from its own reference.
        self.is_causal = is_causal
        self._is_language_model = (
            is_causal and not hasattr(model, "score") and model.get_output_embeddings() is not None
        )
        self.lm_head = LMHead.from_model(model) if self._is_language_model else None
        text_config = model.config.get_text_config()
        self.pad_token_id: int | None = getattr(text_config, "pad_token_id", None)
        self.matches_decoding = False
        self.router_hook: Callable[[Sequence[Tensor], Tensor], None] | None = None
        self.rope = RopeController(model)
        self.recurrent_layers = RecurrentLayers(model)
        self.images = ImageInjector(model, get_backbone(model))
        self._packed_options: dict[str, Any] = {"use_cache": False}
        if getattr(text_config, "num_kv_shared_layers", 0):
            # Unless this is a tensor, Gemma 4 slices its masks, which are functions in a packed pass.
            self._packed_options["logits_to_keep"] = torch.empty(0)
        # The fused kernel ignores soft-capping.
        has_softcap = getattr(text_config, "attn_logit_softcapping", None)
        self._padded_implementation = "eager" if has_softcap else text_config._attn_implementation
        self._last_block = LastBlockPatch(get_backbone(model))
        self.prefix_cache: packed_attention.PrefixKVCache | None = None
        self._prefix_states: RecurrentCache | None = None
        self.has_exact_head = False
        self.is_packed = False
        self.set_packing(False)
        self.packing_support = packing_support
        if is_causal:
            self._select_path()

    @property
    def device(self) -> torch.device:
        return self.model.device

    def set_packing(self, is_packed: bool) -> None:
        self.is_packed, self._last_block.token_indices = is_packed, None
        name = packed_attention.ATTENTION_IMPLEMENTATION if is_packed else self._padded_implementation
        config = self.model.config
        # A vision or audio tower keeps its own implementation.
        text_keys = [key for key in config.sub_configs if getattr(config, key) is config.get_text_config()]
        with suppress_library_logging():
            self.model.set_attn_implementation(dict.fromkeys(["", *text_keys], name) if text_keys else name)

    def log_probabilities(self, trees: Sequence[PrefixTree], temperature: float = 1.0) -> Tensor:
        """Return each completion's log-prob, (num_completions,), in the order of `trees`."""
        sequences = [sequence for tree in trees for sequence in tree]
        token_log_probs = self.compute_token_log_probs(sequences, temperature)
        return compute_segment_sums(token_log_probs, count_completion_tokens(trees))

    def compute_token_log_probs(self, sequences: Sequence[TokenSequence], temperature: float = 1.0) -> Tensor:
        """Return each scored token's log-prob, (num_scored_tokens,), in the order of `sequences`."""
        return self.compute_log_probs_and_hidden_states(sequences, temperature)[0]

    def compute_log_probs_and_hidden_states(
        self, sequences: Sequence[TokenSequence], temperature: float, return_hidden_states: bool = False
    ) -> tuple[Tensor, ...]:
        """Return log-probs (num_scored_tokens,), and optionally the hidden states that predicted them.

        The hidden states are (num_scored_tokens, hidden_size).
        """
        if self.matches_decoding:
            sequences = list(self.rope.split_at_thresholds(sequences))
        # The last scored token is only predicted, so it needs no hidden state.
        input_ids = [sequence.ids[: sequence.loss_stop - 1] for sequence in sequences]
        if self.matches_decoding:
            lengths = [len(token_ids) for token_ids in input_ids]
        else:
            lengths = [len(sequence.ids) for sequence in sequences]
        output_positions = [np.flatnonzero(sequence.scored) - 1 for sequence in sequences]
        targets = self.to_index_tensor(
            np.concatenate([sequence.ids[sequence.scored] for sequence in sequences])
        )
        if self.lm_head and (self.is_packed or self._needs_chunked_head(input_ids)):
            hidden_states, row_indices = self.compute_hidden_states(input_ids, output_positions, lengths)
            log_probs = self.lm_head.compute_log_probs(hidden_states, row_indices, targets, temperature)
            if return_hidden_states:
                return log_probs, hidden_states.index_select(0, row_indices)
            return (log_probs,)

        rows = self._pad_rows(input_ids, lengths)
        output = self._run_padded(self.model, rows, output_hidden_states=return_hidden_states)
        output_indices = self.to_index_tensor(rows.get_flat_indices(output_positions))

        def select_outputs(values: Tensor) -> Tensor:
            return values.flatten(0, 1).index_select(0, output_indices)

        log_probs = (select_outputs(output.logits).float() / temperature).log_softmax(-1)
        log_probs = log_probs.gather(1, targets[:, None])[:, 0]
        if return_hidden_states:
            return log_probs, select_outputs(output.hidden_states[-1])
        return (log_probs,)

    def _needs_chunked_head(self, sequences: Sequence[TokenIds]) -> bool:
        padded_length = max(map(len, sequences))
        logit_count = len(sequences) * padded_length * self.model.config.get_text_config().vocab_size
        is_large = logit_count > _MAX_FULL_LOGITS or padded_length > _MAX_UNCHUNKED_LENGTH
        return self.has_exact_head and is_large

    def compute_classifier_logits(
        self, sequences: Sequence[TokenIds], token_type_ids: Sequence[TokenIds | None] = ()
    ) -> Tensor:
        """Return (num_sequences, num_labels) in fp32. `token_type_ids` are an encoder's, None for zeros."""
        if not self.is_causal:
            inputs = build_padded_inputs(sequences, self.pad_token_id or 0, self.device)
            if any(type_ids is not None for type_ids in token_type_ids):
                rows = [
                    np.zeros_like(ids) if type_ids is None else type_ids
                    for ids, type_ids in zip(sequences, token_type_ids, strict=True)
                ]
                inputs["token_type_ids"] = build_padded_inputs(rows, 0, self.device)["input_ids"]
            lengths = inputs["attention_mask"] * inputs["attention_mask"].sum(1, keepdim=True)
            return self._run_model(self.model, inputs, lengths).logits.float()
        if not hasattr(self.model, "score"):
            # The model does its own pooling, which is only well defined without padding.
            outputs = [
                self.model(**build_padded_inputs([ids], 0, self.device), use_cache=False) for ids in sequences
            ]
            return torch.cat([output.logits for output in outputs]).float()
        pooled_positions = [
            np.array([np.flatnonzero(ids != self.pad_token_id).max(initial=0)]) for ids in sequences
        ]
        hidden_states, row_indices = self.compute_hidden_states(sequences, pooled_positions)
        hidden_states, score = hidden_states.index_select(0, row_indices), self.model.score
        if type(score) is not nn.Linear:
            return score(hidden_states.to(next(score.parameters()).dtype)).float()
        bias = None if score.bias is None else score.bias.float()
        return nn.functional.linear(hidden_states.float(), score.weight.float(), bias)

    def compute_hidden_states(
        self,
        sequences: Sequence[TokenIds],
        output_positions: Sequence[np.ndarray],
        lengths: Sequence[int] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the distinct last hidden states at `output_positions`, and each position's row in them.

        The shapes are (num_rows, hidden_size) and (num_positions,). `lengths` select the rotary frequencies,
        and default to the lengths of `sequences`.
        """
        lengths = lengths or [len(ids) for ids in sequences]
        if not self.is_packed:
            rows = self._pad_rows(sequences, lengths)
            output_indices, row_indices = self._deduplicate_indices(rows.get_flat_indices(output_positions))
            is_long = rows.padded_length > _MAX_UNCHUNKED_LENGTH and not any(map(has_images, sequences))
            if is_long and self._supports_chunked_rows:
                hidden_states = self._run_chunked_rows(rows, CHUNK_LENGTH)
            else:
                hidden_states = self._run_padded(self._backbone, rows)[0]
            return hidden_states.flatten(0, 1).index_select(0, output_indices), row_indices

        rope_lengths = [self.rope.get_canonical_length(length) for length in lengths]
        prefix_cache = self.prefix_cache
        cached_length = len(prefix_cache.token_ids) if prefix_cache else 0
        if prefix_cache and set(rope_lengths) != {self.rope.get_canonical_length(cached_length)}:
            prefix_cache, cached_length = None, 0  # Its keys have other rotary frequencies.
        is_fp32_on_cpu = self.device.type == "cpu" and self.model.dtype == torch.float32
        alignment = _FP32_CPU_TOKEN_ALIGNMENT if is_fp32_on_cpu else _TOKEN_ALIGNMENT
        batch = pack_sequences(sequences, alignment, cached_length, rope_lengths)
        slots_and_positions = zip(batch.sequence_slots, output_positions, strict=True)
        slots = np.concatenate(
            [sequence_slots[positions] for sequence_slots, positions in slots_and_positions]
        )
        output_indices, row_indices = self._deduplicate_indices(slots - cached_length)
        build_attention = prefix_cache.build_attention if prefix_cache else packed_attention.PackedAttention
        attention_factory = partial(build_attention, batch, self.device, cached_length=cached_length)
        recurrence = None
        if prefix_cache and self._prefix_states:
            parent_indices = batch.get_parent_indices(cached_length)
            initial_rows = np.zeros_like(parent_indices)
            recurrence = self._prefix_states.build_prefill(parent_indices, initial_rows=initial_rows)
        hidden_states = self.run_packed_batch(
            attention_factory, batch, output_indices, cached_length, recurrence
        )
        return hidden_states, row_indices

    def run_dummy_forward(self) -> Tensor:
        """Return a loss of zero that depends on every parameter."""
        sequence, router_hook = build_sequence([11], [12]), self.router_hook
        self.router_hook = None
        try:
            if self._is_language_model:
                return 0 * self.compute_token_log_probs([sequence]).sum()
            return 0 * self.compute_classifier_logits([sequence.ids]).sum()
        finally:
            self.router_hook = router_hook

    @torch.no_grad()
    def cache_prefix(self, token_ids: TokenIds) -> None:
        """Cache the keys, values and recurrent states of `token_ids`, or clear the cache if they are empty.

        Until the next call, every sequence must start with `token_ids`, and have its outputs after them.
        """
        self.prefix_cache = self._prefix_states = None
        if not self.is_packed or not len(token_ids):
            return
        prefix_cache, prefix_states = packed_attention.PrefixKVCache(token_ids), None
        batch = pack_sequences([token_ids], group_ids=[len(token_ids)])
        last_index, recurrence = np.array([len(token_ids) - 1]), None
        if self.recurrent_layers:
            prefix_states = self.recurrent_layers.create_cache(1)
            recurrence = prefix_states.build_prefill(batch.get_parent_indices(), last_index, np.array([0]))
        attention_factory = partial(prefix_cache.build_attention, batch, self.device, cached_length=0)
        self.run_packed_batch(attention_factory, batch, self.to_index_tensor(last_index), 0, recurrence)
        self.prefix_cache, self._prefix_states = prefix_cache, prefix_states

    def run_packed_batch(
        self,
        attention_factory: packed_attention.AttentionFactory,
        batch: PackedBatch,
        output_indices: Tensor,
        cached_length: int = 0,
        recurrence: Recurrence | None = None,
    ) -> Tensor:
        """Call `run_backbone` on the slots after `cached_length`. `batch.group_ids` are sequence lengths.

        Without a `recurrence`, recurrent layers start from zeros, so `cached_length` requires one.
        """
        token_ids, positions, lengths = copy_indices_to_device(
            [values[cached_length:] for values in (batch.ids, batch.positions, batch.group_ids)], self.device
        )
        if self.recurrent_layers and recurrence is None and not cached_length:
            recurrence = TreeRecurrence(TreeLayout(batch.get_parent_indices(), self.device))
        token_weights = None
        if self.router_hook:
            sequence_counts = np.bincount(np.concatenate(batch.sequence_slots), minlength=len(batch.ids))
            token_weights = sequence_counts[cached_length:]
        with self.images.attach_packed(batch, cached_length):
            return self.run_backbone(
                attention_factory, token_ids, positions, lengths, output_indices, token_weights, recurrence
            )

    def run_backbone(
        self,
        attention_factory: packed_attention.AttentionFactory,
        token_ids: Tensor,
        positions: Tensor,
        sequence_lengths: Tensor,
        output_indices: Tensor | None = None,
        token_weights: np.ndarray | None = None,
        recurrence: Recurrence | None = None,
    ) -> Tensor:
        """Return the last hidden states (num_outputs, hidden_size) at `output_indices`, by default all.

        `token_ids`, `positions`, `sequence_lengths` and `token_weights` are (num_tokens,). A model with
        recurrent layers requires a `recurrence`.
        """
        self._last_block.token_indices = output_indices
        inputs = {
            "input_ids": token_ids[None],
            "position_ids": positions[None],
            # Without a mask, transformers would infer another packing from the positions.
            "attention_mask": torch.ones_like(token_ids).bool()[None],
        }
        with (
            packed_attention.use_attention_factory(attention_factory),
            self.recurrent_layers.use_recurrence(recurrence),
        ):
            output = self._run_model(
                self._backbone, inputs, sequence_lengths[None], token_weights, **self._packed_options
            )
        hidden_states = output[0].squeeze(0)
        return hidden_states if output_indices is None else hidden_states.index_select(0, output_indices)

    @cached_property
    def _supports_chunked_rows(self) -> bool:
        """FSDP needs one forward pass for each backward pass. A recurrent cache fails the comparison."""
        if not self.is_causal or self._backbone is not get_backbone(self.model):
            return False
        rows = self._pad_rows([np.arange(11, 19, dtype=np.int32)], [8])
        with torch.no_grad():
            return verify_fast_path(
                "long rows, which now run whole instead of in chunks",
                lambda: self._run_chunked_rows(rows, 3),
                lambda: self._run_padded(self._backbone, rows)[0],
                self.model.get_input_embeddings().weight.dtype,
            )

    def _run_chunked_rows(self, rows: PaddedRows, chunk_length: int) -> Tensor:
        """Return the last hidden states, (num_rows, padded_length, hidden_size)."""

        def run_columns(columns: slice, **cache_options: Any) -> Any:
            inputs = {
                "input_ids": rows.inputs["input_ids"][:, columns],
                "attention_mask": torch.ones_like(rows.inputs["attention_mask"][:, : columns.stop]),
            }
            return self._run_model(self._backbone, inputs, rows.sequence_lengths[:, columns], **cache_options)

        output = run_in_chunks(run_columns, self._backbone, rows.padded_length, chunk_length)
        self._report_routing(output, rows.count_sequences_per_token())
        return output.hidden_states

    def _pad_rows(self, sequences: Sequence[TokenIds], lengths: Sequence[int]) -> PaddedRows:
        return PaddedRows(sequences, list(map(self.rope.get_canonical_length, lengths)), self.device)

    def _run_padded(self, forward: Callable[..., Any], rows: PaddedRows, **options: Any) -> Any:
        token_weights = rows.count_sequences_per_token() if self.router_hook else None
        with self.images.attach_padded(rows.sequences):
            return self._run_model(
                forward, rows.inputs, rows.sequence_lengths, token_weights, use_cache=False, **options
            )

    def _run_model(
        self,
        forward: Callable[..., Any],
        inputs: dict[str, Tensor],
        sequence_lengths: Tensor,
        token_weights: np.ndarray | None = None,
        **options: Any,
    ) -> Any:
        """`sequence_lengths` and `token_weights` have a value for each input token, and 0 for padding."""
        if self.router_hook and torch.is_grad_enabled():
            options["output_router_logits"] = True
        recompute_context = partial(self._last_block.select_tokens, self._last_block.token_indices)
        # A chunk of long rows is checkpointed as a whole. Checkpointed layers would retain its mask.
        is_large = not options.get("use_cache") and needs_checkpointing(
            self.model, inputs["input_ids"].numel()
        )
        with (
            self.rope.use_sequence_lengths(sequence_lengths),
            checkpoint_layers(self.model, recompute_context) if is_large else nullcontext(),
        ):
            output = forward(**inputs, **options)
        if token_weights is not None:
            self._report_routing(output, token_weights)
        return output

    def _report_routing(self, output: Any, token_weights: np.ndarray) -> None:
        # A config can declare a router for a model without experts.
        if self.router_hook and torch.is_grad_enabled() and getattr(output, "router_logits", None):
            self.router_hook(output.router_logits, self.to_index_tensor(token_weights.ravel()).float())

    def to_index_tensor(self, values: np.ndarray) -> Tensor:
        return copy_to_device(values.astype(np.int64), self.device)

    def _deduplicate_indices(self, indices: np.ndarray) -> Sequence[Tensor]:
        """Return the distinct `indices`, and the index among them of each of `indices`."""
        return copy_indices_to_device(np.unique(indices, return_inverse=True), self.device)

    def _select_path(self) -> None:
        """Use packing if a small tree has the same outputs with it. Otherwise log the cause."""
        with suppress_library_logging():  # The padded pass would warn of kernels that packing does not use.
            self.packing_support = self.packing_support or check_packing_support(self)
        self.has_exact_head, cause = self.packing_support
        self.set_packing(cause is None)
        if self.is_packed and self.recurrent_layers and not self.recurrent_layers.row_bytes:
            with torch.no_grad():
                self.run_dummy_forward()  # A packed pass records the shapes of the recurrent states.
        if cause:
            name = type(self.model).__name__
            logger.info(
                f"{name} cannot be packed, so each completion runs in a separate padded row: {cause}."
            )


def get_backbone(model: Any) -> Any:
    """Return the submodel that computes hidden states. Llama 4's `base_model` is the whole model."""
    if model.base_model is not model:
        return model.base_model
    submodels = (module for module in model.modules() if isinstance(module, PreTrainedModel))
    embeddings = model.get_input_embeddings()
    return next((submodel for submodel in submodels if embeddings in submodel.children()), model)


def count_completion_tokens(trees: Sequence[PrefixTree]) -> list[int]:
    """Return the number of scored tokens in each completion, in the order of `trees`."""
    lengths = []
    for tree in trees:
        counts = np.bincount(
            [sequence.completion_index for sequence in tree], [sequence.scored.sum() for sequence in tree]
        )
        lengths += counts.astype(int).tolist()
    return lengths
