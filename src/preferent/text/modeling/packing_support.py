"""The startup checks that decide whether a model can be packed."""

from traceback import walk_tb
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from preferent.common.out_of_memory import is_out_of_memory
from preferent.text.data.prefix_tree import build_sequence
from preferent.text.modeling.packed_attention import UnsupportedArchitectureError

_ATTENTION_LAYER_TYPES = {"attention", "full_attention", "sliding_attention", "chunked_attention"}
_FEED_FORWARD_LAYER_TYPES = {"mlp", "moe"}
_RECURRENT_LAYER_TYPES = {"linear_attention", "conv", "mamba", "hybrid"}
_MODEL_PACKAGES = {"transformers", "transformers_modules"}
# What model code raises when it gets a callable for its mask, or a packed batch for a padded one.
_INTERFACE_ERRORS = (TypeError, AttributeError, ValueError, LookupError, AssertionError, RuntimeError)


class PackingSupport(NamedTuple):
    has_exact_head: bool  # Whether `LMHead` reproduces the model's logits from its last hidden states.
    fallback_cause: str | None


@torch.no_grad()
def check_packing_support(engine: Any) -> PackingSupport:
    """Run a small tree on both paths of `engine`, which starts on the padded one and may end on either."""
    if not engine.lm_head and not hasattr(engine.model, "score"):
        return PackingSupport(False, "its classification head is not named `score`")
    expected = _run_probe(engine, [13, 14, 15])
    hidden_states, row_indices = engine.compute_hidden_states(
        [np.array([11, 12, 19, 20], np.int32)], [np.arange(1, 4)]
    )
    tolerance = (1e-4 if hidden_states.dtype == torch.float32 else 0.05) * expected.norm()
    if engine.lm_head:
        hidden_size, targets = hidden_states.shape[1], engine.to_index_tensor(np.arange(19, 22))
        if hidden_size != getattr(engine.model.get_output_embeddings(), "in_features", hidden_size) or not (
            (engine.lm_head.compute_log_probs(hidden_states, row_indices, targets, 1) - expected).norm()
            <= tolerance
        ):
            return PackingSupport(False, "its logits are not a projection of its last hidden states")
    cause = _find_unsupported_setting(engine.model.config, bool(engine.recurrent_layers))
    return PackingSupport(bool(engine.lm_head), cause or _find_packing_error(engine, expected, tolerance))


def _find_packing_error(engine: Any, expected: Tensor, tolerance: Tensor) -> str | None:
    try:
        engine.set_packing(True)
        actual = _run_probe(engine, [13, 14, 15])
        with_other_sibling = _run_probe(engine, [16, 17, 18])
    except Exception as error:
        if cause := _describe_architecture_error(error):
            return cause
        raise
    # The negated comparisons also reject NaN.
    if not (actual - with_other_sibling).norm() <= tolerance / 50:
        return "the sequences of a packed batch change each other's outputs"
    if not (actual - expected).norm() <= tolerance:
        return "its packed outputs differ from its padded outputs"
    return None


def _run_probe(engine: Any, sibling_ids: list[int]) -> Tensor:
    """Return the outputs of one fixed completion, in a tree whose other completion is `sibling_ids`."""
    tree = [build_sequence([11, 12], sibling_ids), build_sequence([11, 12], [19, 20, 21])]
    if engine.lm_head:
        return engine.compute_token_log_probs(tree)[3:]
    sequences, output_positions = [sequence.ids for sequence in tree], [np.arange(0), np.arange(2, 5)]
    return engine.compute_hidden_states(sequences, output_positions)[0].float()


def _find_unsupported_setting(config: Any, has_recurrent_layers: bool) -> str | None:
    """Describe the setting of `config` that prevents packing, in cases that a short probe can miss."""
    text_config = config.get_text_config()
    supported_types = _ATTENTION_LAYER_TYPES | _FEED_FORWARD_LAYER_TYPES
    if has_recurrent_layers:
        supported_types |= _RECURRENT_LAYER_TYPES
    if layer_types := set(getattr(text_config, "layer_types", None) or ()) - supported_types:
        return f"its layer_types include {', '.join(sorted(layer_types))}"
    if getattr(text_config, "attn_temperature_tuning", False):
        return "attn_temperature_tuning scales each query by its index in the row"
    return None


def _describe_architecture_error(error: Exception) -> str | None:
    """Return the cause if the model's code rejected packed inputs, or None if `error` must propagate."""
    if isinstance(error, UnsupportedArchitectureError):
        return str(error)
    is_device_error = is_out_of_memory(error) or isinstance(error, torch.AcceleratorError)
    if is_device_error or not isinstance(error, _INTERFACE_ERRORS):
        return None
    # torch raises on behalf of its caller, so the innermost frame outside torch is the responsible one.
    frames = [(frame.f_globals.get("__name__", ""), frame) for frame, _ in walk_tb(error.__traceback__)]
    module_name, frame = next(item for item in reversed(frames) if item[0].partition(".")[0] != "torch")
    if module_name.partition(".")[0] not in _MODEL_PACKAGES:
        return None
    message = str(error).partition("\n")[0].rstrip(".")
    return f"{frame.f_code.co_qualname} raised {type(error).__name__}: {message}"
