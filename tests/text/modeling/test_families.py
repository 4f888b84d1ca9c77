"""Hybrids, Gemma 4 and gpt-oss on the packed path, against plain transformers on one sequence at a time."""

from copy import deepcopy
from functools import cache

import numpy as np
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from preferent.distributed.runtime import Runtime
from preferent.text.data.chat_renderer import ChatRenderer
from preferent.text.data.prefix_tree import build_sequence
from preferent.text.generation.backend import SamplingParams
from preferent.text.generation.factory import build_generation_backend
from preferent.text.model_source import ModelSource
from preferent.text.modeling.trainable_model import load_engine
from tests.text.modeling import checkpoints
from tests.text.modeling.families import save_random_model
from tests.text.modeling.parity import build_test_sequences, compute_unbatched_log_probs

HYBRIDS = ["qwen3_5_text", "lfm2", "nemotron_h"]
FAMILIES = [*HYBRIDS, "qwen3_5_moe_text", "gemma4_text", "gpt_oss"]
# Nested forks, an inner node as the end of a sequence, and sequences that span several chunks.
SEQUENCES = [build_test_sequences()[index] for index in (0, 1, 2, 5, 9, 15)]


@pytest.fixture(scope="module")
def directory_of(tmp_path_factory):
    return cache(lambda family: save_random_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="module")
def engine_of(directory_of):
    return cache(lambda family: load_engine(ModelSource(directory_of(family)), Runtime("fp32")))


def compute_gradients(model, values):
    """The gradients of a weighted mean of `values`, by the name of each trainable parameter."""
    (values * torch.linspace(-1, 2, len(values)).to(values)).mean().backward()
    return {
        name: parameter.grad.to_dense().float().cpu()
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2e-3, atol=1e-4)


def build_trainable_pair(directory, **options):
    """Return an engine, and an unpatched model with the same parameters and adapter."""
    trainable_model, _ = checkpoints.build_trainable_model(directory, **options)
    engine = trainable_model.engine
    assert engine.is_packed
    reference = type(engine.model)(deepcopy(engine.model.config))
    reference.set_attn_implementation("eager")
    if options.get("lora_rank"):
        reference = peft.inject_adapter_in_model(engine.model.peft_config["default"], reference)
    with torch.no_grad():
        for parameter in engine.model.parameters():
            if not parameter.any():  # LoRA's second factors and the reward head start at zero.
                parameter.normal_(std=0.05)
    reference.load_state_dict(engine.model.state_dict())
    for name, parameter in reference.named_parameters():
        parameter.requires_grad_(engine.model.get_parameter(name).requires_grad)
    return engine, reference.eval()


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("family", FAMILIES)
def test_log_probs_and_gradients_match_transformers(directory_of, family, lora_rank):
    engine, reference = build_trainable_pair(directory_of(family), lora_rank=lora_rank)
    actual = engine.compute_token_log_probs(SEQUENCES)
    expected = compute_unbatched_log_probs(reference, SEQUENCES, 1.0)
    assert_close(actual, expected)
    assert_close(compute_gradients(engine.model, actual), compute_gradients(reference, expected))


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("family", FAMILIES)
def test_rewards_and_gradients_match_transformers(directory_of, family, lora_rank):
    engine, reference = build_trainable_pair(directory_of(family), reward=True, lora_rank=lora_rank)
    token_ids = [sequence.ids for sequence in SEQUENCES[:4]]
    actual = engine.compute_classifier_logits(token_ids)[:, 0]
    expected = torch.cat([reference(torch.tensor(ids)[None].long()).logits[:, 0] for ids in token_ids])
    assert_close(actual, expected)
    assert_close(compute_gradients(engine.model, actual), compute_gradients(reference, expected))


@pytest.mark.parametrize("family", [*HYBRIDS, "gemma4_text"])
def test_checkpointed_layers_recompute_their_own_batch(directory_of, family):
    """Both forward passes run before the backward pass."""
    gradients = []
    for is_checkpointed in (False, True):
        trainable_model, _ = checkpoints.build_trainable_model(
            directory_of(family), activation_checkpointing=is_checkpointed
        )
        engine = trainable_model.engine
        log_probs = [engine.compute_token_log_probs(batch) for batch in (SEQUENCES[:3], SEQUENCES[3:])]
        gradients.append(compute_gradients(engine.model, torch.cat(log_probs)))
    assert_close(*gradients)


