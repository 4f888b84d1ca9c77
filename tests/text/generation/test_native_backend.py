from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import GenerationConfig

from preferent.data.records import Example
from preferent.kernels.paged_attention import PagedAttention
from preferent.text.data.prefix_tree import build_sequence
from preferent.text.generation import token_sampling
from preferent.text.generation.backend import GenerationRequest
from preferent.text.generation.sequence import UniformSampleStream
from tests import tiny
from tests.scripted_sampling import MANY_STOP_IDS, PROMPT_IDS, build_backend, get_token_ids


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "bloom"])
def test_sampler_log_probs_match_trainer_with_temperature_and_unequal_prompts(model_of, architecture):
    backend = build_backend(model_of(architecture), MANY_STOP_IDS, temperature=0.6, top_p=0.9)
    groups = backend.generate(PROMPT_IDS, group_size=11)
    assert len({len(completion.token_ids) for group in groups for completion in group}) > 5
    backend.engine.set_packing(False)
    for prompt, group in zip(PROMPT_IDS, groups, strict=True):
        trainer_log_probs = backend.engine.compute_token_log_probs(
            [build_sequence(prompt, completion.token_ids) for completion in group], 0.6
        )
        np.testing.assert_allclose(
            np.concatenate([completion.log_probs for completion in group]), trainer_log_probs.cpu(), atol=1e-4
        )


def test_completions_depend_on_seed_and_not_on_batch_or_packing(model):
    backend, seeds = build_backend(model, MANY_STOP_IDS), [[7, index] for index in range(4)]
    batched_ids = get_token_ids(backend.generate(PROMPT_IDS, 3, seeds))
    assert get_token_ids(backend.generate(PROMPT_IDS[2:3], 3, seeds[2:3])) == batched_ids[2:3]
    assert get_token_ids(backend.generate(PROMPT_IDS, 3, seeds[::-1])) != batched_ids
    backend.engine.set_packing(False)
    assert get_token_ids(backend.generate(PROMPT_IDS, 3, seeds)) == batched_ids


def test_greedy_completion_matches_transformers_generate(model):
    backend = build_backend(model, temperature=0)
    ((completion,),) = backend.generate(PROMPT_IDS[1:2])
    backend.engine.set_packing(False)
    expected = backend.engine.model.generate(
        torch.tensor(PROMPT_IDS[1])[None].long(), max_new_tokens=20, eos_token_id=[2, 4]
    )
    assert completion.token_ids.tolist() == expected[0, 17:].tolist()


def test_completion_ends_at_any_stop_token_or_is_flagged_as_truncated(model):
    completions = [
        completion
        for group in build_backend(model, MANY_STOP_IDS).generate(PROMPT_IDS, 30)
        for completion in group
    ]
    stop_ids = {*MANY_STOP_IDS, 2, 4}
    for completion in completions:
        assert not stop_ids & set(completion.token_ids[:-1].tolist())
        assert completion.truncated == (completion.token_ids[-1] not in stop_ids)
        assert len(completion.token_ids) == 20 or not completion.truncated
    assert len({completion.token_ids[-1] for completion in completions if not completion.truncated}) > 10
    assert any(completion.truncated for completion in completions)


def test_stop_string_ends_completion_across_token_boundaries(model):
    ((unstopped,),) = build_backend(model).generate(PROMPT_IDS[1:2])
    stop = next(
        unstopped.text[index : index + 3]
        for index in range(4, 40)
        if unstopped.text[index : index + 3].isascii()
    )
    ((stopped,),) = build_backend(model, stop=(stop,)).generate(PROMPT_IDS[1:2])
    assert (stopped.text, stopped.truncated) == (unstopped.text.partition(stop)[0], False)
    assert len(stopped.token_ids) < len(unstopped.token_ids)


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_backend_ignores_sampling_settings_of_generation_config(model_of, tmp_path, architecture):
    generation_config = GenerationConfig(
        do_sample=True, top_k=1, temperature=0.1, repetition_penalty=5.0, eos_token_id=2
    )
    generation_config.save_pretrained(tiny.save_model(tmp_path, architecture))
    assert get_token_ids(build_backend(tmp_path).generate(PROMPT_IDS, 2)) == get_token_ids(
        build_backend(model_of(architecture)).generate(PROMPT_IDS, 2)
    )


def test_completions_carry_policy_version_of_last_weight_update(model):
    backend = build_backend(model, max_new_tokens=1)
    assert backend.generate(PROMPT_IDS[:1])[0][0].policy_version == 0
    backend.update_weights(policy_version=3)
    assert backend.generate(PROMPT_IDS[:1])[0][0].policy_version == 3


def test_completion_is_truncated_at_context_length(model_of):
    long_prompt = np.full(250, 9, np.int32)
    ((long_completion,), (short_completion,)) = build_backend(model_of("gpt2"), temperature=0).generate(
        [long_prompt, PROMPT_IDS[2]]
    )
    assert (len(long_completion.token_ids), long_completion.truncated, len(short_completion.token_ids)) == (
        6,
        True,
        20,
    )


