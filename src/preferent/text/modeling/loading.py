"""Loads a checkpoint under the transformers class that saved it, and checks that no weight is missing."""

import inspect
from contextlib import nullcontext
from copy import deepcopy
from typing import Any

import torch
from torch import nn
from transformers import (
    MODEL_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    GenerationConfig,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

from preferent.errors import ModelError
from preferent.text.data.chat_renderer import ChatRenderer
from preferent.text.model_source import ModelSource
from preferent.text.modeling.generic_classifier import build_classifier_class
from preferent.text.modeling.quantization import build_quantization_config, read_without_mmap


def load_pretrained(
    source: ModelSource,
    dtype: torch.dtype,
    is_classifier: bool,
    new_head: bool = False,
    dequantize: bool = False,
    device: torch.device | None = None,
) -> Any:
    """Load the base model, without its adapter. With `new_head`, the classifier has one label.

    Where it can, it reads the weights straight onto `device`. Otherwise they are on the host.
    """
    source.require_safetensors()
    config = deepcopy(source.config)
    if new_head and config.num_labels != 1:
        config.num_labels, config.problem_type = 1, None
    # An adapter's pad token may lie beyond the base's embeddings, which `nn.Embedding` would reject.
    text_config = config.get_text_config()
    pad_token_id = getattr(text_config, "pad_token_id", None)
    if is_new_pad_token := source.adapter_config and (pad_token_id or 0) >= text_config.vocab_size:
        text_config.pad_token_id = None
    options = source.get_load_options(source.base_name)
    if source.quantize and not dequantize:
        options["quantization_config"] = build_quantization_config(
            build_meta_model(source, is_classifier), dtype
        )
    if device and not dequantize and _can_load_on_device(source, device, new_head):
        options["device_map"] = {"": device}
    if dequantize := dequantize and is_bitsandbytes(source):
        options["device_map"] = "cpu"
    read_mode = read_without_mmap() if "quantization_config" in options else nullcontext()
    with source.translate_load_errors(), read_mode:
        model, loading_info = _get_auto_class(source, is_classifier).from_pretrained(
            source.base_name,
            config=config,
            dtype=dtype,
            use_safetensors=True,
            use_kernels=False,  # It would fetch code, and select it for the CPU, not the target device.
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **options,
        )
        if dequantize:
            model.dequantize(dtype)
        if (
            source.adapter_config
            and not is_classifier
            and (path := source.location.find_file("generation_config.json"))
        ):
            model.generation_config = GenerationConfig.from_pretrained(path.parent)
    if is_new_pad_token:
        model.config.get_text_config().pad_token_id = pad_token_id
    missing = {*loading_info["missing_keys"], *(key[0] for key in loading_info["mismatched_keys"])}
    _validate_missing_weights(model, source, missing, new_head)
    pixel_values = inspect.signature(model.forward).parameters.get("pixel_values")
    if pixel_values and pixel_values.default is inspect.Parameter.empty:
        raise ModelError(
            f"{source.display_name} is a {type(model).__name__}, which cannot run on text alone."
        )
    return model


def build_meta_model(source: ModelSource, is_classifier: bool) -> Any:
    build_model = _get_auto_class(source, is_classifier).from_config
    with source.translate_load_errors(), torch.device("meta"):
        return build_model(deepcopy(source.config), trust_remote_code=source.trust_remote_code)


def count_parameters(source: ModelSource) -> int:
    return build_meta_model(source, source.is_classifier).num_parameters()


def is_bitsandbytes(source: ModelSource) -> bool:
    settings = getattr(source.config, "quantization_config", None) or {}
    # Early checkpoints name no method.
    return settings.get("quant_method") == "bitsandbytes" or any(
        settings.get(f"load_in_{bits}bit") for bits in (4, 8)
    )


def get_module_name(model: nn.Module, module: nn.Module) -> str:
    return next(name for name, candidate in model.named_modules() if candidate is module)


def freeze_towers(model: Any) -> None:
    """Freeze the parameters of a multimodal model that text inputs do not use."""
    text_modules = [model.get_decoder(), model.get_output_embeddings(), getattr(model, "score", None)]
    text_parameters = set(nn.ModuleList(filter(None, text_modules)).parameters())
    for parameter in set(model.parameters()) - text_parameters:
        parameter.requires_grad_(False)


def get_stop_ids(model: Any, renderer: ChatRenderer) -> set[int]:
    """Return every token that ends a completion, according to the template, the tokenizer or the model."""
    return set(renderer.stop_ids) | get_declared_stop_ids(model)


def get_declared_stop_ids(model: Any) -> set[int]:
    """Return the `eos_token_id` values of the model's generation config and text config."""
    token_ids: set[int] = set()
    for settings in (model.generation_config, model.config.get_text_config()):
        declared = getattr(settings, "eos_token_id", None)
        token_ids |= {declared} if isinstance(declared, int) else set(declared or ())
    return token_ids


def get_head_parameter_names(model: Any) -> list[str]:
    """Return the names of a classifier's parameters outside its backbone."""
    return [
        name for name, _ in model.named_parameters() if not name.startswith(model.base_model_prefix + ".")
    ]


def _can_load_on_device(source: ModelSource, device: torch.device, new_head: bool) -> bool:
    """An encoder's new pooler is random and may stay frozen, so the export must draw the same values."""
    return device.type == "cuda" and (source.is_causal or not new_head)


def _get_auto_class(source: ModelSource, is_classifier: bool) -> Any:
    config = source.config
    if not is_classifier:
        if source.is_multimodal:
            return AutoModelForImageTextToText
        return AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    is_remote = "AutoModelForSequenceClassification" in getattr(config, "auto_map", {})
    if config.model_type not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES and not is_remote:
        if source.is_causal and type(config) in MODEL_MAPPING:
            return build_classifier_class(config.__class__)
        raise ModelError(
            f"transformers has no sequence classifier for {source.display_name} "
            f"(model_type={config.model_type}), so it cannot be a reward model. Use another architecture."
        )
    return AutoModelForSequenceClassification


def _validate_missing_weights(model: Any, source: ModelSource, missing: set[str], new_head: bool) -> None:
    """Only a new head, which is then set to zero, and weights that the adapter supplies may be missing."""
    head_names = set(get_head_parameter_names(model)) if new_head else set()
    required_names = missing - head_names - source.adapter_shapes.keys()
    if absent_names := sorted(name for name in required_names if not (new_head and ".pooler." in name)):
        raise ModelError(
            f"The files of {source.display_name} lack {len(absent_names)} weights of the expected shape, "
            f"such as {absent_names[0]}. Use a complete {type(model).__name__} checkpoint."
        )
    if missing & head_names:
        # From zero, the first steps move the head and not the backbone's features.
        for name, layer in model.named_modules():
            if f"{name}.weight" in head_names and isinstance(layer, nn.Linear) and layer.out_features == 1:
                nn.init.zeros_(layer.weight)
