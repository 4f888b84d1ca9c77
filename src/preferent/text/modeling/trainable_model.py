"""Loads frozen models, and the model that a run trains and exports, with their adapters."""

import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from preferent.common.formatting import format_count
from preferent.distributed.runtime import Runtime
from preferent.errors import ModelError
from preferent.runs.checkpoint import open_checkpoint, restore_parameters
from preferent.text.config import TrainConfig
from preferent.text.data.chat_renderer import ChatRenderer
from preferent.text.model_source import ModelSource
from preferent.text.modeling.activation_checkpointing import enable_checkpointing
from preferent.text.modeling.embeddings import (
    count_embedding_rows,
    count_required_rows,
    find_untrained_template_tokens,
    get_embedding_layers,
    resize_embeddings,
)
from preferent.text.modeling.engine import Engine
from preferent.text.modeling.engine_builder import build_engine, build_sharded_engine, load_on_device
from preferent.text.modeling.export import Exporter
from preferent.text.modeling.loading import (
    count_parameters,
    freeze_towers,
    is_bitsandbytes,
    load_pretrained,
)
from preferent.text.modeling.model_shape import FlopCounter
from preferent.text.modeling.quantization import quantize_in_place
from preferent.text.modeling.sharded_loading import (
    map_layer_matrices,
    needs_base_weights,
    skip_layer_matrices,
)

logger = logging.getLogger(__name__)

# `lora` is imported where it is used, since peft is slow to import.


def load_engine(
    source: ModelSource, runtime: Runtime, dtype: torch.dtype | None = None, shard: bool = False
) -> Engine:
    """Load a frozen model. `dtype` defaults to the evaluation dtype."""
    dtype = dtype or runtime.device_config.select_evaluation_dtype(
        lambda: count_parameters(source) // (runtime.distributed.world_size if shard else 1)
    )
    load_model = partial(_load_frozen, source, dtype, shard)
    if shard:
        return build_sharded_engine(load_model, source, runtime, dtype, needs_base_weights(source))
    return build_engine(load_model, source, runtime, dtype)


def load_frozen_model(source: ModelSource, runtime: Runtime, dtype: torch.dtype) -> Any:
    """Load a frozen transformers model onto the device, without an engine."""
    return load_on_device(partial(_load_frozen, source, dtype, False), runtime.device_config)


