"""A step that runs out of memory is repeated with smaller micro-batches."""

import pytest
import torch

from preferent.distributed.runtime import Runtime
from preferent.errors import TrainingError
from preferent.runs.checkpoint import read_checkpoint_metadata
from preferent.text.data.batching import MicroBatcher
from tests import tiny
from tests.out_of_memory import limit_pass_tokens


def assert_close_runs(actual, expected):
    for name in ("loss", "grad_norm"):
        expected_values = tiny.read_metric(expected, name)
        assert tiny.read_metric(actual, name) == pytest.approx(expected_values, rel=2e-4, abs=1e-6)


@pytest.mark.parametrize(
    ("command", "architecture", "in_backward"),
    [("dpo", "llama", True), ("kto", "llama", False), ("reward", "llama", False), ("sft", "mixtral", True)],
)
def test_retried_step_matches_unlimited_run(train, model_of, monkeypatch, command, architecture, in_backward):
    options = {"model": model_of(architecture), "token_budget": 150}
    expected = train(command, "unlimited", **options)
    # The failure comes after other micro-batches have left gradients.
    failures = limit_pass_tokens(monkeypatch, 64, in_backward, first_pass=1)
    assert_close_runs(train(command, **options), expected)
    assert 1 <= len(failures) <= 2


@pytest.mark.parametrize(("command", "first_pass"), [("grpo", 0), ("grpo", 1), ("ppo", 1)])
def test_retried_online_step_calls_reward_once(train, monkeypatch, command, first_pass):
    calls = []

    def record_reward(completions):
        calls.append(completions)
        return tiny.score_lowercase_fraction(list(map(str, completions)))

    options = {"reward": record_reward, "max_new_tokens": 6, "max_steps": 4, "updates": 2, "beta": 0.1}
    options |= {"batch_size": 4, "group_size": 2, "lr": 1e-4}
    expected = train(command, "unlimited", **options)
    expected_calls, calls[:] = list(calls), []
    failures = limit_pass_tokens(monkeypatch, 64, in_backward=True, first_pass=first_pass)
    assert_close_runs(train(command, **options), expected)
    assert failures and calls == expected_calls


def test_step_that_cannot_fit_saves_previous_step(train, monkeypatch, tmp_path):
    with monkeypatch.context() as patch, pytest.raises(TrainingError, match="Out of memory"):
        failures = limit_pass_tokens(patch, 0, first_pass=1)
        train("sft")
    assert len(failures) < 8 and read_checkpoint_metadata(tmp_path / "run")["steps"] == 1
    tiny.assert_same_run(train("sft"), train("sft", "uninterrupted"))


def test_micro_batch_without_gradients_is_halved_until_it_fits():
    def compute_squares(indices):
        if len(indices) > 2:
            torch.empty(2**60, dtype=torch.uint8)
        return [index**2 for index in indices]

    results = MicroBatcher(Runtime()).map_micro_batches(compute_squares, [[6, 0, 1, 2, 3], [5, 4]])
    assert results == [index**2 for index in range(7)]


@pytest.mark.gpu
def test_cuda_run_recovers_from_allocator_limit(train, tmp_path, monkeypatch):
    rows = [{"text": " ".join(tiny.WORDS * 40 + tiny.WORDS[:index])} for index in range(12)]
    model = tiny.save_model(tmp_path / "wide", intermediate_size=2**15)
    options = {"model": model, "data": rows * 4, "batch_size": 48, "max_steps": 2, "token_budget": 2**15}
    expected = train("sft", "unlimited", **options)
    monkeypatch.setattr("preferent.text.job.TextJob.plan_memory", lambda _: None)
    torch.cuda.empty_cache()
    limit_bytes = torch.cuda.memory_reserved() + 2**31
    torch.cuda.set_per_process_memory_fraction(limit_bytes / torch.cuda.mem_get_info()[1])
    failure_count = torch.cuda.memory_stats()["num_ooms"]
    try:
        assert_close_runs(train("sft", **options), expected)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > failure_count
