"""No rank of a sharded run holds the whole model, except during generation."""

import os
import pickle
import shutil
import signal
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import preferent
from preferent.distributed import fsdp
from preferent.distributed.runtime import Runtime
from preferent.errors import RunDirectoryError
from preferent.runs.checkpoint import find_checkpoint, open_checkpoint, save_tensors
from preferent.text.data.chat_renderer import ChatRenderer
from preferent.text.generation.backend import SamplingParams
from preferent.text.generation.factory import build_generation_backend
from preferent.text.model_source import ModelSource
from preferent.text.modeling import patching
from preferent.text.modeling.export import Exporter
from preferent.text.modeling.trainable_model import load_engine
from tests import launched, tiny
from tests.scripted_sampling import PROMPT_IDS, get_token_ids


def list_layer_matrices(model):
    return [
        parameter
        for name, parameter in model.named_parameters()
        if ".layers." in name and parameter.ndim > 1 and "lora_" not in name
    ]


def forbid_whole_models(monkeypatch):
    """A loaded model's layer matrices take no memory, and an exported model's are backed by files."""
    patch_layers, save_language_model = patching.patch_layers, Exporter.save_language_model

    def check_loaded_model(model, on_cpu):
        assert all(matrix.untyped_storage().nbytes() == 4 for matrix in list_layer_matrices(model))
        patch_layers(model, on_cpu)

    def check_exported_model(exporter, model, *arguments):
        assert all(matrix.untyped_storage().filename for matrix in list_layer_matrices(model))
        save_language_model(exporter, model, *arguments)

    monkeypatch.setattr(patching, "patch_layers", check_loaded_model)
    monkeypatch.setattr(Exporter, "save_language_model", check_exported_model)
    monkeypatch.setattr(torch.distributed.tensor.DTensor, "full_tensor", None)


@pytest.fixture(scope="module")
def runs(model_of, tmp_path_factory):
    """Sharded runs on a mixture of experts, whose weights transformers converts as it loads them."""
    directory = tmp_path_factory.mktemp("sharded")
    options = {"model": model_of("mixtral"), "data": tiny.make_pairs(12), "batch_size": 4, "lr": 3e-3}
    options |= {"precision": "fp32", "eval_fraction": 0, "shard": True, "apply_patches": forbid_whole_models}
    stop = {"signal_at": (1, 1, signal.SIGINT)}
    jobs = [
        ("uninterrupted", {}),
        ("stopped", stop),
        ("resumed", stop),
        ("resumed", {}),
        ("merged", {"model": model_of("llama"), "lora_rank": 2, "merge": True, "max_steps": 1}),
    ]
    launched.run_on_two_ranks(
        [("sft", options | overrides | {"out": directory / name}) for name, overrides in jobs], directory
    )
    return directory


def test_sharded_run_resumes_bit_for_bit(runs):
    tiny.assert_same_run(runs / "resumed", runs / "uninterrupted")


def test_sharded_export_merges_adapter(runs, train):
    expected = train("sft", data=tiny.make_pairs(12), batch_size=4, lora_rank=2, merge=True, max_steps=1)
    actual_weights, expected_weights = tiny.load_weights(runs / "merged"), tiny.load_weights(expected)
    torch.testing.assert_close(actual_weights, expected_weights, rtol=0, atol=1e-3)


def test_each_rank_writes_half_of_checkpoint_that_torch_reads(runs, tmp_path):
    (directory,) = (runs / "uninterrupted").glob("checkpoint*")
    smaller_size, larger_size = sorted(path.stat().st_size for path in directory.glob("*.distcp"))
    assert larger_size < 1.1 * smaller_size
    dcp_to_torch_save(directory, tmp_path / "state.pt")
    exported_weight = tiny.load_weights(runs / "uninterrupted")["lm_head.weight"]
    assert torch.load(tmp_path / "state.pt")["weight/lm_head.weight"].equal(exported_weight)


def test_unfinished_sharded_run_opens_as_model(runs, tmp_path):
    preferent.score(model=runs / "stopped", data=tiny.make_pairs(1), out=tmp_path / "scores.jsonl")
    exported_weight = tiny.load_weights(runs / "stopped/step-2")["lm_head.weight"]
    assert open_checkpoint(runs / "stopped")["weight/lm_head.weight"].equal(exported_weight)


def test_later_checkpoint_is_used_if_kill_left_both_formats(runs, tmp_path):
    shutil.copytree(runs / "stopped/checkpoint-2", tmp_path / "checkpoint-2")
    for step, expected_name in ((1, "checkpoint-2"), (3, "checkpoint.safetensors")):
        save_tensors(tmp_path / "checkpoint.safetensors", {}, {"steps": step})
        assert find_checkpoint(tmp_path).name == expected_name


@pytest.mark.parametrize("damage", ["truncated shard", "function in index"])
def test_damaged_sharded_checkpoint_raises(runs, tmp_path, damage):
    directory = Path(shutil.copytree(runs / "stopped/checkpoint-2", tmp_path / "checkpoint-2"))
    if damage == "truncated shard":
        os.truncate(directory / "__1_0.distcp", 100)
    else:
        (directory / ".metadata").write_bytes(pickle.dumps(print))
    with pytest.raises(RunDirectoryError, match="checkpoint-2 is damaged"):
        dict(open_checkpoint(tmp_path))


@launched.requires_fsdp_reset
def test_generation_gathers_each_layer_once(model, tmp_path):
    def generate(engine, prompts):
        renderer = ChatRenderer(ModelSource(model))
        backend = build_generation_backend(engine, renderer, SamplingParams(max_new_tokens=8))
        return get_token_ids(backend.generate(prompts))

    def check_rank():
        runtime = Runtime("fp32")
        prompts = PROMPT_IDS[: 2 * runtime.distributed.rank]  # Rank 0 has none.
        expected = generate(load_engine(ModelSource(model), runtime), prompts)
        with patch.object(
            torch.distributed, "all_gather_single", wraps=torch.distributed.all_gather_single
        ) as gather:
            engine = load_engine(ModelSource(model), runtime, shard=True)
        gather.reset_mock()
        assert generate(engine, prompts) == expected
        runtime.join_pending_passes()
        assert gather.call_count == 3  # Two layers, and the embeddings with the head

        with patch.object(fsdp, "get_available_bytes", lambda _: 0):
            assert generate(engine, prompts) == expected
            runtime.join_pending_passes()

    assert "must all-gather each layer" in launched.call_on_two_ranks(check_rank, tmp_path).output