class TrainableModel:
    """The model that a run trains: trainable parameters in fp32, and frozen ones in the compute dtype.

    `format_version` is that of the run. Version 1 trains no embedding rows that it did not begin with,
    except those of tokens that `renderer` adds.
    """

    def __init__(
        self,
        source: ModelSource,
        config: TrainConfig,
        runtime: Runtime,
        reward: bool = False,
        shard: bool = False,
        *,
        renderer: ChatRenderer | None = None,
        format_version: int = 2,
    ) -> None:
        self._source, self._config = source, config
        self._is_reward_model, self._is_sharded = reward, shard
        self._renderer = renderer or ChatRenderer.from_config(source, config)
        self._added_token_ids = set(self._renderer.added_token_ids)
        self._format_version = format_version
        self._trainable_token_ids: set[int] | None = None
        self._saves_adapter = bool(config.lora_rank) and not (config.merge or reward)
        self._continues_adapter = bool(source.adapter_config and config.lora_rank) and not reward
        if self._continues_adapter:
            self._validate_adapter()

        def load_model(device: torch.device | None) -> Any:
            # With LoRA, the outer model is peft's wrapper.
            self._outer_model = self._build_model(
                runtime.device_config.dtype if config.lora_rank else torch.float32, device=device
            )
            model = self._outer_model.get_base_model() if config.lora_rank else self._outer_model
            self._exporter = Exporter(model, source, self._saves_adapter)
            return model

        dtype = runtime.device_config.dtype if config.lora_rank or shard else torch.float32
        if shard:
            self.engine = build_sharded_engine(load_model, source, runtime, dtype, self._reads_base_weights())
        else:
            self.engine = build_engine(load_model, source, runtime, dtype)
        if reward and source.is_causal and (not source.has_reward_head or format_version == 1):
            # Pool the end-of-sequence token. The export then gives the model a pad token that ends no text.
            self.engine.pad_token_id = None
        self.flop_counter = FlopCounter(self.engine.model)
        if config.activation_checkpointing:
            enable_checkpointing(self.engine.model)

    def export(self, directory: Path, renderer: ChatRenderer) -> None:
        """Save the adapter, the language model or the classifier, with its tokenizer."""
        if not self._is_sharded:
            self._save_model(directory, renderer)
            return
        is_adapter_only = self._saves_adapter and not self._reads_base_weights()
        with skip_layer_matrices() if is_adapter_only else map_layer_matrices(directory.parent):
            self._save_model(directory, renderer)

    def _save_model(self, directory: Path, renderer: ChatRenderer) -> None:
        model = self._outer_model
        merge = bool(self._config.lora_rank) and not self._saves_adapter
        with_embeddings = False
        if self._config.lora_rank:
            from preferent.text.modeling import lora

            with_embeddings = self._saves_adapter and lora.stores_base_embeddings(model, self._source)
        if merge or self._is_sharded or with_embeddings:
            # The frozen weights in memory may be rounded or sharded, so reload them.
            self._source.relocate_base(self._exporter.base_record)
            model = self._build_model(torch.float32, dequantize=merge)
            inner_model = model.get_base_model() if self._config.lora_rank else model
            restore_parameters(inner_model, self._get_trained_state())
            model = lora.merge_adapter(model, self._source) if merge else model
        if self._saves_adapter:
            self._exporter.save_adapter(model, directory, renderer, with_embeddings)
        elif self._is_reward_model:
            pools_last_token = self._source.is_causal and self.engine.pad_token_id is None
            self._exporter.save_classifier(model, directory, renderer, needs_padding=pools_last_token)
        else:
            self._exporter.save_language_model(model, directory, renderer)

    def _get_trained_state(self) -> Mapping[str, Tensor]:
        if self._is_sharded:
            return open_checkpoint(Path(self._config.out).expanduser())
        return {f"weight/{name}": parameter for name, parameter in self.engine.model.named_parameters()}

    def _reads_base_weights(self) -> bool:
        merges_first = bool(self._source.adapter_config) and not self._continues_adapter
        return merges_first or needs_base_weights(self._source)

    def _validate_adapter(self) -> None:
        from preferent.text.modeling import lora

        source = self._source
        lora.validate_continued_adapter(source, self._config)
        if self._config.merge and not lora.is_plain_lora(source):
            # If peft cannot merge this type of adapter, raise before training.
            lora.merge_adapter(self._build_model(torch.float32, dequantize=True), source)

    def _build_model(
        self, dtype: torch.dtype, dequantize: bool = False, device: torch.device | None = None
    ) -> Any:
        source, rank = self._source, self._config.lora_rank
        merges_first = bool(source.adapter_config) and not self._continues_adapter
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(self._config.seed)
            model = load_pretrained(
                source,
                dtype,
                is_classifier=self._is_reward_model,
                new_head=self._is_reward_model,
                dequantize=dequantize or (merges_first and bool(rank)),
                device=device,
            )
            self._validate_quantization(model)
            row_count = count_embedding_rows(model)
            is_unchanged = self._format_version == 1 and not self._added_token_ids
            min_row_count = 0 if is_unchanged else count_required_rows(source.get_tokenizer())
            if not source.adapter_config:
                resize_embeddings(model, max(row_count, min_row_count))
            if source.adapter_config or rank:
                new_token_ids = set(range(row_count, min_row_count))
                model = self._apply_adapters(model, min_row_count, new_token_ids, dequantize)
        if source.is_multimodal:
            freeze_towers(model.get_base_model() if rank else model)
        return model

    def _apply_adapters(
        self, model: Any, min_row_count: int, new_token_ids: set[int], dequantize: bool
    ) -> Any:
        from preferent.text.modeling import lora

        source, rank = self._source, self._config.lora_rank
        if source.adapter_config and not self._continues_adapter:
            model = lora.merge_adapter(lora.load_adapter(model, source, min_row_count), source)
            model.requires_grad_(True)
            if source.quantize and not dequantize:
                quantize_in_place(model, model.dtype)
        if not rank:
            return model
        token_ids = self._select_trainable_tokens(model, new_token_ids)
        if not self._continues_adapter:
            alpha, targets = self._config.lora_alpha, self._config.get_lora_targets()
            return lora.create_adapter(model, source, rank, self._is_reward_model, token_ids, alpha, targets)
        peft_model = lora.load_adapter(model, source, min_row_count, trainable=True, token_ids=token_ids)
        trains_embeddings = all(
            any(parameter.requires_grad for parameter in layer.parameters())
            for layer in get_embedding_layers(model)
        )
        if self._added_token_ids and not trains_embeddings:
            raise ModelError(
                f"The adapter {source.display_name} cannot train the embeddings of the tokens that "
                "--chat-template adds. Use --lora-rank 0 to merge it and train all parameters."
            )
        return peft_model

    def _select_trainable_tokens(self, model: Any, new_token_ids: set[int]) -> set[int]:
        """The selection is cached, so that the fp32 copy for export has the parameters that were trained."""
        if self._trainable_token_ids is None:
            self._trainable_token_ids = new_token_ids | self._added_token_ids
            if self._format_version > 1 and not self._is_reward_model:
                self._trainable_token_ids |= find_untrained_template_tokens(
                    model, self._source, self._renderer
                )
            if self._trainable_token_ids and not self._continues_adapter:
                tokens = format_count(len(self._trainable_token_ids), "new or untrained token")
                logger.info(f"The adapter also trains the embeddings of {tokens}.")
        return self._trainable_token_ids

    def _validate_quantization(self, model: Any) -> None:
        """Inspect the loaded model, since transformers dequantizes some formats as it loads them."""
        quantizer = getattr(model, "hf_quantizer", None)
        if quantizer is None:
            return
        method = quantizer.quantization_config.quant_method
        if not quantizer.is_trainable:
            problem = "which cannot be trained. Use the unquantized model"
        elif not self._config.lora_rank:
            problem = "so only an adapter can be trained. Use --lora-rank, or the unquantized model"
        elif self._is_sharded:
            problem = "which FSDP cannot shard. Omit --shard, or use the unquantized model"
        elif not self._saves_adapter and not (self._source.quantize or is_bitsandbytes(self._source)):
            problem = "so --merge and `reward` cannot merge an adapter into it. Use the unquantized model"
        else:
            return
        raise ModelError(
            f"{self._source.display_name} is quantized ({getattr(method, 'value', method)}), {problem}."
        )


def _load_frozen(source: ModelSource, dtype: torch.dtype, shard: bool, device: torch.device | None) -> Any:
    model = load_pretrained(source, dtype, source.is_classifier, device=device)
    min_row_count = count_required_rows(source.get_tokenizer())
    if not source.adapter_config:
        resize_embeddings(model, max(count_embedding_rows(model), min_row_count))
        return model.requires_grad_(False)
    from preferent.text.modeling import lora

    peft_model = lora.load_adapter(model, source, min_row_count)
    # Merging is faster, but bf16 or quantized weights would lose much of a small update to rounding.
    is_exact = dtype == torch.float32 and not hasattr(model, "hf_quantizer")
    if is_exact and not shard and lora.is_plain_lora(source):
        return lora.merge_adapter(peft_model, source).requires_grad_(False)
    if shard:  # FSDP requires one dtype among frozen parameters, and computes in `dtype` anyway.
        for parameter in model.parameters():
            parameter.data = parameter.data.to(dtype)
    return model
