"""`--quantize 4bit`: the text backbone's linear layers in bitsandbytes NF4, as in QLoRA."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers import BitsAndBytesConfig, modeling_utils
from transformers.pytorch_utils import Conv1D

logger = logging.getLogger(__name__)

# Experts that are stored as one 3-D parameter are no linear layers, so bitsandbytes leaves them.
_MAX_SILENT_EXPERT_FRACTION = 0.25


def build_quantization_config(meta_model: Any, dtype: torch.dtype) -> BitsAndBytesConfig:
    """`meta_model` is the model without weights. Its heads and its vision tower stay in `dtype`."""
    layers = _find_quantized_layers(meta_model)
    unquantized_names = [
        re.escape(name)
        for name, layer in meta_model.named_modules()
        if isinstance(layer, nn.Linear | Conv1D) and name not in layers
    ]
    _warn_of_unquantized_experts(meta_model)
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=unquantized_names,
    )


@contextmanager
def read_without_mmap() -> Iterator[None]:
    """transformers maps a checkpoint into memory until it has loaded, which is four times the 4-bit model."""
    safe_open = modeling_utils.safe_open
    modeling_utils.safe_open = lambda *arguments, **options: safe_open(
        *arguments, **options | {"backend": "pread"}
    )
    try:
        yield
    finally:
        modeling_utils.safe_open = safe_open


@torch.no_grad()
def quantize_in_place(model: Any, dtype: torch.dtype) -> None:
    """Quantize a model whose weights are in no file, as after merging an adapter."""
    from bitsandbytes.nn import Linear4bit, Params4bit

    for name, layer in _find_quantized_layers(model).items():
        weight = layer.weight.T.contiguous() if isinstance(layer, Conv1D) else layer.weight
        quantized = Linear4bit(*weight.shape[::-1], False, dtype, quant_type="nf4", device="meta")
        quantized.weight = Params4bit(weight.data, False, quant_type="nf4", module=quantized).to(
            weight.device
        )
        quantized.bias = layer.bias
        model.set_submodule(name, quantized)
    model.is_loaded_in_4bit = True  # peft selects its 4-bit LoRA layer by this attribute.


def _find_quantized_layers(model: Any) -> dict[str, Any]:
    is_multimodal = model.config.get_text_config() is not model.config and not model.config.is_encoder_decoder
    backbone_layers = set((model.get_decoder() if is_multimodal else model.base_model).modules())
    backbone_layers.discard(model.get_output_embeddings())
    return {
        name: layer
        for name, layer in model.named_modules()
        # A classifier's pooler may be new, and is then trained.
        if type(layer) in (nn.Linear, Conv1D) and layer in backbone_layers and ".pooler." not in name
    }


def _warn_of_unquantized_experts(model: Any) -> None:
    expert_count = sum(parameter.numel() for parameter in model.parameters() if parameter.ndim == 3)
    if (fraction := expert_count / model.num_parameters()) > _MAX_SILENT_EXPERT_FRACTION:
        logger.warning(
            f"--quantize 4bit leaves {fraction:.0%} of the parameters unquantized: bitsandbytes does not "
            f"support the fused experts of {type(model).__name__}."
        )