@pytest.mark.parametrize(
    ("options", "expected_fields", "expected_truncated"),
    [
        ({}, {"reasoning_content": "red cat", "content": "dog runs today"}, False),
        ({"stop": (" runs",)}, {"reasoning_content": "red cat", "content": "dog"}, False),
        ({"stop": ("|",)}, {"reasoning_content": "red cat", "content": "dog runs today"}, False),
        ({"stop": ("<|end|>",)}, {"reasoning_content": "red cat", "content": ""}, False),
        ({"max_new_tokens": 11}, {"reasoning_content": "red cat", "content": ""}, True),
    ],
)
def test_completion_message_separates_reasoning_from_content(
    tmp_path, monkeypatch, options, expected_fields, expected_truncated
):
    template_path = Path(find_spec("trl").origin).parent / "chat_templates" / "gptoss.jinja"
    tokenizer = tiny.build_tokenizer(template_path.read_text())
    tokenizer.add_tokens(["<|channel|>", "<|message|>", "<|return|>", "<|call|>"], special_tokens=True)
    tokenizer.add_special_tokens({"eos_token": "<|return|>"})
    reasoning = "<|channel|>analysis<|message|>red cat<|end|>"
    script = tokenizer.encode(
        reasoning + "<|start|>assistant<|channel|>final<|message|>dog runs today<|return|>"
    )
    monkeypatch.setattr(
        token_sampling, "select_tokens", lambda *_: torch.tensor([script.pop(0) if script else 0])
    )
    backend = build_backend(
        tiny.save_model(tmp_path, tokenizer=tokenizer), **{"max_new_tokens": 99} | options
    )

    ((completion,),) = backend.generate(backend.renderer.encode_prompts([Example("blue")]))
    assert completion.message == {"role": "assistant", **expected_fields}
    assert completion.truncated == expected_truncated
    assert completion.text.startswith("<|channel|>analysis<|message|>red")
    assert "<|return|>" not in completion.text


def test_memory_is_independent_of_max_new_tokens_and_released_after_session(tmp_path):
    directory = tiny.save_model(tmp_path, max_position_embeddings=10**12)
    expected = get_token_ids(
        build_backend(directory, MANY_STOP_IDS, max_new_tokens=200).generate(PROMPT_IDS[:1], 4)
    )
    backend = build_backend(directory, MANY_STOP_IDS, max_new_tokens=10**11)
    assert get_token_ids(backend.generate(PROMPT_IDS[:1], 4)) == expected
    assert sum(pages.keys.numel() + pages.values.numel() for pages in backend.decoder.cache.pages) == 0


def test_uniform_samples_are_one_stream_by_step_and_member():
    """Resuming a run of the first release depends on this layout."""
    stream = UniformSampleStream(GenerationRequest(PROMPT_IDS[0], [3, 4], group_size=5))
    expected = np.random.default_rng([3, 4]).random((256, 5, 2), np.float32)
    for member_index, first_step in [(4, 0), (1, 60), (0, 230), (2, 7)]:
        np.testing.assert_array_equal(
            stream.get_samples(member_index, first_step, 16),
            expected[first_step : first_step + 16, member_index],
        )


@pytest.mark.parametrize("architecture", ["llama", "bloom"])
def test_session_takes_requests_between_steps_and_applies_their_limits(model_of, architecture):
    backend = build_backend(model_of(architecture), max_new_tokens=6)
    expected = get_token_ids(backend.generate(PROMPT_IDS[1:3], 2))
    with backend.open_session() as session:
        assert (session.has_pending, session.step()) == (False, [])
        session.submit(GenerationRequest(PROMPT_IDS[1], [0], 2, max_new_tokens=100))
        finished = session.step()
        session.submit(GenerationRequest(PROMPT_IDS[2], [1], 2, max_new_tokens=3))
        while session.has_pending:
            finished += session.step()
        with pytest.raises(ValueError, match="max_new_tokens=0"):
            session.submit(GenerationRequest(PROMPT_IDS[0], [0], max_new_tokens=0))
        with pytest.raises(RuntimeError, match="open session"):
            backend.generate(PROMPT_IDS)
    actual = [item.completion.token_ids.tolist() for item in sorted(finished, key=lambda item: item[:2])]
    assert actual == expected[0] + [token_ids[:3] for token_ids in expected[1]]


@pytest.mark.parametrize("options", [{}, {"top_p": 0.9}])
def test_greedy_request_shares_batch_with_sampled_request(model, options):
    greedy_ids = get_token_ids(
        build_backend(model, max_new_tokens=6, temperature=0).generate(PROMPT_IDS[1:2])
    )
    backend = build_backend(model, max_new_tokens=6, **options)
    sampled_ids = get_token_ids(backend.generate(PROMPT_IDS[1:2]))
    with backend.open_session() as session:
        for is_greedy in (True, False):
            session.submit(GenerationRequest(PROMPT_IDS[1], [0], is_greedy=is_greedy))
        finished = session.step()
    assert get_token_ids([item.completion] for item in finished) == greedy_ids + sampled_ids
    assert greedy_ids != sampled_ids


def test_next_session_samples_from_updated_weights(model):
    backend = build_backend(model, max_new_tokens=4)
    backend.generate(PROMPT_IDS[1:2])
    for parameter in backend.engine.model.parameters():
        parameter.mul_(1.3)
    ((completion,),) = backend.generate(PROMPT_IDS[1:2])
    expected = backend.engine.compute_token_log_probs([build_sequence(PROMPT_IDS[1], completion.token_ids)])
    np.testing.assert_allclose(completion.log_probs, expected.cpu(), atol=1e-4)


def test_failing_decoder_falls_back_to_generate_with_same_tokens(model, monkeypatch, capsys):
    expected = get_token_ids(build_backend(model, max_new_tokens=4).generate(PROMPT_IDS))
    monkeypatch.setattr(PagedAttention, "__call__", None)
    backend = build_backend(model, max_new_tokens=4)
    assert get_token_ids(backend.generate(PROMPT_IDS)) == expected
    assert "fallback for decoding over a paged KV cache: TypeError" in capsys.readouterr().err
    assert backend.engine.is_packed
