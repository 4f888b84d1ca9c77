"""Which models are packed, and that the others still equal plain transformers."""

import re
from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from preferent.text.data.prefix_tree import build_sequence
from preferent.text.modeling import packed_attention
from preferent.text.modeling.engine import Engine
from tests.text.modeling.families import build_random_model
from tests.text.modeling.parity import compute_unbatched_log_probs

# None means that the model is packed.
FALLBACK_CAUSES = {
    "gemma3": None,
    "mistral3": None,
    "qwen3_5": None,
    "gemma4_text": None,
    "falcon_h1": None,
    "jamba": "layer_types include linear_attention",
    "llama4_text": "attn_temperature_tuning",
    "bloom": "change each other's outputs",
}


@pytest.mark.parametrize("model_type", FALLBACK_CAUSES)
@torch.no_grad()
def test_engine_logs_fallback_cause_and_matches_transformers(model_type, capsys, monkeypatch):
    reference, expected_cause = build_random_model(model_type), FALLBACK_CAUSES[model_type]
    engine = Engine(deepcopy(reference))
    log = capsys.readouterr().err
    assert engine.is_packed == (expected_cause is None) == ("cannot be packed" not in log)
    assert re.search(expected_cause or "", log)

    ids = np.random.default_rng(0).integers(5, 290, 40)
    sequences = [build_sequence(ids[:20], ids[20:]), build_sequence(ids[:3], ids[30:34])]
    expected = compute_unbatched_log_probs(reference, sequences, 1.0)
    torch.testing.assert_close(engine.compute_token_log_probs(sequences), expected, rtol=1e-4, atol=1e-4)

    # Long rows take the chunked head and no padding mask.
    monkeypatch.setattr("preferent.text.modeling.engine._MAX_FULL_LOGITS", 0)
    monkeypatch.setattr("preferent.text.modeling.padded_rows._MAX_MASKED_LENGTH", 0)
    monkeypatch.setattr(engine.model, "forward", None)
    torch.testing.assert_close(engine.compute_token_log_probs(sequences), expected, rtol=1e-4, atol=1e-4)


def test_engine_with_reused_check_knows_its_recurrent_state_size():
    packing_support = Engine(build_random_model("qwen3_5_text")).packing_support
    engine = Engine(build_random_model("qwen3_5_text"), packing_support=packing_support)
    # Four heads of 8 by 6, and three earlier inputs of the 56 convolution channels, in fp32.
    assert engine.recurrent_layers.row_bytes == (4 * 8 * 6 + 3 * 56) * 4


@pytest.mark.parametrize("is_packed", [True, False])
def test_padding_leaves_gradients_finite_when_pad_embedding_is_zero(is_packed):
    engine = Engine(build_random_model("gemma3n_text"))
    engine.set_packing(is_packed)
    sequences = [build_sequence([5, 6], [7, 8, 9]), build_sequence([5], [10])]
    engine.compute_token_log_probs(sequences).sum().backward()
    assert engine.model.get_input_embeddings().weight.grad.isfinite().all()


@pytest.mark.parametrize(
    "error", [TypeError("bug"), IndexError("bug"), MemoryError(), torch.OutOfMemoryError()]
)
def test_packing_check_raises_error_from_packed_attention(model, monkeypatch, error):
    def raise_error(*_):
        raise error

    monkeypatch.setattr(packed_attention.PackedAttention, "__call__", raise_error)
    with pytest.raises(type(error)):
        Engine(AutoModelForCausalLM.from_pretrained(model))


def test_packing_check_raises_allocation_failure_from_model_code(model):
    reference = AutoModelForCausalLM.from_pretrained(model)
    mlp = reference.model.layers[0].mlp
    # The allocator raises a plain RuntimeError, and the innermost frame is the model's.
    oversized_allocation = partial(torch.Tensor.repeat, repeats=(2**45, 1, 1))
    original_activation = mlp._modules.pop("act_fn")

    def select_activation(*_):
        is_packed = reference.config._attn_implementation == packed_attention.ATTENTION_IMPLEMENTATION
        vars(mlp)["act_fn"] = oversized_allocation if is_packed else original_activation

    mlp.register_forward_pre_hook(select_activation)
    with pytest.raises(RuntimeError, match="allocate memory"):
        Engine(reference)
