"""Continuous batching over the paged cache. The oracle is plain transformers, on one sequence at a time."""

import numpy as np
import pytest
import torch

from preferent.kernels.paged_attention import PAGE_SIZE
from preferent.text.generation.backend import GenerationRequest
from preferent.text.generation.decoder import DecodingLimits
from preferent.text.generation.scheduler import PagedScheduler
from preferent.text.generation.sequence import build_sequences
from preferent.text.generation.stop_condition import StopCondition
from tests.text.generation.decoding_models import (
    GPU_LIKE_LIMITS,
    MODEL_NAMES,
    STOP,
    TOKEN_IDS,
    assert_matches_transformers,
    build_decoder,
    build_engine,
    build_scheduler,
    get_reference_model,
    run_requests,
)

# Three prompts share 40 tokens, one is a prefix of the others, and one has a single token.
PROMPTS = [
    TOKEN_IDS[:45],
    np.concatenate([TOKEN_IDS[:40], TOKEN_IDS[100:125]]),
    TOKEN_IDS[200:201],
    TOKEN_IDS[:33],
]


def list_token_ids(sequences):
    return [sequence.token_ids for sequence in sequences]


def record_prefill_sizes(engine):
    """Return a list that receives the number of tokens of each prefill pass."""
    sizes, run_backbone = [], engine.run_backbone

    def record_pass(attention_factory, token_ids, positions, lengths, output_indices=None, **options):
        if output_indices is not None:
            sizes.append(len(token_ids))
        return run_backbone(attention_factory, token_ids, positions, lengths, output_indices, **options)

    engine.run_backbone = record_pass
    return sizes


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_refilled_batches_and_second_turns_match_transformers(name):
    model = get_reference_model(name)
    scheduler = build_scheduler(build_decoder(build_engine(model)))
    sequences = run_requests(scheduler, PROMPTS, group_size=2, token_limit=9, is_final=False)
    assert {sequence.is_stopped for sequence in sequences} == {True, False}
    prompts = [
        np.append(sequence.build_context_ids(), TOKEN_IDS[:index]) for index, sequence in enumerate(sequences)
    ]
    assert_matches_transformers(model, sequences + run_requests(scheduler, prompts[:6], token_limit=3))


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_tokens_are_independent_of_batching_and_preemption(name, monkeypatch):
    engine, stop = build_engine(get_reference_model(name)), StopCondition({10, 11})
    decoder = build_decoder(engine, DecodingLimits.for_device(engine.device))
    expected = run_requests(build_scheduler(decoder, stop=stop), PROMPTS, 2, 36)

    monkeypatch.setattr("preferent.text.generation.scheduler._LOOKAHEAD_TOKENS", 0)
    decoder, requeued_rows, requeue_row = build_decoder(engine), [], PagedScheduler._requeue_row
    monkeypatch.setattr(
        PagedScheduler, "_requeue_row", lambda self, row: (requeued_rows.append(row), requeue_row(self, row))
    )
    monkeypatch.setattr(type(engine.recurrent_layers), "row_bytes", 1)
    cache_bytes = 6 * decoder.cache.page_bytes * (2 if decoder.cache.states else 1)
    scheduler = build_scheduler(decoder, cache_bytes, stop)
    assert list_token_ids(run_requests(scheduler, PROMPTS, 2, 36)) == list_token_ids(expected)
    assert requeued_rows
    assert len(decoder.cache.pages[0].keys) <= 6 + 1  # With the scratch page.
    assert scheduler.prefix_cache.pages.used_count == 0


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
@torch.inference_mode()
def test_shared_prefix_is_computed_and_stored_once(name):
    engine = build_engine(get_reference_model(name))
    scheduler = build_scheduler(
        build_decoder(engine, GPU_LIKE_LIMITS._replace(prefill_token_budget=1000)), stop=StopCondition()
    )
    prefill_sizes = record_prefill_sizes(engine)
    system_ids = TOKEN_IDS[: 4 * PAGE_SIZE]
    for index in range(2):
        request = GenerationRequest(np.append(system_ids, [7 + index, 9, 9]).astype(np.int32), [index], 3)
        scheduler.waiting += build_sequences(request, index, token_limit=20)
    scheduler.step()
    assert prefill_sizes == [len(system_ids) + 2 * 2]
    assert scheduler.prefix_cache.pages.used_count == 4 + 6


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_later_turns_prefill_only_new_tokens_in_one_pass(name):
    engine = build_engine(get_reference_model(name))
    scheduler = build_scheduler(build_decoder(engine))
    sequences = run_requests(scheduler, PROMPTS[:2], group_size=2, is_final=False)
    prefill_sizes = record_prefill_sizes(engine)
    for _ in range(2):
        prompts = [np.append(sequence.build_context_ids(), TOKEN_IDS[:5]) for sequence in sequences]
        sequences = run_requests(scheduler, prompts, token_limit=4, is_final=False)
    assert prefill_sizes == [4 * 5, 4 * 5]
    assert_matches_transformers(get_reference_model(name), sequences)


def test_state_that_ran_past_stop_string_is_not_reused():
    model = get_reference_model("qwen3_5")
    stop = StopCondition((), ["long"], lambda token_ids: ["long"] * (len(token_ids) >= 3))
    scheduler = build_scheduler(build_decoder(build_engine(model)), stop=stop)
    (first_turn,) = run_requests(scheduler, PROMPTS[:1], is_final=False)
    assert len(first_turn.token_ids) == 3
    assert_matches_transformers(model, run_requests(scheduler, [first_turn.build_context_ids()]))


@pytest.mark.parametrize(("name", "seed"), [("gemma3_text", 0), ("lfm2", 1), ("longrope", 2)])
@torch.inference_mode()
def test_random_submissions_under_memory_pressure_match_transformers(name, seed):
    """Prompts extend, truncate or branch from earlier sequences, which may be running, idle or evicted."""
    model, rng = get_reference_model(name), np.random.default_rng(seed)
    decoder = build_decoder(build_engine(model))
    scheduler = build_scheduler(decoder, 30 * decoder.cache.page_bytes, STOP)
    sequences = []
    for request_id in range(16):
        context_ids = rng.choice(sequences).build_context_ids() if sequences else TOKEN_IDS[:40]
        length = len(context_ids) if rng.random() < 0.6 else rng.integers(1, len(context_ids) + 1)
        prompt_ids = np.append(context_ids[:length], rng.choice(TOKEN_IDS, rng.choice([0, 1, 20])))
        request = GenerationRequest(prompt_ids, [request_id], rng.integers(1, 3), is_final=rng.random() < 0.3)
        sequences += (members := build_sequences(request, request_id, int(rng.integers(1, 7))))
        scheduler.waiting += members
        if rng.random() < 0.5:
            scheduler.step()
    while scheduler.has_pending:
        scheduler.step()
    assert_matches_transformers(model, sequences)


def test_sequence_longer_than_cache_budget_and_page_table_completes(monkeypatch):
    monkeypatch.setattr("preferent.text.generation.decoder._MIN_TABLE_WIDTH", 1)
    model = get_reference_model("gemma3_text")
    scheduler = build_scheduler(build_decoder(build_engine(model)), cache_bytes=0, stop=StopCondition())
    assert_matches_transformers(model, run_requests(scheduler, [TOKEN_IDS[:45]], 2, token_limit=24))


def test_layers_with_shared_keys_share_their_pages():
    cache = build_decoder(build_engine(get_reference_model("gemma4"))).cache
    assert (len(cache.layers), len(cache.pages)) == (4, 2)
