"""The packed and the padded path equal plain transformers, in values and in gradients."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from preferent.distributed.runtime import Runtime
from preferent.kernels import block_attention
from preferent.text.data.prefix_tree import build_sequence
from preferent.text.model_source import ModelSource
from preferent.text.modeling.engine import Engine
from preferent.text.modeling.trainable_model import load_engine
from tests import tiny
from tests.text.modeling.parity import (
    build_test_sequences,
    compute_unbatched_log_probs,
    compute_values_and_gradients,
)


def load_trainable_engine(directory, precision="fp32"):
    engine = load_engine(ModelSource(directory), Runtime(precision))
    engine.model.requires_grad_(True)
    return engine


def run_engine(engine, sequences, temperature=1.0):
    return compute_values_and_gradients(
        engine.model, lambda: engine.compute_token_log_probs(sequences, temperature)
    )


def run_reference(model, sequences, temperature=1.0):
    return compute_values_and_gradients(
        model.eval(), lambda: compute_unbatched_log_probs(model, sequences, temperature)
    )


def assert_results_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize("architecture", tiny.PACKABLE + tiny.UNPACKABLE)
def test_packed_and_padded_paths_match_transformers(model_of, architecture):
    sequences = build_test_sequences()
    reference = AutoModelForCausalLM.from_pretrained(model_of(architecture), attn_implementation="eager")
    expected = run_reference(reference, sequences, 0.7)

    engine = load_trainable_engine(model_of(architecture))
    assert engine.is_packed == (architecture in tiny.PACKABLE)
    for is_packed in {engine.is_packed, False}:
        engine.set_packing(is_packed)
        assert_results_close(run_engine(engine, sequences, 0.7), expected)


@pytest.mark.parametrize("architecture", tiny.PACKABLE)
def test_packing_check_passes_in_bf16(model_of, architecture):
    assert load_engine(ModelSource(model_of(architecture)), Runtime("bf16")).is_packed


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_packing_check_detects_undeclared_convolution_layers(model_of, monkeypatch, dtype):
    monkeypatch.setattr("preferent.text.modeling.recurrent_layers._is_supported_layer", lambda _: False)
    layer_types = {"conv", "full_attention"}
    monkeypatch.setattr("preferent.text.modeling.packing_support._ATTENTION_LAYER_TYPES", layer_types)
    assert not Engine(AutoModelForCausalLM.from_pretrained(model_of("lfm2"), dtype=dtype)).is_packed


@pytest.mark.parametrize("code_path", ["accelerator", "long_context"])
def test_other_attention_code_paths_match_default(model, monkeypatch, code_path):
    engine = Engine(AutoModelForCausalLM.from_pretrained(model))
    expected = run_engine(engine, build_test_sequences())
    if code_path == "accelerator":
        always_false = property(lambda _: False, lambda *_: None)
        monkeypatch.setattr(block_attention.BlockAttention, "_is_cpu", always_false, raising=False)
        monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    else:
        monkeypatch.setattr(block_attention, "_MAX_SAVED_KEYS", 0)
    monkeypatch.setattr(block_attention, "_MAX_CACHED_KEYS_PER_QUERY", 0)
    assert_results_close(run_engine(engine, build_test_sequences()), expected)


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "gpt2"])
def test_bf16_gradients_are_close_to_fp32_gradients(model_of, architecture):
    def compute_flat_gradient(precision):
        _, gradients = run_engine(
            load_trainable_engine(model_of(architecture), precision), build_test_sequences()
        )
        return torch.cat([gradient.flatten().float() for gradient in gradients.values()])

    expected = compute_flat_gradient("fp32")
    assert (compute_flat_gradient("bf16") - expected).norm() < 0.05 * expected.norm()


def test_log_probs_match_transformers_with_many_vocabulary_chunks(tmp_path):
    directory = tiny.save_model(tmp_path, "phi", vocab_size=20_000)
    sequences = [build_sequence([5], np.random.default_rng(0).integers(0, 20_000, 300))]
    expected = run_reference(AutoModelForCausalLM.from_pretrained(directory), sequences)
    assert_results_close(run_engine(load_trainable_engine(directory), sequences), expected)


def test_completion_log_prob_is_summed_in_fp32_for_bf16_model(model):
    tree = [build_sequence([5, 6], np.random.default_rng(0).integers(5, 290, 1500))]
    expected, actual = (
        load_engine(ModelSource(model), Runtime(precision)).log_probabilities([tree])
        for precision in ("fp32", "bf16")
    )
    assert actual.dtype == torch.float32
    assert abs(actual - expected) < 4  # Near 9,000, bf16 values are 64 apart.
