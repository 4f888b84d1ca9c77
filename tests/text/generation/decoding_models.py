"""Tiny in-memory models, a scheduler without a tokenizer, and plain transformers as their oracle."""

from copy import deepcopy
from functools import cache, partial

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from preferent.text.generation.backend import GenerationRequest, SamplingParams
from preferent.text.generation.decoder import Decoder, DecodingLimits
from preferent.text.generation.scheduler import PagedScheduler
from preferent.text.generation.sequence import build_sequences
from preferent.text.generation.stop_condition import StopCondition
from preferent.text.generation.token_sampling import sample_tokens
from preferent.text.modeling.engine import Engine
from preferent.text.modeling.patching import patch_layers
from tests import tiny

# As on a GPU: padded buckets, and rounds that run on after a row has finished.
GPU_LIKE_LIMITS = DecodingLimits(
    (2, 6), 64, 0.5, steps_per_round=16, poll_interval=8, max_finished_fraction=0.5
)
LONGROPE_THRESHOLD = 48
STOP = StopCondition(set(range(10, 30)))
TOKEN_IDS = np.random.default_rng(0).integers(5, 290, 300).astype(np.int32)

_BASE = tiny.ARCHITECTURES["qwen3"]
_SETTINGS = {
    name: (name, settings) for name, settings in tiny.ARCHITECTURES.items() if name in tiny.PACKABLE
} | {
    "qwen2": ("qwen2", _BASE),
    "longrope": (
        "phi3",
        _BASE
        | {
            "original_max_position_embeddings": LONGROPE_THRESHOLD,
            "rope_parameters": {
                "rope_type": "longrope",
                "rope_theta": 100.0,
                "short_factor": [1.0] * 4,
                "long_factor": [2.0, 4.0, 6.0, 8.0],
            },
        },
    ),
    "gemma4": (
        "gemma4_text",
        _BASE
        | {
            "num_hidden_layers": 4,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "num_kv_shared_layers": 2,
            "sliding_window": 37,
            "global_head_dim": 16,
            "vocab_size_per_layer_input": 300,
            "hidden_size_per_layer_input": 8,
        },
    ),
    "chunked": (
        "llama4_text",
        _BASE
        | {
            "num_local_experts": 2,
            "intermediate_size_mlp": 32,
            "no_rope_layers": [1, 0],
            "attention_chunk_size": 12,
            "attn_temperature_tuning": False,
        },
    ),
    "lfm2": ("lfm2", tiny.ARCHITECTURES["lfm2"]),
    "qwen3_5": (
        "qwen3_5_text",
        _BASE
        | {
            "layer_types": ["linear_attention", "full_attention"],
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 2,
            "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [1, 0, 0]},
        },
    ),
}
MODEL_NAMES = list(_SETTINGS)


@cache
def get_reference_model(name):
    model_type, settings = deepcopy(_SETTINGS[name])
    settings |= {"vocab_size": 300, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(model_type, **settings, initializer_range=0.15)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter += 0.1 * torch.randn_like(parameter)
    return model


def build_engine(model, device="cpu", dtype=torch.float32, on_cpu=True):
    model = deepcopy(model)
    patch_layers(model, on_cpu=on_cpu and device == "cpu")
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    engine = Engine(model.to(device))
    assert engine.is_packed
    return engine


@torch.inference_mode()
def build_decoder(engine, limits=GPU_LIKE_LIMITS):
    decoder = Decoder(engine, limits, is_fused=True)
    decoder.load_weights()
    return decoder


@torch.inference_mode()
def build_scheduler(decoder, cache_bytes=2**30, stop=STOP, sampler=partial(sample_tokens, SamplingParams())):  # noqa: B008
    return PagedScheduler(decoder, sampler, stop, cache_bytes)


@torch.inference_mode()
def run_requests(scheduler, prompts, group_size=1, token_limit=20, is_final=True):
    """Return the finished sequences, in the order of `prompts`."""
    sequences = []
    for index, prompt_ids in enumerate(prompts):
        request = GenerationRequest(prompt_ids, [index], group_size, is_final=is_final)
        sequences += build_sequences(request, index, token_limit)
    scheduler.waiting += sequences
    finished_sequences = []
    while scheduler.has_pending:
        finished_sequences += scheduler.step()
    assert len(finished_sequences) == len(set(finished_sequences)) == len(sequences)
    return sequences


@torch.no_grad()
def compute_expected_log_probs(model, sequence):
    """Return (num_generated_tokens, vocab_size), with the RoPE frequencies that each step would have."""
    input_ids = torch.tensor(sequence.build_context_ids()[:-1]).long()[None]
    logits = model(input_ids).logits[0]
    if model.config.model_type == "phi3":
        logits[:LONGROPE_THRESHOLD] = model(input_ids[:, :LONGROPE_THRESHOLD]).logits[0]
    return logits[-len(sequence.token_ids) :].log_softmax(-1)


def assert_matches_transformers(model, sequences, tolerance=2e-4):
    for sequence in sequences:
        log_probs = compute_expected_log_probs(model, sequence)
        expected = log_probs[range(len(log_probs)), sequence.token_ids]
        np.testing.assert_allclose(sequence.log_probs, expected, atol=tolerance)
        np.testing.assert_allclose(sequence.entropies, -(log_probs.exp() * log_probs).sum(1), atol=tolerance)
