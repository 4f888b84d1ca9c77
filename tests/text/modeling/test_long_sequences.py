"""Memory on long sequences."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from preferent.kernels import block_attention
from preferent.text.data.prefix_tree import build_sequence
from preferent.text.modeling import activation_checkpointing
from preferent.text.modeling.engine import Engine
from tests import tiny
from tests.text.modeling.families import build_random_model
from tests.text.modeling.parity import (
    build_test_sequences,
    compute_unbatched_log_probs,
    compute_values_and_gradients,
)


def measure_retained_bytes(compute):
    """The bytes that torch allocated during `compute()` and that its result keeps alive."""
    with torch.profiler.profile(profile_memory=True) as profile:
        result = compute()
    del result
    events = profile.profiler.kineto_results.events()
    return sum(event.nbytes() for event in events if event.name() == "[memory]")


def build_random_sequence(length):
    return build_sequence([5], np.random.default_rng(0).integers(5, 290, length))


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_memory_saved_for_backward_is_linear_in_sequence_length(model_of, monkeypatch, architecture):
    monkeypatch.setattr(block_attention, "_MAX_CACHED_KEYS_PER_QUERY", 2)
    engine = Engine(AutoModelForCausalLM.from_pretrained(model_of(architecture)))
    sizes = [
        measure_retained_bytes(
            lambda length=length: engine.compute_token_log_probs([build_random_sequence(length)])
        )
        for length in (384, 768, 1152)
    ]
    first_increase, second_increase = np.diff(sizes)
    assert 0 < second_increase < 1.05 * first_increase


@pytest.fixture
def short_chunks(monkeypatch):
    monkeypatch.setattr("preferent.text.modeling.engine._MAX_UNCHUNKED_LENGTH", 0)
    monkeypatch.setattr("preferent.text.modeling.engine.CHUNK_LENGTH", 16)


def build_padded_engine(model_type):
    engine = Engine(build_random_model(model_type))
    engine.set_packing(False)
    return engine


@pytest.mark.usefixtures("short_chunks")
@pytest.mark.parametrize("model_type", ["bloom", "llama4_text", "gemma4_text", "lfm2"])
def test_long_padded_rows_match_transformers(model_type):
    sequences, reference = build_test_sequences()[:3], build_random_model(model_type)
    expected = compute_values_and_gradients(
        reference, lambda: compute_unbatched_log_probs(reference, sequences, 1.0)
    )
    engine = build_padded_engine(model_type)
    actual = compute_values_and_gradients(engine.model, lambda: engine.compute_token_log_probs(sequences))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=2e-5)
    assert engine._supports_chunked_rows == (model_type != "lfm2")


@pytest.mark.usefixtures("short_chunks")
def test_long_padded_rows_report_the_same_routing_as_whole_rows(monkeypatch):
    engine, calls = build_padded_engine("gpt_oss"), []
    engine.router_hook = lambda logits, weights: calls.append(
        (torch.stack(logits) * weights[:, None], weights)
    )
    engine.compute_token_log_probs(build_test_sequences()[:3]).sum().backward()
    monkeypatch.setattr("preferent.text.modeling.engine._MAX_UNCHUNKED_LENGTH", 1000)
    engine.compute_token_log_probs(build_test_sequences()[:3])
    chunked_call, whole_call = calls
    torch.testing.assert_close(chunked_call, whole_call, rtol=1e-3, atol=1e-4)


def test_peak_memory_of_padded_rows_with_eager_attention_is_linear(monkeypatch):
    monkeypatch.setattr("preferent.text.modeling.engine._MAX_UNCHUNKED_LENGTH", 0)
    monkeypatch.setattr("preferent.text.modeling.engine.CHUNK_LENGTH", 128)
    engine = build_padded_engine("bloom")

    def measure_peak_bytes(length):
        engine.model.zero_grad()
        with torch.profiler.profile(profile_memory=True) as profile:
            engine.compute_token_log_probs([build_random_sequence(length)]).sum().backward()
        events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
        return np.cumsum(
            [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
        ).max()

    assert measure_peak_bytes(768) < 2.1 * measure_peak_bytes(384)


def test_long_tree_with_sliding_window_matches_transformers(tmp_path, monkeypatch):
    monkeypatch.setattr(block_attention, "_MAX_CACHED_KEYS_PER_QUERY", 2)
    directory = tiny.save_model(tmp_path, "gemma3_text", sliding_window=250)
    ids = build_random_sequence(700).ids
    sequences = [build_sequence(ids[:300], ids[300:500]), build_sequence(ids[:300], ids[500:])]
    reference = AutoModelForCausalLM.from_pretrained(directory)
    engine = Engine(AutoModelForCausalLM.from_pretrained(directory))
    expected = compute_values_and_gradients(
        reference, lambda: compute_unbatched_log_probs(reference, sequences, 1.0)
    )
    actual = compute_values_and_gradients(engine.model, lambda: engine.compute_token_log_probs(sequences))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_large_pass_checkpoints_activations_with_equal_gradients(model_of, architecture):
    engine = Engine(AutoModelForCausalLM.from_pretrained(model_of(architecture)))

    def run_two_passes():
        return torch.cat(
            [
                engine.compute_token_log_probs(micro_batch)
                for micro_batch in (build_test_sequences()[:5], build_test_sequences()[5:])
            ]
        )

    expected, uncheckpointed_bytes = (
        compute_values_and_gradients(engine.model, run_two_passes),
        measure_retained_bytes(run_two_passes),
    )
    activation_checkpointing.limit_uncheckpointed_tokens(engine.model, 0)
    torch.testing.assert_close(
        compute_values_and_gradients(engine.model, run_two_passes), expected, rtol=0, atol=0
    )
    assert measure_retained_bytes(run_two_passes) < uncheckpointed_bytes / 2