@pytest.mark.parametrize("family", FAMILIES)
def test_no_gradient_reaches_tokens_of_other_sequences(engine_of, family):
    """Unlike a comparison of values, this has no tolerance."""
    engine, embeddings = engine_of(family), []
    prompt = list(range(20, 60))
    sequences = [
        build_sequence([5, 6], range(7, 14)),
        build_sequence(prompt, range(60, 70)),
        build_sequence(prompt, range(70, 80)),
        build_sequence(prompt, range(80, 90)),
    ]

    def record_embeddings(module, inputs, output):
        embeddings.extend([inputs[0][0], output.detach().requires_grad_()])
        return embeddings[-1]

    with engine.model.get_input_embeddings().register_forward_hook(record_embeddings):
        log_probs = engine.compute_token_log_probs(sequences)
    token_ids, inputs = embeddings
    (gradient,) = torch.autograd.grad(log_probs[17:27].sum(), inputs)
    assert token_ids[gradient[0].any(-1)].tolist() == sequences[2].ids[:-1].tolist()


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_sampler_and_trainer_log_probs_agree(directory_of, engine_of, family):
    engine, source = engine_of(family), ModelSource(directory_of(family))
    backend = build_generation_backend(engine, ChatRenderer(source), SamplingParams(max_new_tokens=20))
    backend.stop_token_ids = set(range(15))  # Completions end at different steps.
    prompts = [SEQUENCES[3].ids[:length] for length in (1, 2, 45)] + [SEQUENCES[5].ids]
    for prompt, completions in zip(prompts, backend.generate(prompts, group_size=3), strict=True):
        sequences = [build_sequence(prompt, completion.token_ids) for completion in completions]
        sampled_log_probs = np.concatenate([completion.log_probs for completion in completions])
        assert_close(torch.from_numpy(sampled_log_probs), engine.compute_token_log_probs(sequences))


@pytest.mark.parametrize("family", [*HYBRIDS, "gemma4_text"])
@torch.no_grad()
def test_prefix_cache_changes_no_log_prob(engine_of, family):
    engine = engine_of(family)
    expected = engine.compute_token_log_probs(SEQUENCES[:5])
    engine.cache_prefix(SEQUENCES[0].ids[:6])
    actual = [engine.compute_token_log_probs(batch) for batch in (SEQUENCES[:2], SEQUENCES[2:5])]
    engine.cache_prefix(SEQUENCES[0].ids[:0])
    assert_close(torch.cat(actual), expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_saved_model_opens_in_its_own_class(directory_of, tmp_path, family):
    before, after = checkpoints.train_and_export(directory_of(family), tmp_path)
    model, loading_info = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert (
        [type(model).__name__]
        == model.config.architectures
        == ModelSource(directory_of(family)).config.architectures
    )
    assert not any(loading_info.values())
    assert_close(checkpoints.compute_plain_log_probs(model), after)
    assert after.sum() > before.sum()


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2", "gemma4_text"])
def test_bf16_is_packed_and_close_to_fp32(directory_of, engine_of, family):
    engine = load_engine(ModelSource(directory_of(family)), Runtime("bf16"), torch.bfloat16)
    assert engine.is_packed
    actual, expected = (each.compute_token_log_probs(SEQUENCES[:3]) for each in (engine, engine_of(family)))
    assert (actual - expected).norm() < 0.03 * expected.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h", "gemma4_text"])
def test_bf16_training_and_sampling_on_a_gpu_match_fp32_on_a_cpu(directory_of, family):
    source = ModelSource(directory_of(family))
    reference = AutoModelForCausalLM.from_pretrained(directory_of(family))
    engine = load_engine(source, Runtime("bf16"), torch.bfloat16)
    engine.model.requires_grad_(True)
    assert engine.is_packed
    assert engine.device.type == "cuda"
    actual = engine.compute_token_log_probs(SEQUENCES)
    expected = compute_unbatched_log_probs(reference, SEQUENCES, 1.0)
    assert (actual.cpu() - expected).norm() < 0.03 * expected.norm()
    actual_gradient, expected_gradient = (
        torch.cat([gradient.flatten() for gradient in compute_gradients(model, values).values()])
        for model, values in ((engine.model, actual), (reference, expected))
    )
    assert torch.cosine_similarity(actual_gradient, expected_gradient, 0) > 0.9

    backend = build_generation_backend(engine, ChatRenderer(source), SamplingParams(max_new_tokens=20))
    (completions,) = backend.generate([SEQUENCES[0].ids], group_size=3)
    sequences = [build_sequence(SEQUENCES[0].ids, completion.token_ids) for completion in completions]
    sampled = torch.from_numpy(np.concatenate([completion.log_probs for completion in completions]))
    assert (sampled - compute_unbatched_log_probs(reference, sequences, 1.0)).norm() < 0.05 * sampled.norm()
