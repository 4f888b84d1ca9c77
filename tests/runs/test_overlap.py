"""Work that runs in a thread: tokenization during the model load, and checkpoints during the next step."""

import threading

import pytest

from preferent.errors import DataError
from preferent.runs import checkpoint, overlap
from preferent.text import job
from preferent.text.sft import SFT
from tests import tiny


def test_model_loads_during_tokenization_with_same_result(train, monkeypatch):
    expected = train("sft", "sequential", lora_rank=2)
    is_loaded, load_model, split_datasets = threading.Event(), SFT._load_model, job.DatasetSplits
    monkeypatch.setattr(overlap, "DELAY_SECONDS", 0)
    monkeypatch.setattr(SFT, "_load_model", lambda sft: load_model(sft) or is_loaded.set())

    def split_after_load(*arguments, **options):
        assert is_loaded.wait(60)
        return split_datasets(*arguments, **options)

    monkeypatch.setattr(job, "DatasetSplits", split_after_load)
    tiny.assert_same_run(train("sft", lora_rank=2), expected)


def test_early_tokenization_error_precedes_model_load(train, monkeypatch):
    monkeypatch.setattr(overlap, "DELAY_SECONDS", 60)
    monkeypatch.setattr(SFT, "_load_model", None)
    with pytest.raises(DataError, match="rows can be used"):
        train("sft", max_length=2)


def test_checkpoint_is_written_during_next_step_with_its_own_weights(train, monkeypatch):
    options = {"schedule": "constant", "warmup": 0, "save_every": 1}
    expected = tiny.load_weights(train("sft", "one-step", max_steps=1, **options))
    has_next_gradients, saved_states = threading.Event(), []
    losses, save_tensors = SFT.losses, checkpoint.save_tensors

    def run_step(sft, step):
        yield from losses(sft, step)
        if step == 2:
            has_next_gradients.set()

    def save_after_next_step(path, tensors, metadata):
        assert has_next_gradients.wait(60)
        save_tensors(path, tensors, metadata)
        saved_states.append(checkpoint.load_tensors(path))

    monkeypatch.setattr(SFT, "losses", run_step)
    monkeypatch.setattr(checkpoint, "save_tensors", save_after_next_step)
    train("sft", max_steps=2, **options)
    assert all(weight.equal(saved_states[0][f"weight/{name}"]) for name, weight in expected.items())
